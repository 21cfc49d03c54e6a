"""Keep runs on one machine off each other's GPUs, with locks that a killed run gives up."""

import getpass
import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from pipeline_lib.console import count, say
from pipeline_lib.fileio import make_lock_folder


@contextmanager
def lease(names: Sequence[str], least: int, most: int, folder: Path | None = None) -> Iterator[list[int]]:
    """Hold up to `most` of the named devices, waiting until `least` are free. Yields their indexes."""
    folder = folder or Path(tempfile.gettempdir()) / f"reelmill-gpus-{getpass.getuser()}"
    make_lock_folder(folder, "Set TMPDIR to a folder on a local disk")
    locks = [FileLock(folder / f"{name}.lock") for name in names]
    held: list[int] = []
    try:
        told = False
        while len(held := _take(locks, most)) < least:
            # Holding some while waiting for more would let two runs block each other for ever.
            while held:
                locks[held.pop()].release()
            if not told:
                say(f"Waiting for {count(least, 'free GPU')}: other runs hold the rest.")
                told = True
            time.sleep(random.uniform(0.5, 1.5))
        yield held
    finally:
        for index in held:
            locks[index].release()


def _take(locks: Sequence[BaseFileLock], most: int) -> list[int]:
    held: list[int] = []
    for index, lock in enumerate(locks):
        if len(held) == most:
            break
        try:
            lock.acquire(timeout=0)
        except Timeout:
            continue
        held.append(index)
    return held
