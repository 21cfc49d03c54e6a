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
from pipeline_lib.parallel.cluster import MARK
from pipeline_lib.parallel.cluster.agent import library_digest
from pipeline_lib.parallel.cluster.transport import Route
from pipeline_lib.parallel.devices import process_count
from pipeline_lib.parallel.job_dir import JobDir
from pipeline_lib.parallel.worker import WorkerFunction
from pipeline_lib.store import Store

_HEARTBEAT_S = 5
_SECONDS_TO_END = 25
# ssh passes on no variables. These shape how workers run; none is a secret or belongs to one machine.
_SHARED_VARIABLES = ("NCCL_", "GLOO_", "TORCH", "PYTORCH_", "TRITON_", "OMP_", "HF_HOME", "HF_HUB_")
_SAME_PATHS = "Every node needs the project, the store, the footage and this Python environment at the same paths"


class Cluster:
    def __init__(self, routes: list[Route], job_dir: JobDir) -> None:
        self._routes, self._meeting = routes, job_dir
        self._nodes = range(routes[-1].nodes.stop)
        self._links: list[subprocess.Popen[str]] = []
        self._events: queue.Queue[tuple[Route, dict[str, Any] | int]] = queue.Queue()
        self._greetings: list[dict[str, Any]] = []
        self._next_heartbeat = 0.0
        self.processes: list[int] = []  # on each node
        self.gpus, self.device_bytes = 0, math.inf

    def open(self, processes: int | Literal["auto"], most: int, multiple: int) -> None:
        for route in self._routes:
            self._connect(route)
        greetings: dict[int, dict[str, Any]] = {}
        while len(greetings) < len(self._nodes):
            match self._next_event():
                case (_, {"error": str() as error}):
                    raise ReelmillError(error or "a node was stopped before the work began. Run again.")
                case (_, dict() as greeting):
                    greetings.setdefault(greeting["node"], greeting)
                case (route, int() as code):
                    raise ReelmillError(
                        f"{route.name} (runtime.nodes) could not start Reelmill: it ended with status {code}, after "
                        f"any message above. {_SAME_PATHS}, and ssh must need no password."
                    )
        self._greetings = [greetings[node] for node in self._nodes]
        library = library_digest(self._meeting)
        for greeting in self._greetings:
            if greeting["library"] != library:
                lack = "does not see the store" if greeting["library"] is None else "has other code or another torch"
                raise ReelmillError(f"{greeting['host']} (runtime.nodes) {lack}. {_SAME_PATHS}.")
        machines = [(greeting["host"], greeting["gpus"]) for greeting in self._greetings]
        self.processes = place(machines, processes, most, multiple)
        self.gpus = sum(dict(machines).values())
        self.device_bytes = min(greeting["device_bytes"] for greeting in self._greetings)
        # In an order that all runs share, or two could each hold a node and wait for the other's.
        for node in sorted(self._nodes, key=machines.__getitem__):
            self._reserve(node)

    def run(self, work: WorkerFunction, jobs: Sequence[object]) -> list[Any]:
        self._meeting.submit(work, jobs)
        first = self._greetings[0]
        one_machine = all(greeting["host"] == first["host"] for greeting in self._greetings)
        address = os.environ.get("MASTER_ADDR") or ("127.0.0.1" if one_machine else first["host"])
        variables = {name: value for name, value in os.environ.items() if name.startswith(_SHARED_VARIABLES)}
        with deferred_stop(announced=True) as stop:
            self._send(processes=self.processes, address=address, port=first["port"], variables=variables)
            exit_codes, troubles = self._wait(stop)
            if troubles and not stop.asked:
                raise ReelmillError(f"{troubles[0]}. Run again to go on from the work that was saved.")
            if exit_codes is not None:
                raise self._meeting.first_error(len(jobs), exit_codes, stop.asked)
        return self._meeting.results(len(jobs))

    def close(self) -> None:
        self._send(order="end")
        deadline = time.monotonic() + _SECONDS_TO_END
        for link in self._links:
            assert link.stdin is not None
            with suppress(OSError):
                link.stdin.close()
        for link in self._links:
            with suppress(subprocess.TimeoutExpired):
                link.wait(max(0, deadline - time.monotonic()))
            link.kill()
            link.wait()

    def _reserve(self, node: int) -> None:
        self._send(node=node, reserve=self.processes[node])
        while not (event := self._next_event()):
            pass
        route, answer = event
        if isinstance(answer, int) or "reserved" not in answer:
            cause = answer if isinstance(answer, int) else answer["error"]
            raise ReelmillError(f"{route.name} (runtime.nodes) ended before the work began ({cause}). Run again.")

    def _wait(self, stop: Stop) -> tuple[dict[int, int] | None, list[str]]:
        """The exit codes of failed ranks, or None if all went well; and what befell whole nodes."""
        working, troubles = set(self._nodes), []
        exit_codes: dict[int, int] = {}
        deadline, passed_on = None, False
        while working and (deadline is None or time.monotonic() < deadline):
            if stop.asked and not passed_on:
                passed_on = True
                self._send(order="stop")
            failed = False
            match self._next_event():
                case (_, dict() as report):
                    working.discard(report["node"])
                    exit_codes |= {int(rank): code for rank, code in (report["exit_codes"] or {}).items()}
                    failed = report["exit_codes"] is not None
                    if report["error"] and deadline is None:
                        troubles.append(f"torchrun failed on {self._host(report['node'])}: {report['error']}")
                case (route, int() as code) if lost := sorted(working.intersection(route.nodes)):
                    working.difference_update(lost)
                    failed = True
                    troubles.append(f"{self._host(lost[0])} was lost: its agent ended with status {code}")
            if failed and deadline is None:
                deadline = time.monotonic() + _SECONDS_TO_END
                self._send(order="end")
        return None if deadline is None else exit_codes, troubles

    def _host(self, node: int) -> str:
        return f"node {node} ({self._greetings[node]['host']})"

    def _connect(self, route: Route) -> None:
        command = route.command(self._meeting.folder)
        try:
            # In a session of its own, or Ctrl-C would cut the line while the workers save.
            link = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
                start_new_session=True,
            )
        except FileNotFoundError as error:
            raise ReelmillError(f"runtime.nodes needs {command[0]}, which is not on the PATH. Install it.") from error
        self._links.append(link)
        threading.Thread(target=self._listen, args=(route, link), daemon=True).start()

    def _listen(self, route: Route, link: subprocess.Popen[str]) -> None:
        assert link.stdout is not None
        with link.stdout:
            for line in link.stdout:
                if line.startswith(MARK):
                    self._events.put((route, json.loads(line.removeprefix(MARK))))
                elif line.strip():
                    with suppress(OSError):
                        say(line.rstrip())
        self._events.put((route, link.wait()))

    def _next_event(self) -> tuple[Route, dict[str, Any] | int] | None:
        """A message, or the exit status of a link, or nothing for a moment."""
        if time.monotonic() > self._next_heartbeat:
            self._next_heartbeat = time.monotonic() + _HEARTBEAT_S
            self._send(order="go on")
        with suppress(queue.Empty):
            return self._events.get(timeout=0.1)
        return None

    def _send(self, **message: object) -> None:
        for link in self._links:
            with suppress(OSError):  # Its listener reports a dead link.
                print(json.dumps(message), file=link.stdin, flush=True)


@contextmanager
def connect(
    routes: list[Route], store: Store, processes: int | Literal["auto"], most: int, multiple: int
) -> Iterator[Cluster]:
    store.create()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=store.launches, ignore_cleanup_errors=True))
        cluster = Cluster(routes, JobDir(Path(folder).absolute()))
        stack.callback(cluster.close)
        cluster.open(processes, most, multiple)
        yield cluster


def place(machines: Sequence[tuple[str, int]], processes: int | Literal["auto"], most: int, multiple: int) -> list[int]:
    """From each node's host name and number of GPUs. Nodes that get none come last."""
    named = Counter(host for host, _ in machines)
    room = [gpus // named[host] for host, gpus in machines]  # A machine that is named twice shares its GPUs.
    if any(gpus for _, gpus in machines) and 0 in room:
        host = machines[room.index(0)][0]
        raise ReelmillError(f"runtime.nodes: {host} has no GPU to give, while other nodes do. Take it off the list.")
    left = process_count(processes, most, multiple, sum(room), len(machines))
    room = room if any(room) else [left] * len(machines)
    # Devices that share a sequence talk the most, so they stay on one machine if they can.
    unit = multiple if all(each % multiple == 0 for each in room) else 1
    if not any(gpus for _, gpus in machines) and left < unit * len(machines):
        unit = 1
    counts = [0] * len(machines)
    while left:
        for node in range(len(machines)):
            if left and counts[node] < room[node]:
                counts[node] += unit
                left -= unit
    return counts
