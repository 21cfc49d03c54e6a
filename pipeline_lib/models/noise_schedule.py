"""How noise is added to latents, and what a model is trained to predict from them."""

from typing import Protocol

from torch import Tensor

_TIMESTEPS = 1000


class NoiseSchedule(Protocol):
    """`sigma`, [B], runs from data at 0 to noise at 1."""

    def noisy(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor: ...

    def target(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor: ...

    def timestep(self, sigma: Tensor) -> Tensor: ...


class FlowMatching:
    """Flow matching on a straight path: x = (1 − σ)·clean + σ·noise, with the velocity as the target."""

    def noisy(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
        return clean.lerp(noise, sigma.view(-1, *[1] * (clean.ndim - 1)))

    def target(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
        return noise - clean

    def timestep(self, sigma: Tensor) -> Tensor:
        return sigma * _TIMESTEPS
