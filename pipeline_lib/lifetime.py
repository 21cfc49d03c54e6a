"""How a process is asked to stop, and how it avoids outliving the one that started it."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

_SHELLS = {"sh", "bash", "dash", "zsh", "fish", "cmd.exe"}
_SECONDS_TO_SAVE = 600


@dataclass
class Stop:
    """Not a `threading.Event`: one signal handler may interrupt another, which must then take no lock."""

    asked: bool = False


_process = Stop()


def interrupt_once(*_: object) -> None:
    """A signal handler. One stop often arrives as several signals, and the later ones must not cut a save short."""
    if not _process.asked:
        _process.asked = True
        raise KeyboardInterrupt


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def stop_with_parent() -> None:
    """Treat SIGTERM, and the death of the program that started this one, like Ctrl-C."""
    signal.signal(signal.SIGTERM, interrupt_once)
    parent = psutil.Process().parent()
    if parent is not None and parent.name() in _SHELLS:
        parent = parent.parent()
    if parent is not None:
        threading.Thread(target=_watch, args=(parent,), daemon=True).start()


def _watch(parent: psutil.Process) -> None:
    try:
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    except psutil.NoSuchProcess:
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_SECONDS_TO_SAVE)
    os._exit(1)


@contextmanager
def deferred_stop() -> Iterator[Stop]:
    """Within the block, SIGTERM and Ctrl-C are only noted, so that work can end at a safe point."""
    stop = Stop()

    def note(*_: object) -> None:
        stop.asked = _process.asked = True

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
