"""Write a LoRA as diffusers and ComfyUI read it."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from pipeline_lib.errors import not_written
from pipeline_lib.fileio import atomic, follow_umask
from pipeline_lib.models.spec import LoraSettings, ModelSpec

LORA_FILE = "pytorch_lora_weights.safetensors"
COMFY_FILE = "comfyui/lora.safetensors"  # In a folder, so that diffusers has one file to choose from.


def write_lora(
    weights: Mapping[str, Tensor], lora: LoraSettings, spec: ModelSpec, for_diffusers: Path, for_comfy: Path
) -> None:
    """Write both files with alpha folded in, so that a loader which ignores it still gives the trained strength."""
    layers = spec.lora_layers
    scale = lora.alpha / lora.rank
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
