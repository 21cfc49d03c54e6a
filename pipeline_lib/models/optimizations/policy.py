"""The ways in which a model trades time for VRAM, and when compiling pays. It imports no torch."""

from dataclasses import dataclass
from typing import Literal

BLOCKS_AT_ONCE = 2  # of the swapped ones, on the device: one that computes, and the next


@dataclass(frozen=True)
class WeightPlacement:
    """Where the frozen weights of the blocks' linear layers are, and in what form."""

    fp8: bool = False
    swapped: int = 0  # blocks that wait on the host
    on_disk: bool = False  # each layer's is read whenever it is used; for a pass or two without gradients


ON_DEVICE = WeightPlacement()


@dataclass(frozen=True)
class CheckpointPolicy:
    """How many blocks keep what for the backward pass. The rest keep their input, and compute the rest again."""

    keep_all: int = 0  # the last ones, which let go of it first
    keep_attention: int = 0  # those before them keep its output too, which is small and dear; only when compiled
    offloaded: int = 0  # the first ones, whose input has the longest to wait

    def __str__(self) -> str:
        told = {"keep all": self.keep_all, "keep attention": self.keep_attention, "offload": self.offloaded}
        return ", ".join(f"{blocks} {what}" for what, blocks in told.items() if blocks) or "all recompute"


def causal_chunk_frames(height: int, width: int) -> int:
    """For a causal encoder, any multiple of the frame stride gives the same result. More is quicker, up to 480p."""
    return 8 if height * width <= 2**19 else 4


_FLOPS = {"cuda": 2e16, "cpu": 2e13}


def should_compile(setting: bool | Literal["auto"], flops: float, device_type: str) -> bool:
    """`flops` is the whole job of one process."""
    return bool(flops >= _FLOPS[device_type]) if setting == "auto" else setting
