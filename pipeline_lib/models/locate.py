"""Find the model that the params name, and read its spec."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline_lib.config.schema import SCRATCH, Model
from pipeline_lib.errors import KeyProblem
from pipeline_lib.fileio import user_path
from pipeline_lib.models.cogvideox.spec import read_cogvideox
from pipeline_lib.models.loading.components import Components
from pipeline_lib.models.loading.hub import INDEX, Repository
from pipeline_lib.models.scratch.spec import read_scratch
from pipeline_lib.models.spec import ALL_SIGMAS, ModelSpec
from pipeline_lib.models.unsupported import unsupported
from pipeline_lib.models.wan.spec import read_wan

_READERS = {
    "WanPipeline": read_wan,
    "WanImageToVideoPipeline": read_wan,
    "CogVideoXPipeline": read_cogvideox,
    "CogVideoXImageToVideoPipeline": read_cogvideox,
}


@dataclass(frozen=True)
class LocatedModel:
    settings: Model
    spec: ModelSpec
    components: Components  # those that have files

    @property
    def is_pretrained(self) -> bool:
        return "transformer" in self.components

    def download(self, leave_out: Collection[str] = ()) -> None:
        """Fetch what is missing of the weights."""
        wanted = [component for name, component in self.components.items() if name not in leave_out]
        for repository in dict.fromkeys(component.repository for component in wanted):
            components = [component for component in wanted if component.repository == repository]
            repository.download([pattern for component in components for pattern in component.patterns()])
            if older := [
                pattern for component in components if component.needs_bin for pattern in component.patterns(".bin")
            ]:
                repository.download(older)


def locate(settings: Model, root: Path) -> LocatedModel:
    """Raises `KeyProblem`."""
    try:
        spec, components = read_scratch(settings, root) if settings.name == SCRATCH else _read_pipeline(settings, root)
    except (KeyError, TypeError, AttributeError, ValueError, ZeroDivisionError) as error:
        message = f"the model's configs are incomplete ({type(error).__name__}: {error}). Fetch the model again"
        raise KeyProblem("model.name", message) from error
    if settings.expert != "auto" and spec.sigmas == ALL_SIGMAS:
        raise KeyProblem("model.expert", f"{settings.name} has one transformer, not two. Nearest valid: auto")
    taken = {component.role for component in components.values() if component.file}
    for role in sorted(settings.files.model_dump(exclude_none=True).keys() - taken):
        cause = f"{settings.name} has no {role}" if spec.family == "wan" else "single files are read only for Wan"
        raise KeyProblem(f"model.files.{role}", f"{cause}. Check model.name. Nearest valid: null")
    if settings.text_length not in ("auto", spec.text_length):
        if spec.text_is_fixed:
            cause = f"this transformer takes exactly {spec.text_length} tokens"
            raise KeyProblem("model.text_length", f"{cause}. Nearest valid: auto")
        spec = replace(spec, text_length=int(settings.text_length))
    return LocatedModel(settings, spec, components)


def _read_pipeline(settings: Model, root: Path) -> tuple[ModelSpec, Components]:
    if settings.name.endswith(".safetensors") and not user_path(settings.name, root).is_dir():
        message = (
            "a single file holds no configs or tokenizer. Put it under model.files.transformer, and name here the "
            "diffusers model that it is a copy of, such as Wan-AI/Wan2.1-T2V-14B-Diffusers; its weights are not fetched"
        )
        raise KeyProblem("model.name", message)
    repository = Repository.find(settings.name, root, "model.name", SCRATCH)
    if not repository.has(INDEX):
        raise unsupported(repository, f"has no {INDEX}, so it is not in diffusers format")
    pipeline = repository.read(INDEX).get("_class_name")
    if pipeline not in _READERS:
        raise unsupported(repository, f"holds a {pipeline}")
    return _READERS[pipeline](repository, settings, root)
