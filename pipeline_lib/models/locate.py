"""Find the model that the params name and the family that it belongs to, and read its spec."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline_lib.config.schema import SCRATCH, Model, Params
from pipeline_lib.errors import KeyProblem, ReelmillError, first_line
from pipeline_lib.fileio import user_path
from pipeline_lib.models.cogvideox.spec import CogVideoXSpec
from pipeline_lib.models.loading.components import Components, ModelSource
from pipeline_lib.models.loading.hub import INDEX, Repository, bytes_to_download
from pipeline_lib.models.ltx2.spec import LTX2Spec
from pipeline_lib.models.scratch.spec import WanScratchSpec
from pipeline_lib.models.spec import LOW_NOISE, ModelSpec
from pipeline_lib.models.wan.spec import WanSpec
from pipeline_lib.models.wan.vace_spec import VaceSpec
from pipeline_lib.utils.hashing import digest
from pipeline_lib.utils.user_code import UserCode

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

BUILT_IN_FAMILIES: dict[str, type[ModelSpec]] = {
    SCRATCH: WanScratchSpec,
    "wan": WanSpec,
    "wan-vace": VaceSpec,
    "ltx2": LTX2Spec,
    "cogvideox": CogVideoXSpec,
}
ENTRY_POINT_GROUP = "reelmill.families"


@dataclass(frozen=True)
class LocatedModel:
    settings: Model
    spec: ModelSpec
    components: Components  # those that have files
    code_digest: str = ""  # of a family from another package

    @property
    def is_pretrained(self) -> bool:
        return "transformer" in self.components

    @property
    def experts(self) -> dict[str, "LocatedModel"]:
        """Each transformer that is trained, as the model that `model.expert` would name for it alone."""
        if self.spec.boundary is None:
            return {"": self}
        experts = {}
        for name, sigmas in self.spec.trained_experts.items():
            components = dict(self.components)
            if name == LOW_NOISE:
                components |= {"transformer": components["other_expert"], "other_expert": components["transformer"]}
            settings = self.settings.model_copy(update={"expert": name})
            spec = replace(self.spec, sigmas=sigmas, boundary=None)
            experts[name] = replace(self, settings=settings, spec=spec, components=components)
        return experts

    def for_params(self, params: Params) -> "LocatedModel":
        control = params.train.control
        return self.for_task(params.buckets.fps, any(control.probabilities.values()), control.references)

    def for_task(self, fps: float, has_control: bool, references: int) -> "LocatedModel":
        """See `ModelSpec.for_task`."""
        return replace(self, spec=self.spec.for_task(fps, has_control, references))

    @property
    def commit(self) -> str | None:
        """Of the hub model that model.name names."""
        return self.components["transformer"].repository.commit if self.is_pretrained else None

    @property
    def lock_entries(self) -> dict[str, str]:
        return {
            name: commit for each in self.components.values() for name, commit in each.repository.lock_entries.items()
        }

    def bytes_to_download(self) -> int:
        """What `download` would fetch. Raises `KeyProblem` if the hub does not say."""
        total = 0
        for repository in dict.fromkeys(component.repository for component in self.components.values()):
            if repository.hub_id:
                components = [each for each in self.components.values() if each.repository == repository]
                patterns = [pattern for component in components for pattern in component.patterns()]
                total += bytes_to_download(repository.hub_id, repository.key, patterns, repository.commit)
        return total

    def download(self, leave_out: Collection[str] = ()) -> None:
        """Fetch what is missing of the weights."""
        wanted = [component for name, component in self.components.items() if name not in leave_out]
        for repository in dict.fromkeys(component.repository for component in wanted):
            components = [component for component in wanted if component.repository == repository]
            repository.download([pattern for component in components for pattern in component.patterns()])
            if older := [pattern for each in components if each.needs_bin for pattern in each.patterns(".bin")]:
                repository.download(older)


def locate(settings: Model, root: Path) -> LocatedModel:
    """Raises `KeyProblem`."""
    source = None
    try:
        spec_class, source = _find_family(settings, root)
        spec, components = spec_class.read(source)
    except (KeyError, TypeError, AttributeError, ValueError, ZeroDivisionError) as error:
        cause = f"{type(error).__name__}: {error}"
        message = f"the model's configs are incomplete ({cause}). Fetch the model again"
        if source and source.family not in BUILT_IN_FAMILIES:
            message = f"the family {source.family} cannot read it ({cause}). Check its spec's `read`, and the configs"
        raise KeyProblem("model.name", message) from error
    _check_settings(settings, spec, components)
    if settings.text_length != "auto":
        spec = replace(spec, text_length=settings.text_length)
    if source.family in BUILT_IN_FAMILIES:
        return LocatedModel(settings, spec, components)
    if spec_class.pipelines and "transformer" not in components:
        cause = f"the family {source.family} lists no component named transformer"
        raise KeyProblem("model.name", f"{cause}. Have its spec's `read` give the denoiser that name")
    return _with_code_digest(LocatedModel(settings, spec, components))


def is_family_name(name: str, root: Path) -> bool:
    """Whether `model.name` names a family that is trained from scratch, rather than a checkpoint."""
    if name == SCRATCH:
        return True
    return "/" not in name and not user_path(name, root).exists() and name in _entry_points()


def _find_family(settings: Model, root: Path) -> tuple[type[ModelSpec], ModelSource]:
    name = settings.name
    if is_family_name(name, root):
        spec_class = BUILT_IN_FAMILIES.get(name) or _load_spec_class(_entry_points()[name])
        if spec_class.pipelines:
            raise KeyProblem("model.name", f"the family {name} reads checkpoints. Give one's folder or hub id")
        return spec_class, ModelSource(name, settings, root, None, _supported)

    if name.endswith(".safetensors") and not user_path(name, root).is_dir():
        message = (
            "a single file holds no configs or tokenizer. Put it under model.files.transformer, and name here the "
            "diffusers model that it is a copy of, such as Wan-AI/Wan2.1-T2V-14B-Diffusers; its weights are not fetched"
        )
        raise KeyProblem("model.name", message)
    repository = Repository.find(name, root, "model.name", lambda: [SCRATCH, *_entry_points()], settings.revision)
    source = ModelSource("", settings, root, repository, _supported)
    if not repository.has(INDEX):
        raise source.unsupported(f"has no {INDEX}, so it is not in diffusers format")
    pipeline = repository.read(INDEX).get("_class_name")
    for family, spec_class in BUILT_IN_FAMILIES.items():
        if pipeline in spec_class.pipelines:
            return spec_class, replace(source, family=family)
    for family, entry_point in _entry_points().items():
        spec_class = _load_spec_class(entry_point)
        if pipeline in spec_class.pipelines:
            return spec_class, replace(source, family=family)
    raise source.unsupported(f"holds a {pipeline}")


def _check_settings(settings: Model, spec: ModelSpec, components: Components) -> None:
    if settings.revision and not ("transformer" in components and components["transformer"].repository.hub_id):
        raise KeyProblem("model.revision", f"model.name, {settings.name}, is no hub id. Nearest valid: null")
    if settings.expert != "auto" and not spec.has_two_experts:
        raise KeyProblem("model.expert", f"{settings.name} has one transformer, not two. Nearest valid: auto")
    taken = {component.role for component in components.values() if component.file}
    for role in sorted(settings.files.model_dump(exclude_none=True).keys() - taken):
        cause = f"{settings.name} has no {role}" if spec.reads_single_files else "single files are read only for Wan"
        raise KeyProblem(f"model.files.{role}", f"{cause}. Check model.name. Nearest valid: null")
    if spec.text_is_fixed and settings.text_length not in ("auto", spec.text_length):
        cause = f"this transformer takes exactly {spec.text_length} tokens"
        raise KeyProblem("model.text_length", f"{cause}. Nearest valid: auto")


def _supported() -> str:
    return "; ".join([*(each.description for each in BUILT_IN_FAMILIES.values()), *_entry_points()])


def _entry_points() -> dict[str, "EntryPoint"]:
    # Here, since listing the installed packages takes a tenth of a second, and the built-in families need none.
    from importlib.metadata import entry_points

    found = entry_points(group=ENTRY_POINT_GROUP)
    return {name: found[name] for name in sorted(found.names) if name not in BUILT_IN_FAMILIES}


def _load_spec_class(entry_point: "EntryPoint") -> type[ModelSpec]:
    subject = f"the family {entry_point.name} ({entry_point.value})"
    try:
        spec_class = entry_point.load()
    except Exception as error:  # Importing runs the package's code, which can raise anything.
        cause = f"{subject} cannot be imported: {type(error).__name__}: {first_line(error)}"
        raise KeyProblem("model.name", f"{cause}. Mend or uninstall its package") from error
    if not (isinstance(spec_class, type) and issubclass(spec_class, ModelSpec)):
        raise KeyProblem("model.name", f"{subject} is no subclass of ModelSpec. Point its entry point at one")
    return spec_class


def _with_code_digest(model: LocatedModel) -> LocatedModel:
    """Another package's code is part of the run's key and, where it has a VAE or text encoder, of the cache's keys."""
    spec = model.spec
    module = _entry_points()[spec.family].module
    try:
        code = UserCode.find(module)
    except ReelmillError as error:
        raise KeyProblem("model.name", str(error)) from error
    if code is None:
        raise KeyProblem(
            "model.name", f"{module} has no source file, so edits to it cannot be seen. Install it with one"
        )
    if "vae" in code.names:
        spec = replace(spec, vae_recipe=digest(spec.vae_recipe, spec.family, spec.vae_version or code.digest))
    if "text_encoder" in code.names:
        spec = replace(spec, text_recipe=digest(spec.text_recipe, spec.family, spec.text_version or code.digest))
    return replace(model, spec=spec, code_digest=code.digest)
