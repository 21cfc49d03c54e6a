"""Prodigy (arxiv.org/abs/2306.06101), which finds its own step size."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import prodigyopt
import torch
from torch.overrides import TorchFunctionMode

from pipeline_lib.config.schema import Optimizer
from pipeline_lib.parallel.pieces import Piece, Pieces
from pipeline_lib.training.optimizers.rule import Rule
from pipeline_lib.training.saved import Tensors

_SCALARS = ("d", "d_max", "d_numerator", "k")


class _StayOnCpu(TorchFunctionMode):
    """The library sums its statistics over ranks in a tensor that it always moves to a GPU."""

    def __torch_function__(
        self, function: Callable[..., Any], types: object, arguments: tuple[Any, ...] = (), options: Any = None
    ) -> Any:
        return arguments[0] if function is torch.Tensor.cuda else function(*arguments, **(options or {}))


class Prodigy(Rule):
    def __init__(self, masters: Pieces, settings: Optimizer, among_ranks: bool) -> None:
        super().__init__(masters, settings)
        options = settings.prodigy.model_dump() | {"growth_rate": settings.prodigy.growth_rate or math.inf}
        self.optimizer = prodigyopt.Prodigy(
            self.groups(), settings.lr, settings.betas, eps=settings.eps, fsdp_in_use=among_ranks, **options
        )
        self._sums_on_cpu = among_ranks and next(iter(masters.values())).values.is_cpu

    def step(self) -> None:
        with _StayOnCpu() if self._sums_on_cpu else nullcontext():
            self.optimizer.step()
        self._set(self.scalars())  # As plain numbers, which is what a checkpoint gives back.

    def scalars(self) -> dict[str, float]:
        return {name: float(self.optimizer.param_groups[0][name]) for name in _SCALARS}

    def state(self) -> Iterator[tuple[str, Piece]]:
        for name, piece in self.held.items():
            state = self.optimizer.state[piece.values]
            for kind in sorted(state.keys() - {"step"}):
                # Where the first weights were all zero, the library keeps a single zero for them.
                values = state[kind] if state[kind].ndim else torch.zeros_like(state["s"])
                sliced = len(values) != len(piece.values)
                yield f"{name}/{kind}", Piece.whole(values) if sliced else piece.holding(values)

    def restore(self, saved: Tensors, updates: int, scalars: dict[str, float]) -> None:
        for piece in self.held.values():
            sliced = piece.values[:: self.settings.prodigy.slice_p]
            like = {"s": sliced, "p0": sliced, "exp_avg_sq": piece.values}
            if self.settings.betas[0]:
                like["exp_avg"] = piece.values
            state = {kind: each.new_zeros(len(each)) for kind, each in like.items()}
            self.optimizer.state[piece.values] = state | {"step": updates}
        # An earlier run whose first beta was 0 kept no first moment.
        saved.fill({key: piece for key, piece in self.state() if key in saved.shapes})
        self._set(scalars)

    def _set(self, scalars: dict[str, float]) -> None:
        for group in self.optimizer.param_groups:
            group.update(scalars)
