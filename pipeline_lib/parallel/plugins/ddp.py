"""A whole copy of the model on each device, with gradients averaged once a step."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch.distributed
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pipeline_lib.parallel.launch import Worker


class Ddp:
    def __init__(self, module: nn.Module) -> None:
        self.predict = DistributedDataParallel(module)

    def one_pass(self, last: bool) -> AbstractContextManager[object]:
        # Only the last pass talks to other ranks, so they need not run equally many.
        return nullcontext() if last else self.predict.no_sync()

    def total(self, values: Tensor) -> Tensor:
        torch.distributed.all_reduce(values)
        return values


@contextmanager
def ddp(module: nn.Module, worker: Worker) -> Iterator[Ddp]:
    with worker.process_group():
        yield Ddp(module)
