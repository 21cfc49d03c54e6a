"""Wan's rules, read from a checkpoint's configs."""

from pathlib import Path
from typing import Any

from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import read_json
from pipeline_lib.models.spec import ModelSpec

BLOCK_LAYERS = (
    *(f"{attention}.{layer}" for attention in ("attn1", "attn2") for layer in ("to_q", "to_k", "to_v", "to_out.0")),
    "ffn.net.0.proj",
    "ffn.net.2",
)
_TEXT_LENGTH = 512  # what the pipeline's call uses; its `encode_prompt` alone defaults to 226
_GUIDANCE = 5.0  # the pipeline's default


def wan_spec(folder: Path) -> ModelSpec:
    index = read_json(folder / "model_index.json")
    transformer, vae = read_json(folder / "transformer/config.json"), read_json(folder / "vae/config.json")
    if index.get("boundary_ratio") is not None or index.get("expand_timesteps") or vae.get("is_residual"):
        raise ReelmillError(f"{folder} holds Wan 2.2. Of Wan, 2.1 text-to-video is supported")
    if transformer["in_channels"] != vae["z_dim"] or transformer.get("image_dim") or vae.get("patch_size"):
        raise ReelmillError(f"the transformer in {folder} takes more than its VAE's latents. Use a text-to-video one")
    return spec_of_configs(transformer, vae, read_json(folder / "scheduler/scheduler_config.json"))


def spec_of_configs(transformer: dict[str, Any], vae: dict[str, Any], scheduler: dict[str, Any]) -> ModelSpec:
    patch_frames, patch, patch_width = transformer["patch_size"]
    if patch_frames != 1 or patch != patch_width:
        raise ReelmillError(f"the transformer's patch_size is {transformer['patch_size']}, and must be [1, n, n]")
    return ModelSpec(
        family="wan",
        frame_stride=2 ** sum(vae["temperal_downsample"]),
        pixel_stride=2 ** (len(vae["dim_mult"]) - 1),
        latents_mean=tuple(vae["latents_mean"]),
        latents_std=tuple(vae["latents_std"]),
        text_length=_TEXT_LENGTH,
        text_dim=transformer["text_dim"],
        patch=patch,
        layers=transformer["num_layers"],
        width=transformer["num_attention_heads"] * transformer["attention_head_dim"],
        ffn_dim=transformer["ffn_dim"],
        max_positions=transformer["rope_max_seq_len"],
        block_layers=BLOCK_LAYERS,
        shift=float(scheduler["flow_shift" if "flow_shift" in scheduler else "shift"]),
        guidance=_GUIDANCE,
    )
