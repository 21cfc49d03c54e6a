"""What `train.init_from` points at, found and checked without reading a tensor."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import user_path
from pipeline_lib.hashing import digest
from pipeline_lib.store.checkpoints import META, Checkpoint, Checkpoints
from pipeline_lib.store.layout import Store

_KINDS = "Give a run's key or folder, one of its checkpoints, or a copy of outputs/train/weights"


@dataclass(frozen=True)
class Origin:
    folder: Path
    checkpoint: Checkpoint | None  # None for a folder of weights

    @classmethod
    def find(cls, name: str, root: Path, store: Store) -> "Origin":
        folder = user_path(name, root)
        if not folder.exists() and (store.runs / name).is_dir():
            folder = store.runs / name
        if folder.resolve().is_relative_to(root.resolve() / "outputs"):
            raise ReelmillError(
                f"{name} lies in outputs/, which DVC clears before it trains. Copy it elsewhere, or give the run's "
                f"key, which `train` prints and which names its folder in {store.runs}"
            )
        if not folder.is_dir():
            raise ReelmillError(f"there is no folder {folder}, and no such run in {store.runs}. {_KINDS}")
        checkpoints = Checkpoints(folder)
        if steps := checkpoints.steps():
            folder = checkpoints.folder_of(steps[0])
        if steps or (folder / META).exists():
            if not (checkpoint := Checkpoint.read(folder)):
                raise ReelmillError(f"{folder} is damaged. Give another of that run's checkpoints")
            return cls(folder, checkpoint)
        if not any(cls(folder, None)._weight_files()):
            raise ReelmillError(f"{folder} holds neither a checkpoint nor trained weights. {_KINDS}")
        return cls(folder, None)

    @property
    def has_ema(self) -> bool:
        if self.checkpoint and "shapes" in self.checkpoint.meta:
            return any(key.startswith("ema/") for key in self.checkpoint.meta["shapes"])
        return (self.folder / "ema").is_dir()

    def digest(self, store: Store) -> str:
        """Of its content, wherever that lies."""
        if self.checkpoint:
            return digest(self.checkpoint.meta["files"])
        hashes = store.file_cache("weights", self.folder).hashes(list(self._weight_files()), self.folder)
        return digest({path.relative_to(self.folder).as_posix(): each for path, each in hashes.items()})

    def _weight_files(self) -> Iterator[Path]:
        for pattern in ("raw/", "ema/") if (self.folder / "raw").is_dir() else ("",):
            yield from self.folder.glob(f"{pattern}[!.]*.safetensors")
