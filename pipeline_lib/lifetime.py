"""How a process is asked to stop, and how it avoids outliving the one that started it."""

import functools
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psutil

_SHELLS = {"sh", "bash", "dash", "zsh", "fish", "cmd.exe"}
SECONDS_TO_SAVE = 600
# SIGHUP comes when a terminal closes, which under nohup is to stop nothing.
_HANG_UP = (signal.SIGHUP,) if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else ()
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, *_HANG_UP)
_STOPPING = b"\nStopping as soon as the work so far is saved. Ctrl-\\ ends it at once, without saving.\n"


@dataclass
class Stop:
    """Whether a stop was asked for. Not a `threading.Event`: a signal handler may interrupt another, so none locks."""

    asked: bool = False


_process = Stop()


def interrupt_once(*_: object) -> None:
    """A signal handler. One stop often arrives as several signals, and the later ones must not cut a save short."""
    if not _process.asked:
        _process.asked = True
        raise KeyboardInterrupt


def stop_with_parent() -> None:
    """Treat SIGTERM, SIGHUP and the death of the program that started this one, like Ctrl-C."""
    for number in (signal.SIGTERM, *_HANG_UP):
        signal.signal(number, interrupt_once)
    watch_parent()


def watch_parent() -> None:
    """Send this process SIGTERM when the program that started it has ended."""
    if pid := starter_pid():
        stop_with(pid)
    elif pid is None:
        signal.raise_signal(signal.SIGTERM)


@functools.cache
def starter_pid() -> int | None:
    """The pid of the program that started this one: 0 if it cannot be seen, and None if it is known to have gone.

    An orphan is given another parent, so call this before any slow import.
    """
    try:
        parent = psutil.Process().parent()
        if parent is not None and parent.pid != 1 and parent.name() in _SHELLS:
            parent = parent.parent()
        if parent is None:
            return 0
        adopts = hasattr(os, "getsid") and (parent.pid == 1 or parent.name() == "systemd")
        return None if adopts and os.getsid(parent.pid) != os.getsid(0) else int(parent.pid)
    except (psutil.NoSuchProcess, ProcessLookupError):
        return None


def stop_with(pid: int) -> None:
    """Send this process SIGTERM when process `pid` has ended."""
    threading.Thread(target=_watch, args=(pid,), daemon=True).start()


def end_quietly_with(pid: int) -> None:
    """Run at the lowest priority, and exit without saving on a signal or when process `pid` ends."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    if hasattr(os, "nice"):
        os.nice(19)
    stop_with(pid)


def on_stop(handler: Any) -> None:
    """Handle SIGTERM and Ctrl-C, and any that came while a launcher kept them blocked."""
    for number in STOP_SIGNALS:
        signal.signal(number, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _watch(pid: int) -> None:
    try:
        other = psutil.Process(pid)
        while other.is_running() and other.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    except psutil.NoSuchProcess:
        pass
    if os.name == "nt":  # There `kill` would end the process at once.
        signal.raise_signal(signal.SIGTERM)
    else:
        os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(SECONDS_TO_SAVE)
    os._exit(1)


@contextmanager
def deferred_stop(announced: bool = False) -> Iterator[Stop]:
    """Within the block, SIGTERM and Ctrl-C are only noted, so that work can end at a safe point."""
    stop = Stop()

    def note(*_: object) -> None:
        first = not stop.asked
        stop.asked = True
        _process.asked = True
        if announced and first:
            with suppress(OSError):
                os.write(2, _STOPPING)  # `print` takes a lock.

    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
