"""Adam and AdamW."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pipeline_lib.checkpoint.shard import FlatShard, FlatShards
from pipeline_lib.checkpoint.weights import SavedTensors
from pipeline_lib.config.schema import OptimizerConfig
from pipeline_lib.training.optimizers.base import MOMENTS, TrainerOptimizer


class Adam(TrainerOptimizer):
    def __init__(self, masters: FlatShards, settings: OptimizerConfig) -> None:
        super().__init__(masters, settings)
        by_decay: dict[float, list[Tensor]] = {}
        for name, shard in self.held.items():
            by_decay.setdefault(self.decay_of(name), []).append(shard.values)
        groups = [{"params": values, "weight_decay": decay} for decay, values in by_decay.items()]
        kind = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
        self.optimizer: Any = kind(groups, settings.lr, settings.betas, settings.eps, fused=True)

    def step(self, skip: Tensor) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = self.lr
        self.optimizer.found_inf = skip.float()  # The fused kernel heeds it, as it does for torch's GradScaler.
        self.optimizer.step()

    def state(self) -> Iterator[tuple[str, FlatShard]]:
        for name, shard in self.held.items():
            for kind in MOMENTS:
                yield f"{name}/{kind}", shard.with_values(self.optimizer.state[shard.values][kind])

    def restore(self, saved: SavedTensors, scalars: dict[str, Any]) -> None:
        for shard in self.held.values():
            moments = {kind: torch.empty_like(shard.values) for kind in MOMENTS}
            self.optimizer.state[shard.values] = moments | {"step": shard.values.new_tensor(self.updates)}
        saved.fill(dict(self.state()))
