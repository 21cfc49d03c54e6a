"""The files of a transformers model that helps, and is not trained: a captioner or an image encoder. Needs no torch."""

from dataclasses import dataclass
from pathlib import Path

from pipeline_lib.errors import KeyProblem, Problem
from pipeline_lib.fileio import user_path
from pipeline_lib.models.loading.commits import lock_commits, locked_commits
from pipeline_lib.models.loading.hub import CONFIG, Repository, bytes_to_download, cached_snapshot, is_hub_id
from pipeline_lib.store import Store
from pipeline_lib.utils.hashing import digest

_IMAGE_PROCESSOR = "preprocessor_config.json"
_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "model.safetensors", "model-*-of-*.safetensors")


@dataclass(frozen=True)
class SideModel:
    name: str  # a hub id or a folder
    key: str  # the params key that names it
    root: Path

    def folder_digest(self, store: Store) -> str | None:
        """The hash of its files, if it is a folder."""
        folder = user_path(self.name, self.root)
        if not folder.is_dir():
            return None
        paths = sorted({path for pattern in _FILES for path in folder.glob(pattern) if path.is_file()})
        hashes = store.file_cache("model", folder).hashes(paths, folder)
        return digest({path.name: each for path, each in hashes.items()})

    def identity(self, store: Store) -> str:
        """What stands for it in a cache key. The hub is not asked, so call `find` first if it may be new here."""
        return self.folder_digest(store) or digest("hub", self.name, self._known_commit())

    def find(self) -> Repository:
        """Fetches a hub model's config, and records its commit. Raises `KeyProblem`."""
        repository = Repository.find(self.name, self.root, self.key, list)
        repository.read(CONFIG)
        lock_commits(self.root, repository.lock_entries)
        return repository

    def download(self) -> Repository:
        repository = self.find()
        repository.download(_FILES)
        return repository

    def check_takes_images(self) -> None:
        """As `find`, and raises `KeyProblem` unless it has an image processor. No weights are fetched."""
        repository = self.find()
        if not (repository.folder / _IMAGE_PROCESSOR).is_file():
            repository.download([_IMAGE_PROCESSOR])
        if not (repository.folder / _IMAGE_PROCESSOR).is_file():
            cause = f"{repository.name} has no {_IMAGE_PROCESSOR}, so it is no image model"
            raise KeyProblem(self.key, f"{cause}. Give one such as facebook/dinov2-small, or null")

    def download_bytes(self) -> int:
        """Raises `KeyProblem` if the hub does not say."""
        if not is_hub_id(self.name, self.root):
            return 0
        return bytes_to_download(self.name, self.key, _FILES, self._known_commit())

    def folder_problems(self) -> list[Problem]:
        """The hub is not asked, since the model may not be needed."""
        if not is_hub_id(self.name, self.root):
            try:
                self.find()
            except KeyProblem as error:
                return [error.problem]
        return []

    def _known_commit(self) -> str | None:
        if commit := locked_commits(self.root).get(self.name):
            return commit
        snapshot = cached_snapshot(self.name, None)
        return snapshot.name if snapshot else None
