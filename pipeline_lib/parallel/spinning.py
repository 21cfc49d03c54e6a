"""Let OpenMP's threads spin only while the cores are this process's own.

Between operations they spin, which doubles a small model's speed, and costs nine tenths of it beside another run.
OMP_WAIT_POLICY is read once, and fewer threads would round otherwise. But libgomp all but stops spinning while it
manages more threads than there are cores, so idle thread pools switch that off and on.
"""

import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil
import torch

_LOOK_EVERY_S = 0.5
_LEAST_SHARE = 0.8  # of a core for each thread


@contextmanager
def polite_spinning(device: torch.device) -> Iterator[None]:
    threads = torch.get_num_threads()
    is_chosen = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    if device.type != "cpu" or threads == 1 or sys.platform != "linux" or is_chosen:
        yield
        return
    done = threading.Event()
    watcher = threading.Thread(target=_watch, args=(threads, done), name="spinning", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _watch(threads: int, done: threading.Event) -> None:
    cores = sorted(psutil.Process().cpu_affinity())
    with ExitStack() as pools:
        was_crowded = False
        before = _seconds_left_by_others(cores)
        while not done.wait(_LOOK_EVERY_S):
            now = _seconds_left_by_others(cores)
            is_crowded = now[0] - before[0] < _LEAST_SHARE * min(threads, len(cores)) * (now[1] - before[1])
            if is_crowded and not was_crowded:
                for _ in range(math.ceil((len(cores) - threads + 1) / (threads - 1))):
                    pools.enter_context(_idle_pool())
            elif not is_crowded:
                pools.close()
            was_crowded = is_crowded
            before = now


def _seconds_left_by_others(cores: list[int]) -> tuple[float, float]:
    """What these cores have spent idle or on this process; and the time."""
    every = psutil.cpu_times(percpu=True)
    idle = sum(every[core].idle + every[core].iowait for core in cores if core < len(every))
    return idle + time.process_time(), time.monotonic()


@contextmanager
def _idle_pool() -> Iterator[None]:
    """A thread's first parallel operation makes a pool, which lasts as long as the thread."""
    released = threading.Event()

    def hold() -> None:
        torch.ones(2**20)
        released.wait()

    holder = threading.Thread(target=hold, name="idle pool", daemon=True)
    holder.start()
    try:
        yield
    finally:
        released.set()
        holder.join()
