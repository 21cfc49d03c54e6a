"""A run's held-out losses so far, which tell its best checkpoint."""

import math
from dataclasses import dataclass, field
from typing import Any

from pipeline_lib.store.checkpoints import Checkpoint


@dataclass
class Scores:
    key: str  # of what they were measured on
    losses: dict[int, float] = field(default_factory=dict)  # by step

    @classmethod
    def resumed(cls, key: str, checkpoint: Checkpoint | None) -> "Scores":
        """Those that were measured on something else are dropped, since they do not compare."""
        saved = checkpoint.meta["held_out"] if checkpoint else None
        return cls(key, dict(saved["losses"]) if saved and saved["key"] == key else {})

    def add(self, step: int, loss: float) -> None:
        if math.isfinite(loss):
            self.losses[step] = loss

    @property
    def best_step(self) -> int | None:
        return min(self.losses, key=self.losses.__getitem__, default=None)

    def meta(self) -> dict[str, Any]:
        return {"key": self.key, "losses": list(self.losses.items())}
