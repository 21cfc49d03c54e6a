"""LTX-2's captions: every hidden state of Gemma, through the connectors, to one embedding for each stream."""

import math
import re
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipeline_lib.models.blocks import find_blocks
from pipeline_lib.models.loading.weights import WeightSource, assemble
from pipeline_lib.models.ltx2.spec import AUDIO_PROMPT_EMBEDS
from pipeline_lib.models.optimizations.policy import BLOCKS_AT_ONCE, WeightPlacement
from pipeline_lib.models.spec import PROMPT_EMBEDS, ModelSpec

_WEIGHTS_SHARE = 0.6  # of the VRAM that the connectors leave. The hidden states and their norms need the rest.


def language_model_name(key: str) -> str:
    """A tensor's name in Gemma's language model, from its key in a file of the whole. Releases nest it differently."""
    return re.sub(r"^(model\.)?language_model\.(model\.)?", "", key)


class GemmaEncoder:
    """Gemma's vision tower and output layer are never loaded. Layers that a GPU has no room for are swapped."""

    def __init__(self, spec: ModelSpec, tokenizer: Any, gemma: WeightSource, connectors: Any) -> None:
        self._spec = spec
        self._tokenizer = tokenizer
        self._connectors = connectors
        self._device = connectors.device
        placement = WeightPlacement(swapped=_layers_to_swap(gemma.model, connectors.dtype, self._device))
        self._gemma = assemble(gemma, connectors.dtype, self._device, placement)

    def truncates(self, caption: str) -> bool:
        length = self._spec.text_length
        return self._tokenize(caption, length + 1).shape[1] > length

    @torch.no_grad()
    def encode(self, caption: str) -> dict[str, Tensor]:
        """The pipeline pads on the left and masks the padding. Gemma gives the same for the caption's tokens alone."""
        length = self._spec.text_length
        tokens = self._tokenize(caption, length).to(self._device)
        padding = length - tokens.shape[1]
        positions = torch.arange(length, device=self._device)[None]
        output = self._gemma(tokens, position_ids=positions[:, padding:], use_cache=False, output_hidden_states=True)
        states = functional.pad(torch.stack(output.hidden_states, dim=-1), (0, 0, 0, 0, padding, 0))
        video, audio, _ = self._connectors(states, (positions >= padding).long(), padding_side="left")
        return {PROMPT_EMBEDS: video[0], AUDIO_PROMPT_EMBEDS: audio[0]}

    def _tokenize(self, caption: str, length: int) -> Tensor:
        text = self._spec.clean_prompt(caption)
        return self._tokenizer(text, max_length=length, truncation=True, return_tensors="pt").input_ids


def _layers_to_swap(model: Any, dtype: torch.dtype, device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    layers = list(find_blocks(model).values())
    layer_bytes = dtype.itemsize * min(sum(each.numel() for each in layer.parameters()) for layer in layers)
    free_bytes, _ = torch.cuda.mem_get_info(device)
    lacking = dtype.itemsize * sum(each.numel() for each in model.parameters()) - _WEIGHTS_SHARE * free_bytes
    return min(len(layers), BLOCKS_AT_ONCE + math.ceil(lacking / layer_bytes)) if lacking > 0 else 0
