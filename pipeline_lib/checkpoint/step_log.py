"""A run's log.csv, which has a row for each step.

A checkpoint holds only the latest rows. Earlier ones lie once in the run's folder, in parts that never change and
are named by their SHA-256, so a checkpoint's size does not grow with its step.
"""

import hashlib
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pipeline_lib.checkpoint.folders import LOG, Checkpoint
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import write_text

PARTS_FOLDER = "log_parts"
PART_NAME = re.compile(r"[0-9a-f]{64}\.csv")
PART_ROWS = 1000


class StepLog(NamedTuple):
    text: str  # without the rows of parts that are lost
    is_intact: bool


def write_log(text: str, checkpoint: Path, run_folder: Path) -> list[str]:
    """Write a log for a checkpoint's folder. Returns the names of its parts, for the checkpoint's `log_parts`."""
    header, *rows = text.splitlines(keepends=True)
    in_parts = max(0, len(rows) - 1) // PART_ROWS * PART_ROWS
    names = []
    for first in range(0, in_parts, PART_ROWS):
        part = "".join(rows[first : first + PART_ROWS])
        names.append(f"{_sha256(part.encode())}.csv")
        if _content(path := run_folder / PARTS_FOLDER / names[-1]) != part.encode():
            write_text(path, part)
    write_text(checkpoint / LOG, "".join([header, *rows[in_parts:]]))
    return names


def part_files(checkpoint: Checkpoint) -> list[Path]:
    names = filter(PART_NAME.fullmatch, checkpoint.meta.get("log_parts", ()))  # It may be a stranger's.
    return [checkpoint.folder.parent / PARTS_FOLDER / name for name in names]


def is_sound_part(path: Path) -> bool:
    return _sha256(_content(path)) == path.stem


def read_log(checkpoint: Checkpoint) -> StepLog:
    """The log up to a checkpoint's step."""
    own = _content(checkpoint.folder / LOG)
    parts = {path: _content(path) for path in part_files(checkpoint)}
    sound = [content for path, content in parts.items() if _sha256(content) == path.stem]
    header, line_end, latest = own.partition(b"\n")
    is_intact = len(sound) == len(parts) and _sha256(own) == checkpoint.meta["files"].get(LOG)
    return StepLog(b"".join([header, line_end, *sound, latest]).decode(errors="replace"), is_intact)


def known_log(folder: Path) -> str:
    """The log of a checkpoint's folder. If its description is damaged or of a later format, only the latest rows."""
    with suppress(ReelmillError):
        if checkpoint := Checkpoint.read(folder):
            return read_log(checkpoint).text
    return _content(folder / LOG).decode(errors="replace")


def log_md5(text: str) -> str:
    """As dvc.lock records it for outputs/train/log.csv."""
    return hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
