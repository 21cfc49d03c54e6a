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
    """`size` neighbouring ranks of the default process group, which hold the same samples and share their tokens.

    Every rank must make one at the same time. A size of 1 needs no process group, and changes nothing. Every method
    is differentiable. `tokens` is always the length of the whole sequence.
    """

    def __init__(self, size: int = 1) -> None:
        world_size = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        if size < 1 or world_size % size:
            raise ValueError(f"the size of Ulysses is {size}, and must divide the number of processes, {world_size}")
        self.size = size
        self._place = 0
        if size > 1:
            _groups[size], _ = torch.distributed.new_subgroups(size, timeout=COLLECTIVE_TIMEOUT)
            self._place = torch.distributed.get_rank() % size

    def warm_up(self, device: torch.device) -> None:
        """Have NCCL take the memory for this group now, before the memory plan is made."""
        _exchange(torch.zeros(self.size, 1, device=device))

    def split(self, whole_bn: Tensor) -> Tensor:
        """This rank's tokens of [B, N, ...]. The last ranks' are padded with zeros, so that all hold equally many."""
        if self.size == 1:
            return whole_bn
        # A view would keep all tokens in memory, and its offset would cost another compile.
        return self._parts(whole_bn, dim=1)[self._place].clone(memory_format=torch.contiguous_format)

    def gather(self, part_bn: Tensor, tokens: int) -> Tensor:
        """The inverse of `split`. Each rank goes on to compute the same loss, which `ParallelModel` counts once."""
        if self.size == 1:
            return part_bn
        return self._joined(_exchange(part_bn.expand(self.size, *part_bn.shape)), dim=1, length=tokens)

    def attention(self, query: Tensor, key: Tensor, value: Tensor, tokens: int, mask: Tensor | None = None) -> Tensor:
        """Self-attention over the whole sequence, for this rank's tokens as [B, heads, n, dim].

        It takes the place of `scaled_dot_product_attention`. `mask` is for the whole sequence, and the same for all
        heads: [B or 1, 1, tokens or 1, tokens].
        """
        if self.size == 1:
            return functional.scaled_dot_product_attention(query, key, value, mask)
        if mask is not None and mask.ndim > 2 and mask.shape[-3] != 1:
            raise ValueError("the mask of Ulysses attention must be the same for all heads")
        if query.shape[2] != (tokens + self.size - 1) // self.size:
            raise ValueError("Ulysses attention takes what `split` gave, and the number of tokens before the split")
        heads = query.shape[1]
        widths = [each.shape[3] for each in (query, key, value)]
        joined = torch.cat([query.type_as(value), key.type_as(value), value], dim=3).transpose(1, 2)
        query, key, value = self.to_heads(joined, tokens).transpose(1, 2).split(widths, dim=3)
        attended = functional.scaled_dot_product_attention(query, key, value, mask)
        return self.to_tokens(attended.transpose(1, 2), heads).transpose(1, 2)

    def to_heads(self, part_bnhd: Tensor, tokens: int) -> Tensor:
        """Some tokens of every head -> every token of some heads."""
        return self._joined(_exchange(self._parts(part_bnhd, dim=2)), dim=1, length=tokens)

    def to_tokens(self, whole_bnhd: Tensor, heads: int) -> Tensor:
        """The inverse of `to_heads`."""
        return self._joined(_exchange(self._parts(whole_bnhd, dim=1)), dim=2, length=heads)

    def _parts(self, tensor: Tensor, dim: int) -> Tensor:
        """Cut along `dim` into equal parts, which a new first dimension counts."""
        length = tensor.shape[dim]
        each = (length + self.size - 1) // self.size
        padded = functional.pad(tensor, (0, 0) * (tensor.ndim - dim - 1) + (0, each * self.size - length))
        return padded.unflatten(dim, (self.size, each)).movedim(dim, 0)

    @staticmethod
    def _joined(parts: Tensor, dim: int, length: int) -> Tensor:
        """The inverse of `_parts`, without the padding."""
        return parts.movedim(0, dim).flatten(dim, dim + 1).narrow(dim, 0, length)
