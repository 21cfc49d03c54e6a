"""Muon: momentum, orthogonalised matrix by matrix. Weights that are no such matrix take AdamW.

It is `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"` (arxiv.org/abs/2502.16982), so one learning rate serves
both. That class needs whole matrices on every rank. Here each matrix has one owner, which orthogonalises it.
"""

import math
from collections.abc import Collection, Iterator
from itertools import groupby
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from pipeline_lib.checkpoint.shard import FlatShard, FlatShards
from pipeline_lib.checkpoint.weights import SavedTensors
from pipeline_lib.config.schema import OptimizerConfig
from pipeline_lib.memory.estimate import MUON_VALUES_AT_ONCE
from pipeline_lib.training.optimizers.adam import Adam
from pipeline_lib.training.optimizers.base import TrainerOptimizer

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_SMALLEST_NORM = 1e-7
_ADAMW_RMS = 0.2  # of a typical AdamW update, in units of the learning rate


def orthogonalise(matrices: Tensor) -> Tensor:
    """[N, rows, columns], with every singular value brought near 1 by Newton-Schulz iteration."""
    a, b, c = _COEFFICIENTS
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=_SMALLEST_NORM)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x.mT if is_tall else x


class Muon(TrainerOptimizer):
    def __init__(
        self,
        masters: FlatShards,
        settings: OptimizerConfig,
        among_ranks: bool,
        matrices: Collection[str],
        dtype: torch.dtype,
    ) -> None:
        """`matrices` names the weights to orthogonalise, in `dtype`. Every rank of the process group takes part."""
        super().__init__(masters, settings)
        self._dtype = dtype
        others = {name: shard for name, shard in self.held.items() if name not in matrices}
        self._adamw = Adam(others, settings.model_copy(update={"name": "adamw"})) if others else None
        chosen = {name: shard for name, shard in masters.items() if name in matrices}
        self._buckets = [_Bucket(owned, among_ranks) for owned in deal(chosen, _world_size())]
        for short, long in (sorted(_matrix_shape(shard)) for shard in chosen.values()):
            self.flops += _ITERATIONS * 2 * short**2 * (2 * long + short)

    def step(self, skip: Tensor) -> None:
        if self._adamw:
            self._adamw.lr = self.lr
            self._adamw.step(skip)
        beta = self.settings.betas[0]
        # A skipped step adds a gradient of zero, forgets nothing, and has a rate of zero.
        new_share = torch.where(skip, 0.0, 1 - beta)
        rate = torch.where(skip, 0.0, self.lr)
        for bucket in self._buckets:
            gradient = bucket.gradient().masked_fill_(skip, 0)
            bucket.momentum.lerp_(gradient, new_share)
            nesterov = gradient.lerp_(bucket.momentum, beta)
            update = bucket.orthogonalised(nesterov.to(self._dtype)).float().mul_(rate)
            weights = [shard.values for shard in bucket.shards.values()]
            if self.settings.weight_decay:
                torch._foreach_mul_(weights, 1 - rate * self.settings.weight_decay)
            torch._foreach_sub_(weights, bucket.by_weight(update))

    def state(self) -> Iterator[tuple[str, FlatShard]]:
        if self._adamw:
            yield from self._adamw.state()
        yield from self._momenta()

    def restore(self, saved: SavedTensors, scalars: dict[str, Any]) -> None:
        if self._adamw:
            self._adamw.updates = self.updates
            self._adamw.restore(saved, scalars)
        saved.fill(dict(self._momenta()))

    def _momenta(self) -> Iterator[tuple[str, FlatShard]]:
        for bucket in self._buckets:
            for (name, shard), values in zip(bucket.shards.items(), bucket.by_weight(bucket.momentum), strict=True):
                if len(values):
                    yield f"{name}/momentum", shard.with_values(values)


def deal(matrices: FlatShards, ranks: int) -> Iterator[list[FlatShards]]:
    """Cut the matrices into buckets, each as a list of what every rank owns.

    They are dealt out in order of size, so that the ranks have like work in each bucket.
    """
    names = sorted(matrices, key=lambda name: (matrices[name].whole_size, matrices[name].shape), reverse=True)
    while names:
        count = ranks * max(1, MUON_VALUES_AT_ONCE // matrices[names[0]].whole_size)
        yield [{name: matrices[name] for name in names[rank:count:ranks]} for rank in range(ranks)]
        names = names[count:]


class _Bucket:
    """Matrices that are exchanged at once. A flat tensor holds this rank's shard of each, owner by owner."""

    def __init__(self, owned: list[FlatShards], is_sharded: bool) -> None:
        self.shards = {name: shard for each in owned for name, shard in each.items()}
        self._rank = torch.distributed.get_rank() if len(owned) > 1 else 0
        self._shapes = [_matrix_shape(shard) for shard in owned[self._rank].values()]
        self._sizes = [len(shard.values) for shard in self.shards.values()]
        self._sizes_by_owner = [sum(len(shard.values) for shard in each.values()) for each in owned]
        self.momentum = next(iter(self.shards.values())).values.new_zeros(sum(self._sizes))
        # Where the plugin shards: [rank][matrix], how many values each rank holds of each that this one owns.
        self._pieces = None
        if is_sharded:
            self._pieces = [[shard.size_on(rank) for shard in owned[self._rank].values()] for rank in range(len(owned))]

    def gradient(self) -> Tensor:
        gradients: list[Any] = [shard.values.grad for shard in self.shards.values()]
        return torch.cat(gradients)

    def by_weight(self, flat: Tensor) -> list[Tensor]:
        return list(flat.split(self._sizes))

    def orthogonalised(self, flat: Tensor) -> Tensor:
        """The updates, laid out as `flat` is."""
        if self._pieces is not None:
            return self._through_owners(flat, self._pieces)
        own = self._own_updates(flat.split(self._sizes_by_owner)[self._rank])
        if len(self._sizes_by_owner) == 1:
            return own
        longest = max(self._sizes_by_owner)
        gathered = list(own.new_empty(len(self._sizes_by_owner), longest))
        torch.distributed.all_gather(gathered, torch.nn.functional.pad(own, (0, longest - len(own))))
        return torch.cat([each[:size] for each, size in zip(gathered, self._sizes_by_owner, strict=True)])

    def _through_owners(self, flat: Tensor, pieces: list[list[int]]) -> Tensor:
        """Send each shard to its matrix's owner, and get its share of the update back."""
        sizes_by_holder = [sum(each) for each in pieces]
        received = flat.new_empty(sum(sizes_by_holder))
        torch.distributed.all_to_all_single(received, flat, sizes_by_holder, self._sizes_by_owner)
        if self._shapes:
            by_matrix = [list(each) for each in zip(*pieces, strict=True)]
            received = _transposed(self._own_updates(_transposed(received, pieces)), by_matrix)
        torch.distributed.all_to_all_single(flat, received, self._sizes_by_owner, sizes_by_holder)
        return flat

    def _own_updates(self, whole: Tensor) -> Tensor:
        """From the matrices that this rank owns, end to end. Those of one shape are orthogonalised as a batch."""
        updates = torch.empty_like(whole)
        start = 0
        for shape, alike in groupby(self._shapes):
            stop = start + len(list(alike)) * math.prod(shape)
            batch = whole[start:stop].view(-1, *shape)
            scale = _ADAMW_RMS * math.sqrt(max(shape))
            updates[start:stop].view_as(batch).copy_(orthogonalise(batch)).mul_(scale)
            start = stop
        return updates


def _matrix_shape(shard: FlatShard) -> tuple[int, int]:
    """A convolution's kernel counts as a matrix with a row for each output channel."""
    return shard.shape[0], math.prod(shard.shape[1:])


def _transposed(flat: Tensor, sizes: list[list[int]]) -> Tensor:
    """`flat` holds a table of pieces of these sizes, row by row. Returns them column by column."""
    pieces = flat.split([size for row in sizes for size in row])
    columns = len(sizes[0])
    return torch.cat([piece for column in range(columns) for piece in pieces[column::columns]])


def _world_size() -> int:
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
