"""The families of models that are trained from scratch, and the built-in text encoder."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from diffusers import WanTransformer3DModel
from torch import Tensor, nn
from transformers import CLIPTextModel, T5EncoderModel, UMT5EncoderModel

from pipeline_lib.config.schema import BUILTIN, BUILTIN_16
from pipeline_lib.models.cogvideox.vae import CogVideoXVAE
from pipeline_lib.models.denoiser import Denoiser
from pipeline_lib.models.diffusers_family import DiffusersFamily
from pipeline_lib.models.family import Family, TextEncoder, flow_scheduler
from pipeline_lib.models.scratch.initialisation import initialise_locally
from pipeline_lib.models.scratch.spec import TEXT_DIM, words_of
from pipeline_lib.models.scratch.vae import DctVAE, ImageVAE, LumaDctVAE
from pipeline_lib.models.spec import PROMPT_EMBEDS, LoraSettings
from pipeline_lib.models.text_encoder import TransformersTextEncoder
from pipeline_lib.models.vae import VAE
from pipeline_lib.models.wan.model import WanDenoiser
from pipeline_lib.models.wan.vae import WanVAE

_POSITION_WEIGHT = 0.3
_TIME_FEATURES = 64
_BUILTIN_INFERENCE_SHIFTS = {BUILTIN: 5.0, BUILTIN_16: 3.5}
_VAES: dict[str, Callable[[Any], VAE]] = {
    "AutoencoderKL": ImageVAE,
    "AutoencoderKLWan": WanVAE,
    "AutoencoderKLCogVideoX": CogVideoXVAE,
}
_TEXT_MODELS = {"t5": T5EncoderModel, "umt5": UMT5EncoderModel, "clip": CLIPTextModel, "clip_text_model": CLIPTextModel}


class ScratchFamily(Family):
    """Loads the VAE and the text encoder that `model.scratch` names. A subclass builds the transformer."""

    def vae(self, device: torch.device, dtype: torch.dtype) -> VAE:
        if "vae" not in self.components:
            return LumaDctVAE(device) if self.settings.scratch.vae == BUILTIN_16 else DctVAE(device)
        kind = self.components["vae"].config["_class_name"]
        return _VAES[kind](self.load_component(getattr(diffusers, kind), "vae", dtype).to(device))

    def text_encoder(self, device: torch.device, dtype: torch.dtype) -> TextEncoder:
        if "text_encoder" not in self.components:
            return WordEncoder(self.spec.text_length)
        kind = _TEXT_MODELS[self.components["text_encoder"].config["model_type"]]
        return TransformersTextEncoder(self, kind, device, dtype)

    def scheduler(self, steps: int, latent_shape: tuple[int, ...], device: torch.device) -> Any:
        shift = _BUILTIN_INFERENCE_SHIFTS.get(self.settings.scratch.vae, self.spec.shift)
        return self.shifted_scheduler(steps, shift, device)

    def shifted_scheduler(self, steps: int, shift: float, device: torch.device) -> Any:
        # With new noise at each step, a small model corrects its own mistakes, and the demo's squares get corners.
        return flow_scheduler(shift, steps, device, stochastic=self.settings.scratch.vae == BUILTIN_16)

    def export(self, denoiser: Denoiser, lora: LoraSettings | None, folder: Path) -> None:
        """With its VAE and text encoder, so that the folder needs nothing else."""
        super().export(denoiser, lora, folder)
        for name, component in self.components.items():
            (folder / name).mkdir()
            for path in component.files():
                shutil.copyfile(path, folder / name / path.name)


class WanScratchFamily(ScratchFamily, DiffusersFamily):
    transformer_class = WanTransformer3DModel
    denoiser_class = WanDenoiser

    def transformer(self) -> nn.Module:
        spec = self.spec
        transformer = WanTransformer3DModel(
            patch_size=(1, spec.patch, spec.patch),
            num_attention_heads=self.settings.scratch.heads,
            attention_head_dim=self.settings.scratch.head_dim,
            in_channels=len(spec.latents_mean),
            out_channels=len(spec.latents_mean),
            text_dim=spec.text_dim,
            freq_dim=_TIME_FEATURES,
            ffn_dim=spec.ffn_dim,
            num_layers=spec.layers,
            rope_max_seq_len=spec.max_positions,
        )
        if self.settings.scratch.init == "local" and not transformer.proj_out.weight.is_meta:
            initialise_locally(transformer)
        # Untrained, it then predicts zero, so the base loss is the same for every seed.
        nn.init.zeros_(transformer.proj_out.weight)
        nn.init.zeros_(transformer.proj_out.bias)
        return transformer


class WordEncoder:
    """A text encoder with no weights: a fixed random vector for each word, plus one for its position."""

    def __init__(self, length: int) -> None:
        self._length = length

    def truncates(self, caption: str) -> bool:
        return len(words_of(caption)) > self._length

    def encode(self, caption: str) -> dict[str, Tensor]:
        words = words_of(caption)[: self._length]
        vectors = [_vector(word) + _POSITION_WEIGHT * _vector(f"#{position}") for position, word in enumerate(words)]
        return {PROMPT_EMBEDS: torch.from_numpy(np.array(vectors, np.float32).reshape(-1, TEXT_DIM))}


def _vector(token: str) -> np.ndarray:
    key = int.from_bytes(hashlib.sha256(token.encode()).digest()[:16])
    return np.random.Generator(np.random.Philox(key=key)).standard_normal(TEXT_DIM)
