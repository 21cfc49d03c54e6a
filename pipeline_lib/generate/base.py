"""Find the model that an export was trained from."""

from pathlib import Path

from pipeline_lib.config.explain import KeyProblem
from pipeline_lib.config.schema import SCRATCH, Files
from pipeline_lib.environment import user_cache
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import user_path
from pipeline_lib.manifest import Manifest
from pipeline_lib.models.identity import part_digest
from pipeline_lib.models.locate import LocatedModel, locate
from pipeline_lib.store import Store

_FIX = "Give --base its folder or hub id, or its transformer's .safetensors file"


def locate_base(export: Path, manifest: Manifest, base: str | None) -> LocatedModel:
    """`base` stands in for its model.name or, if it is a file, for the transformer that was trained."""
    settings, project = manifest.model, _project_of(export)
    if settings.name == SCRATCH:
        if base:
            raise ReelmillError(f"{export} was trained from scratch, and has no base model. Leave out --base.")
        return locate(settings, export)
    files, own = settings.files.model_dump(exclude_none=True), "transformer" + "_2" * (settings.expert == "low_noise")
    if base or not manifest.is_lora:  # What has moved gives way to the base's own part.
        files = {role: path for role, path in files.items() if user_path(path, project).is_file()}
    if base and (given := user_path(base, Path.cwd())).is_file():
        files[own] = str(given)
    elif base:
        settings = settings.model_copy(update={"name": str(given) if given.is_dir() else base})
    try:
        return locate(settings.model_copy(update={"files": Files(**files)}), project)
    except KeyProblem as error:
        cause = error.problem.message.partition(". Nearest valid")[0]
        raise ReelmillError(f"the base model cannot be used: {cause}. {_FIX}.") from error


def is_its_base(export: Path, manifest: Manifest, model: LocatedModel) -> bool:
    """The hashes are kept: in the project's usual store if it has one, else in the user's cache."""
    store = _project_of(export) / "data/store"
    return part_digest(model.parts["transformer"], Store(store if store.is_dir() else user_cache())) == manifest.base


def _project_of(export: Path) -> Path:
    """Its paths are as in params.yaml: from the project's folder, which it may still be in."""
    return next((each for each in export.absolute().parents if (each / "params.yaml").is_file()), Path.cwd())
