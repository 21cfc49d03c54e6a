"""Start a LoRA from a file that another trainer, or an export, wrote."""

from pathlib import Path

from safetensors import safe_open

from pipeline_lib.checkpoint.shard import FlatShards
from pipeline_lib.errors import ReelmillError
from pipeline_lib.models.lora.formats import read_adapters
from pipeline_lib.models.spec import LoraSettings, ModelSpec


def fill_from_lora_file(shards: FlatShards, path: Path, lora: LoraSettings, spec: ModelSpec) -> None:
    """Load a LoRA file into the shards, at strength 1. Layers and ranks that it lacks keep their fresh weights."""
    with safe_open(path, "pt") as file:
        for layer, adapter in read_adapters(path, spec).items():
            down = file.get_tensor(adapter.down).float()
            up = file.get_tensor(adapter.up).float()
            scale = float(file.get_tensor(adapter.alpha)) / adapter.rank if adapter.alpha else adapter.scale
            into_down = shards[f"{layer}.lora_A.weight"]
            into_up = shards[f"{layer}.lora_B.weight"]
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
