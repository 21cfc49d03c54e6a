"""LTX-2's sound: from samples through a mel spectrogram to latents, and back through its vocoder."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from transformers.audio_utils import mel_filter_bank

from pipeline_lib.audio import Audio
from pipeline_lib.models.latents import normalise_moments
from pipeline_lib.models.ltx2.spec import MEL_FRAMES_PER_LATENT

_WINDOW = 1024
_FLOOR = 1e-5


def log_mel(samples: Tensor, sample_rate: int, hop: int, bins: int) -> Tensor:
    """[channels, N] -> [channels, N / hop + 1, bins]: of magnitudes, on Slaney's scale, with centred windows."""
    window = torch.hann_window(_WINDOW)
    magnitudes = torch.stft(samples, _WINDOW, hop, window=window, pad_mode="reflect", return_complex=True).abs()
    filters = mel_filter_bank(_WINDOW // 2 + 1, bins, 0, sample_rate / 2, sample_rate, "slaney", "slaney")
    return (magnitudes.mT @ torch.from_numpy(filters).float()).clamp(min=_FLOOR).log()


class LTX2AudioVAE:
    """Both models are small, and run in fp32. A latent's channels are the VAE's, each with its frequency bands."""

    def __init__(self, vae: Any, load_vocoder: Callable[[], Any]) -> None:
        self._vae = vae
        self._load_vocoder = load_vocoder
        self._mean = vae.latents_mean[:, None]
        self._std = vae.latents_std[:, None]

    @torch.no_grad()
    def encode(self, samples: Tensor) -> Tensor:
        config = self._vae.config
        mel = log_mel(samples, config.sample_rate, config.mel_hop_length, config.mel_bins)
        # The VAE is causal, so its first latent has one frame, and the last frames would begin one too many.
        moments = self._vae.encode(mel[None, :, :-MEL_FRAMES_PER_LATENT].to(self._vae.device)).latent_dist.parameters
        return normalise_moments(rearrange(moments, "b c t m -> b (c m) t"), self._mean, self._std)[0]

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Audio:
        latents = latents.to(self._vae.device) * self._std + self._mean
        mel = self._vae.decode(rearrange(latents, "(c m) t -> 1 c t m", c=self._vae.config.latent_channels)).sample
        samples = self._vocoder(mel)[0].nan_to_num().clamp(-1, 1)
        return Audio(samples.cpu().numpy(), self._vocoder.config.output_sampling_rate)

    @cached_property
    def _vocoder(self) -> Any:
        return self._load_vocoder().to(self._vae.device)
