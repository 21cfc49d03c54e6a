"""One epoch's batches, as a pure function of the rows, the seed and the epoch's number."""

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
        return Batches(self.rows, self.starts[which], self.sizes[which], self.buckets[which])


class Epochs:
    """A row is one sample in one bucket. A sample's rows are its choices, in the order given."""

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
        known = int(self.buckets.max(initial=-1)) + 1
        self.batch_sizes = _whole_numbers(
            np.full(known, batch_sizes) if np.ndim(batch_sizes) == 0 else batch_sizes, "batch_sizes"
        )
        self.ids = np.arange(count, dtype=np.uint64) if sample_ids is None else np.asarray(sample_ids, np.uint64)
        self.keep_probs = np.ones(len(self.batch_sizes)) if keep_probs is None else np.asarray(keep_probs, float)
        self.seed = seed
        if self.buckets.min(initial=0) < 0 or known > len(self.batch_sizes):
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

    def batches(self, epoch: int, *, shuffle: bool = True, drop_last: bool = False) -> Batches:
        """Each sample once. Without `shuffle`, rows keep their order and batches that of their first rows."""
        rows = self._assign_buckets(epoch)
        order = scramble(self.ids[rows], self.seed, epoch, Purpose.SAMPLE_ORDER) if shuffle else rows
        rows = rows[np.argsort(order)]
        narrow = np.min_scalar_type(len(self.batch_sizes))  # NumPy sorts narrow keys in linear time.
        rows = rows[np.argsort(self.buckets[rows].astype(narrow), kind="stable")]

        in_bucket = np.bincount(self.buckets[rows], minlength=len(self.batch_sizes))
        per_bucket = in_bucket // self.batch_sizes if drop_last else -(-in_bucket // self.batch_sizes)
        buckets = np.repeat(np.arange(len(per_bucket)), per_bucket)
        offsets = (np.arange(len(buckets)) - (per_bucket.cumsum() - per_bucket)[buckets]) * self.batch_sizes[buckets]
        starts = (in_bucket.cumsum() - in_bucket)[buckets] + offsets
        batches = Batches(rows, starts, np.minimum(self.batch_sizes[buckets], in_bucket[buckets] - offsets), buckets)
        leaders = rows[starts]
        order = scramble(self.ids[leaders], self.seed, epoch, Purpose.BATCH_ORDER) if shuffle else leaders
        return batches.select(np.argsort(order))

    def _assign_buckets(self, epoch: int) -> np.ndarray:
        """For each sample, the first of its rows whose draw keeps it."""
        if len(self._firsts) == len(self.ids):
            return self._by_sample
        kept = np.flatnonzero(uniform(self._sorted_ids, self.seed, epoch, Purpose.KEEP, self._choice) < self._keep)
        return self._by_sample[kept[np.searchsorted(kept, self._firsts)]]


def _whole_numbers(values: ArrayLike, name: str) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be a flat sequence of whole numbers")
    return array.astype(np.int64)
