"""Convert pixels to and from the VAE's range, sample its posterior, and normalise latents."""

import torch
from einops import rearrange
from torch import Tensor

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
    """A sample of the VAE's posterior in fp32 or, without noise, its mean."""
    mean, log_variance = moments.float().chunk(2, dim=1)
    return mean if noise is None else mean + noise * torch.exp(0.5 * log_variance.clamp(*_LOG_VARIANCE_RANGE))


def normalise(latents: Tensor, spec: ModelSpec) -> Tensor:
    return (latents - _per_channel(spec.latents_mean, latents)) / _per_channel(spec.latents_std, latents)


def normalise_moments(moments: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """The mean and log-variance, [B, 2C, ...], of the posterior of latents that are normalised by these."""
    own_mean, log_variance = moments.float().chunk(2, dim=1)
    log_variance = log_variance.clamp(*_LOG_VARIANCE_RANGE) - 2 * std.log()
    return torch.cat([(own_mean - mean) / std, log_variance], dim=1).to(moments.dtype)


def denormalise(latents: Tensor, spec: ModelSpec) -> Tensor:
    return latents * _per_channel(spec.latents_std, latents) + _per_channel(spec.latents_mean, latents)


def _per_channel(values: tuple[float, ...], like: Tensor) -> Tensor:
    return like.new_tensor(values).view(1, -1, 1, 1, 1)
