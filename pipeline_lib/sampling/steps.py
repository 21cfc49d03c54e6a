"""The endless stream of training steps, and how a step is dealt to processes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np
import pandas as pd

from pipeline_lib.randomness import Purpose, scramble
from pipeline_lib.sampling.epochs import Batches, Epochs

CostOfShape = Callable[[int, int, int], float]
"""Frames, height and width -> the cost of one sample."""

BUCKET_COLUMNS = ["frames", "resolution", "height", "width", "aspect", "batch_size", "keep_prob"]


class Position(NamedTuple):
    epoch: int = 0
    offset: int = 0  # micro-batches of that epoch that are done


@dataclass(frozen=True)
class MicroBatch:
    epoch: int
    rows: np.ndarray
    cost: float


@dataclass(frozen=True)
class Step:
    batches: list[MicroBatch]
    after: Position

    @property
    def samples(self) -> int:
        return sum(len(batch.rows) for batch in self.batches)

    def shares(self, groups: int) -> list[list[MicroBatch]]:
        """Each group's batches, dearest first, so that passes of like cost run at the same time."""
        costs = np.array([batch.cost for batch in self.batches])
        owners = assign_to_ranks(costs[None], groups)[0]
        shares: list[list[MicroBatch]] = [[] for _ in range(groups)]
        for index in np.argsort(-costs, kind="stable"):
            shares[owners[index]].append(self.batches[index])
        return shares


class StepStream:
    """A function of the seed and the rows alone: it does not know how many processes will read it."""

    def __init__(self, rows: pd.DataFrame, cost: CostOfShape, seed: int) -> None:
        """`rows` are from the samples table, each sample's in the order of their `choice`."""
        grouped = rows.groupby(BUCKET_COLUMNS)
        self.buckets = table = grouped.size().index.to_frame(index=False)
        self._costs = np.array([cost(row.frames, row.height, row.width) for row in table.itertuples()], float)
        self.epochs = Epochs(grouped.ngroup(), table["batch_size"], rows["sample_id"], table["keep_prob"], seed)

    def costs(self, batches: Batches) -> np.ndarray:
        return self._costs[batches.buckets] * batches.sizes

    def steps(self, per_step: int, start: Position) -> Iterator[Step]:
        pending: list[MicroBatch] = []
        for epoch in count(start.epoch):
            offset = start.offset if epoch == start.epoch else 0
            # Steps begin at `head + n * per_step`, so any position tells the head of its epoch.
            batches = self.arranged(epoch, per_step, head=(offset - len(pending)) % per_step)
            costs = self.costs(batches)
            for index in range(offset, len(batches)):
                pending.append(MicroBatch(epoch, batches[index], costs[index]))
                if len(pending) == per_step:
                    ended = index + 1 == len(batches)
                    yield Step(pending, Position(epoch + 1, 0) if ended else Position(epoch, index + 1))
                    pending = []

    def arranged(self, epoch: int, per_step: int, head: int) -> Batches:
        """`head` batches that finish the last epoch's step, whole steps of like cost, then what is over.

        Both ends are the cheapest batches, so a step that spans two epochs is of like cost too.
        """
        batches = self.epochs.batches(epoch)
        by_cost = np.argsort(self.costs(batches), kind="stable")
        loose = min(len(batches), head + (len(batches) - head) % per_step)
        whole = by_cost[loose:].reshape(-1, per_step)
        order = np.argsort(scramble(np.arange(len(whole)), self.epochs.seed, epoch, Purpose.STEP_ORDER))
        return batches.select(np.concatenate([by_cost[:head], whole[order].ravel(), by_cost[head:loose]]))


def assign_to_ranks(costs: np.ndarray, world_size: int) -> np.ndarray:
    """The rank for each of [steps, batches] costs: in rounds, the dearest left goes to the least loaded."""
    steps = np.arange(len(costs))[:, None]
    owners, loads = np.empty(costs.shape, np.int64), np.zeros((len(costs), world_size))
    dearest_first = np.argsort(-costs, axis=1, kind="stable")
    for first in range(0, costs.shape[1], world_size):
        batches = dearest_first[:, first : first + world_size]
        ranks = np.argsort(loads, axis=1, kind="stable")[:, : batches.shape[1]]
        owners[steps, batches] = ranks
        loads[steps, ranks] += costs[steps, batches]
    return owners
