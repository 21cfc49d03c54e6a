"""The parts of a Wan checkpoint, each loaded when asked for."""

from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel
from transformers import AutoTokenizer, UMT5EncoderModel

from pipeline_lib.config.schema import Lora
from pipeline_lib.fileio import read_json
from pipeline_lib.models.flow import FlowMatching
from pipeline_lib.models.loading import load_part
from pipeline_lib.models.locate import LocatedModel
from pipeline_lib.models.protocols import Denoiser, Predict
from pipeline_lib.models.wan.codec import WanCodec
from pipeline_lib.models.wan.denoiser import LORA_FILE, WanDenoiser, export_wan, stock_predict
from pipeline_lib.models.wan.text import WanTextEncoder


class WanFamily:
    objective = FlowMatching()

    def __init__(self, model: LocatedModel) -> None:
        assert model.folder is not None
        self._folder, self._spec = model.folder, model.spec

    def codec(self, device: torch.device, dtype: torch.dtype) -> WanCodec:
        return WanCodec(load_part(AutoencoderKLWan, self._folder / "vae", dtype=dtype).to(device))

    def text_encoder(self, device: torch.device, dtype: torch.dtype) -> WanTextEncoder:
        tokenizer = load_part(AutoTokenizer, self._folder / "tokenizer")
        model = load_part(UMT5EncoderModel, self._folder / "text_encoder", dtype=dtype)
        return WanTextEncoder(tokenizer, model.to(device), self._spec.text_length)

    def denoiser(self, device: torch.device, dtype: torch.dtype, lora: Lora | None, seed: int) -> WanDenoiser:
        folder = self._folder / "transformer"
        if device.type == "meta":
            with device:
                transformer = WanTransformer3DModel.from_config(read_json(folder / "config.json")).eval()
        else:
            transformer = load_part(WanTransformer3DModel, folder, dtype=dtype if lora else torch.float32)
        torch.manual_seed(seed)
        return WanDenoiser(transformer, device, dtype, lora)

    def scheduler(self) -> Any:
        config = read_json(self._folder / "scheduler/scheduler_config.json")
        return getattr(diffusers, config["_class_name"]).from_config(config)

    def export(self, denoiser: Denoiser, lora: Lora | None, folder: Path) -> None:
        export_wan(denoiser, lora, folder)

    def load_export(self, folder: Path, is_lora: bool) -> Predict:
        parts: dict[str, Any] = {"text_encoder": None, "tokenizer": None, "vae": None}
        if not is_lora:
            parts["transformer"] = load_part(WanTransformer3DModel, folder / "transformer")
        pipeline = WanPipeline.from_pretrained(self._folder, dtype=torch.float32, **parts)
        if is_lora:
            pipeline.load_lora_weights(folder, weight_name=LORA_FILE)
        return stock_predict(pipeline.transformer)
