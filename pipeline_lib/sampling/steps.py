"""The trainer's endless stream of optimizer steps, and how a step's micro-batches are divided among ranks."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import NamedTuple

import numpy as np
import pandas as pd

from pipeline_lib.config.phases import Phase
from pipeline_lib.errors import ReelmillError
from pipeline_lib.sampling.epochs import Batches, Epochs
from pipeline_lib.tables import LazyTable, Rows, lazy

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

    def __init__(self, rows: Rows, cost: CostOfShape, seed: int) -> None:
        """`rows` are from the samples table, each sample's in the order of their `choice`."""
        rows = lazy(rows)
        table, numbers = _numbered(rows, BUCKET_COLUMNS)
        self.buckets = table
        self._costs = np.array([cost(row.frames, row.height, row.width) for row in table.itertuples()], float)
        self.epochs = Epochs(numbers, table["batch_size"], rows["sample_id"], table["keep_prob"], seed)
        self._sources: list[str] = []
        self._source_numbers = np.zeros(0, np.uint8)
        if "source" in rows:
            sources, self._source_numbers = _numbered(rows, ["source"])
            self._sources = sources["source"].tolist()

    def of(self, phase: Phase) -> "StepStream":
        """With this phase's mix of buckets and sources."""
        rates = partial(self._row_rates, phase) if phase.source_weights and self._sources else None
        stream = copy.copy(self)
        stream.epochs = self.epochs.mixed(partial(self._row_weights, phase) if phase.bucket_weights else None, rates)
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

    def count_by_source(self, rows: np.ndarray) -> dict[str, int]:
        counts = np.bincount(self._source_numbers[rows]).tolist() if self._sources else []
        return {source: number for source, number in zip(self._sources, counts, strict=False) if number}

    def _row_rates(self, phase: Phase, rows: np.ndarray) -> np.ndarray:
        assert phase.source_weights
        return np.array([phase.source_weights.get(each, 1.0) for each in self._sources])[self._source_numbers[rows]]

    def _row_weights(self, phase: Phase, rows: np.ndarray) -> np.ndarray:
        """A video is taken as an image only if it fits none of the phase's buckets for videos."""
        assert phase.bucket_weights
        table = self.buckets
        buckets = self.epochs.buckets[rows]
        ids = self.epochs.ids[rows]
        keys = zip(table["resolution"], table["frames"], strict=True)
        weights = np.array([phase.bucket_weights.get(key, 0.0) for key in keys], float)[buckets]
        is_image = (table["frames"] == 1).to_numpy()[buckets]
        if is_image.any():
            weights[is_image & pd.Index(ids).isin(ids[~is_image & (weights > 0)])] = 0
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
            for index in range(offset, len(batches)):
                rows = batches[index].copy()  # A view would keep the whole epoch in memory during the next.
                pending.append(MicroBatch(epoch, rows, self._costs[batches.buckets[index]] * len(rows)))
                if len(pending) == per_step:
                    after = Position(epoch, index + 1)
                    if after.offset == len(batches):
                        after = Position(epoch + 1, 0)
                    yield Step(pending, after)
                    pending = []
            offset = 0
            del batches


def _numbered(rows: LazyTable, names: list[str]) -> tuple[pd.DataFrame, np.ndarray]:
    """The distinct values of these columns, sorted, and each row's number among them."""
    of_batches = []
    for batch in rows.batches(names):
        grouped = batch.groupby(names)
        of_batches.append((grouped.size().index.to_frame(index=False), grouped.ngroup().to_numpy(np.int32)))
    grouped = pd.concat([values for values, _ in of_batches], ignore_index=True).groupby(names)
    ends = np.cumsum([len(values) for values, _ in of_batches])
    renumbered = np.split(grouped.ngroup().to_numpy(np.min_scalar_type(grouped.ngroups)), ends[:-1])
    numbers = np.concatenate([new[own] for new, (_, own) in zip(renumbered, of_batches, strict=True)])
    return grouped.size().index.to_frame(index=False), numbers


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
