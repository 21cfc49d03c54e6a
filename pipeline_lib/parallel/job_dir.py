"""The folder through which workers get their jobs and leave their results or errors."""

import mmap
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch

from pipeline_lib.console import outlast_the_terminal
from pipeline_lib.errors import ReelmillError, explain_os_error
from pipeline_lib.fileio import atomic
from pipeline_lib.lifetime import STOP_SIGNALS, interrupt_once, on_stop
from pipeline_lib.parallel.devices import is_gpu_full, out_of_memory
from pipeline_lib.parallel.worker import Worker, WorkerFunction

_EXPLAINED = (ReelmillError, OSError, KeyboardInterrupt)  # Anything else is a bug, and keeps its traceback.
_ALIGNMENT = 64
_LOST_PEER = ("gloo", "nccl", "connection", "broken pipe")


@dataclass(frozen=True)
class JobDir:
    """A folder of jobs and results. No file is looked for before it exists, so an NFS cache cannot hide it."""

    folder: Path

    def submit(self, work: WorkerFunction, jobs: Sequence[object]) -> None:
        """Write each rank's job. One that many ranks share, which may hold millions of rows, is written once."""
        first_holder: dict[int, int] = {}
        holders = [first_holder.setdefault(id(job), rank) for rank, job in enumerate(jobs)]
        for rank in first_holder.values():
            self._write_job(f"job-{rank}", jobs[rank])
        self._write("work", (work, holders))

    def run_worker(self, worker: Worker) -> NoReturn:
        """Do a rank's job, in a process of its own, and end that process."""
        outlast_the_terminal()
        status = 0
        try:
            on_stop(interrupt_once)  # Ctrl-C reaches a worker twice: from the terminal, and from its parent.
            if worker.device.type == "cuda":
                torch.cuda.set_device(worker.device)
            work, holders = self._read("work")
            result = work(worker, self._read_job(f"job-{holders[worker.rank]}"))
            on_stop(signal.SIG_IGN)
            self._write(f"result-{worker.rank}", result)
        except (Exception, KeyboardInterrupt) as error:
            on_stop(signal.SIG_IGN)
            self._leave_error(worker.rank, error)
            status = 1
        sys.stdout.flush()
        os._exit(status)  # After an error, tearing down a process group can hang.

    def results(self, world_size: int) -> list[Any]:
        return [self._read(f"result-{rank}") for rank in range(world_size)]

    def first_error(self, world_size: int, exit_codes: Mapping[int, int], stop_asked: bool) -> BaseException:
        """Why the work failed, once all ranks have gone. `exit_codes` are of those that ended by themselves."""
        errors = {}
        for rank in range(world_size):
            with suppress(FileNotFoundError):
                errors[rank] = self._read(f"error-{rank}")
        # A rank that died without a word explains the errors of the others, which only lost their connection.
        for rank, code in sorted(exit_codes.items()):
            if code and rank not in errors and not (stop_asked and -code in STOP_SIGNALS):
                return _silent_death(rank, code)
        follows, _, error = min(errors.values(), key=lambda each: each[:2], default=(True, 0, None))
        if stop_asked and follows:
            return KeyboardInterrupt()
        return error or ReelmillError("the workers ended without a result. Run again to go on from what was saved.")

    def _leave_error(self, rank: int, error: BaseException) -> None:
        # Clocks differ between machines, so an error that follows from another is told by its kind.
        follows = isinstance(error, KeyboardInterrupt)
        if isinstance(error, RuntimeError) and is_gpu_full(error):  # NCCL's too, which names it as a lost peer's does.
            error = out_of_memory()
        elif not isinstance(error, _EXPLAINED):
            follows = any(word in str(error).lower() for word in _LOST_PEER)
            error = RuntimeError(f"rank {rank} failed:\n{traceback.format_exc()}")
        try:
            self._write(f"error-{rank}", (follows, time.time_ns(), error))
        except OSError:  # The disk is full, which is likely to be the error itself.
            if not follows:
                print(f"rank {rank}: {explain_os_error(error) or error}", file=sys.stderr, flush=True)

    def _write_job(self, name: str, job: object) -> None:
        """Its large NumPy and Arrow arrays go to a file of their own, which ranks map and do not load."""
        spans = []
        with atomic(self.folder / f"{name}.arrays") as partial, partial.open("wb") as file:

            def stays_in_the_pickle(array: pickle.PickleBuffer) -> bool:
                content = array.raw()
                if content.nbytes < mmap.PAGESIZE:
                    return True
                spans.append(slice(file.tell(), file.tell() + content.nbytes))
                file.write(content)
                file.write(bytes(-content.nbytes % _ALIGNMENT))
                return False

            pickled = pickle.dumps(job, protocol=5, buffer_callback=stays_in_the_pickle)
        self._write(name, (pickled, spans))

    def _read_job(self, name: str) -> Any:
        pickled, spans = self._read(name)
        if not spans:
            return pickle.loads(pickled)
        with (self.folder / f"{name}.arrays").open("rb") as file:
            arrays = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        return pickle.loads(pickled, buffers=[arrays[span] for span in spans])

    def _write(self, name: str, value: object) -> None:
        with atomic(self.folder / name) as partial:
            partial.write_bytes(pickle.dumps(value))

    def _read(self, name: str) -> Any:
        return pickle.loads((self.folder / name).read_bytes())


def _silent_death(rank: int, code: int) -> ReelmillError:
    how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"ended with exit status {code}"
    why = ", which often means that its machine ran out of memory" if code == -signal.SIGKILL else ""
    return ReelmillError(f"rank {rank} {how}{why}. Run again to go on from the work that was saved.")
