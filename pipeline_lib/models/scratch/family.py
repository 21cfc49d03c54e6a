"""The scratch family's parts."""

from pathlib import Path
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanTransformer3DModel

from pipeline_lib.config.schema import Lora
from pipeline_lib.models.flow import FlowMatching
from pipeline_lib.models.loading import load_part
from pipeline_lib.models.locate import LocatedModel
from pipeline_lib.models.protocols import Denoiser, Predict
from pipeline_lib.models.scratch.codec import DctCodec
from pipeline_lib.models.scratch.text import WordEncoder
from pipeline_lib.models.wan.denoiser import WanDenoiser, export_wan, stock_predict

_TIME_FEATURES = 64
_SAMPLING_SHIFT = 5.0


class ScratchFamily:
    objective = FlowMatching()

    def __init__(self, model: LocatedModel) -> None:
        self._size, self._spec = model.settings.scratch, model.spec

    def codec(self, device: torch.device, dtype: torch.dtype) -> DctCodec:
        return DctCodec(device)

    def text_encoder(self, device: torch.device, dtype: torch.dtype) -> WordEncoder:
        return WordEncoder()

    def denoiser(self, device: torch.device, dtype: torch.dtype, lora: Lora | None, seed: int) -> WanDenoiser:
        size, spec = self._size, self._spec
        torch.manual_seed(seed)
        # Drawn on the CPU, since a GPU's generator gives other numbers.
        with torch.device("meta" if device.type == "meta" else "cpu"):
            transformer = WanTransformer3DModel(
                patch_size=(1, spec.patch, spec.patch),
                num_attention_heads=size.heads,
                attention_head_dim=size.head_dim,
                in_channels=len(spec.latents_mean),
                out_channels=len(spec.latents_mean),
                text_dim=spec.text_dim,
                freq_dim=_TIME_FEATURES,
                ffn_dim=size.ffn_dim,
                num_layers=size.layers,
                rope_max_seq_len=spec.max_positions,
            )
        # Untrained, it then predicts zero, so the base loss is the same for every seed.
        torch.nn.init.zeros_(transformer.proj_out.weight)
        torch.nn.init.zeros_(transformer.proj_out.bias)
        return WanDenoiser(transformer, device, dtype, lora)

    def scheduler(self) -> Any:
        return FlowMatchEulerDiscreteScheduler(shift=_SAMPLING_SHIFT)

    def export(self, denoiser: Denoiser, lora: Lora | None, folder: Path) -> None:
        export_wan(denoiser, lora, folder)

    def load_export(self, folder: Path, is_lora: bool) -> Predict:
        return stock_predict(load_part(WanTransformer3DModel, folder / "transformer"))
