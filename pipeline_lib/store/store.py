"""What lives where in the store."""

import os
from pathlib import Path

from pipeline_lib.fileio import write_text
from pipeline_lib.store.file_cache import FileCache
from pipeline_lib.store.pack_store import PackStore
from pipeline_lib.store.references import References
from pipeline_lib.utils.hashing import digest


class Store:
    """`latents` and `text` map keys to safetensors bytes. Their indexes are read on first use."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = folder = Path(folder)
        self.latents = PackStore(folder / "latents")
        self.text = PackStore(folder / "text")
        self.measures = PackStore(folder / "measures")
        self.captions = PackStore(folder / "captions")
        self.features = PackStore(folder / "features")
        self.runs = folder / "runs"
        self.objects = folder / "files" / "objects"
        self.launches = folder / "launches"
        self.references = References(folder / "uses", self.lock_file("uses"))

    def create(self) -> None:
        """Make the store and hide it from git wherever it is, since `dvc exp run` commits what it sees."""
        for name in (*(each.folder.name for each in self.pack_stores), "runs", "files", "locks", "launches", "uses"):
            ignore = self.folder / name / ".gitignore"
            if not ignore.exists():
                write_text(ignore, "*\n")

    @property
    def pack_stores(self) -> tuple[PackStore, ...]:
        return self.latents, self.text, self.measures, self.captions, self.features

    def refresh(self) -> None:
        self.latents.refresh()
        self.text.refresh()

    def prepare_for_ranks(self) -> None:
        self.latents.prepare_for_ranks()
        self.text.prepare_for_ranks()

    def __reduce__(self) -> tuple[type["Store"], tuple[Path]]:
        return Store, (self.folder,)  # A worker reads the indexes itself, if it needs them.

    def run_folder(self, key: str) -> Path:
        return self.runs / key

    def lock_file(self, name: str) -> Path:
        return self.folder / "locks" / f"{name}.lock"

    def probes(self, source: Path) -> Path:
        """The folder for what `scan` has learned about the files of a source."""
        return self.folder / "files" / f"probes-{digest(str(source.resolve()))}"

    def file_cache(self, kind: str, folder: Path) -> FileCache:
        """What has been learned about the files under `folder`."""
        return FileCache(self.folder / "files" / f"{kind}-{digest(str(folder.resolve()))}.json")
