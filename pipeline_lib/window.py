"""The part of a file that one latent is made from, and which of the file's frames it takes.

`times` are when a file's frames begin, in seconds from the first.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

CROP_COLUMNS = ("crop_top", "crop_bottom", "crop_left", "crop_right")
WINDOW_COLUMNS = ("unit", "start", "step", "frames", "height", "width", *CROP_COLUMNS, "until", "corrections")
NO_CROP = (0, 0, 0, 0)
ON_SHOW = 0.0
"""As a window's `until`: take the frames that a player shows at its times. A plan sets it where those are nearest."""


@dataclass(frozen=True)
class Window:
    """`frames` frames from `start`, `step` apart; less `crop`, resized to cover `height` × `width`, and centred."""

    unit: str  # of start and step: "seconds" or "frames"
    start: float
    step: float
    frames: int
    height: int
    width: int
    crop: tuple[int, int, int, int] = NO_CROP  # displayed pixels off the top, bottom, left and right
    until: float = math.inf  # in seconds: its clip's end, or ON_SHOW
    corrections: str = ""  # its file's; see `MediaInfo`

    @classmethod
    def of(cls, row: Any) -> "Window":
        """The window of a row of the samples table."""
        crop = row.crop_top, row.crop_bottom, row.crop_left, row.crop_right
        return cls(row.unit, row.start, row.step, row.frames, row.height, row.width, crop, row.until, row.corrections)


# Matroska rounds timestamps to milliseconds, so a frame may begin that much after its true time.
TIME_SLACK_S = 0.00101
_ROUNDING_S = 0.00055
SPEED_TOLERANCE = 0.02  # by which motion may be slowed or hastened to keep an even cadence
FRAME_FOLDER = "frame folder"  # as a file's `corrections`: it has no rate, so a window takes each frame in turn


def on_show(times: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The index of the frame that a player shows at each wanted time: the last one that has begun."""
    return np.maximum(np.searchsorted(times, wanted + TIME_SLACK_S, "right") - 1, 0)


def frames_taken(times: np.ndarray, start: float, step: float, frames: int, until: float = math.inf) -> np.ndarray:
    """The indexes of a window's frames, none of which begins at `until` or later.

    They are every Nth frame if that is close to the wanted rate, or else the nearest to each time.
    """
    wanted = start + step * np.arange(frames)
    shown = on_show(times, wanted)
    if frames == 1:
        return shown
    last = max(shown[0], np.searchsorted(times, until - TIME_SLACK_S) - 1)
    nearest = np.minimum(_nearest(times, wanted, shown, step), last)
    stride = round((nearest[-1] - nearest[0]) / (frames - 1))
    even = nearest[0] + stride * np.arange(frames)
    if stride < 1 or even[-1] > last:
        return nearest
    gaps = np.diff(times[even])
    period = step / stride
    drift = abs(gaps.sum() - step * len(gaps))
    is_close = drift <= SPEED_TOLERANCE * step * len(gaps) + period / 4
    return even if is_close and (abs(gaps - step) < period / 2).all() else nearest


def _nearest(times: np.ndarray, wanted: np.ndarray, shown: np.ndarray, step: float) -> np.ndarray:
    """The frame nearest to each time, or the earlier in a tie. A long one, as in a screen recording, lasts longer."""
    following = np.minimum(shown + 1, len(times) - 1)
    behind = wanted - times[shown]
    ahead = times[following] - wanted
    gaps = np.diff(times[max(0, shown[0] - 1) : following[-1] + 2])
    usual = np.median(gaps) if len(gaps) else 0
    return np.where((ahead < behind - 2 * TIME_SLACK_S) & (ahead <= max(step, usual) / 2), following, shown)


def even_period(times: np.ndarray, candidates: Iterable[float]) -> float:
    """The first candidate period, in seconds, that all frames keep to, or 0."""
    indexes = np.arange(len(times))
    return next((each for each in candidates if abs(times - each * indexes).max() <= _ROUNDING_S), 0.0)


def takes_those_on_show(period: np.ndarray, start: np.ndarray, step: float, frames: int) -> np.ndarray:
    """For each window: whether it would take the frames on show at its times, given its file's `even_period`.

    Release 1 always took those, so such a window keeps its key.
    """
    certain = np.zeros(len(period), bool)
    is_even = period > 0
    phases = np.round((start[is_even] + TIME_SLACK_S) % period[is_even] - TIME_SLACK_S, 4)
    kinds, kind_of = np.unique(period[is_even] + 1j * phases, return_inverse=True)
    certain[is_even] = np.array([_agrees(kind.real, kind.imag, step, frames) for kind in kinds], bool)[kind_of]
    return certain


def _agrees(period: float, phase: float, step: float, frames: int) -> bool:
    times = period * np.arange(2 * frames * step / period + 4)
    return all(
        np.array_equal(frames_taken(times, start, step, frames), on_show(times, start + step * np.arange(frames)))
        for start in period + phase + np.array([-_ROUNDING_S, 0, _ROUNDING_S])
    )
