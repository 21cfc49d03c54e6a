"""Ranks that Ray places: a placement group has a GPU or a CPU for each, and an actor there starts the rank."""

import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from pipeline_lib.console import pluralize, say
from pipeline_lib.errors import NodeLost, ReelmillError, first_line
from pipeline_lib.lifetime import SECONDS_TO_SAVE, Stop, deferred_stop
from pipeline_lib.parallel.cluster.ray_actor import Place, RankActor
from pipeline_lib.parallel.job_dir import JobDir
from pipeline_lib.parallel.worker import WorkerFunction
from pipeline_lib.store import Store
from pipeline_lib.utils.hardware import rank_count
from pipeline_lib.utils.ray_cluster import Driver, connect

_SECONDS_TO_END = 20
_PLACEMENT_WAIT_S = 5
_POLL_S = 0.2
_HEAD_RESOURCE = "node:__internal_head__"


class RayRanks:
    """A launcher whose ranks are on a Ray cluster."""

    def __init__(self, ray: Any, group: Any, job_dir: JobDir, is_independent: bool) -> None:
        """Where the ranks' work `is_independent`, they finish it even if a node is lost."""
        self._ray = ray
        self._group = group
        self._job_dir = job_dir
        self._is_independent = is_independent
        self._actors: list[Any] = []
        self.places: list[Place] = []

    def open(self) -> None:
        """Start an actor in each bundle, and number them so that a node's ranks are neighbours."""
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        for number, bundle in enumerate(self._group.bundle_specs):
            strategy = PlacementGroupSchedulingStrategy(self._group, number)
            options = {"num_cpus": 1, "num_gpus": bundle.get("GPU", 0), "scheduling_strategy": strategy}
            self._actors.append(self._ray.remote(**options)(RankActor).remote())
        driver = Driver.here()
        places = self._results([actor.prepare.remote(driver, self._job_dir.folder) for actor in self._actors])
        ranked = sorted(zip(places, self._actors, strict=True), key=lambda each: (each[0].node, each[0].gpu))
        self.places = [place for place, _ in ranked]
        self._actors = [actor for _, actor in ranked]

    def run(self, work: WorkerFunction, jobs: Sequence[object]) -> list[Any]:
        """Run `work` on every rank, each with its own job, and return the results by rank."""
        self._job_dir.submit(work, jobs)
        with deferred_stop(announced=True) as stop:
            self._results([actor.start.remote(self._variables(rank)) for rank, actor in enumerate(self._actors)])
            exit_codes, lost = self._wait(stop)
            if lost and not stop.asked:
                raise NodeLost(
                    f"The Ray node {self.places[lost[0]].host} was lost, with {pluralize(len(lost), 'rank')}"
                )
            if lost or any(exit_codes.values()):
                raise self._job_dir.first_error(len(jobs), exit_codes, stop.asked)
        return self._job_dir.results(len(jobs))

    def close(self) -> None:
        self._ray.util.remove_placement_group(self._group)  # which ends its actors

    def _variables(self, rank: int) -> dict[str, str]:
        """Those that torchrun would set. A rank sees all of the job's GPUs on its node, as NCCL needs for NVLink."""
        first = self.places[0]
        neighbours = [number for number, each in enumerate(self.places) if each.node == self.places[rank].node]
        variables = {
            "RANK": rank,
            "WORLD_SIZE": len(self.places),
            "LOCAL_RANK": neighbours.index(rank),
            "LOCAL_WORLD_SIZE": len(neighbours),
            "MASTER_ADDR": first.address,
            "MASTER_PORT": first.port,
            "CUDA_VISIBLE_DEVICES": ",".join(filter(None, (self.places[each].gpu for each in neighbours))),
        }
        return {name: str(value) for name, value in variables.items()}

    def _wait(self, stop: Stop) -> tuple[dict[int, int], list[int]]:
        """The exit codes of the ranks that ended by themselves, and the ranks that were lost with their node."""
        running = set(range(len(self._actors)))
        exit_codes: dict[int, int] = {}
        lost: list[int] = []
        deadline = math.inf
        is_ending = False
        while running:
            order = None
            if deadline < math.inf:
                order = "stop" if time.monotonic() < deadline else "kill"
            polls = {rank: self._actors[rank].poll.remote(order) for rank in sorted(running)}
            for rank, poll in polls.items():
                try:
                    [(lines, code)] = self._results([poll])
                except NodeLost:
                    lost.append(rank)
                    running.remove(rank)
                    continue
                for line in lines:
                    with suppress(OSError):
                        say(line)
                if code is not None:
                    running.remove(rank)
                    if not is_ending:
                        exit_codes[rank] = code
            if any(exit_codes.values()) or (lost and not self._is_independent):
                is_ending = True
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_END)
            elif stop.asked:
                deadline = min(deadline, time.monotonic() + SECONDS_TO_SAVE)
            time.sleep(_POLL_S)
        return exit_codes, lost

    def _results(self, calls: list[Any]) -> list[Any]:
        errors = self._ray.exceptions
        try:
            return list(self._ray.get(calls))
        except errors.RayTaskError as error:
            if isinstance(error.cause, ReelmillError | OSError):
                raise error.cause from None
            raise
        except errors.OutOfMemoryError as error:
            raise ReelmillError(
                "Ray ended a rank because its node ran out of RAM. Lower runtime.workers or runtime.processes; "
                "`reelmill forecast` shows what each stage needs."
            ) from error
        except errors.RayError as error:
            if getattr(error, "actor_init_failed", False):
                cause = str(error).strip().splitlines()[-1]
                raise ReelmillError(
                    f"a Ray node cannot start Reelmill ({cause}). Start Ray in this Python environment on every node."
                ) from error
            raise NodeLost(f"A Ray node was lost ({first_line(error).rstrip('.')})") from error


@contextmanager
def ranks_on_ray(
    store: Store, processes: int | Literal["auto"], most: int, multiple: int, is_independent: bool
) -> Iterator[tuple[RayRanks, int]]:
    """At most `most` ranks, in a multiple of `multiple`; and the number of GPUs that the cluster has."""
    ray = connect()
    store.create()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=store.launches, ignore_cleanup_errors=True))
        group, gpus = _placed(ray, store, processes, most, multiple)
        ranks = RayRanks(ray, group, JobDir(Path(folder).absolute()), is_independent)
        stack.callback(ranks.close)
        ranks.open()
        yield ranks, gpus


def _placed(ray: Any, store: Store, processes: int | Literal["auto"], most: int, multiple: int) -> tuple[Any, int]:
    """A placement group that is ready. While it waits, it follows the cluster's size."""
    group = None
    told = False
    try:
        while True:
            nodes = [each["Resources"] for each in ray.nodes() if each["Alive"] and each["Resources"].get("CPU")]
            gpus = int(sum(each.get("GPU", 0) for each in nodes))
            needs_gpus = has_had_gpus(ray, store)
            size = rank_count(processes, most, multiple, gpus, 1 if needs_gpus else max(1, len(nodes)))
            bundles = [{"CPU": 1.0, "GPU": 1.0} if needs_gpus else {"CPU": 1.0}] * size
            if group is None or group.bundle_specs != bundles:
                if group is not None:
                    ray.util.remove_placement_group(group)
                group = ray.util.placement_group(bundles, "PACK" if needs_gpus else "SPREAD")
            if group.wait(_PLACEMENT_WAIT_S):
                return group, gpus
            if not told:
                wanted = pluralize(size, "free GPU" if needs_gpus else "free CPU")
                say(f"Waiting for {wanted} on the Ray cluster; `ray status` shows what it has (runtime.processes).")
                told = True
    except BaseException:
        if group is not None:
            ray.util.remove_placement_group(group)
        raise


def has_had_gpus(ray: Any, store: Store) -> bool:
    """A cluster that has lost its last GPU node must wait for another, and not train on its CPUs.

    Ray forgets what a dead node had, so the store remembers it, under the head node's id.
    """
    nodes = [each for each in ray.nodes() if each["Alive"]]
    head = next(each["NodeID"] for each in nodes if _HEAD_RESOURCE in each["Resources"])
    marker = store.folder / "files" / f"ray-gpus-{head}"
    if any(each["Resources"].get("GPU") for each in nodes):
        marker.touch()
    return marker.exists()
