"""One epoch's batches, as a pure function of the rows, the seed and the epoch's number."""

import copy
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pipeline_lib.randomness import Purpose, scramble, uniform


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
        return sample_costs[self.buckets] * self.sizes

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

        self._by_sample = np.argsort(self.ids, kind="stable")
        self._sorted_ids = self.ids[self._by_sample]
        opens_sample = np.ones(count, bool)
        opens_sample[1:] = self._sorted_ids[1:] != self._sorted_ids[:-1]
        self._firsts = np.flatnonzero(opens_sample)
        self._choice = np.arange(count) - self._firsts[opens_sample.cumsum() - 1]
        is_last = np.roll(opens_sample, -1)
        self._keep = np.where(is_last, 1.0, self.keep_probs[self.buckets[self._by_sample]])
        self._rates: np.ndarray | None = None

    def mixed(self, weights: np.ndarray | None, rates: np.ndarray | None) -> "Epochs":
        """The same rows in another mix. Both are given for each row.

        A sample lands in each of its rows in proportion to `weights`, and is left out if those are all 0. It is in a
        share of the epochs that is its rate over the highest.
        """
        mixed = copy.copy(self)
        if weights is not None:
            own = weights[self._by_sample]
            from_here = own.copy()  # the sum over a sample's rows from this one on
            for choice in range(int(self._choice.max(initial=0)), 0, -1):
                later = np.flatnonzero(self._choice == choice)
                from_here[later - 1] += from_here[later]
            mixed._keep = np.divide(own, from_here, out=np.ones_like(own), where=from_here > 0)
            rates = (weights > 0) * (1.0 if rates is None else rates)
        if rates is not None:
            mixed._rates = rates / (rates.max(initial=0) or 1)
        return mixed

    @property
    def is_empty(self) -> bool:
        return not (len(self.ids) if self._rates is None else self._rates.any())

    def batches(
        self, epoch: int, *, shuffle: bool = True, drop_last: bool = False, seen: np.ndarray | None = None
    ) -> Batches:
        """Batches that hold each sample once, but for the rows at which the bool array `seen` is true.

        Without `shuffle`, rows keep their order, and batches are in the order of their first rows.
        """
        rows = self._assign_buckets(epoch)
        if self._rates is not None:
            rows = rows[self._is_due(rows, epoch)]
        if seen is not None:
            rows = rows[~seen[rows]]
        rows = rows[self._order(rows, epoch, Purpose.SAMPLE_ORDER, shuffle)]
        narrow = np.min_scalar_type(len(self.batch_sizes))  # NumPy sorts narrow keys in linear time.
        rows = rows[np.argsort(self.buckets[rows].astype(narrow), kind="stable")]

        rows_per_bucket = np.bincount(self.buckets[rows], minlength=len(self.batch_sizes))
        batches_per_bucket = rows_per_bucket // self.batch_sizes
        if not drop_last:
            batches_per_bucket += rows_per_bucket % self.batch_sizes > 0
        first_row = rows_per_bucket.cumsum() - rows_per_bucket
        first_batch = batches_per_bucket.cumsum() - batches_per_bucket

        buckets = np.repeat(np.arange(len(self.batch_sizes)), batches_per_bucket)
        offsets = (np.arange(len(buckets)) - first_batch[buckets]) * self.batch_sizes[buckets]
        starts = first_row[buckets] + offsets
        sizes = np.minimum(self.batch_sizes[buckets], rows_per_bucket[buckets] - offsets)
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
        by_cost = np.argsort(batches.costs(sample_costs), kind="stable")
        at_the_ends = min(len(batches), head + (len(batches) - head) % per_step)
        steps = by_cost[at_the_ends:].reshape(-1, per_step)
        if shuffle:
            keys = scramble(np.arange(len(steps)), self.seed, epoch, Purpose.STEP_ORDER)
        else:
            keys = batches.rows[batches.starts[steps]].min(axis=1)
        steps = steps[np.argsort(keys)]
        return batches.select(np.concatenate([by_cost[:head], steps.ravel(), by_cost[head:at_the_ends]]))

    def _order(self, rows: np.ndarray, epoch: int, purpose: Purpose, shuffle: bool) -> np.ndarray:
        """The indexes that shuffle `rows` by their sample ids, or else sort them."""
        if shuffle:
            return np.argsort(scramble(self.ids[rows], self.seed, epoch, purpose))
        return np.argsort(rows)

    def _is_due(self, rows: np.ndarray, epoch: int) -> np.ndarray:
        """A sample with a rate of 1/4 is in every fourth epoch, from a start of its own."""
        assert self._rates is not None
        rates = self._rates[rows]
        return (uniform(self.ids[rows], self.seed, Purpose.MIX) + epoch * rates) % 1 < rates

    def _assign_buckets(self, epoch: int) -> np.ndarray:
        """For each sample, the first of its rows whose draw keeps it."""
        if len(self._firsts) == len(self.ids):
            return self._by_sample
        draws = uniform(self._sorted_ids, self.seed, epoch, Purpose.KEEP, self._choice)
        kept = np.flatnonzero(draws < self._keep)
        return self._by_sample[kept[np.searchsorted(kept, self._firsts)]]


def _whole_numbers(values: ArrayLike, name: str) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be a flat sequence of whole numbers")
    return array.astype(np.int64)
