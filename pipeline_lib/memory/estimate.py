"""The bytes that a pass through the transformer takes, beside the weights.

A block's tensors are counted in hidden states: tokens × width, in the dtype of its products. The counts were fitted to
torch's allocations under CUDA's autocast, at the published widths. tests/gpu/test_real_sizes.py holds them to that, and
tests/test_memory.py to a CPU's.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pipeline_lib.config.plugins import choose_plugin
from pipeline_lib.config.schema import Params
from pipeline_lib.models.optimizations.policy import BLOCKS_AT_ONCE, CheckpointPolicy
from pipeline_lib.models.spec import ModelSpec, is_targeted


class BatchShape(NamedTuple):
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
    checkpointing: _Count  # by a block that keeps everything, with its input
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

    def in_training(self, shape: BatchShape, checkpointing: CheckpointPolicy) -> float:
        spec = self.spec
        counts = (_WITH_JOINED_TEXT if spec.text_is_joined else _WITH_CROSS_ATTENTION)[self.compiled, self.frozen]
        states = spec.layers - checkpointing.keep_all - max(0, checkpointing.offloaded - 2)  # the blocks' inputs
        if self.compiled:
            states += checkpointing.keep_attention * (1 if spec.text_is_joined else 3 if self._image_tokens else 2)
        whole_block, at_work = self._bytes(counts.checkpointing, shape), self._bytes(counts.at_work, shape)
        if self.adapts_ffn:
            whole_block += self._bytes(_FFN_ADAPTERS, shape)
            at_work += self._bytes(_FFN_ADAPTERS, shape)
        if self._image_tokens:
            whole_block += self._bytes(_IMAGE_ATTENTION.checkpointing, shape)
            at_work += self._bytes(_IMAGE_ATTENTION.at_work, shape)
        whole_blocks = max(0, checkpointing.keep_all - 1) * whole_block
        return _MARGIN * (states * self.hidden_state(shape) + whole_blocks + at_work + self._inputs(shape))

    def in_inference(self, shape: BatchShape) -> float:
        count = _JOINED_WITHOUT_GRADIENTS if self.spec.text_is_joined else _WITHOUT_GRADIENTS
        return self._bytes(count, shape) + self._inputs(shape)

    def hidden_state(self, shape: BatchShape) -> float:
        spec = self.spec
        tokens = spec.tokens(*shape[1:])
        if spec.text_is_joined:
            tokens += spec.text_length
        return shape.samples * tokens / self.sp_size * spec.width * self.itemsize

    @property
    def _image_tokens(self) -> int:
        image = self.spec.image
        return image.features[0] if image and image.features else 0

    def _bytes(self, count: _Count, shape: BatchShape) -> float:
        spec = self.spec
        # Wan makes its own fp32 copies. CogVideoX's come from autocast, which on a CPU leaves norms alone.
        fp32 = 1 if spec.text_is_joined and not self.on_gpu else 4 / self.itemsize
        states = count.plain + fp32 * count.in_fp32 + count.of_ffn_width * spec.ffn_dim / spec.width
        if self.timed and shape.frames > 1:  # A still is never given.
            states += fp32 * count.timed
        attended_tokens = spec.text_length + self._image_tokens
        attended = count.attended * shape.samples * attended_tokens * spec.width * self.itemsize
        return states * self.hidden_state(shape) + attended

    def _inputs(self, shape: BatchShape) -> float:
        latents = 4 * _LATENT_COPIES * math.prod(self.spec.latent_shape(*shape[1:]))
        text = 4 * self.spec.text_length * self.spec.text_dim
        return shape.samples * (latents + text)


@dataclass(frozen=True)
class Footprint:
    params: Params
    spec: ModelSpec
    itemsize: int  # of the products
    on_gpu: bool
    processes: int = 1
    compiled: bool = False
    gives_frames: bool = False

    @cached_property
    def activations(self) -> Activations:
        timed, sp_size = self.gives_frames and self.spec.frame_timesteps, self.params.runtime.sp_size
        lora = self.params.train.adapter
        adapts_ffn = lora is not None and any(
            ".net." in name and is_targeted(name, lora.targets) for name in self.spec.lora_layers
        )
        return Activations(
            self.spec, self.itemsize, self.on_gpu, self.frozen, self.compiled, timed, sp_size, adapts_ffn
        )

    @property
    def frozen(self) -> bool:
        return self.params.train.method == "lora"

    @cached_property
    def plugin(self) -> str:
        return choose_plugin(self.params, self.processes)[0].removesuffix("-seq")

    @cached_property
    def trainable(self) -> int:
        spec, lora = self.spec, self.params.train.adapter
        return spec.lora_weights(lora.rank, lora.targets) if lora else spec.block_weights + spec.other_weights

    @property
    def block_bytes(self) -> float:
        """Of one block's linear layers, as they are held."""
        each = 1 if self.params.train.fp8 else self.itemsize if self.frozen else 4
        return self.spec.block_weights / self.spec.layers * each

    @property
    def state_bytes(self) -> float:
        """For each trainable weight, in a checkpoint: itself, its moments and its average."""
        train = self.params.train
        moments = 8 + 8 / train.optimizer.prodigy.slice_p if train.optimizer.name == "prodigy" else 8
        return 4 + moments + 4 * train.ema.enabled

    def weights(self, swapped: int = 0) -> float:
        spec = self.spec
        others = spec.other_weights * (self.itemsize if self.frozen else 4) + 4 * self.trainable * self.frozen
        whole = spec.layers * self.block_bytes + others
        if self.plugin == "fsdp2":
            return whole / self.processes + BLOCKS_AT_ONCE * self.block_bytes
        if self.plugin.startswith("zero") and not self.frozen:
            return whole * self.itemsize / 4
        return whole - max(0, swapped - BLOCKS_AT_ONCE) * self.block_bytes

    def in_training(self, shape: BatchShape, checkpointing: CheckpointPolicy, swapped: int = 0) -> float:
        train, shards = self.params.train, 1 if self.plugin in ("single", "ddp") else self.processes
        # The masters are the weights themselves, except under ZeRO.
        state = self.state_bytes - 4 * (not self.plugin.startswith("zero")) - 6 * train.optimizer.name.endswith("8bit")
        held = self.weights(swapped) + self.trainable * (state / shards + 4 * (self.plugin == "ddp"))
        gradients = 4 * self.trainable * (1 / shards + (self.plugin == "zero1"))
        passing = self.activations.in_training(shape, checkpointing)
        at_end = self.activations.in_training(shape, CheckpointPolicy(offloaded=self.spec.layers))
        # Gradients grow as what was kept goes, unless they are left from the step's pass before.
        one_pass = train.batches_per_step * self.params.runtime.sp_size <= self.processes
        if one_pass and not self.params.runtime.max_batch:
            return held + self._rounded(checkpointing) + max(passing, at_end + gradients)
        return held + self._rounded(checkpointing) + passing + gradients

    def in_inference(self, shape: BatchShape, swapped: int = 0) -> float:
        return self.weights(swapped) + self.activations.in_inference(shape) + self._rounded(CheckpointPolicy())

    def on_host(self, shape: BatchShape, checkpointing: CheckpointPolicy, swapped: int) -> float:
        return swapped * self.block_bytes + checkpointing.offloaded * self.activations.hidden_state(shape)

    def _rounded(self, checkpointing: CheckpointPolicy) -> float:
        """The copies that products are made with, where the weights are held in another dtype."""
        autocast = not self.frozen and self.itemsize < 4 and self.plugin in ("single", "ddp")
        blocks = max(1, checkpointing.keep_all) if autocast or self.params.train.fp8 else 0
        copies = blocks * self.spec.block_weights / self.spec.layers * self.itemsize
        if self.params.train.fp8 and not self.compiled:  # The largest layer passes through fp16 and fp32.
            copies += (2 + 4) * self.spec.width * self.spec.ffn_dim
        return copies
