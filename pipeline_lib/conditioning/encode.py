"""Degrades and encodes conditioning frames. Extraction, inference and the library all come through here."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pipeline_lib.conditioning.cached import ConditionKind
from pipeline_lib.conditioning.control import GREY
from pipeline_lib.conditioning.degradations import Degradation, draw_strength
from pipeline_lib.conditioning.masks import AnyGenerator, numpy_generator
from pipeline_lib.config.schema import Degradations, Noising
from pipeline_lib.models.spec import ModelSpec
from pipeline_lib.models.vae import VAE


def encode_condition(
    kind: ConditionKind, frames_thwc: Tensor, vae: VAE, spec: ModelSpec, degradation: Degradation | None = None
) -> Tensor:
    """The VAE's moments, [2C, T, H, W], of one kind of conditioning, from a clip's uint8 frames."""
    return torch.cat([vae.encode(each[None])[0] for each in videos_of(kind, frames_thwc, spec, degradation)], dim=1)


def videos_of(
    kind: ConditionKind, frames_thwc: Tensor, spec: ModelSpec, degradation: Degradation | None
) -> list[Tensor]:
    """The videos that make up one kind of conditioning. Each is encoded alone, and their moments are joined in time."""
    if degradation:
        video = degrade(frames_thwc, degradation)
        if spec.causal:
            return [video]
        return [video, video[:1].clone()]
    if kind is ConditionKind.PADDED:
        video = torch.full(frames_thwc.shape, GREY, dtype=torch.float16)
        video[0] = frames_thwc[0]
        return [video]
    images = {
        ConditionKind.FIRST: frames_thwc[:1],
        ConditionKind.LAST: frames_thwc[-1:],
        ConditionKind.EACH: frames_thwc[:: spec.temporal_compression],
    }
    return list(images[kind].clone().split(1))  # A view would keep the whole clip while it waits for its batch.


class Degrader:
    """Degrades conditioning frames at random, so that a model learns to continue imperfect video.

    `settings` may have `downsample_spatial`, `downsample_temporal`, `gaussian_pixel` and `gaussian_feature`, each
    with a `probability` and a `strength` range. They and their defaults are those of `train.degradations`.
    """

    def __init__(self, settings: Mapping[str, Any] | Degradations | None = None) -> None:
        if settings is None:
            settings = {}
        self._settings = Degradations.model_validate(settings)

    def frames(self, frames_thwc: Tensor | np.ndarray, generator: AnyGenerator) -> Tensor:
        """A copy of one video, uint8 [T, H, W, C], with a draw of spatial and temporal downsampling and pixel noise."""
        if isinstance(frames_thwc, np.ndarray):
            frames_thwc = torch.from_numpy(frames_thwc.copy())  # torch takes no read-only or reversed array.
        if frames_thwc.dtype != torch.uint8 or frames_thwc.ndim != 4 or frames_thwc.shape[3] > 4:
            raise ValueError(f"frames must be uint8 [T, H, W, C], not {frames_thwc.dtype} {list(frames_thwc.shape)}")
        return degrade(frames_thwc, Degradation.draw(self._settings, numpy_generator(generator)))

    def latents(self, latents: Tensor, generator: AnyGenerator) -> Tensor:
        """A copy of normalised latents, [C, T, H, W] or [B, C, T, H, W], with a draw of noise for each sample."""
        if not latents.is_floating_point() or latents.ndim not in (4, 5):
            found = f"{latents.dtype} {list(latents.shape)}"
            raise ValueError(f"latents must be floats, [C, T, H, W] or [B, C, T, H, W], not {found}")
        if latents.ndim == 5:
            return torch.stack([self.latents(sample, generator) for sample in latents])
        rng = numpy_generator(generator)
        return degrade_latents(latents.clone(), self._settings.gaussian_feature, rng, rng)


def degrade(frames_thwc: Tensor, degradation: Degradation) -> Tensor:
    """Apply pixel degradations to a uint8 video. The result is uint8 too, as a user's imperfect video is."""
    rng = np.random.Generator(np.random.Philox(key=degradation.noise_seed))
    degraded = torch.empty_like(frames_thwc)
    size = frames_thwc.shape[1:3]
    for number in range(len(frames_thwc)):
        # A kept frame is held. Blending with the next would show a model the frames that it is to predict.
        frame = frames_thwc[number - number % degradation.temporal].permute(2, 0, 1)[None].float()
        if degradation.spatial > 1:
            small = functional.interpolate(frame, [max(1, side // degradation.spatial) for side in size], mode="area")
            frame = functional.interpolate(small, size, mode="bilinear")
        if degradation.noise:
            noise = torch.from_numpy(rng.standard_normal(frame.shape, np.float32)).to(frame.device)
            frame = frame.lerp(GREY + GREY * noise, degradation.noise)
        degraded[number] = frame[0].permute(1, 2, 0).round().clamp(0, 255)
    return degraded


def degrade_latents(
    latents: Tensor, settings: Noising, strength_rng: np.random.Generator, noise_rng: np.random.Generator
) -> Tensor:
    """One sample's normalised latents as (1 − s)·x + s·noise, at a drawn strength s, which may be 0."""
    strength = draw_strength(settings, strength_rng)
    if not strength:
        return latents
    noise = torch.from_numpy(noise_rng.standard_normal(tuple(latents.shape), np.float32))
    return latents.lerp(noise.to(latents), strength)
