"""Flow matching on a straight path: x = (1 − σ)·clean + σ·noise, with data at σ = 0."""

from torch import Tensor

_TIMESTEPS = 1000


class FlowMatching:
    def noisy(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
        return clean.lerp(noise, sigma.view(-1, 1, 1, 1, 1))

    def target(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
        return noise - clean

    def timestep(self, sigma: Tensor) -> Tensor:
        return sigma * _TIMESTEPS
