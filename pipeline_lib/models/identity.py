"""A model's identity is its bytes, wherever they lie and whatever they are called."""

from dataclasses import asdict, dataclass
from pathlib import Path

from pipeline_lib.console import progress
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import check_format, read_json, write_json
from pipeline_lib.hashing import digest, file_sha256, signature
from pipeline_lib.models.locate import LocatedModel
from pipeline_lib.models.scratch.spec import CODEC_NAME, TEXT_ENCODER_NAME
from pipeline_lib.store import Store
from pipeline_lib.store.file_cache import settled

FORMAT_VERSION = 1
_PARTS = ("vae", "text_encoder", "tokenizer", "transformer", "scheduler")
_WITH_WEIGHTS = ("vae", "text_encoder", "transformer")
_READ_SUFFIXES = (".safetensors", ".json", ".model", ".txt")  # Nothing else is ever loaded.
_WORTH_A_BAR_BYTES = 2**30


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
    hashes = _hashes([path for paths in files.values() for path in paths], model.folder, store)
    digests = {part: digest({path.name: hashes[path] for path in paths}) for part, paths in files.items()}
    return ModelIdentity(model.spec.family, **digests)


def _files(folder: Path) -> list[Path]:
    paths = [path for path in folder.glob("[!.]*") if path.suffix in _READ_SUFFIXES and path.is_file()]
    needs = ".safetensors" if folder.name in _WITH_WEIGHTS else ".json"
    if not any(path.suffix == needs for path in paths):
        raise ReelmillError(f"{folder} has no {needs} file (model.name). Fetch the whole model, in diffusers format.")
    return paths


def _hashes(paths: list[Path], folder: Path, store: Store) -> dict[Path, str]:
    cache = store.file_cache("model", folder)
    names = {path: path.relative_to(folder).as_posix() for path in paths}
    hashes = {path: cache.get(names[path], signature(path)) for path in paths}
    sizes = {path: path.stat().st_size for path in paths if hashes[path] is None}
    total = sum(sizes.values())
    with progress("hash the model", total, counted=False, shown=total > _WORTH_A_BAR_BYTES) as bar:
        for path, size in sizes.items():
            stamp, lasting = signature(path), settled(path)
            hashes[path] = file_sha256(path)
            if lasting:
                cache.put(names[path], stamp, hashes[path])
                cache.save()
            bar.update(size)
    return hashes
