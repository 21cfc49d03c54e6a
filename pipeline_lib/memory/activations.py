"""The bytes that a pass through the transformer takes beside the weights, from what its family says of one block."""

import math
from dataclasses import dataclass

from pipeline_lib.models.cost import BatchShape, BlockMemory, ComputeMode
from pipeline_lib.models.optimizations.policy import CheckpointPolicy
from pipeline_lib.models.spec import ModelSpec

_LATENT_COPIES = 8  # in fp32
# What a LoRA of the feed-forward layers adds to a block's peak, in those layers' inputs, by whether it is compiled.
# Fitted as `HiddenStates` are: a compiled block that recomputes holds several of them at once.
_FFN_LORA_PEAK = {False: 0.75, True: 3.5}
_MARGIN = 1.04  # for small tensors, so that the count is an upper bound


@dataclass(frozen=True)
class Activations:
    spec: ModelSpec
    mode: ComputeMode
    adapts_ffn: bool = False  # whether a LoRA targets the feed-forward layers
    adapts_last_ffn: bool = True  # whether it does so in the last blocks too, which are those that keep all

    def block(self, shape: BatchShape) -> BlockMemory:
        block = self.spec.block_memory(shape, self.mode)
        if not self.adapts_ffn:
            return block
        ffn_inputs = block.input * (1 + self.spec.ffn_dim / self.spec.width)  # which such a LoRA keeps too
        at_peak = _FFN_LORA_PEAK[self.mode.compiled] * ffn_inputs
        return block._replace(saved=block.saved + self.adapts_last_ffn * ffn_inputs, backward=block.backward + at_peak)

    def in_training(self, shape: BatchShape, policy: CheckpointPolicy) -> float:
        block = self.block(shape)
        inputs_on_device = self.spec.layers - policy.keep_all - max(0, policy.offloaded - 2)
        total = inputs_on_device * block.input + max(0, policy.keep_all - 1) * block.saved + block.backward
        if self.mode.compiled:
            total += policy.keep_attention * block.attention
        return _MARGIN * (total + self._model_inputs(shape))

    def in_inference(self, shape: BatchShape) -> float:
        return self.block(shape).inference + self._model_inputs(shape)

    def _model_inputs(self, shape: BatchShape) -> float:
        latents = _LATENT_COPIES * math.prod(self.spec.latent_shape(*shape[1:]))
        text = sum(map(math.prod, self.spec.text_shapes().values()))
        return 4 * shape.samples * (latents + text)
