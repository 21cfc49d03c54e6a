"""Run every transformer block through one compiled function, whatever the bucket's shape."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from pipeline_lib.models.attention_backends import preferring
from pipeline_lib.models.compiling import Compiler

# Attention's output is small and dear, so it is kept; the rest of a block is computed again.
_KEEP_ATTENTION = functools.partial(
    create_selective_checkpoint_contexts,
    [
        torch.ops.aten._scaled_dot_product_cudnn_attention.default,
        torch.ops.aten._scaled_dot_product_efficient_attention.default,
        torch.ops.aten._scaled_dot_product_flash_attention.default,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
    ],
)


def run_block(
    stock_block: Callable[..., Any],
    block: nn.Module,
    inputs: tuple[Any, ...],
    backend: str | None,
    recomputes: bool,
    keeps_attention: bool,
) -> Any:
    """The attention back end is set within the block, so that it holds when the backward pass computes it again."""

    def forward(*inputs: Any) -> Any:
        with preferring(backend):
            return stock_block(block, *inputs)

    if not recomputes:
        return forward(*inputs)
    if keeps_attention:
        return checkpoint(forward, *inputs, use_reentrant=False, context_fn=_KEEP_ATTENTION)
    return checkpoint(forward, *inputs, use_reentrant=False)


class CompiledBlocks:
    """Compiles for a batch of one and for any other, for each of the three things that a block may keep.

    All of those again, if frames have timesteps of their own, and for each attention back end that is chosen.
    """

    def __init__(self, stock_block: Callable[..., Any], inductor_options: dict[str, Any]) -> None:
        self.compiler = Compiler("the transformer", inductor_options)
        self._run = functools.partial(self.compiler(run_block), stock_block)

    def __call__(
        self, block: nn.Module, inputs: tuple[Any, ...], backend: str | None, recomputes: bool, keeps_attention: bool
    ) -> Any:
        return self._run(block, inputs, backend, recomputes, keeps_attention)
