"""Write a LoRA as diffusers and ComfyUI read it, and start from one that any trainer wrote."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from pipeline_lib.checkpoint.shard import FlatShards
from pipeline_lib.config.schema import Lora
from pipeline_lib.errors import ReelmillError, not_written
from pipeline_lib.fileio import atomic, follow_umask
from pipeline_lib.models.lora.formats import read_adapters
from pipeline_lib.models.spec import ModelSpec

LORA_FILE = "pytorch_lora_weights.safetensors"
COMFY_FILE = "comfyui/lora.safetensors"  # In a folder, so that diffusers has one file to choose from.


def write_lora(
    weights: Mapping[str, Tensor], lora: Lora, spec: ModelSpec, for_diffusers: Path, for_comfy: Path
) -> None:
    """With alpha folded in, a loader that knows nothing of it still gives the trained strength."""
    layers, scale = spec.lora_layers, lora.alpha / lora.rank
    files: dict[Path, dict[str, Tensor]] = {for_diffusers: {}, for_comfy: {}}
    for name, weight in weights.items():
        layer, matrix, _ = name.rsplit(".", 2)
        folded = weight.detach() * (scale if matrix == "lora_B" else 1)
        files[for_diffusers][f"transformer.{name}"] = folded
        files[for_comfy][f"diffusion_model.{layers[layer]}.{matrix}.weight"] = folded
    for path, tensors in files.items():
        with atomic(path) as partial:
            try:
                save_file(tensors, partial, {"format": "pt"})
            except SafetensorError as error:
                raise not_written(path, error) from error
            follow_umask(partial)


def fill_from_lora_file(shards: FlatShards, path: Path, lora: Lora, spec: ModelSpec) -> None:
    """The model then predicts as with that file at strength 1. Further layers and ranks keep their fresh weights."""
    with safe_open(path, "pt") as file:
        for layer, adapter in read_adapters(path, spec).items():
            down, up = file.get_tensor(adapter.down).float(), file.get_tensor(adapter.up).float()
            scale = float(file.get_tensor(adapter.alpha)) / adapter.rank if adapter.alpha else adapter.scale
            into_down, into_up = (shards[f"{layer}.lora_{each}.weight"] for each in "AB")
            if (down.shape[1], up.shape[0]) != (into_down.shape[1], into_up.shape[0]):
                raise ReelmillError(f"{path} (train.init_from) does not fit {layer}. Give a LoRA of model.name.")
            if not (down.isfinite().all() and up.isfinite().all()):
                raise ReelmillError(f"{path} (train.init_from) has weights that are not finite. Give another file.")
            # Flattened, its rows are the first of ours.
            rows = down.flatten()[into_down.start : into_down.stop]
            into_down.values[: len(rows)] = rows
            columns = up.new_zeros(into_up.shape)
            columns[:, : adapter.rank] = up * (scale / (lora.alpha / lora.rank))
            into_up.values.copy_(columns.flatten()[into_up.start : into_up.stop])
