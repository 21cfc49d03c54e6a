"""`WanTransformer3DModel` as a `Denoiser`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import Tensor

from pipeline_lib.models.compiling import vary
from pipeline_lib.models.denoiser import BlockDenoiser, Predictor, with_gradient
from pipeline_lib.models.protocols import SequenceGroup
from pipeline_lib.models.wan.sequence import share_tokens


class WanPredictor(Predictor):
    def __init__(self, transformer: Any, dtype: torch.dtype) -> None:
        super().__init__(transformer, dtype)
        # Wan keeps this in fp32, which autocast would undo.
        embedder = transformer.condition_embedder.time_embedder
        embedder.forward = partial(_without_autocast, embedder.forward)

    def forward(self, noisy: Tensor, timestep: Tensor, text: Tensor, features: Tensor | None = None) -> Tensor:
        _, patch_height, patch_width = self.transformer.config.patch_size
        frame_tokens = noisy.shape[3] // patch_height * (noisy.shape[4] // patch_width)
        if timestep.ndim == 2:
            timestep = timestep.repeat_interleave(frame_tokens, 1)
            timestep = self.group.split(timestep) if self.group else timestep
        features = None if features is None else features.to(self.dtype)
        with self.computing(noisy.device, noisy.shape[2] * frame_tokens):
            return self.transformer(noisy.to(self.dtype), timestep, text.to(self.dtype), features).sample.float()


class WanDenoiser(BlockDenoiser):
    predictor_class, blocks_name, stock_block = WanPredictor, "blocks", WanTransformerBlock.forward

    def share_tokens(self, group: SequenceGroup) -> None:
        super().share_tokens(group)
        share_tokens(self.transformer, group)

    def _block_inputs(self, is_first: bool, *arguments: Any, **named: Any) -> tuple[Any, ...]:
        hidden, *rest = arguments
        group = self._predictor.group
        return (group.split(hidden) if group and is_first else hidden), *rest

    def _for_one_graph(self, *inputs: Any) -> tuple[Any, ...]:
        hidden, text, time, rotary = with_gradient(inputs[0]), *inputs[1:]
        vary(hidden, 0, 1)
        vary(text, 0)
        vary(time, *range(time.ndim - 2))
        for table in rotary:
            vary(table, 1)
        return hidden, text, time, rotary


def _without_autocast(forward: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
    with torch.autocast(features.device.type, enabled=False):
        return forward(features)
