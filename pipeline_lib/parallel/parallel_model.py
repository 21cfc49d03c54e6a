"""From gradients to new weights and checkpoints, the same under every plugin: loss scaling, clipping and the EMA."""

import io
import json
import math
import os
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed
from torch import Tensor, nn

from pipeline_lib.checkpoint.dcp import broadcast_from_first, write_checkpoint_shards
from pipeline_lib.checkpoint.folders import EXTRA, Checkpoint, check_replaceable, commit_checkpoint
from pipeline_lib.checkpoint.shard import FlatShard, FlatShards
from pipeline_lib.checkpoint.weights import SavedState, check_fit
from pipeline_lib.config.plugins import PluginTraits
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import partial_path, remove
from pipeline_lib.parallel.optimizer import Ema, LossScale, ShardedOptimizer
from pipeline_lib.parallel.plugins.base import Plugin
from pipeline_lib.parallel.readback import Readback
from pipeline_lib.parallel.worker import ParallelDims
from pipeline_lib.utils.hashing import file_sha256


@dataclass(frozen=True)
class StepResult:
    """The same on every rank, but for `values`."""

    loss: float  # over all passes and ranks
    grad_norm: float  # before clipping
    updated: bool  # false if the step was skipped, for a loss or gradient that is not finite
    stop: bool  # whether any rank asked to
    values: list[float]  # this rank's `read`


@dataclass(kw_only=True, repr=False, eq=False)
class ParallelModel:
    """What `parallelize` returns. Call the model itself as before. Every rank must call each of these methods."""

    model: nn.Module
    plugin: Plugin
    traits: PluginTraits
    dims: ParallelDims
    device: torch.device
    masters: FlatShards  # this rank's share of the trainable weights, in fp32, by the names that they are saved with
    optimizer: ShardedOptimizer | None
    ema: Ema
    loss_scale: LossScale | None
    max_grad_norm: float | None
    sums_over_ranks: bool
    frozen: dict[str, nn.Parameter]  # that a user's loop must leave so
    whole_shapes: dict[str, tuple[str, tuple[int, ...]]]  # each trainable parameter's name -> its master and its shape

    def __post_init__(self) -> None:
        self._losses: list[Tensor] = []
        self._is_synced = False

    @property
    def dp_rank(self) -> int:
        """This rank's place among those that get different data. Ranks that share a sequence get the same."""
        return self.dims.dp_rank

    @property
    def dp_size(self) -> int:
        """The number of ranks that get different data."""
        return self.dims.dp_size

    def backward(self, loss: Tensor, sync: bool = True) -> None:
        """Add the gradient of `loss`. For gradient accumulation, give `sync=False` for all but a step's last pass."""
        if self.sums_over_ranks:  # Ranks that share a sequence compute the same loss, which must count once.
            loss = loss / self.dims.sp_size
        self.plugin.backward(loss * self._scale, sync)
        self._losses.append(loss.detach().double().reshape(()))
        self._is_synced = sync

    def step(self, *, stop: bool = False, read: Tensor | None = None) -> StepResult:
        """Clip the gradients, update the weights and the EMA, and clear the gradients.

        This is a step's one exchange of numbers and its one wait for the device, so `stop` and the 1-D tensor `read`
        travel with it. The update is queued before that wait, and keeps the device busy meanwhile.
        """
        optimizer = self.optimizer
        if optimizer is None:
            raise ValueError("parallelize was given no optimizer")
        if not self._is_synced:
            raise ValueError("step() must follow a backward() with sync=True")
        if unfrozen := [name for name, each in self.frozen.items() if each.requires_grad]:
            raise ValueError(f"{unfrozen[0]} was frozen when parallelize was called, so it cannot be trained now")
        own_loss = torch.stack(self._losses).sum()
        if not self.sums_over_ranks:
            own_loss = own_loss / self.dims.world_size
        totals = torch.stack([own_loss, self._squared_norm(), torch.full_like(own_loss, stop)])
        if self.dims.world_size > 1:
            torch.distributed.all_reduce(totals)
        readback = Readback(totals if read is None else torch.cat([totals, read.double()]))
        self._queue_update(optimizer, loss=totals[0], grad_norm=totals[1].sqrt())
        self.zero_grad()

        loss, squared_norm, stops, *values = readback.wait()
        grad_norm = math.sqrt(squared_norm)
        updated = math.isfinite(loss) and math.isfinite(grad_norm)
        if not updated:
            optimizer.take_back()
        self.ema.update(weights_changed=updated)
        if self.loss_scale and math.isfinite(loss):  # A bad sample says nothing about the scale.
            self.loss_scale.update(overflowed=not updated)
        return StepResult(loss, grad_norm, updated, stops > 0, values)

    def zero_grad(self) -> None:
        """Forget the passes since the last step. `step` does this itself."""
        self.plugin.zero_grad()
        self._losses.clear()
        self._is_synced = False

    @contextmanager
    def ema_weights(self) -> Iterator[None]:
        """Within the block, the model computes with the EMA."""
        if not self.ema.shards:
            raise ValueError("there is no EMA. Give parallelize an ema_decay")
        self.ema.swap_with_masters()
        self.plugin.sync_params()
        try:
            yield
        except BaseException:
            self.ema.swap_with_masters()
            self._sync_before_next_call()  # Not now, since the other ranks may be gone.
            raise
        self.ema.swap_with_masters()
        self.plugin.sync_params()

    @torch.no_grad()
    def state_dict(self, ema: bool = False) -> dict[str, Tensor]:
        """The whole model on the CPU of every rank, as an unwrapped copy's `load_state_dict` takes it."""
        whole = {}
        with self.ema_weights() if ema else nullcontext():
            for name, tensor in self.model.state_dict().items():
                if name in self.whole_shapes:
                    master, shape = self.whole_shapes[name]
                    tensor = self._gather(self.masters[master]).view(shape)
                elif hasattr(tensor, "full_tensor"):  # a frozen weight under FSDP2
                    tensor = tensor.full_tensor()
                whole[name] = tensor.to("cpu", copy=True) if isinstance(tensor, Tensor) else tensor
        return whole

    def save(self, folder: str | os.PathLike[str], extra: Mapping[str, Any] | None = None) -> None:
        """Write the trainable weights, the buffers, the EMA, the optimizer's state, and the values in `extra`.

        All ranks must see the same folder. It appears whole, and replaces nothing but an earlier checkpoint.
        """
        folder = Path(folder).absolute()
        check_replaceable(folder)
        meta = {"step": self.ema.age, "final": False, "optimizer": self.optimizer_meta()}
        try:
            meta = json.loads(json.dumps(meta))
        except TypeError as error:
            raise ValueError(f"the optimizer's settings must be JSON values: {error}") from error
        extra_bytes = _serialised(extra or {})
        shards = dict(self.own_checkpoint_shards())
        if self.dims.rank == 0:
            shards |= {f"buffers/{name}": FlatShard.whole(each.contiguous()) for name, each in self._buffers().items()}

        partial = broadcast_from_first(partial_path(folder), self._group)
        try:
            contents = write_checkpoint_shards(shards, partial, self._group)
            if self.dims.rank == 0:
                (partial / EXTRA).write_bytes(extra_bytes)
                contents["files"][EXTRA] = file_sha256(partial / EXTRA)
                commit_checkpoint(partial, folder, meta | contents)
        finally:
            if self.dims.rank == 0:
                remove(partial)
        broadcast_from_first(None, self._group)  # so that no rank returns before the folder is there

    def load(self, folder: str | os.PathLike[str]) -> dict[str, Any]:
        """Take what `save` wrote under any plugin and world size. Returns its `extra`."""
        folder = Path(folder)
        checkpoint = Checkpoint.read(folder) if folder.is_dir() else None
        is_sound = broadcast_from_first(self.dims.rank == 0 and checkpoint and checkpoint.is_sound(), self._group)
        if not (checkpoint and is_sound):
            raise ReelmillError(f"{folder} is no checkpoint, or is damaged. Give another that `save` wrote.")
        fix = "Build the model, and choose ema_decay, as when it was saved."
        saved = SavedState.open(folder, checkpoint, fix)
        buffers = self._buffers()
        saved_buffers = {name: FlatShard.whole(each.contiguous()) for name, each in buffers.items()}
        check_fit(saved.buffers.shapes, saved_buffers, folder, fix)
        self.restore(folder, checkpoint, fix, ema=True, optimizer=self.optimizer is not None)
        saved.buffers.fill(saved_buffers)
        for name, each in buffers.items():
            each.copy_(saved_buffers[name].values.view(each.shape))
        if EXTRA not in checkpoint.meta["files"]:  # as in the trainer's checkpoints
            return {}
        return dict(torch.load(folder / EXTRA, map_location="cpu", weights_only=True))

    # What follows is for the trainer, which saves in the background, and may start from another run.

    def own_checkpoint_shards(self, prefix: str = "") -> Iterator[tuple[str, FlatShard]]:
        """The live tensors that this rank is to write. Where all ranks hold all of them, they take turns."""
        state = self.optimizer.state() if self.optimizer and self.optimizer.updates else ()
        kinds = {"raw": self.masters.items(), "ema": self.ema.shards.items(), "optimizer": state}
        named = ((f"{kind}/{prefix}{name}", shard) for kind, shards in kinds.items() for name, shard in shards)
        for number, (key, shard) in enumerate(named):
            is_own = self.traits.shards_optimizer or number % self.dims.world_size == self.dims.rank
            if is_own and len(shard.values):
                yield key, shard

    def optimizer_meta(self) -> dict[str, Any]:
        """What a checkpoint holds beside its tensors."""
        return {
            "updates": self.optimizer.updates if self.optimizer else 0,
            "loss_scale": self.loss_scale.as_saved() if self.loss_scale else None,
            "scalars": self.optimizer.scalars() if self.optimizer else {},
            "ema_age": self.ema.age,
        }

    def restore(
        self, folder: Path, checkpoint: Checkpoint | None, fix: str, *, ema: bool, optimizer: bool, expert: str = ""
    ) -> None:
        """Take the weights of a checkpoint or a folder of weights. Without `ema`, the EMA starts from those."""
        saved = SavedState.open(folder, checkpoint, fix).of_expert(expert)
        sources = [(self.masters, saved.raw)]
        if self.ema.shards:
            sources.append((self.ema.shards, saved.ema if ema else saved.raw))
        for shards, tensors in sources:
            check_fit(tensors.shapes, shards, folder, fix)
        meta = checkpoint.meta["optimizer"] if checkpoint else {}
        meta = meta.get(expert, meta)
        if checkpoint and optimizer and self.optimizer:
            self.optimizer.updates = meta["updates"]
            if self.optimizer.updates:
                self.optimizer.restore(saved.optimizer, meta["scalars"])
            if self.loss_scale and meta["loss_scale"]:  # `auto` may have chosen otherwise where it was saved.
                self.loss_scale = LossScale.from_saved(meta["loss_scale"])
        for shards, tensors in sources:
            tensors.fill(shards)
        self.plugin.sync_params()
        if checkpoint and ema:  # Weights alone do not tell their age, so their EMA warms up again.
            self.ema.age = meta["ema_age"]

    @property
    def _group(self) -> Any:
        return torch.distributed.group.WORLD if self.dims.world_size > 1 else None

    @property
    def _scale(self) -> float:
        return self.loss_scale.value if self.loss_scale else 1.0

    @property
    def _unscale(self) -> float:
        """Plugins take the mean over ranks. Undone before the backward pass, that would make fp16 overflow sooner."""
        return (self.dims.world_size if self.sums_over_ranks else 1) / self._scale

    def _sync_before_next_call(self) -> None:
        def sync(*arguments: object) -> None:
            for hook in hooks:
                hook.remove()
            self.plugin.sync_params()

        hooks = [module.register_forward_pre_hook(sync) for module in self.model.modules()]

    def _squared_norm(self) -> Tensor:
        """This rank's term of the sum that is the squared norm of the gradient."""
        gradients = [each for each in self.plugin.gradients() if len(each)]
        if not gradients:
            return torch.zeros((), dtype=torch.float64, device=self.device)
        norms = torch.stack(torch._foreach_norm(gradients, 2, torch.float32))
        copies = 1 if self.traits.shards_optimizer else self.dims.world_size
        return (norms.double() * self._unscale).square().sum() / copies

    def _queue_update(self, optimizer: ShardedOptimizer, loss: Tensor, grad_norm: Tensor) -> None:
        """The device clips it, and skips it if either number is not finite."""
        skip = ~(loss.isfinite() & grad_norm.isfinite())
        clipping = torch.ones_like(grad_norm)
        if self.max_grad_norm:
            clipping = (self.max_grad_norm / (grad_norm + 1e-6)).clamp(max=1)
        factor = (clipping * self._unscale).float()

        def update(gradients: list[Tensor]) -> None:
            torch._foreach_mul_(gradients, factor)
            optimizer.update(gradients, skip)

        self.plugin.step(update)

    def _gather(self, shard: FlatShard) -> Tensor:
        if not self.traits.shards_optimizer:
            return shard.values
        whole = shard.values.new_zeros(shard.whole_size)
        whole[shard.start : shard.stop] = shard.values
        torch.distributed.all_reduce(whole)
        return whole

    def _buffers(self) -> dict[str, Tensor]:
        return {name: each for name, each in persistent_buffers(self.model).items() if each.numel()}


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Those that belong in a state dict."""
    persistent = model.state_dict().keys()
    return {name: each for name, each in model.named_buffers() if name in persistent}


def _serialised(extra: Mapping[str, Any]) -> bytes:
    """Read back at once, so that a value that cannot be loaded safely is refused now, and not when resuming."""
    buffer = io.BytesIO()
    try:
        torch.save(dict(extra), buffer)
        torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise ValueError("extra may hold only tensors, Python's numbers and text, and containers of those") from error
    return buffer.getvalue()
