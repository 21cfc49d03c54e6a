"""What a store holds, and whether it is sound."""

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
            total += each.stat().st_size * each.is_file()
    return total


def run_folders(store: Store) -> list[Path]:
    """Not a user's own folders, or copies of a run."""
    return sorted(each for each in store.runs.glob("[0-9a-f]" * 32) if each.is_dir())


def checkpoint_folders(run: Path) -> list[Path]:
    """The newest first."""
    checkpoints = Checkpoints(run)
    return [checkpoints.folder_of(step) for step in checkpoints.steps()]


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free


def show_sizes(store: Store) -> None:
    say(f"{store.folder}: {format_bytes(size_of(store.folder))}, with {format_bytes(free_bytes(store.folder))} free")
    for shelf in store.shelves:
        packs = [entries for _, entries in shelf.packs() if entries is not None]
        items, failures = sum(map(len, packs)), sum(int(entries["failed"].sum()) for entries in packs)
        held = f"{pluralize(items - failures, 'item')} in {pluralize(len(packs), 'pack')}"
        held += f", and {pluralize(failures, 'failure')} to decode" * bool(failures)
        say(f"  {shelf.folder.name:<9} {format_bytes(size_of(shelf.folder)):>11}  {held}")
    say(f"  {'runs':<9} {format_bytes(size_of(store.runs)):>11}  {pluralize(len(runs := run_folders(store)), 'run')}")
    for run, name in run_names(runs).items():
        steps = ", ".join(map(str, Checkpoints(run).steps()[::-1]))
        say(f"    {name}\n      {format_bytes(size_of(run))}, {f'steps {steps}' if steps else 'no checkpoint'}")


def run_names(runs: list[Path]) -> dict[Path, str]:
    """The oldest first: each one's key, its last start, and a few of the params that set it apart."""
    records: dict[Path, tuple[float, dict[str, Any]]] = {}
    for run in runs:
        records[run] = 0, {}
        with suppress(OSError, ReelmillError, KeyError, TypeError):
            records[run] = (run / RECORD).stat().st_mtime, dict(read_json(run / RECORD)["settings"])
    values: dict[str, set[str]] = {}
    for key, value in (each for _, settings in records.values() for each in settings.items()):
        values.setdefault(key, set()).add(str(value))
    telling = sorted((key for key in values if len(values[key]) > 1), key=lambda key: -len(values[key]))
    telling = [key for key in telling if max(map(len, values[key])) <= 40][:3]
    names = {}
    for run, (started, settings) in sorted(records.items(), key=lambda each: each[1][0]):
        told = [time.strftime("%Y-%m-%d %H:%M", time.localtime(started))] * bool(started)
        told += [printable(f"{key}={settings[key]}") for key in telling if key in settings]
        names[run] = run.name + f" ({', '.join(told)})" * bool(told)
    return names


def known_damage(store: Store) -> Iterator[str]:
    """Without reading an item or a tensor."""
    for shelf in store.shelves:
        for pack, entries in shelf.packs():
            if entries is None:
                yield f"{pack} has a damaged index; delete it"
    for folder in (folder for run in run_folders(store) for folder in checkpoint_folders(run)):
        if not Checkpoint.read(folder) and folder.exists():
            yield f"{folder} has a damaged description; delete that folder"


def verify(store: Store) -> None:
    """Reads every item and checkpoint. Damaged items are marked, so that the next run encodes them again."""
    faults, items = list(known_damage(store)), 0
    packs = []
    for pack, entries in (each for shelf in store.shelves for each in shelf.packs()):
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
            "sound checkpoint. Check the disk too."
        )
    say(f"Sound: {pluralize(items, 'item')} and {pluralize(len(saved), 'checkpoint')}.")
