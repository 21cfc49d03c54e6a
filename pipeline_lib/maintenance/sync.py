"""Copy a store's items, and if asked its checkpoints, to and from any place that fsspec reaches."""

import re
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec
import numpy as np

from pipeline_lib.checkpoint.folders import META, RECORD, VALIDATION_FILE, Checkpoint
from pipeline_lib.checkpoint.step_log import PARTS_FOLDER, is_sound_part, part_files
from pipeline_lib.console import format_bytes, pluralize, progress, say
from pipeline_lib.errors import ReelmillError, first_line, is_disk_full
from pipeline_lib.fileio import PARTIAL_SUFFIX, atomic, locked
from pipeline_lib.maintenance.inventory import checkpoint_folders, run_folders
from pipeline_lib.store import Store
from pipeline_lib.store.pack import ENTRY, DamagedPack, copy_items, index_of
from pipeline_lib.store.pack_store import PackStore

_CHECKPOINT = re.compile(r"[0-9a-f]{32}/step-\d{9}")
_CHECKPOINT_FILE = re.compile(r"\.metadata|(\w+/)?\w[\w.-]*")
_REFERENCE_FILE = re.compile(r"[0-9a-f][0-9a-f.]+\.(npy|table)")
_RUN_FILES = (RECORD, VALIDATION_FILE)
# There a file appears whole by itself, a rename is a copy, and making a folder may make a bucket.
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "az", "oss"}

Packs = Iterable[tuple[Any, np.ndarray]]


class _Remote:
    def __init__(self, url: str) -> None:
        self.name = re.sub(r"://[^/@]*@", "://", url)  # without a password
        try:
            self.files, self.root = fsspec.url_to_fs(url)
        except (ImportError, ValueError) as error:
            fix = "Give a folder or a URL such as s3://bucket/store, and install its driver, such as s3fs or gcsfs."
            raise ReelmillError(f"{self.name} cannot be opened: {first_line(error)}. {fix}") from error
        protocols = self.files.protocol
        self._has_buckets = bool(_OBJECT_STORES & set([protocols] if isinstance(protocols, str) else protocols))
        if self._has_buckets and not self.files.exists(bucket := self.root.lstrip("/").partition("/")[0]):
            raise ReelmillError(f"{self.name}: there is no bucket {bucket}. Check its name and your credentials.")

    def packs(self, pack_store: PackStore) -> Packs:
        for path in self.listed(pack_store.folder.name):
            if re.fullmatch(r"[0-9a-f]+\.pack", PurePosixPath(path).name):
                try:
                    with self.files.open(path, "rb") as file:
                        yield path, index_of(file, path)[0]
                except DamagedPack:
                    say(f"{path} in {self.name} is damaged, and is skipped.")

    def listed(self, folder: str, kind: str | None = None) -> list[str]:
        """The paths within a remote folder, without links. `kind` keeps only those of type "file" or "directory"."""
        with suppress(FileNotFoundError, NotADirectoryError):
            found = self.files.ls(f"{self.root}/{folder}", detail=True)
            found = [each for each in found if not each.get("islink")]  # A link may lead anywhere.
            return sorted(each["name"] for each in found if kind in (None, each["type"]))
        return []

    def checkpoints(self) -> list[str]:
        """The remote's complete checkpoints, each as `KEY/step-…`."""
        steps = (f"{run}/{step}" for run in self.names("runs") for step in self.names(f"runs/{run}"))
        return [each for each in filter(_CHECKPOINT.fullmatch, steps) if META in self.names(f"runs/{each}")]

    def names(self, folder: str, kind: str | None = None) -> list[str]:
        return [PurePosixPath(path).name for path in self.listed(folder, kind)]

    def files_within(self, folder: str) -> list[str]:
        """The names of a folder's files, and of those one folder down, where checkpoints of format 1 have tensors."""
        names = self.names(folder, "file")
        for inner in self.names(folder, "directory"):
            names += [f"{inner}/{name}" for name in self.names(f"{folder}/{inner}", "file")]
        return names

    def put(self, path: Path, folder: str) -> None:
        target = f"{self.root}/{folder}"
        if self._has_buckets:
            self.files.put_file(str(path), f"{target}/{path.name}")
            return
        self.files.makedirs(target, exist_ok=True)
        partial = f"{target}/.{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
        try:
            self.files.put_file(str(path), partial)
            self.files.mv(partial, f"{target}/{path.name}")
        except BaseException:
            with suppress(Exception):
                self.files.rm_file(partial)
            raise


def push(store: Store, url: str, runs: bool) -> None:
    """`reelmill store push`: upload what the remote lacks; with `runs`, checkpoints too."""
    with _open_remote(url, store) as (remote, staging):
        for pack_store in store.pack_stores:
            while not _push_items(pack_store, remote, staging):
                say(f"{pack_store.folder} was pruned meanwhile; going on with what it holds now.")
        references = {each.name for each in store.references.folder.iterdir() if _REFERENCE_FILE.fullmatch(each.name)}
        for name in references - set(remote.names("uses")):
            try:
                remote.put(store.references.folder / name, "uses")
            except FileNotFoundError:
                if (store.references.folder / name).exists():  # Otherwise it was pruned meanwhile.
                    raise
        if runs:
            folders = [each for run in run_folders(store) for each in checkpoint_folders(run)]
            done = [_push_checkpoint(each, remote) for each in folders if not _is_pushed(each, remote)]
            say(f"Pushed to {remote.name}: {pluralize(sum(done), 'checkpoint')}")


def pull(store: Store, url: str, runs: bool) -> None:
    """`reelmill store pull`: download what this store lacks; with `runs`, checkpoints too."""
    with _open_remote(url, store) as (remote, staging):
        if not any(remote.listed(pack_store.folder.name) for pack_store in store.pack_stores):
            raise ReelmillError(
                f"{remote.name} holds no store. Give the place that `reelmill store push` was given. "
                "Symbolic links within it are not followed."
            )
        # The references go first, so that pruning knows what the items are for.
        for name in filter(_REFERENCE_FILE.fullmatch, remote.names("uses")):
            own = store.references.folder / name
            if not own.exists():
                with atomic(own) as partial:
                    remote.files.get_file(f"{remote.root}/uses/{name}", str(partial))
        for pack_store in store.pack_stores:
            pulled = _TransferProgress(f"Pulled from {remote.name}", pack_store)
            for pack, entries in pulled.each(_missing_items(remote.packs(pack_store), _local_packs(pack_store))):
                remote.files.get_file(pack, str(staging / "pulled"))
                pulled.damaged += copy_items(staging / "pulled", entries, pack_store.folder)
        if runs:
            done = [
                _pull_checkpoint(each, remote, store)
                for each in remote.checkpoints()
                if not (store.runs / each).exists()
            ]
            say(f"Pulled from {remote.name}: {pluralize(sum(done), 'checkpoint')}")


@contextmanager
def _open_remote(url: str, store: Store) -> Iterator[tuple[_Remote, Path]]:
    store.create()
    with tempfile.TemporaryDirectory(dir=store.launches) as staging:
        try:
            yield _Remote(url), Path(staging)
        except Exception as error:  # Each of fsspec's drivers raises its own.
            if isinstance(error, ReelmillError) or is_disk_full(error):
                raise
            fix = "Check the place and its credentials, and run this again; what was copied is kept."
            raise ReelmillError(f"copying failed ({type(error).__name__}: {first_line(error)}). {fix}") from error


class _TransferProgress:
    def __init__(self, verb: str, pack_store: PackStore) -> None:
        self._verb = verb
        self._name = pack_store.folder.name
        self.damaged = 0

    def each(self, packs: Packs) -> Packs:
        sizes = [int(entries["size"].sum()) for _, entries in packs]
        with progress(self._name, sum(sizes), counted=False) as bar:
            for pack, size in zip(packs, sizes, strict=True):
                yield pack
                bar.update(size)
        items = sum(len(entries) for _, entries in packs) - self.damaged
        message = f"{self._verb}: {pluralize(items, 'item')} of {self._name}, {format_bytes(sum(sizes))}"
        if self.damaged:
            message += f"; {self.damaged:,} more were damaged, and will be encoded again"
        say(message)


def _local_packs(pack_store: PackStore) -> Packs:
    return ((pack, entries) for pack, entries in pack_store.packs() if entries is not None)


def _missing_items(source: Packs, target: Packs) -> Packs:
    """Each pack of `source` with its entries that `target` lacks. Two stores may pack the same items differently.

    A failure to decode may be one machine's, so it is never copied.
    """
    held = np.concatenate([np.empty(0, ENTRY), *(entries for _, entries in target)])
    known = set(held["key"][~held["failed"]].tolist())
    found = []
    for pack, entries in source:
        new = entries[[key not in known for key in entries["key"].tolist()] & ~entries["failed"]]
        known.update(new["key"].tolist())
        if len(new):
            found.append((pack, new))
    return found


def _push_items(pack_store: PackStore, remote: _Remote, staging: Path) -> bool:
    """Upload the missing items. False if a pack was pruned before its turn, which moves its items to a new one."""
    sent = _TransferProgress(f"Pushed to {remote.name}", pack_store)
    for pack, entries in sent.each(_missing_items(_local_packs(pack_store), remote.packs(pack_store))):
        try:
            sent.damaged += copy_items(pack, entries, staging)
        except FileNotFoundError:
            if pack.exists():
                raise
            for part in staging.glob("*.pack"):
                part.unlink()
            return False
        for copy in staging.glob("*.pack"):
            remote.put(copy, pack_store.folder.name)
            copy.unlink()
    return True


def _is_pushed(folder: Path, remote: _Remote) -> bool:
    """Whether the remote has each file of a checkpoint in its place. Release 1 pushed format 1's subfolders flat."""
    there = set(remote.files_within(f"runs/{folder.parent.name}/{folder.name}"))
    if META not in there:
        return False
    checkpoint = Checkpoint.read(folder)
    return checkpoint is None or there.issuperset(checkpoint.meta["files"])


def _push_checkpoint(folder: Path, remote: _Remote) -> bool:
    checkpoint = Checkpoint.read(folder)
    if not checkpoint or not checkpoint.is_sound():
        say(f"{folder} is damaged or gone, and is skipped.")
        return False
    run = f"runs/{folder.parent.name}"
    for path in filter(Path.is_file, (folder.parent / name for name in _RUN_FILES)):
        remote.put(path, run)
    pushed_parts = remote.names(f"{run}/{PARTS_FOLDER}")
    for path in filter(is_sound_part, part_files(checkpoint)):
        if path.name not in pushed_parts:
            remote.put(path, f"{run}/{PARTS_FOLDER}")
    try:
        for name in (*checkpoint.meta["files"], META):  # Its description last, since that makes it count.
            remote.put(folder / name, str(PurePosixPath(run, folder.name, name).parent))
    except FileNotFoundError:
        if folder.exists():
            raise
        say(f"{folder} was pruned by its run meanwhile, and is skipped.")
        with suppress(FileNotFoundError):
            remote.files.rm(f"{remote.root}/{run}/{folder.name}", recursive=True)
        return False
    return True


def _pull_checkpoint(name: str, remote: _Remote, store: Store) -> bool:
    target = store.runs / name
    run = target.parent
    with locked(store.lock_file(f"run-{run.name}"), f"The run {run.name} is being trained here; waiting for it."):
        try:
            with atomic(target) as partial:
                partial.mkdir()
                for file in filter(_CHECKPOINT_FILE.fullmatch, remote.files_within(f"runs/{name}")):
                    (partial / file).parent.mkdir(exist_ok=True)
                    remote.files.get_file(f"{remote.root}/runs/{name}/{file}", str(partial / file))
                checkpoint = Checkpoint.read(partial)
                if not checkpoint or not checkpoint.is_sound():
                    raise DamagedPack
                _pull_log_parts(checkpoint, remote)
        except DamagedPack:
            say(f"runs/{name} in {remote.name} is damaged, and is skipped.")
            return False
        for own in (run / each for each in remote.names(f"runs/{run.name}") if each in _RUN_FILES):
            if own.exists():
                continue
            with suppress(FileNotFoundError), atomic(own) as partial:
                remote.files.get_file(f"{remote.root}/runs/{run.name}/{own.name}", str(partial))
    return True


def _pull_log_parts(checkpoint: Checkpoint, remote: _Remote) -> None:
    folder = f"runs/{checkpoint.folder.parent.name}/{PARTS_FOLDER}"
    there = remote.names(folder, "file")
    for path in part_files(checkpoint):
        if path.name in there and not is_sound_part(path):
            with atomic(path) as partial:
                remote.files.get_file(f"{remote.root}/{folder}/{path.name}", str(partial))
