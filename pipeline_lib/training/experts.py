"""The transformers that a run trains: one, or under `model.expert: both` two that take turns on the device."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipeline_lib.checkpoint.weights import expert_prefix
from pipeline_lib.models.denoiser import Denoiser
from pipeline_lib.models.optimizations.offload import ModelOffloader
from pipeline_lib.parallel.parallel_model import ParallelModel


@dataclass(frozen=True)
class Expert:
    """Each has its own optimizer and EMA, so that one's steps leave the other as it is."""

    name: str  # empty where the run trains one transformer
    model: Denoiser
    parallel: ParallelModel

    @property
    def prefix(self) -> str:
        return expert_prefix(self.name)

    @contextmanager
    def as_exported(self, with_ema: bool) -> Iterator[Denoiser]:
        """The model has the weights that `export` would take, and no dropout."""
        was_training = {module: module.training for module in self.model.modules()}
        self.model.eval()
        with self.parallel.ema_weights() if with_ema else nullcontext():
            yield self.model
        for module, mode in was_training.items():
            module.training = mode

    def trained_tensors(self) -> list[Tensor]:
        """All that a step changes."""
        parallel = self.parallel
        shards = [*parallel.masters.values(), *parallel.ema.shards.values()]
        tensors = [*self.model.trainable().values(), *(each.values for each in shards)]
        if parallel.optimizer and parallel.optimizer.updates:
            tensors += parallel.optimizer.held_state()
        return tensors


class Experts:
    """Only the `current` one is on a GPU. Every rank must use them in the same order."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._experts: dict[str, Expert] = {}
        self._offloaders: dict[str, ModelOffloader] = {}
        self._current: Expert | None = None

    @property
    def current(self) -> Expert:
        assert self._current
        return self._current

    @property
    def weights(self) -> int:
        """How many are trained, in all."""
        return sum(shard.whole_size for each in self._experts.values() for shard in each.parallel.masters.values())

    def clear_device(self) -> None:
        """Offload the current one to the CPU, as before another is loaded."""
        if self._current and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # A checkpoint's copies may be under way.
            self._offloaders[self._current.name].offload(self._current.trained_tensors())
        self._current = None

    def add(self, expert: Expert) -> None:
        """One that has just been loaded, and is on the device."""
        self._experts[expert.name] = expert
        self._offloaders[expert.name] = ModelOffloader(expert.model.transformer)
        self._current = expert

    def use(self, name: str) -> Expert:
        """Bring this one to the device, in the place of the other."""
        if self._current is not self._experts[name]:
            self.clear_device()
            self._offloaders[name].fetch()
            self._current = self._experts[name]
        return self.current

    def each(self) -> Iterator[Expert]:
        """Each on the device in turn, beginning with the one that is there."""
        yield from map(self.use, sorted(self._experts, key=lambda name: name != self.current.name))

    def optimizer_meta(self) -> dict[str, Any]:
        """For a checkpoint: that of the one transformer, or each expert's under its name."""
        by_name = {name: each.parallel.optimizer_meta() for name, each in self._experts.items()}
        return by_name.get("", by_name)
