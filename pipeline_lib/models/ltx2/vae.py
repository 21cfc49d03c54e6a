"""LTX-2's video VAE, with a faster, channels-last encoder."""

from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional

from pipeline_lib.models.latents import normalise_moments
from pipeline_lib.models.optimizations.channels_last import ChannelsLastEncoder, History, Sum
from pipeline_lib.models.optimizations.policy import causal_chunk_frames
from pipeline_lib.models.vae import DiffusersVAE


def _pixel_norm(value: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(value, value.shape[-1:], eps=eps)


class FastEncoder(ChannelsLastEncoder):
    """diffusers' takes a whole clip at once. This one is as exact in chunks, since the encoder is causal."""

    repeats_first_frame = True

    def _features(self, pixels_bthwc: Tensor) -> Tensor:
        history = History()
        _, frames, height, width, _ = pixels_bthwc.shape
        length = 4 * causal_chunk_frames(height, width)  # Its patches make frames small. Any multiple of 8 is exact.
        chunks = pixels_bthwc.tensor_split(list(range(1 + length, frames, length)), dim=1)
        features = [self._chunk(each, history, number == 0) for number, each in enumerate(history.through(chunks))]
        mean, log_variance = torch.cat(features, dim=1).tensor_split([-1], dim=-1)
        return torch.cat([mean, log_variance.expand_as(mean)], dim=-1)  # All channels share one variance.

    def _chunk(self, pixels: Tensor, history: History, is_first: bool) -> Tensor:
        patch = self._encoder.patch_size
        x = self._enter(rearrange(pixels, "b t (h y) (w x) c -> b t h w (c x y)", y=patch, x=patch), history)
        for level in (*self._encoder.down_blocks, self._encoder.mid_block):
            for block in level.resnets:
                x = self._residual_block(block, x, history)
            for layer in getattr(level, "downsamplers", None) or ():
                x = self._downsample(layer, x.total(), history, is_first)
        return self._leave(self._encoder.norm_out, x, history)

    def _downsample(self, layer: Any, x: Tensor, history: History, is_first: bool) -> Sum:
        """Neighbouring pixels become channels, both after a convolution and in the shortcut around it."""
        frames, rows, columns = layer.stride
        if is_first and frames > 1:
            x = torch.cat([x[:, : frames - 1], x], dim=1)

        def gathered(each: Tensor) -> Tensor:
            return rearrange(each, "b (t s) (h y) (w x) c -> b t h w (c s y x)", s=frames, y=rows, x=columns)

        shortcut = gathered(x).unflatten(-1, (-1, layer.group_size)).mean(-1)
        convolved = self._convolve_causally(layer.conv, x, history)
        bias = convolved.bias.repeat_interleave(frames * rows * columns)
        return Sum(gathered(convolved.product).contiguous(), bias, shortcut)

    def _norm_of(self, norm: Any) -> tuple[Any, ...]:
        return _pixel_norm, (norm.eps,)


class LTX2VAE(DiffusersVAE):
    """Its latents are normalised, since no config has their mean and std for the spec to hold."""

    fast_encoder_class = FastEncoder

    @property
    def is_usual(self) -> bool:
        config = self._vae.config
        is_causal = config.encoder_causal and config.patch_size_t == 1
        return bool(
            is_causal and config.encoder_spatial_padding_mode == "zeros" and "conv" not in config.downsample_type
        )

    def encode(self, pixels_bthwc: Tensor) -> Tensor:
        return normalise_moments(super().encode(pixels_bthwc), *self._statistics())

    def _decode(self, latents: Tensor) -> Tensor:
        mean, std = self._statistics()
        timestep = latents.new_zeros(len(latents)) if self._vae.config.timestep_conditioning else None
        return self._vae.decode((latents * std + mean).to(latents.dtype), timestep).sample

    def _statistics(self) -> tuple[Tensor, Tensor]:
        vae = self._vae
        std = vae.latents_std.float() / vae.config.scaling_factor
        return vae.latents_mean.float().view(-1, 1, 1, 1), std.view(-1, 1, 1, 1)
