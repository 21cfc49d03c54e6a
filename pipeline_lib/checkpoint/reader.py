"""The tensors of a checkpoint or of a folder of weights, whichever way they are stored."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pipeline_lib.checkpoint.dcp import ShardReader
from pipeline_lib.checkpoint.folders import Checkpoint
from pipeline_lib.checkpoint.shard import FlatShards
from pipeline_lib.checkpoint.weights import Shapes, WeightsFolder

_KINDS = ("raw", "ema", "optimizer", "buffers")


class SavedTensors(Protocol):
    @property
    def shapes(self) -> Shapes:
        """Each tensor's shape, by name. Empty if there are none."""

    def fill(self, shards: FlatShards) -> None:
        """Read into each shard its slice of the tensor of that name."""


@dataclass(frozen=True)
class SavedState:
    raw: SavedTensors
    ema: SavedTensors
    optimizer: SavedTensors
    buffers: SavedTensors  # only where `ParallelModel.save` wrote it

    @classmethod
    def open(cls, folder: Path, checkpoint: Checkpoint | None, fix: str = "Run `dvc repro train`.") -> "SavedState":
        if checkpoint and "shapes" in checkpoint.meta:
            reader = ShardReader(folder)
            return cls(*(reader.part(f"{kind}/", checkpoint.meta["shapes"]) for kind in _KINDS))
        raw, *others = (folder / kind for kind in _KINDS)
        return cls(*(WeightsFolder(each, fix) for each in (raw if raw.is_dir() else folder, *others)))
