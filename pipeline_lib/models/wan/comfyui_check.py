"""The single files that ComfyUI uses, checked against the configs before anything is loaded."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline_lib.errors import KeyProblem, ReelmillError
from pipeline_lib.fileio import user_path
from pipeline_lib.models.loading.components import Component, Components, Header

if TYPE_CHECKING:
    from pipeline_lib.config.schema import Files

SCALES = ("scale_weight", "weight_scale")  # beside a `weight`, in ComfyUI's older and newer format
# In Wan's names and in diffusers'.
_TOP_LAYERS = (
    *("blocks", "patch_embedding", "text_embedding", "time_embedding", "time_projection", "img_emb", "head"),
    *("condition_embedder", "proj_out", "scale_shift_table", "scaled_fp8", "model_type"),
)
_BLOCK_LAYERS = (
    "self_attn",
    "cross_attn",
    "ffn",
    "norm3",
    "modulation",
    "attn1",
    "attn2",
    "norm2",
    "scale_shift_table",
)
_FLOATS = ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2")
# How each component's keys begin in an all-in-one checkpoint, or in a file that was cut from one.
_PREFIXES = {
    "transformer": re.compile(r"(model\.)?diffusion_model\.|(pipe\.)?dit\."),
    "vae": re.compile(r"(vae|first_stage_model)\."),
    "text_encoder": re.compile(r"(text_encoders\.\w+|umt5xxl)\.(transformer\.)?"),
    "image_encoder": re.compile(r"(clip_vision\.)?vision_model\.|clip_vision\.|(?=visual_projection\.)"),
}


def with_files(components: Components, files: "Files", root: Path) -> Components:
    given = files.model_dump(exclude_none=True)
    components = {
        name: replace(component, file=user_path(given[component.role], root)) if component.role in given else component
        for name, component in components.items()
    }
    for component in components.values():
        if component.file:
            try:
                _check(component, component.file, Header.read(component.file))
            except ReelmillError as error:
                raise KeyProblem(component.key, str(error)) from error
    return components


def keys_of_component(role: str, keys: Iterable[str]) -> dict[str, str]:
    """A file's keys by their names without a prefix, leaving out those of a checkpoint's other components."""
    own_prefix = _PREFIXES[role.removesuffix("_2")]
    found = {}
    for key in keys:
        if match := own_prefix.match(key):
            name = key[match.end() :]
        elif any(prefix.match(key) for prefix in _PREFIXES.values()):
            continue
        else:
            name = key
        found[name.removeprefix("model.")] = key  # Some trainers save the module that wraps the model.
    return found


def _check(component: Component, file: Path, header: Header) -> None:
    keys = keys_of_component(component.role, header.shapes)
    for name in keys.values():
        dtype = header.dtypes[name]
        if name.endswith(".weight") and dtype not in _FLOATS:
            raise ReelmillError(f"{file} is quantised to integers ({name} is {dtype}). Give an fp8, fp16 or bf16 file")
        stem = name.removesuffix("weight")
        for scale in (
            header.shapes[stem + each] for each in SCALES if name.endswith(".weight") and stem + each in header.shapes
        ):
            if math.prod(scale) != 1 and scale not in (header.shapes[name][:1], (*header.shapes[name][:1], 1)):
                raise ReelmillError(f"{file} scales {name} block by block. Give an fp16, bf16 or plain scaled fp8 file")
    landmarks, expected = _landmark(component.role, component.config)
    found = [header.shapes[keys[name]] for name in landmarks if name in keys]
    if not found:
        raise ReelmillError(f"{file} holds no {component.role} of Wan: it has no {landmarks[0]}. Give another file")
    if found[0][: len(expected)] != expected:
        cause = f"its {landmarks[0]} is {list(found[0])}, where that model's begins {list(expected)}"
        raise ReelmillError(
            f"{file} is not of {component.repository.name}: {cause}. Give a matching file or model.name"
        )
    if component.role.startswith("transformer") and (cause := _foreign_layers(keys, component.config)):
        raise ReelmillError(
            f"{file} is not of {component.repository.name}: {cause}. Give a matching file or model.name"
        )


def _foreign_layers(tensor_names: Collection[str], config: dict[str, Any]) -> str:
    """How a file's layers differ from the config's, or "". Variants such as VACE have the same width, and more layers.

    The loader checks each tensor again.
    """
    names = [name.split(".") for name in tensor_names]
    has_image = any(name[0] == "img_emb" or "image_embedder" in name for name in names)
    if other := [
        name
        for name in names
        if name[0] not in _TOP_LAYERS or (name[0] == "blocks" and name[2:3] and name[2] not in _BLOCK_LAYERS)
    ]:
        return f"it has {'.'.join(other[0])}, for which that model has no place"
    if (blocks := len({tuple(name[:2]) for name in names if name[0] == "blocks"})) != config["num_layers"]:
        return f"it has {blocks} blocks, not {config['num_layers']}"
    if has_image == bool(config.get("image_dim")):
        return ""
    return "it takes CLIP features" if has_image else "it takes no CLIP features"


def _landmark(role: str, config: dict[str, Any]) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """The names of a tensor that tells the variants apart, and how its shape begins."""
    if role == "vae":
        width = (config.get("decoder_base_dim") or config["base_dim"]) * config["dim_mult"][-1]
        return ("decoder.conv1.weight", "decoder.conv_in.weight"), (width, config["z_dim"])
    if role == "text_encoder":
        names = "shared.weight", "encoder.embed_tokens.weight", "token_embedding.weight"
        return names, (config["vocab_size"], config["d_model"])
    if role == "image_encoder":
        return ("embeddings.patch_embedding.weight",), (config["hidden_size"],)
    width = config["num_attention_heads"] * config["attention_head_dim"]
    return ("patch_embedding.weight",), (width, config["in_channels"])
