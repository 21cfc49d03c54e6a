"""The parts of files that a manifest's rows name, and the time that they leave out."""

from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline_lib.dataset.entries import begins_a_file
from pipeline_lib.dataset.probe import probing_seconds
from pipeline_lib.dataset.reasons import ReasonCode
from pipeline_lib.store import Store
from pipeline_lib.store.file_cache import FileCache
from pipeline_lib.utils.archives import source_sha256
from pipeline_lib.utils.arrays import stands_alone
from pipeline_lib.utils.ray_tasks import Workers, on_workers

_PRECUT_SLACK_S = 0.5  # by which a clip that was cut may differ from the span that was asked for
_MIN_GAP_S = 0.5


@dataclass(frozen=True)
class FrameClock:
    """When frames begin in files of a variable rate. Those files are opened once more, and the answers are kept."""

    folder: Path
    store: Store
    workers: Workers

    @cached_property
    def _cache(self) -> FileCache:
        return self.store.file_cache("frame-times", self.folder)

    def times(self, names: list[str], hashes: list[str], numbers: list[int]) -> np.ndarray:
        """When each numbered frame begins, in seconds. NaN if its file cannot be read, which a later stage lists."""
        if not names:
            return np.zeros(0)
        cache = self._cache
        uncached: dict[tuple[str, str], list[int]] = {}
        for name, sha256, number in zip(names, hashes, numbers, strict=True):
            if cache.get(f"{name} {number}", sha256) is None:
                uncached.setdefault((name, sha256), []).append(number)
        if uncached:
            jobs = ((self.folder, *file, wanted) for file, wanted in uncached.items())
            results = on_workers(_frame_times, jobs, len(uncached), _seconds, self.workers, ahead_each=16)
            with closing(results):
                for (_, name, sha256, _), found in results:
                    if isinstance(found, dict):
                        for number, seconds in found.items():
                            cache.put(f"{name} {number}", sha256, seconds)
            cache.save()
        asked = zip(names, hashes, numbers, strict=True)
        return np.array([cache.get(f"{name} {number}", sha256) for name, sha256, number in asked], float)


def _seconds(job: tuple[Path, str, str, list[int]]) -> float:
    return probing_seconds(job[0] / job[1])


def _frame_times(job: tuple[Path, str, str, list[int]]) -> dict[int, float]:
    from pipeline_lib.media import MediaError  # Only workers need the decoders.
    from pipeline_lib.media.read import opened

    folder, name, sha256, numbers = job
    with suppress(MediaError, OSError), opened(folder / name) as media:
        if source_sha256(folder / name) == sha256:
            return {number: round(float(media.times[number]), 6) for number in numbers}
    return {}


def spans_of(entries: pa.Table, facts: pa.Table, clock: FrameClock) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's start and end in seconds, NaN for a whole file; and whether its file was cut to its span already."""
    start = entries["start"].to_numpy()
    end = entries["end"].to_numpy()
    in_frames = entries["in_frames"].to_numpy()
    duration = facts["duration"].to_numpy()
    frames = facts["frames"].to_numpy()
    period = facts["period"].to_numpy()
    is_video = ~facts["is_image"].to_numpy()
    is_elsewhere = in_frames & (start >= frames)  # in an original of any rate
    if in_frames.any():
        frame_s = np.where(period > 0, period, duration / frames.clip(1))
        numbers = np.stack([start, end], 1)
        seconds = np.where(in_frames[:, None], np.round(numbers * frame_s[:, None], 6), numbers)
        is_inside = in_frames[:, None] & (numbers > 0) & (numbers < frames[:, None])
        rows, sides = np.nonzero(is_inside & (is_video & (period == 0))[:, None])
        names = entries["path"].take(rows).to_pylist()
        hashes = facts["sha256"].take(rows).to_pylist()
        exact = clock.times(names, hashes, numbers[rows, sides].astype(int).tolist())
        seconds[rows, sides] = np.where(np.isnan(exact), seconds[rows, sides], exact)
        start, end = seconds.T
    is_part = is_video & ~(np.isnan(start) & np.isnan(end))
    # Its times are then those in the original: they fit its length better than they fit its end.
    length_error = abs(end - start - duration)
    fits = (start > 0) & (length_error <= _PRECUT_SLACK_S) & (2 * length_error < end - duration)
    is_precut = is_part & (duration > 0) & (fits | is_elsewhere)
    if is_precut.any():
        # Several rows are parts of one file, which may be cut short.
        is_precut &= stands_alone(begins_a_file(entries["path"]))
    is_part &= ~is_precut
    return np.where(is_part, np.nan_to_num(start), np.nan), np.where(is_part, end, np.nan), is_precut


def uncovered(rows: pa.Table) -> list[tuple[str, str]]:
    """Each file whose usable rows leave time out, with those times. `rows` are of the files table, sorted by path."""
    if not pc.any(pc.is_finite(rows["start"])).as_py():
        return []
    # A row that data.filters rules out is listed already. Its file was not probed for it, so it has no duration.
    is_filtered = pc.and_(pc.starts_with(rows["reason"], ReasonCode.FILTERED.value), pc.is_finite(rows["start"]))
    rows = rows.select(["path", "start", "end", "duration"]).filter(pc.or_(pc.equal(rows["status"], "ok"), is_filtered))
    parts = rows.drop_columns(["path"]).to_pandas().assign(file=begins_a_file(rows["path"]).cumsum())
    parts["duration"] = parts.groupby("file")["duration"].transform("max")
    parts = parts[parts["duration"] > 0].fillna({"start": 0, "end": parts["duration"]}).sort_values(["file", "start"])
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
    for row, file, start, end in gaps[gaps[:, 3] - gaps[:, 2] >= _MIN_GAP_S].tolist():
        found.setdefault(file, (int(row), []))[1].append(f"{start:.2f} to {end:.2f} s")
    return [(rows["path"][row].as_py(), ", ".join(times)) for _, (row, times) in sorted(found.items())]
