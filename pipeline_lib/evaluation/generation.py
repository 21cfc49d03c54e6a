"""Denoise with classifier-free guidance, step for step as the stock pipelines do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pipeline_lib.models.protocols import Predict


@torch.no_grad()
def denoise(
    predict: Predict,
    scheduler: Any,
    noise: Tensor,
    text: Tensor,
    negative_text: Tensor,
    steps: int,
    guidance: float,
    after_step: Callable[[], object] = lambda: None,
) -> Tensor:
    """Normalised latents, on the device of `noise`."""
    scheduler.set_timesteps(steps, device=noise.device)
    scheduler.set_begin_index(0)
    latents = noise
    for timestep in scheduler.timesteps:
        prediction = predict(latents, timestep.expand(len(latents)), text)
        if guidance > 1:
            unguided = predict(latents, timestep.expand(len(latents)), negative_text)
            prediction = unguided + guidance * (prediction - unguided)
        latents = scheduler.step(prediction, timestep, latents).prev_sample
        after_step()
    return latents
