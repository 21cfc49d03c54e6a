"""Hash and probe files in worker processes, so that one that crashes or hangs a decoder costs only itself."""

import multiprocessing
import signal
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from pipeline_lib.errors import first_line
from pipeline_lib.hashing import file_sha256, signature
from pipeline_lib.lifetime import stop_with_parent
from pipeline_lib.store.file_cache import settled

Facts = dict[str, Any]
"""`reason`, empty for a usable file; `sha256` and the fields of `MediaInfo`, as far as they were learned."""

_FILES_PER_WORKER = 2000  # Decoders leak, so workers are replaced.
_BASE_SECONDS = 120
_SLOWEST_BYTES_PER_S = 1e6


def examine_all(paths: Sequence[Path], workers: int) -> Generator[tuple[int, Facts, str | None], None, None]:
    """As each file finishes: its index, its facts, and its signature if the facts are worth remembering."""
    if not paths:
        return
    from pebble import ProcessExpired, ProcessPool  # An unchanged folder needs no pool.

    workers = min(workers, len(paths))
    context = multiprocessing.get_context("spawn")
    pool = ProcessPool(workers, _FILES_PER_WORKER, _start_worker, context=context)
    todo = enumerate(paths)
    running: dict[Future[Any], int] = {}
    try:
        while True:
            for index, path in islice(todo, 64 * workers - len(running)):
                running[pool.schedule(_examine, [path], timeout=_time_limit_s(path))] = index
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                try:
                    facts, stamp = future.result()
                except ProcessExpired:
                    facts, stamp = {"reason": "it crashed the decoder; re-encode or remove it"}, None
                except TimeoutError:
                    facts, stamp = {"reason": "reading it does not end; re-encode or remove it"}, None
                yield running.pop(future), facts, stamp
    finally:
        pool.stop()
        pool.join()


def _time_limit_s(path: Path) -> float:
    try:
        return _BASE_SECONDS + path.stat().st_size / _SLOWEST_BYTES_PER_S
    except OSError:
        return _BASE_SECONDS


def _start_worker() -> None:
    stop_with_parent()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # There is nothing to save.


def _examine(path: Path) -> tuple[Facts, str | None]:
    from pipeline_lib.media import MediaError, probe  # Only workers need the decoders.

    try:
        stamp, lasting = signature(path), settled(path)
        facts: Facts = {"sha256": file_sha256(path), "reason": ""}
        try:
            facts |= asdict(probe(path))
        except MediaError as error:
            facts["reason"] = error.reason
        if signature(path) != stamp:
            return {"reason": "it changed while it was read; run again when it is complete"}, None
    except OSError as error:
        return {"reason": f"it cannot be read ({error.strerror}); check its permissions and disk"}, None
    except Exception as error:  # A damaged file can make a decoder raise anything.
        return {"reason": f"the decoder failed ({first_line(error)}); re-encode or remove it"}, None
    return facts, stamp if lasting else None
