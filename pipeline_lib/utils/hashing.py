"""Digests of files and of plain values."""

import hashlib
import json
import os
from pathlib import Path

_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False)


def digest(*parts: object) -> str:
    """32 hex digits that stand for JSON values, whatever the order of their keys."""
    text = _CANONICAL.encode(parts)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def library_hashes() -> dict[str, str]:
    """The SHA-256 of each of this library's modules, by which nodes tell that they run the same code."""
    library = Path(__file__).parents[1]
    return {path.relative_to(library).as_posix(): file_sha256(path) for path in library.rglob("*.py")}


def file_md5(path: Path) -> str:
    """A file's MD5, as dvc.lock records it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def signature(path: str | Path) -> str:
    """A text that changes when the file does. The change time catches copies that keep the size and mtime."""
    return stat_signature(os.stat(path))  # noqa: PTH116


def stat_signature(stat: os.stat_result) -> str:
    return f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}:{stat.st_ino}"
