"""One process."""

from contextlib import AbstractContextManager, nullcontext

from torch import Tensor, nn

from pipeline_lib.parallel.launch import Worker


class Single:
    def __init__(self, module: nn.Module) -> None:
        self.predict = module

    def one_pass(self, last: bool) -> AbstractContextManager[object]:
        return nullcontext()

    def total(self, values: Tensor) -> Tensor:
        return values


def single(module: nn.Module, worker: Worker) -> AbstractContextManager[Single]:
    return nullcontext(Single(module))
