"""The processes that a stage may use, on this machine or on several."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from pipeline_lib.config.schema import Runtime
from pipeline_lib.console import pluralize
from pipeline_lib.parallel.cluster.head import connect
from pipeline_lib.parallel.cluster.transport import routes_to
from pipeline_lib.parallel.devices import claim_devices, count_gpus, describe, smallest_gpu_bytes
from pipeline_lib.parallel.local import launch
from pipeline_lib.parallel.worker import WorkerFunction
from pipeline_lib.store import Store


@dataclass(frozen=True)
class Launcher:
    size: int
    gpus: int  # that the machines have, used or not
    device_bytes: float  # of the smallest GPU; infinite without one
    description: str
    run: Callable[[WorkerFunction, Sequence[object]], list[Any]]
    """One job per rank -> one result per rank. It can be called only once."""


@contextmanager
def claim_workers(runtime: Runtime, store: Store, most: int, multiple: int = 1) -> Iterator[Launcher]:
    """Claim devices for no more than `most` processes, in a multiple of `multiple`."""
    if routes := routes_to(runtime.nodes):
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
