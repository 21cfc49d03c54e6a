"""Writes that appear whole or not at all, and locks."""

import errno
import json
import os
import re
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pipeline_lib.console import say
from pipeline_lib.errors import ReelmillError, naming

PARTIAL_SUFFIX = ".partial"
STORE_WITH_FLOCK = "Set runtime.store to a folder on another file system, or mount this one with locks"
_TRIES_ON_WINDOWS = 50
# As Lustre without its `flock` option, NFS without its lock daemon, and some FUSE and SMB mounts answer.
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)


def user_path(text: str, root: Path) -> Path:
    """A path from the params. Unlike `Path.expanduser`, this leaves an unknown `~name` as it is."""
    return root / os.path.expanduser(text)  # noqa: PTH111


def partial_path(target: Path) -> Path:
    """A name beside `target` that no other writer, on any machine, will choose."""
    target.parent.mkdir(parents=True, exist_ok=True)
    return target.with_name(f".{target.name}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")


def publish(partial: Path, target: Path) -> None:
    """Flush a finished file or folder to disk, then give it its real name."""
    for path in [partial, *partial.rglob("*")]:
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
    if partial.is_dir() and target.is_dir():
        shutil.rmtree(target)
    if os.name == "nt":  # There it fails while another process has the target open.
        for _ in range(_TRIES_ON_WINDOWS):
            with suppress(PermissionError):
                partial.replace(target)
                return
            time.sleep(0.1)
    partial.replace(target)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a path at which to make a file or folder; it becomes `target` if the block succeeds."""
    partial = partial_path(target)
    try:
        with naming(target):
            yield partial
            publish(partial, target)
    finally:
        remove(partial)


def follow_umask(path: Path) -> None:
    """Give a file the mode of any new one there. safetensors lets only the owner read what it writes."""
    new = partial_path(path)
    new.touch()
    with suppress(PermissionError):  # Some file systems have no modes.
        shutil.copymode(new, path)
    new.unlink()


def safe_name(text: str) -> str:
    """A user's text as part of a file name."""
    return "-".join(re.findall(r"[a-z0-9]+", text.lower()))[:48].strip("-") or "untitled"


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_bytes(text.encode())


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        json.dump(value, file, indent=2, ensure_ascii=False, allow_nan=False)
        file.write("\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ReelmillError(f"{path} is not valid JSON ({error}). Restore it from its source.") from error


def check_format(path: object, found: object, known: int) -> None:
    """Refuse stored data of another format version rather than misread it."""
    if str(found) != str(known):
        raise ReelmillError(
            f"{path} has format version {found}, and this Reelmill reads version {known}. "
            "Upgrade Reelmill to the version that wrote it."
        )


def check_project_path(root: Path) -> None:
    try:
        str(root.resolve()).encode()
    except UnicodeEncodeError as error:
        shown = os.fsencode(root.resolve()).decode(errors="backslashreplace")
        raise ReelmillError(f"the path {shown} is not valid UTF-8, which DVC needs. Rename that folder.") from error


def lacks_flock(folder: Path) -> bool:
    """Whether the folder's file system refuses `flock`. False if no file can be made there to try it."""
    if sys.platform == "win32":
        return False
    import fcntl

    with suppress(OSError), tempfile.TemporaryFile(dir=folder, prefix=".") as file:
        try:
            fcntl.flock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno in _NO_FLOCK
    return False


def make_lock_folder(folder: Path, fix: str = STORE_WITH_FLOCK) -> None:
    """Make a folder for locks, or raise if it has no `flock`: filelock's marker files outlive a killed process."""
    folder.mkdir(parents=True, exist_ok=True)
    if lacks_flock(folder):
        raise ReelmillError(f"{folder} is on a file system without flock, so runs cannot be kept apart. {fix}.")


@contextmanager
def locked(path: Path, waiting: str) -> Iterator[None]:
    """Hold a lock that a killed process gives up; say `waiting` if another process has it."""
    from filelock import FileLock, Timeout  # Slow to import, and most stages take no lock.

    make_lock_folder(path.parent)
    lock = FileLock(path)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        say(waiting)
        lock.acquire(poll_interval=0.5)
    try:
        yield
    finally:
        lock.release()
