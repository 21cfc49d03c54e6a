"""Which items each workspace and each latents table needs, so that pruning can spare them. See docs/store.md."""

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
from pipeline_lib.store.pack import ENTRY
from pipeline_lib.utils.hashing import digest, file_md5

FORMAT_VERSION = 1
_ID_FILE = ".dvc/tmp/reelmill-id"
_CLAIM = re.compile(r"[0-9a-f]{32}")


@dataclass(frozen=True)
class Place:
    """Where the stages run: a workspace, or the temporary copy of one that an experiment has."""

    folder: Path
    root: Path
    claim: str  # its latest
    record: Path
    is_visible: bool  # from this machine


class References:
    """A claim is a set of keys. It is made before the items are looked for, so a running job's are always claimed."""

    def __init__(self, folder: Path, lock_file: Path) -> None:
        self.folder, self._lock_file = folder, lock_file

    def locked(self) -> AbstractContextManager[None]:
        return locked(self._lock_file, "The store is being pruned; waiting for that.")

    def claim(self, root: Path, keys: Iterable[str]) -> None:
        """In the place of this place's claim before."""
        held = _as_array(keys)
        with self.locked():
            self._write(name := _name_of(held), held)
            self._record(root, name)

    def claim_again(self, root: Path, name: str) -> bool:
        """False if it has been pruned since."""
        if not _CLAIM.fullmatch(name):
            return False
        with self.locked():
            if exists := (self.folder / f"{name}.npy").is_file():
                self._record(root, name)
        return exists

    def add(self, root: Path, keys: Iterable[str]) -> None:
        """To this place's claim, if it has one."""
        held = _as_array(keys)
        with self.locked():
            if name := self.latest(root):
                self._write(f"{name}.{_name_of(held)}", held)

    def link(self, table: Path, name: str) -> None:
        """Whatever has this latents table needs that claim."""
        (self.folder / f"{name}.{file_md5(table)}.table").touch()

    def latest(self, root: Path) -> str | None:
        with suppress(FileNotFoundError):
            return self._read(self._record_file(root)).claim
        return None

    def places(self) -> list[Place]:
        return [self._read(path) for path in sorted(self.folder.glob("[!.]*.json"))]

    def claims(self) -> set[str]:
        return {path.name.partition(".")[0] for path in self.folder.glob("[!.]*.npy")}

    def claims_of(self, table_md5: str) -> set[str]:
        return {path.name.partition(".")[0] for path in self.folder.glob(f"*.{table_md5}.table")}

    def keys(self, claims: Iterable[str]) -> Iterator[np.ndarray]:
        for path in (path for name in claims for path in self.folder.glob(f"{name}*.npy")):
            try:
                held = np.load(path)
                if held.dtype != ENTRY["key"] or _name_of(held) != path.stem.rpartition(".")[2]:
                    raise ValueError
            except Exception as error:  # numpy parses the header as Python, and may raise anything.
                raise ReelmillError(f"{path} is damaged. Delete it, and run `dvc repro extract`.") from error
            yield held

    def forget_all_but(self, claims: set[str]) -> None:
        for path in (*self.folder.glob("[!.]*.npy"), *self.folder.glob("[!.]*.table")):
            if path.name.partition(".")[0] not in claims:
                path.unlink()

    def _write(self, name: str, keys: np.ndarray) -> None:
        if not (path := self.folder / f"{name}.npy").exists():
            with atomic(path) as partial, partial.open("wb") as file:
                np.save(file, keys)

    def _record(self, root: Path, name: str) -> None:
        record = {"format_version": FORMAT_VERSION, **self._names(root), "was": str(root.resolve()), "claim": name}
        write_json(self._record_file(root), record)

    def _record_file(self, root: Path) -> Path:
        return self.folder / f"{digest(self._names(root))}.json"

    def _names(self, root: Path) -> dict[str, str]:
        """A workspace that holds the store is named from there, so that the two can move together."""
        root, store, here = root.resolve(), self.folder.resolve(), Path.cwd()
        folder = str(here.relative_to(root) if here.is_relative_to(root / ".dvc") else Path())
        if store.is_relative_to(root):
            return {"root": os.path.relpath(root, store), "folder": folder, "id": ""}
        if (root / ".dvc").is_dir() and not _id_of(root):  # Containers and rented machines share their paths.
            write_text(root / _ID_FILE, uuid.uuid4().hex)
        return {"root": str(root), "folder": folder, "id": _id_of(root)}

    def _read(self, path: Path) -> Place:
        record = read_json(path)
        check_format(path, record.get("format_version"), FORMAT_VERSION)
        if not _CLAIM.fullmatch(str(record.get("claim"))):
            raise ReelmillError(f"{path} is damaged. Delete it, and run `dvc repro extract`.")
        roots = (self.folder / record["root"]).resolve(), Path(record["was"])
        seen = [each for each in roots if (each / "params.yaml").is_file() and record["id"] in ("", _id_of(each))]
        root = seen[0] if seen else roots[1]
        return Place(root / record["folder"], root, record["claim"], path, bool(seen))


def _id_of(root: Path) -> str:
    return (root / _ID_FILE).read_text("utf-8") if (root / _ID_FILE).is_file() else ""


def _name_of(keys: np.ndarray) -> str:
    return hashlib.sha256(keys.tobytes()).hexdigest()[:32]


def _as_array(keys: Iterable[str]) -> np.ndarray:
    held = np.fromiter(keys, ENTRY["key"])
    held.sort()
    return held
