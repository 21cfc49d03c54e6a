"""Delete from a store what no workspace, branch, tag or experiment refers to, while jobs go on using it.

Each run cost GPU hours, so any doubt keeps one.
"""

import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from pipeline_lib.checkpoint.folders import LORA_FOLDER, RECORD, Checkpoint
from pipeline_lib.checkpoint.lineage import Lineage
from pipeline_lib.checkpoint.step_log import log_md5, read_log
from pipeline_lib.console import format_bytes, pluralize, say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import make_lock_folder, partial_path, remove
from pipeline_lib.maintenance.inventory import checkpoint_folders, run_folders, run_names, size_of
from pipeline_lib.store import Store
from pipeline_lib.store.keys import KEY, distinct_keys, key_array, may_be_among
from pipeline_lib.store.pack import ENTRY, copy_items
from pipeline_lib.store.pack_store import PackStore, abandoned
from pipeline_lib.store.references import References, Workspace
from pipeline_lib.tables import LATENTS, open_table
from pipeline_lib.utils.dvc_files import cache_file, locked_outputs, parse_lock
from pipeline_lib.utils.hashing import file_md5, signature

_TABLE = "data/latents.parquet"
_LOG = "outputs/train/log.csv"
_STASHES = ("refs/stash", "refs/exps/stash", "refs/exps/celery/stash", "refs/exps/celery/failed")  # with DVC's queues


@dataclass
class Referenced:
    """All that the workspaces of a store reference, in their folders and in their git history."""

    roots: list[Path]
    key_sets: set[str] = field(default_factory=set)
    tables: list[Path] = field(default_factory=list)  # of latents, from a release that recorded no references
    logs: set[str] = field(default_factory=set)  # the MD5 of each log.csv, by which a run is known
    params_texts: set[str] = field(default_factory=set)  # of each params.yaml, which may name a run
    versions: int = 0
    ended: list[Workspace] = field(default_factory=list)  # experiments' temporary copies that are gone
    absent: list[Workspace] = field(default_factory=list)  # workspaces that cannot be seen from here

    @classmethod
    def find(cls, references: References, root: Path) -> "Referenced":
        """Collect it. Folders are read before commits: an experiment is committed before its folder is deleted."""
        workspaces = references.workspaces()
        found = cls(
            list(dict.fromkeys([root.resolve(), *(workspace.root for workspace in workspaces if workspace.is_visible)]))
        )
        folders = list(found.roots)
        for workspace in workspaces:
            if not workspace.is_visible:
                found.absent.append(workspace)
            elif workspace.folder.is_dir():
                found.key_sets.add(workspace.key_set)
                folders.append(workspace.folder)
            else:
                found.ended.append(workspace)
        tables = {md5: path for folder in dict.fromkeys(folders) for md5, path in found._in_folder(folder)}
        tables = {md5: path for each in found.roots for md5, path in found._in_commits(each)} | tables
        if found.absent:  # Their experiments cannot be seen either.
            found.key_sets |= references.key_sets()
        for md5, path in tables.items():
            key_sets = references.key_sets_of(md5)
            found.key_sets |= key_sets
            if not key_sets and path.is_file():
                found.tables.append(path)
        return found

    def keys(self, references: References) -> Iterator[np.ndarray]:
        """One array at a time: each may have tens of millions."""
        yield from map(_keys_in, self.tables)
        yield from references.keys(self.key_sets)

    def _in_folder(self, folder: Path) -> Iterator[tuple[str, Path]]:
        with suppress(FileNotFoundError):
            self.params_texts.add((folder / "params.yaml").read_text("utf-8", "replace"))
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
        stashed = b"".join(_git(root, "reflog", "show", "--format=%H", stash, "--") or b"" for stash in _STASHES)
        for commit in dict.fromkeys(["HEAD", *(listed + stashed).decode().split()]):
            self.params_texts.add((_git(root, "show", f"{commit}:./params.yaml") or b"").decode(errors="replace"))
            if lock := _git(root, "show", f"{commit}:./dvc.lock"):
                if commit != "HEAD":
                    self.versions += 1
                yield from self._in_lock(lock, root, f"the dvc.lock of {commit[:7]} in {root}")

    def _in_lock(self, lock: bytes, root: Path, name: str) -> Iterator[tuple[str, Path]]:
        outputs = locked_outputs(parse_lock(lock, name))
        self.logs.add(str(outputs.get(_LOG)))
        md5 = outputs.get(_TABLE, "")
        if path := cache_file(root, md5):
            yield md5, path


def _keys_in(table: Path) -> np.ndarray:
    batches = open_table(table, LATENTS, of_any_size=True).batches(["latent_key", "text_keys"])
    return distinct_keys(key_array([*rows["latent_key"], *rows["text_keys"].explode()]) for rows in batches)


def _git(root: Path, *arguments: str) -> bytes | None:
    done = subprocess.run(["git", *arguments], cwd=root, capture_output=True)
    return None if done.returncode else done.stdout


class IdleRuns:
    """The runs that no process is training when this is made. Only those can be pruned, if they stay idle."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._starts = dict[Path, str]()
        make_lock_folder(store.lock_file("run").parent)
        for run in run_folders(store):
            with self._try_lock(run) as is_locked:
                if is_locked:
                    self._starts[run] = _last_start(run)

    def prune(self, run: Path, name: str, used: Referenced, delete: bool) -> int:
        """Say whether a run is kept, delete it if it is unused and `delete` is set, and return its unused bytes."""
        with self._try_lock(run) as is_locked:
            is_idle = is_locked and self._starts.get(run) == _last_start(run)
            reason = _why_kept(run, used) if is_idle else "it is running"
            if reason:
                say(f"  run {name} is kept: {reason}")
                return 0
            parts = [each for each in run.iterdir() if each.name != LORA_FOLDER]
            steps = ", ".join(str(int(each.name[5:])) for each in checkpoint_folders(run)[::-1]) or "none"
            size = sum(map(size_of, parts))
            say(f"  run {name}: unused, {format_bytes(size)}, steps {steps}")
            if delete:
                for part in parts:  # Renamed first, so that a kill cannot leave half under its name.
                    remove(part.rename(partial_path(run / "pruned")))
                if not any(run.iterdir()):
                    run.rmdir()
        return size

    @contextmanager
    def _try_lock(self, run: Path) -> Iterator[bool]:
        """Hold a run's locks for the block, if no process has them. Yields whether it got them."""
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


def _why_kept(run: Path, used: Referenced) -> str | None:
    found = [Checkpoint.read(folder) for folder in checkpoint_folders(run)]
    logs = [read_log(each) for each in found if each]
    if any(run.name in text for text in used.params_texts):
        return "a params.yaml names it"
    if any(run == earlier for other in run.parent.glob("[!.]*") for earlier, _ in Lineage.of(other).parts[:-1]):
        return "another run continues it"
    if any(log_md5(log.text) in used.logs for log in logs):
        return "a workspace or experiment has its result"
    if not all(found) or not all(log.is_intact for log in logs):
        return "it is damaged, so what uses it is not known"
    if found and found[0] and not found[0].meta["final"]:
        return "it is unfinished, and can go on; delete its folder if it never will"
    if [each.name for each in run.iterdir()] == [LORA_FOLDER]:
        return "it has only LoRA snapshots, which are never pruned"
    return "a workspace that cannot be seen may use it" if used.absent else None


class _Rewrite(NamedTuple):
    pack: Path
    kept: np.ndarray  # its entries that stay
    unused: int  # how many do not


def prune(store: Store, root: Path, delete: bool, runs: bool) -> None:
    """`reelmill store prune`: list what is unreferenced, and with `delete` remove it; with `runs`, checkpoints too.

    A stage that starts meanwhile waits. One that is running references its items, and holds its run's lock.
    """
    with store.references.locked():
        idle = IdleRuns(store)  # First, since one that ends from now on may be in no dvc.lock yet.
        used = Referenced.find(store.references, root)
        say(f"Sparing {', '.join(map(str, used.roots))}, and branches, tags and experiments: {used.versions}")
        for absent in used.absent:
            say(f"{absent.root} cannot be seen, so all that it may use is kept. If it is gone, delete {absent.record}")
        rewrites = _to_rewrite((store.latents, store.text), used.keys(store.references))
        # The disk may be full, so all that can just be deleted goes before any pack is written.
        run_bytes = 0
        for run, name in run_names(run_folders(store)).items():
            run_bytes += idle.prune(run, name, used, delete and runs)
        freed = _prune_items(rewrites, delete)
        if delete:
            store.references.forget_all_but(used.key_sets)
            for workspace in used.ended:
                workspace.record.unlink()

    if runs:
        freed += run_bytes
    if delete:
        outcome = f"Freed {format_bytes(freed)}."
    else:
        outcome = f"Nothing was deleted. With --delete, this frees {format_bytes(freed)}."
    if run_bytes and not runs:
        outcome += f" With --runs, the unused runs go too: {format_bytes(run_bytes)} more."
    say(outcome)


def _prune_items(rewrites: dict[PackStore, list[_Rewrite]], delete: bool) -> int:
    """Count the unreferenced latents and embeddings, remove them if `delete` is set, and return their bytes."""
    freed = 0
    to_compact = []
    markers: list[Path] = []
    for pack_store, packs in rewrites.items():
        leftovers = list(abandoned(pack_store.folder))
        size = sum(map(size_of, leftovers)) + sum(size_of(pack) - _bytes_of(kept) for pack, kept, _ in packs)
        unused = sum(count for _, _, count in packs)
        say(f"  {pack_store.folder.name}: {pluralize(unused, 'item')} unused, {format_bytes(size)}")
        freed += size
        markers += pack_store.folder.glob("*.*.damaged")
        to_compact += [(pack, kept) for pack, kept, _ in packs]
        if delete:
            for path in leftovers:
                remove(path)
    if delete:
        for pack, kept in sorted(to_compact, key=lambda each: _bytes_of(each[1])):
            _compact(pack, kept)
        for marker in markers:  # Listed once, since a folder may hold very many packs.
            if not marker.with_name(f"{marker.name.partition('.')[0]}.pack").exists():
                marker.unlink()
    return freed


def _bytes_of(entries: np.ndarray) -> int:
    return int(entries["size"].sum()) + entries.nbytes


def _compact(pack: Path, kept: np.ndarray) -> None:
    """Replace a pack by one with only the `kept` entries, which is written before the old one goes."""
    if len(kept):
        copy_items(pack, kept, pack.parent)
    with suppress(PermissionError):  # On Windows, while it is being read. The next pruning takes it.
        pack.unlink()


def _to_rewrite(pack_stores: Sequence[PackStore], key_sets: Iterable[np.ndarray]) -> dict[PackStore, list[_Rewrite]]:
    """Each folder's packs that have something unused or damaged."""
    marked = {stem for each in pack_stores for stem in each.marked_packs()}
    packs = [(each, pack, entries) for each in pack_stores for pack, entries in each.packs()]
    keys = np.concatenate([np.empty(0, KEY), *(entries["key"] for *_, entries in packs if entries is not None)])
    is_used = may_be_among(keys, key_sets)
    rewrites: dict[PackStore, list[_Rewrite]] = {each: [] for each in pack_stores}
    first = 0
    for pack_store, pack, entries in packs:
        held = np.empty(0, ENTRY) if entries is None else entries
        stays = is_used[first : first + len(held)]
        first += len(held)
        if entries is None or not stays.all() or pack.stem in marked:
            rewrites[pack_store].append(_Rewrite(pack, held[stays], int((~stays).sum())))
    return rewrites
