"""`WanTransformer3DModel` as a `Denoiser`, whole or with a LoRA, and its export."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import WanPipeline
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pipeline_lib.config.schema import Lora
from pipeline_lib.models.protocols import Denoiser, Predict, SequenceGroup
from pipeline_lib.models.wan.sequence import share_tokens
from pipeline_lib.models.wan.tuned_blocks import CompiledBlocks, stock_block

LORA_FILE = "pytorch_lora_weights.safetensors"


class _Module(nn.Module):
    def __init__(self, transformer: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.transformer, self._dtype = transformer, dtype

    def forward(self, noisy: Tensor, timestep: Tensor, text: Tensor) -> Tensor:
        # Its cache would hold a rounded copy of every weight until the pass ends, even of a sharded model.
        with torch.autocast(noisy.device.type, self._dtype, self._dtype != torch.float32, cache_enabled=False):
            return self.transformer(noisy.to(self._dtype), timestep, text.to(self._dtype)).sample.float()


class WanDenoiser:
    def __init__(self, transformer: Any, device: torch.device, dtype: torch.dtype, lora: Lora | None) -> None:
        """A LoRA's first weights come from torch's global CPU generator."""
        transformer.requires_grad_(lora is None)
        if lora:
            _add_lora(transformer, lora)
        # Wan keeps this in fp32, which autocast would undo.
        embedder = transformer.condition_embedder.time_embedder
        embedder.forward = partial(_without_autocast, embedder.forward)
        self.transformer = transformer
        self.module: nn.Module = _Module(transformer, dtype).to(device)
        self.compiled: CompiledBlocks | None = None
        self._checkpointed = False
        self._group: SequenceGroup | None = None
        # Within `forward`, so that the hooks of a plugin stay outside what is compiled or computed twice.
        for block in transformer.blocks:
            block.forward = partial(self._run_block, block)

    @property
    def blocks(self) -> list[nn.Module]:
        return list(self.transformer.blocks)

    def trainable(self) -> dict[str, nn.Parameter]:
        named = self.transformer.named_parameters()
        return {name.replace(".default.", "."): parameter for name, parameter in named if parameter.requires_grad}

    def tune(self, *, compiled: bool, checkpointed: bool) -> None:
        self.compiled = CompiledBlocks(checkpointed) if compiled else None
        self._checkpointed = checkpointed

    def share_tokens(self, group: SequenceGroup) -> None:
        self._group = group
        share_tokens(self.transformer, group)

    def _run_block(
        self, block: nn.Module, hidden: Tensor, text: Tensor, time: Tensor, rotary: tuple[Tensor, Tensor]
    ) -> Tensor:
        if self._group and block is self.transformer.blocks[0]:
            hidden = self._group.split(hidden)
        if torch.is_grad_enabled() and self.compiled:
            return self.compiled(block, hidden, text, time, rotary)
        if torch.is_grad_enabled() and self._checkpointed:
            return checkpoint(stock_block, block, hidden, text, time, rotary, use_reentrant=False)
        return stock_block(block, hidden, text, time, rotary)


def _without_autocast(forward: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
    with torch.autocast(features.device.type, enabled=False):
        return forward(features)


def _add_lora(transformer: Any, lora: Lora) -> None:
    transformer.add_adapter(LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=list(lora.targets)))
    for layer in transformer.modules():
        if isinstance(layer, LoraLayer):
            # fp32 masters, drawn again because peft rounded them to the base's dtype. Under autocast the
            # products stay in that dtype, so peft need not cast each input up and back.
            layer.lora_A.float()
            layer.lora_B.float()
            layer.reset_lora_parameters("default", True)
            layer.cast_input_dtype_enabled = False


def export_wan(denoiser: Denoiser, lora: Lora | None, folder: Path) -> None:
    assert isinstance(denoiser, WanDenoiser)
    if lora is None:
        transformer = denoiser.transformer
        transformer.register_to_config(_name_or_path="")  # It holds this machine's path.
        transformer.save_pretrained(folder / "transformer")
        return
    # With alpha folded in, a loader that knows nothing of it still gives the trained strength.
    scale = lora.alpha / lora.rank
    weights = {
        name: each.detach() * (scale if ".lora_B." in name else 1) for name, each in denoiser.trainable().items()
    }
    WanPipeline.save_lora_weights(folder, weights, weight_name=LORA_FILE)


def stock_predict(transformer: Callable[..., Any]) -> Predict:
    return lambda noisy, timestep, text: transformer(noisy, timestep, text).sample
