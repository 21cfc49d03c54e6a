"""The Ray actor that holds a rank's device, starts the rank as a process of its own, and reports on it."""

import json
import math
import os
import queue
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pipeline_lib.errors import ReelmillError
from pipeline_lib.utils.hardware import nvidia_cards, usable_cores
from pipeline_lib.utils.ray_cluster import Driver

_RANK_MODULE = "pipeline_lib.parallel.cluster.rank"


@dataclass(frozen=True)
class Place:
    """Where Ray has put an actor."""

    node: str
    host: str
    address: str
    port: int  # a free one
    gpu: str  # as CUDA_VISIBLE_DEVICES names it; empty without one
    device_bytes: float


class RankActor:
    """It imports no torch, so that it takes no GPU memory and answers while the rank works."""

    def __init__(self) -> None:
        self._folder = Path()
        self._threads: str | None = None  # if the user has set their number
        self._process: subprocess.Popen[str]
        self._reader = threading.Thread(target=self._read_output, daemon=True)
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()

    def prepare(self, driver: Driver, job_folder: Path) -> Place:
        import ray

        driver.adopt()
        host = socket.gethostname()
        if not job_folder.is_dir():
            raise ReelmillError(f"the Ray node {host} does not see the store. Mount it at the same path on every node.")
        self._folder = job_folder
        self._threads = driver.variables.get("OMP_NUM_THREADS")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        gpu = "".join(map(str, ray.get_gpu_ids()))
        device_bytes = min((size for size, _ in nvidia_cards()), default=math.inf) if gpu else math.inf
        node = ray.get_runtime_context().get_node_id()
        return Place(node, host, ray.util.get_node_ip_address(), port, gpu, device_bytes)

    def start(self, variables: dict[str, str]) -> None:
        neighbours = int(variables["LOCAL_WORLD_SIZE"])
        gpus = list(range(neighbours)) if variables["CUDA_VISIBLE_DEVICES"] else []
        # Ray has set the threads to the one CPU that this actor reserves.
        threads = {"OMP_NUM_THREADS": self._threads or str(max(1, usable_cores() // neighbours))}
        self._process = subprocess.Popen(
            [sys.executable, "-m", _RANK_MODULE, str(self._folder), str(os.getpid()), json.dumps(gpus)],
            env=os.environ | threads | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        self._reader.start()

    def poll(self, order: Literal["stop", "kill"] | None) -> tuple[list[str], int | None]:
        """What the rank has printed since the last call, and its exit code once it has ended."""
        if order == "stop":
            self._process.terminate()  # SIGTERM, on which a rank saves and exits.
        elif order == "kill":
            self._process.kill()
        if (code := self._process.poll()) is not None:
            self._reader.join(1)
        return [self._lines.get() for _ in range(self._lines.qsize())], code

    def _read_output(self) -> None:
        assert self._process.stdout is not None
        for line in self._process.stdout:
            if line.strip():
                self._lines.put(line.rstrip())
