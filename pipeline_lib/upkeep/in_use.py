"""What the workspaces, branches, tags and experiments that share a store still refer to."""

import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pipeline_lib.dvc_files import cache_file, locked_outputs, parse_lock
from pipeline_lib.errors import ReelmillError
from pipeline_lib.hashing import file_md5
from pipeline_lib.store.pack import ENTRY
from pipeline_lib.store.uses import Place, Uses
from pipeline_lib.tables import LATENTS, read_table

_TABLE, _LOG = "data/latents.parquet", "outputs/train/log.csv"
_STACKS = ("refs/stash", "refs/exps/stash", "refs/exps/celery/stash", "refs/exps/celery/failed")  # with DVC's queues


@dataclass
class InUse:
    roots: list[Path]
    claims: set[str] = field(default_factory=set)
    keys: list[np.ndarray] = field(default_factory=list)
    logs: set[str] = field(default_factory=set)  # the MD5 of each log.csv, by which a run is known
    texts: set[str] = field(default_factory=set)  # of each params.yaml, which may name a run
    versions: int = 0
    ended: list[Place] = field(default_factory=list)  # experiments' temporary copies that are gone
    absent: list[Place] = field(default_factory=list)  # workspaces that cannot be seen from here

    @classmethod
    def find(cls, uses: Uses, root: Path) -> "InUse":
        """Folders go before commits, since an experiment is committed before its folder is deleted."""
        places = uses.places()
        found = cls(list(dict.fromkeys([root.resolve(), *(place.root for place in places if place.is_visible)])))
        folders = list(found.roots)
        for place in places:
            if not place.is_visible:
                found.absent.append(place)
            elif place.folder.is_dir():
                found.claims.add(place.claim)
                folders.append(place.folder)
            else:
                found.ended.append(place)
        tables = {md5: path for folder in dict.fromkeys(folders) for md5, path in found._in_folder(folder)}
        tables = {md5: path for each in found.roots for md5, path in found._in_commits(each)} | tables
        if found.absent:  # Their experiments cannot be seen either.
            found.claims |= uses.claims()
        for md5, path in tables.items():
            found.claims |= (claims := uses.claims_of(md5))
            if not claims and path.is_file():  # It is from a release that made no claims.
                found.keys.append(_keys_in(path))
        found.keys += uses.keys(found.claims)
        return found

    def _in_folder(self, folder: Path) -> Iterator[tuple[str, Path]]:
        with suppress(FileNotFoundError):
            self.texts.add((folder / "params.yaml").read_text("utf-8", "replace"))
        with suppress(FileNotFoundError):
            yield from self._in_lock((folder / "dvc.lock").read_bytes(), folder, f"{folder / 'dvc.lock'}")
        with suppress(FileNotFoundError):
            self.logs.add(file_md5(folder / _LOG))
        with suppress(FileNotFoundError):
            yield file_md5(folder / _TABLE), folder / _TABLE

    def _in_commits(self, root: Path) -> Iterator[tuple[str, Path]]:
        listed = _git(root, "for-each-ref", "--format=%(objectname)")
        if listed is None:
            raise ReelmillError(f"git cannot list the experiments of {root}. Run `git status` there to see why.")
        stashed = b"".join(_git(root, "reflog", "show", "--format=%H", stack, "--") or b"" for stack in _STACKS)
        for commit in dict.fromkeys(["HEAD", *(listed + stashed).decode().split()]):
            self.texts.add((_git(root, "show", f"{commit}:./params.yaml") or b"").decode(errors="replace"))
            if lock := _git(root, "show", f"{commit}:./dvc.lock"):
                self.versions += commit != "HEAD"
                yield from self._in_lock(lock, root, f"the dvc.lock of {commit[:7]} in {root}")

    def _in_lock(self, lock: bytes, root: Path, name: str) -> Iterator[tuple[str, Path]]:
        outputs = locked_outputs(parse_lock(lock, name))
        self.logs.add(str(outputs.get(_LOG)))
        if path := cache_file(root, md5 := outputs.get(_TABLE, "")):
            yield md5, path


def _keys_in(table: Path) -> np.ndarray:
    rows = read_table(table, LATENTS, set(LATENTS.names) - {"latent_key", "text_keys"})
    return np.array([*rows["latent_key"], *rows["text_keys"].explode().unique()], ENTRY["key"])


def _git(root: Path, *arguments: str) -> bytes | None:
    done = subprocess.run(["git", *arguments], cwd=root, capture_output=True)
    return None if done.returncode else done.stdout
