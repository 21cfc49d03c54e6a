"""`WanTransformer3DModel` as a `Denoiser`, whole or with a LoRA, and its export."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from diffusers import WanPipeline
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from pipeline_lib.config.schema import Lora
from pipeline_lib.models.protocols import Denoiser, Predict
from pipeline_lib.models.wan.tuned_blocks import CompiledBlocks

LORA_FILE = "pytorch_lora_weights.safetensors"


class _Module(nn.Module):
    def __init__(self, transformer: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.transformer, self._dtype = transformer, dtype

    def forward(self, noisy: Tensor, timestep: Tensor, text: Tensor) -> Tensor:
        with torch.autocast(noisy.device.type, self._dtype, enabled=self._dtype != torch.float32):
            return self.transformer(noisy.to(self._dtype), timestep, text.to(self._dtype)).sample.float()


class WanDenoiser:
    def __init__(self, transformer: Any, device: torch.device, dtype: torch.dtype, lora: Lora | None) -> None:
        """A LoRA's first weights come from torch's global CPU generator."""
        transformer.requires_grad_(lora is None)
        if lora:
            _add_lora(transformer, lora)
        # Wan keeps this in fp32, which autocast would undo.
        embedder = transformer.condition_embedder.time_embedder
        embedder.forward = torch.autocast(device.type, enabled=False)(embedder.forward)
        self.transformer = transformer
        self.module: nn.Module = _Module(transformer, dtype).to(device)
        self.blocks: CompiledBlocks | None = None

    def trainable(self) -> dict[str, nn.Parameter]:
        named = self.transformer.named_parameters()
        return {name.replace(".default.", "."): parameter for name, parameter in named if parameter.requires_grad}

    def tune(self, *, compiled: bool, checkpointed: bool) -> None:
        self.blocks = CompiledBlocks(checkpointed) if compiled else None
        if compiled or checkpointed:
            self.transformer.enable_gradient_checkpointing(self.blocks)
        else:
            self.transformer.disable_gradient_checkpointing()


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
