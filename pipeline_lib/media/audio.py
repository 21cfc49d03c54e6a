"""Read the sound that goes with a window's frames."""

import math
from pathlib import Path

import numpy as np

from pipeline_lib.audio import Audio
from pipeline_lib.media.audio_sync import MARGIN_S, synchronised
from pipeline_lib.media.audio_track import NO_TRACK, read_track
from pipeline_lib.media.read import opened, window_indexes
from pipeline_lib.media.video import Video
from pipeline_lib.window import SPEED_TOLERANCE, TIME_SLACK_S, Window

SILENT = "silent"
_OTHER_SPEED = "its frames play at another speed (buckets.frame_interval, buckets.fps)"

_SILENCE = 10 ** (-60 / 20)  # of full scale, at the peak
_MOST_SPEED_CHANGE = 0.05  # From 25 to 24 frames a second is 4%, as when a film is shown on television.


def read_window_audio(path: Path, window: Window, fps: float, rate: int, length: int) -> Audio | str:
    """`length` samples from the window's first frame on, when its frames play at `fps`; or why there is no sound.

    Frames at an even stride play a little faster or slower than in the file, and the sound follows them.
    """
    with opened(path) as media:
        if not isinstance(media, Video):
            return NO_TRACK
        indexes = window_indexes(media, window)
        played = np.arange(window.frames) / fps
        speed = _speed(media, window, indexes, fps)
        if abs(speed - 1) > _MOST_SPEED_CHANGE:
            return _OTHER_SPEED
        track_rate = round(rate / speed)  # Read at this rate and played at `rate`, it has the frames' speed.
        appears, times = _first_appearances(media, window, indexes, played)
        offsets = times * track_rate / rate - appears
        earliest = float(offsets.min()) - MARGIN_S
        spare = math.ceil((np.ptp(offsets) + 2 * MARGIN_S) * rate) + 1
        track = read_track(path, media, earliest * rate / track_rate, track_rate, length + spare)
    if isinstance(track, str):
        return track
    samples = synchronised(track, rate, appears, offsets - earliest, length)
    return Audio(samples, rate) if np.abs(samples).max() >= _SILENCE else SILENT


def read_whole_audio(path: Path, rate: int) -> Audio | None:
    """All that a short video has, if it has any."""
    with opened(path) as media:
        if not isinstance(media, Video):
            return None
        samples = read_track(path, media, 0, rate, round(media.info.duration * rate))
    return None if isinstance(samples, str) else Audio(samples, rate)


def _speed(video: Video, window: Window, indexes: np.ndarray, fps: float) -> float:
    """How much faster the frames play than in their file. Those taken by time keep their speed, but for a cadence."""
    strides = np.diff(indexes)
    if not strides.any():
        return 1.0
    speed = float(np.ptp(video.times[indexes])) * fps / len(strides)
    is_even_cadence = (strides == strides[0]).all() and abs(speed - 1) <= SPEED_TOLERANCE
    return speed if window.unit == "frames" or is_even_cadence else 1.0


def _first_appearances(
    video: Video, window: Window, indexes: np.ndarray, played: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """When each of a window's frames is first played, and when it begins in the file.

    A long first frame is left out, since it may have begun well before the window, as in a screen recording.
    """
    is_new = np.insert(np.diff(indexes) > 0, 0, True)
    if window.unit == "seconds" and window.frames > 1:
        if not is_new[1:].any():
            return played[:1], np.array([window.start])
        is_new[0] = video.times[indexes[0] + 1] - video.times[indexes[0]] <= window.step + TIME_SLACK_S
    return played[is_new], video.times[indexes[is_new]]
