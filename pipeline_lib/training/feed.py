"""One rank's batches for each step, read ahead of the device."""

from collections.abc import Generator
from dataclasses import dataclass
from itertools import islice

import pandas as pd

from pipeline_lib.conditioning.captions import drops_caption
from pipeline_lib.parallel.launch import Worker
from pipeline_lib.prefetch import prefetch
from pipeline_lib.project import Project
from pipeline_lib.randomness import Draws
from pipeline_lib.sampling.steps import Position, Step, StepStream
from pipeline_lib.training.batches import Batch, BatchReader, Pick, draw_sigma


@dataclass(frozen=True)
class LoadedStep:
    batches: list[Batch]  # this rank's
    samples: int  # over all ranks
    after: Position


def feed(
    project: Project, rows: pd.DataFrame, empty_text_key: str, worker: Worker, start: Position, steps: int
) -> Generator[LoadedStep, None, None]:
    params, spec = project.params, project.model.spec
    train, reader = params.train, BatchReader(rows, project.store, spec)

    def pick(row: int, epoch: int) -> Pick:
        draws = Draws(params.seed, epoch, reader.sample_id(row))
        text_key = empty_text_key if drops_caption(draws, train.caption_dropout) else reader.text_key(row)
        return Pick(row, draws, draw_sigma(draws, train.timesteps.distribution, project.timestep_shift), text_key)

    def load(step: Step) -> LoadedStep:
        batches = []
        for micro in step.share(worker.rank, worker.world_size):
            picks = [pick(row, micro.epoch) for row in micro.rows]
            size = params.runtime.per_pass(len(picks))
            batches += [reader.read(picks[first : first + size]) for first in range(0, len(picks), size)]
        return LoadedStep(batches, step.samples, step.after)

    stream = StepStream(rows, spec.flops, params.seed).steps(train.batches_per_step, start)
    return prefetch(load, islice(stream, steps), threads=1)
