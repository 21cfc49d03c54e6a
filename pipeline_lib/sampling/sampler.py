"""A batch sampler for any `torch.utils.data.DataLoader`."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from numpy.typing import ArrayLike

from pipeline_lib.sampling.epochs import Batches, Epochs


class BucketBatchSampler:
    """Yields lists of dataset indexes, each list from one bucket and each sample once an epoch.

    `buckets[i]` is the bucket number of dataset item `i`. `batch_sizes` is one size, or one per bucket.

    A sample that may fall to other buckets has one item per bucket, preferred first, all with the same
    `sample_ids` entry. Each epoch it stays at an item with that bucket's `keep_probs` entry as its chance,
    and always at its last. With `sample_ids`, shuffling follows the ids and not the items' places.

    A finished pass moves on to the next epoch. An abandoned one starts over.
    """

    def __init__(
        self,
        buckets: ArrayLike,
        batch_sizes: ArrayLike,
        *,
        sample_ids: ArrayLike | None = None,
        keep_probs: ArrayLike | None = None,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
    ) -> None:
        self._epochs = epochs = Epochs(buckets, batch_sizes, sample_ids, keep_probs, seed)
        self._shuffle, self._drop_last = shuffle, drop_last
        identity = hashlib.sha256(f"{seed} {shuffle} {drop_last}".encode())
        for array in (epochs.buckets, epochs.batch_sizes, epochs.ids, epochs.keep_probs):
            identity.update(array.tobytes())
        self._identity = identity.hexdigest()[:16]
        self._cached: tuple[int, Batches] | None = None
        self._next_pass = self._last_pass = (0, 0)  # epoch, and batches of it that are passed over
        self._yielded = 0

    def __len__(self) -> int:
        """The batches that the running or the next pass yields: after a resume, the epoch's remainder."""
        epoch, offset = self._next_pass
        return len(self._batches(epoch)) - offset

    def __iter__(self) -> Iterator[list[int]]:
        epoch, offset = self._next_pass
        self._move_to(epoch, offset)
        batches = self._batches(epoch)
        for index in range(offset, len(batches)):
            self._yielded += 1
            yield batches[index].tolist()
        self._next_pass = (epoch + 1, 0)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A place restored within that epoch is kept."""
        if epoch != self._next_pass[0]:
            self._move_to(epoch, 0)

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """The place after the last batch yielded.

        A `DataLoader` with workers reads ahead; pass the number of batches taken from it in this pass.
        """
        if consumed is not None and not 0 <= consumed <= self._yielded:
            raise ValueError(f"consumed is {consumed}, but this pass has yielded {self._yielded} batches")
        epoch, offset = self._last_pass
        offset += self._yielded if consumed is None else consumed
        if offset and offset == len(self._batches(epoch)):
            epoch, offset = epoch + 1, 0
        return {"epoch": epoch, "offset": offset, "identity": self._identity}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["identity"] != self._identity:
            raise ValueError("this state was saved by a sampler with other data or settings")
        self._move_to(state["epoch"], state["offset"])

    def _move_to(self, epoch: int, offset: int) -> None:
        self._next_pass = self._last_pass = (epoch, offset)
        self._yielded = 0

    def _batches(self, epoch: int) -> Batches:
        if self._cached is None or self._cached[0] != epoch:
            self._cached = (
                epoch,
                self._epochs.batches(epoch, shuffle=self._shuffle, drop_last=self._drop_last),
            )
        return self._cached[1]
