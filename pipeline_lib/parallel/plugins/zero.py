"""ZeRO on ColossalAI: masters and optimizer state are sharded and, at stage 2, gradients too."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
import torch.distributed
from torch import Tensor

from pipeline_lib.checkpoint.shard import FlatShard, FlatShards
from pipeline_lib.parallel.plugins.base import Setup
from pipeline_lib.parallel.ulysses import Ulysses


class Zero:
    sharded = True

    def __init__(self, setup: Setup, stage: int) -> None:
        from pipeline_lib.parallel.plugins.colossal import Sharder  # ColossalAI is optional.

        worker, settings = setup.worker, setup.runtime.zero
        self._world_size, self.lock_step = worker.world_size, stage == 2
        group = Ulysses(setup.runtime.sp_size) if setup.runtime.sp_size > 1 else None
        if group:
            group.warm_up(worker.device)
        self.denoiser = setup.build(worker.device if setup.frozen else torch.device("cpu"))
        self._parameters = self.denoiser.trainable()
        exact = {name: each.data.view(-1) for name, each in self._parameters.items()}
        # A whole model computes with copies in half the room. A LoRA is small, so its copies stay exact.
        if not setup.frozen:
            for each in self._parameters.values():
                each.data = each.data.to(worker.device, setup.dtype)
                # Stage 1 sums a step's passes here, and fp16 has no range for a division among many ranks.
                if stage == 1 or setup.dtype == torch.float16:
                    each.grad_dtype = torch.float32
        self.denoiser.module.to(worker.device)
        # Over all ranks, also where some share a sequence: their gradients add up like any others.
        self._sharder = Sharder(list(self._parameters.values()), settings, stage)
        self.masters: FlatShards = {}
        for (name, whole), shard in zip(exact.items(), self._sharder.shards, strict=True):
            start = min(len(whole), worker.rank * len(shard))
            mine = whole[start : start + len(shard)]
            self.masters[name] = FlatShard(shard[: len(mine)].copy_(mine), start, tuple(self._parameters[name].shape))
        if group:
            self.denoiser.enable_sequence_parallel(group)

    def predict(self, *inputs: Tensor) -> Tensor:
        return self.denoiser.module(*inputs)

    def one_pass(self, last: bool) -> AbstractContextManager[object]:
        return nullcontext() if last or self.lock_step else self._sharder.no_sync()

    def backward(self, loss: Tensor) -> None:
        self._sharder.backward(loss)

    def gradients(self) -> list[Tensor]:
        return self._unpadded(self._sharder.shard_gradients())

    def step(self, update: Callable[[list[Tensor]], None]) -> None:
        self._sharder.step_with(lambda gradients: update(self._unpadded(gradients)))

    def clear_gradients(self) -> None:
        self._sharder.zero_grad()

    @torch.no_grad()
    def publish(self) -> None:
        for parameter, shard in zip(self._parameters.values(), self._sharder.shards, strict=True):
            padded = parameter.new_empty(len(shard) * self._world_size)
            torch.distributed.all_gather(list(padded.chunk(self._world_size)), shard.to(parameter.dtype))
            parameter.view(-1).copy_(padded[: parameter.numel()])

    def _unpadded(self, shards: list[Tensor]) -> list[Tensor]:
        return [shard[: len(piece.values)] for shard, piece in zip(shards, self.masters.values(), strict=True)]


@contextmanager
def zero(setup: Setup, stage: int) -> Iterator[Zero]:
    with setup.worker.process_group():
        yield Zero(setup, stage)
