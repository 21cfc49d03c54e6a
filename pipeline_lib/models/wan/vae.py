"""The Wan 2.1 and 2.2 VAEs, with a faster, channels-last encoder."""

from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import WanResample, WanResidualBlock, WanResidualDownBlock
from einops import rearrange
from torch import Tensor
from torch.nn import functional

from pipeline_lib.models.optimizations.channels_last import ChannelsLastEncoder, History, Sum
from pipeline_lib.models.optimizations.policy import causal_chunk_frames
from pipeline_lib.models.vae import DiffusersVAE


class FastEncoder(ChannelsLastEncoder):
    def _features(self, pixels_bthwc: Tensor) -> Tensor:
        history = History()
        size = causal_chunk_frames(*pixels_bthwc.shape[2:4])
        chunks = pixels_bthwc.tensor_split(list(range(1 + size, pixels_bthwc.shape[1], size)), 1)
        return torch.cat([self._chunk(chunk, history) for chunk in history.through(chunks)], dim=1)

    def _chunk(self, pixels: Tensor, history: History) -> Tensor:
        if patch := self._vae.config.patch_size:
            pixels = rearrange(pixels, "b t (h y) (w x) c -> b t h w (c x y)", y=patch, x=patch)
        x = self._enter(pixels, history)
        middle = self._encoder.mid_block
        for layer in (*self._encoder.down_blocks, middle.resnets[0], middle.attentions[0], middle.resnets[1]):
            x = self._layer(layer, x, history)
        return self._leave(self._encoder.norm_out, x, history)

    def _layer(self, layer: Any, x: Sum, history: History) -> Sum:
        if isinstance(layer, WanResidualBlock):
            return self._residual_block(layer, x, history)
        if isinstance(layer, WanResample):
            return self._downsample(layer, x.total(), history)
        if isinstance(layer, WanResidualDownBlock):
            x = Sum.of(x.total())
            shortcut = _averaged(layer.avg_shortcut, x.product)
            for inner in filter(None, (*layer.resnets, layer.downsampler)):
                x = self._layer(inner, x, history)
            return Sum(x.product, x.bias, shortcut if x.residual is None else shortcut.add_(x.residual))
        # Attention, at the smallest size, where diffusers' code is fast enough.
        return Sum.of(layer(x.total().movedim(-1, 1)).movedim(1, -1))

    def _downsample(self, layer: Any, x: Tensor, history: History) -> Sum:
        smaller = self._halve(layer.resample[1], x)
        if layer.mode != "downsample3d":
            return smaller
        x = smaller.total()
        last = history.get(layer.time_conv)
        history[layer.time_conv] = x[:, -1:].clone()
        if last is not None:
            return self._convolve(layer.time_conv, torch.cat([last, x], 1), stride=(2, 1, 1), padding=(0, 0, 0))
        parts = [x[:, :1]]  # A clip's first frame passes as it is.
        if x.shape[1] > 1:
            parts.append(self._convolve(layer.time_conv, x, stride=(2, 1, 1), padding=(0, 0, 0)).total())
        return Sum.of(torch.cat(parts, 1))


def _averaged(layer: Any, x: Tensor) -> Tensor:
    """Wan 2.2's shortcut around a level. A clip's first frame is paired with zeros."""
    if lacking := -x.shape[1] % layer.factor_t:
        x = functional.pad(x, (0, 0, 0, 0, 0, 0, lacking, 0))
    sizes = {"s": layer.factor_t, "y": layer.factor_s, "x": layer.factor_s}
    gathered = rearrange(x, "b (t s) (h y) (w x) c -> b t h w (c s y x)", **sizes)
    return gathered.unflatten(-1, (layer.out_channels, -1)).mean(-1)


class WanVAE(DiffusersVAE):
    fast_encoder_class = FastEncoder
