"""Load a component of Wan from one of ComfyUI's files.

diffusers' own loader would ignore the scales of an fp8 file, and so give a model that runs but is wrong.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from torch import Tensor

from pipeline_lib.errors import ReelmillError
from pipeline_lib.models.loading.components import Component, Header
from pipeline_lib.models.loading.weights import WeightSource, empty_model, read_weight
from pipeline_lib.models.wan.comfyui_check import SCALES, keys_of_component

Rules = list[tuple[str, Any]]
"""Patterns, each with its replacement, applied in turn."""

_RESIDUAL = {"norm1": "residual.0", "conv1": "residual.2", "norm2": "residual.3", "conv2": "residual.6"}
_EMBEDDINGS = ("shared.weight", "encoder.embed_tokens.weight", "token_embedding.weight")
# Wan's own names, which its ComfyUI wrapper keeps. ComfyUI itself uses those of transformers.
_TEXT_RULES: Rules = [
    (r"^encoder\.final_layer_norm", "norm"),
    (r"^encoder\.block\.", "blocks."),
    (r"layer\.0\.SelfAttention\.relative_attention_bias", "pos_embedding.embedding"),
    (r"layer\.0\.SelfAttention", "attn"),
    (r"layer\.([01])\.layer_norm", lambda match: f"norm{int(match[1]) + 1}"),
    (
        r"layer\.1\.DenseReluDense\.(\w+)",
        lambda match: "ffn." + {"wi_0": "gate.0", "wi_1": "fc1", "wo": "fc2"}[match[1]],
    ),
]


def keys_in_file(role: str, config: dict[str, Any], names: Collection[str], keys: Mapping[str, str]) -> dict[str, str]:
    """For each of a model's tensors that the file has, its key there. `keys` is from `keys_of_component`."""
    if role.startswith("transformer") and not any("condition_embedder" in key for key in keys):
        known = convert_wan_transformer_to_diffusers(dict(keys))
        return {name: known[name] for name in names if name in known}
    rules: Rules = []
    if role == "vae":
        rules = _vae_rules(config)
    elif role == "text_encoder":
        rules = _TEXT_RULES
    found = {}
    for name in names:
        spellings = _EMBEDDINGS if name in _EMBEDDINGS else (name.removeprefix("vision_model."), _renamed(name, rules))
        if key := next((keys[each] for each in spellings if each in keys), None):
            found[name] = key
    return found


def _renamed(name: str, rules: Rules) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def _vae_rules(config: dict[str, Any]) -> Rules:
    """From diffusers' names for the VAE to Wan's. diffusers' own converter knows only the VAE of Wan 2.1."""
    resnets = config["num_res_blocks"]

    def upsample(match: re.Match[str]) -> str:
        stage = int(match[1])
        place = int(match[2] or resnets + 1)
        nested = config.get("is_residual")
        return f"upsamples.{stage}.upsamples.{place}" if nested else f"upsamples.{stage * (resnets + 2) + place}"

    return [
        (r"(?<=\d\.)(norm[12]|conv[12])(?=\.)", lambda match: _RESIDUAL[match[1]]),
        ("conv_shortcut", "shortcut"),
        (r"^post_quant_conv", "conv2"),
        (r"^quant_conv|conv_in", "conv1"),
        ("norm_out", "head.0"),
        ("conv_out", "head.2"),
        (r"mid_block\.resnets\.(\d)", lambda match: f"middle.{2 * int(match[1])}"),
        (r"mid_block\.attentions\.0", "middle.1"),
        (
            r"(down_blocks\.\d+)\.(?:resnets\.(\d+)|downsampler)",
            lambda match: f"{match[1]}.downsamples.{match[2] or resnets}",
        ),
        ("down_blocks", "downsamples"),
        (r"up_blocks\.(\d+)\.(?:resnets\.(\d+)|upsamplers\.0|upsampler)", upsample),
    ]


_UNUSED = ("scaled_fp8", "scale_input", "input_scale", "comfy_quant", "norm_added_q.weight")


def open_single_file(kind: Any, component: Component) -> WeightSource:
    assert component.file
    path = component.file
    config = component.config
    shapes = Header.read(path).shapes
    model = empty_model(kind, config)
    from_diffusers = hasattr(kind, "from_config")
    wanted = {name: tuple(each.shape) for name, each in model.state_dict().items()}
    weights = {
        name: key
        for name, key in keys_of_component(component.role, shapes).items()
        if not name.endswith((*SCALES, *_UNUSED)) and not name.startswith("model_type.")
    }
    keys = keys_in_file(component.role, config, wanted, weights)
    for name, shape in wanted.items():
        if name not in keys:
            raise _misfit(component, f"lacks {name}")
        if shapes[keys[name]] != shape:
            raise _misfit(component, f"has a {keys[name]} of {list(shapes[keys[name]])}, not {list(shape)}")
    # An encoder's file may hold its tokenizer or a projection too.
    if from_diffusers and (others := set(weights.values()) - set(keys.values())):
        raise _misfit(component, f"has {min(others)}, for which that model has no place")

    def read(name: str) -> tuple[Tensor, Tensor | None]:
        stem = keys[name].removesuffix("weight")
        scale = next((read_weight(path, stem + each) for each in SCALES if stem + each in shapes), None)
        return read_weight(path, keys[name]), scale

    return WeightSource(model, read, keys.__getitem__)


def _misfit(component: Component, cause: str) -> ReelmillError:
    fix = f"Give {component.key} a file of that model, or model.name the model that this is a file of."
    return ReelmillError(
        f"{component.file} is not the {component.role} of {component.repository.name}: it {cause}. {fix}"
    )
