"""Logging, progress bars and the formatting of messages. All goes through the logger `pipeline_lib`."""

import functools
import io
import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import TYPE_CHECKING, Any, TextIO

from pipeline_lib.utils.environment import use_expandable_segments

if TYPE_CHECKING:
    from tqdm import tqdm

LISTED = 10


class _TerminalHandler(logging.Handler):
    """Writes to stdout, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        has_bars = "tqdm" in sys.modules and sys.stderr.isatty()
        write = prepare_bars().write if has_bars else print
        try:
            write(prefix + record.getMessage())
            sys.stdout.flush()
        except BrokenPipeError:  # Its reader has had enough, as `head` does. The work goes on.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


_LOGGER = logging.getLogger("pipeline_lib")
_TERMINAL = _TerminalHandler()


def say(message: str) -> None:
    """Log at INFO level. In a program that has set up no logging, it goes to the terminal."""
    _log(logging.INFO, message)


def warn(message: str) -> None:
    """Log at WARNING level. In a program that has set up no logging, it goes to the terminal."""
    _log(logging.WARNING, message)


def _log(level: int, message: str) -> None:
    if _LOGGER.hasHandlers():
        _LOGGER.log(level, message)
    elif level >= _LOGGER.level and level > _LOGGER.manager.disable:
        _TERMINAL.handle(_LOGGER.makeRecord(_LOGGER.name, level, "", 0, message, (), None))


def log_to_terminal() -> None:
    """For Reelmill's own processes, whatever logging a library that they import sets up."""
    _LOGGER.addHandler(_TERMINAL)
    _LOGGER.setLevel(logging.INFO)
    _LOGGER.propagate = False


def pluralize(number: int, noun: str) -> str:
    plural = "es" if noun.endswith(("ch", "s")) else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def format_bytes(size: float) -> str:
    """Bytes, in the unit that suits them."""
    if size >= 2**30:
        return f"{size / 2**30:,.1f} GiB"
    if size >= 2**20:
        return f"{size / 2**20:,.0f} MiB"
    return f"{size / 2**10:.0f} KiB"


def listing(paths: Sequence[str], reasons: Sequence[str], full_list: str, total: int | None = None) -> str:
    """The first few paths with their reasons, each on a new line, and where to find the rest.

    Give the `total` if these are only the first `LISTED`.
    """
    total = len(paths) if total is None else total
    pairs = zip(paths[:LISTED], reasons[:LISTED], strict=True)
    lines = [f"\n  {printable(path)}: {printable(reason)}" for path, reason in pairs]
    if total > LISTED:
        lines.append(f"\n  and {total - LISTED:,} more{f', in {full_list}' if full_list else ''}")
    return "".join(lines)


def printable(text: str) -> str:
    """A file's name must not move the cursor or start a line."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def progress(label: str, total: float, *, done: float = 0, counted: bool = True, shown: bool = True) -> "tqdm":
    """A bar with the time left, which goes when its work is done. In a log file it prints every half minute."""
    position = "{n_fmt}/{total_fmt} " if counted else ""
    return prepare_bars()(
        desc=label,
        total=total,
        initial=done,
        disable=not shown or total == 0,
        file=sys.stderr if sys.stderr.isatty() else _InLines(),
        leave=False,
        delay=0 if sys.stderr.isatty() else 30,
        mininterval=0.2 if sys.stderr.isatty() else 30,
        maxinterval=60,
        smoothing=0.05,
        dynamic_ncols=sys.stderr.isatty(),
        bar_format="{l_bar}{bar}| " + position + "[{elapsed}, {remaining} left{postfix}]",
    )


class _InLines:
    """A bar draws over itself, which a log file cannot."""

    def write(self, text: str) -> None:
        if line := text.strip():
            print(line, file=sys.stderr, flush=True)

    def flush(self) -> None:
        """Each line is."""


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def outlast_the_terminal() -> None:
    """Ctrl-C also ends a `tee`, and a terminal may close. Failing to print must not then prevent a save."""
    sys.stdout, sys.stderr = _Forgiving(sys.stdout), _Forgiving(sys.stderr)


@contextmanager
def silenced(progress: bool = False) -> Iterator[None]:
    """With `progress`, bars are still shown."""
    with redirect_stdout(io.StringIO()), redirect_stderr(sys.stderr if progress else io.StringIO()):
        yield


def quiet_libraries() -> None:
    """Keep the model libraries' advice out of the terminal, unless the user has set their variables."""
    # These two are here since every stage, of any release, calls this before it imports torch.
    use_expandable_segments()
    log_to_terminal()
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # Or a model that transformers loads onto a GPU fetches code.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    # fp32 gains on bf16 activations are what mixed precision means.
    warnings.filterwarnings("ignore", "Mismatch dtype between input and weight")
    # Advice to ColossalAI, and on writing into a prediction, which nothing here does.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")


@functools.cache
def prepare_bars() -> "type[tqdm]":
    """Imported late, since a stage with nothing to do shows no bar."""
    from tqdm import tqdm

    # Its own lock is a semaphore, which a worker that ends at once would be reported to have leaked.
    tqdm.set_lock(threading.RLock())
    return tqdm
