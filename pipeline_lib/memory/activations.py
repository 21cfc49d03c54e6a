"""The bytes that a pass through the transformer takes, beside the weights.

A block's tensors are counted in hidden states: tokens × width, in the dtype of its products. The counts were fitted to
torch's allocations under CUDA's autocast, at the published widths. tests/gpu/test_real_sizes.py holds them to that, and
tests/test_memory.py to a CPU's.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from pipeline_lib.models.frugality import Kept
from pipeline_lib.models.spec import ModelSpec


class Pass(NamedTuple):
    samples: int
    frames: int
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.height}×{self.width}×{self.frames}" + f" in a batch of {self.samples}" * (self.samples > 1)


class _Count(NamedTuple):
    """Hidden states that one block holds."""

    plain: float
    in_fp32: float
    of_ffn_width: float
    timed: float = 0  # more, in fp32, where each frame has a timestep of its own
    attended: float = 0  # for each token of a text or an image that is only attended to


class _Counts(NamedTuple):
    kept: _Count  # by a block that keeps everything, with its input
    at_work: _Count  # by the one block whose backward pass is under way, with all that it kept


# By whether the blocks are compiled, and whether their weights are frozen.
_WITH_CROSS_ATTENTION = {
    (False, True): _Counts(_Count(7, 7.6, 1, 7.5, 4.3), _Count(15, 8.75, 1.65, 13, 7)),
    (False, False): _Counts(_Count(9.5, 13.5, 2, 8, 6), _Count(15, 16, 2, 16.7, 11)),
    (True, True): _Counts(_Count(16.1, 0, 1, 0, 3.1), _Count(21, 0, 2.1, 4.7, 5)),
    (True, False): _Counts(_Count(19.5, 0, 2, 0, 3), _Count(30, 0, 2, 8.7, 7)),
}
_WITH_JOINED_TEXT = {
    (False, True): _Counts(_Count(5.5, 5.6, 1), _Count(9.4, 7.7, 1.65)),
    (False, False): _Counts(_Count(7.4, 8, 2), _Count(11.6, 12, 2)),
    (True, True): _Counts(_Count(10.5, 0, 1), _Count(16.4, 0, 2)),
    (True, False): _Counts(_Count(13, 0, 2), _Count(24, 0, 2)),
}
_FFN_ADAPTERS = _Count(1, 0, 1)  # the inputs that a LoRA of the feed-forward layers keeps too
_IMAGE_ATTENTION = _Counts(_Count(1, 0, 0), _Count(2, 0, 0))  # a third attention's output, and its gradient
_WITHOUT_GRADIENTS = _Count(3, 2, 2, 12, 6)
_JOINED_WITHOUT_GRADIENTS = _Count(5, 3, 2)
_LATENT_COPIES = 8  # in fp32
_MARGIN = 1.04  # for small tensors, so that the count is an upper bound


@dataclass(frozen=True)
class Activations:
    spec: ModelSpec
    itemsize: int
    on_gpu: bool
    frozen: bool = True
    compiled: bool = False
    timed: bool = False
    sp_size: int = 1
    adapts_ffn: bool = False

    def in_training(self, shape: Pass, kept: Kept) -> float:
        spec = self.spec
        counts = (_WITH_JOINED_TEXT if spec.text_is_joined else _WITH_CROSS_ATTENTION)[self.compiled, self.frozen]
        states = spec.layers - kept.everything - max(0, kept.on_host - 2)  # the blocks' inputs
        if self.compiled:
            states += kept.attention * (1 if spec.text_is_joined else 3 if self._image_tokens else 2)
        whole_block, at_work = self._bytes(counts.kept, shape), self._bytes(counts.at_work, shape)
        if self.adapts_ffn:
            whole_block += self._bytes(_FFN_ADAPTERS, shape)
            at_work += self._bytes(_FFN_ADAPTERS, shape)
        if self._image_tokens:
            whole_block += self._bytes(_IMAGE_ATTENTION.kept, shape)
            at_work += self._bytes(_IMAGE_ATTENTION.at_work, shape)
        whole_blocks = max(0, kept.everything - 1) * whole_block
        return _MARGIN * (states * self.hidden_state(shape) + whole_blocks + at_work + self._inputs(shape))

    def in_inference(self, shape: Pass) -> float:
        count = _JOINED_WITHOUT_GRADIENTS if self.spec.text_is_joined else _WITHOUT_GRADIENTS
        return self._bytes(count, shape) + self._inputs(shape)

    def hidden_state(self, shape: Pass) -> float:
        spec = self.spec
        tokens = spec.tokens(*shape[1:])
        if spec.text_is_joined:
            tokens += spec.text_length
        return shape.samples * tokens / self.sp_size * spec.width * self.itemsize

    @property
    def _image_tokens(self) -> int:
        image = self.spec.image
        return image.features[0] if image and image.features else 0

    def _bytes(self, count: _Count, shape: Pass) -> float:
        spec = self.spec
        # Wan makes its own fp32 copies. CogVideoX's come from autocast, which on a CPU leaves norms alone.
        fp32 = 1 if spec.text_is_joined and not self.on_gpu else 4 / self.itemsize
        states = count.plain + fp32 * count.in_fp32 + count.of_ffn_width * spec.ffn_dim / spec.width
        if self.timed and shape.frames > 1:  # A still is never given.
            states += fp32 * count.timed
        attended_tokens = spec.text_length + self._image_tokens
        attended = count.attended * shape.samples * attended_tokens * spec.width * self.itemsize
        return states * self.hidden_state(shape) + attended

    def _inputs(self, shape: Pass) -> float:
        latents = 4 * _LATENT_COPIES * math.prod(self.spec.latent_shape(*shape[1:]))
        text = 4 * self.spec.text_length * self.spec.text_dim
        return shape.samples * (latents + text)
