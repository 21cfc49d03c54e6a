"""Work on single files as Ray tasks. Ray places them, and gives those of a lost node to another."""

import functools
import math
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

from pipeline_lib.errors import ReelmillError, first_line
from pipeline_lib.utils.process_pool import Lost, decoder_pool, in_pool, isolated
from pipeline_lib.utils.ray_cluster import Driver, connect

Item = TypeVar("Item")
Result = TypeVar("Result")

_TASKS_PER_CPU = 4  # Those that wait hide the round trip, and tell an autoscaler that there is more work.
_MOST_RETRIES = 10
_RECOUNT_S = 5


@dataclass(frozen=True)
class OnRay:
    most: int | None = None  # files at once; None takes every CPU of the cluster


Workers = int | OnRay
"""A number of processes on this machine, or the Ray cluster."""


def on_workers(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    count: int,
    seconds: Callable[[Item], float],
    workers: Workers,
    ahead_each: int,
) -> Generator[tuple[Item, Result | Lost], None, None]:
    """As `isolated`, for `count` items, here or on Ray. `work` and `seconds` must be functions of a module."""
    if isinstance(workers, OnRay):
        return _on_ray(work, items, seconds, workers.most)
    workers = min(workers, count)
    return isolated(work, items, seconds, workers, ahead_each * workers)


def _on_ray(
    work: Callable[[Item], Result], items: Iterable[Item], seconds: Callable[[Item], float], most: int | None
) -> Generator[tuple[Item, Result | Lost], None, None]:
    ray = connect()
    task = ray.remote(num_cpus=1, max_retries=_MOST_RETRIES)(_run_isolated)
    driver = Driver.here()
    todo = iter(items)
    running: dict[Any, Item] = {}
    counted_at = -math.inf
    ahead = most or 0
    try:
        while True:
            if not most and time.monotonic() - counted_at > _RECOUNT_S:  # Nodes come and go.
                ahead = _TASKS_PER_CPU * max(1, int(ray.cluster_resources().get("CPU", 0)))
                counted_at = time.monotonic()
            for item in islice(todo, max(0, ahead - len(running))):
                running[task.remote(driver, work, seconds, item)] = item
            if not running:
                return
            # Waiting goes through all that run, so on a large cluster it takes many at a time.
            finished, _ = ray.wait(list(running), num_returns=max(1, len(running) // 16), timeout=1)
            for each in finished:
                yield running.pop(each), _result_of(ray, each)
    finally:
        for each in running:
            ray.cancel(each)


def _result_of(ray: Any, task: Any) -> Any:
    try:
        return ray.get(task)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, ReelmillError | OSError):
            raise error.cause from None
        raise
    except ray.exceptions.RayError as error:
        raise ReelmillError(
            f"Ray gave up on a task: {first_line(error)} Check the cluster with `ray status`, and run again; finished "
            "work is kept."
        ) from error


def _run_isolated(
    driver: Driver, work: Callable[[Item], Result], seconds: Callable[[Item], float], item: Item
) -> Result | Lost:
    """In a child of Ray's worker, or a file that crashes its decoder could not be told from a lost node."""
    driver.adopt()
    [(_, result)] = in_pool(_own_pool(), work, [item], seconds, ahead=1)
    return result


@functools.cache
def _own_pool() -> Any:
    return decoder_pool(1)
