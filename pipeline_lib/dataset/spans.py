"""The parts of files that a manifest's rows name, and the time that they leave out."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_PRECUT_SLACK_S = 0.5  # by which a clip that was cut may differ from the span that was asked for
_LEAST_GAP_S = 0.5


def spans_of(entries: pa.Table, facts: pa.Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's start and end in seconds, NaN for a whole file; and whether its file was cut to its span already."""
    start, end, in_frames = (entries[name].to_numpy() for name in ("start", "end", "in_frames"))
    duration, frames, period = (facts[name].to_numpy() for name in ("duration", "frames", "period"))
    if in_frames.any():
        frame_s = np.where(period > 0, period, duration / frames.clip(1))
        start, end = (np.where(in_frames, np.round(each * frame_s, 6), each) for each in (start, end))
    is_part = ~facts["is_image"].to_numpy() & ~(np.isnan(start) & np.isnan(end))
    # Its times are then those in the original: they fit its length better than they fit its end.
    misfit = abs(end - start - duration)
    is_precut = is_part & (start > 0) & (misfit <= _PRECUT_SLACK_S) & (2 * misfit < end - duration)
    if is_precut.any():
        begins = _begins_a_file(entries["path"])
        is_precut &= begins & np.roll(begins, -1)  # Several rows are parts of one file, which may be cut short.
    is_part &= ~is_precut
    return np.where(is_part, np.nan_to_num(start), np.nan), np.where(is_part, end, np.nan), is_precut


def uncovered(rows: pa.Table) -> list[tuple[str, str]]:
    """Each file whose usable rows leave time out, with those times. `rows` are of the files table, sorted by path."""
    if not pc.any(pc.is_finite(rows["start"])).as_py():
        return []
    rows = rows.select(["path", "start", "end", "duration"]).filter(pc.equal(rows["status"], "ok"))
    parts = rows.drop_columns(["path"]).to_pandas().assign(file=_begins_a_file(rows["path"]).cumsum())
    parts = parts.fillna({"start": 0, "end": parts["duration"]}).sort_values(["file", "start"])
    by_file = parts.assign(reached=parts.groupby("file")["end"].cummax()).groupby("file")
    before = by_file["reached"].shift(fill_value=0)
    last = by_file.tail(1)
    gaps = np.concatenate(
        [
            np.stack([parts.index, parts["file"], before, parts["start"]], 1),
            np.stack([last.index, last["file"], last["reached"], last["duration"]], 1),
        ]
    )
    found: dict[float, tuple[int, list[str]]] = {}
    for row, file, start, end in gaps[gaps[:, 3] - gaps[:, 2] >= _LEAST_GAP_S].tolist():
        found.setdefault(file, (int(row), []))[1].append(f"{start:.2f} to {end:.2f} s")
    return [(rows["path"][row].as_py(), ", ".join(times)) for _, (row, times) in sorted(found.items())]


def _begins_a_file(paths: pa.ChunkedArray) -> np.ndarray:
    begins = np.ones(len(paths), bool)
    if len(paths) > 1:
        begins[1:] = pc.not_equal(paths[1:], paths[:-1]).to_numpy()
    return begins
