"""The project's own data loader, on every rank at once, with no model to wait for."""

import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from pipeline_lib.config.plugins import most_processes
from pipeline_lib.config.schema import Params
from pipeline_lib.extraction.cache_keys import CacheKeys
from pipeline_lib.extraction.reader import CacheReader
from pipeline_lib.extraction.repair import with_repairs
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.parallel.launcher import claim_workers
from pipeline_lib.parallel.worker import ParallelDims, Worker
from pipeline_lib.project import Project
from pipeline_lib.sampling.steps import Position
from pipeline_lib.tables import LATENTS, open_table, usable_rows
from pipeline_lib.training.data import StepLoader, TrainingSamples

_WARM_STEPS = 5
_MOST_STEPS = 200
_MOST_SECONDS = 60


@dataclass(frozen=True)
class Loading:
    rank: int
    batches: int
    seconds_per_batch: float | None  # the mean; None for a rank that was assigned no batch


def bench_loader(root: Path) -> list[Loading]:
    project = Project.load(root / "params.yaml", root)
    latents = open_table(root / "data/latents.parquet", LATENTS)
    identity = ModelIdentity.read(root / "data/model.json")
    runtime = project.params.runtime
    cache = CacheReader(project.store, CacheKeys(project.params, project.model.spec, identity))
    job = (project.params, TrainingSamples.of(usable_rows(latents, "train"), cache, project.params), cache)
    most = most_processes(project.params, project.params.train.batches_per_step * runtime.sp_size)

    def load() -> list[Loading]:
        with claim_workers(runtime, project.store, most, runtime.sp_size) as launcher:
            return list(launcher.run(_load, [job] * launcher.size))

    return with_repairs(project, latents, identity, load)


def _load(worker: Worker, job: tuple[Params, TrainingSamples, CacheReader]) -> Loading:
    params, samples, cache = job
    dims = ParallelDims(worker.rank, worker.world_size, params.runtime.sp_size)
    loader = StepLoader(samples, cache, params, dims, worker.device)
    batches = 0
    seconds = 0.0
    started = time.perf_counter()
    # A few more than are timed, so that it still reads ahead at the end, as it did at the start.
    with closing(loader.steps(Position(), 2 * _WARM_STEPS + _MOST_STEPS)) as steps:
        for number, step in enumerate(steps, 1 - _WARM_STEPS):
            if number <= 0:
                started = time.perf_counter()
                continue
            batches += len(step.batches)
            seconds = time.perf_counter() - started
            if number == _MOST_STEPS or seconds > _MOST_SECONDS:
                break
    return Loading(worker.rank, batches, seconds / batches if batches else None)
