"""The files of a captioning model that runs here. It needs no torch."""

from pathlib import Path

from pipeline_lib.config.schema import Caption
from pipeline_lib.errors import KeyProblem, Problem
from pipeline_lib.fileio import user_path
from pipeline_lib.models.loading.commits import lock_commits, locked_commits
from pipeline_lib.models.loading.hub import CONFIG, Repository, bytes_to_download, cached_snapshot, is_hub_id
from pipeline_lib.store import Store
from pipeline_lib.utils.hashing import digest

_KEY = "caption.model"
_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "model.safetensors", "model-*-of-*.safetensors")


def folder_digest(settings: Caption, root: Path, store: Store) -> str | None:
    """The hash of the model's files, if caption.model is a folder."""
    if not settings.model or settings.url or not (folder := user_path(settings.model, root)).is_dir():
        return None
    paths = sorted({path for pattern in _FILES for path in folder.glob(pattern) if path.is_file()})
    hashes = store.file_cache("model", folder).hashes(paths, folder)
    return digest({path.name: each for path, each in hashes.items()})


def model_identity(settings: Caption, root: Path, store: Store) -> str:
    """What stands for the model in a caption's key, found without the network. Of a server's, it is the name."""
    assert settings.model
    if settings.url:
        return digest("served", settings.model)
    return folder_digest(settings, root, store) or digest("hub", settings.model, _known_commit(settings.model, root))


def find_model(settings: Caption, root: Path) -> Repository:
    """Fetches a hub model's config, and records its commit. Raises `KeyProblem`."""
    assert settings.model
    repository = Repository.find(settings.model, root, _KEY, list)
    repository.read(CONFIG)
    lock_commits(root, repository.lock_entries)
    return repository


def download(repository: Repository) -> None:
    repository.download(_FILES)


def download_bytes(settings: Caption, root: Path) -> int:
    """Raises `KeyProblem` if the hub does not say."""
    if not settings.model or settings.url or not is_hub_id(settings.model, root):
        return 0
    return bytes_to_download(settings.model, _KEY, _FILES, _known_commit(settings.model, root))


def caption_problems(settings: Caption, root: Path) -> list[Problem]:
    """The hub is not asked, since no clip may need the model."""
    if settings.model and not settings.url and not is_hub_id(settings.model, root):
        try:
            find_model(settings, root)
        except KeyProblem as error:
            return [error.problem]
    return []


def _known_commit(hub_id: str, root: Path) -> str | None:
    if commit := locked_commits(root).get(hub_id):
        return commit
    snapshot = cached_snapshot(hub_id, None)
    return snapshot.name if snapshot else None
