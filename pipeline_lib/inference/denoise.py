"""Denoise with classifier-free guidance, step for step as the stock pipelines do, and decode the result."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline_lib.conditioning.visual import VisualConditioning
from pipeline_lib.models.latents import denormalise
from pipeline_lib.models.protocols import VAE, Predict
from pipeline_lib.models.spec import ModelSpec
from pipeline_lib.randomness import Draws, Purpose, ids_of
from pipeline_lib.utils.hashing import digest


@dataclass(frozen=True)
class Conditions:
    text: Tensor
    negative_text: Tensor
    given: VisualConditioning
    guidance: float


def draws_for(prompt: str, take: int) -> Draws:
    """By the prompt's text, so that experiments, and edits to other prompts, share the noise."""
    return Draws(0, take, int(ids_of([digest(prompt)])[0]))


class Denoising:
    """A batch on its way from noise. It can pause, so that two experts need not share the device."""

    def __init__(self, scheduler: Any, noise: Tensor, steps: int, generators: list[torch.Generator]) -> None:
        """`generators`, one per sample and on the CPU, are for a scheduler that adds noise."""
        scheduler.set_timesteps(steps, device=noise.device)
        scheduler.set_begin_index(0)
        self.latents, self._scheduler, self._left = noise, scheduler, list(scheduler.timesteps)
        self._options = {"generator": generators} if "generator" in inspect.signature(scheduler.step).parameters else {}

    @classmethod
    def start(
        cls, scheduler: Any, shape: tuple[int, ...], steps: int, draws: Sequence[Draws], device: torch.device
    ) -> "Denoising":
        noise = torch.from_numpy(np.stack([each.normal(Purpose.GENERATION, shape) for each in draws]))
        seeds = [int(each.rng(Purpose.SAMPLING).integers(2**32)) for each in draws]
        return cls(scheduler, noise.to(device), steps, [torch.Generator().manual_seed(seed) for seed in seeds])

    @property
    def steps_left(self) -> int:
        return len(self._left)

    @torch.no_grad()
    def run(
        self, predict: Predict, conditions: Conditions, down_to: float, after_step: Callable[[], object] = lambda: None
    ) -> None:
        """Take the steps at noise levels of `down_to` and above."""
        device = self.latents.device
        text, negative_text = conditions.text.to(device), conditions.negative_text.to(device)
        given = conditions.given.to(device)
        while self._left and self._left[0] >= down_to * self._scheduler.config.num_train_timesteps:
            timestep = self._left.pop(0)
            timesteps = timestep.expand(len(self.latents))
            prediction = predict(*given.inputs(self.latents, timesteps, text))
            if conditions.guidance > 1:
                unguided = predict(*given.inputs(self.latents, timesteps, negative_text))
                prediction = unguided + conditions.guidance * (prediction - unguided)
            self.latents = self._scheduler.step(prediction, timestep, self.latents, **self._options)[0]
            after_step()
        if not self._left:
            self.latents = given.put_in(self.latents)


def decode_sample(latents: Tensor, frames: int, stills: Sequence[int], vae: VAE, spec: ModelSpec) -> np.ndarray:
    """uint8 [frames, H, W, 3] of one sample's [1, C, T, H, W]. `stills` are the latent frames given as images."""
    latents, stride = (
        denormalise(latents[:, :, spec.padding_frames(spec.latent_frames(frames)) :], spec),
        spec.temporal_compression,
    )
    video = vae.decode(latents)[0]
    # Past a video's start, an image's latent does not decode to that image.
    for place in (place for place in stills if place and stride > 1):
        video[(place - 1) * stride + 1 : place * stride + 1] = vae.decode(latents[:, :, place : place + 1])[0]
    return video.cpu().numpy()
