"""The rows that a source's manifests and sidecars give, sorted and merged into one for each file or part of one."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pipeline_lib.dataset.manifests.columns import Row
from pipeline_lib.dataset.row_filters import JUDGEMENT, RowFilters
from pipeline_lib.tables import CAPTION_LISTS, LazyTable, Spill, check_row_count, spilled
from pipeline_lib.utils.arrays import stands_alone

_KEY = {"path": pa.large_string(), "start": pa.float64(), "end": pa.float64(), "in_frames": pa.bool_()}
# A row has either a caption and a problem, or what data.filters makes of a manifest's values.
_LISTED = pa.schema({**_KEY, "caption": pa.large_string(), "problem": pa.string(), **JUDGEMENT})
ENTRIES = pa.schema({**_KEY, "captions": CAPTION_LISTS, "problem": pa.string()})
_ROWS_AT_ONCE = 2**16


class EntryRows:
    """Takes rows in any order, and holds few of them in memory."""

    def __init__(self, source: Path, filters: RowFilters) -> None:
        self._source = source
        self._filters = filters
        self._rows: list[tuple[object, ...]] = []
        self._spill = Spill(_LISTED)
        self._count = 0  # of files and parts, as far as that is known before they are merged
        self.repeated: list[str] = []  # once merged: the file of each row that repeats another

    def add(self, name: str, row: Row, captions: list[str | None], problem: str) -> None:
        self._count += 1
        for caption in captions:
            self._rows.append((name, row.start, row.end, row.in_frames, caption, problem, None, None))
        if len(self._rows) >= _ROWS_AT_ONCE:
            self._flush()

    def add_values(self, name: str, row: Row) -> None:
        """The values that a manifest's row has for data.filters."""
        self._rows.append((name, row.start, row.end, row.in_frames, None, None, *self._filters.judge(row.values or {})))

    def merged(self, problems: Mapping[str, str], record_of: Callable[[str], Mapping[str, Any]]) -> LazyTable:
        """The entries, sorted. `problems` are further ones by file, and `record_of` reads the JSON beside a file."""
        self._flush()
        listed, cuts = _sorted(self._spill.finish())
        further = pa.table(
            [list(problems), list(problems.values())], pa.schema(map(_LISTED.field, ("path", "problem")))
        )
        batches = listed.arrow_batches(cuts=cuts)
        if not self._filters.columns:
            return spilled((self._merged(batch, further) for batch in batches), ENTRIES)
        judged = Spill(pa.schema([*ENTRIES, *pa.schema(JUDGEMENT)]))
        for batch in batches:
            has_values = batch["passed"].is_valid()
            entries = self._merged(batch.filter(pc.invert(has_values)), further)
            judged.add(self._filters.judged(entries, batch.filter(has_values), record_of))
        # Only now is it known which rules apply to this source.
        return spilled(map(self._filters.applied, judged.finish().arrow_batches()), ENTRIES)

    def _flush(self) -> None:
        check_row_count(self._count, f"{self._source} (data.source) has at least")
        if self._rows:
            self._spill.add(pa.table(list(map(list, zip(*self._rows, strict=True))), schema=_LISTED))
            self._rows = []

    def _merged(self, table: pa.Table, further_problems: pa.Table) -> pa.Table:
        """Rows for the same part of a file become one, with each different caption once."""
        frame = table.select(list(_KEY)).to_pandas(use_threads=False).fillna({"start": -1, "end": -1})
        opens = (frame != frame.shift()).any(axis=1).to_numpy()
        part = opens.cumsum() - 1
        shared = ~stands_alone(opens)
        repeated = np.zeros(len(table), bool)
        repeated[shared] = pd.DataFrame(
            {"part": part[shared], "text": table["caption"].filter(shared).to_pandas()}
        ).duplicated()
        self.repeated += frame["path"][repeated].tolist()

        used = ~repeated & table["caption"].is_valid().to_numpy()
        offsets = np.concatenate([[0], np.bincount(part[used], minlength=opens.sum()).cumsum()]).astype(np.int32)
        captions = pa.ListArray.from_arrays(offsets, table["caption"].filter(used).combine_chunks())
        merged = table.select(list(_KEY)).filter(opens).append_column("captions", captions)
        # A problem is the whole file's.
        with_problem = table.select(["path", "problem"]).filter(pc.not_equal(table["problem"], ""))
        with_problem = pa.concat_tables([with_problem, further_problems])
        problems = with_problem["problem"].take(pc.index_in(merged["path"], with_problem["path"].combine_chunks()))
        return merged.append_column("problem", problems.fill_null(""))


def _sorted(listed: LazyTable) -> tuple[LazyTable, list[int]]:
    """The rows by file and part, and the bounds of batches of whole files. A part's captions keep their order."""
    keys = listed.arrow(_KEY).combine_chunks()
    order = pc.sort_indices(keys, [(name, "ascending") for name in _KEY]).to_numpy().astype(np.int64)
    return listed.take(order), listed.cuts_between(begins_a_file(keys["path"].take(order)).cumsum())


def cuts_between_files(entries: LazyTable) -> list[int]:
    """The bounds of batches that hold all rows of their files."""
    return entries.cuts_between(begins_a_file(entries.arrow(["path"])["path"]).cumsum())


def begins_a_file(paths: pa.ChunkedArray) -> np.ndarray:
    """For sorted paths."""
    begins = np.ones(len(paths), bool)
    if len(paths) > 1:
        begins[1:] = pc.not_equal(paths[1:], paths[:-1]).to_numpy()
    return begins
