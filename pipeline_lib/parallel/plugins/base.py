"""What a plugin does: it reduces gradients, and shows its share of the fp32 weights as flat shards.

Clipping, the update, the EMA and checkpoints work on those shards alone, so they are the same code under every plugin.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed
from torch import Tensor, nn

from pipeline_lib.checkpoint.shard import FlatShard, FlatShards


@dataclass(frozen=True)
class PluginOptions:
    device: torch.device
    param_dtype: torch.dtype | None  # of the weights that the model computes with, where those are copies
    blocks: Sequence[nn.Module]
    sync_frozen: bool  # whether frozen weights and buffers are taken from rank 0, as the trainable weights are
    zero: Mapping[str, Any]


class Plugin:
    """As it stands, the plugin `single`: one process, whose weights are their own masters."""

    def __init__(self, model: nn.Module, options: PluginOptions) -> None:
        self._place(model, options)
        self.parameters = trainable_parameters(model)
        self.masters: FlatShards = {name: self._shard_of(each) for name, each in self.parameters.items()}
        """This rank's share of the trainable weights, in fp32 and in the order of `parameters`."""
        self._gradients: list[Tensor] = []

    def backward(self, loss: Tensor, sync: bool) -> None:
        """After a pass with `sync`, the gradients are the mean over ranks of what each has accumulated."""
        loss.backward()

    def gradients(self) -> list[Tensor]:
        """Of the masters, in their order and in any dtype. A weight that no pass reached has zeros."""
        if not self._gradients:  # Once a step, since a GPU idles while the host goes over a thousand tensors.
            whole = (torch.zeros_like(each) if each.grad is None else each.grad for each in self.parameters.values())
            self._gradients = [self._shard_of(each).values for each in whole]
        return self._gradients

    def step(self, update: Callable[[list[Tensor]], None]) -> None:
        """Call `update` with the gradients in fp32, and have the model compute with the new masters."""
        update(self.gradients())

    def zero_grad(self) -> None:
        self._gradients = []
        for each in self.parameters.values():
            each.grad = None

    def sync_params(self) -> None:
        """Make the model compute with what the masters now hold. Every rank must call it."""

    def _place(self, model: nn.Module, options: PluginOptions) -> None:
        model.to(options.device)

    def _shard_of(self, tensor: Tensor) -> FlatShard:
        return FlatShard.whole(tensor)


def trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


@torch.no_grad()
def broadcast_weights(model: nn.Module, options: PluginOptions) -> None:
    """Give every rank the first one's, wherever the model is."""
    tensors: Iterable[Tensor] = trainable_parameters(model).values()
    if options.sync_frozen:
        tensors = [*model.parameters(), *model.buffers()]
    for tensor in tensors:
        received = tensor.detach().to(options.device).contiguous()
        torch.distributed.broadcast(received, 0)
        if torch.distributed.get_rank():
            tensor.copy_(received)
