"""Find the model that `model.name` names, and read its spec."""

import re
from dataclasses import dataclass
from pathlib import Path

from pipeline_lib.config.schema import SCRATCH, Model
from pipeline_lib.errors import ReelmillError, first_line, is_disk_full, nearest
from pipeline_lib.fileio import read_json, user_path
from pipeline_lib.models.scratch.spec import scratch_spec
from pipeline_lib.models.spec import ModelSpec
from pipeline_lib.models.wan.spec import wan_spec

_SPEC_READERS = {"WanPipeline": wan_spec}
_SUPPORTED = "Supported: scratch, and Wan 2.1 text-to-video, such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
_CONFIGS = [
    "model_index.json",
    "transformer/config.json",
    "vae/config.json",
    "scheduler/scheduler_config.json",
]
_WEIGHTS = [f"{part}/*" for part in ("transformer", "vae", "text_encoder", "tokenizer")]


@dataclass(frozen=True)
class LocatedModel:
    settings: Model
    spec: ModelSpec
    folder: Path | None  # None for scratch; for a hub model its snapshot, which may hold only configs so far
    on_hub: bool = False

    def download(self) -> None:
        """Fetch what is missing of the weights. A hub model stays at the revision that its configs came from."""
        if self.on_hub and self.folder:
            _snapshot(self.settings.name, _CONFIGS + _WEIGHTS, revision=self.folder.name)


def locate(settings: Model, root: Path) -> LocatedModel:
    name = settings.name
    if name == SCRATCH:
        return LocatedModel(settings, scratch_spec(settings.scratch), None)
    folder = user_path(name, root)
    if folder.is_dir():
        return LocatedModel(settings, _read_spec(folder), folder)
    if folder.exists():
        raise ReelmillError(f"{folder} is a file. Give a diffusers folder, which holds model_index.json")
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or folder.parent.is_dir():
        models = [path.parent.name for path in folder.parent.glob("*/model_index.json")]
        near = nearest(folder.name, [SCRATCH, *models])
        valid = near if near == SCRATCH else Path(name).with_name(near)
        raise ReelmillError(f"there is no folder {folder}, and it is not a hub id. Nearest valid: {valid}")
    folder = _cached_configs(name) or _snapshot(name, _CONFIGS)
    return LocatedModel(settings, _read_spec(folder), folder, on_hub=True)


def _read_spec(folder: Path) -> ModelSpec:
    index = folder / "model_index.json"
    if not index.is_file():
        raise ReelmillError(f"{folder} has no model_index.json, so it is not in diffusers format. {_SUPPORTED}")
    try:
        pipeline = read_json(index).get("_class_name")
        if pipeline not in _SPEC_READERS:
            raise ReelmillError(f"{folder} holds a {pipeline}. {_SUPPORTED}")
        return _SPEC_READERS[pipeline](folder)
    except FileNotFoundError as error:
        raise ReelmillError(f"{error.filename} is missing. Fetch the model again") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise ReelmillError(f"the configs in {folder} are incomplete ({error}). Fetch the model again") from error


def _cached_configs(hub_id: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        paths = [try_to_load_from_cache(hub_id, name) for name in _CONFIGS]
    except ValueError:
        return None
    return Path(str(paths[0])).parent if all(isinstance(path, str) for path in paths) else None


def _snapshot(hub_id: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(hub_id, revision=revision, allow_patterns=patterns, ignore_patterns=["*.bin", "*.pth"])
        )
    except Exception as error:  # The hub's client raises its own errors and those of its HTTP library.
        if is_disk_full(error):
            raise
        raise ReelmillError(
            f"{hub_id} is not a folder here and cannot be fetched from the hub ({first_line(error)}). "
            "Check the name and the connection; for a gated model run `hf auth login`"
        ) from error
