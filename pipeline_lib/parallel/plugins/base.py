"""What the training loop asks of a plugin, and what a plugin is given."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from pipeline_lib.checkpoint.shard import FlatShard, FlatShards
from pipeline_lib.config.schema import Runtime
from pipeline_lib.models.protocols import Denoiser, Inputs
from pipeline_lib.parallel.worker import Worker


@dataclass(frozen=True)
class Setup:
    worker: Worker
    runtime: Runtime
    dtype: torch.dtype  # of the model's products
    build: Callable[[torch.device], Denoiser]
    example: Inputs  # small, and on the worker's device
    frozen: bool = False  # whether most weights are


class Plugin(Protocol):
    denoiser: Denoiser
    masters: FlatShards
    """This rank's part of the trainable weights, in fp32. The optimizer and checkpoints see nothing else."""
    sharded: bool
    """Whether each master is on one rank alone, rather than on all."""
    lock_step: bool
    """Whether every rank must run equally many passes."""

    def predict(self, *inputs: Tensor) -> Tensor: ...

    def one_pass(self, last: bool) -> AbstractContextManager[object]:
        """Around a forward and backward pass. After a step's last, gradients are the mean over ranks."""

    def backward(self, loss: Tensor) -> None: ...

    def gradients(self) -> list[Tensor]:
        """Of the masters, in their order and in any dtype."""

    def step(self, update: Callable[[list[Tensor]], None]) -> None:
        """Call `update` with the gradients in fp32, then publish the masters."""

    def clear_gradients(self) -> None: ...

    def publish(self) -> None:
        """Make the model compute with what the masters now hold. Every rank must call it."""


class Single:
    sharded = lock_step = False

    def __init__(self, denoiser: Denoiser) -> None:
        self.denoiser, self._parameters = denoiser, denoiser.trainable()
        self.masters = {name: self._piece(each) for name, each in self._parameters.items()}
        self._gradients: list[Tensor] = []

    def predict(self, *inputs: Tensor) -> Tensor:
        return self.denoiser.module(*inputs)

    def one_pass(self, last: bool) -> AbstractContextManager[object]:
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def gradients(self) -> list[Tensor]:
        if not self._gradients:  # Once a step, since a GPU idles while the host goes over a thousand tensors.
            whole = (torch.zeros_like(each) if each.grad is None else each.grad for each in self._parameters.values())
            self._gradients = [self._piece(each).values for each in whole]
        return self._gradients

    def step(self, update: Callable[[list[Tensor]], None]) -> None:
        update(self.gradients())

    def clear_gradients(self) -> None:
        self._gradients = []
        for each in self._parameters.values():
            each.grad = None

    def publish(self) -> None:
        """The masters are views of the weights themselves."""

    def _piece(self, tensor: Tensor) -> FlatShard:
        return FlatShard.whole(tensor)


def single(setup: Setup) -> AbstractContextManager[Single]:
    return nullcontext(Single(setup.build(setup.worker.device)))
