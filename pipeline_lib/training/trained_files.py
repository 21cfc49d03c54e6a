"""The files that a run trains on, kept in its folder, so that a later run can name those that differ."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pyarrow as pa

from pipeline_lib.dataset.changes import compare_fingerprints, describe_changes, summable_hashes, summed_by_file
from pipeline_lib.errors import ReelmillError
from pipeline_lib.randomness import scramble
from pipeline_lib.tables import LazyTable, first_choices, joined_captions, open_table, write_table

_FILE = "files.parquet"
_NAME = ["source", "path"]
_SCHEMA = pa.schema(dict.fromkeys((*_NAME, "sha256"), pa.string()) | dict.fromkeys(("text", "windows"), pa.int64()))
_WINDOW = ["sample_id", "start", "crop_top", "crop_bottom", "crop_left", "crop_right"]


def record_files(run_folder: Path, rows: LazyTable) -> None:
    """`rows` are those of the latents table that are trained on."""
    write_table(run_folder / _FILE, _fingerprints(rows), _SCHEMA)


def changed_files(run_folder: Path, rows: LazyTable) -> str | None:
    """How these rows' files differ from an earlier run's. None if they do not, or it has no record of them."""
    try:
        before = open_table(run_folder / _FILE, _SCHEMA, of_any_size=True)
        changes = compare_fingerprints(before, _fingerprints(rows))  # A large table shows its damage only here.
    except ReelmillError:
        return None
    changes = changes[changes["kind"] != "renamed"]  # A name is no part of a run's key.
    changes = changes.replace({"kind": {"gone": "no longer trained on"}, "how": {"gone": "no longer trained on"}})
    return describe_changes(changes) if len(changes) else None


def trained_before(run_folders: Iterable[Path], rows: pd.DataFrame) -> list[str]:
    """The paths of those of these rows' files that any of these runs trained on."""
    hashes: set[str] = set()
    for run_folder in run_folders:
        with suppress(ReelmillError):
            files = open_table(run_folder / _FILE, _SCHEMA, of_any_size=True)
            hashes.update(files.filter(files.has("sha256", *rows["sha256"]))["sha256"])
    return sorted(set(rows["path"][rows["sha256"].isin(hashes)]))


def _fingerprints(rows: LazyTable) -> LazyTable:
    samples = first_choices(rows)
    names = samples.hashes(*_NAME)
    text = samples.compute(lambda batch: summable_hashes(joined_captions(batch)), ["captions"])
    # Each distinct caption counts once, so that a file with more samples is not called recaptioned.
    text[pd.Index(scramble(names, text)).duplicated()] = 0
    return summed_by_file(samples, names, text=text, windows=samples.compute(summable_hashes, _WINDOW))
