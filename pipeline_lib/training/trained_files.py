"""The files that a run trains on, kept in its folder, so that a later run can name those that differ."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from pipeline_lib.dataset.changes import compare_fingerprints, describe_changes
from pipeline_lib.errors import ReelmillError
from pipeline_lib.tables import joined_captions, read_table, write_table

_FILE = "files.parquet"
_NAME = ["source", "path"]
_SCHEMA = pa.schema(dict.fromkeys((*_NAME, "sha256"), pa.string()) | dict.fromkeys(("text", "windows"), pa.int64()))
_WINDOW = ["sample_id", "start", "crop_top", "crop_bottom", "crop_left", "crop_right"]


def record_files(run_folder: Path, rows: pd.DataFrame) -> None:
    """`rows` are those of the latents table that are trained on."""
    write_table(run_folder / _FILE, _fingerprints(rows), _SCHEMA)


def changed_files(run_folder: Path, rows: pd.DataFrame) -> str | None:
    """How these rows' files differ from an earlier run's. None if they do not, or it has no record of them."""
    try:
        before = read_table(run_folder / _FILE, _SCHEMA)
    except ReelmillError:
        return None
    now = _fingerprints(rows)
    changes = compare_fingerprints(before, now)
    changes = changes[changes["kind"] != "renamed"]  # A name is no part of a run's key.
    both = before.merge(now, on=[*_NAME, "sha256", "text"])
    recut = both[["path"]][both["windows_x"] != both["windows_y"]]
    changes = pd.concat([changes, recut.assign(kind="with other samples", how="other clips, windows or crops")])
    changes = changes.replace({"kind": {"gone": "no longer trained on"}, "how": {"gone": "no longer trained on"}})
    return describe_changes(changes) if len(changes) else None


def trained_before(run_folders: Iterable[Path], rows: pd.DataFrame) -> list[str]:
    """The paths of those of these rows' files that any of these runs trained on."""
    hashes: set[str] = set()
    for run_folder in run_folders:
        with suppress(ReelmillError):
            hashes.update(read_table(run_folder / _FILE, _SCHEMA)["sha256"])
    return sorted(set(rows["path"][rows["sha256"].isin(hashes)]))


def _fingerprints(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.drop_duplicates("sample_id")
    hashes = rows[[*_NAME, "sha256"]].assign(text=_hashed(joined_captions(rows)), windows=_hashed(rows[_WINDOW]))
    # Each distinct caption counts once, so that a file with more samples is not called recaptioned.
    hashes["text"] = hashes["text"].mask(hashes.duplicated([*_NAME, "text"]), 0)
    return hashes.groupby(_NAME, as_index=False).agg({"sha256": "first", "text": "sum", "windows": "sum"})


def _hashed(values: pd.Series | pd.DataFrame) -> np.ndarray:
    """Small enough to be summed."""
    return np.asarray(pd.util.hash_pandas_object(values, index=False)).astype(np.uint32).astype(np.int64)
