"""Which runs may be pruned. Each cost GPU hours, so any doubt keeps one."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from pipeline_lib.console import gib, say
from pipeline_lib.fileio import make_lock_folder, partial_path, remove
from pipeline_lib.hashing import file_md5, file_sha256, signature
from pipeline_lib.store import Store
from pipeline_lib.store.checkpoints import LOG, READY_FOLDER, RECORD, Checkpoint
from pipeline_lib.upkeep.in_use import InUse
from pipeline_lib.upkeep.inventory import checkpoint_folders, run_folders, size_of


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
            parts = [each for each in run.iterdir() if each.name != READY_FOLDER]
            steps = ", ".join(str(int(each.name[5:])) for each in checkpoint_folders(run)[::-1]) or "none"
            say(f"  run {name}: unused, {gib(size := sum(map(size_of, parts)))}, steps {steps}")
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
    if [each.name for each in run.iterdir()] == [READY_FOLDER]:
        return "it has only ready LoRAs, which are never pruned"
    return "a workspace that cannot be seen may use it" if used.absent else None
