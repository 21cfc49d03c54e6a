"""What a store holds, and whether it is intact."""

import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline_lib.checkpoint.folders import RECORD, Checkpoint, Checkpoints
from pipeline_lib.console import format_bytes, pluralize, printable, progress, say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import read_json
from pipeline_lib.store import Store
from pipeline_lib.store.pack_store import mark_damage


def size_of(path: Path) -> int:
    total = 0
    for each in (path, *path.rglob("*")):
        with suppress(FileNotFoundError):  # A job may be at work in it.
            if each.is_file():
                total += each.stat().st_size
    return total


def run_folders(store: Store) -> list[Path]:
    """The folder of each training run. A user's own folders there, and copies of a run, are left out."""
    return sorted(each for each in store.runs.glob("[0-9a-f]" * 32) if each.is_dir())


def checkpoint_folders(run: Path) -> list[Path]:
    """The folders of a run's checkpoints, the newest first."""
    checkpoints = Checkpoints(run)
    return [checkpoints.folder_of(step) for step in checkpoints.steps()]


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free


def show_sizes(store: Store) -> None:
    say(f"{store.folder}: {format_bytes(size_of(store.folder))}, with {format_bytes(free_bytes(store.folder))} free")
    for pack_store in store.pack_stores:
        packs = [entries for _, entries in pack_store.packs() if entries is not None]
        failures = sum(int(entries["failed"].sum()) for entries in packs)
        items = sum(map(len, packs)) - failures
        content = f"{pluralize(items, 'item')} in {pluralize(len(packs), 'pack')}"
        if failures:
            content += f", and {pluralize(failures, 'failure')} to decode"
        say(f"  {pack_store.folder.name:<9} {format_bytes(size_of(pack_store.folder)):>11}  {content}")
    runs = run_folders(store)
    say(f"  {'runs':<9} {format_bytes(size_of(store.runs)):>11}  {pluralize(len(runs), 'run')}")
    for run, name in run_names(runs).items():
        steps = ", ".join(map(str, Checkpoints(run).steps()[::-1]))
        say(f"    {name}\n      {format_bytes(size_of(run))}, {f'steps {steps}' if steps else 'no checkpoint'}")


def run_names(runs: list[Path]) -> dict[Path, str]:
    """A label for each run, the oldest first: its key, its last start, and a few of the params that set it apart."""
    records: dict[Path, tuple[float, dict[str, Any]]] = {}
    for run in runs:
        records[run] = 0, {}
        with suppress(OSError, ReelmillError, KeyError, TypeError):
            records[run] = (run / RECORD).stat().st_mtime, dict(read_json(run / RECORD)["settings"])
    values: dict[str, set[str]] = {}
    for key, value in (each for _, settings in records.values() for each in settings.items()):
        values.setdefault(key, set()).add(str(value))
    varying = sorted((key for key in values if len(values[key]) > 1), key=lambda key: -len(values[key]))
    varying = [key for key in varying if max(map(len, values[key])) <= 40][:3]
    names = {}
    for run, (started, settings) in sorted(records.items(), key=lambda each: each[1][0]):
        details = []
        if started:
            details.append(time.strftime("%Y-%m-%d %H:%M", time.localtime(started)))
        details += [printable(f"{key}={settings[key]}") for key in varying if key in settings]
        names[run] = f"{run.name} ({', '.join(details)})" if details else run.name
    return names


def known_damage(store: Store) -> Iterator[str]:
    """A message for each damage that shows without reading an item or a tensor."""
    for pack_store in store.pack_stores:
        for pack, entries in pack_store.packs():
            if entries is None:
                yield f"{pack} has a damaged index; delete it"
    for folder in (folder for run in run_folders(store) for folder in checkpoint_folders(run)):
        if not Checkpoint.read(folder) and folder.exists():
            yield f"{folder} has a damaged description; delete that folder"


def verify(store: Store) -> None:
    """Reads every item and checkpoint. Damaged items are marked, so that the next run encodes them again."""
    faults = list(known_damage(store))
    for pack_store in store.pack_stores:  # It has no checksum, and is made again from the packs.
        pack_store.drop_saved_index()
    items = 0
    packs = []
    for pack, entries in (each for pack_store in store.pack_stores for each in pack_store.packs()):
        if entries is None:  # A disk's own fault changes nothing else that `extract` would notice.
            pack.with_suffix(".index.damaged").touch()
        else:
            packs.append((pack, entries))
    saved = [each for run in run_folders(store) for each in map(Checkpoint.read, checkpoint_folders(run)) if each]
    with progress("verify", len(packs) + len(saved)) as bar:
        for pack, entries in packs:
            with suppress(FileNotFoundError):
                if damaged := mark_damage(pack, entries):
                    faults.append(f"{pack} has {pluralize(damaged, 'damaged item')}")
                items += len(entries)
            bar.update()
        for checkpoint in saved:
            if not checkpoint.is_sound() and checkpoint.folder.exists():
                faults.append(f"{checkpoint.folder} does not match its hashes; delete that folder")
            bar.update()
    if faults:
        listed = "".join(f"\n  {fault}" for fault in faults)
        raise ReelmillError(
            f"the store is damaged:{listed}\n`dvc repro` encodes those items again, and a run goes on from its last "
            "intact checkpoint. Check the disk too."
        )
    say(f"Intact: {pluralize(items, 'item')} and {pluralize(len(saved), 'checkpoint')}.")
