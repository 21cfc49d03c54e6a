"""AdamW with its schedule, clipping and fp16 loss scale, and the moving average of the weights."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from pipeline_lib.config.schema import Train


def learning_rate(step: int, train: Train) -> float:
    """For the step of this number, counted from 1. No step gets a rate of zero."""
    warmup = train.schedule.warmup_steps
    if step <= warmup:
        return train.optimizer.lr * step / warmup
    done = (step - warmup - 1) / (train.steps - warmup)
    share = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return train.optimizer.lr * share[train.schedule.name]


class Optimizer:
    def __init__(self, parameters: dict[str, nn.Parameter], train: Train, loss_scaling: bool) -> None:
        self._parameters, self._train = parameters, train
        # Biases, norm gains and modulation tables set scales and offsets, which decay would only distort.
        decayed = {name for name, each in parameters.items() if name.endswith(".weight") and each.ndim > 1}
        self._names = sorted(decayed) + sorted(parameters.keys() - decayed)
        ordered, settings = [parameters[name] for name in self._names], train.optimizer
        groups: list[dict[str, Any]] = [
            {"params": ordered[: len(decayed)]},
            {"params": ordered[len(decayed) :], "weight_decay": 0.0},
        ]
        self._adamw = torch.optim.AdamW(
            groups, settings.lr, settings.betas, settings.eps, settings.weight_decay, fused=True
        )
        self._scaler = torch.amp.GradScaler(ordered[0].device.type, enabled=loss_scaling)
        self.scales_loss = loss_scaling
        self.ema = {name: each.detach().clone() for name, each in parameters.items() if train.ema.enabled}

    def backward(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()

    def clip(self) -> Tensor:
        """Returns the gradient's norm before clipping."""
        self._scaler.unscale_(self._adamw)
        return nn.utils.clip_grad_norm_(self._parameters.values(), self._train.max_grad_norm or math.inf, foreach=True)

    def finish_step(self, step: int, apply: bool) -> None:
        if apply:
            for group in self._adamw.param_groups:
                group["lr"] = learning_rate(step, self._train)
            self._scaler.step(self._adamw)
            self._average(step)
        self._scaler.update()
        self._adamw.zero_grad()

    @torch.no_grad()
    def _average(self, step: int) -> None:
        if self.ema:
            # The average then spans about the last tenth of the run, until it reaches its set length.
            decay = min(self._train.ema.decay, step / (step + 9))
            current: list[Tensor] = [self._parameters[name] for name in self.ema]
            torch._foreach_lerp_(list(self.ema.values()), current, 1 - decay)

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The moments by name, and the loss scale."""
        by_number = self._adamw.state_dict()["state"]
        moments = {f"{self._names[at]}/{kind}": value for at, each in by_number.items() for kind, value in each.items()}
        return moments, self._scaler.state_dict()

    def restore(self, moments: dict[str, Tensor], loss_scale: dict[str, Any]) -> None:
        numbers = {name: number for number, name in enumerate(self._names)}
        by_number: dict[int, dict[str, Tensor]] = {}
        for key, value in moments.items():
            name, kind = key.split("/")
            by_number.setdefault(numbers[name], {})[kind] = value
        self._adamw.load_state_dict(self._adamw.state_dict() | {"state": by_number})
        if loss_scale:  # Empty if `auto` chose no fp16 on the machine that saved it.
            self._scaler.load_state_dict(loss_scale)
