"""FSDP2: every weight, frozen or not, is sharded by its rows, and a block is whole only while it computes."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from pipeline_lib.checkpoint.shard import FlatShard
from pipeline_lib.parallel.plugins.base import Plugin, PluginOptions


class Fsdp2(Plugin):
    def _place(self, model: nn.Module, options: PluginOptions) -> None:
        """The first rank sends the model block by block, from any device. The others' may be on the meta device."""
        mesh = init_device_mesh(options.device.type, (torch.distributed.get_world_size(),))
        policy = MixedPrecisionPolicy()
        if options.param_dtype:
            policy = MixedPrecisionPolicy(options.param_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for block in _without_tied_weights(options.blocks, model):
            _receive(block, options.device)
            # torch 2.11 makes each shard with a gradient at first, which the bytes of an fp8 weight cannot have.
            with patch.object(nn.Parameter.__new__, "__defaults__", (None, False)):
                fully_shard(block, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
        _receive(model, options.device)
        root: Any = fully_shard(model, mesh=mesh, reshard_after_forward=True)
        # The first forward pass would do this. It may move the shards, and the masters are views of them.
        root._get_fsdp_state()._lazy_init()

    def _shard_of(self, tensor: Tensor) -> FlatShard:
        assert isinstance(tensor, DTensor)
        rows, *row_shape = tensor.shape
        rows_per_rank = math.ceil(rows / torch.distributed.get_world_size())
        first_row = min(rows, torch.distributed.get_rank() * rows_per_rank)
        row_size = math.prod(row_shape)
        values = tensor.to_local().detach().view(-1)
        return FlatShard(values, first_row * row_size, tuple(tensor.shape), rank_size=rows_per_rank * row_size)


def _without_tied_weights(blocks: Sequence[nn.Module], model: nn.Module) -> list[nn.Module]:
    """A block that shares a weight with another layer is sharded with the rest of the model, not by itself."""

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(each) for layer in module.modules() for each in layer.parameters(recurse=False))

    in_model = uses(model)
    layer_uses = Counter(id(layer) for _, layer in model.named_modules(remove_duplicate=False))
    return [
        block
        for block in blocks
        if all(in_model[weight] == number for weight, number in uses(block).items())
        and not any(layer_uses[id(layer)] > 1 and uses(layer) for layer in block.modules())
    ]


@torch.no_grad()
def _receive(unit: nn.Module, device: torch.device) -> None:
    """Put the first rank's tensors, in its dtypes, in the place of those that are not yet sharded."""
    places = [
        (module, name, tensor)
        for module in unit.modules()
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        if not isinstance(tensor, DTensor)
    ]
    if not places:
        return
    dtypes: list[Any] = [tensor.dtype for _, _, tensor in places]
    torch.distributed.broadcast_object_list(dtypes, 0)
    received: dict[int, Tensor] = {}  # so that tied weights stay tied
    for (module, name, tensor), dtype in zip(places, dtypes, strict=True):
        if id(tensor) not in received:
            values = torch.empty(tensor.shape, dtype=dtype, device=device)
            if not tensor.is_meta:
                values.copy_(tensor)
            torch.distributed.broadcast(values, 0)
            if isinstance(tensor, nn.Parameter):  # A scalar has no rows to shard, so it becomes one value in a row.
                values = nn.Parameter(torch.atleast_1d(values), tensor.requires_grad)
            received[id(tensor)] = values
        setattr(module, name, received[id(tensor)])
