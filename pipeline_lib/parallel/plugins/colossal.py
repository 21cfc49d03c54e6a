"""ColossalAI's ZeRO optimizer, fitted to this trainer.

It shards, reduces and gathers. The loss scale, clipping and the update itself are the same code under every plugin,
so they are left out of it. So is its `Booster`, which would round timesteps and rotary tables to half precision.
"""

import os
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from pipeline_lib.utils.environment import import_bitsandbytes_offline

import_bitsandbytes_offline()  # before ColossalAI does
_before = os.environ.copy()
with (
    warnings.catch_warnings(action="ignore"),  # of packages that only its other parts use
    # Those parts are also decorated with TorchScript, which torch 2.16 no longer has.
    patch.object(torch.jit, "script", lambda function: function, create=True),
):
    from colossalai._analyzer._subclasses._meta_registration import meta_lib
    from colossalai.accelerator import CpuAccelerator, set_accelerator
    from colossalai.zero import LowLevelZeroOptimizer
for _name in os.environ.keys() - _before.keys():  # It sets CUDA_DEVICE_MAX_CONNECTIONS, which children would inherit.
    del os.environ[_name]
# It also replaces torch's rules for the shapes of convolutions, norms and more, which torch.compile traces with.
meta_lib._destroy()


class _CpuWithoutStreams(CpuAccelerator):
    def device_count(self) -> int:
        return 1

    def Stream(self, *arguments: object, **options: object) -> None:
        return None

    def current_stream(self, device: object = None) -> None:
        return None

    def stream(self, stream: object) -> AbstractContextManager[None]:
        return nullcontext()


class Sharder(LowLevelZeroOptimizer):
    def __init__(
        self,
        parameters: list[nn.Parameter],
        stage: int,
        reduce_bucket_size: int = 20_000_000,
        overlap_communication: bool = True,
    ) -> None:
        on_cpu = parameters[0].device.type == "cpu"
        if on_cpu:
            set_accelerator(_CpuWithoutStreams())
        self._parameters, self._turn = parameters, len(parameters)
        self._ready: set[int] = set()
        # One group, since it sends a bucket early wherever two groups meet, as every weight and its bias would.
        super().__init__(
            SimpleNamespace(param_groups=[{"params": parameters}], step=None),
            reduce_bucket_size=reduce_bucket_size,
            overlap_communication=overlap_communication and not on_cpu,
            partition_grad=stage == 2,
        )
        self.mixed_precision_mixin = None
        masters = self.get_working_to_master_map()
        self.shards: list[Tensor] = [masters[id(each)] for each in parameters]  # flat, padded, fp32

    def shard_gradients(self) -> list[Tensor]:
        return [self.get_working_grad_by_param_id(id(each)) for each in self._parameters]

    def backward(self, loss: Tensor) -> None:
        """Its own ends with the host waiting for the whole device. Here only the stream that computes waits."""
        loss.backward()
        if not self.require_grad_sync:
            return
        self._reduce_grad(self._partition_grads)
        if self._overlap_communication:
            for bucket in self.pg_to_bucket_store.values():
                torch.cuda.current_stream().wait_stream(bucket.comm_stream)

    def step_with(self, update: Callable[[list[Any]], None]) -> None:
        self.optim.step = lambda: update([shard.grad for shard in self.shards])
        self.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Also forgets a pass that reached these weights from another model's loss, as a GAN's generator's does."""
        super().zero_grad(set_to_none)
        self._turn = len(self._parameters)
        self._ready.clear()

    def _add_to_bucket(self, param: nn.Parameter, group_id: int) -> None:
        """In one fixed order, last layer first.

        Left alone it takes gradients as they come. That order can differ between ranks that run different compiled
        graphs, and each would then add its gradients to other weights' without any error.
        """
        self._ready.add(id(param))
        while self._turn and id(self._parameters[self._turn - 1]) in self._ready:
            self._turn -= 1
            super()._add_to_bucket(self._parameters[self._turn], group_id)

    def _reduce_grad(self, partition_grad: bool) -> None:
        """At the end of a backward pass. A weight that it did not reach has a gradient of zero."""
        for each in self._parameters[: self._turn]:
            if each.grad is None:
                each.grad = torch.zeros_like(each, dtype=each.grad_dtype)
            self._add_to_bucket(each, 0)
        self._run_reduction()
        self._turn = len(self._parameters)
        self._ready.clear()

    def _add_grad(self, grad: Tensor, *place: int) -> None:
        """In bf16, a sum over many passes would stop growing."""
        super()._add_grad(grad.float(), *place)

    def _sanity_checks(self) -> None:
        """It would refuse a CPU."""

    def _compute_grad_norm(self, *arguments: object, **options: object) -> float:
        return 0.0  # Already known, and used by the update.

    def _unscale_and_clip_grads(self, *arguments: object) -> None:
        """The update does both."""
