"""One node's side: `torchrun`, run in this process, and a thread that carries out the head's commands."""

import json
import logging
import os
import queue
import re
import select
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from pipeline_lib.errors import ReelmillError, first_line
from pipeline_lib.lifetime import SECONDS_TO_SAVE, on_stop
from pipeline_lib.parallel.cluster import MESSAGE_PREFIX, rank
from pipeline_lib.parallel.devices import count_gpus, lease_gpus, smallest_gpu_bytes
from pipeline_lib.parallel.job_dir import JobDir
from pipeline_lib.parallel.worker import COLLECTIVE_TIMEOUT
from pipeline_lib.utils.hardware import usable_cores
from pipeline_lib.utils.hashing import digest, library_hashes

_HEARTBEAT_TIMEOUT_S = 300  # A head that loses power closes nothing, but its heartbeats end.


class ControlChannel:
    """An agent's messages to and from the head. It takes over the standard streams, and so those of the workers.

    What they print passes through a pipe, so that it cannot break into a message, nor fail once the head has gone.
    """

    def __init__(self) -> None:
        self._from_head = os.dup(0)
        self._to_head = os.dup(1)
        self._unread = b""
        self._writing = threading.Lock()
        printed, printing = os.pipe()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(printing, 1)
        os.dup2(printing, 2)
        os.close(printing)
        self._relay = threading.Thread(target=self._relay_output, args=(printed,), daemon=True)
        self._relay.start()

    def receive(self) -> dict[str, Any] | None:
        """The next message, or None if the head has gone."""
        while b"\n" not in self._unread:
            ready, _, _ = select.select([self._from_head], [], [], _HEARTBEAT_TIMEOUT_S)
            if not ready:
                return None
            more = os.read(self._from_head, 2**16)
            if not more:
                return None
            self._unread += more
        line, _, self._unread = self._unread.partition(b"\n")
        return dict(json.loads(line))

    def send(self, **message: object) -> None:
        self._write(f"{MESSAGE_PREFIX}{json.dumps(message)}\n".encode())

    def close(self, **message: object) -> None:
        """Send a last message, after all that was printed."""
        sys.stdout.flush()
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, 1)
        os.dup2(nowhere, 2)
        self._relay.join(1)
        self.send(**message)

    def _relay_output(self, printed: int) -> None:
        rest = b""
        while more := os.read(printed, 2**16):
            *lines, rest = re.split(b"[\r\n]", rest + more)
            # A file's name, which workers print, must not pass for a message.
            lines = [b" " + line if line.startswith(MESSAGE_PREFIX.encode()) else line for line in lines]
            self._write(b"".join(line + b"\n" for line in lines))
        self._write(rest + b"\n")

    def _write(self, lines: bytes) -> None:
        with self._writing, suppress(OSError):
            while lines:
                lines = lines[os.write(self._to_head, lines) :]


# torchrun gives the other ranks of a failed node 30 s, and then the other nodes get this: under a minute in all.
_SECONDS_TO_EXIT = 10


def library_digest(job_dir: JobDir) -> str | None:
    """A hash of this library's code and torch's version, which all nodes must share. None if the store is not seen."""
    return digest(library_hashes(), torch.__version__) if job_dir.folder.is_dir() else None


class _Agent:
    def __init__(self, job_dir: JobDir, node: int) -> None:
        self._job_dir = job_dir
        self._node = node
        self._channel = ControlChannel()
        self._deadline: float | None = None  # once asked to stop
        self._ended_by_head: set[int] = set()  # ranks that were running when told to end, and so are not to blame
        self._exiting = threading.Lock()
        self._requests: queue.Queue[dict[str, Any]] = queue.Queue()

    def serve(self) -> None:
        on_stop(lambda *_: self._stop_within(SECONDS_TO_SAVE))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        try:
            gpus = count_gpus()
        except ReelmillError as error:
            return self._exit({}, f"{socket.gethostname()} (runtime.nodes): {error}")
        library = library_digest(self._job_dir)
        machine = {"host": socket.gethostname(), "gpus": gpus, "device_bytes": smallest_gpu_bytes()}
        self._channel.send(node=self._node, port=port, library=library, **machine)
        for watch in (self._receive_commands, self._stop_workers):
            threading.Thread(target=watch, daemon=True).start()
        try:
            with ExitStack() as stack:
                indexes: list[int] = []
                while "reserve" in (request := self._requests.get()):
                    if request["node"] == self._node:
                        if gpus:
                            indexes = stack.enter_context(lease_gpus(request["reserve"], request["reserve"]))
                        self._channel.send(node=self._node, reserved=True)
                if request["processes"][self._node]:
                    self._torchrun(request, indexes)
        except ChildFailedError as error:
            self._exit({number: failure.exitcode for number, failure in error.failures.items()})
        except Exception as error:
            self._exit({}, first_line(error)[:400])
        self._exit(None)

    def _torchrun(self, request: dict[str, Any], indexes: list[int]) -> None:
        processes = request["processes"][self._node]
        for name, value in request["variables"].items():
            os.environ.setdefault(name, value)
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // processes)))
        logging.disable()  # It would print a table for each failure; the head says what happened.
        options = {
            "nnodes": sum(map(bool, request["processes"])),
            "node-rank": self._node,
            "nproc-per-node": processes,
            "master-addr": request["address"],
            "master-port": request["port"],
            "rdzv-conf": f"timeout={COLLECTIVE_TIMEOUT.total_seconds():.0f}",
            "log-dir": self._job_dir.folder / f"torchrun-{self._node}",
            # On a signal that it handles, it kills its workers after 30 s: too soon for a large checkpoint.
            "signals-to-handle": "SIGQUIT",
        }
        worker = ["--module", rank.__name__, str(self._job_dir.folder), str(os.getpid()), json.dumps(indexes)]
        torchrun.run(torchrun.parse_args([*(f"--{name}={value}" for name, value in options.items()), *worker]))

    def _receive_commands(self) -> None:
        while message := self._channel.receive():
            if "order" not in message:
                self._requests.put(message)
            elif message["order"] == "stop":
                self._stop_within(SECONDS_TO_SAVE)
            elif message["order"] == "end":
                self._ended_by_head |= set(_workers())
                self._stop_within(_SECONDS_TO_EXIT)
        self._stop_within(SECONDS_TO_SAVE)  # The head has gone.

    def _stop_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline or float("inf"), time.monotonic() + seconds)

    def _stop_workers(self) -> None:
        while self._deadline is None:
            time.sleep(0.1)
        while workers := _workers():
            for worker in workers.values():
                with suppress(psutil.NoSuchProcess):
                    worker.send_signal(signal.SIGTERM if time.monotonic() < self._deadline else signal.SIGKILL)
            time.sleep(0.2)
        # torchrun now reports how they ended, unless it is waiting for other nodes.
        time.sleep(2)
        self._exit({})

    def _exit(self, exit_codes: dict[int, int] | None, error: str = "") -> None:
        """Report to the head, and end this process. `exit_codes` are of the failed ranks; None if all went well."""
        self._exiting.acquire()
        if exit_codes:
            exit_codes = {number: code for number, code in exit_codes.items() if number not in self._ended_by_head}
        self._channel.close(node=self._node, exit_codes=exit_codes, error=error)
        os._exit(0)  # torchrun may still be waiting, in the main thread.


def _workers() -> dict[int, psutil.Process]:
    """This agent's running workers, by rank."""
    found = {}
    for child in psutil.Process().children():
        with suppress(psutil.Error, KeyError):
            found[int(child.environ()["RANK"])] = child
    return found


if __name__ == "__main__":
    folder, *number = sys.argv[1:]
    _Agent(JobDir(Path(folder)), int(number[0] if number else os.environ["SLURM_PROCID"])).serve()
