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
        if options.param_dtype:
            for each in trainable_parameters(model).values():
                each.data = each.data.to(options.device, options.param_dtype)
                # Stage 1 sums a step's passes here, and fp16 has no range for a division among many ranks.
                if stage == 1 or options.param_dtype == torch.float16:
                    each.grad_dtype = torch.float32
        model.to(options.device)
        self.parameters = trainable_parameters(model)
        _refuse_state_dicts(model, {id(each) for each in self.parameters.values()})

        # Over all ranks, also where some share a sequence: their gradients add up like any others.
        self._sharder = Sharder(list(self.parameters.values()), stage, **options.zero)
        self.masters = {}
        for (name, whole), shard in zip(exact.items(), self._sharder.shards, strict=True):
            start = min(len(whole), torch.distributed.get_rank() * len(shard))
            mine = whole[start : start + len(shard)]
            shape = tuple(self.parameters[name].shape)
            self.masters[name] = FlatShard(shard[: len(mine)].copy_(mine), start, shape, rank_size=len(shard))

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


def _refuse_state_dicts(model: nn.Module, trainable: set[int]) -> None:
    """They would reach only the copies that the model computes with, which the next step overwrites."""

    def check(module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *others: object) -> None:
        for name, each in module.named_parameters(recurse=False):
            if id(each) in trainable and prefix + name in state_dict:
                raise ValueError("under ZeRO, call load_state_dict before parallelize, or use ParallelModel.load")

    for module in model.modules():
        module.register_load_state_dict_pre_hook(check)
