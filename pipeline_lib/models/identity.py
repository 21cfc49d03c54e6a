"""A model's identity is its bytes, wherever they lie and whatever they are called."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import check_format, read_json, write_json
from pipeline_lib.models.loading.components import Component
from pipeline_lib.models.locate import LocatedModel
from pipeline_lib.models.spec import LOW_NOISE
from pipeline_lib.store import Store
from pipeline_lib.utils.hashing import digest

FORMAT_VERSION = 1
FAMILY_CODE = "family_code"
"""In the place of a component's name: the code of a family from another package."""


@dataclass(frozen=True)
class ModelIdentity:
    family: str
    digests: dict[str, str] = field(default_factory=dict)  # by component; each covers its weights and its configs

    def __getitem__(self, component: str) -> str:
        """Its digest, which is empty if the model has no such component."""
        return self.digests.get(component, "")

    def of(self, components: Sequence[str]) -> list[str]:
        return [self[name] for name in components]

    def of_expert(self, name: str) -> "ModelIdentity":
        """That of the model which `LocatedModel.experts` has under this name."""
        if name != LOW_NOISE:
            return self
        swapped = {"transformer": self["other_expert"], "other_expert": self["transformer"]}
        return ModelIdentity(self.family, self.digests | swapped)

    def as_dict(self) -> dict[str, str]:
        return {"family": self.family} | self.digests

    def write(self, path: Path) -> None:
        write_json(path, {"format_version": FORMAT_VERSION, **self.as_dict()})

    @classmethod
    def read(cls, path: Path) -> "ModelIdentity":
        fields = read_json(path)
        check_format(path, fields.pop("format_version", None), FORMAT_VERSION)
        family = fields.pop("family")
        # Release 1 wrote an empty digest for each component that the model lacked.
        return cls(family, {name: each for name, each in fields.items() if each})


def identify(model: LocatedModel, store: Store) -> ModelIdentity:
    digests = model.spec.built_in_digests(model.settings)
    digests |= {name: component_digest(component, store) for name, component in model.components.items()}
    if model.code_digest:
        digests[FAMILY_CODE] = model.code_digest
    return ModelIdentity(model.spec.family, digests)


def check_identity(model: LocatedModel, store: Store, expected: ModelIdentity) -> None:
    """Raise if the model's files are no longer those that keys were made from."""
    if identify(model, store) != expected:
        raise ReelmillError(f"the files of {model.settings.name} have changed. Run `dvc repro` again.")


def component_digest(component: Component, store: Store) -> str:
    def hashes(paths: list[Path], folder: Path) -> dict[str, str]:
        return {path.name: each for path, each in store.file_cache("model", folder).hashes(paths, folder).items()}

    own = hashes(component.files(), component.repository.folder)
    if component.file:
        return digest(own, *hashes([component.file], component.file.parent).values())
    return digest(own)
