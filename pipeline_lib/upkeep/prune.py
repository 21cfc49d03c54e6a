"""Delete from a store what nothing uses, while jobs go on reading and writing it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from pipeline_lib.console import count, gib, say
from pipeline_lib.fileio import remove
from pipeline_lib.store import Store
from pipeline_lib.store.pack import ENTRY, copy_items
from pipeline_lib.store.shelf import Shelf, abandoned
from pipeline_lib.upkeep.in_use import InUse
from pipeline_lib.upkeep.inventory import run_folders, run_names, size_of
from pipeline_lib.upkeep.runs import IdleRuns


def prune(store: Store, root: Path, delete: bool, runs: bool) -> None:
    """A stage that starts meanwhile waits. One that is running has claimed its items, and holds its run's lock."""
    with store.uses.locked():
        idle = IdleRuns(store)  # First, since one that ends from now on may be in no dvc.lock yet.
        used = InUse.find(store.uses, root)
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
            say(f"  {shelf.folder.name}: {count(sum(unused for _, _, unused in packs), 'item')} unused, {gib(size)}")
            freed += size
            shrinking += [(pack, staying) for pack, staying, _ in packs]
            for path in leftovers if delete else ():
                remove(path)
        if delete:
            for pack, staying in sorted(shrinking, key=lambda each: _bytes_of(each[1])):
                _shrink(pack, staying)
            store.uses.forget_all_but(used.claims)
            for place in used.ended:
                place.record.unlink()
    freed, more = freed + in_runs * runs, f" With --runs, the unused runs go too: {gib(in_runs)} more."
    outcome = f"Freed {gib(freed)}." if delete else f"Nothing was deleted. With --delete, this frees {gib(freed)}."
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


def _to_rewrite(shelf: Shelf, keys: np.ndarray) -> Iterator[tuple[Path, np.ndarray, int]]:
    """Each pack that has something unused or damaged, the entries that stay, and how many do not."""
    marked = {marker.name.partition(".")[0] for marker in shelf.folder.glob("*.*.damaged")}
    for pack, entries in shelf.packs():
        held = np.empty(0, ENTRY) if entries is None else entries
        staying = held[np.searchsorted(keys, held["key"], "right") > np.searchsorted(keys, held["key"], "left")]
        if entries is None or len(staying) < len(held) or pack.stem in marked:
            yield pack, staying, len(held) - len(staying)
