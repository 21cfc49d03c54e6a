"""Which items each workspace and each latents table references: the roots for pruning. See docs/store.md."""

import hashlib
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import atomic, check_format, locked, read_json, write_json, write_text
from pipeline_lib.store.keys import key_array, key_order
from pipeline_lib.store.pack import ENTRY
from pipeline_lib.utils.hashing import digest, file_md5

FORMAT_VERSION = 1
_ID_FILE = ".dvc/tmp/reelmill-id"
_KEY_SET_NAME = re.compile(r"[0-9a-f]{32}")


@dataclass(frozen=True)
class Workspace:
    """Where the stages run: a workspace, or the temporary copy of one that an experiment has."""

    folder: Path
    root: Path
    key_set: str  # the name of the one that it references now
    record: Path
    is_visible: bool  # from this machine


class References:
    """Key sets, each named by its hash, and the workspaces and latents tables that reference them.

    A job references its key set before it looks for the items, so pruning never takes those of a running job.
    """

    def __init__(self, folder: Path, lock_file: Path) -> None:
        self.folder = folder
        self._lock_file = lock_file

    def locked(self) -> AbstractContextManager[None]:
        return locked(self._lock_file, "The store is being pruned; waiting for that.")

    def claim(self, root: Path, keys: Iterable[str] | np.ndarray) -> None:
        """Have this workspace reference these keys, in place of those that it referenced before."""
        array = _as_array(keys)
        name = _name_of(array)
        with self.locked():
            self._write(name, array)
            self._record(root, name)

    def claim_again(self, root: Path, name: str) -> bool:
        """Have this workspace reference an earlier key set. False if that has been pruned since."""
        if not _KEY_SET_NAME.fullmatch(name):
            return False
        with self.locked():
            exists = (self.folder / f"{name}.npy").is_file()
            if exists:
                self._record(root, name)
        return exists

    def add(self, root: Path, keys: Iterable[str]) -> None:
        """Add keys to the key set that this workspace references, if it has one."""
        array = _as_array(keys)
        with self.locked():
            if name := self.latest(root):
                self._write(f"{name}.{_name_of(array)}", array)

    def link(self, table: Path, name: str) -> None:
        """Record that whatever has this latents table references the key set `name`."""
        (self.folder / f"{name}.{file_md5(table)}.table").touch()

    def latest(self, root: Path) -> str | None:
        """The name of the key set that this workspace references."""
        with suppress(FileNotFoundError):
            return self._read(self._record_file(root)).key_set
        return None

    def workspaces(self) -> list[Workspace]:
        return [self._read(path) for path in sorted(self.folder.glob("[!.]*.json"))]

    def key_sets(self) -> set[str]:
        return {path.name.partition(".")[0] for path in self.folder.glob("[!.]*.npy")}

    def key_sets_of(self, table_md5: str) -> set[str]:
        return {path.name.partition(".")[0] for path in self.folder.glob(f"*.{table_md5}.table")}

    def keys(self, key_sets: Iterable[str]) -> Iterator[np.ndarray]:
        for path in (path for name in key_sets for path in self.folder.glob(f"{name}*.npy")):
            try:
                array = np.load(path)
                if array.dtype != ENTRY["key"] or _name_of(array) != path.stem.rpartition(".")[2]:
                    raise ValueError
            except Exception as error:  # numpy parses the header as Python, and may raise anything.
                raise ReelmillError(f"{path} is damaged. Delete it, and run `dvc repro extract`.") from error
            yield array

    def forget_all_but(self, key_sets: set[str]) -> None:
        for path in (*self.folder.glob("[!.]*.npy"), *self.folder.glob("[!.]*.table")):
            if path.name.partition(".")[0] not in key_sets:
                path.unlink()

    def _write(self, name: str, keys: np.ndarray) -> None:
        path = self.folder / f"{name}.npy"
        if not path.exists():
            with atomic(path) as partial, partial.open("wb") as file:
                np.save(file, keys)

    def _record(self, root: Path, name: str) -> None:
        record = {"format_version": FORMAT_VERSION, **self._identity(root), "was": str(root.resolve()), "claim": name}
        write_json(self._record_file(root), record)

    def _record_file(self, root: Path) -> Path:
        return self.folder / f"{digest(self._identity(root))}.json"

    def _identity(self, root: Path) -> dict[str, str]:
        """What tells a workspace apart. One that holds the store is named from there, so the two can move together."""
        root = root.resolve()
        store = self.folder.resolve()
        here = Path.cwd()
        folder = str(here.relative_to(root) if here.is_relative_to(root / ".dvc") else Path())
        if store.is_relative_to(root):
            return {"root": os.path.relpath(root, store), "folder": folder, "id": ""}
        if (root / ".dvc").is_dir() and not _id_of(root):  # Containers and rented machines share their paths.
            write_text(root / _ID_FILE, uuid.uuid4().hex)
        return {"root": str(root), "folder": folder, "id": _id_of(root)}

    def _read(self, path: Path) -> Workspace:
        record = read_json(path)
        check_format(path, record.get("format_version"), FORMAT_VERSION)
        if not _KEY_SET_NAME.fullmatch(str(record.get("claim"))):
            raise ReelmillError(f"{path} is damaged. Delete it, and run `dvc repro extract`.")
        roots = (self.folder / record["root"]).resolve(), Path(record["was"])
        seen = [each for each in roots if (each / "params.yaml").is_file() and record["id"] in ("", _id_of(each))]
        root = seen[0] if seen else roots[1]
        return Workspace(root / record["folder"], root, record["claim"], path, bool(seen))


def _id_of(root: Path) -> str:
    return (root / _ID_FILE).read_text("utf-8") if (root / _ID_FILE).is_file() else ""


def _name_of(keys: np.ndarray) -> str:
    return hashlib.sha256(keys.data).hexdigest()[:32]


def _as_array(keys: Iterable[str] | np.ndarray) -> np.ndarray:
    array = key_array(keys)
    return array[key_order(array)]
