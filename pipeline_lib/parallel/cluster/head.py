"""The head's side: start the agents, give each its share of the ranks, and wait for them."""

import json
import math
import os
import queue
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from pipeline_lib.console import say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.lifetime import Stop, deferred_stop
from pipeline_lib.parallel.cluster import MESSAGE_PREFIX
from pipeline_lib.parallel.cluster.agent import library_digest
from pipeline_lib.parallel.cluster.transport import Transport
from pipeline_lib.parallel.devices import process_count
from pipeline_lib.parallel.job_dir import JobDir
from pipeline_lib.parallel.worker import WorkerFunction
from pipeline_lib.store import Store
from pipeline_lib.utils.environment import SAME_PATHS, shared_variables

_HEARTBEAT_S = 5
_SECONDS_TO_END = 25


class Cluster:
    """A launcher whose workers are on several nodes."""

    def __init__(self, transports: list[Transport], job_dir: JobDir) -> None:
        self._transports = transports
        self._job_dir = job_dir
        self._nodes = range(transports[-1].nodes.stop)
        self._connections: list[subprocess.Popen[str]] = []
        self._events: queue.Queue[tuple[Transport, dict[str, Any] | int]] = queue.Queue()
        self._handshakes: list[dict[str, Any]] = []
        self._next_heartbeat = 0.0
        self.processes: list[int] = []  # on each node
        self.gpus = 0
        self.device_bytes = math.inf

    def open(self, processes: int | Literal["auto"], most: int, multiple: int) -> None:
        """Start the agents, check their handshakes, and reserve each node's GPUs."""
        for transport in self._transports:
            self._connect(transport)
        handshakes: dict[int, dict[str, Any]] = {}
        while len(handshakes) < len(self._nodes):
            match self._next_event():
                case (_, {"error": str() as error}):
                    raise ReelmillError(error or "a node was stopped before the work began. Run again.")
                case (_, dict() as handshake):
                    handshakes.setdefault(handshake["node"], handshake)
                case (transport, int() as code):
                    raise ReelmillError(
                        f"{transport.name} (runtime.nodes) could not start Reelmill: it ended with status {code}, "
                        f"after any message above. {SAME_PATHS}, and ssh must need no password."
                    )
        self._handshakes = [handshakes[node] for node in self._nodes]
        library = library_digest(self._job_dir)
        for handshake in self._handshakes:
            if handshake["library"] != library:
                lack = "does not see the store" if handshake["library"] is None else "has other code or another torch"
                raise ReelmillError(f"{handshake['host']} (runtime.nodes) {lack}. {SAME_PATHS}.")
        machines = [(handshake["host"], handshake["gpus"]) for handshake in self._handshakes]
        self.processes = place(machines, processes, most, multiple)
        self.gpus = sum(dict(machines).values())
        self.device_bytes = min(handshake["device_bytes"] for handshake in self._handshakes)
        # In an order that all runs share, or two could each hold a node and wait for the other's.
        for node in sorted(self._nodes, key=machines.__getitem__):
            self._reserve(node)

    def run(self, work: WorkerFunction, jobs: Sequence[object]) -> list[Any]:
        """Run `work` on every rank, each with its own job, and return the results by rank."""
        self._job_dir.submit(work, jobs)
        first = self._handshakes[0]
        one_machine = all(handshake["host"] == first["host"] for handshake in self._handshakes)
        address = os.environ.get("MASTER_ADDR") or ("127.0.0.1" if one_machine else first["host"])
        variables = shared_variables()
        with deferred_stop(announced=True) as stop:
            self._send(processes=self.processes, address=address, port=first["port"], variables=variables)
            exit_codes, node_failures = self._wait(stop)
            if node_failures and not stop.asked:
                raise ReelmillError(f"{node_failures[0]}. Run again to go on from the work that was saved.")
            if exit_codes is not None:
                raise self._job_dir.first_error(len(jobs), exit_codes, stop.asked)
        return self._job_dir.results(len(jobs))

    def close(self) -> None:
        self._send(order="end")
        deadline = time.monotonic() + _SECONDS_TO_END
        for connection in self._connections:
            assert connection.stdin is not None
            with suppress(OSError):
                connection.stdin.close()
        for connection in self._connections:
            with suppress(subprocess.TimeoutExpired):
                connection.wait(max(0, deadline - time.monotonic()))
            connection.kill()
            connection.wait()

    def _reserve(self, node: int) -> None:
        self._send(node=node, reserve=self.processes[node])
        while not (event := self._next_event()):
            pass
        transport, answer = event
        if isinstance(answer, int) or "reserved" not in answer:
            cause = answer if isinstance(answer, int) else answer["error"]
            raise ReelmillError(f"{transport.name} (runtime.nodes) ended before the work began ({cause}). Run again.")

    def _wait(self, stop: Stop) -> tuple[dict[int, int] | None, list[str]]:
        """The exit codes of failed ranks, or None if all went well; and the failures of whole nodes."""
        working = set(self._nodes)
        node_failures = []
        exit_codes: dict[int, int] = {}
        deadline = None
        stop_sent = False
        while working and (deadline is None or time.monotonic() < deadline):
            if stop.asked and not stop_sent:
                stop_sent = True
                self._send(order="stop")
            failed = False
            match self._next_event():
                case (_, dict() as report):
                    working.discard(report["node"])
                    exit_codes |= {int(rank): code for rank, code in (report["exit_codes"] or {}).items()}
                    failed = report["exit_codes"] is not None
                    if report["error"] and deadline is None:
                        node_failures.append(f"torchrun failed on {self._host(report['node'])}: {report['error']}")
                case (transport, int() as code) if lost := sorted(working.intersection(transport.nodes)):
                    working.difference_update(lost)
                    failed = True
                    node_failures.append(f"{self._host(lost[0])} was lost: its agent ended with status {code}")
            if failed and deadline is None:
                deadline = time.monotonic() + _SECONDS_TO_END
                self._send(order="end")
        return None if deadline is None else exit_codes, node_failures

    def _host(self, node: int) -> str:
        return f"node {node} ({self._handshakes[node]['host']})"

    def _connect(self, transport: Transport) -> None:
        command = transport.command(self._job_dir.folder)
        try:
            # In a session of its own, or Ctrl-C would close the control channel while the workers save.
            connection = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
                start_new_session=True,
            )
        except FileNotFoundError as error:
            raise ReelmillError(f"runtime.nodes needs {command[0]}, which is not on the PATH. Install it.") from error
        self._connections.append(connection)
        threading.Thread(target=self._listen, args=(transport, connection), daemon=True).start()

    def _listen(self, transport: Transport, connection: subprocess.Popen[str]) -> None:
        assert connection.stdout is not None
        with connection.stdout:
            for line in connection.stdout:
                if line.startswith(MESSAGE_PREFIX):
                    self._events.put((transport, json.loads(line.removeprefix(MESSAGE_PREFIX))))
                elif line.strip():
                    with suppress(OSError):
                        say(line.rstrip())
        self._events.put((transport, connection.wait()))

    def _next_event(self) -> tuple[Transport, dict[str, Any] | int] | None:
        """The next message or exit status of a connection, or None after a short wait. It also sends the heartbeat."""
        if time.monotonic() > self._next_heartbeat:
            self._next_heartbeat = time.monotonic() + _HEARTBEAT_S
            self._send(order="go on")
        with suppress(queue.Empty):
            return self._events.get(timeout=0.1)
        return None

    def _send(self, **message: object) -> None:
        for connection in self._connections:
            with suppress(OSError):  # Its listener reports a dead connection.
                print(json.dumps(message), file=connection.stdin, flush=True)


@contextmanager
def connect(
    transports: list[Transport], store: Store, processes: int | Literal["auto"], most: int, multiple: int
) -> Iterator[Cluster]:
    """A cluster with its GPUs reserved, for at most `most` processes in a multiple of `multiple`."""
    store.create()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=store.launches, ignore_cleanup_errors=True))
        cluster = Cluster(transports, JobDir(Path(folder).absolute()))
        stack.callback(cluster.close)
        cluster.open(processes, most, multiple)
        yield cluster


def place(machines: Sequence[tuple[str, int]], processes: int | Literal["auto"], most: int, multiple: int) -> list[int]:
    """The number of processes on each node, from its host name and number of GPUs. Nodes that get none come last."""
    named = Counter(host for host, _ in machines)
    capacity = [gpus // named[host] for host, gpus in machines]  # A machine that is named twice shares its GPUs.
    if any(gpus for _, gpus in machines) and 0 in capacity:
        host = machines[capacity.index(0)][0]
        raise ReelmillError(f"runtime.nodes: {host} has no GPU to give, while other nodes do. Take it off the list.")
    unassigned = process_count(processes, most, multiple, sum(capacity), len(machines))
    if not any(capacity):
        capacity = [unassigned] * len(machines)
    # Devices that share a sequence talk the most, so they stay on one machine if they can.
    unit = multiple if all(each % multiple == 0 for each in capacity) else 1
    if not any(gpus for _, gpus in machines) and unassigned < unit * len(machines):
        unit = 1
    counts = [0] * len(machines)
    while unassigned:
        for node in range(len(machines)):
            if unassigned and counts[node] < capacity[node]:
                counts[node] += unit
                unassigned -= unit
    return counts
