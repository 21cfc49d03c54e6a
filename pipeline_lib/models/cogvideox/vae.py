"""The CogVideoX VAE, with a faster, channels-last encoder."""

from typing import Any

import torch
from torch import Tensor

from pipeline_lib.models.cogvideox import CHUNK_FRAMES
from pipeline_lib.models.optimizations.channels_last import ChannelsLastEncoder, History
from pipeline_lib.models.vae import DiffusersVAE


class FastEncoder(ChannelsLastEncoder):
    repeats_first_frame = True

    def _features(self, pixels_bthwc: Tensor) -> Tensor:
        # The same chunks as in diffusers, since a norm spans one. The first takes what is over.
        history = History()
        frames = pixels_bthwc.shape[1]
        size = self._vae.num_sample_frames_batch_size
        chunks = pixels_bthwc.tensor_split(list(range(size + frames % size, frames, size)), 1)
        return torch.cat([self._chunk(chunk, history) for chunk in history.through(chunks)], dim=1)

    def _chunk(self, pixels: Tensor, history: History) -> Tensor:
        x = self._enter(pixels, history)
        for level in (*self._encoder.down_blocks, self._encoder.mid_block):
            for block in level.resnets:
                x = self._residual_block(block, x, history)
            for layer in getattr(level, "downsamplers", None) or ():
                x = self._halve(layer.conv, _pairs_averaged(x.total()) if layer.compress_time else x.total())
        return self._leave(self._encoder.norm_out, x, history)


def _pairs_averaged(x: Tensor) -> Tensor:
    """Average each pair of frames. Of an odd number of frames, the first stays alone."""
    alone = x.shape[1] % 2
    means = x[:, alone::2].lerp(x[:, alone + 1 :: 2], 0.5)
    return torch.cat([x[:, :1], means], dim=1) if alone else means


class CogVideoXVAE(DiffusersVAE):
    fast_encoder_class = FastEncoder

    def __init__(self, vae: Any) -> None:
        super().__init__(vae)
        vae.num_sample_frames_batch_size = CHUNK_FRAMES  # The store's keys say so, whatever diffusers' default.

    @property
    def is_usual(self) -> bool:
        return self._vae.config.act_fn in ("silu", "swish") and self._vae.encoder.conv_in.pad_mode != "replicate"
