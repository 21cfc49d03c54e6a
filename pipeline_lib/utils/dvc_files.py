"""What DVC has recorded of a project's last run: dvc.lock, and the outputs that it names."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ruamel.yaml import YAML, YAMLError

from pipeline_lib.errors import ReelmillError
from pipeline_lib.utils.hashing import file_md5

LOCK = "dvc.lock"
_FETCH_SECONDS = 60


@dataclass(frozen=True)
class LockedStage:
    """A stage in dvc.lock: the MD5 of each dependency and output, by its path."""

    deps: dict[str, str]
    outs: dict[str, str]


def parse_lock(content: bytes, name: object) -> dict[str, LockedStage]:
    def hashes(entries: list[dict[str, str]]) -> dict[str, str]:
        return {each["path"]: str(each.get("md5")) for each in entries}

    try:
        return {
            stage: LockedStage(hashes(entry.get("deps", [])), hashes(entry.get("outs", [])))
            for stage, entry in YAML(typ="safe").load(content)["stages"].items()
        }
    except (YAMLError, KeyError, TypeError, AttributeError) as error:
        raise ReelmillError(f"{name} cannot be read, so what it uses is not known. Repair it first.") from error


def read_lock(folder: Path) -> dict[str, LockedStage]:
    """The stages of a project's dvc.lock. Empty before the first run."""
    path = folder / LOCK
    return parse_lock(path.read_bytes(), path) if path.is_file() else {}


def locked_outputs(lock: dict[str, LockedStage]) -> dict[str, str]:
    return {path: md5 for stage in lock.values() for path, md5 in stage.outs.items()}


def cache_file(root: Path, md5: str) -> Path | None:
    """Where DVC keeps these bytes unless its cache has been moved. They may not be there."""
    return root / ".dvc/cache/files/md5" / md5[:2] / md5[2:] if re.fullmatch("[0-9a-f]{32}", md5) else None


def local_copy(folder: Path, name: str, md5: str) -> Path | None:
    """An output as the lock has it, from the workspace or the cache."""
    for path in (folder / name, cache_file(folder, md5)):
        if path and path.is_file() and file_md5(path) == md5:
            return path
    return None


@contextmanager
def locked_copy(folder: Path, name: str, md5: str) -> Iterator[Path | None]:
    """An output as the lock has it, from the workspace or the cache, or else from wherever DVC finds it."""
    if path := local_copy(folder, name, md5):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="reelmill-locked-") as scratch:
        path = Path(scratch, "output")
        with suppress(subprocess.TimeoutExpired):
            # Without a revision it would give the workspace's file.
            command = [sys.executable, "-m", "dvc", "get", ".", name, "--rev", "HEAD", "--out", str(path)]
            subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=_FETCH_SECONDS)
        yield path if path.is_file() and file_md5(path) == md5 else None
