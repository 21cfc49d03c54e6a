"""Named tensors as a folder of safetensors files, and one reader for those and for checkpoints."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from pipeline_lib.checkpoint.dcp import ShardReader
from pipeline_lib.checkpoint.folders import Checkpoint
from pipeline_lib.checkpoint.shard import FlatShard, FlatShards, Shapes
from pipeline_lib.config.schema import Export
from pipeline_lib.errors import ReelmillError, not_written
from pipeline_lib.fileio import check_format, follow_umask

FORMAT_VERSION = 1
_VERSION_KEY = "reelmill.format_version"  # The only key: several would be written in a random order.


class WeightsFolder:
    def __init__(self, folder: Path, fix: str = "Run `dvc repro train`.") -> None:
        self._fix = fix
        files = [self._open(path) for path in sorted(folder.glob("[!.]*.safetensors"))]
        self._file_of = {name: file for file in files for name in file.keys()}  # noqa: SIM118
        self.shapes: Shapes = {name: tuple(file.get_slice(name).get_shape()) for name, file in self._file_of.items()}

    def fill(self, shards: FlatShards) -> None:
        for name, shard in shards.items():
            shard.values.copy_(self._file_of[name].get_tensor(name).view(-1)[shard.start : shard.stop])

    def _open(self, path: Path) -> Any:
        try:
            file = safe_open(path, "pt")
        except SafetensorError as error:
            raise ReelmillError(f"{path} is damaged ({error}). {self._fix}") from error
        if (version := (file.metadata() or {}).get(_VERSION_KEY)) is None:
            raise ReelmillError(f"{path} does not hold the weights of a Reelmill run. {self._fix}")
        check_format(path, version, FORMAT_VERSION)
        return file


def check_fit(shapes: Shapes, shards: FlatShards, folder: Path, fix: str) -> None:
    """Saved weights must be exactly those that are trained."""
    for name, shape in shapes.items():
        if name not in shards or shards[name].shape != shape:
            raise ReelmillError(f"{folder} holds {name}, which does not fit this model. {fix}")
    if lacking := shards.keys() - shapes.keys():
        raise ReelmillError(f"{folder} lacks {min(lacking)}. {fix}")


def load_into(shards: FlatShards, folder: Path, expert: str = "") -> None:
    weights = OfExpert(WeightsFolder(folder), expert)
    check_fit(weights.shapes, shards, folder, "Run `dvc repro`.")
    weights.fill(shards)


def write_weights(
    shapes: Shapes, fill: Callable[[FlatShards], None], folder: Path, shard_bytes: int = 4 * 2**30
) -> None:
    """Write sharded safetensors in fp32, with one file's worth in memory at a time."""
    shards: list[list[str]] = []
    room = 0
    for name in sorted(shapes):
        size = 4 * math.prod(shapes[name])
        if not shards or size > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(name)
        room -= size
    for number, names in enumerate(shards, 1):
        folder.mkdir(parents=True, exist_ok=True)
        tensors = {name: torch.empty(shapes[name]) for name in names}
        fill({name: FlatShard.whole(each) for name, each in tensors.items()})
        path = folder / f"{number:05}-of-{len(shards):05}.safetensors"
        try:
            save_file(tensors, path, {_VERSION_KEY: str(FORMAT_VERSION)})
        except SafetensorError as error:
            raise not_written(folder, error) from error
        follow_umask(path)


def chosen_weights(folder: Path, export: Export) -> Path:
    """Of a run's sets of weights, the one that is evaluated and exported."""
    if export.weights == "auto":
        return folder / ("ema" if (folder / "ema").is_dir() else "raw")
    return folder / export.weights


_KINDS = ("raw", "ema", "optimizer", "buffers")


class SavedTensors(Protocol):
    @property
    def shapes(self) -> Shapes:
        """Each tensor's shape, by name. Empty if there are none."""

    def fill(self, shards: FlatShards) -> None:
        """Read into each shard its slice of the tensor of that name."""


def expert_prefix(expert: str) -> str:
    """What the names of an expert's saved tensors begin with. A run's only transformer has no name."""
    return f"{expert}." if expert else ""


class OfExpert:
    """One expert's share of saved tensors, under the names that its transformer has."""

    def __init__(self, tensors: SavedTensors, expert: str) -> None:
        self._tensors = tensors
        self._prefix = prefix = expert_prefix(expert)
        self.shapes: Shapes = {
            name.removeprefix(prefix): shape for name, shape in tensors.shapes.items() if name.startswith(prefix)
        }

    def fill(self, shards: FlatShards) -> None:
        self._tensors.fill({self._prefix + name: shard for name, shard in shards.items()})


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

    def of_expert(self, expert: str) -> "SavedState":
        return SavedState(*(OfExpert(each, expert) for each in (self.raw, self.ema, self.optimizer, self.buffers)))
