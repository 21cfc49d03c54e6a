"""Remember slow facts about files, such as their hashes, for as long as the files stay the same."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline_lib.console import progress
from pipeline_lib.fileio import write_text
from pipeline_lib.utils import hashing

_SECOND_NS = 10**9
_WORTH_A_BAR_BYTES = 2**30


class FileCache:
    """Values by a file's name and signature. If it is lost, damaged or overwritten, the files are read again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries: dict[str, list[Any]] = read_cache(path) or {}

    def get(self, name: str, signature: str) -> Any:
        entry = self._entries.get(name)
        return entry[1] if entry and entry[0] == signature else None

    def put(self, name: str, signature: str, value: Any) -> None:
        """Remember a value. `signature` must have been taken, with `is_settled` true, before the file was read."""
        self._entries[name] = [signature, value]

    def hashes(self, paths: list[Path], folder: Path) -> dict[Path, str]:
        """The SHA-256 of each of these large files under `folder`."""
        names = {path: path.relative_to(folder).as_posix() for path in paths}
        hashes = {path: self.get(names[path], hashing.signature(path)) for path in paths}
        sizes = {path: path.stat().st_size for path in paths if hashes[path] is None}
        if not sizes:
            return hashes
        total = sum(sizes.values())
        with progress("hash the weights", total, counted=False, shown=total > _WORTH_A_BAR_BYTES) as bar:
            for path, size in sizes.items():
                signature = hashing.signature(path)
                is_cacheable = is_settled(path)
                hashes[path] = hashing.file_sha256(path)
                if is_cacheable:
                    self.put(names[path], signature, hashes[path])
                    self.save()
                bar.update(size)
        return hashes

    def save(self) -> None:
        write_cache(self._path, self._entries)


def write_cache(path: Path, content: Any) -> None:
    write_text(path, json.dumps({"checksum": hashing.digest(content), "content": content}))


def read_cache(path: Path) -> Any:
    """What `write_cache` wrote. None if the file is missing or damaged."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_bytes())
        if stored["checksum"] == hashing.digest(stored["content"]):
            return stored["content"]
    return None


def is_settled(path: Path) -> bool:
    """False while another write could fall in the same tick of the file system's clock, unseen."""
    changed_ns = path.stat().st_ctime_ns
    tick_ns = _SECOND_NS // 50 if changed_ns % (_SECOND_NS // 100) else 2 * _SECOND_NS
    return abs(time.time_ns() - changed_ns) > tick_ns
