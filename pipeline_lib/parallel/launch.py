"""Run a function once per device on this machine."""

import pickle
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed
import torch.multiprocessing

from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import atomic
from pipeline_lib.lifetime import Stop, deferred_stop, interrupt_once, stop_with_parent, usable_cores
from pipeline_lib.parallel.devices import out_of_memory

Job = TypeVar("Job")
Result = TypeVar("Result")

_SECONDS_TO_LEAVE = 20
# Ranks wait while the first writes a checkpoint, perhaps to a slow disk. A dead rank is noticed by `launch`.
_COLLECTIVE_TIMEOUT = timedelta(hours=2)
_EXPLAINED = (ReelmillError, OSError, KeyboardInterrupt)  # Anything else is a bug, and keeps its traceback.


@dataclass(frozen=True)
class Worker:
    rank: int
    world_size: int
    device: torch.device
    meeting: Path | None = None  # a private folder where the workers of one launch find each other

    @contextmanager
    def process_group(self) -> Iterator[None]:
        """Workers meet through a file, and the back end takes free ports, so no two runs can collide."""
        with tempfile.TemporaryDirectory() as alone:
            torch.distributed.init_process_group(
                "nccl" if self.device.type == "cuda" else "gloo",
                init_method=((self.meeting or Path(alone)) / "rendezvous").as_uri(),
                rank=self.rank,
                world_size=self.world_size,
                timeout=_COLLECTIVE_TIMEOUT,
            )
            yield
            # Not after an error: it could wait for ranks that are themselves waiting for this one.
            torch.distributed.destroy_process_group()


def launch(work: Callable[[Worker, Job], Result], jobs: Sequence[Job], devices: Sequence[torch.device]) -> list[Result]:
    """Each rank's result. If any fails, the rest are ended and the earliest error is raised."""
    if len(devices) == 1:
        return [work(Worker(0, 1, devices[0]), jobs[0])]
    with tempfile.TemporaryDirectory(prefix="reelmill-") as name, deferred_stop() as stop:
        meeting = Path(name)
        for rank, job in enumerate(jobs):
            (meeting / f"job-{rank}").write_bytes(pickle.dumps((work, job)))
        context = torch.multiprocessing.start_processes(_run, (meeting, list(devices)), len(devices), join=False)
        try:
            codes = _wait(context.processes, stop)
            if any(codes):
                raise KeyboardInterrupt if stop.asked else _first_error(meeting, codes)
        finally:
            _end(context.processes)
        return [pickle.loads((meeting / f"result-{rank}").read_bytes()) for rank in range(len(devices))]


def _wait(processes: list[BaseProcess], stop: Stop) -> list[int | None]:
    """Until all have finished or one has failed. Returns the exit codes at that moment."""
    passed_on = False
    while True:
        codes = [process.exitcode for process in processes]
        if any(codes) or None not in codes:
            return codes
        if stop.asked and not passed_on:
            passed_on = True
            for process in processes:
                process.terminate()  # SIGTERM, on which a worker saves and leaves.
        time.sleep(0.05)


def _end(processes: list[BaseProcess]) -> None:
    """A rank that waits in a collective for a dead one never sees the SIGTERM."""
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + _SECONDS_TO_LEAVE
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()


def _run(rank: int, meeting: Path, devices: list[torch.device]) -> None:
    stop_with_parent()
    _on_stop(interrupt_once)  # Ctrl-C reaches a worker twice: from the terminal, and from its parent.
    try:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), usable_cores() // len(devices))))
        if devices[rank].type == "cuda":
            torch.cuda.set_device(devices[rank])
        work, job = pickle.loads((meeting / f"job-{rank}").read_bytes())
        result = work(Worker(rank, len(devices), devices[rank], meeting), job)
        _on_stop(signal.SIG_IGN)
    except (Exception, KeyboardInterrupt) as error:
        _on_stop(signal.SIG_IGN)
        if isinstance(error, torch.OutOfMemoryError):
            error = out_of_memory()
        elif not isinstance(error, _EXPLAINED):
            error = RuntimeError(f"rank {rank} failed:\n{traceback.format_exc()}")
        with atomic(meeting / f"error-{time.time_ns()}-{rank}") as partial:
            partial.write_bytes(pickle.dumps(error))
        raise SystemExit(1) from None
    (meeting / f"result-{rank}").write_bytes(pickle.dumps(result))


def _on_stop(handler: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _first_error(meeting: Path, codes: list[int | None]) -> BaseException:
    """A rank that died without a word explains the errors of the others, which only lost their connection."""
    for rank, code in enumerate(codes):
        if code and not any(meeting.glob(f"error-*-{rank}")):
            how = signal.Signals(-code).name if code < 0 else f"exit status {code}"
            why = ", which often means that the machine ran out of memory" if how == "SIGKILL" else ""
            return ReelmillError(
                f"rank {rank} was ended by {how}{why}. Run again to go on from the work that was saved."
            )
    return pickle.loads(min(meeting.glob("error-*")).read_bytes())
