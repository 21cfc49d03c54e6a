"""Ulysses sequence parallelism (arxiv.org/abs/2309.14509): trade tokens for heads around attention.

Tokens and heads are padded to a multiple of the group's size, so any number of either will do. That costs no time,
since the device with the most work would have just as much under an uneven split.
"""

from typing import Any

import torch
import torch.distributed
from torch import Tensor
from torch.nn import functional

from pipeline_lib.parallel.worker import COLLECTIVE_TIMEOUT

_groups: dict[int, Any] = {}  # by size, since an operator takes only plain values


@torch.library.custom_op("reelmill::exchange", mutates_args=())
def _exchange(parts: Tensor) -> Tensor:
    """Send `parts[i]` to the group's device i. As an operator it can stand inside a compiled block."""
    received = parts.new_empty(parts.shape)
    torch.distributed.all_to_all_single(received, parts.contiguous(), group=_groups[len(parts)])
    return received


def _exchange_back(context: object, gradient: Tensor) -> Tensor:
    return _exchange(gradient)


_exchange.register_fake(lambda parts: parts.new_empty(parts.shape))
_exchange.register_autograd(_exchange_back)


class Ulysses:
    """A `SequenceGroup` of `size` neighbouring ranks. Every rank must make one at the same time."""

    def __init__(self, size: int) -> None:
        _groups[size], _ = torch.distributed.new_subgroups(size, timeout=COLLECTIVE_TIMEOUT)
        self._size, self._place = size, torch.distributed.get_rank() % size

    def warm_up(self, device: torch.device) -> None:
        """Have NCCL take the memory for this group now, before the memory plan is made."""
        _exchange(torch.zeros(self._size, 1, device=device))

    def split(self, whole_bn: Tensor) -> Tensor:
        # A view would keep all tokens in memory, and its offset would cost another compile.
        return self._parts(whole_bn, dim=1)[self._place].clone(memory_format=torch.contiguous_format)

    def gather(self, part_bn: Tensor, tokens: int) -> Tensor:
        # Each device goes on to compute the same loss, so gradients come back `size` times over.
        # The trainer divides the loss by `size` to make up for it.
        return self._joined(_exchange(part_bn.expand(self._size, *part_bn.shape)), dim=1, length=tokens)

    def to_heads(self, part_bnhd: Tensor, tokens: int) -> Tensor:
        return self._joined(_exchange(self._parts(part_bnhd, dim=2)), dim=1, length=tokens)

    def to_tokens(self, whole_bnhd: Tensor, heads: int) -> Tensor:
        return self._joined(_exchange(self._parts(whole_bnhd, dim=1)), dim=2, length=heads)

    def _parts(self, tensor: Tensor, dim: int) -> Tensor:
        """Cut along `dim` into equal parts, which a new first dimension counts."""
        length = tensor.shape[dim]
        each = (length + self._size - 1) // self._size
        padded = functional.pad(tensor, (0, 0) * (tensor.ndim - dim - 1) + (0, each * self._size - length))
        return padded.unflatten(dim, (self._size, each)).movedim(dim, 0)

    @staticmethod
    def _joined(parts: Tensor, dim: int, length: int) -> Tensor:
        return parts.movedim(0, dim).flatten(dim, dim + 1).narrow(dim, 0, length)
