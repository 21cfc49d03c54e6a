"""DDP: a whole copy of the model on each device, with gradients averaged once a step."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pipeline_lib.parallel.plugins.base import Plugin, PluginOptions, broadcast_weights


class _Weights(nn.Module):
    """What DDP wraps in the place of the model, which its user can then call as it is, any number of times."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(parameters)

    def forward(self) -> None:
        """Called through DDP, it has the next backward pass reduce the gradients."""


class Ddp(Plugin):
    def __init__(self, model: nn.Module, options: PluginOptions) -> None:
        super().__init__(model, options)
        broadcast_weights(model, options)
        self._expect_reduction = DistributedDataParallel(_Weights(self.parameters.values()), init_sync=False)
        self._reached: set[int] = set()
        reach = self._reached.add
        for each in self.parameters.values():
            each.register_post_accumulate_grad_hook(lambda weight: reach(id(weight)))
        # DDP regroups its buckets after one pass, which changes the order of the sums. Spent here, that pass
        # cannot make the first step after a resume differ from the same step of an unbroken run.
        self._expect_reduction()
        self._reach_the_rest()
        self.zero_grad()

    def backward(self, loss: Tensor, sync: bool) -> None:
        """Only a pass with `sync` talks to other ranks, so they need not run equally many."""
        if not sync:
            loss.backward()
            return
        self._expect_reduction()
        self._reached.clear()
        loss.backward()
        self._reach_the_rest()

    def _reach_the_rest(self) -> None:
        """DDP waits for a gradient of every weight. Those that the pass did not use get zeros, last layer first."""
        for each in reversed(self.parameters.values()):
            if id(each) not in self._reached:
                each.backward(torch.zeros_like(each))
