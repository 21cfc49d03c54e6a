"""What is timed: the published configs, and two smaller sizes of them."""

from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import torch
from diffusers import (
    AutoencoderKL,
    AutoencoderKLCogVideoX,
    AutoencoderKLLTX2Audio,
    AutoencoderKLLTX2Video,
    AutoencoderKLWan,
    CogVideoXTransformer3DModel,
    LTX2VideoTransformer3DModel,
    WanTransformer3DModel,
)

from pipeline_lib.models.cogvideox.model import CogVideoXDenoiser
from pipeline_lib.models.cogvideox.spec import CogVideoXSpec
from pipeline_lib.models.cogvideox.vae import CogVideoXVAE
from pipeline_lib.models.denoiser import Denoiser
from pipeline_lib.models.inputs import ModelInputs, Prediction
from pipeline_lib.models.loading.weights import assemble, random_source
from pipeline_lib.models.ltx2.denoiser import LTX2Denoiser
from pipeline_lib.models.ltx2.spec import LTX2Spec
from pipeline_lib.models.ltx2.vae import LTX2VAE
from pipeline_lib.models.optimizations.policy import ON_DEVICE, WeightPlacement
from pipeline_lib.models.scratch.vae import ImageVAE
from pipeline_lib.models.spec import PROMPT_EMBEDS, ModelSpec
from pipeline_lib.models.vae import DiffusersVAE
from pipeline_lib.models.wan.model import WanDenoiser
from pipeline_lib.models.wan.spec import WanSpec
from pipeline_lib.models.wan.vae import WanVAE

Shape = tuple[int, int, int]
"""Frames, height and width, in pixels."""


class Size(Enum):
    PUBLISHED = "published configs"
    REDUCED = "real widths with fewer pixels and blocks"  # for a CPU. Narrower models would give other ratios.
    TINY = "toy sizes"  # to rehearse with


@dataclass(frozen=True)
class BenchLora:
    rank: int
    alpha: float
    targets: tuple[str, ...] = ("to_q", "to_k", "to_v", "to_out.0")


@dataclass(frozen=True)
class Case:
    name: str
    kind: Any
    config: dict[str, Any]
    shapes: tuple[Shape, ...]

    def model(self, device: torch.device, dtype: torch.dtype, placement: WeightPlacement = ON_DEVICE) -> Any:
        """The model, with the same random weights each time."""
        return assemble(random_source(self.kind, self.config, device), dtype, device, placement)

    def work(self, what: str, shape: Shape) -> str:
        return f"{self.name} {what}, {'×'.join(map(str, shape))}"


@dataclass(frozen=True)
class VaeCase(Case):
    vae_class: type[DiffusersVAE]


@dataclass(frozen=True)
class StepCase(Case):
    denoiser: type[Denoiser]
    lora: BenchLora = BenchLora(32, 32)

    @property
    def spec(self) -> ModelSpec:
        """A spec that is complete enough for shapes, FLOPs and activations."""
        config = self.config
        is_wan = self.kind is WanTransformer3DModel
        width = config["num_attention_heads"] * config["attention_head_dim"]
        spec_class = WanSpec if is_wan else CogVideoXSpec
        return spec_class(
            family=self.name,
            temporal_compression=4,
            frame_multiple=4,
            spatial_compression=8,
            latents_mean=(0.0,) * 16,
            latents_std=(1.0,) * 16,
            text_length=512 if is_wan else 226,
            text_dim=config["text_dim" if is_wan else "text_embed_dim"],
            patch=2,
            layers=config["num_layers"],
            width=width,
            ffn_dim=config.get("ffn_dim", 4 * width),
            shift=1,
            guidance=1,
        )

    def stock_prediction(self, model: Any, inputs: ModelInputs, dtype: torch.dtype) -> Prediction:
        """Of diffusers' transformer, called as its pipeline calls it."""
        noisy = inputs.latents.to(dtype)
        text = inputs.text[PROMPT_EMBEDS].values.to(dtype)
        if self.kind is CogVideoXTransformer3DModel:
            return {"video": model(noisy.transpose(1, 2), text, inputs.timestep).sample.transpose(1, 2).float()}
        return {"video": model(noisy, inputs.timestep, text).sample.float()}


@dataclass(frozen=True)
class LTX2StepCase(StepCase):
    @property
    def spec(self) -> ModelSpec:
        with torch.device("meta"):
            models = self.kind(**self.config), AutoencoderKLLTX2Video(), AutoencoderKLLTX2Audio()
        transformer, vae, audio_vae = (dict(each.config) for each in models)
        return LTX2Spec.of_configs(transformer, vae, audio_vae, scheduler={})

    def stock_prediction(self, model: Any, inputs: ModelInputs, dtype: torch.dtype) -> Prediction:
        assert inputs.audio is not None
        frames, height, width = inputs.latents.shape[2:]
        video, audio = model(
            inputs.latents.flatten(2).mT.to(dtype),
            inputs.audio.mT.to(dtype),
            *(each.values.to(dtype) for each in inputs.text.values()),
            timestep=inputs.timestep,
            sigma=inputs.timestep,
            num_frames=frames,
            height=height,
            width=width,
            fps=inputs.fps,
            audio_num_frames=inputs.audio.shape[2],
            use_cross_timestep=True,
            return_dict=False,
        )
        return {"video": video.mT.reshape(inputs.latents.shape).float(), "audio": audio.mT.float()}


def _sizes(layers: int, heads: int, head_dim: int, **others: int) -> dict[str, int]:
    return {"num_layers": layers, "num_attention_heads": heads, "attention_head_dim": head_dim, **others}


_WAN_22 = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "z_dim": 48, "base_dim": 160}
_IMAGE = {
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "block_out_channels": [128, 256, 512, 512],
    "layers_per_block": 2,
}
_WAN_1_3B = _sizes(30, 12, 128, ffn_dim=8960, text_dim=4096)
_WAN_14B = _sizes(40, 40, 128, ffn_dim=13824, text_dim=4096)
_COGVIDEOX_2B = _sizes(30, 30, 64, text_embed_dim=4096)
_LTX_2_3 = _sizes(48, 32, 128) | {
    "rope_type": "split",
    "use_prompt_embeddings": False,
    **dict.fromkeys(
        ("gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod", "perturbed_attn"), True
    ),
}
_LTX_TINY = _sizes(4, 2, 16, cross_attention_dim=32, audio_num_attention_heads=2, audio_attention_head_dim=8) | {
    "audio_cross_attention_dim": 16
}
_LTX_VAE_TINY = {
    "latent_channels": 8,
    "block_out_channels": [16, 32, 64, 64],
    "decoder_block_out_channels": [8, 16, 32],
    "layers_per_block": [1] * 5,
}

PUBLISHED: dict[str, Any] = {
    "vae": VaeCase("Wan 2.1", AutoencoderKLWan, {}, ((81, 480, 832),), WanVAE),
    "vae-wan22": VaeCase("Wan 2.2", AutoencoderKLWan, _WAN_22, ((49, 704, 1280),), WanVAE),
    "vae-cogvideox": VaeCase("CogVideoX", AutoencoderKLCogVideoX, {}, ((49, 480, 720),), CogVideoXVAE),
    "vae-ltx": VaeCase("LTX-2", AutoencoderKLLTX2Video, {}, ((73, 480, 832),), LTX2VAE),
    "vae-image": VaeCase("SD", AutoencoderKL, _IMAGE, ((32, 512, 512),), ImageVAE),
    "step": StepCase("Wan", WanTransformer3DModel, _WAN_1_3B, ((17, 480, 832), (81, 480, 832)), WanDenoiser),
    "step-cogvideox": StepCase(
        "CogVideoX", CogVideoXTransformer3DModel, _COGVIDEOX_2B, ((49, 480, 720),), CogVideoXDenoiser
    ),
    # A quarter of its blocks, since the baseline's model is on the card too.
    "step-ltx": LTX2StepCase(
        "LTX-2.3", LTX2VideoTransformer3DModel, _LTX_2_3 | {"num_layers": 12}, ((73, 480, 832),), LTX2Denoiser
    ),
    "memory": StepCase("Wan", WanTransformer3DModel, _WAN_14B, ((33, 480, 832),), WanDenoiser),
}
_CHANGES: dict[Size, dict[str, tuple[dict[str, Any], tuple[Shape, ...]]]] = {
    Size.REDUCED: {
        "vae": ({}, ((9, 64, 64),)),
        "vae-wan22": ({}, ((9, 64, 64),)),
        "vae-cogvideox": ({}, ((9, 48, 48),)),
        "vae-ltx": ({}, ((17, 128, 128),)),
        "vae-image": ({}, ((2, 128, 128),)),
        "step": ({"num_layers": 2}, ((9, 128, 256),)),
        "step-cogvideox": ({"num_layers": 2}, ((9, 128, 192),)),
        "step-ltx": ({"num_layers": 1}, ((25, 320, 448),)),
        "memory": (_WAN_1_3B | {"num_layers": 6}, ((5, 128, 128),)),
    },
    Size.TINY: {
        "vae": ({"base_dim": 8}, ((5, 32, 32),)),
        "vae-wan22": ({"base_dim": 8, "decoder_base_dim": 8}, ((5, 32, 32),)),
        "vae-cogvideox": ({"block_out_channels": [8, 16, 16, 16], "norm_num_groups": 4}, ((5, 32, 32),)),
        "vae-ltx": (_LTX_VAE_TINY, ((9, 64, 64),)),
        "vae-image": ({"block_out_channels": [8, 16, 16, 16], "norm_num_groups": 4}, ((2, 32, 32),)),
        "step": (_sizes(4, 2, 16, ffn_dim=64, text_dim=32), ((5, 32, 32), (9, 32, 64))),
        "step-cogvideox": (_sizes(4, 2, 16, text_embed_dim=32, time_embed_dim=32), ((5, 32, 32),)),
        "step-ltx": (_LTX_TINY, ((9, 64, 64),)),
        "memory": (_sizes(6, 2, 16, ffn_dim=64, text_dim=32), ((5, 32, 32),)),
    },
}


def case_for(part: str, size: Size) -> Any:
    case = PUBLISHED[part]
    if size is Size.PUBLISHED:
        return case
    config, shapes = _CHANGES[size][part]
    return replace(case, config=case.config | config, shapes=shapes)
