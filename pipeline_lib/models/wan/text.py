"""UMT5 as a `TextEncoder`."""

from typing import Any

import torch
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from torch import Tensor


class WanTextEncoder:
    def __init__(self, tokenizer: Any, model: Any, length: int) -> None:
        self._tokenizer, self._model, self._length = tokenizer, model, length

    @torch.no_grad()
    def encode(self, caption: str) -> Tensor:
        # The pipeline pads, masks the padding and then zeroes it. No padding gives the same for less work,
        # and one caption at a time keeps a result from depending on its neighbours.
        tokens = self._tokenizer(prompt_clean(caption), max_length=self._length, truncation=True, return_tensors="pt")
        return self._model(tokens.input_ids.to(self._model.device)).last_hidden_state[0]
