"""The trainer's endless stream of optimizer steps, and how a step's micro-batches are divided among ranks."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import NamedTuple

import numpy as np
import pandas as pd

from pipeline_lib.config.phases import Phase
from pipeline_lib.errors import ReelmillError
from pipeline_lib.sampling.epochs import Batches, Epochs

CostOfShape = Callable[[int, int, int], float]
"""Frames, height and width -> the cost of one sample."""

BUCKET_COLUMNS = ["frames", "resolution", "height", "width", "aspect", "batch_size", "keep_prob"]


class Position(NamedTuple):
    """A place in the stream of steps, from which training can resume."""

    epoch: int = 0
    offset: int = 0  # micro-batches of that epoch that are done

    def at_a_new_epoch(self) -> "Position":
        return Position(self.epoch + (self.offset > 0))


@dataclass(frozen=True)
class MicroBatch:
    """The rows of one forward and backward pass, all from one bucket."""

    epoch: int
    rows: np.ndarray
    cost: float


@dataclass(frozen=True)
class Step:
    """The micro-batches of one optimizer step, over all ranks and gradient accumulation."""

    batches: list[MicroBatch]
    after: Position

    @property
    def samples(self) -> int:
        return sum(len(batch.rows) for batch in self.batches)

    def shares(self, groups: int) -> list[list[MicroBatch]]:
        """Each data-parallel group's batches, most expensive first, so that passes of like cost run together."""
        costs = np.array([batch.cost for batch in self.batches])
        owners = assign_to_ranks(costs[None], groups)[0]
        shares: list[list[MicroBatch]] = [[] for _ in range(groups)]
        for index in np.argsort(-costs, kind="stable"):
            shares[owners[index]].append(self.batches[index])
        return shares


class StepStream:
    """The steps of a run. They depend on the seed and the rows alone, never on the world size."""

    def __init__(self, rows: pd.DataFrame, cost: CostOfShape, seed: int) -> None:
        """`rows` are from the samples table, each sample's in the order of their `choice`."""
        grouped = rows.groupby(BUCKET_COLUMNS)
        table = grouped.size().index.to_frame(index=False)
        self.buckets = table
        self._costs = np.array([cost(row.frames, row.height, row.width) for row in table.itertuples()], float)
        self.epochs = Epochs(grouped.ngroup(), table["batch_size"], rows["sample_id"], table["keep_prob"], seed)
        self._sources = pd.Categorical(rows["source"]) if "source" in rows else None

    def of(self, phase: Phase) -> "StepStream":
        """With this phase's mix of buckets and sources."""
        rates = None
        if phase.source_weights and self._sources is not None:
            rates = np.array([phase.source_weights.get(each, 1.0) for each in self._sources.categories])
            rates = rates[self._sources.codes]
        stream = copy.copy(self)
        stream.epochs = self.epochs.mixed(self._row_weights(phase) if phase.bucket_weights else None, rates)
        if stream.epochs.is_empty:
            raise ReelmillError(
                f"phase {phase.name} has nothing to train on: no clip of a source with a weight fits a bucket with "
                "one. Change its weights in train.phases, or data.weights."
            )
        return stream

    def run(
        self, phases: Sequence[Phase], per_step: int, start: Position, steps_done: int = 0
    ) -> Iterator[tuple[Phase, Step]]:
        """The steps after `steps_done`, from `start`. Each phase begins a new epoch, and the last has no end."""
        for phase in phases:
            if steps_done + 1 == phase.first_step:
                start = start.at_a_new_epoch()
            left = None if phase is phases[-1] else max(0, phase.last_step - steps_done)
            for step in islice(self.of(phase).steps(per_step, start), left) if left != 0 else ():
                yield phase, step
                start = step.after
                steps_done += 1

    def _row_weights(self, phase: Phase) -> np.ndarray:
        """A video is taken as an image only if it fits none of the phase's buckets for videos."""
        assert phase.bucket_weights
        table = self.buckets
        buckets = self.epochs.buckets
        keys = zip(table["resolution"], table["frames"], strict=True)
        weights = np.array([phase.bucket_weights.get(key, 0.0) for key in keys])[buckets]
        is_image = (table["frames"] == 1).to_numpy()[buckets]
        videos = self.epochs.ids[~is_image & (weights > 0)]
        weights[is_image & pd.Index(self.epochs.ids).isin(videos)] = 0
        return weights

    def costs(self, batches: Batches) -> np.ndarray:
        """The cost of each of these batches."""
        return batches.costs(self._costs)

    def steps(self, per_step: int, start: Position) -> Iterator[Step]:
        """Steps of `per_step` micro-batches of like cost, from `start` on. A step may span two epochs."""
        pending: list[MicroBatch] = []
        offset = start.offset
        for epoch in count(start.epoch):
            # Steps begin at `head + n * per_step`, so any position tells the head of its epoch.
            head = (offset - len(pending)) % per_step
            batches = self.epochs.in_steps(self.epochs.batches(epoch), self._costs, epoch, per_step, head=head)
            costs = self.costs(batches)
            for index in range(offset, len(batches)):
                pending.append(MicroBatch(epoch, batches[index], costs[index]))
                if len(pending) == per_step:
                    after = Position(epoch, index + 1)
                    if after.offset == len(batches):
                        after = Position(epoch + 1, 0)
                    yield Step(pending, after)
                    pending = []
            offset = 0


def assign_to_ranks(costs: np.ndarray, world_size: int) -> np.ndarray:
    """The rank for each of [steps, batches] costs. In each round, the most expensive goes to the least loaded."""
    steps = np.arange(len(costs))[:, None]
    owners = np.empty(costs.shape, np.int64)
    loads = np.zeros((len(costs), world_size))
    by_falling_cost = np.argsort(-costs, axis=1, kind="stable")
    for first in range(0, costs.shape[1], world_size):
        batches = by_falling_cost[:, first : first + world_size]
        ranks = np.argsort(loads, axis=1, kind="stable")[:, : batches.shape[1]]
        owners[steps, batches] = ranks
        loads[steps, ranks] += costs[steps, batches]
    return owners
