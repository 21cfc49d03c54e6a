"""What is timed: the real Wan 2.1 1.3B configs on a GPU, and small ones of the same design on a CPU."""

from dataclasses import dataclass
from typing import Any

import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel

from pipeline_lib.config.schema import Lora
from pipeline_lib.models.spec import ModelSpec
from pipeline_lib.models.wan.spec import spec_of_configs

Shape = tuple[int, int, int]
"""Frames, height and width, in pixels."""


@dataclass(frozen=True)
class Cases:
    vae: dict[str, Any]
    clip: Shape
    transformer: dict[str, Any]
    steps: tuple[Shape, ...]
    lora: Lora


_REAL = Cases(
    vae={},
    clip=(81, 480, 832),
    transformer={"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960},
    steps=((17, 480, 832), (81, 480, 832)),
    lora=Lora(rank=32, alpha=32),
)
_SMALL = Cases(
    vae={"base_dim": 16},
    clip=(17, 128, 128),
    transformer={
        "num_layers": 4,
        "num_attention_heads": 2,
        "attention_head_dim": 64,
        "ffn_dim": 512,
        "text_dim": 128,
    },
    steps=((17, 128, 128), (33, 192, 256)),
    lora=Lora(rank=8, alpha=8),
)


def cases_for(device: torch.device) -> Cases:
    return _REAL if device.type == "cuda" else _SMALL


def real_spec() -> ModelSpec:
    with torch.device("meta"):
        transformer, vae = WanTransformer3DModel(**_REAL.transformer), AutoencoderKLWan(**_REAL.vae)
    return spec_of_configs(transformer.config, vae.config, {"shift": 1})
