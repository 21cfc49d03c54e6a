"""Conversions between pixels, stored tensors and what a transformer is fed."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional

from pipeline_lib.console import say
from pipeline_lib.models.spec import ModelSpec

_LOG_VARIANCE_RANGE = (-30.0, 20.0)  # as in diffusers' DiagonalGaussianDistribution


def to_signed(pixels: Tensor, dtype: torch.dtype) -> Tensor:
    """Levels from 0 to 255 -> [-1, 1]."""
    return pixels.to(torch.float32, copy=True).div_(127.5).sub_(1).to(dtype)


def to_pixels(video_bcthw: Tensor) -> Tensor:
    """[-1, 1] -> uint8 [B, T, H, W, 3]."""
    levels = (video_bcthw.float() * 127.5 + 127.5).nan_to_num().round().clamp(0, 255)
    return rearrange(levels.to(torch.uint8), "b c t h w -> b t h w c")


def sample_posterior(moments: Tensor, noise: Tensor | None = None) -> Tensor:
    """An fp32 draw from the posterior, or its mean."""
    mean, log_variance = moments.float().chunk(2, dim=1)
    return mean if noise is None else mean + noise * torch.exp(0.5 * log_variance.clamp(*_LOG_VARIANCE_RANGE))


def normalise(latents: Tensor, spec: ModelSpec) -> Tensor:
    return (latents - _per_channel(spec.latents_mean, latents)) / _per_channel(spec.latents_std, latents)


def denormalise(latents: Tensor, spec: ModelSpec) -> Tensor:
    return latents * _per_channel(spec.latents_std, latents) + _per_channel(spec.latents_mean, latents)


@dataclass(frozen=True)
class PackedText:
    """A batch's embeddings end to end, in the dtype that they are stored in. Padded, they are mostly zeros."""

    tokens: Tensor  # [N, dim]
    places: Tensor  # [N]: each token's row among the padded batch's
    samples: int
    length: int

    @classmethod
    def of(cls, embeddings: list[Tensor], spec: ModelSpec) -> "PackedText":
        places = [torch.arange(len(each)) + number * spec.text_length for number, each in enumerate(embeddings)]
        return cls(torch.cat(embeddings), torch.cat(places), len(embeddings), spec.text_length)

    def changed(self, change: Callable[[Tensor], Tensor]) -> "PackedText":
        return replace(self, tokens=change(self.tokens), places=change(self.places))

    def padded(self) -> Tensor:
        """[B, text_length, dim], zeros after each caption."""
        rows = self.tokens.new_zeros(self.samples * self.length, self.tokens.shape[1])
        rows[self.places] = self.tokens
        return rows.unflatten(0, (self.samples, self.length))


def pad_text(embeddings: list[Tensor], spec: ModelSpec) -> Tensor:
    """fp32 [B, text_length, dim], zeros after each caption."""
    return torch.stack([functional.pad(each.float(), (0, 0, 0, spec.text_length - len(each))) for each in embeddings])


def _per_channel(values: tuple[float, ...], like: Tensor) -> Tensor:
    return like.new_tensor(values).view(1, -1, 1, 1, 1)


@torch.no_grad()
def decode_video(vae: Any, latents: Tensor) -> Tensor:
    """With a diffusers video VAE, to uint8 [B, T, H, W, 3]. In tiles if need be: the sampling before it was dear."""
    latents = latents.to(vae.device, vae.dtype)
    with suppress(torch.OutOfMemoryError):
        return to_pixels(vae.decode(latents).sample)
    say("The GPU has no room to decode this video whole, so it is decoded in tiles.")
    vae.enable_tiling()
    try:
        return to_pixels(vae.decode(latents).sample)
    finally:
        vae.disable_tiling()  # Tiles would change what it encodes.
