"""Errors that the user can put right, and how a program ends on one."""

import difflib
import errno
import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


class ReelmillError(Exception):
    """Its message names the file or key, the cause and the fix. It is shown without a traceback."""


class StorageError(ReelmillError):
    """Object storage refused a request or could not be reached, which says nothing about any file."""


class NodeLost(ReelmillError):
    """A node of a Ray cluster has gone. The same work may succeed on the others."""


class UnreadableCell(OSError):
    """A file that is embedded in Parquet. `strerror` has the cause and the fix."""


def closest_match(word: str, choices: Iterable[str]) -> str:
    return difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=0)[0]


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def not_written(path: object, error: BaseException) -> ReelmillError:
    return ReelmillError(f"{path} cannot be written ({error}). Free some space and run again.")


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def naming(place: object) -> Iterator[None]:
    """A write to an open file that fails for lack of room does not say where that was."""
    try:
        yield
    except OSError as error:
        if is_disk_full(error) and not error.filename:
            error.filename = str(place)
        raise


def explain_os_error(error: BaseException) -> str | None:
    """A message for a full disk or a bad path. Any other error is a bug."""
    if not isinstance(error, OSError) or not (is_disk_full(error) or error.filename):
        return None
    fix = "Free some space" if is_disk_full(error) else "Check that path"
    return f"{error.filename or 'writing'}: {error.strerror}. {fix} and run again; finished work is kept."


@contextmanager
def plain_errors(program: str) -> Iterator[None]:
    """End the process with a message and a non-zero status when the user, not a bug, is the cause."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file's name may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except ReelmillError as error:
        sys.exit(f"{program}: error: {error}")
    except OSError as error:
        if not (message := explain_os_error(error)):
            raise
        sys.exit(f"{program}: error: {message}")
    except KeyboardInterrupt:
        print(f"{program}: interrupted. Run again to go on from the work that was saved.", file=sys.stderr)
        sys.exit(130)


Location = tuple[str | int, ...]


@dataclass(frozen=True)
class Problem:
    location: Location
    message: str

    def __str__(self) -> str:
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.location)
        return f"{key.removeprefix('.')}: {self.message}"


class KeyProblem(ReelmillError):
    """For code that cannot go on past a problem with one key."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(key, message)
        self.problem = Problem(tuple(key.split(".")), message)

    def __str__(self) -> str:
        return str(self.problem)
