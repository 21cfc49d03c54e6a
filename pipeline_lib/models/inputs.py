"""What a model is called with, and what it returns. Latents are always [B, C, T, H, W]."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from pipeline_lib.models.spec import ModelSpec


@dataclass(frozen=True)
class TextEmbedding:
    """One of a text encoder's outputs, for a batch."""

    values: Tensor  # [B, L, dim], with zeros after each caption
    lengths: Tensor  # [B], in tokens

    @property
    def mask(self) -> Tensor:
        """bool [B, L]: true at a caption's own tokens."""
        return torch.arange(self.values.shape[1], device=self.lengths.device) < self.lengths[:, None]

    def to(self, device: torch.device, dtype: torch.dtype | None = None) -> "TextEmbedding":
        return TextEmbedding(self.values.to(device, dtype), self.lengths.to(device))


Text = Mapping[str, TextEmbedding]
"""By the names in `ModelSpec.text_shapes`."""


@dataclass(frozen=True, kw_only=True)
class ModelInputs:
    """The arguments of one forward pass, the same in training and in inference."""

    latents: Tensor  # noisy, except at the conditioning frames
    timestep: Tensor  # [B]
    text: Text
    frame_mask: Tensor | None = None  # bool [B, T]: true at the conditioning frames, if any sample has one
    conditions: Mapping[str, Tensor] = field(default_factory=dict)
    """An image-to-video model's `image_latents` [B, C', T, H, W] and, if it takes them, `image_features`; `control`."""
    audio: Tensor | None = None  # [B, C, L], noisy, for a model with sound
    has_audio: Tensor | None = None  # bool [B], if a sample may lack it. That sample's video does not hear its `audio`.
    fps: float = 0  # the video's frame rate, for a model with sound


Prediction = dict[str, Tensor]
"""In fp32, by what is predicted. `video` has the shape of the latents, and `audio` that of the sound's."""

Predict = Callable[[ModelInputs], Prediction]


@dataclass(frozen=True)
class PackedText:
    """A batch's embeddings end to end, in the dtype that they are stored in. Padded, they are mostly zeros."""

    tokens: Tensor  # [N, dim]
    rows: Tensor  # [N]: each token's row in the padded batch
    lengths: Tensor  # [B]
    padded_length: int

    @classmethod
    def of(cls, embeddings: Sequence[Tensor], padded_length: int) -> Self:
        rows = [torch.arange(len(each)) + number * padded_length for number, each in enumerate(embeddings)]
        lengths = torch.tensor([len(each) for each in embeddings])
        return cls(torch.cat(list(embeddings)), torch.cat(rows), lengths, padded_length)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, tokens=change(self.tokens), rows=change(self.rows), lengths=change(self.lengths))

    def padded(self) -> TextEmbedding:
        samples = len(self.lengths)
        values = self.tokens.new_zeros(samples * self.padded_length, self.tokens.shape[1])
        values[self.rows] = self.tokens
        return TextEmbedding(values.unflatten(0, (samples, self.padded_length)), self.lengths)


def pack_text(captions: Sequence[Mapping[str, Tensor]], spec: ModelSpec) -> dict[str, PackedText]:
    """From what the text encoder gave for each caption of a batch."""
    shapes = spec.text_shapes()
    return {name: PackedText.of([each[name] for each in captions], length) for name, (length, _) in shapes.items()}


def pad_text(captions: Sequence[Mapping[str, Tensor]], spec: ModelSpec) -> Text:
    """From what the text encoder gave for each caption of a batch."""
    return {name: packed.padded() for name, packed in pack_text(captions, spec).items()}
