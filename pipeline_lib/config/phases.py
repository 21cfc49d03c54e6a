"""A run's phases, with all that `train.phases` leaves out filled in. A run without that key has one."""

from collections.abc import Mapping
from dataclasses import dataclass

from pipeline_lib.config.schema import Params, PhaseConfig, Train


@dataclass(frozen=True)
class Phase:
    name: str
    first_step: int  # counted from 1
    last_step: int  # below the first, if train.steps ends the run before this phase
    lr: float
    masks: Mapping[str, float]
    bucket_weights: Mapping[tuple[int, int], float] | None  # by resolution and frames; None leaves it to keep_prob
    source_weights: Mapping[str, float] | None  # None if all count alike

    @property
    def steps(self) -> int:
        return max(0, self.last_step - self.first_step + 1)


def phases_of(params: Params) -> list[Phase]:
    """The last lasts until `train.steps`."""
    train = params.train
    rows = [(row.resolution, row.frames) for row in params.buckets.table]
    sources = params.data.source
    phases = []
    done = 0
    written = train.phases or [PhaseConfig()]
    for number, each in enumerate(written, 1):
        end = done + (each.steps or 0) if number < len(written) else train.steps
        weights = each.source_weights or params.data.weights
        phases.append(
            Phase(
                name=each.name or str(number),
                first_step=done + 1,
                last_step=min(end, train.steps),
                lr=each.lr or train.optimizer.lr,
                masks=(each.masks or train.masks).model_dump(),
                bucket_weights=dict(zip(rows, each.bucket_weights, strict=False)) if each.bucket_weights else None,
                source_weights=dict(zip(sources, weights, strict=False)) if len(set(weights)) > 1 else None,
            )
        )
        done = end
    return phases


def peak_lr(step: int, train: Train) -> float:
    """Of the phase of this step, which is counted from 1."""
    for phase in train.phases:
        step -= phase.steps or 0
        if step <= 0 or phase is train.phases[-1]:
            return phase.lr or train.optimizer.lr
    return train.optimizer.lr
