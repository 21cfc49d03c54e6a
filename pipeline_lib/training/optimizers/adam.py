"""Adam and AdamW."""

from collections.abc import Iterator

import torch

from pipeline_lib.config.schema import Optimizer
from pipeline_lib.parallel.pieces import Piece, Pieces
from pipeline_lib.training.optimizers.rule import MOMENTS, Rule
from pipeline_lib.training.saved import Tensors


class Adam(Rule):
    def __init__(self, masters: Pieces, settings: Optimizer) -> None:
        super().__init__(masters, settings)
        kind = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
        self.optimizer = kind(self.groups(), settings.lr, settings.betas, settings.eps, fused=True)

    def state(self) -> Iterator[tuple[str, Piece]]:
        for name, piece in self.held.items():
            for kind in MOMENTS:
                yield f"{name}/{kind}", piece.holding(self.optimizer.state[piece.values][kind])

    def restore(self, saved: Tensors, updates: int, scalars: dict[str, float]) -> None:
        for piece in self.held.values():
            moments = {kind: torch.empty_like(piece.values) for kind in MOMENTS}
            self.optimizer.state[piece.values] = moments | {"step": piece.values.new_tensor(updates)}
        saved.fill(dict(self.state()))
