"""A bucketed, distributed, resumable batch sampler for any `torch.utils.data.DataLoader`."""

import hashlib
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pipeline_lib.sampling.epochs import Batches, Epochs

PerBucket = ArrayLike | Mapping[Any, float]
"""A value for each bucket: a mapping by bucket, or a sequence if the buckets are numbered from 0."""

_LARGEST_BUCKET_NUMBER = 10**8  # A larger one, such as a hash, is a label: arrays that long would fill the memory.


class _Stretch(NamedTuple):
    """Steps of an epoch that were taken on one number of ranks."""

    num_replicas: int
    steps: int


@dataclass(frozen=True)
class _Position:
    """A place in an epoch. It is the same on every rank, and tells which samples have been seen."""

    epoch: int
    offset: int = 0  # steps taken on the present number of ranks
    earlier: tuple[_Stretch, ...] = ()  # those taken before, on other numbers of ranks


class BucketBatchSampler:
    """Yields lists of dataset indexes, each list from one bucket and each sample once an epoch.

    `buckets[i]` is the bucket of dataset item `i`: any hashable value, such as `(T, H, W)`. `batch_sizes` is one
    size, or one per bucket. Values per bucket are a mapping, or a sequence if the buckets are numbered from 0.

    A sample that may fall to other buckets has one item per bucket, preferred first, all with the same
    `sample_ids` entry. Each epoch it stays at an item with that bucket's `keep_probs` entry as its chance,
    and always at its last. With `sample_ids`, shuffling follows the ids and not the items' places.

    `num_replicas` and `rank` are as in torch's `DistributedSampler`, but left out they mean one process. Every
    rank gets equally many batches, of like cost at each step. To even out the count, batches are split; only if
    too few samples are left for that does the last step repeat some. `drop_last` drops short batches and the
    remainder instead.

    `costs` is the cost of one sample of each bucket. It defaults to the product of a bucket's numbers if all
    buckets are tuples of positive numbers. Otherwise every full batch is taken to cost the same.

    A finished pass moves on to the next epoch. An abandoned one starts over.
    """

    def __init__(
        self,
        buckets: ArrayLike | Iterable[Hashable],
        batch_sizes: PerBucket,
        *,
        sample_ids: ArrayLike | None = None,
        keep_probs: PerBucket | None = None,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        num_replicas: int | None = None,
        rank: int | None = None,
        costs: PerBucket | None = None,
    ) -> None:
        self.num_replicas, self.rank = _checked_ranks(num_replicas, rank)
        self._shuffle = shuffle
        self._drop_last = drop_last

        numbers, sizes, chances, sample_costs = _by_bucket_number(buckets, batch_sizes, keep_probs, costs)
        self._epochs = Epochs(numbers, sizes, sample_ids, chances, seed)

        identity = hashlib.sha256(f"{seed} {shuffle} {drop_last}".encode())
        epochs = self._epochs
        for array in (epochs.buckets.astype(np.int64), epochs.batch_sizes, epochs.ids, epochs.keep_probs):
            identity.update(array.tobytes())
        if sample_costs is None:
            self._sample_costs = 1 / self._epochs.batch_sizes
        else:
            self._sample_costs = _checked_costs(np.asarray(sample_costs), len(self._epochs.batch_sizes))
            identity.update(self._sample_costs.tobytes())
        self._identity = identity.hexdigest()[:16]

        self._cached: tuple[_Position, Batches] | None = None
        self._next_pass = _Position(epoch=0)
        self._last_pass = _Position(epoch=0)
        self._yielded = 0  # in the last pass

    def __len__(self) -> int:
        """The batches that the running or the next pass yields on each rank: after a resume, the epoch's remainder."""
        return self._num_steps(self._next_pass) - self._next_pass.offset

    def __iter__(self) -> Iterator[list[int]]:
        start = self._next_pass
        self._move_to(start)
        batches = self._batches(start)
        for step in range(start.offset, self._num_steps(start)):
            first = step * self.num_replicas
            # Only the last step can have fewer batches than ranks. The spare ranks then repeat them.
            index = first + self.rank % (len(batches) - first)
            self._yielded += 1
            yield batches[index].tolist()
        self._next_pass = _Position(start.epoch + 1)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A place restored within that epoch is kept."""
        if epoch != self._next_pass.epoch:
            self._move_to(_Position(int(epoch)))

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """The place after the last batch yielded, as JSON-able values. Every rank has the same state at a step.

        A `DataLoader` with workers reads ahead; pass the number of batches taken from it in this pass.
        """
        if consumed is None:
            consumed = self._yielded
        if not 0 <= consumed <= self._yielded:
            raise ValueError(f"consumed is {consumed}, but this pass has yielded {self._yielded} batches")
        position = replace(self._last_pass, offset=self._last_pass.offset + int(consumed))
        if position.offset and position.offset == self._num_steps(position):
            position = _Position(position.epoch + 1)
        state: dict[str, Any] = {"epoch": position.epoch, "offset": position.offset, "identity": self._identity}
        if self.num_replicas > 1:
            state["num_replicas"] = self.num_replicas
        if position.earlier:
            state["earlier"] = [list(stretch) for stretch in position.earlier]
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from any rank's state. On another number of ranks, the epoch's unseen samples are batched anew."""
        if not {"epoch", "offset", "identity"} <= state.keys():
            raise ValueError("a state must have epoch, offset and identity, as state_dict() gives them")
        if state["identity"] != self._identity:
            raise ValueError("this state was saved by a sampler with other data or settings")
        stretches = [_Stretch(*stretch) for stretch in state.get("earlier", [])]
        if state["offset"]:
            stretches.append(_Stretch(state.get("num_replicas", 1), state["offset"]))
        offset = 0
        if stretches and stretches[-1].num_replicas == self.num_replicas:
            offset = stretches.pop().steps
        self._move_to(_Position(state["epoch"], offset, tuple(stretches)))

    def _move_to(self, position: _Position) -> None:
        self._next_pass = position
        self._last_pass = position
        self._yielded = 0

    def _num_steps(self, position: _Position) -> int:
        """The steps on the present number of ranks, from offset 0 to the end of the position's epoch."""
        return math.ceil(len(self._batches(position)) / self.num_replicas)

    def _batches(self, position: _Position) -> Batches:
        """All ranks' batches from offset 0 on, step by step. Earlier stretches are replayed to find what is left."""
        start = replace(position, offset=0)
        if self._cached is None or self._cached[0] != start:
            seen = np.zeros(len(self._epochs.ids), bool)
            for stretch in start.earlier:
                batches = self._arrange(start.epoch, stretch.num_replicas, seen)
                seen[batches.first_rows(stretch.steps * stretch.num_replicas)] = True
            self._cached = (start, self._arrange(start.epoch, self.num_replicas, seen))
        return self._cached[1]

    def _arrange(self, epoch: int, num_replicas: int, seen: np.ndarray) -> Batches:
        """Batch the epoch's unseen rows, in steps of `num_replicas` batches. The last step may be short of some."""
        batches = self._epochs.batches(epoch, shuffle=self._shuffle, drop_last=self._drop_last, seen=seen)
        if num_replicas == 1:
            return batches
        if self._drop_last:
            # Before sorting by cost, or the same bucket would lose its batches in every epoch.
            batches = batches.select(np.arange(len(batches) - len(batches) % num_replicas))
        else:
            batches = batches.split(len(batches) + -len(batches) % num_replicas, self._sample_costs)
        # Among batches of equal cost, those of one bucket go together: their true costs are surely alike.
        _, first_of_bucket, bucket_of = np.unique(batches.buckets, return_index=True, return_inverse=True)
        batches = batches.select(np.argsort(first_of_bucket[bucket_of], kind="stable"))
        return self._epochs.in_steps(batches, self._sample_costs, epoch, num_replicas, shuffle=self._shuffle)


def _checked_ranks(num_replicas: int | None, rank: int | None) -> tuple[int, int]:
    if num_replicas is None:
        num_replicas = 1
    if not isinstance(num_replicas, Integral) or num_replicas < 1:
        raise ValueError(f"num_replicas is {num_replicas!r}, and must be a whole number, 1 or more")
    if rank is None and num_replicas == 1:
        rank = 0
    if not isinstance(rank, Integral) or not 0 <= int(rank) < num_replicas:
        raise ValueError(
            f"rank is {rank!r}, and must be from 0 to {num_replicas - 1} when num_replicas is {num_replicas}. "
            "Pass both: neither is read from torch.distributed"
        )
    return int(num_replicas), int(rank)


def _by_bucket_number(
    buckets: Any, batch_sizes: Any, keep_probs: Any, costs: Any
) -> tuple[list[int], ArrayLike, ArrayLike | None, ArrayLike | None]:
    """The same arguments with the buckets numbered from 0, and sequences in the place of mappings."""
    items = _plain_values(buckets)
    has_mappings = any(isinstance(values, Mapping) for values in (batch_sizes, keep_probs, costs))
    if _are_numbers(items) and not has_mappings:
        return items, batch_sizes, keep_probs, costs

    labels, numbers = _numbered(items)
    if isinstance(batch_sizes, Mapping) or np.ndim(batch_sizes) > 0:
        batch_sizes = _by_label(batch_sizes, labels, "batch_sizes")
    if keep_probs is not None:
        keep_probs = _by_label(keep_probs, labels, "keep_probs")
    if costs is None:
        return numbers, batch_sizes, keep_probs, _volumes(labels)
    return numbers, batch_sizes, keep_probs, _by_label(costs, labels, "costs")


def _plain_values(buckets: Any) -> list[Any]:
    """The buckets as Python values. A tensor hashes by its address, and a row of an array is not hashable."""
    if hasattr(buckets, "tolist"):
        buckets = buckets.tolist()
    if isinstance(buckets, str | Mapping | set | frozenset) or not isinstance(buckets, Iterable):
        raise ValueError("buckets must be a sequence, with the bucket of each item of the dataset")
    items = list(buckets)
    if any(hasattr(kind, "tolist") for kind in set(map(type, items))):
        items = [item.tolist() if hasattr(item, "tolist") else item for item in items]
    if list in set(map(type, items)):
        items = [tuple(item) if isinstance(item, list) else item for item in items]
    return items


def _are_numbers(items: list[Any]) -> bool:
    """Whether the buckets can index arrays as they are."""
    kinds = set(map(type, items))
    if kinds == {bool} or not all(issubclass(kind, int) for kind in kinds):
        return False
    return min(items, default=0) >= 0 and max(items, default=0) <= _LARGEST_BUCKET_NUMBER


def _numbered(items: list[Any]) -> tuple[list[Hashable], list[int]]:
    """The distinct buckets, and each item's index among them. By first appearance, which every process agrees on."""
    index_of: dict[Hashable, int] = {}
    try:
        numbers = [index_of.setdefault(item, len(index_of)) for item in items]
    except TypeError as error:
        raise ValueError(f"buckets must be hashable, such as tuples or strings: {error}") from error
    return list(index_of), numbers


def _by_label(values: PerBucket, labels: list[Hashable], name: str) -> np.ndarray:
    """The value of each bucket in `labels`, for the argument called `name`."""
    if not isinstance(values, Mapping):
        values = dict(enumerate(np.atleast_1d(values)))
    found = []
    for label in labels:
        try:
            found.append(values[label])
        except KeyError:
            raise ValueError(f"{name} must map every bucket to a value, and has none for {label!r}") from None
    return np.asarray(found)


def _volumes(labels: list[Hashable]) -> np.ndarray | None:
    """The product of each bucket's numbers, if all buckets are tuples of positive numbers."""
    volumes = []
    for label in labels:
        if not isinstance(label, tuple) or not all(isinstance(side, Real) and float(side) > 0 for side in label):
            return None
        volumes.append(math.prod(map(float, label)))
    return np.array(volumes)


def _checked_costs(costs: np.ndarray, num_buckets: int) -> np.ndarray:
    if costs.shape != (num_buckets,) or costs.dtype.kind not in "iuf" or not (np.isfinite(costs) & (costs > 0)).all():
        raise ValueError(f"costs must have one positive number for each of the {num_buckets} buckets")
    return costs.astype(float)
