"""Delete from a store what no workspace, branch, tag or experiment refers to, while jobs go on using it.

Each run cost GPU hours, so any doubt keeps one.
"""

import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from pipeline_lib.checkpoint.folders import LOG, LORA_FOLDER, RECORD, Checkpoint
from pipeline_lib.console import format_bytes, pluralize, say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import make_lock_folder, partial_path, remove
from pipeline_lib.maintenance.inventory import checkpoint_folders, run_folders, run_names, size_of
from pipeline_lib.store import Store
from pipeline_lib.store.pack import ENTRY, copy_items
from pipeline_lib.store.pack_store import PackStore, abandoned
from pipeline_lib.store.references import Place, References
from pipeline_lib.tables import LATENTS, read_table
from pipeline_lib.utils.dvc_files import cache_file, locked_outputs, parse_lock
from pipeline_lib.utils.hashing import file_md5, file_sha256, signature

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
    def find(cls, uses: References, root: Path) -> "InUse":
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


class IdleRuns:
    def __init__(self, store: Store) -> None:
        self._store, self._starts = store, dict[Path, str]()
        make_lock_folder(store.lock_file("run").parent)
        for run in run_folders(store):
            with self._taking(run) as is_taken:
                if is_taken:
                    self._starts[run] = _last_start(run)

    def prune(self, run: Path, name: str, used: InUse, delete: bool) -> int:
        """Says what becomes of it, and returns the bytes that are unused."""
        with self._taking(run) as is_taken:
            is_idle = is_taken and self._starts.get(run) == _last_start(run)
            if reason := _why_kept(run, used) if is_idle else "it is running":
                say(f"  run {name} is kept: {reason}")
                return 0
            parts = [each for each in run.iterdir() if each.name != LORA_FOLDER]
            steps = ", ".join(str(int(each.name[5:])) for each in checkpoint_folders(run)[::-1]) or "none"
            say(f"  run {name}: unused, {format_bytes(size := sum(map(size_of, parts)))}, steps {steps}")
            for part in parts if delete else ():  # Renamed first, so that a kill cannot leave half under its name.
                remove(part.rename(partial_path(run / "pruned")))
            if delete and not any(run.iterdir()):
                run.rmdir()
        return size

    @contextmanager
    def _taking(self, run: Path) -> Iterator[bool]:
        """Its locks, if no process has them."""
        with ExitStack() as locks:
            try:
                for holder in ("run", "workers"):
                    locks.enter_context(FileLock(self._store.lock_file(f"{holder}-{run.name}"), timeout=0))
            except Timeout:
                yield False
            else:
                yield True


def _last_start(run: Path) -> str:
    return signature(run / RECORD) if (run / RECORD).exists() else ""


def _why_kept(run: Path, used: InUse) -> str | None:
    found = [Checkpoint.read(folder) for folder in checkpoint_folders(run)]
    logs = {each.folder / LOG: each.meta["files"].get(LOG) for each in found if each}
    if any(run.name in text for text in used.texts):
        return "a params.yaml names it"
    if any(log.is_file() and file_md5(log) in used.logs for log in logs):
        return "a workspace or experiment has its result"
    if not all(found) or not all(log.is_file() and file_sha256(log) == sha256 for log, sha256 in logs.items()):
        return "it is damaged, so what uses it is not known"
    if found and found[0] and not found[0].meta["final"]:
        return "it is unfinished, and can go on; delete its folder if it never will"
    if [each.name for each in run.iterdir()] == [LORA_FOLDER]:
        return "it has only ready LoRAs, which are never pruned"
    return "a workspace that cannot be seen may use it" if used.absent else None


def prune(store: Store, root: Path, delete: bool, runs: bool) -> None:
    """A stage that starts meanwhile waits. One that is running has claimed its items, and holds its run's lock."""
    with store.references.locked():
        idle = IdleRuns(store)  # First, since one that ends from now on may be in no dvc.lock yet.
        used = InUse.find(store.references, root)
        say(f"Sparing {', '.join(map(str, used.roots))}, and branches, tags and experiments: {used.versions}")
        for place in used.absent:
            say(f"{place.root} cannot be seen, so all that it may use is kept. If it is gone, delete {place.record}")
        keys = np.sort(np.concatenate([np.empty(0, ENTRY["key"]), *used.keys]))
        # The disk may be full, so all that can just be deleted goes before any pack is written.
        in_runs = sum(
            idle.prune(run, name, used, delete and runs) for run, name in run_names(run_folders(store)).items()
        )
        freed, shrinking = 0, []
        for shelf in (store.latents, store.text):
            packs, leftovers = list(_to_rewrite(shelf, keys)), list(abandoned(shelf.folder))
            size = sum(map(size_of, leftovers)) + sum(size_of(pack) - _bytes_of(staying) for pack, staying, _ in packs)
            say(
                f"  {shelf.folder.name}: {pluralize(sum(unused for _, _, unused in packs), 'item')} unused, "
                f"{format_bytes(size)}"
            )
            freed += size
            shrinking += [(pack, staying) for pack, staying, _ in packs]
            for path in leftovers if delete else ():
                remove(path)
        if delete:
            for pack, staying in sorted(shrinking, key=lambda each: _bytes_of(each[1])):
                _shrink(pack, staying)
            store.references.forget_all_but(used.claims)
            for place in used.ended:
                place.record.unlink()
    freed, more = freed + in_runs * runs, f" With --runs, the unused runs go too: {format_bytes(in_runs)} more."
    outcome = (
        f"Freed {format_bytes(freed)}."
        if delete
        else f"Nothing was deleted. With --delete, this frees {format_bytes(freed)}."
    )
    say(outcome + more * bool(in_runs and not runs))


def _bytes_of(entries: np.ndarray) -> int:
    return int(entries["size"].sum()) + entries.nbytes


def _shrink(pack: Path, staying: np.ndarray) -> None:
    """What stays is in a new pack before the old one goes."""
    if len(staying):
        copy_items(pack, staying, pack.parent)
    for path in (pack, *pack.parent.glob(f"{pack.stem}.*.damaged")):
        with suppress(PermissionError):  # On Windows, while it is being read. The next pruning takes it.
            path.unlink()


def _to_rewrite(shelf: PackStore, keys: np.ndarray) -> Iterator[tuple[Path, np.ndarray, int]]:
    """Each pack that has something unused or damaged, the entries that stay, and how many do not."""
    marked = {marker.name.partition(".")[0] for marker in shelf.folder.glob("*.*.damaged")}
    for pack, entries in shelf.packs():
        held = np.empty(0, ENTRY) if entries is None else entries
        staying = held[np.searchsorted(keys, held["key"], "right") > np.searchsorted(keys, held["key"], "left")]
        if entries is None or len(staying) < len(held) or pack.stem in marked:
            yield pack, staying, len(held) - len(staying)
