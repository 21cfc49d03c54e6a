"""A whole copy of the model on each device, with gradients averaged once a step."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch.distributed
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from pipeline_lib.models.optimizations.policy import CheckpointPolicy
from pipeline_lib.parallel.plugins.base import Setup, Single


class Ddp(Single):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup.build(setup.worker.device))
        # Left to itself it would also send the frozen weights, which every rank has, and may have moved to its host.
        for each in self.masters.values():
            torch.distributed.broadcast(each.values, 0)
        self._wrapped = DistributedDataParallel(self.denoiser.module, init_sync=False)
        self._wrapped.broadcast_buffers = False  # As an argument, its name depends on torch's version.
        # DDP regroups its buckets after one pass, which changes the order of the sums. Spent here, that pass
        # cannot make the first step after a resume differ from the same step of an unbroken run.
        self.denoiser.checkpointing = CheckpointPolicy()  # Or each block would keep its fp8 weights at their full size.
        self.backward(self.predict(*setup.example).sum())
        self.clear_gradients()

    def predict(self, *inputs: Tensor) -> Tensor:
        return self._wrapped(*inputs)

    def one_pass(self, last: bool) -> AbstractContextManager[object]:
        # Only the last pass talks to other ranks, so they need not run equally many.
        return nullcontext() if last else self._wrapped.no_sync()


@contextmanager
def ddp(setup: Setup) -> Iterator[Ddp]:
    with setup.worker.process_group():
        yield Ddp(setup)
