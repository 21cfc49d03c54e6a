"""Every weight, frozen or not, sharded by its rows; a block is whole only while it computes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from pipeline_lib.checkpoint.shard import FlatShard
from pipeline_lib.models.protocols import Denoiser
from pipeline_lib.parallel.plugins.base import Setup, Single


class Fsdp2(Single):
    sharded = lock_step = True

    def __init__(self, setup: Setup) -> None:
        self._worker = setup.worker
        denoiser = _load_sharded(setup)
        with torch.no_grad():  # FSDP may move its shards in its first pass, and the masters are views of them.
            denoiser.module(*setup.example)
        super().__init__(denoiser)

    def _piece(self, tensor: Tensor) -> FlatShard:
        assert isinstance(tensor, DTensor)
        rows, *row_shape = tensor.shape
        first_row = min(rows, self._worker.rank * math.ceil(rows / self._worker.world_size))
        return FlatShard(tensor.to_local().detach().view(-1), first_row * math.prod(row_shape), tuple(tensor.shape))


def _load_sharded(setup: Setup) -> Denoiser:
    """The first rank reads the model into its host memory and sends it block by block; the rest read nothing."""
    worker = setup.worker
    denoiser = setup.build(torch.device("cpu" if worker.rank == 0 else "meta"))
    mesh = init_device_mesh(worker.device.type, (worker.world_size,))
    policy = MixedPrecisionPolicy()
    if not setup.frozen:  # A block's fp32 weights are then gathered in the dtype of its products, as under ZeRO.
        policy = MixedPrecisionPolicy(param_dtype=setup.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for block in denoiser.blocks:
        _receive(block, worker.device)
        # torch 2.11 makes each shard with a gradient at first, which the bytes of an fp8 weight cannot have.
        with patch.object(nn.Parameter.__new__, "__defaults__", (None, False)):
            fully_shard(block, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
    _receive(denoiser.module, worker.device)
    fully_shard(denoiser.module, mesh=mesh, reshard_after_forward=True)
    return denoiser


@torch.no_grad()
def _receive(unit: nn.Module, device: torch.device) -> None:
    """Put the first rank's tensors, in its dtypes, in the place of those that are not yet sharded."""
    places = [
        (module, name, tensor)
        for module in unit.modules()
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        if not isinstance(tensor, DTensor)
    ]
    dtypes: list[Any] = [tensor.dtype for _, _, tensor in places]
    torch.distributed.broadcast_object_list(dtypes, 0)
    for (module, name, tensor), dtype in zip(places, dtypes, strict=True):
        values = torch.empty(tensor.shape, dtype=dtype, device=device)
        if not tensor.is_meta:
            values.copy_(tensor)
        torch.distributed.broadcast(values, 0)
        is_weight = isinstance(tensor, nn.Parameter)
        setattr(module, name, nn.Parameter(values, tensor.requires_grad) if is_weight else values)


@contextmanager
def fsdp2(setup: Setup) -> Iterator[Fsdp2]:
    with setup.worker.process_group():
        yield Fsdp2(setup)
