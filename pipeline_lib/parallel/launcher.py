"""Launch a stage's workers, one per device: on this machine, or through `cluster/` on several."""

import math
import multiprocessing
import multiprocessing.resource_tracker
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch

from pipeline_lib.config.schema import Runtime
from pipeline_lib.console import pluralize, quiet_libraries
from pipeline_lib.errors import ReelmillError
from pipeline_lib.lifetime import SECONDS_TO_SAVE, STOP_SIGNALS, Stop, deferred_stop, stop_with
from pipeline_lib.parallel.cluster.head import connect
from pipeline_lib.parallel.cluster.on_ray import ranks_on_ray
from pipeline_lib.parallel.cluster.transport import routes_to
from pipeline_lib.parallel.devices import claim_devices, count_gpus, describe, smallest_gpu_bytes
from pipeline_lib.parallel.job_dir import JobDir
from pipeline_lib.parallel.spinning import polite_spinning
from pipeline_lib.parallel.worker import Worker, WorkerFunction
from pipeline_lib.store import Store
from pipeline_lib.utils.hardware import usable_cores


@dataclass(frozen=True)
class Launcher:
    size: int
    gpus: int  # that the machines have, used or not
    device_bytes: float  # of the smallest GPU; infinite without one
    description: str
    run: Callable[[WorkerFunction, Sequence[object]], list[Any]]
    """One job per rank -> one result per rank. It can be called only once."""


@contextmanager
def claim_workers(
    runtime: Runtime, store: Store, most: int, multiple: int = 1, is_independent: bool = False
) -> Iterator[Launcher]:
    """Claim devices for no more than `most` processes, in a multiple of `multiple`.

    Work `is_independent` if its ranks never wait for each other. On Ray, they then outlast the loss of a node.
    """
    if runtime.nodes == "ray":
        with ranks_on_ray(store, runtime.processes, most, multiple, is_independent) as (ranks, gpus):
            size = len(ranks.places)
            description = (
                f"{describe(size, gpus)} on {pluralize(len({each.node for each in ranks.places}), 'Ray node')}"
            )
            yield Launcher(size, gpus, min(each.device_bytes for each in ranks.places), description, ranks.run)
    elif routes := routes_to(runtime.nodes):
        with connect(routes, store, runtime.processes, most, multiple) as cluster:
            size = sum(cluster.processes)
            used = sum(map(bool, cluster.processes))
            description = f"{describe(size, cluster.gpus)} on {pluralize(used, 'node')}"
            yield Launcher(size, cluster.gpus, cluster.device_bytes, description, cluster.run)
    else:
        with claim_devices(runtime.processes, most, multiple) as devices:
            gpus = count_gpus()
            yield Launcher(
                len(devices), gpus, smallest_gpu_bytes(), describe(len(devices), gpus), partial(launch, devices=devices)
            )


_SECONDS_TO_LEAVE = 20


def launch(work: WorkerFunction, jobs: Sequence[object], devices: Sequence[torch.device]) -> list[Any]:
    """Run `work` on each device, and return each rank's result. If any fails, end the rest and raise its error."""
    if len(devices) == 1:
        with polite_spinning(devices[0]):
            return [work(Worker(0, 1, devices[0]), jobs[0])]
    if os.name == "nt":
        raise ReelmillError("on Windows a stage runs on one device. Set runtime.processes to 1, or use WSL2.")
    with tempfile.TemporaryDirectory(prefix="reelmill-") as name, deferred_stop(announced=True) as stop:
        job_dir = JobDir(Path(name))
        job_dir.submit(work, jobs)
        processes: list[BaseProcess] = []
        try:
            _start(processes, job_dir, devices, work.__module__)
            codes = _wait(processes, stop)
        finally:
            _end(processes)
        if any(codes.values()):
            raise job_dir.first_error(len(devices), codes, stop.asked)
        return job_dir.results(len(devices))


def _start(processes: list[BaseProcess], job_dir: JobDir, devices: Sequence[torch.device], module: str) -> None:
    # Some libraries touch CUDA on import, after which a process cannot be forked.
    context: Any = multiprocessing.get_context("spawn" if devices[0].type == "cuda" else "forkserver")
    context.set_forkserver_preload(["pipeline_lib.parallel.preload", module])
    # Through a file, and the back end takes free ports, so no two runs can collide.
    rendezvous = (job_dir.folder / "rendezvous").as_uri()
    # Children inherit the mask, so a stop waits until they can handle it. The tracker's start would lift the mask.
    multiprocessing.resource_tracker.ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        for rank, device in enumerate(devices):
            worker = Worker(rank, len(devices), device, rendezvous, len(devices))
            process = context.Process(target=_run, args=(job_dir, worker, os.getpid()))
            process.start()
            processes.append(process)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _run(job_dir: JobDir, worker: Worker, launcher_pid: int) -> None:
    quiet_libraries()
    stop_with(launcher_pid)
    torch.set_num_threads(max(1, min(torch.get_num_threads(), usable_cores() // worker.local_world_size)))
    with polite_spinning(worker.device):
        job_dir.run_worker(worker)


def _wait(processes: list[BaseProcess], stop: Stop) -> dict[int, int]:
    """Wait until all workers have finished or one has failed. Returns the exit codes at that moment."""
    deadline = math.inf
    while True:
        codes = {rank: code for rank, process in enumerate(processes) if (code := process.exitcode) is not None}
        if any(codes.values()) or len(codes) == len(processes):
            return codes
        if time.monotonic() > deadline:
            raise ReelmillError(
                "the workers did not stop in time, and were killed. Run again to go on from what was saved."
            )
        if stop.asked and deadline == math.inf:
            deadline = time.monotonic() + SECONDS_TO_SAVE
            for process in processes:
                process.terminate()  # SIGTERM, on which a worker saves and leaves.
        time.sleep(0.05)


def _end(processes: list[BaseProcess]) -> None:
    """Stop the workers, by force if need be: a rank that waits in a collective for a dead one never sees SIGTERM."""
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + _SECONDS_TO_LEAVE
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()
