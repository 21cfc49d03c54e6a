"""Merge small packs into large ones. Every rank closes a pack each half minute, so a cluster writes very many."""

import io
import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from pipeline_lib.console import pluralize, say
from pipeline_lib.errors import is_disk_full
from pipeline_lib.store.pack import FULL_BYTES, DamagedPack, PackWriter, index_of, items_in
from pipeline_lib.store.pack_store import MANY_PACKS, PackStore, mark_damage
from pipeline_lib.store.store import Store

_SMALL_BYTES = FULL_BYTES // 8


def merge_small_packs(store: Store) -> None:
    """Do so in each folder that has many. A job that reads meanwhile finds its items in their new packs."""
    for packs in store.pack_stores:
        if len(list(islice(_small_packs(packs), MANY_PACKS))) == MANY_PACKS:
            with store.references.locked():  # Pruning moves items too.
                small = list(_small_packs(packs))
                say(f"Merging {pluralize(len(small), 'small pack')} in {packs.folder}")
                try:
                    _merge(packs.folder, small)
                except OSError as error:
                    if not is_disk_full(error):
                        raise
                    say("The disk is too full for that, so the rest stay as they are.")
                packs.drop_saved_index()
            packs.refresh()


def _small_packs(packs: PackStore) -> Iterator[str]:
    """Their names, if there may be many. One with a damaged item is left for pruning."""
    marked = packs.marked_packs()
    every = packs.in_disk_order()
    for entry in every if len(every) >= MANY_PACKS else ():
        with suppress(FileNotFoundError):
            if entry.name.removesuffix(".pack") not in marked and entry.stat().st_size < _SMALL_BYTES:
                yield entry.name


def _merge(folder: Path, names: list[str]) -> None:
    """Only packs of the same metadata are joined, since that says how their items were computed."""
    joined: dict[str, _Joined] = {}
    with ExitStack() as writers:
        for name in names:
            content = (folder / name).read_bytes()
            file = io.BytesIO(content)
            try:
                entries, metadata = index_of(file, folder / name)
            except DamagedPack:
                continue
            items = [(key, item, failed) for key, item, failed in items_in(file, entries) if item is not None]
            if len(items) < len(entries):
                mark_damage(folder / name, entries)
                continue
            if (kind := json.dumps(metadata, sort_keys=True)) not in joined:
                writer = PackWriter(folder, metadata, max_bytes=2**62, max_seconds=math.inf)
                joined[kind] = _Joined(folder, writers.enter_context(writer))
            joined[kind].add(name, items, len(content))
        for each in joined.values():
            each.finish()


@dataclass
class _Joined:
    """A new pack is whole before any of its old ones goes, so a kill leaves items twice at worst."""

    folder: Path
    writer: PackWriter
    names: list[str] = field(default_factory=list)
    size: int = 0

    def add(self, name: str, items: list[tuple[str, bytes, bool]], size: int) -> None:
        for key, item, failed in items:
            self.writer.add(key, item, failed=failed)
        self.names.append(name)
        self.size += size
        if self.size >= FULL_BYTES:
            self.finish()

    def finish(self) -> None:
        self.writer.flush()
        for name in self.names:
            with suppress(PermissionError):  # On Windows, while it is being read.
                (self.folder / name).unlink()
        self.names = []
        self.size = 0
