"""How the footage differs from that which dvc.lock records."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from pipeline_lib.console import listing, say
from pipeline_lib.tables import FILES, LazyTable, Rows, joined_captions, lazy, open_table
from pipeline_lib.utils.dvc_files import LOCK, locked_copy, locked_outputs, read_lock
from pipeline_lib.utils.hashing import file_md5

TABLE = "data/files.parquet"
_NAME = ["source", "path"]
RECUT = "with other samples"


def announce_changes(folder: Path, files: Rows) -> None:
    """Say how the footage differs from dvc.lock's. Call it once the files table is written, before DVC records it."""
    lock = folder / LOCK
    # Parsing the lock would slow a run that has nothing to do.
    is_recorded = lock.is_file() and file_md5(folder / TABLE).encode() in lock.read_bytes()
    if not is_recorded and (changes := changes_since_lock(folder, files)):
        say(changes)


def changes_since_lock(folder: Path, files: Rows) -> str | None:
    """A message on how `files` differs from the lock's table. None if the footage is the same, or there is none."""
    if not (md5 := locked_outputs(read_lock(folder)).get(TABLE)):
        return None
    with locked_copy(folder, TABLE, md5) as table:
        if table is None:
            return (
                f"The footage may differ from that in {LOCK}: its {TABLE} is another. DVC finds that table in neither "
                "its cache nor a remote, so the files cannot be named."
            )
        changes = compare_files(open_table(table, FILES, of_any_size=True), files)
    if changes.empty:
        return None
    return f"The footage differs from that in {LOCK}: {describe_changes(changes)}"


def describe_changes(changes: pd.DataFrame) -> str:
    counts = ", ".join(f"{number:,} {kind}" for kind, number in Counter(changes["kind"]).items())
    return counts + listing(changes["path"].array, changes["how"].array, "")


def compare_files(before: Rows, now: Rows) -> pd.DataFrame:
    """The `path` of each file that differs, its `kind` of change, and `how` in words."""
    return compare_fingerprints(_by_file(lazy(before)), _by_file(lazy(now)))


def compare_fingerprints(before: LazyTable, now: LazyTable) -> pd.DataFrame:
    """As `compare_files`, from a row for each file: its name, its `sha256`, and a hash of its captions as `text`.

    If both have a hash `windows`, a file that differs only in that is of the kind RECUT.
    """
    old = _Numbers.of(before)
    new = _Numbers.of(now)
    was_row = pd.Index(old.name).get_indexer(new.name)
    kept = np.flatnonzero(was_row >= 0)
    added = np.flatnonzero(was_row < 0)
    was_row = was_row[kept]
    gone = np.delete(np.arange(len(before)), was_row)
    moved = _numbered(gone, old.content).merge(_numbered(added, new.content), on=["content", "copy"])
    is_changed = old.content[was_row] != new.content[kept]
    is_recaptioned = ~is_changed & (old.text[was_row] != new.text[kept])
    is_recut = ~is_changed & ~is_recaptioned & (old.windows[was_row] != new.windows[kept])

    def changes(table: LazyTable, rows: np.ndarray, kind: str, how: object = None) -> pd.DataFrame:
        found = table.take(rows).assign(kind=kind, how=kind if how is None else how).read([*_NAME, "kind", "how"])
        return found.sort_values(_NAME).drop(columns="source")

    former = before.take(moved["row_x"].to_numpy()).read(_NAME)
    found = [  # What an old result can least do without comes first.
        changes(before, gone[~np.isin(gone, moved["row_x"])], "gone"),
        changes(now, kept[is_changed], "changed"),
        changes(now, kept[is_recaptioned], "recaptioned"),
        changes(now, added[~np.isin(added, moved["row_y"])], "new"),
        changes(now, moved["row_y"].to_numpy(), "renamed", "renamed from " + former["source"] + "/" + former["path"]),
        changes(now, kept[is_recut], RECUT, "other clips, windows or crops"),
    ]
    return pd.concat(found, ignore_index=True)


@dataclass(frozen=True)
class _Numbers:
    """Fingerprints without their texts."""

    name: np.ndarray
    content: np.ndarray
    text: np.ndarray
    windows: np.ndarray

    @classmethod
    def of(cls, files: LazyTable) -> "_Numbers":
        windows = files["windows"].to_numpy() if "windows" in files else np.zeros(len(files), np.int8)
        return cls(files.hashes(*_NAME), files.hashes("sha256"), files["text"].to_numpy(), windows)


def summed_by_file(rows: LazyTable, names: np.ndarray, **numbers: np.ndarray) -> LazyTable:
    """Each file's first row, with the sums of `numbers` over its rows. `names` has a hash of each row's name."""
    by_file = pd.DataFrame(numbers, copy=False).groupby(names, sort=False).sum()
    firsts = rows.filter(~pd.Index(names).duplicated())
    return firsts.assign(**{name: by_file[name].to_numpy() for name in numbers})


def summable_hashes(values: pd.Series | pd.DataFrame) -> np.ndarray:
    return np.asarray(pd.util.hash_pandas_object(values, index=False)).astype(np.uint32).astype(np.int64)


def _by_file(files: LazyTable) -> LazyTable:
    """One row for each file that is there, with a hash of the captions and times of its parts."""
    files = files.filter(~files.has("sha256", ""))
    text = files.compute(
        lambda rows: summable_hashes(rows[["start", "end"]].assign(text=joined_captions(rows))),
        ["start", "end", "captions"],
    )
    return summed_by_file(files, files.hashes(*_NAME), text=text)


def _numbered(rows: np.ndarray, content: np.ndarray) -> pd.DataFrame:
    """The rows with a number for each copy of one content, so that copies can be paired one to one."""
    files = pd.DataFrame({"row": rows, "content": content[rows]})
    return files.assign(copy=files.groupby("content").cumcount())
