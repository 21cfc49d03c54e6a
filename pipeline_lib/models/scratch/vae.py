"""The built-in VAEs, which have no weights, and image VAEs, which give each frame a latent of its own."""

import math

import torch
from einops import einsum, rearrange
from torch import Tensor

from pipeline_lib.models.latents import to_pixels, to_signed
from pipeline_lib.models.optimizations.channels_last import ChannelsLastEncoder, History, Sum
from pipeline_lib.models.scratch import CHROMA_WAVES, LUMA_WAVES, SPATIAL_COMPRESSION, TEMPORAL_COMPRESSION
from pipeline_lib.models.vae import VAE, DiffusersVAE

_BLOCK = (TEMPORAL_COMPRESSION, SPATIAL_COMPRESSION, SPATIAL_COMPRESSION)
_LOG_VARIANCE = -30.0  # The posterior is a point.
_SMOOTHING_TURNS = 30
_SMOOTHING_STEP = 0.02
_FLAT_SLOPE = 0.1
_PULL_BACK = 0.1


def _wave(frequency: int, size: int) -> Tensor:
    """A function of the DCT, of mean square 1."""
    if frequency == 0:
        return torch.ones(size)
    return math.sqrt(2) * torch.cos(frequency * math.pi * (torch.arange(size) + 0.5) / size)


class DctVAE(VAE):
    """`builtin`, a fixed, causal VAE: the lowest cosine coefficients of small blocks.

    The first frame stands alone and the rest go in fours. Each 4×8×8 block keeps, per colour, its mean and its
    first coefficient in time, y and x.
    """

    def __init__(self, device: torch.device) -> None:
        waves = torch.meshgrid(*(_wave(1, size) for size in _BLOCK), indexing="ij")
        self._basis = torch.stack([torch.ones(_BLOCK), *waves]).to(device)  # orthogonal, and of mean square 1

    def encode(self, pixels_bthwc: Tensor) -> Tensor:
        video = rearrange(to_signed(pixels_bthwc.to(self._basis.device), torch.float32), "b t h w c -> b c t h w")
        video = torch.cat([video[:, :, :1]] * (TEMPORAL_COMPRESSION - 1) + [video], dim=2)
        mean = torch.cat([self._analyse(each) for each in video.split(1)])  # the same in any batch
        return torch.cat([mean, torch.full_like(mean, _LOG_VARIANCE)], dim=1)

    def decode(self, latents: Tensor) -> Tensor:
        """Seeks the video of least total variation with these coefficients; the plain inverse shows the blocks."""
        coefficients = latents.to(self._basis)
        video = before = self._synthesise(coefficients)
        for turn in range(_SMOOTHING_TURNS):
            ahead = video + turn / (turn + 3) * (video - before)
            before = video
            ahead -= _SMOOTHING_STEP * _variation_gradient(ahead)
            video = ahead + _PULL_BACK * self._synthesise(coefficients - self._analyse(ahead))
        first = video[:, :, :TEMPORAL_COMPRESSION].mean(2, keepdim=True)
        return to_pixels(torch.cat([first, video[:, :, TEMPORAL_COMPRESSION:]], dim=2))

    def _analyse(self, video: Tensor) -> Tensor:
        coefficients = einsum(_to_blocks(video), self._basis, "b c f t h y w x, k t y x -> b c k f h w")
        return coefficients.flatten(1, 2) / self._basis[0].numel()

    def _synthesise(self, coefficients: Tensor) -> Tensor:
        by_colour = coefficients.unflatten(1, (3, -1))
        return _from_blocks(einsum(by_colour, self._basis, "b c k f h w, k t y x -> b c f t h y w x"))


class LumaDctVAE(DctVAE):
    """`builtin-16`. As a video codec does, it keeps more of brightness than of colour, and so has edges that move."""

    def __init__(self, device: torch.device) -> None:
        axes = math.sqrt(3) * torch.nn.functional.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]), dim=1)
        functions = [
            torch.einsum("c,t,y,x->ctyx", axis, *map(_wave, frequencies, _BLOCK))
            for axis, waves in zip(axes, (LUMA_WAVES, CHROMA_WAVES, CHROMA_WAVES), strict=True)
            for frequencies in waves
        ]
        self._basis = torch.stack(functions).to(device)  # orthogonal, and of mean square 1

    def _analyse(self, video: Tensor) -> Tensor:
        coefficients = einsum(_to_blocks(video), self._basis, "b c f t h y w x, k c t y x -> b k f h w")
        return coefficients / self._basis[0].numel()

    def _synthesise(self, coefficients: Tensor) -> Tensor:
        return _from_blocks(einsum(coefficients, self._basis, "b k f h w, k c t y x -> b c f t h y w x"))


def _to_blocks(video: Tensor) -> Tensor:
    t, y, x = _BLOCK
    return rearrange(video, "b c (f t) (h y) (w x) -> b c f t h y w x", t=t, y=y, x=x)


def _from_blocks(blocks: Tensor) -> Tensor:
    return rearrange(blocks, "b c f t h y w x -> b c (f t) (h y) (w x)")


def _variation_gradient(video: Tensor) -> Tensor:
    down = video.diff(dim=3, append=video[:, :, :, -1:])
    across = video.diff(dim=4, append=video[..., -1:])
    weight = ((down.square() + across.square()).sum(1, keepdim=True) + _FLAT_SLOPE**2).rsqrt()
    down = down * weight
    across = across * weight
    return down.roll(1, 3) - down + across.roll(1, 4) - across


_PIXELS_AT_ONCE = 2**21


class _FastEncoder(ChannelsLastEncoder):
    def _features(self, pixels_bhwc: Tensor) -> Tensor:
        history = History()  # It stays empty, since an image has no frames before it.
        middle = self._encoder.mid_block
        x = self._enter(pixels_bhwc, history)
        for level in self._encoder.down_blocks:
            for block in level.resnets:
                x = self._residual_block(block, x, history)
            for layer in level.downsamplers or ():
                x = self._halve(layer.conv, x.total())
        x = self._residual_block(middle.resnets[0], x, history)
        if attention := middle.attentions[0]:
            x = Sum.of(attention(x.total().movedim(-1, 1)).movedim(1, -1))
        x = self._residual_block(middle.resnets[1], x, history)
        return self._leave(self._encoder.conv_norm_out, x, history)


class ImageVAE(DiffusersVAE):
    fast_encoder_class = _FastEncoder

    @property
    def is_usual(self) -> bool:
        config = self._vae.config
        return config.act_fn in ("silu", "swish") and set(config.down_block_types) == {"DownEncoderBlock2D"}

    def encode(self, pixels_bthwc: Tensor) -> Tensor:
        frames = pixels_bthwc.flatten(0, 1)
        moments = torch.cat([*map(super().encode, frames.split(_at_once(frames[0, ..., 0].numel())))])
        return rearrange(moments, "(b t) c h w -> b c t h w", b=len(pixels_bthwc))

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        frames = rearrange(latents.to(self._vae.device, self._vae.dtype), "b c t h w -> (b t) c h w").contiguous()
        pixels = frames[0, 0].numel() * 4 ** (len(self._vae.config.block_out_channels) - 1)
        decoded = torch.cat([self._vae.decode(some).sample for some in frames.split(_at_once(pixels))])
        return to_pixels(rearrange(decoded, "(b t) c h w -> b c t h w", b=len(latents)))


def _at_once(pixels_each: int) -> int:
    return max(1, _PIXELS_AT_ONCE // pixels_each)
