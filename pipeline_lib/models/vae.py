"""The VAE as the rest of Reelmill calls it, what those of diffusers share, and encoding in tiles."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Literal, Protocol

import torch
from einops import rearrange
from torch import Tensor

from pipeline_lib.audio import Audio
from pipeline_lib.console import say
from pipeline_lib.models.latents import to_pixels, to_signed
from pipeline_lib.models.optimizations.channels_last import ChannelsLastEncoder
from pipeline_lib.models.optimizations.policy import should_compile


class VAE(ABC):
    """Between pixels and latents. The latents are not normalised; the spec has their mean and std."""

    @abstractmethod
    def encode(self, pixels_bthwc: Tensor) -> Tensor:
        """Levels from 0 to 255, on any device -> the posterior's mean and log-variance, as [B, 2C, T, H, W]."""

    @abstractmethod
    def decode(self, latents: Tensor) -> Tensor:
        """[B, C, T, H, W], on any device -> uint8 [B, T, H, W, 3]."""

    def optimize(self, setting: bool | Literal["auto"], flops: float) -> str:
        """Choose how to encode a job of this size, given `runtime.tuned`. Returns the name of that choice."""
        return "built-in"

    def use_tiles(self) -> None:  # noqa: B027
        """Decode large frames in tiles from now on, if it can. That takes less memory and is less exact."""


class AudioVAE(Protocol):
    """Between stereo sound and latents, which are normalised."""

    def encode(self, samples: Tensor) -> Tensor:
        """[2, L × samples_per_latent], at the spec's sample rate -> the posterior's mean and log-variance, [2C, L]."""

    def decode(self, latents: Tensor) -> Audio:
        """From [C, L], on any device."""


class DiffusersVAE(VAE):
    """A VAE of diffusers, with the choice between its stock encoder and a faster one over the same weights."""

    fast_encoder_class: type[ChannelsLastEncoder] | None = None

    def __init__(self, vae: Any) -> None:
        self._vae = vae
        self.fast_encoder: ChannelsLastEncoder | None = None

    @property
    def is_usual(self) -> bool:
        """Whether it is built as the fast encoder takes it to be."""
        return True

    def optimize(self, setting: bool | Literal["auto"], flops: float) -> str:
        self.fast_encoder = None
        if setting is False or self.fast_encoder_class is None or not self.is_usual:
            return "stock"
        # On a CPU the convolutions are nearly all of the time, and compiling the rest never repays.
        device = self._vae.device
        compiled = should_compile(setting, flops if device.type == "cuda" else 0, device.type)
        if compiled:  # A job long enough for one is long enough for the other.
            torch.backends.cudnn.benchmark = True
        self.fast_encoder = self.fast_encoder_class(self._vae, compiled)
        return "tuned, compiled" if compiled else "tuned"

    @torch.no_grad()
    def encode(self, pixels_bthwc: Tensor) -> Tensor:
        pixels = pixels_bthwc.to(self._vae.device, non_blocking=True)
        if self.fast_encoder:
            return self.fast_encoder(pixels)
        video = rearrange(to_signed(pixels, self._vae.dtype), "b ... c -> b c ...").contiguous()
        return self._vae.encode(video).latent_dist.parameters

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """In tiles if need be, since the denoising before it was expensive."""
        vae = self._vae
        latents = latents.to(vae.device, vae.dtype)
        with suppress(torch.OutOfMemoryError):
            return to_pixels(self._decode(latents))
        say("The GPU has no room to decode this video whole, so it is decoded in tiles.")
        vae.enable_tiling()
        try:
            return to_pixels(self._decode(latents))
        finally:
            vae.disable_tiling()  # Tiles would change what it encodes.

    def use_tiles(self) -> None:
        self._vae.enable_tiling()

    def _decode(self, latents: Tensor) -> Tensor:
        return self._vae.decode(latents).sample


_OVERLAP = 0.25  # of a tile's side, at least


def tiled(encode: Callable[[Tensor], Tensor], side: int | None, stride: int) -> Callable[[Tensor], Tensor]:
    """`side` is a tile's and `stride` a latent's, in pixels. All tiles of a frame have one shape."""
    return partial(_encode_in_tiles, encode, side, stride) if side else encode


def _encode_in_tiles(encode: Callable[[Tensor], Tensor], side: int, stride: int, pixels_bthwc: Tensor) -> Tensor:
    height, width = (each // stride for each in pixels_bthwc.shape[2:4])
    rows, columns = min(height, side // stride), min(width, side // stride)
    if (rows, columns) == (height, width):
        return encode(pixels_bthwc)
    total = weights = None
    for top in _starts(height, rows):
        for left in _starts(width, columns):
            tile = encode(
                pixels_bthwc[:, :, top * stride : (top + rows) * stride, left * stride : (left + columns) * stride]
            )
            if total is None or weights is None:
                total = torch.zeros(*tile.shape[:3], height, width, device=tile.device)
                weights = torch.zeros(height, width, device=tile.device)
            weight = _trust(rows, tile.device)[:, None] * _trust(columns, tile.device)
            total[..., top : top + rows, left : left + columns] += tile * weight
            weights[top : top + rows, left : left + columns] += weight
    assert total is not None and weights is not None
    return (total / weights).to(tile.dtype)


def _starts(whole: int, tile: int) -> list[int]:
    steps = -(-(whole - tile) // max(1, int(tile * (1 - _OVERLAP))))
    return [(whole - tile) * step // max(1, steps) for step in range(steps + 1)]


def _trust(length: int, device: torch.device) -> Tensor:
    """It falls off steeply towards a tile's edge, where the VAE saw padding in the place of the picture."""
    places = torch.arange(length, device=device) + 0.5
    return torch.minimum(places, length - places) ** 3
