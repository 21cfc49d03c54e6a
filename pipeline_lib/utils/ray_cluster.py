"""The connection to a Ray cluster, and what its workers must have in common with this process."""

import functools
import logging
import os
import signal
import socket
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Self, TypeVar

from pipeline_lib.console import say
from pipeline_lib.errors import NodeLost, ReelmillError, first_line
from pipeline_lib.lifetime import STOP_SIGNALS
from pipeline_lib.utils.environment import SAME_PATHS, shared_variables
from pipeline_lib.utils.hashing import digest, library_hashes

Result = TypeVar("Result")

_MOST_LOSSES = 20
_CONNECT_TIMEOUT_S = 10
_HOW_TO_START = "Start one as docs/ray.md shows, or set runtime.nodes: auto"


def connect() -> Any:
    """The module `ray`, connected to the cluster of RAY_ADDRESS or else to one that runs on this machine."""
    import ray  # It is optional, and a run with nothing to do has no need of it.

    if ray.is_initialized():
        return ray
    address = os.environ.get("RAY_ADDRESS") or "auto"
    if address != "auto":
        _check_address(address)
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        with warnings.catch_warnings(action="ignore"):
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        cause = f"runtime.nodes is ray, but no cluster can be joined at RAY_ADDRESS={address}"
        raise ReelmillError(f"{cause}: {first_line(error).rstrip('.')}. {_HOW_TO_START}.") from error
    finally:  # Ray's own would exit without saving.
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return ray


def _check_address(address: str) -> None:
    """Ray itself would go on trying for many minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not port.isdigit():
        raise ReelmillError(
            f"RAY_ADDRESS is {address}, and should be the head node's host:port, such as 10.0.0.1:6379. "
            "Run `dvc repro` on a node of the cluster."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
    except (OSError, OverflowError) as error:
        cause = f"runtime.nodes is ray, but nothing answers at RAY_ADDRESS={address} ({first_line(error)})"
        raise ReelmillError(f"{cause}. {_HOW_TO_START}.") from error


def despite_lost_nodes(attempt: Callable[[], Result]) -> Result:
    """`attempt` is made again whenever it loses a node, so it must be able to go on from where it was."""
    for _ in range(_MOST_LOSSES):
        try:
            return attempt()
        except NodeLost as error:
            say(f"{error}. What it had not saved goes to the other nodes.")
    raise ReelmillError(
        f"Ray nodes were lost {_MOST_LOSSES} times in one stage. Check them with `ray status`, and run again; "
        "finished work is kept."
    )


@dataclass(frozen=True)
class Driver:
    """What a worker is told of the process that runs the stage. It holds no secret, as Ray may log it."""

    folder: Path
    library: str
    variables: dict[str, str]

    @classmethod
    def here(cls) -> Self:
        return cls(Path.cwd(), _library_digest(), shared_variables())

    def adopt(self) -> None:
        """On a worker: take over its folder and variables, or raise if this node cannot do its work."""
        if not self.folder.is_dir() or _library_digest() != self.library:
            lack = "has other code or another torch" if self.folder.is_dir() else f"does not see {self.folder}"
            raise ReelmillError(f"the Ray node {socket.gethostname()} {lack}. {SAME_PATHS}.")
        os.chdir(self.folder)
        for name, value in self.variables.items():
            os.environ.setdefault(name, value)


@functools.cache
def _library_digest() -> str:
    return digest(library_hashes(), metadata.version("torch"))
