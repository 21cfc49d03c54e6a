"""One epoch's batches, as a pure function of the rows, the seed and the epoch's number.

Every rank computes them, so they take little memory: narrow integers, and draws for a block of rows at a time.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from pipeline_lib.randomness import Purpose, scramble, uniform
from pipeline_lib.utils.arrays import cuts_between, is_sorted, opens_run

_BLOCK_ROWS = 2**16

OfRows = Callable[[np.ndarray], np.ndarray]
"""The numbers of all rows of some samples -> a value for each."""


@dataclass(frozen=True)
class Batches:
    """Batch `i` is `rows[starts[i] : starts[i] + sizes[i]]`, all of bucket `buckets[i]`."""

    rows: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    buckets: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.rows[self.starts[index] : self.starts[index] + self.sizes[index]]

    def select(self, which: np.ndarray) -> "Batches":
        """The batches at these indexes, in that order."""
        return Batches(self.rows, self.starts[which], self.sizes[which], self.buckets[which])

    def costs(self, sample_costs: np.ndarray) -> np.ndarray:
        """The cost of each batch, from the cost of one sample of each bucket."""
        costs = sample_costs[self.buckets].astype(float, copy=False)
        costs *= self.sizes
        return costs

    def first_rows(self, count: int) -> np.ndarray:
        """The rows of the first `count` batches, as one array."""
        sizes = self.sizes[:count]
        places_in_result = sizes.cumsum() - sizes
        shifts = np.repeat(self.starts[:count] - places_in_result, sizes)
        return self.rows[np.arange(len(shifts)) + shifts]

    def split(self, count: int, sample_costs: np.ndarray) -> "Batches":
        """Halve the most expensive batches until there are `count`, or every batch is a single sample."""
        batches = self
        while len(batches) < count and (batches.sizes > 1).any():
            divisible = np.flatnonzero(batches.sizes > 1)
            by_cost = np.argsort(-batches.costs(sample_costs)[divisible], kind="stable")
            chosen = divisible[by_cost[: count - len(batches)]]
            moved = batches.sizes[chosen] // 2
            kept = batches.sizes.copy()
            kept[chosen] -= moved
            batches = Batches(
                rows=batches.rows,
                starts=np.concatenate([batches.starts, batches.starts[chosen] + kept[chosen]]),
                sizes=np.concatenate([kept, moved]),
                buckets=np.concatenate([batches.buckets, batches.buckets[chosen]]),
            )
        return batches


class Epochs:
    """Makes the batches of any epoch.

    A row is one sample in one bucket. A sample with several rows lands in one of them each epoch, and prefers
    the earlier ones.
    """

    def __init__(
        self,
        buckets: ArrayLike,
        batch_sizes: ArrayLike,
        sample_ids: ArrayLike | None = None,
        keep_probs: ArrayLike | None = None,
        seed: int = 0,
    ) -> None:
        self.buckets = _whole_numbers(buckets, "buckets")
        count = len(self.buckets)
        num_buckets = int(self.buckets.max(initial=-1)) + 1
        if np.ndim(batch_sizes) == 0:
            batch_sizes = np.full(num_buckets, batch_sizes)
        self.batch_sizes = _whole_numbers(batch_sizes, "batch_sizes")
        if sample_ids is None:
            sample_ids = np.arange(count)
        try:
            self.ids = np.asarray(sample_ids, np.uint64)
        except (OverflowError, TypeError, ValueError) as error:
            raise ValueError("sample_ids must be whole numbers from 0 to 2**64 - 1") from error
        if keep_probs is None:
            keep_probs = np.ones(len(self.batch_sizes))
        self.keep_probs = np.asarray(keep_probs, float)
        self.seed = seed
        if self.buckets.min(initial=0) < 0 or num_buckets > len(self.batch_sizes):
            raise ValueError(f"buckets must be numbers from 0 to {len(self.batch_sizes) - 1}, one per batch size")
        if self.batch_sizes.min(initial=1) < 1:
            raise ValueError("batch_sizes must be at least 1")
        if self.ids.shape != (count,):
            raise ValueError(f"sample_ids must have one entry for each of the {count} rows")
        if self.keep_probs.shape != self.batch_sizes.shape or not (abs(self.keep_probs - 0.5) <= 0.5).all():
            raise ValueError("keep_probs must have one number from 0 to 1 for each batch size")

        self.buckets = self.buckets.astype(np.min_scalar_type(len(self.batch_sizes)))
        self._index_type: type[np.integer] = np.int32 if count < 2**31 else np.int64
        self._by_sample = None if is_sorted(self.ids) else np.argsort(self.ids, kind="stable")
        self._cuts = cuts_between(self.ids if self._by_sample is None else self.ids[self._by_sample], _BLOCK_ROWS)
        self._weights: OfRows | None = None
        self._rates: OfRows | None = None
        self._highest_rate = float(count > 0)

    def mixed(self, weights: OfRows | None, rates: OfRows | None) -> "Epochs":
        """The same rows in another mix.

        A sample lands in each of its rows in proportion to `weights`, and is left out if those are all 0. It is in a
        share of the epochs that is its rate over the highest.
        """
        mixed = copy.copy(self)
        mixed._weights = weights
        mixed._rates = rates
        if weights or rates:
            mixed._highest_rate = max(mixed._mix(rows)[1].max(initial=0) for rows in self._blocks())
        return mixed

    @property
    def is_empty(self) -> bool:
        return not self._highest_rate

    def batches(
        self, epoch: int, *, shuffle: bool = True, drop_last: bool = False, seen: np.ndarray | None = None
    ) -> Batches:
        """Batches that hold each sample once, but for the rows at which the bool array `seen` is true.

        Without `shuffle`, rows keep their order, and batches are in the order of their first rows.
        """
        rows = np.concatenate([self._chosen(block, epoch) for block in self._blocks()])
        if seen is not None:
            rows = rows[~seen[rows]]
        rows = rows[self._order(rows, epoch, Purpose.SAMPLE_ORDER, shuffle)]
        rows = rows[np.argsort(self.buckets[rows], kind="stable")]  # NumPy sorts narrow keys in linear time.

        rows_per_bucket = np.bincount(self.buckets[rows], minlength=len(self.batch_sizes))
        batches_per_bucket, left_over = np.divmod(rows_per_bucket, self.batch_sizes)
        if not drop_last:
            batches_per_bucket += left_over > 0
        buckets = np.repeat(np.arange(len(self.batch_sizes), dtype=self.buckets.dtype), batches_per_bucket)
        sizes = np.minimum(self.batch_sizes, rows_per_bucket).astype(rows.dtype)[buckets]
        if not drop_last:
            sizes[batches_per_bucket.cumsum()[left_over > 0] - 1] = left_over[left_over > 0]
        starts = sizes.cumsum(dtype=rows.dtype) - sizes
        if drop_last:
            starts += (left_over.cumsum() - left_over)[buckets]
        order = self._order(rows[starts], epoch, Purpose.BATCH_ORDER, shuffle)
        return Batches(rows, starts, sizes, buckets).select(order)

    def in_steps(
        self,
        batches: Batches,
        sample_costs: np.ndarray,
        epoch: int,
        per_step: int,
        *,
        head: int = 0,
        shuffle: bool = True,
    ) -> Batches:
        """Reorder batches so that the `per_step` batches of a step are of like cost, and no rank waits long.

        First come `head` batches that finish the previous epoch's last step, then whole steps, then the remainder.
        Both ends are the cheapest batches, so a step that spans two epochs is of like cost too.
        """
        by_cost = np.argsort(batches.costs(sample_costs), kind="stable").astype(self._index_type)
        at_the_ends = min(len(batches), head + (len(batches) - head) % per_step)
        steps = by_cost[at_the_ends:].reshape(-1, per_step)
        if shuffle:
            steps = steps[
                self._shuffle(len(steps), lambda first, stop: np.arange(first, stop), epoch, Purpose.STEP_ORDER)
            ]
        else:
            steps = steps[np.argsort(batches.rows[batches.starts[steps]].min(axis=1))]
        return batches.select(np.concatenate([by_cost[:head], steps.ravel(), by_cost[head:at_the_ends]]))

    def _order(self, rows: np.ndarray, epoch: int, purpose: Purpose, shuffle: bool) -> np.ndarray:
        """The indexes that shuffle `rows` by their sample ids, or else sort them."""
        if shuffle:
            return self._shuffle(len(rows), lambda first, stop: self.ids[rows[first:stop]], epoch, purpose)
        return np.argsort(rows)

    def _shuffle(self, count: int, ids: Callable[[int, int], np.ndarray], epoch: int, purpose: Purpose) -> np.ndarray:
        """The indexes that shuffle `count` items. `ids` gives those of the items in a range."""
        keys = np.empty(count, np.uint64)
        for first, stop in pairwise([*range(0, count, _BLOCK_ROWS), count]):
            keys[first:stop] = scramble(ids(first, stop), self.seed, epoch, purpose)
        return np.argsort(keys)

    def _blocks(self) -> Iterator[np.ndarray]:
        """The rows by their sample ids. A sample's are all in one block."""
        for first, stop in pairwise(self._cuts):
            rows = np.arange(first, stop) if self._by_sample is None else self._by_sample[first:stop]
            yield rows.astype(self._index_type)

    def _mix(self, block: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """Each row's weight, if there are weights, and its rate."""
        weights = self._weights(block) if self._weights else None
        rates = self._rates(block) if self._rates else np.ones(len(block))
        return weights, rates if weights is None else (weights > 0) * rates

    def _chosen(self, block: np.ndarray, epoch: int) -> np.ndarray:
        """For each sample that is in the epoch, the row that it lands in."""
        weights, rates = self._mix(block)
        places = self._assign_buckets(block, weights, epoch)
        if self._weights or self._rates:
            # A sample with a rate of 1/4 is in every fourth epoch, from a start of its own.
            rates = rates[places] / (self._highest_rate or 1)
            places = places[(uniform(self.ids[block[places]], self.seed, Purpose.MIX) + epoch * rates) % 1 < rates]
        return block[places]

    def _assign_buckets(self, block: np.ndarray, weights: np.ndarray | None, epoch: int) -> np.ndarray:
        """For each sample, the place in the block of the first of its rows whose draw keeps it."""
        ids = self.ids[block]
        opens_sample = opens_run(ids)
        firsts = np.flatnonzero(opens_sample)
        if len(firsts) == len(block):
            return firsts
        choices = np.arange(len(block)) - firsts[opens_sample.cumsum() - 1]
        if weights is None:
            keep = np.where(np.roll(opens_sample, -1), 1.0, self.keep_probs[self.buckets[block]])
        else:
            from_here = weights.copy()  # the sum over a sample's rows from this one on
            for choice in range(int(choices.max()), 0, -1):
                later = np.flatnonzero(choices == choice)
                from_here[later - 1] += from_here[later]
            keep = np.divide(weights, from_here, out=np.ones_like(weights), where=from_here > 0)
        kept = np.flatnonzero(uniform(ids, self.seed, epoch, Purpose.KEEP, choices) < keep)
        return kept[np.searchsorted(kept, firsts)]


def _whole_numbers(values: ArrayLike, name: str) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be a flat sequence of whole numbers")
    return array.astype(np.int64)
