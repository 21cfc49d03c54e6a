"""How the footage differs from that which dvc.lock records."""

from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from pipeline_lib.console import listing, say
from pipeline_lib.tables import FILES, joined_captions, read_table
from pipeline_lib.utils.dvc_files import LOCK, locked_copy, locked_outputs, read_lock
from pipeline_lib.utils.hashing import file_md5

TABLE = "data/files.parquet"
_NAME = ["source", "path"]
_KINDS = ("gone", "changed", "recaptioned", "new", "renamed")  # What an old result can least do without comes first.


def announce_changes(folder: Path, files: pd.DataFrame) -> None:
    """Say how the footage differs from dvc.lock's. Call it once the files table is written, before DVC records it."""
    lock = folder / LOCK
    # Parsing the lock would slow a run that has nothing to do.
    is_recorded = lock.is_file() and file_md5(folder / TABLE).encode() in lock.read_bytes()
    if not is_recorded and (changes := changes_since_lock(folder, files)):
        say(changes)


def changes_since_lock(folder: Path, files: pd.DataFrame) -> str | None:
    """A message on how `files` differs from the lock's table. None if the footage is the same, or there is none."""
    if not (md5 := locked_outputs(read_lock(folder)).get(TABLE)):
        return None
    with locked_copy(folder, TABLE, md5) as table:
        if table is None:
            return (
                f"The footage may differ from that in {LOCK}: its {TABLE} is another. DVC finds that table in neither "
                "its cache nor a remote, so the files cannot be named."
            )
        changes = compare_files(read_table(table, FILES), files)
    if changes.empty:
        return None
    return f"The footage differs from that in {LOCK}: {describe_changes(changes)}"


def describe_changes(changes: pd.DataFrame) -> str:
    counts = ", ".join(f"{number:,} {kind}" for kind, number in Counter(changes["kind"]).items())
    return counts + listing(changes["path"].array, changes["how"].array, "")


def compare_files(before: pd.DataFrame, now: pd.DataFrame) -> pd.DataFrame:
    """The `path` of each file that differs, its `kind` of change, and `how` in words."""
    return compare_fingerprints(_by_file(before), _by_file(now))


def compare_fingerprints(before: pd.DataFrame, now: pd.DataFrame) -> pd.DataFrame:
    """As `compare_files`, from a row for each file: its name, its `sha256`, and a hash of its captions as `text`."""
    both = before.merge(now, "outer", on=_NAME, suffixes=("_before", "_now"), indicator="side")
    gone = both[both["side"] == "left_only"]
    new = both[both["side"] == "right_only"]
    kept = both[both["side"] == "both"]
    moved = _numbered(gone, "sha256_before").merge(_numbered(new, "sha256_now"), on=["sha256", "copy"])
    is_changed = kept["sha256_before"] != kept["sha256_now"]
    is_recaptioned = ~is_changed & (kept["text_before"] != kept["text_now"])
    renamed = new.loc[moved["row_y"]]
    found = [
        gone.drop(moved["row_x"]),
        kept[is_changed],
        kept[is_recaptioned],
        new.drop(renamed.index),
        renamed,
    ]
    changes = pd.concat([rows[["path"]].assign(kind=kind, how=kind) for kind, rows in zip(_KINDS, found, strict=True)])
    former = (gone["source"] + "/" + gone["path"]).loc[moved["row_x"]]
    changes.loc[renamed.index, "how"] = ("renamed from " + former).array
    return changes.reset_index(drop=True)


def _by_file(files: pd.DataFrame) -> pd.DataFrame:
    """One row for each file that is there, with a hash of the captions and times of its parts."""
    files = files[files["sha256"] != ""]
    parts = files[["start", "end"]].assign(text=joined_captions(files))
    hashes = pd.util.hash_pandas_object(parts, index=False).to_numpy().astype(np.uint32).astype(np.int64)
    grouped = files[[*_NAME, "sha256"]].assign(text=hashes).groupby(_NAME, as_index=False)
    return grouped.agg({"sha256": "first", "text": "sum"})


def _numbered(files: pd.DataFrame, column: str) -> pd.DataFrame:
    """The files with a number for each copy of one content, so that copies can be paired one to one."""
    return pd.DataFrame({"row": files.index, "sha256": files[column], "copy": files.groupby(column).cumcount()})
