"""A model's identity is its bytes, wherever they lie and whatever they are called."""

from dataclasses import asdict, dataclass
from pathlib import Path

from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import check_format, read_json, write_json
from pipeline_lib.hashing import digest
from pipeline_lib.models.locate import LocatedModel
from pipeline_lib.models.scratch.spec import CODEC_NAME, TEXT_ENCODER_NAME
from pipeline_lib.store import Store

FORMAT_VERSION = 1
_PARTS = ("vae", "text_encoder", "tokenizer", "transformer", "scheduler")
_WITH_WEIGHTS = ("vae", "text_encoder", "transformer")
_READ_SUFFIXES = (".safetensors", ".json", ".model", ".txt")  # Nothing else is ever loaded.


@dataclass(frozen=True)
class ModelIdentity:
    """Each digest covers a part's weights and its configs."""

    family: str
    vae: str
    text_encoder: str
    tokenizer: str
    transformer: str
    scheduler: str

    def write(self, path: Path) -> None:
        write_json(path, {"format_version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def read(cls, path: Path) -> "ModelIdentity":
        fields = read_json(path)
        check_format(path, fields.pop("format_version", None), FORMAT_VERSION)
        return cls(**fields)


def identify(model: LocatedModel, store: Store) -> ModelIdentity:
    if model.folder is None:
        size = digest(model.settings.scratch.model_dump())
        return ModelIdentity(model.spec.family, CODEC_NAME, TEXT_ENCODER_NAME, "", size, "")
    files = {part: _files(model.folder / part) for part in _PARTS}
    every_file = [path for paths in files.values() for path in paths]
    hashes = store.file_cache("model", model.folder).hashes(every_file, model.folder)
    digests = {part: digest({path.name: hashes[path] for path in paths}) for part, paths in files.items()}
    return ModelIdentity(model.spec.family, **digests)


def _files(folder: Path) -> list[Path]:
    paths = [path for path in folder.glob("[!.]*") if path.suffix in _READ_SUFFIXES and path.is_file()]
    needs = ".safetensors" if folder.name in _WITH_WEIGHTS else ".json"
    if not any(path.suffix == needs for path in paths):
        raise ReelmillError(f"{folder} has no {needs} file (model.name). Fetch the whole model, in diffusers format.")
    return paths
