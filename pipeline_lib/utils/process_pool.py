"""Run decoders in worker processes, so that a file that crashes or hangs one costs only itself."""

import signal
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from dataclasses import dataclass
from itertools import islice
from multiprocessing.context import SpawnContext
from typing import Any, TypeVar

from pipeline_lib.errors import ReelmillError
from pipeline_lib.lifetime import watch_parent

Item = TypeVar("Item")
Result = TypeVar("Result")

_ITEMS_PER_WORKER = 2000  # Decoders leak, so workers are replaced.
_TOO_SLOW = "reading it did not end in"
_NO_MEMORY = "there was not enough memory to read it"
_KILLED = "its decoder was killed, perhaps for want of memory"
_SIGKILL = 9


@dataclass(frozen=True)
class Lost:
    """Given in place of a result when a worker crashed, timed out or ran out of memory."""

    reason: str


def is_passing(reason: str) -> bool:
    """Whether a failure may be transient, the machine's and not the file's, so that the next run must try again."""
    return reason.startswith((_TOO_SLOW, _NO_MEMORY, _KILLED))


class _Context(SpawnContext):
    """Keeps the pool's locks, which it drops before it ends its workers: one that is still starting would complain."""

    def __init__(self) -> None:
        self._locks: list[Any] = []

    def RLock(self) -> Any:
        try:
            self._locks.append(super().RLock())
        except OSError as error:
            raise ReelmillError(
                f"the processes that decode cannot make their locks ({error.strerror}). On Linux those are in "
                "/dev/shm: make it writable and free some of it. In Docker, raise --shm-size."
            ) from error
        return self._locks[-1]


def decoder_pool(workers: int) -> Any:
    """pebble's `ProcessPool`, whose workers end with this process."""
    from pebble import ProcessPool  # Where all is cached, there is no need of it.

    context = _Context()
    pool = ProcessPool(workers, _ITEMS_PER_WORKER, _start_worker, context=context)
    pool.kept_context = context  # with its locks, for as long as the pool lives
    if hasattr(signal, "pthread_sigmask"):
        # Workers inherit the mask. One that Ctrl-C reached as it starts would print a traceback.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            _ = pool.active  # Asking starts it.
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return pool


def isolated(
    work: Callable[[Item], Result], items: Iterable[Item], seconds: Callable[[Item], float], workers: int, ahead: int
) -> Generator[tuple[Item, Result | Lost], None, None]:
    """Each item with its result, as they finish. No more than `ahead` are under way or waiting to be taken."""
    pool = decoder_pool(workers)
    try:
        yield from in_pool(pool, work, items, seconds, ahead)
    finally:
        pool.stop()
        pool.join()


def in_pool(
    pool: Any, work: Callable[[Item], Result], items: Iterable[Item], seconds: Callable[[Item], float], ahead: int
) -> Generator[tuple[Item, Result | Lost], None, None]:
    """As `isolated`, in a `decoder_pool` that stays open."""
    from pebble import ProcessExpired

    todo = iter(items)
    running: dict[Future[Any], tuple[Item, bool]] = {}  # each with whether this is its second try

    def start(item: Item, is_retry: bool) -> None:
        running[pool.schedule(work, [item], timeout=seconds(item))] = item, is_retry

    try:
        while True:
            for item in islice(todo, max(0, ahead - len(running))):
                start(item, is_retry=False)
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                item, is_retry = running.pop(future)
                try:
                    result = future.result()
                except (ProcessExpired, TimeoutError, MemoryError) as error:
                    if not is_retry:  # It may have been killed for another's sake, or the machine may have slept.
                        start(item, is_retry=True)
                        continue
                    result = Lost(_reason(error, seconds(item)))
                yield item, result
    except BrokenExecutor as error:
        raise ReelmillError(
            "the processes that decode were killed, perhaps for want of memory. Lower runtime.workers and run again; "
            "finished work is kept."
        ) from error


def _reason(error: Exception, seconds: float) -> str:
    if isinstance(error, TimeoutError):
        return f"{_TOO_SLOW} {seconds:.0f} s, twice; each run tries again, so re-encode or remove it if that repeats"
    if isinstance(error, MemoryError) or getattr(error, "exitcode", None) == -_SIGKILL:
        cause = _NO_MEMORY if isinstance(error, MemoryError) else _KILLED
        return f"{cause}; each run tries again, so lower runtime.workers, or shrink it"
    return "it crashed the decoder; re-encode or remove it"


def _start_worker() -> None:
    """SIGTERM keeps its default, since there is nothing to save. The pool may send it at any moment."""
    watch_parent()
