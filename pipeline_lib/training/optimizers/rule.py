"""What the optimizers share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pipeline_lib.config.schema import Optimizer
from pipeline_lib.parallel.pieces import Piece, Pieces
from pipeline_lib.training.saved import Tensors

MOMENTS = ("exp_avg", "exp_avg_sq")


class Rule(ABC):
    """Its state is saved as `WEIGHT/exp_avg` and so on, in fp32 and laid out like the weight."""

    optimizer: torch.optim.Optimizer

    def __init__(self, masters: Pieces, settings: Optimizer) -> None:
        self._masters, self.settings = masters, settings
        self.held = {name: piece for name, piece in masters.items() if len(piece.values)}

    def groups(self) -> list[dict[str, Any]]:
        by_decay: dict[float, list[Tensor]] = {}
        for name, piece in self.held.items():
            by_decay.setdefault(self.decay_of(name), []).append(piece.values)
        return [{"params": values, "weight_decay": decay} for decay, values in by_decay.items()]

    def decay_of(self, name: str) -> float:
        # Biases, norm gains and modulation tables set scales and offsets, which decay would only distort.
        return self.settings.weight_decay * (name.endswith(".weight") and len(self.held[name].shape) > 1)

    def update(self, gradients: list[Tensor], lr: float) -> None:
        """One gradient for each of the masters."""
        for piece, gradient in zip(self._masters.values(), gradients, strict=True):
            piece.values.grad = gradient
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.step()
        for piece in self._masters.values():
            piece.values.grad = None

    def step(self) -> None:
        self.optimizer.step()

    def scalars(self) -> dict[str, float]:
        """State that belongs to no one weight."""
        return {}

    @abstractmethod
    def state(self) -> Iterator[tuple[str, Piece]]:
        """After at least one update."""

    @abstractmethod
    def restore(self, saved: Tensors, updates: int, scalars: dict[str, float]) -> None: ...
