"""`parallelize`: prepare any `nn.Module` and its optimizer for any plugin. The trainer makes the same call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
import torch.distributed
from torch import nn

from pipeline_lib.checkpoint.shard import FlatShards
from pipeline_lib.config.plugins import INSTALL_COLOSSALAI, PLUGINS, PluginTraits, has_colossalai
from pipeline_lib.errors import ReelmillError
from pipeline_lib.models.blocks import find_blocks
from pipeline_lib.parallel.optimizer import Ema, LossScale, ShardedOptimizer, TorchOptimizer
from pipeline_lib.parallel.parallel_model import ParallelModel
from pipeline_lib.parallel.plugins.base import Plugin, PluginOptions, trainable_parameters
from pipeline_lib.parallel.ulysses import Ulysses
from pipeline_lib.parallel.worker import ParallelDims

OptimizerFactory = Callable[[FlatShards, bool], ShardedOptimizer]
"""This rank's masters, and whether other ranks hold other shards of them -> an optimizer that works on shards."""


def parallelize(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | OptimizerFactory | None,
    plugin: str,
    *,
    max_grad_norm: float | None = None,
    ema_decay: float | None = None,
    ulysses: Ulysses | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    param_dtype: torch.dtype | None = None,
    loss_scale: float | None = None,
    device: torch.device | str | None = None,
    blocks: Sequence[nn.Module] | None = None,
    zero_options: Mapping[str, Any] | None = None,
    sync_frozen: bool = True,
    saved_name: Callable[[str], str] = str,
) -> ParallelModel:
    """Prepare `model` and `optimizer`, in place, for the default process group. Every rank calls it.

    `plugin` is `single`, `ddp`, `fsdp2`, `zero1` or `zero2`. All ranks start from the first one's weights.
    `reduction` says whether a step's loss is the mean or the sum of what the data-parallel ranks give `backward`.
    `param_dtype` has ZeRO and FSDP2 compute with rounded copies of the weights. `loss_scale` starts dynamic loss
    scaling, for fp16. `blocks` are FSDP2's units, by default the members of the model's `nn.ModuleList`s.
    docs/library.md has the rest.
    """
    traits = _checked_plugin(plugin)
    _check_arguments(model, optimizer, max_grad_norm, ema_decay, reduction)
    if isinstance(optimizer, torch.optim.Optimizer):
        TorchOptimizer.check(optimizer, plugin, traits.shards_optimizer)
    dims = ParallelDims()
    if torch.distributed.is_initialized():
        sp_size = ulysses.size if ulysses else 1
        dims = ParallelDims(torch.distributed.get_rank(), torch.distributed.get_world_size(), sp_size)
    if plugin == "single" and dims.world_size > 1:
        raise ValueError(f'plugin "single" runs one process, and the process group has {dims.world_size}. Use "ddp"')

    # A plugin may replace the parameters, so all that refers to them goes by name from here on.
    trainable = trainable_parameters(model)
    names = {id(each): saved_name(name) for name, each in trainable.items()}
    shapes = {saved_name(name): tuple(each.shape) for name, each in trainable.items()}
    aliases = {
        name: names[id(each)] for name, each in model.named_parameters(remove_duplicate=False) if id(each) in names
    }
    for each in trainable.values():
        each.data = each.data.contiguous()
        each.grad = None
    del trainable

    options = PluginOptions(
        device=torch.device(device) if device else _default_device(model, plugin),
        param_dtype=param_dtype,
        blocks=list(find_blocks(model).values()) if blocks is None else blocks,
        sync_frozen=sync_frozen,
        zero=zero_options or {},
    )
    started = _start_plugin(traits, model, options)
    masters = {saved_name(name): replace(shard, shape=shard.shape or (1,)) for name, shard in started.masters.items()}
    sharded_optimizer: ShardedOptimizer | None = None
    frozen = {}
    if isinstance(optimizer, torch.optim.Optimizer):
        frozen = {name: each for name, each in model.named_parameters() if not each.requires_grad}
        sharded_optimizer = TorchOptimizer(optimizer, names, masters, traits.shards_optimizer)
    elif optimizer:
        sharded_optimizer = optimizer(masters, traits.shards_optimizer and dims.world_size > 1)
    return ParallelModel(
        model=model,
        plugin=started,
        traits=traits,
        dims=dims,
        device=options.device,
        masters=masters,
        optimizer=sharded_optimizer,
        ema=Ema(masters, ema_decay),
        loss_scale=LossScale(loss_scale) if loss_scale else None,
        max_grad_norm=max_grad_norm,
        sums_over_ranks=reduction == "sum",
        frozen=frozen,
        whole_shapes={name: (master, shapes[master]) for name, master in aliases.items()},
    )


def _checked_plugin(name: str) -> PluginTraits:
    if name not in PLUGINS:
        raise ValueError(f"there is no plugin {name!r}. They are: {', '.join(PLUGINS)}")
    is_open = torch.distributed.is_initialized()
    if name != "single" and not is_open:
        raise ValueError(f"{name} needs a process group. Call torch.distributed.init_process_group first")
    if PLUGINS[name].is_zero and not has_colossalai():
        raise ReelmillError(f"{name} needs ColossalAI. Install it: {INSTALL_COLOSSALAI}")
    return PLUGINS[name]


def _check_arguments(
    model: nn.Module, optimizer: object, max_grad_norm: float | None, ema_decay: float | None, reduction: str
) -> None:
    if reduction not in ("mean", "sum"):
        raise ValueError(f'reduction is {reduction!r}, and must be "mean" or "sum"')
    if max_grad_norm is not None and not max_grad_norm >= 0:
        raise ValueError(f"max_grad_norm is {max_grad_norm}, and must be 0 or more")
    if ema_decay is not None and not 0 <= ema_decay < 1:
        raise ValueError(f"ema_decay is {ema_decay}, and must be from 0 to below 1")
    trainable = trainable_parameters(model)
    if not trainable:
        raise ValueError("the model has no parameter that requires a gradient")
    for name, each in trainable.items():
        if each.dtype != torch.float32:
            raise ValueError(f"{name} is {each.dtype}. Keep trainable weights in fp32, and use torch.autocast")
    if isinstance(optimizer, torch.optim.Optimizer):
        known = {id(each) for each in model.parameters()}
        if any(id(each) not in known for group in optimizer.param_groups for each in group["params"]):
            raise ValueError("the optimizer has a tensor that is no parameter of the model. Wrap both in one module")


def _default_device(model: nn.Module, plugin: str) -> torch.device:
    if plugin != "single" and "nccl" in torch.distributed.get_backend() and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    device = next(model.parameters()).device
    return torch.device("cpu") if device.type == "meta" else device


def _start_plugin(traits: PluginTraits, model: nn.Module, options: PluginOptions) -> Plugin:
    # Imported here, since each is slow to import, and ColossalAI is optional.
    if traits.is_zero:
        from pipeline_lib.parallel.plugins.zero import Zero

        return Zero(model, options, stage=2 if traits.shards_gradients else 1)
    if traits.shards_weights:
        from pipeline_lib.parallel.plugins.fsdp2 import Fsdp2

        return Fsdp2(model, options)
    if traits.name == "ddp":
        from pipeline_lib.parallel.plugins.ddp import Ddp

        return Ddp(model, options)
    return Plugin(model, options)
