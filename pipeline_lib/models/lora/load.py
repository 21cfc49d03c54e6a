"""Read a LoRA file from any trainer. Which layers it adapts, and how strongly, is known from its header, without torch.

The forms are those of diffusers and peft, of ComfyUI, of DiffSynth, and of kohya's trainers and OneTrainer, which
write `_` for every dot.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from pipeline_lib.checkpoint.init_from import peft_config_of
from pipeline_lib.config.schema import Train
from pipeline_lib.errors import Problem, ReelmillError
from pipeline_lib.models.loading.components import Header
from pipeline_lib.models.spec import LoraSettings, ModelSpec, is_targeted

if TYPE_CHECKING:
    from pipeline_lib.checkpoint.shard import FlatShards

_KEY = re.compile(
    r"(?:(?:base_model\.model|model|transformer|diffusion_model|pipe|dit|unet)\.|lora_(?:unet|transformer)_+)*"
    r"(?P<layer>.+?)\."
    r"(?:(?P<matrix>lora[._](?:A|B|down|up))(?:\.\w+)?\.weight|alpha)"
)
_INIT_FROM = ("train", "init_from")


@dataclass(frozen=True)
class LoraLayer:
    """One layer's adapter: the keys of its tensors in the file."""

    down: str
    up: str
    alpha: str | None
    rank: int
    scale: float  # of up × down, unless there is an `alpha`


def read_adapters(path: Path, spec: ModelSpec) -> dict[str, LoraLayer]:
    """A file's adapters, by the layers' names in diffusers. Raises rather than leave out anything that it holds."""
    header = Header.read(path)
    layers = {name.replace(".", "_"): ours for ours, theirs in spec.lora_layers.items() for name in (ours, theirs)}
    keys: dict[str, dict[str, str]] = {}
    for key in header.shapes:
        if not (match := _KEY.fullmatch(key)):
            raise ReelmillError(
                f"{path} is not a plain LoRA: it holds {key}. DoRA, LoKr and full weights cannot be taken"
            )
        if not (layer := layers.get(match["layer"].replace(".", "_"))):
            cause = (
                f"{path} adapts {match['layer']}, which is no attention or feed-forward layer of this model's blocks"
            )
            raise ReelmillError(f"{cause}. Give a LoRA of model.name")
        if not match["matrix"]:
            kind = "alpha"
        elif match["matrix"].endswith(("A", "down")):
            kind = "down"
        else:
            kind = "up"
        if (first := keys.setdefault(layer, {}).setdefault(kind, key)) != key:
            raise ReelmillError(f"{path} adapts {layer} twice, as {first} and {key}. Give a file of one LoRA")
    if not keys:
        raise ReelmillError(f"{path} holds no tensors. Give another file")
    config = _config(path, header)
    sizes = {each.name: (each.in_features, each.out_features) for each in spec.all_linears()}
    adapters = {}
    for layer, found in keys.items():
        down, up = (header.shapes.get(found.get(kind, ""), ()) for kind in ("down", "up"))
        if len(down) != 2 or len(up) != 2 or not 0 < down[0] == up[1] or (down[1], up[0]) != sizes[layer]:
            cause = f"its matrices for {layer} are {list(down)} and {list(up)}, and the model is {spec.width} wide"
            raise ReelmillError(f"{path} does not fit: {cause}. Give a LoRA of model.name")
        adapters[layer] = LoraLayer(
            found["down"], found["up"], found.get("alpha"), down[0], _scale(config, layer, down[0])
        )
    return adapters


def lora_problems(path: Path, train: Train, spec: ModelSpec) -> Iterator[Problem]:
    try:
        adapters = read_adapters(path, spec)
    except ReelmillError as error:
        yield Problem(_INIT_FROM, str(error))
        return
    if train.method != "lora":
        yield Problem(("train", "method"), "train.init_from is a LoRA. Nearest valid: lora")
        return
    if (rank := max(each.rank for each in adapters.values())) > train.lora.rank:
        yield Problem(("train", "lora", "rank"), f"is below that of train.init_from. Nearest valid: {rank}")
    if lacking := [layer for layer in adapters if not is_targeted(layer, train.lora.targets)]:
        targets = [*train.lora.targets, *sorted({layer.split(".", 2)[2] for layer in lacking})]
        message = f"leaves out layers that train.init_from adapts. Nearest valid: [{', '.join(targets)}]"
        yield Problem(("train", "lora", "targets"), message)


def _config(path: Path, header: Header) -> dict[str, Any]:
    """peft's settings, where diffusers, finetrainers or peft itself left them."""
    text: str | bytes | None = header.metadata.get("lora_adapter_metadata") or header.metadata.get("lora_config")
    if not text and (beside := peft_config_of(path)):
        text = beside.read_bytes()
    try:
        config = {key.removeprefix("transformer."): value for key, value in json.loads(text or "{}").items()}
        _scale(config, "", 1)
    except (ValueError, AttributeError, TypeError, re.error) as error:
        raise ReelmillError(f"the LoRA settings of {path} cannot be read ({error}). Export it again") from error
    return config


def _scale(config: dict[str, Any], layer: str, rank: int) -> float:
    own = [
        alpha for ending, alpha in (config.get("alpha_pattern") or {}).items() if re.search(rf"(^|\.){ending}$", layer)
    ]
    alpha = own[0] if own else config.get("lora_alpha")
    if alpha is None:
        return 1.0
    return float(alpha) / (math.sqrt(rank) if config.get("use_rslora") else rank)


def fill_from_lora_file(shards: "FlatShards", path: Path, lora: LoraSettings, spec: ModelSpec) -> None:
    """Load a LoRA file into the shards, at strength 1. Layers and ranks that it lacks keep their fresh weights."""
    with safe_open(path, "pt") as file:
        for layer, adapter in read_adapters(path, spec).items():
            down = file.get_tensor(adapter.down).float()
            up = file.get_tensor(adapter.up).float()
            scale = float(file.get_tensor(adapter.alpha)) / adapter.rank if adapter.alpha else adapter.scale
            into_down = shards[f"{layer}.lora_A.weight"]
            into_up = shards[f"{layer}.lora_B.weight"]
            if not (down.isfinite().all() and up.isfinite().all()):
                raise ReelmillError(f"{path} (train.init_from) has weights that are not finite. Give another file.")
            # Flattened, its rows are the first of ours.
            rows = down.flatten()[into_down.start : into_down.stop]
            into_down.values[: len(rows)] = rows
            columns = up.new_zeros(into_up.shape)
            columns[:, : adapter.rank] = up * (scale / (lora.alpha / lora.rank))
            into_up.values.copy_(columns.flatten()[into_up.start : into_up.stop])
