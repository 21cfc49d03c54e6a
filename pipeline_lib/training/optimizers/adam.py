"""Adam and AdamW."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pipeline_lib.config.schema import Optimizer
from pipeline_lib.parallel.pieces import Piece, Pieces
from pipeline_lib.training.optimizers.rule import MOMENTS, Rule
from pipeline_lib.training.saved import Tensors


class Adam(Rule):
    def __init__(self, masters: Pieces, settings: Optimizer) -> None:
        super().__init__(masters, settings)
        by_decay: dict[float, list[Tensor]] = {}
        for name, piece in self.held.items():
            by_decay.setdefault(self.decay_of(name), []).append(piece.values)
        groups = [{"params": values, "weight_decay": decay} for decay, values in by_decay.items()]
        kind = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
        self.optimizer: Any = kind(groups, settings.lr, settings.betas, settings.eps, fused=True)

    def step(self, lr: float, skip: Tensor) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.found_inf = skip.float()  # The fused kernel heeds it, as it does for torch's GradScaler.
        self.optimizer.step()

    def state(self) -> Iterator[tuple[str, Piece]]:
        for name, piece in self.held.items():
            for kind in MOMENTS:
                yield f"{name}/{kind}", piece.holding(self.optimizer.state[piece.values][kind])

    def restore(self, saved: Tensors, scalars: dict[str, float]) -> None:
        for piece in self.held.values():
            moments = {kind: torch.empty_like(piece.values) for kind in MOMENTS}
            self.optimizer.state[piece.values] = moments | {"step": piece.values.new_tensor(self.updates)}
        saved.fill(dict(self.state()))
