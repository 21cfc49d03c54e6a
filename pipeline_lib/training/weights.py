"""Named tensors as a folder of safetensors files."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from pipeline_lib.config.schema import Export
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import check_format

FORMAT_VERSION = 1
_VERSION_KEY = "reelmill.format_version"  # The only key: several would be written in a random order.


def save_tensors(tensors: Mapping[str, Tensor], folder: Path, shard_bytes: int = 4 * 2**30) -> None:
    shards: list[list[str]] = []
    room = 0
    for name in sorted(tensors):
        if not shards or tensors[name].nbytes > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(name)
        room -= tensors[name].nbytes
    for number, names in enumerate(shards, 1):
        folder.mkdir(parents=True, exist_ok=True)
        shard = {name: tensors[name].detach().cpu().contiguous() for name in names}
        try:
            save_file(
                shard,
                folder / f"{number:05}-of-{len(shards):05}.safetensors",
                {_VERSION_KEY: str(FORMAT_VERSION)},
            )
        except SafetensorError as error:
            raise ReelmillError(f"{folder} cannot be written ({error}). Free some space and run again.") from error


def read_tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    for path in sorted(folder.glob("*.safetensors")):
        try:
            with safe_open(path, "pt") as file:
                check_format(path, (file.metadata() or {}).get(_VERSION_KEY), FORMAT_VERSION)
                names = file.keys()
                yield from ((name, file.get_tensor(name)) for name in names)
        except SafetensorError as error:
            raise ReelmillError(f"{path} is damaged ({error}). Run `dvc repro train`.") from error


@torch.no_grad()
def load_into(targets: Mapping[str, Tensor], folder: Path) -> None:
    """The folder must hold exactly these tensors."""
    waiting = dict(targets)
    for name, tensor in read_tensors(folder):
        if name not in waiting or waiting[name].shape != tensor.shape:
            raise ReelmillError(f"{folder} holds {name}, which does not fit this model. Run `dvc repro`.")
        waiting.pop(name).copy_(tensor)
    if waiting:
        raise ReelmillError(f"{folder} lacks {min(waiting)}. Run `dvc repro`.")


def chosen_weights(folder: Path, export: Export) -> Path:
    """Of a run's sets of weights, the one that is evaluated and exported."""
    if export.weights == "auto":
        return folder / ("ema" if (folder / "ema").is_dir() else "raw")
    return folder / export.weights
