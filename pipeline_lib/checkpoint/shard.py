"""The part of a tensor that one process holds, in the one form that fits every plugin."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor


@dataclass(frozen=True)
class FlatShard:
    """A contiguous slice of a flattened tensor: all of it, ZeRO's shard without its padding, or FSDP's rows."""

    values: Tensor  # 1-D, and a view of the live tensor, so it may be written to
    start: int
    shape: tuple[int, ...]  # of the whole tensor
    rank_size: int = 0  # where ranks share it out in their order: the values that each gets, until none are left

    @classmethod
    def whole(cls, tensor: Tensor) -> Self:
        return cls(tensor.detach().view(-1), 0, tuple(tensor.shape))

    @property
    def stop(self) -> int:
        return self.start + len(self.values)

    @property
    def whole_size(self) -> int:
        return math.prod(self.shape)

    def size_on(self, rank: int) -> int:
        """How many values that rank's shard has."""
        return max(0, min(self.rank_size, self.whole_size - rank * self.rank_size))

    def with_values(self, values: Tensor) -> Self:
        """The same slice of another tensor of this shape."""
        return replace(self, values=values)


FlatShards = dict[str, FlatShard]
Shapes = Mapping[str, tuple[int, ...]]
