"""What the optimizers share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from torch import Tensor

from pipeline_lib.checkpoint.reader import SavedTensors
from pipeline_lib.checkpoint.shard import FlatShard, FlatShards
from pipeline_lib.config.schema import OptimizerConfig

MOMENTS = ("exp_avg", "exp_avg_sq")


class ShardedOptimizer(ABC):
    """Its state is saved as `WEIGHT/exp_avg` and so on, in fp32 and laid out like the weight.

    An update never makes the host wait for the device, so the host does not know whether it is to be skipped.
    """

    def __init__(self, masters: FlatShards, settings: OptimizerConfig) -> None:
        self._masters, self.settings = masters, settings
        self.held = {name: shard for name, shard in masters.items() if len(shard.values)}
        self.updates = 0  # with the one under way, until `take_back` says that it was skipped

    def decay_of(self, name: str) -> float:
        # Biases, norm gains and modulation tables set scales and offsets, which decay would only distort.
        return self.settings.weight_decay * (name.endswith(".weight") and len(self.held[name].shape) > 1)

    def update(self, gradients: list[Tensor], lr: float, skip: Tensor) -> None:
        """One gradient for each of the masters. If the bool `skip`, on their device, is true, nothing changes."""
        for shard, gradient in zip(self._masters.values(), gradients, strict=True):
            shard.values.grad = gradient
        self.updates += 1
        self.step(lr, skip)
        for shard in self._masters.values():
            shard.values.grad = None

    def take_back(self) -> None:
        self.updates -= 1

    @abstractmethod
    def step(self, lr: float, skip: Tensor) -> None:
        """From each weight's `grad`, which it may overwrite."""

    def scalars(self) -> dict[str, float]:
        """State that belongs to no one weight."""
        return {}

    @abstractmethod
    def state(self) -> Iterator[tuple[str, FlatShard]]:
        """After at least one update."""

    @abstractmethod
    def restore(self, saved: SavedTensors, scalars: dict[str, float]) -> None:
        """Once `updates` is set."""
