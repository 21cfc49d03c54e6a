"""A T5, UMT5 or CLIP text model of transformers, as a `TextEncoder`."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from pipeline_lib.models.family import Family
from pipeline_lib.models.loading.weights import load_component
from pipeline_lib.models.spec import PROMPT_EMBEDS


class TransformersTextEncoder:
    """Gives the last hidden state, one caption at a time, so that no embedding depends on its neighbours.

    Wan's pipeline masks the padding and then zeroes it; no padding gives the same for less work. CogVideoX's uses no
    mask and keeps the padding's embeddings, which the spec says with `text_is_padded`.
    """

    def __init__(self, family: Family, kind: Any, device: torch.device, dtype: torch.dtype) -> None:
        self._spec = family.spec
        self._tokenizer = load_component(AutoTokenizer, family.components["tokenizer"])
        self._model = family.load_component(kind, "text_encoder", dtype).to(device)

    def truncates(self, caption: str) -> bool:
        length = self._spec.text_length
        return self._tokenize(caption, length + 1, padding=False).shape[1] > length

    @torch.no_grad()
    def encode(self, caption: str) -> dict[str, Tensor]:
        tokens = self._tokenize(caption, self._spec.text_length, "max_length" if self._spec.text_is_padded else False)
        return {PROMPT_EMBEDS: self._model(tokens.to(self._model.device)).last_hidden_state[0]}

    def _tokenize(self, caption: str, length: int, padding: str | bool) -> Tensor:
        text = self._spec.clean_prompt(caption)
        return self._tokenizer(text, max_length=length, truncation=True, padding=padding, return_tensors="pt").input_ids
