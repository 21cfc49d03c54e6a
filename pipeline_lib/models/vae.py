"""The VAE as the rest of Reelmill calls it, what those of diffusers share, and encoding in tiles."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from einops import rearrange
from torch import Tensor

from pipeline_lib.models.latents import decode_video, to_signed
from pipeline_lib.models.optimizations.channels_last import ChannelsLastEncoder
from pipeline_lib.models.optimizations.policy import should_compile


class DiffusersVAE:
    fast_encoder_class: type[ChannelsLastEncoder]

    def __init__(self, vae: Any) -> None:
        self._vae = vae
        self.tuned: ChannelsLastEncoder | None = None

    @property
    def is_usual(self) -> bool:
        """Whether it is built as the tuned encoder takes it to be."""
        return True

    def optimize(self, setting: bool | Literal["auto"], flops: float) -> str:
        self.tuned, device = None, self._vae.device
        if setting is False or not self.is_usual:
            return "stock"
        # On a CPU the convolutions are nearly all of the time, and compiling the rest never repays.
        compiled = should_compile(setting, flops if device.type == "cuda" else 0, device.type)
        if compiled:  # A job long enough for one is long enough for the other.
            torch.backends.cudnn.benchmark = True
        self.tuned = self.fast_encoder_class(self._vae, compiled)
        return "tuned, compiled" if compiled else "tuned"

    @torch.no_grad()
    def encode(self, pixels_bthwc: Tensor) -> Tensor:
        pixels = pixels_bthwc.to(self._vae.device, non_blocking=True)
        if self.tuned:
            return self.tuned(pixels)
        video = rearrange(to_signed(pixels, self._vae.dtype), "b ... c -> b c ...").contiguous()
        return self._vae.encode(video).latent_dist.parameters

    def decode(self, latents: Tensor) -> Tensor:
        return decode_video(self._vae, latents)

    def use_tiles(self) -> None:
        self._vae.enable_tiling()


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
