"""Run a function once per device on this machine."""

import logging
import pickle
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed
import torch.multiprocessing

from pipeline_lib.errors import ReelmillError
from pipeline_lib.lifetime import deferred_stop, stop_with_parent, usable_cores
from pipeline_lib.parallel.devices import out_of_memory

Job = TypeVar("Job")
Result = TypeVar("Result")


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
            )
            yield
            # Not after an error: it could wait for ranks that are themselves waiting for this one.
            torch.distributed.destroy_process_group()


def launch(work: Callable[[Worker, Job], Result], jobs: Sequence[Job], devices: Sequence[torch.device]) -> list[Result]:
    """Each rank's result. If any fails, the rest are ended and the earliest error is raised."""
    if len(devices) == 1:
        return [work(Worker(0, 1, devices[0]), jobs[0])]
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="reelmill-") as name, deferred_stop() as stop:
        meeting = Path(name)
        for rank, job in enumerate(jobs):
            (meeting / f"job-{rank}").write_bytes(pickle.dumps((work, job)))
        context = torch.multiprocessing.start_processes(_run, (meeting, list(devices)), len(devices), join=False)
        interrupted = False
        try:
            while not context.join(timeout=0.2):
                if stop.is_set() and not interrupted:
                    interrupted = True
                    for process in context.processes:
                        process.terminate()  # SIGTERM, on which a worker saves and leaves.
        except torch.multiprocessing.ProcessExitedException as death:
            if interrupted:
                raise KeyboardInterrupt from None
            raise _first_error(meeting, context.processes, death) from None
        outcomes = [pickle.loads((meeting / f"result-{rank}").read_bytes()) for rank in range(len(devices))]
    if any(isinstance(outcome, KeyboardInterrupt) for outcome in outcomes):
        raise KeyboardInterrupt
    return outcomes


def _run(rank: int, meeting: Path, devices: list[torch.device]) -> None:
    stop_with_parent()
    try:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), usable_cores() // len(devices))))
        if devices[rank].type == "cuda":
            torch.cuda.set_device(devices[rank])
        work, job = pickle.loads((meeting / f"job-{rank}").read_bytes())
        outcome = work(Worker(rank, len(devices), devices[rank], meeting), job)
    except KeyboardInterrupt as interrupt:
        outcome = interrupt
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError):
            error = out_of_memory()
        elif not isinstance(error, ReelmillError | OSError):
            error = RuntimeError(f"rank {rank} failed:\n{traceback.format_exc()}")
        (meeting / f"error-{time.time_ns()}-{rank}").write_bytes(pickle.dumps(error))
        raise SystemExit(1) from None
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):  # It is leaving; another signal would only add noise.
            signal.signal(number, signal.SIG_IGN)
    (meeting / f"result-{rank}").write_bytes(pickle.dumps(outcome))


def _first_error(meeting: Path, processes: list[Any], death: Any) -> BaseException:
    """A rank that was killed explains the errors of the others, which only lost their connection to it."""
    errors = sorted(meeting.glob("error-*"))
    first = pickle.loads(errors[0].read_bytes()) if errors else None
    killed = [rank for rank, process in enumerate(processes) if process.exitcode == -9]
    if isinstance(first, ReelmillError | OSError) or (first and death.exit_code == 1 and not killed):
        return first
    rank, how = (killed[0], "SIGKILL") if death.exit_code == 1 and killed else (death.error_index, death.signal_name)
    return ReelmillError(
        f"rank {rank} was ended by {how or f'exit status {death.exit_code}'}, which often means that the machine "
        "ran out of memory. Run again to go on from the work that was saved."
    )
