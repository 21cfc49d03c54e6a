"""The ways in which a model trades time for VRAM, and what `auto` means for compiling and precision. No torch."""

from dataclasses import dataclass
from typing import Literal

BLOCKS_AT_ONCE = 2  # of the swapped ones, on the device: one that computes, and the next


@dataclass(frozen=True)
class WeightPlacement:
    """Where the frozen weights of the blocks' linear layers are, and in what form."""

    fp8: bool = False
    swapped: int = 0  # blocks that are offloaded to the CPU
    on_disk: bool = False  # each layer's is read whenever it is used; for a pass or two without gradients


ON_DEVICE = WeightPlacement()


@dataclass(frozen=True)
class CheckpointPolicy:
    """Gradient checkpointing: how many blocks keep what for the backward pass. The rest keep only their input."""

    keep_all: int = 0  # the last ones, which let go of it first
    keep_attention: int = 0  # those before them keep attention's output too, which is small; only when compiled
    offloaded: int = 0  # the first ones offload their input to the CPU, since it has the longest to wait

    def __str__(self) -> str:
        counts = {"keep all": self.keep_all, "keep attention": self.keep_attention, "offload": self.offloaded}
        return ", ".join(f"{blocks} {what}" for what, blocks in counts.items() if blocks) or "all recompute"


def causal_chunk_frames(height: int, width: int) -> int:
    """The frames that a causal VAE encodes at once. More is quicker, up to 480p.

    Any multiple of its temporal compression gives the same result.
    """
    return 8 if height * width <= 2**19 else 4


# From this size of a job, compiling saves more time than it takes; docs/performance.md has the reckoning.
_FLOPS = {"cuda": 2e16, "cpu": 2e13}


def should_compile(setting: bool | Literal["auto"], flops: float, device_type: str) -> bool:
    """What `runtime.tuned` means for a job of `flops` in one process."""
    return bool(flops >= _FLOPS[device_type]) if setting == "auto" else setting


def training_precision(setting: str, has_gpu: bool, has_bf16: bool) -> str:
    """What `train.precision` means on a device."""
    if setting != "auto":
        return setting
    if not has_gpu:
        return "fp32"
    return "bf16" if has_bf16 else "fp16"


def encoding_precision(setting: str, has_gpu: bool, has_bf16: bool) -> str:
    """What `extract.precision` means on a device. It is never fp16, in which T5 overflows."""
    precision = training_precision(setting, has_gpu, has_bf16)
    return "fp32" if precision == "fp16" else precision
