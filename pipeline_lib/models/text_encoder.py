"""A T5, UMT5 or CLIP text model as a `TextEncoder`. One caption at a time, so that none depends on its neighbours."""

from typing import Any

import torch
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from torch import Tensor


class ModelTextEncoder:
    """As Wan's pipeline does it or, if `padded`, as CogVideoX's.

    The first cleans the text, masks the padding and then zeroes it; no padding gives the same for less work.
    The second takes the text as it is, with no mask, and keeps the padding's embeddings.
    """

    def __init__(self, tokenizer: Any, model: Any, length: int, padded: bool) -> None:
        self._tokenizer, self._model, self._length, self._padded = tokenizer, model, length, padded

    def cuts(self, caption: str) -> bool:
        return self._tokens(caption, self._length + 1, padding=False).shape[1] > self._length

    @torch.no_grad()
    def encode(self, caption: str) -> Tensor:
        tokens = self._tokens(caption, self._length, padding=self._padded and "max_length")
        return self._model(tokens.to(self._model.device)).last_hidden_state[0]

    def _tokens(self, caption: str, length: int, padding: str | bool) -> Tensor:
        text = caption if self._padded else prompt_clean(caption)
        return self._tokenizer(text, max_length=length, truncation=True, padding=padding, return_tensors="pt").input_ids
