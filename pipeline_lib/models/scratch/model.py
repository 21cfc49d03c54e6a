"""Models that are trained from scratch, and the built-in text encoder."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanTransformer3DModel
from torch import Tensor
from transformers import CLIPTextModel, T5EncoderModel, UMT5EncoderModel

from pipeline_lib.config.schema import Lora
from pipeline_lib.models.cogvideox.vae import CogVideoXVAE
from pipeline_lib.models.diffusers_family import DiffusersFamily
from pipeline_lib.models.noise_schedule import FlowMatching
from pipeline_lib.models.optimizations.policy import ON_DEVICE, WeightPlacement
from pipeline_lib.models.protocols import VAE, Denoiser, LoraSettings, TextEncoder
from pipeline_lib.models.scratch.spec import TEXT_DIM, words_of
from pipeline_lib.models.scratch.vae import DctVAE, ImageVAE
from pipeline_lib.models.wan.model import WanDenoiser
from pipeline_lib.models.wan.vae import WanVAE

_PLACE_WEIGHT = 0.3


class WordEncoder:
    def __init__(self, length: int) -> None:
        self._length = length

    def cuts(self, caption: str) -> bool:
        return len(words_of(caption)) > self._length

    def encode(self, caption: str) -> Tensor:
        words = words_of(caption)[: self._length]
        vectors = [_vector(word) + _PLACE_WEIGHT * _vector(f"#{place}") for place, word in enumerate(words)]
        return torch.from_numpy(np.array(vectors, np.float32).reshape(-1, TEXT_DIM))


def _vector(token: str) -> np.ndarray:
    key = int.from_bytes(hashlib.sha256(token.encode()).digest()[:16])
    return np.random.Generator(np.random.Philox(key=key)).standard_normal(TEXT_DIM)


_TIME_FEATURES = 64
_BUILTIN_SAMPLING_SHIFT = 5.0
_CODECS: dict[str, Callable[[Any], VAE]] = {
    "AutoencoderKL": ImageVAE,
    "AutoencoderKLWan": WanVAE,
    "AutoencoderKLCogVideoX": CogVideoXVAE,
}
_TEXT_MODELS = {"t5": T5EncoderModel, "umt5": UMT5EncoderModel, "clip": CLIPTextModel, "clip_text_model": CLIPTextModel}


class ScratchFamily(DiffusersFamily):
    transformer_class, denoiser_class = WanTransformer3DModel, WanDenoiser
    noise_schedule, stock_classes = FlowMatching(), None

    def vae(self, device: torch.device, dtype: torch.dtype) -> VAE:
        if "vae" not in self._components:
            return DctVAE(device)
        kind = self._components["vae"].config["_class_name"]
        return _CODECS[kind](self._load(getattr(diffusers, kind), "vae", dtype).to(device))

    def text_encoder(self, device: torch.device, dtype: torch.dtype) -> TextEncoder:
        if "text_encoder" not in self._components:
            return WordEncoder(self._spec.text_length)
        return self._text_encoder(_TEXT_MODELS[self._components["text_encoder"].config["model_type"]], device, dtype)

    def denoiser(
        self,
        device: torch.device,
        dtype: torch.dtype,
        lora: LoraSettings | None,
        seed: int,
        placement: WeightPlacement = ON_DEVICE,
    ) -> WanDenoiser:
        size, spec = self._settings.scratch, self._spec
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
                num_layers=min(size.layers, self._blank_layers or size.layers),
                rope_max_seq_len=spec.max_positions,
            )
        # Untrained, it then predicts zero, so the base loss is the same for every seed.
        torch.nn.init.zeros_(transformer.proj_out.weight)
        torch.nn.init.zeros_(transformer.proj_out.bias)
        return WanDenoiser(transformer, device, dtype, lora)

    def scheduler(self) -> Any:
        shift = self._spec.shift if "vae" in self._components else _BUILTIN_SAMPLING_SHIFT
        return FlowMatchEulerDiscreteScheduler(shift=shift)

    def export(self, denoiser: Denoiser, lora: Lora | None, folder: Path) -> None:
        """With its VAE and text model, so that the folder needs nothing else."""
        super().export(denoiser, lora, folder)
        for role, component in self._components.items():
            (folder / role).mkdir()
            for path in component.files():
                shutil.copyfile(path, folder / role / path.name)
