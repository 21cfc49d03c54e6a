"""Merge small packs into large ones. Every rank closes a pack each half minute, so a cluster writes very many."""

import json
import math
from contextlib import suppress
from pathlib import Path

from pipeline_lib.console import pluralize, say
from pipeline_lib.errors import is_disk_full
from pipeline_lib.store.pack import FULL_BYTES, DamagedPack, PackWriter, intact_items, read_index
from pipeline_lib.store.pack_store import MANY_PACKS, PackStore, mark_damage
from pipeline_lib.store.store import Store

_SMALL_BYTES = FULL_BYTES // 8


def merge_small_packs(store: Store) -> None:
    """Do so in each folder that has many. A job that reads meanwhile finds its items in their new packs."""
    for packs in store.pack_stores:
        if packs.count_packs() >= MANY_PACKS and len(_small_packs(packs)) >= MANY_PACKS:
            with store.references.locked():  # Pruning moves items too.
                small = _small_packs(packs)
                say(f"Merging {pluralize(len(small), 'small pack')} in {packs.folder}")
                try:
                    _merge(small)
                except OSError as error:
                    if not is_disk_full(error):
                        raise
                    say("The disk is too full for that, so the rest stay as they are.")
                packs.drop_saved_index()
            packs.refresh()


def _small_packs(packs: PackStore) -> dict[Path, int]:
    """With their sizes. One with a damaged item is left for pruning."""
    marked = packs.marked_packs()
    sizes = {}
    for pack in packs.folder.glob("[!.]*.pack"):
        with suppress(FileNotFoundError):
            if pack.stem not in marked and (size := pack.stat().st_size) < _SMALL_BYTES:
                sizes[pack] = size
    return sizes


def _merge(sizes: dict[Path, int]) -> None:
    """Only packs of the same metadata are joined, since that says how their items were computed."""
    groups: dict[str, list[Path]] = {}
    filled: dict[str, int] = {}
    for pack, size in sorted(sizes.items(), key=lambda each: each[0].name):
        with suppress(DamagedPack):
            metadata = json.dumps(read_index(pack)[1], sort_keys=True)
            groups.setdefault(metadata, []).append(pack)
            filled[metadata] = filled.get(metadata, 0) + size
            if filled[metadata] >= FULL_BYTES:
                _join(groups.pop(metadata), metadata)
                del filled[metadata]
    for metadata, packs in groups.items():
        if len(packs) > 1:
            _join(packs, metadata)


def _join(packs: list[Path], metadata: str) -> None:
    """The new pack is whole before any old one goes, so a kill leaves items twice at worst."""
    copied = []
    with PackWriter(packs[0].parent, json.loads(metadata), max_bytes=2**62, max_seconds=math.inf) as writer:
        for pack in packs:
            entries, _ = read_index(pack)
            items = [(key, item, failed) for key, item, failed in intact_items(pack, entries) if item is not None]
            if len(items) < len(entries):
                mark_damage(pack, entries)
                continue
            for key, item, failed in items:
                writer.add(key, item, failed=failed)
            copied.append(pack)
    for pack in copied:
        with suppress(PermissionError):  # On Windows, while it is being read.
            pack.unlink()
