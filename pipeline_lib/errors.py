"""Errors that the user can put right, and how a program ends on one."""

import difflib
import errno
import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class ReelmillError(Exception):
    """Its message names the file or key, the cause and the fix. It is shown without a traceback."""


def nearest(word: str, choices: Iterable[str]) -> str:
    return difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=0)[0]


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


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
        full = is_disk_full(error)
        if not full and error.filename is None:
            raise
        fix = "Free some space" if full else "Check that path"
        place = error.filename or "writing"
        sys.exit(f"{program}: error: {place}: {error.strerror}. {fix} and run again; finished work is kept.")
    except KeyboardInterrupt:
        print(f"{program}: interrupted. Run again to go on from the work that was saved.", file=sys.stderr)
        sys.exit(130)
