"""A model's identity is its bytes, wherever they lie and whatever they are called."""

from dataclasses import asdict, dataclass
from pathlib import Path

from pipeline_lib.fileio import check_format, read_json, write_json
from pipeline_lib.models.loading.components import Component
from pipeline_lib.models.locate import LocatedModel
from pipeline_lib.models.scratch.spec import TEXT_ENCODER_NAME, VAE_NAME
from pipeline_lib.store import Store
from pipeline_lib.utils.hashing import digest

FORMAT_VERSION = 1


@dataclass(frozen=True)
class ModelIdentity:
    """Each digest covers a part's weights and its configs."""

    family: str
    vae: str = VAE_NAME
    text_encoder: str = TEXT_ENCODER_NAME
    tokenizer: str = ""
    transformer: str = ""
    scheduler: str = ""
    image_encoder: str = ""
    image_processor: str = ""
    other_expert: str = ""

    def write(self, path: Path) -> None:
        write_json(path, {"format_version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def read(cls, path: Path) -> "ModelIdentity":
        fields = read_json(path)
        check_format(path, fields.pop("format_version", None), FORMAT_VERSION)
        return cls(**fields)


def identify(model: LocatedModel, store: Store) -> ModelIdentity:
    digests = {name: component_digest(component, store) for name, component in model.components.items()}
    if not model.is_pretrained:
        digests["transformer"] = digest(model.settings.scratch.model_dump(exclude={"vae", "text_encoder"}))
    return ModelIdentity(model.spec.family, **digests)


def component_digest(component: Component, store: Store) -> str:
    def hashes(paths: list[Path], folder: Path) -> dict[str, str]:
        return {path.name: each for path, each in store.file_cache("model", folder).hashes(paths, folder).items()}

    own = hashes(component.files(), component.repository.folder)
    return digest(own, *hashes([component.file], component.file.parent).values()) if component.file else digest(own)
