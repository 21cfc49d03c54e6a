"""The checkpoints of one run: folders that appear whole, each with the hashes of its files."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline_lib.console import say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import (
    PARTIAL_SUFFIX,
    atomic,
    check_format,
    partial_path,
    read_json,
    remove,
    write_json,
)
from pipeline_lib.hashing import file_sha256

FORMAT_VERSION = 1
_META = "checkpoint.json"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    meta: dict[str, Any]


class Checkpoints:
    """Only the holder of the run's lock may use this."""

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder

    def latest(self, at_most: int) -> Checkpoint | None:
        """The newest sound checkpoint that is not past the step `at_most`."""
        for leftover in self._folder.glob(f".*{PARTIAL_SUFFIX}"):
            remove(leftover)
        for step, folder in self._newest_first(at_most):
            meta = _read_meta(folder)
            if meta:
                check_format(folder, meta.get("format_version"), FORMAT_VERSION)
                if meta.get("files") == _hashes(folder):
                    return Checkpoint(folder, step, meta)
            say(f"{folder} is damaged, so the run goes on from before it.")
        return None

    def folder_of(self, step: int) -> Path:
        return self._folder / f"step-{step:09}"

    @contextmanager
    def writing(self, step: int, meta: dict[str, Any], final: bool, keep: int) -> Iterator[Path]:
        """Yield a folder to fill. Older checkpoints are removed only once this one is safe."""
        with atomic(self.folder_of(step)) as folder:
            folder.mkdir()
            yield folder
            header = {"format_version": FORMAT_VERSION, "step": step, "final": final}
            write_json(folder / _META, header | meta | {"files": _hashes(folder)})
        for _, old in self._newest_first(step)[keep:]:
            if not _read_meta(old).get("final"):
                # Renamed first, so that a kill cannot leave half of it under its name.
                shutil.rmtree(old.rename(partial_path(old)), ignore_errors=True)

    def _newest_first(self, at_most: int) -> list[tuple[int, Path]]:
        found = [(int(folder.name[5:]), folder) for folder in self._folder.glob("step-" + "[0-9]" * 9)]
        return sorted((each for each in found if each[0] <= at_most), reverse=True)


def _read_meta(folder: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, ReelmillError):
        return dict(read_json(folder / _META))
    return {}


def _hashes(folder: Path) -> dict[str, str]:
    paths = sorted([*folder.glob("*/[!.]*.safetensors"), *folder.glob("log.csv")])
    return {path.relative_to(folder).as_posix(): file_sha256(path) for path in paths}
