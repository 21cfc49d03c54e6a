"""What works on one rank's flat shards of the weights: any torch optimizer, the EMA, and the fp16 loss scale."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipeline_lib.checkpoint.shard import FlatShard, FlatShards
from pipeline_lib.checkpoint.weights import SavedTensors
from pipeline_lib.errors import ReelmillError

_STEPS_TO_GROW = 2000
_NEED_WHOLE_TENSORS = ("Adafactor", "Muon")
_UNSUPPORTED = {"LBFGS": "it needs a closure", "SparseAdam": "it needs sparse gradients"}
_OF_THIS_PROCESS = ("params", "param_names", "fused", "foreach", "capturable")  # a group's keys that are not saved
_NUMBER_TYPES = {"int": int, "float": float, "bool": bool}


class ShardedOptimizer(ABC):
    """Its state is saved as `WEIGHT/exp_avg` and so on, laid out like the weight, so that any layout can read it."""

    def __init__(self, masters: FlatShards) -> None:
        self._masters = masters
        self.held = {name: shard for name, shard in masters.items() if len(shard.values)}
        self.updates = 0  # with the one under way, until `take_back` says that it was skipped

    def update(self, gradients: list[Tensor], skip: Tensor) -> None:
        """One gradient for each of the masters. If the bool `skip`, on their device, is true, nothing changes."""
        for shard, gradient in zip(self._masters.values(), gradients, strict=True):
            shard.values.grad = gradient
        self.updates += 1
        self.step(skip)
        for shard in self._masters.values():
            shard.values.grad = None

    def take_back(self) -> None:
        """Do not count the latest update, which the host has learnt was skipped."""
        self.updates -= 1

    @abstractmethod
    def step(self, skip: Tensor) -> None:
        """Update each held shard from its `grad`, which it may overwrite."""

    def scalars(self) -> dict[str, Any]:
        """State that belongs to no one weight, as JSON values."""
        return {}

    @abstractmethod
    def state(self) -> Iterator[tuple[str, FlatShard]]:
        """The tensors to save. It is called only after an update."""

    def held_state(self) -> list[Tensor]:
        """The state as it lies on the device, which may be another form than that which is saved."""
        return [shard.values for _, shard in self.state()]

    @abstractmethod
    def restore(self, saved: SavedTensors, scalars: dict[str, Any]) -> None:
        """Take what `state` and `scalars` gave, in any layout. `updates` is already set."""


class TorchOptimizer(ShardedOptimizer):
    """A user's optimizer, pointed at the masters. It stays the same object, so its LR scheduler goes on working."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, names: dict[int, str], masters: FlatShards, is_sharded: bool
    ) -> None:
        """`names` has the master's name for the `id` of each trainable parameter that the optimizer was made with."""
        super().__init__(masters)
        self._optimizer = optimizer
        self._tensors: dict[str, Tensor] = {}  # in the order of the groups
        old_state = dict(optimizer.state)
        optimizer.state.clear()
        for group in optimizer.param_groups:
            group.pop("param_names", None)
            parameters, group["params"] = group["params"], []
            for parameter in parameters:
                if (name := names.get(id(parameter))) not in self.held:
                    continue
                assert name
                shard = self.held[name]
                tensor = shard.values if is_sharded else shard.values.view(shard.shape)
                self._tensors[name] = tensor
                group["params"].append(tensor)
                # Adagrad has state from the start.
                for key, value in old_state.get(parameter, {}).items():
                    if isinstance(value, Tensor) and key != "step" and value.shape == parameter.shape:
                        value = value.flatten()[shard.start : shard.stop].to(tensor.device, copy=True).view_as(tensor)
                    optimizer.state[tensor][key] = value

    @staticmethod
    def check(optimizer: torch.optim.Optimizer, plugin: str, is_sharded: bool) -> None:
        for kind in (each.__name__ for each in type(optimizer).__mro__):
            if kind in _UNSUPPORTED:
                raise ValueError(f"{kind} cannot be used, since {_UNSUPPORTED[kind]}")
            if is_sharded and kind in _NEED_WHOLE_TENSORS:
                raise ValueError(f'{kind} needs whole tensors, and {plugin} shards them. Use plugin="ddp"')

    def step(self, skip: Tensor) -> None:
        if skip.item():
            return
        for name, tensor in self._tensors.items():
            gradient = self.held[name].values.grad
            assert gradient is not None
            tensor.grad = gradient.view_as(tensor)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def scalars(self) -> dict[str, Any]:
        groups = [
            {key: _plain(value) for key, value in group.items() if key not in _OF_THIS_PROCESS}
            for group in self._optimizer.param_groups
        ]
        return {"class": type(self._optimizer).__name__, "param_groups": groups}

    def state(self) -> Iterator[tuple[str, FlatShard]]:
        """What is not laid out like its weight, such as a step count, is the same on every rank and is saved whole."""
        for name, tensor in self._tensors.items():
            for key, value in self._optimizer.state[tensor].items():
                if isinstance(value, Tensor) and value.shape == tensor.shape:
                    yield f"{name}/{key}", self.held[name].with_values(value.detach().reshape(-1))
                elif isinstance(value, Tensor):
                    yield f"{name}/{key}", FlatShard.whole(value.contiguous())
                elif type(value).__name__ in _NUMBER_TYPES:
                    number = torch.tensor(value, dtype=torch.float64)
                    yield f"{name}/{key}:{type(value).__name__}", FlatShard.whole(number)
                elif value is not None:
                    raise ValueError(f"the optimizer's {key} is a {type(value).__name__}, which cannot be saved")

    def restore(self, saved: SavedTensors, scalars: dict[str, Any]) -> None:
        self._check_same_kind(scalars)
        wanted: FlatShards = {}
        for full_key, shape in saved.shapes.items():
            name = full_key.rpartition("/")[0]
            if name in self._tensors and shape == self.held[name].shape:
                wanted[full_key] = self.held[name].with_values(torch.empty(len(self.held[name].values)))
            elif name in self._tensors:
                dtype = torch.float64 if ":" in full_key.rpartition("/")[2] else torch.float32
                wanted[full_key] = FlatShard.whole(torch.empty(shape, dtype=dtype))
        saved.fill(wanted)

        states: dict[str, dict[str, Any]] = {name: {} for name in self._tensors}
        for full_key, shard in wanted.items():
            name, _, key = full_key.rpartition("/")
            key, _, number_type = key.partition(":")
            if number_type:
                states[name][key] = _NUMBER_TYPES[number_type](shard.values.item())
            elif shard.shape == self.held[name].shape:
                states[name][key] = shard.values.view_as(self._tensors[name])
            else:
                states[name][key] = shard.values.view(shard.shape)
        groups = self._optimizer.state_dict()["param_groups"]
        for group, settings in zip(groups, scalars["param_groups"], strict=True):
            group.update({key: _like(group.get(key), value) for key, value in settings.items()})
        # Its own loading puts each tensor on the device that it expects.
        self._optimizer.load_state_dict({"state": dict(enumerate(states.values())), "param_groups": groups})

    def _check_same_kind(self, scalars: dict[str, Any]) -> None:
        ours = type(self._optimizer).__name__, len(self._optimizer.param_groups)
        theirs = scalars.get("class", "Reelmill's trainer"), len(scalars.get("param_groups", ()))
        if ours != theirs:
            raise ReelmillError(
                f"the checkpoint has the state of {theirs[0]} with {theirs[1]} parameter groups, and the optimizer is "
                f"{ours[0]} with {ours[1]}. Make it as it was made then."
            )


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) else value


def _like(current: Any, saved: Any) -> Any:
    """A group's setting from JSON, in the type that it has now."""
    if isinstance(current, Tensor):
        return torch.full_like(current, saved)
    return tuple(saved) if isinstance(current, tuple) else saved


@dataclass
class LossScale:
    """Dynamic loss scaling: it multiplies the loss, so that small fp16 gradients do not round to zero."""

    value: float
    growth_tracker: int = 0  # steps since it last changed

    def update(self, overflowed: bool) -> None:
        self.growth_tracker += 1
        if overflowed:
            self.value = max(1.0, self.value / 2)
            self.growth_tracker = 0
        elif self.growth_tracker == _STEPS_TO_GROW:
            self.value *= 2
            self.growth_tracker = 0

    def as_saved(self) -> dict[str, float]:
        """Under the names that checkpoints have always had."""
        return {"value": self.value, "calm_steps": self.growth_tracker}

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "LossScale":
        return cls(saved["value"], saved["calm_steps"])


class Ema:
    """The exponential moving average of the fp32 masters, sharded as they are."""

    def __init__(self, masters: FlatShards, decay: float | None) -> None:
        """Without a `decay` it holds nothing."""
        self._masters = masters
        self._decay = decay
        self.shards: FlatShards = {}
        if decay is not None:
            self.shards = {name: each.with_values(each.values.clone()) for name, each in masters.items()}
        self.age = 0  # in steps

    def update(self, weights_changed: bool) -> None:
        self.age += 1
        if self._decay is not None and weights_changed:
            # The warm-up: the average spans about the last tenth of the run, until it reaches its set length.
            decay = min(self._decay, self.age / (self.age + 9))
            averages = [each.values for each in self.shards.values()]
            masters = [each.values for each in self._masters.values()]
            torch._foreach_lerp_(averages, masters, 1 - decay)

    def swap_with_masters(self) -> None:
        for name, average in self.shards.items():
            master = self._masters[name].values
            before = master.clone()
            master.copy_(average.values)
            average.values.copy_(before)
