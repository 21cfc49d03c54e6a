"""Prodigy (arxiv.org/abs/2306.06101, algorithm 4), which finds its own step size.

It gives what the authors' `prodigyopt` gives, which makes the host wait for the device twice for every tensor.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from pipeline_lib.checkpoint.shard import FlatShard, FlatShards
from pipeline_lib.checkpoint.weights import SavedTensors
from pipeline_lib.config.schema import OptimizerConfig
from pipeline_lib.training.optimizers.base import TrainerOptimizer

_SCALARS = ("d", "d_max", "d_numerator", "k")


class Prodigy(TrainerOptimizer):
    """`d` estimates the distance from the first weights, `p0`, to a solution. `s` sums the gradients that tell it."""

    def __init__(self, masters: FlatShards, settings: OptimizerConfig, among_ranks: bool) -> None:
        super().__init__(masters, settings)
        self._options = settings.prodigy
        self._among_ranks = among_ranks
        self._state: dict[str, dict[str, Tensor]] = {}
        self._scalars: Tensor
        self._set({"d": self._options.d0, "d_max": self._options.d0, "d_numerator": 0, "k": 0})

    def step(self, skip: Tensor) -> None:
        options = self._options
        beta1, beta2 = self.settings.betas
        beta3 = math.sqrt(beta2) if options.beta3 is None else options.beta3
        if not self._state:
            self._start()
        d, d_max, numerator, k = self._scalars
        step_size = d * self.lr
        if options.use_bias_correction:
            step_size = step_size * (1 - beta2 ** (k + 1)).sqrt() / (1 - beta1 ** (k + 1))

        s_weight = (d if options.safeguard_warmup else step_size) / options.d0
        progress, denominator = self._accumulate(d, s_weight, (beta1, beta2, beta3), skip)
        numerator = beta3 * numerator + progress * step_size / options.d0
        estimate = options.d_coef * numerator / denominator
        new_d = torch.where(d == options.d0, torch.maximum(d, estimate), d)
        d_max = torch.maximum(d_max, estimate)
        new_d = torch.minimum(d_max, new_d * (options.growth_rate or math.inf))

        moves = ~skip & (denominator > 0)  # Until a gradient is not zero, there is no estimate.
        self._scalars = torch.where(moves, torch.stack([new_d, d_max, numerator, k + 1]), self._scalars)
        new_d = self._scalars[0]
        self._move(torch.where(moves, step_size, 0).float(), (new_d * self.settings.eps).float(), (new_d / d).float())

    def _accumulate(self, d: Tensor, s_weight: Tensor, betas: tuple[float, float, float], skip: Tensor) -> Tensor:
        """Add d × the gradient to the moments. Returns its product with p0 − the weights, and the 1-norm of s."""
        # A skipped step adds a gradient of zero, and forgets nothing.
        keep1, keep2, keep3 = (torch.where(skip, 1.0, beta) for beta in betas)
        d = d.float()
        s_weight = s_weight.float()
        every = self._options.slice_p
        products = []
        norms = []
        for name, shard in self.held.items():
            weight = shard.values
            gradient = weight.grad
            state = self._state[name]
            assert gradient is not None
            if self.decay_of(name) and not self._options.decouple:
                gradient.add_(weight, alpha=self.decay_of(name))
            gradient.masked_fill_(skip, 0).mul_(d)
            if "exp_avg" in state:
                state["exp_avg"].mul_(keep1).add_(gradient, alpha=1 - betas[0])
            state["exp_avg_sq"].mul_(keep2).addcmul_(gradient, gradient, value=1 - betas[1])
            state["s"].mul_(keep3).addcmul_(gradient[::every], s_weight)
            products.append(torch.dot(gradient[::every], state["p0"] - weight[::every]))
            norms.append(state["s"].abs().sum())
        sums = torch.stack([torch.stack(products), torch.stack(norms)]).double().sum(1)
        if self._among_ranks:
            torch.distributed.all_reduce(sums)
        return sums

    def _move(self, step_size: Tensor, eps: Tensor, growth_of_d: Tensor) -> None:
        for name, shard in self.held.items():
            weight = shard.values
            state = self._state[name]
            if self.decay_of(name) and self._options.decouple:
                weight.addcmul_(weight, step_size, value=-self.decay_of(name))
            assert weight.grad is not None
            # With no first moment it follows the gradient times the new d, where `_accumulate` used the old one.
            direction = state["exp_avg"] if "exp_avg" in state else weight.grad * growth_of_d
            weight.addcmul_(direction / state["exp_avg_sq"].sqrt().add_(eps), step_size, value=-1)

    def scalars(self) -> dict[str, float]:
        return dict(zip(_SCALARS, self._scalars.tolist(), strict=True))

    def state(self) -> Iterator[tuple[str, FlatShard]]:
        for name, shard in self.held.items():
            for kind, values in sorted(self._state[name].items()):
                is_sliced = len(values) != len(shard.values)
                yield f"{name}/{kind}", FlatShard.whole(values) if is_sliced else shard.with_values(values)

    def restore(self, saved: SavedTensors, scalars: dict[str, Any]) -> None:
        self._start()
        # An earlier run whose first beta was 0 kept no first moment.
        saved.fill({key: shard for key, shard in self.state() if key in saved.shapes})
        self._set(scalars)

    def _start(self) -> None:
        for name, shard in self.held.items():
            first = shard.values[:: self._options.slice_p].clone(memory_format=torch.contiguous_format)
            state = {"p0": first, "s": torch.zeros_like(first), "exp_avg_sq": torch.zeros_like(shard.values)}
            if self.settings.betas[0]:
                state["exp_avg"] = torch.zeros_like(shard.values)
            self._state[name] = state

    def _set(self, scalars: dict[str, Any]) -> None:
        device = next(iter(self._masters.values())).values.device
        self._scalars = torch.tensor([scalars[name] for name in _SCALARS], dtype=torch.float64, device=device)
