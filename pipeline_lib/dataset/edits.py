"""Apply the rows of `edits.csv` to the clips that curation made. docs/review.md has the rules.

A row names a time in a file and not a clip, so it means the same after the file is cut elsewhere.
"""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pipeline_lib.config.schema import Curate
from pipeline_lib.console import listing, pluralize, say, warn
from pipeline_lib.dataset.edits_file import Edit, EditsFile, comparable_path
from pipeline_lib.dataset.measurer import Measurer
from pipeline_lib.dataset.reasons import ReasonCode
from pipeline_lib.errors import ReelmillError
from pipeline_lib.tables import CLIPS, CaptionFrom, LazyTable, Rows, lazy, records_of, spilled, table_of
from pipeline_lib.utils.arrays import opens_run
from pipeline_lib.window import CROP_COLUMNS, TIME_SLACK_S

FileName = tuple[str, str]
"""A source, and a path within it."""

Clip = dict[str, Any]
"""A row of the clips table. Once edited, it also has `edits`: the rows that name it, in the order that they count."""

DROPPED = "dropped in edits.csv"
TRIMMED = "trimmed off in edits.csv"
NO_CLIP_THERE = "the file has no clip at these times"
_NAME = ("source", "path")
_LEAST_CUT = 2.0  # the lowest curate.cut_threshold that is of use


@dataclass(frozen=True)
class FrameTimes:
    times: np.ndarray  # when each frame begins, and then when the file ends
    opens_scene: np.ndarray  # for each of those: whether curation would cut there, under some settings
    cuts: np.ndarray  # the times at which it would cut under the default threshold, if it splits scenes at all


class Editor:
    """Edits the clips of one file at a time."""

    def __init__(self, files: Rows, settings: Curate, measurer: Measurer | None) -> None:
        """`files` are the usable rows of the files table."""
        self._files = lazy(files)
        self._measurer = measurer.under(settings) if measurer and settings.enabled else None
        self._min_seconds = settings.min_seconds
        self._splits_scenes = settings.split_scenes

    def of_only(self, hashes: Iterable[str]) -> "Editor":
        """One for the files with these SHA-256s, which keeps nothing of the others in memory."""
        editor = copy.copy(self)
        editor._files = self._files.filter(self._files.has("sha256", *hashes))
        return editor

    def duration_of(self, clip: Clip) -> float:
        """Of the clip's file."""
        return self._lengths[clip["sha256"]][1]

    def apply(self, clips: Sequence[Clip], rows: Sequence[Edit]) -> tuple[list[Clip], list[Edit]]:
        """A file's clips after its rows, and the rows that name none of them."""
        file = _EditedFile(clips, lambda: self._frame_times(clips[0]), self._min_seconds)
        unmatched = [row for row in sorted(rows, key=lambda row: row.has_times) if not file.apply(row)]
        return file.result(), unmatched

    @cached_property
    def _lengths(self) -> dict[str, tuple[int, float]]:
        files = self._files.read(["sha256", "frames", "duration"])
        return dict(zip(files["sha256"].tolist(), zip(files["frames"], files["duration"], strict=True), strict=True))

    def _frame_times(self, clip: Clip) -> FrameTimes:
        count, duration = self._lengths[clip["sha256"]]
        if self._measurer:
            frames = self._measurer.read(self._files, clip["sha256"], clip["corrections"]).frames
            if len(frames):
                opens_scene = frames["cut"] >= _LEAST_CUT
                opens_scene[1:] |= frames["transition"][1:] != frames["transition"][:-1]
                cuts = frames["time"][(frames["cut"] >= Curate().cut_threshold) & self._splits_scenes]
                return FrameTimes(np.append(frames["time"], duration), np.append(opens_scene, False), cuts)
        return FrameTimes(np.linspace(0, duration, count + 1).round(6), np.zeros(count + 1, bool), np.zeros(0))


class _EditedFile:
    def __init__(self, clips: Sequence[Clip], frame_times: Callable[[], FrameTimes], min_seconds: float) -> None:
        self._clips: list[Clip] = [clip | {"edits": (), "is_trimmed_off": False} for clip in clips]
        self._read_frame_times = frame_times
        self._min_seconds = min_seconds

    def apply(self, row: Edit) -> bool:
        """Returns whether the row names any clip."""
        is_whole_file = not row.has_times or (self._clips[0]["is_image"] and not row.start)
        named = self._clips if is_whole_file else self._cut_out(row)
        if row.join and len(named) > 1:
            named = [self._join(named)]
        for clip in named:
            clip["edits"] += (row,)
            clip["is_trimmed_off"] = False
            _change(clip, row, is_whole_file and len(named) > 1)
        return bool(named)

    def result(self) -> list[Clip]:
        for clip in self._clips:
            if clip.pop("is_trimmed_off") and not clip["reason"]:
                clip["reason"] = TRIMMED
            clip["kept"] = not clip["reason"]
        return sorted(self._clips, key=lambda clip: (clip["start"], clip["end"]))

    @cached_property
    def _frames(self) -> FrameTimes:
        """Read only for a row whose times are not those of clips."""
        return self._read_frame_times()

    def _cut_out(self, row: Edit) -> list[Clip]:
        """The clips that a row's times name, with their ends moved to those times."""
        if self._clips[0]["is_image"] or not (span := self._span_of(row)):
            return []
        start, end = span
        named = [clip for clip in self._clips if (clip["start"], clip["end"]) == span]
        if not named and row.keep is not False:  # Clips can overlap, and a trim of one must leave the other.
            around = [clip for clip in self._clips if clip["start"] <= start and end <= clip["end"]]
            named = sorted(around, key=lambda clip: (clip["is_trimmed_off"], clip["end"] - clip["start"]))[:1]
        if not named:
            share = 0.0 if row.keep is False else 0.5
            named = [clip for clip in self._clips if _shared(clip, start, end) > share]
        if not named:
            return []
        for clip in named:
            if clip["start"] < start:
                self._clips += self._leftovers(clip, start, clip["start"], row)
                self._move(clip, start, clip["end"])
            if end < clip["end"]:
                self._clips += self._leftovers(clip, end, clip["end"], row)
                self._move(clip, clip["start"], end)
        if row.keep is not False:
            first = min(named, key=lambda clip: clip["start"])
            last = max(named, key=lambda clip: clip["end"])
            self._move(first, start, first["end"])
            self._move(last, last["start"], end)
        return named

    def _span_of(self, row: Edit) -> tuple[float, float] | None:
        """A time that is left out is that of the clip in which the other lies."""
        start = None if row.start is None else self._snap(row.start, row)
        end = None if row.end is None else self._snap(row.end, row)
        if end is None:
            end = next((clip["end"] for clip in self._clips if clip["start"] <= start < clip["end"]), None)
        elif start is None:
            start = next((clip["start"] for clip in self._clips if clip["start"] < end <= clip["end"]), None)
        return None if start is None or end is None or end <= start else (start, end)

    def _snap(self, time: float, row: Edit) -> float:
        """The end of a clip, if the time is that end rounded; or else the nearest frame's time."""
        is_in_tenths = math.isclose(time, round(time, 1)) and not row.join
        nearest = min((clip[side] for clip in self._clips for side in ("start", "end")), key=lambda at: abs(at - time))
        if abs(nearest - time) <= (0.0501 if is_in_tenths else 0.00501):
            return float(nearest)
        on_frame = float(self._frames.times[self._frame_at(time)])
        return float(nearest) if abs(nearest - on_frame) <= TIME_SLACK_S else on_frame

    def _frame_at(self, time: float) -> int:
        return int(np.abs(self._frames.times - time).argmin())

    def _move(self, clip: Clip, start: float, end: float) -> None:
        if (start, end) != (clip["start"], clip["end"]):
            first = self._frame_at(start)
            clip.update(start=start, end=end, first_frame=first, frames=max(1, self._frame_at(end) - first))

    def _leftovers(self, clip: Clip, near: float, far: float, row: Edit) -> list[Clip]:
        """The part of a clip from a row's time to the clip's own end. A trim takes only the rest of its scene."""
        reach = near
        if row.keep is not False and not self._frames.opens_scene[self._frame_at(near)]:
            cuts = [float(at) for at in self._frames.cuts if min(near, far) < at < max(near, far)]
            reach = min([*cuts, far], key=lambda at: abs(at - near))
        pieces = []
        for ends, is_trimmed_off in (((near, reach), True), ((reach, far), False)):
            start, end = sorted(ends)
            if start < end:
                piece = dict(clip)
                self._move(piece, start, end)
                piece["is_trimmed_off"] |= is_trimmed_off or end - start < self._min_seconds - TIME_SLACK_S
                pieces.append(piece)
        return pieces

    def _join(self, clips: list[Clip]) -> Clip:
        """One clip in their place, which is like the longest of those that are in use."""
        joined = max(
            clips, key=lambda clip: (not (clip["reason"] or clip["is_trimmed_off"]), clip["end"] - clip["start"])
        )
        self._move(joined, min(clip["start"] for clip in clips), max(clip["end"] for clip in clips))
        self._clips = [each for each in self._clips if each is joined or not any(each is clip for clip in clips)]
        return joined


def _shared(clip: Clip, start: float, end: float) -> float:
    """How much of the shorter of the two lies in the other."""
    shorter = min(clip["end"] - clip["start"], end - start)
    return float((min(clip["end"], end) - max(clip["start"], start)) / shorter) if shorter > 0 else 0.0


def _change(clip: Clip, row: Edit, is_one_of_all: bool) -> None:
    """To keep a whole file is not to keep its dissolves, and nothing makes frames decode."""
    stays_dropped = [ReasonCode.UNDECODABLE.value]
    if is_one_of_all:
        stays_dropped += [ReasonCode.TRANSITION.value, ReasonCode.SLIVER.value]
    if row.keep is not None and not clip["reason"].startswith(tuple(stays_dropped)):
        clip["reason"] = "" if row.keep else DROPPED
    if row.caption is not None:
        clip.update(captions=[row.caption], caption_from=CaptionFrom.EDITS)
    if row.split:
        clip["split"] = row.split
    for column, side, pixels in zip(CROP_COLUMNS, ("height", "height", "width", "width"), row.crop, strict=True):
        if pixels is not None:
            clip[side] += clip[column] - pixels
            clip[column] = pixels
    if min(clip["height"], clip["width"]) < 1:
        height = clip["height"] + clip["crop_top"] + clip["crop_bottom"]
        width = clip["width"] + clip["crop_left"] + clip["crop_right"]
        raise ReelmillError(
            f"edits.csv, line {row.line}: the crop leaves nothing of {clip['path']}, which is {width}×{height}. "
            "Give the pixels to take off each side."
        )


def spellings_of(name: FileName) -> set[str]:
    """The paths by which a row can name a file: within its source, or with the source before it."""
    return {comparable_path(name[1]), comparable_path("/".join(name))}


def rows_by_file(
    rows: Iterable[Edit], files: Iterable[FileName]
) -> tuple[dict[FileName, list[Edit]], list[tuple[Edit, str]]]:
    """Each file's rows; and the rows that name no one file, each with why."""
    rows = list(rows)
    wanted = {row.path for row in rows}
    known: dict[str, dict[FileName, None]] = {}
    for name in files:
        for spelling in spellings_of(name) & wanted:
            known.setdefault(spelling, {})[name] = None
    found: dict[FileName, list[Edit]] = {}
    unmatched = []
    for row in rows:
        names = [name for name in known.get(row.path, ()) if row.source in ("", comparable_path(name[0]))]
        if len(names) == 1:
            found.setdefault(names[0], []).append(row)
        elif row.path in known and not names:
            unmatched.append((row, f"its source is not {next(iter(known[row.path]))[0]}, as data.source has it"))
        elif names:
            unmatched.append((row, "several sources have this path; name one in a column source"))
        else:
            unmatched.append((row, "no usable file has this path within data.source"))
    return found, unmatched


def with_edits(clips: LazyTable, edits: EditsFile, editor: Editor) -> LazyTable:
    """The clips table after the edits. It says how many rows counted, and lists the others."""
    if not edits.rows:
        return clips
    rows_of, unmatched = rows_by_file(edits.rows, (name for rows in clips.batches(_NAME) for name in _names(rows)))
    is_edited = clips.compute(lambda rows: [name in rows_of for name in _names(rows)], _NAME)
    editor = editor.of_only(set(clips.filter(is_edited)["sha256"]))

    def edited_batches() -> Iterator[pd.DataFrame]:
        """A file's clips lie together, and its edited ones take their place."""
        for batch in clips.batches(CLIPS.names, clips.cuts_between(opens_run(clips.hashes(*_NAME)).cumsum())):
            chosen = is_edited[batch.index]
            clips_of: dict[FileName, list[Clip]] = {}
            for clip in records_of(batch[chosen], CLIPS):
                clips_of.setdefault((clip["source"], clip["path"]), []).append(clip)
            place_of = dict(zip(_names(batch[chosen]), batch.index[chosen], strict=True))
            edited: list[Clip] = []
            for name, own in clips_of.items():
                changed, missed = editor.apply(own, rows_of[name])
                edited += changed
                unmatched.extend((row, NO_CLIP_THERE) for row in missed)
            order = [*batch.index[~chosen], *(place_of[clip["source"], clip["path"]] for clip in edited)]
            yield pd.concat([batch[~chosen], table_of(edited, CLIPS)]).take(np.argsort(order, kind="stable"))

    result = spilled(edited_batches(), CLIPS)
    _announce(edits, unmatched)
    return result


def _names(clips: pd.DataFrame) -> Iterator[FileName]:
    return zip(clips["source"].tolist(), clips["path"].tolist(), strict=True)


def captioned_paths(edits: EditsFile, source: str, paths: Iterable[str]) -> list[str]:
    """Those of a source's paths for which a row has a caption."""
    found, _ = rows_by_file((row for row in edits.rows if row.caption), ((source, path) for path in paths))
    return [path for _, path in found]


def _announce(edits: EditsFile, unmatched: list[tuple[Edit, str]]) -> None:
    say(f"edits.csv: {pluralize(len(edits.rows) - len(unmatched), 'row')} applied")
    if unmatched:
        unmatched = sorted(unmatched, key=lambda each: each[0].line)
        names = [f"line {row.line}, {row.path}" for row, _ in unmatched]
        reasons = [reason for _, reason in unmatched]
        warn(f"rows of edits.csv that match nothing: {len(names):,}{listing(names, reasons, '`reelmill review`')}")
    if edits.own_columns:
        say(f"These columns of edits.csv are not Reelmill's, and change nothing: {', '.join(edits.own_columns)}")
