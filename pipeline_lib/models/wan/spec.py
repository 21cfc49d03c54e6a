"""Wan's rules, read from a checkpoint's configs."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pipeline_lib.config.schema import Model
from pipeline_lib.models.loading.components import Component, Components
from pipeline_lib.models.loading.hub import INDEX, Repository
from pipeline_lib.models.spec import ImageInput, LatentSpace, ModelSpec, encoder_size
from pipeline_lib.models.unsupported import unsupported
from pipeline_lib.models.wan.comfyui_check import with_files

BLOCK_LAYERS = (
    *(
        (f"{attention}.{layer}", f"{their_attention}.{their_layer}")
        for attention, their_attention in (("attn1", "self_attn"), ("attn2", "cross_attn"))
        for layer, their_layer in (("to_q", "q"), ("to_k", "k"), ("to_v", "v"), ("to_out.0", "o"))
    ),
    ("ffn.net.0.proj", "ffn.0"),
    ("ffn.net.2", "ffn.2"),
)
_IMAGE_LAYERS = (("attn2.add_k_proj", "cross_attn.k_img"), ("attn2.add_v_proj", "cross_attn.v_img"))
_TEXT_LENGTH = 512  # what the pipeline's call uses; its `encode_prompt` alone defaults to 226
_GUIDANCE = 5.0  # the pipeline's default


def read_wan(repository: Repository, settings: Model, root: Path) -> tuple[ModelSpec, Components]:
    components = {
        role: Component(repository, role) for role in ("vae", "text_encoder", "tokenizer", "transformer", "scheduler")
    }
    boundary, low = repository.read(INDEX).get("boundary_ratio"), settings.expert == "low_noise"
    if boundary is not None:
        experts = components["transformer"], Component(repository, "transformer_2")
        components["transformer"], components["other_expert"] = experts[::-1] if low else experts
        if not 0 < boundary < 1 or not repository.has("transformer_2/config.json"):
            raise unsupported(repository, "has a boundary_ratio, but not the two experts of Wan 2.2 A14B")
    transformer, vae = components["transformer"].config, components["vae"].config
    if transformer.get("_class_name") != "WanTransformer3DModel":
        raise unsupported(repository, f"holds a {transformer.get('_class_name')}")
    if (patch := transformer["patch_size"]) != [1, patch[1], patch[1]]:
        raise unsupported(repository, f"has a patch_size of {patch}, not [1, n, n]")

    spec = spec_of_configs(transformer, vae, components["scheduler"].config)
    spec = replace(spec, knows_first_frame=bool(repository.read(INDEX).get("expand_timesteps")))
    if boundary is not None:
        spec = replace(spec, sigmas=(0.0, boundary) if low else (boundary, 1.0))
    channels = len(spec.latents_mean)
    if transformer["in_channels"] == 2 * channels + spec.temporal_compression and not transformer.get(
        "pos_embed_seq_len"
    ):
        spec = replace(spec, image=ImageInput(padded=True, flag_channels=spec.temporal_compression))
    elif transformer["in_channels"] != channels or transformer.get("image_dim"):
        raise unsupported(repository, "takes other conditions than a text and a first image")
    if transformer.get("image_dim"):
        components |= {role: Component(repository, role) for role in ("image_encoder", "image_processor")}
        spec = _with_features(spec, components["image_encoder"].config, transformer["image_dim"])
    return spec, with_files(components, settings.files, root)


def _with_features(spec: ModelSpec, encoder: dict[str, Any], width: int) -> ModelSpec:
    assert spec.image
    tokens = (encoder["image_size"] // encoder["patch_size"]) ** 2 + 1
    # Its attention takes the last 512 tokens for the text, and the rest for the image.
    image = replace(spec.image, features=(tokens, width))
    return replace(spec, image=image, text_is_fixed=True, block_layers=spec.block_layers + _IMAGE_LAYERS)


def wan_latents(vae: dict[str, Any]) -> LatentSpace:
    stride = 2 ** sum(vae["temperal_downsample"])
    widths, shrinks = (
        [vae["base_dim"] * each for each in vae["dim_mult"]],
        [4 + 4 * each for each in vae["temperal_downsample"]],
    )
    return LatentSpace(
        **encoder_size(widths, vae["num_res_blocks"], shrinks, 27, vae.get("patch_size") or 1),
        temporal_compression=stride,
        frame_multiple=stride,
        spatial_compression=2 ** (len(vae["dim_mult"]) - 1) * (vae.get("patch_size") or 1),
        latents_mean=tuple(vae["latents_mean"]),
        latents_std=tuple(vae["latents_std"]),
    )


def spec_of_configs(transformer: dict[str, Any], vae: dict[str, Any], scheduler: dict[str, Any]) -> ModelSpec:
    """As a text-to-video model."""
    width = transformer["num_attention_heads"] * transformer["attention_head_dim"]
    return ModelSpec(
        family="wan",
        **asdict(wan_latents(vae)),
        text_length=_TEXT_LENGTH,
        text_dim=transformer["text_dim"],
        patch=transformer["patch_size"][1],
        layers=transformer["num_layers"],
        width=width,
        other_weights=width * (8 * width + transformer["text_dim"]),
        ffn_dim=transformer["ffn_dim"],
        max_positions=transformer["rope_max_seq_len"],
        block_layers=BLOCK_LAYERS,
        shift=float(scheduler["flow_shift" if "flow_shift" in scheduler else "shift"]),
        guidance=_GUIDANCE,
    )
