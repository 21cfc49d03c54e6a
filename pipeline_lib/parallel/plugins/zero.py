"""ZeRO on ColossalAI: the fp32 masters and the optimizer's state are sharded and, at stage 2, the gradients too."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
import torch.distributed
from torch import Tensor, nn

from pipeline_lib.checkpoint.shard import FlatShard
from pipeline_lib.parallel.plugins.base import Plugin, PluginOptions, broadcast_weights, trainable_parameters
from pipeline_lib.parallel.plugins.colossal import Sharder


class Zero(Plugin):
    def __init__(self, model: nn.Module, options: PluginOptions, stage: int) -> None:
        """The model may still be on the CPU, so that the device never holds all of it in fp32."""
        self._stage = stage
        broadcast_weights(model, options)
        exact = {name: each.data.view(-1) for name, each in trainable_parameters(model).items()}
        # A whole model computes with copies in half the room. A LoRA is small, so its copies stay exact.
        if all(each.requires_grad for each in model.parameters()):
            for each in model.parameters():
                each.data = each.data.to(options.device, options.dtype)
                # Stage 1 sums a step's passes here, and fp16 has no range for a division among many ranks.
                if stage == 1 or options.dtype == torch.float16:
                    each.grad_dtype = torch.float32
        model.to(options.device)
        self.parameters = trainable_parameters(model)

        # Over all ranks, also where some share a sequence: their gradients add up like any others.
        self._sharder = Sharder(list(self.parameters.values()), stage, **options.zero)
        self.masters = {}
        for (name, whole), shard in zip(exact.items(), self._sharder.shards, strict=True):
            start = min(len(whole), torch.distributed.get_rank() * len(shard))
            mine = whole[start : start + len(shard)]
            self.masters[name] = FlatShard(shard[: len(mine)].copy_(mine), start, tuple(self.parameters[name].shape))

    def backward(self, loss: Tensor, sync: bool) -> None:
        with nullcontext() if sync or self._stage == 2 else self._sharder.no_sync():
            self._sharder.backward(loss)

    def gradients(self) -> list[Tensor]:
        return self._unpadded(self._sharder.shard_gradients())

    def step(self, update: Callable[[list[Tensor]], None]) -> None:
        self._sharder.step_with(lambda gradients: update(self._unpadded(gradients)))

    def zero_grad(self) -> None:
        self._sharder.zero_grad()

    @torch.no_grad()
    def sync_params(self) -> None:
        world_size = torch.distributed.get_world_size()
        for parameter, shard in zip(self.parameters.values(), self._sharder.shards, strict=True):
            padded = parameter.new_empty(len(shard) * world_size)
            torch.distributed.all_gather(list(padded.chunk(world_size)), shard.to(parameter.dtype))
            parameter.view(-1).copy_(padded[: parameter.numel()])

    def _unpadded(self, shards: list[Tensor]) -> list[Tensor]:
        return [shard[: len(master.values)] for shard, master in zip(shards, self.masters.values(), strict=True)]
