"""The one decoding pass of curation: a few numbers for each frame, at low resolution, that no threshold enters."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from scenedetect import FrameTimecode
from scenedetect.detectors import AdaptiveDetector

from pipeline_lib.dataset.frame_stats import FRAME, LONGEST_SIDE, Measures
from pipeline_lib.dataset.probe import Scanned
from pipeline_lib.dataset.transitions import TransitionMarker
from pipeline_lib.media import MediaError
from pipeline_lib.media.read import opened, shrunk
from pipeline_lib.utils.archives import source_signature

_BLACK = 17  # the highest level of a bar; those of a video with a wrong range tag are at 16
_STRAY_SHARE = 0.02  # of a bar's row may be above it, from compression
_COARSE_SIDE = 64  # Motion is measured at about this size, where noise has averaged out.
_CHANGED = 8  # levels
_REFERENCE_S = 1.0
_REPEATED = 0.3  # the mean change in levels below which a frame only repeats the last
_HELD_S = 0.2
_SKIP_S = 1.0
_ROUNDING = 1 / 3  # what rounding to whole levels adds to the squared steps
_TAIL = 0.001  # the share of the picture that is its highlights, or its shadows


def measure_scanned(job: tuple[Scanned, int, str]) -> Measures:
    file = job[0]
    before = source_signature(job[0].path)
    try:
        measures = measure(file.path)
    except MediaError as error:
        measures = Measures(np.zeros(0, FRAME), error.reason)
    file.confirm(before, decoded=not measures.problem)
    return measures


def measure(path: Path) -> Measures:
    """Measure every frame, and mark those that do not decode. Raises `MediaError` only if the file does not open."""
    cv2.setNumThreads(1)
    with opened(path) as media:
        size = shrunk(media.info, LONGEST_SIDE)
        times = media.times
        frames = np.zeros(len(times), FRAME)
        frames["time"] = times
        problem = ""
        first = 0
        skip_s = _SKIP_S
        while first < len(frames):
            reached = first
            try:
                for reached in _measure_run(media.pictures(list(range(first, len(frames))), size), frames, first):  # noqa: B007
                    pass
            except MediaError as error:
                # Damage lasts until the next key frame, wherever that is.
                problem = problem or error.reason
                skip_s = _SKIP_S if reached > first else 2 * skip_s
                reached = max(reached + 1, int(np.searchsorted(times, times[min(reached, len(times) - 1)] + skip_s)))
            first = reached
    return Measures(frames, problem)


def _measure_run(pictures: Iterator[np.ndarray], frames: np.ndarray, first: int) -> Iterator[int]:
    """Fills `frames` from `first`, and yields how far it has come."""
    cuts = _Cuts(frames)
    reference = None
    reference_number = first
    transitions = TransitionMarker(frames, first)
    try:
        for number, picture in enumerate(pictures, first):
            picture = np.ascontiguousarray(picture)
            frame = frames[number]
            luma = cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)
            factor = max(1, max(luma.shape) // _COARSE_SIDE)
            coarse = cv2.resize(
                luma, [max(1, side // factor) for side in luma.shape[::-1]], interpolation=cv2.INTER_AREA
            )
            lit = np.maximum(np.maximum(picture[..., 0], picture[..., 1]), picture[..., 2]) > _BLACK
            rows = np.count_nonzero(lit, 1) > _STRAY_SHARE * lit.shape[1]
            columns = np.count_nonzero(lit, 0) > _STRAY_SHARE * lit.shape[0]
            inside = _measure_bars(picture, np.flatnonzero(rows), np.flatnonzero(columns), frame)
            _measure_picture(picture[inside], luma[inside], frame)
            is_new = cuts.add(number, picture, coarse, _share_within_bars(rows, columns))
            transitions.add(coarse)

            if reference is not None:
                changed = np.count_nonzero(cv2.absdiff(coarse, reference) > _CHANGED) / coarse.size
                frame["motion"] = min(1, changed * luma.size / luma[inside].size)
            frame["compared_with"] = reference_number
            frame["decodes"] = True
            if reference is None or is_new or frame["time"] - frames["time"][reference_number] >= _REFERENCE_S:
                reference = coarse
                reference_number = number
            yield number + 1
    finally:
        cuts.finish()
        transitions.finish()


def _share_within_bars(lit_rows: np.ndarray, lit_columns: np.ndarray) -> float:
    """The share of a frame within its bars, even if those hold a logo or subtitles. A thing on black has no bars."""
    across, along = sorted([float(lit_rows.mean()), float(lit_columns.mean())])
    return max(across, 1 / 6) if along > 0.9 else 1


def _measure_bars(picture: np.ndarray, rows: np.ndarray, columns: np.ndarray, frame: Any) -> tuple[slice, slice]:
    """Record a frame's bars, from the `rows` and `columns` that are lit. Returns the part within any bars."""
    height, width = picture.shape[:2]
    if not (len(rows) and len(columns)):
        frame["dark"] = 255
        return slice(None), slice(None)
    top, bottom = rows[[0, -1]]
    left, right = columns[[0, -1]]
    frame["dark"] = np.minimum([top, height - 1 - bottom, left, width - 1 - right], 254)
    lines = [picture[top : bottom + 1], picture[top : bottom + 1][::-1]]
    lines += [picture[:, left : right + 1].swapaxes(0, 1), picture[:, left : right + 1].swapaxes(0, 1)[::-1]]
    for side, inwards in enumerate(lines):
        if frame["dark"][side] or frame["dark"][side ^ 1]:
            first = inwards[0]
            second = inwards[min(1, len(inwards) - 1)]  # The first line may be part bar.
            frame["edge"][side] = 255 * np.count_nonzero(second.max(1) > _BLACK) // len(second)
            frame["blend"][side] = 255 * max(0, 1 - first.sum() / max(1, second.sum()))
    # A line short on each side that has a bar, whose sharp edge would count as the picture's.
    if top > 0:
        top += 1
    if left > 0:
        left += 1
    if bottom == height - 1:
        bottom = height
    if right == width - 1:
        right = width
    inside = slice(top, bottom), slice(left, right)
    # A letterbox or a pillarbox; not a thing on a black ground.
    is_boxed = (not top and bottom == height) or (not left and right == width)
    return inside if is_boxed and 6 * picture[inside].size > picture.size else (slice(None), slice(None))


def _measure_picture(picture: np.ndarray, luma: np.ndarray, frame: Any) -> None:
    below = np.bincount(luma.ravel(), minlength=256).cumsum() / luma.size
    frame["shadows"], frame["highlights"] = np.searchsorted(below, [_TAIL, 1 - _TAIL])

    # Across a sharp edge, the squared steps over 4 pixels add up to 4 times those over 1; in a smooth wash, 16 times.
    def steps(apart: int) -> float:
        pairs = [(luma[apart:], luma[:-apart]), (luma[:, apart:], luma[:, :-apart])]
        return sum(cv2.norm(ahead, behind, cv2.NORM_L2SQR) / ahead.size for ahead, behind in pairs if ahead.size)

    near = steps(1) - _ROUNDING
    far = steps(4)
    frame["sharpness"] = np.clip((16 * near / far - 1) / 3, 0, 5) if far else float(min(luma.shape) <= 4)

    small = cv2.cvtColor(cv2.resize(picture, (8, 8), interpolation=cv2.INTER_AREA), cv2.COLOR_RGB2YCrCb)
    frame["thumbnail"][:64] = small[..., 0].ravel()
    frame["thumbnail"][64:] = cv2.resize(small, (4, 4), interpolation=cv2.INTER_AREA)[..., 1:].ravel()


class _Cuts(AdaptiveDetector):
    """PySceneDetect's detector. Its scores are kept, not its verdicts, so that a new threshold decodes nothing."""

    def __init__(self, frames: np.ndarray) -> None:
        super().__init__()
        self.stats_manager = self
        self._frames = frames
        self._numbers = list[int | None]()
        self._last: tuple[int, np.ndarray, np.ndarray] | None = None
        self._changes: dict[int, float] = {}  # by place, of those frames that follow another
        self._ratios: dict[int, float] = {}
        self._shares = [1.0, 1.0]  # of the last two frames, that lie within any bars

    def add(self, number: int, picture: np.ndarray, coarse: np.ndarray, share: float) -> bool:
        """Returns whether this frame is so unlike the last that it may begin a scene."""
        if self._last:
            # Between repeats, as in animation or a screen capture, every new frame would stand out.
            held_s = self._frames["time"][number] - self._frames["time"][self._last[0]]
            if held_s < _HELD_S and cv2.absdiff(coarse, self._last[2]).mean() < _REPEATED:
                return False
        picture = cv2.cvtColor(picture, cv2.COLOR_RGB2BGR)
        if self._last is None:  # It judges a frame only between two on each side.
            self._feed(None, picture)
        self._last = (number, picture, coarse)
        self._shares = [self._shares[1], share]
        return self._feed(number, picture) >= self.min_content_val

    def finish(self) -> None:
        if self._last:
            for _ in range(self.window_width):
                self._feed(None, self._last[1])
        changes = self._changes
        width = self.window_width
        strong = {place for place, change in changes.items() if change >= self.min_content_val}

        def around(first: int, last: int) -> list[float]:
            places = range(first - width, last + width + 1)
            return [changes[place] for place in places if place in changes and place not in (first, last)]

        def score(value: float, *places: int) -> None:
            for number in (self._numbers[place] for place in places):
                self._frames["cut"][number] = max(self._frames["cut"][number], min(255, value))

        for first in strong:
            # At a file's ends, the repeats that stand in for neighbours have lowered their mean.
            score(self._ratios[first] * max(1, len(around(first, first))) / (2 * width), first)
            # The cuts at both ends of a flash frame hide each other, so such a pair is also judged as one.
            for last in strong.intersection(range(first + 1, first + width + 1)):
                if usual := around(first, last):
                    score(min(changes[first], changes[last]) / max(*usual, 1e-5), first, last)

    def set_metrics(self, timecode: Any, metrics: dict[str, float]) -> None:
        place = timecode.frame_num
        for name, value in metrics.items():
            if name == self.FRAME_SCORE_KEY and place > 1 and self._numbers[place] is not None:
                self._changes[place] = value / max(self._shares)  # Bars never change, and would thin it.
            elif name.startswith("adaptive_ratio"):
                self._ratios[place] = value

    def _feed(self, number: int | None, picture: np.ndarray) -> float:
        self._numbers.append(number)
        self.process_frame(FrameTimecode(len(self._numbers) - 1, 1.0), picture)
        return self._changes.get(len(self._numbers) - 1, 0)

    def _detect_edges(self, lum: np.ndarray) -> None:
        """Skip edge detection, which has no weight in the score but which the base class runs for its statistics."""
