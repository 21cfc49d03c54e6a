"""The terms in which a family states what its blocks cost in memory. `memory/estimate.py` adds them up."""

from dataclasses import dataclass
from typing import NamedTuple


class BatchShape(NamedTuple):
    """A batch that goes through the model at once. Sizes are in pixels."""

    samples: int
    frames: int
    height: int
    width: int

    def __str__(self) -> str:
        size = f"{self.height}×{self.width}×{self.frames}"
        return f"{size} in a batch of {self.samples}" if self.samples > 1 else size


@dataclass(frozen=True)
class ComputeMode:
    """How the blocks are run."""

    itemsize: int  # bytes of the compute dtype
    on_gpu: bool
    frozen: bool = True  # whether their weights are, as under a LoRA
    compiled: bool = False
    has_frame_masks: bool = False
    sp_size: int = 1


class BlockMemory(NamedTuple):
    """The bytes that one transformer block takes on one device, for one batch."""

    input: float  # all that a block with gradient checkpointing keeps
    attention: float  # the outputs of its attentions, which selective checkpointing keeps too
    saved: float  # all that a block without checkpointing keeps, with its input
    backward: float  # the peak of the block whose backward pass is under way, with all that it kept
    inference: float  # the peak of a block without gradients


class HiddenStates(NamedTuple):
    """A block's tensors, counted in hidden states: tokens × width, in the compute dtype.

    Wan's and CogVideoX's counts were fitted to torch's allocations under CUDA's autocast, at the published widths.
    tests/gpu/test_real_sizes.py holds them to that, and tests/test_memory.py to a CPU's.
    """

    plain: float
    in_fp32: float
    of_ffn_width: float
    per_frame_timesteps: float = 0  # more, in fp32, where each frame has a timestep of its own
    per_context_token: float = 0  # rows for each token of a text or an image that cross-attention reads

    def total(self, fp32_ratio: float, ffn_ratio: float) -> float:
        """Of the first three."""
        return self.plain + fp32_ratio * self.in_fp32 + ffn_ratio * self.of_ffn_width
