"""One process among those that share a piece of work, its process group, and the parallel layout."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed

Item = TypeVar("Item")

# Ranks wait while one loads a model or compiles. A dead rank is noticed by whoever started them, not by this.
COLLECTIVE_TIMEOUT = timedelta(hours=2)
_WARM_UP_SIZES = (1, 2**22)  # in values. NCCL has other algorithms, with buffers of their own, for large messages.


@dataclass(frozen=True)
class ParallelDims:
    """The parallel layout. `sp_size` neighbouring ranks share each sequence, and count as one data-parallel rank."""

    rank: int = 0
    world_size: int = 1
    sp_size: int = 1

    @property
    def dp_rank(self) -> int:
        return self.rank // self.sp_size

    @property
    def dp_size(self) -> int:
        return self.world_size // self.sp_size

    @property
    def leads_sp_group(self) -> bool:
        """Whether it logs and writes for the ranks that share its sequences."""
        return self.rank % self.sp_size == 0

    def share_of(self, items: Sequence[Item], pad: bool) -> Iterator[tuple[Item, bool]]:
        """This data-parallel rank's items, each with whether it counts. With `pad`, one that runs out repeats one."""
        for first in range(0, len(items), self.dp_size):
            if first + self.dp_rank < len(items):
                yield items[first + self.dp_rank], True
            elif pad:
                yield items[first], False


@dataclass(frozen=True)
class Worker:
    rank: int
    world_size: int
    device: torch.device
    rendezvous: str | None = None  # torch's `init_method`; a worker that is alone needs none
    local_world_size: int = 1  # workers on this machine, itself included

    @contextmanager
    def process_group(self) -> Iterator[None]:
        with tempfile.TemporaryDirectory(prefix="reelmill-") as alone:
            torch.distributed.init_process_group(
                "nccl" if self.device.type == "cuda" else "gloo",
                init_method=self.rendezvous or (Path(alone) / "rendezvous").as_uri(),
                rank=self.rank,
                world_size=self.world_size,
                timeout=COLLECTIVE_TIMEOUT,
                device_id=self.device if self.device.type == "cuda" else None,
            )
            try:
                if self.device.type == "cuda":
                    self._warm_up()
                yield
            except BaseException:
                # With others it could wait for ranks that are themselves waiting for this one.
                if self.world_size == 1:
                    torch.distributed.destroy_process_group()
                raise
            torch.distributed.destroy_process_group()

    def _warm_up(self) -> None:
        """NCCL takes memory outside torch's allocator when a collective first runs. The memory plan must see that."""
        for size in _WARM_UP_SIZES:
            part = torch.zeros(math.ceil(size / self.world_size), device=self.device)
            whole = part.repeat(self.world_size)
            torch.distributed.all_reduce(whole)
            torch.distributed.broadcast(whole, 0)
            torch.distributed.all_gather_into_tensor(whole, part)
            torch.distributed.reduce_scatter_tensor(part, whole)
        torch.cuda.synchronize(self.device)

    def all_reduce_sum(self, values: torch.Tensor) -> torch.Tensor:
        """The sum over ranks, in place. Several ranks must be within `process_group`."""
        if self.world_size > 1:
            torch.distributed.all_reduce(values)
        return values

    def all_reduce_min(self, value: float) -> float:
        """The least over ranks. Several ranks must be within `process_group`."""
        if self.world_size == 1:
            return value
        values = torch.tensor(value, dtype=torch.float64, device=self.device)
        torch.distributed.all_reduce(values, torch.distributed.ReduceOp.MIN)
        return values.item()


WorkerFunction = Callable[[Worker, Any], Any]
"""A function at the top of a module, given a worker and its job."""
