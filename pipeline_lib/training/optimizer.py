"""From gradients to new weights: the fp16 loss scale, clipping, the schedule, the update and the moving average."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from pipeline_lib.checkpoint.reader import SavedTensors
from pipeline_lib.checkpoint.shard import FlatShard
from pipeline_lib.config.schema import Train
from pipeline_lib.parallel.ema import Ema
from pipeline_lib.parallel.plugins.base import Plugin
from pipeline_lib.training.optimizers import make_optimizer

_CALM_STEPS_TO_GROW = 2000


def learning_rate(step: int, train: Train) -> float:
    """For the step of this number, counted from 1. No step gets a rate of zero."""
    warmup = train.schedule.warmup_steps
    if step <= warmup:
        return train.optimizer.lr * step / warmup
    done = (step - warmup - 1) / (train.steps - warmup)
    share = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return train.optimizer.lr * share[train.schedule.name]


@dataclass
class LossScale:
    """Multiplies the loss, so that small fp16 gradients do not round to zero."""

    value: float
    calm_steps: int = 0

    def follow(self, overflowed: bool) -> None:
        self.calm_steps += 1
        if overflowed:
            self.value, self.calm_steps = max(1.0, self.value / 2), 0
        elif self.calm_steps == _CALM_STEPS_TO_GROW:
            self.value, self.calm_steps = self.value * 2, 0


class Optimizer:
    """The same arithmetic under every plugin, on this rank's pieces."""

    def __init__(self, plugin: Plugin, train: Train, world_size: int, dtype: torch.dtype) -> None:
        self._plugin, self._train, self._world_size = plugin, train, world_size
        self._copies = 1 if plugin.sharded else world_size
        self._rule = make_optimizer(plugin.masters, train.optimizer, among_ranks=plugin.sharded and world_size > 1)
        self.loss_scale = LossScale(train.loss_scale) if dtype == torch.float16 else None
        self.ema = Ema(plugin.masters, train.ema)

    def backward(self, loss: Tensor) -> None:
        """Of this rank's term of the step's loss, which is the sum over ranks."""
        self._plugin.backward(loss * self._scale)

    def squared_norm(self) -> Tensor:
        """This rank's term of the sum that is the squared norm of the gradient."""
        norms = torch._foreach_norm([each for each in self._plugin.gradients() if len(each)], 2, torch.float32)
        return (torch.stack(norms).double() * self._to_true).square().sum() / self._copies

    def update(self, step: int, loss: Tensor, grad_norm: Tensor) -> None:
        """Queue the update. The device clips it, and skips it if either number is not finite."""
        skip = ~(loss.isfinite() & grad_norm.isfinite())
        most = self._train.max_grad_norm
        clipping = (most / (grad_norm + 1e-6)).clamp(max=1) if most else torch.ones_like(grad_norm)
        factor = (clipping * self._to_true).float()

        def apply(gradients: list[Tensor]) -> None:
            torch._foreach_mul_(gradients, factor)
            self._rule.update(gradients, learning_rate(step, self._train), skip)

        self._plugin.step(apply)
        self._plugin.clear_gradients()

    def finish_step(self, loss: float, grad_norm: float) -> bool:
        """After `update`, once the host knows the same two numbers. Returns whether the weights changed."""
        finite = math.isfinite(loss) and math.isfinite(grad_norm)
        if not finite:
            self._rule.take_back()
        self.ema.follow(updated=finite)
        if self.loss_scale and math.isfinite(loss):  # A bad clip says nothing about the scale.
            self.loss_scale.follow(overflowed=not finite)
        return finite

    def shards(self) -> Iterator[tuple[str, FlatShard]]:
        """All tensors of a checkpoint."""
        moments = self._rule.state() if self._rule.updates else ()
        kinds = {"raw": self._plugin.masters.items(), "ema": self.ema.shards.items(), "optimizer": moments}
        return ((f"{kind}/{name}", shard) for kind, shards in kinds.items() for name, shard in shards)

    def meta(self) -> dict[str, Any]:
        scale = asdict(self.loss_scale) if self.loss_scale else None
        return {
            "updates": self._rule.updates,
            "loss_scale": scale,
            "scalars": self._rule.scalars(),
            "ema_age": self.ema.age,
        }

    def restore(self, moments: SavedTensors, meta: dict[str, Any]) -> None:
        """All but the weights and their average."""
        self._rule.updates = meta["updates"]
        if self._rule.updates:
            self._rule.restore(moments, meta["scalars"])
        if self.loss_scale and meta["loss_scale"]:  # `auto` may have chosen otherwise on the machine that saved it.
            self.loss_scale = LossScale(**meta["loss_scale"])

    @property
    def _scale(self) -> float:
        return self.loss_scale.value if self.loss_scale else 1.0

    @property
    def _to_true(self) -> float:
        """Plugins take the mean over ranks. Undone before the backward pass, that would make fp16 overflow sooner."""
        return self._world_size / self._scale
