"""Run every transformer block through one compiled function, whatever the bucket's shape."""

import functools
from typing import Any

import torch
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from pipeline_lib.models.compiling import Compiler, vary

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

# What diffusers computes, whatever has taken the place of `block.forward`.
stock_block = WanTransformerBlock.forward


def _checkpointed(block: nn.Module, *inputs: Any) -> Tensor:
    return checkpoint(stock_block, block, *inputs, use_reentrant=False, context_fn=_KEEP_ATTENTION)


class CompiledBlocks:
    """Compiles twice in all: for a batch of one, and for any other."""

    def __init__(self, checkpointed: bool) -> None:
        self.compiler = Compiler("the transformer")
        self._run = self.compiler(_checkpointed if checkpointed else stock_block)

    def __call__(
        self, block: nn.Module, hidden: Tensor, text: Tensor, time: Tensor, rotary: tuple[Tensor, Tensor]
    ) -> Tensor:
        if not hidden.requires_grad:  # Under a LoRA the first block would otherwise need its own graph.
            hidden = hidden.detach().requires_grad_()
        vary(hidden, 0, 1)
        for per_sample in (text, time):
            vary(per_sample, 0)
        for table in rotary:
            vary(table, 1)
        return self._run(block, hidden, text, time, rotary)
