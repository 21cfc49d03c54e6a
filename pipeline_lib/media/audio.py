"""Read the sound that goes with a window's frames, from a track of any codec, rate and channel layout."""

import math
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from av.audio.frame import AudioFrame
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.stream import Disposition

from pipeline_lib.audio import Audio
from pipeline_lib.media.audio_sync import MARGIN_S, avi_lag, synchronised
from pipeline_lib.media.read import opened, window_indexes
from pipeline_lib.media.timeline import open_video
from pipeline_lib.media.video import Video
from pipeline_lib.window import TIME_SLACK_S, Window

NO_TRACK = "no audio track"
SILENT = "silent"
_OTHER_SPEED = "its frames play at another speed (buckets.frame_interval, buckets.fps)"
_UNDECODABLE = "its audio track does not decode"

_SILENCE = 10 ** (-60 / 20)  # of full scale, at the peak
_SPEED_TOLERANCE = 0.05  # From 25 to 24 frames a second is 4%, as when a film is shown on television.
_LEAD_S = 0.5  # A decoder needs the packets before the first that it is to give whole.
_SEEK_BACKOFFS_S = (_LEAD_S, 20)
_GAP_S = 0.005  # Less than this between two packets is their timestamps' rounding.
_RESTART_S = 1.0  # Timestamps that go back by more are those of another file, which was joined on.


def read_window_audio(path: Path, window: Window, fps: float, rate: int, length: int) -> Audio | str:
    """`length` samples from the window's first frame on, when its frames play at `fps`; or why there is no sound.

    Frames at an even stride play a little faster or slower than in the file, and the sound follows them.
    """
    with opened(path) as media:
        if not isinstance(media, Video):
            return NO_TRACK
        indexes = window_indexes(media, window)
        played = np.arange(window.frames) / fps
        speed = 1.0
        strides = np.diff(indexes)
        if window.frames > 1 and (window.unit == "frames" or (strides == strides[0]).all()) and strides.any():
            speed = float(np.ptp(media.times[indexes]) / played[-1])
        if abs(speed - 1) > _SPEED_TOLERANCE:
            return _OTHER_SPEED
        track_rate = round(rate / speed)  # Read at this rate and played at `rate`, it has the frames' speed.
        appears, times = _first_appearances(media, window, indexes, played)
        offsets = times * track_rate / rate - appears
        earliest = float(offsets.min()) - MARGIN_S
        spare = math.ceil((np.ptp(offsets) + 2 * MARGIN_S) * rate) + 1
        track = _read(path, media, earliest * rate / track_rate, track_rate, length + spare)
    if isinstance(track, str):
        return track
    samples = synchronised(track, rate, appears, offsets - earliest, length)
    return Audio(samples, rate) if np.abs(samples).max() >= _SILENCE else SILENT


def read_whole_audio(path: Path, rate: int) -> Audio | None:
    """All that a short video has, if it has any."""
    with opened(path) as media:
        if not isinstance(media, Video):
            return None
        samples = _read(path, media, 0, rate, round(media.info.duration * rate))
    return None if isinstance(samples, str) else Audio(samples, rate)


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


def _read(path: Path, video: Video, start: float, rate: int, length: int) -> np.ndarray | str:
    """From `start` seconds after the video's first frame. Wherever the track has nothing, there is silence."""
    with open_video(path) as (container, pictures):
        if (stream := _track(container)) is None:
            return NO_TRACK
        if stream.codec_context is None:
            return _UNDECODABLE
        number = list(container.streams.audio).index(stream)
        start += video.first_frame_s
        if container.format.name == "avi":
            start += avi_lag(container, pictures, stream, video.can_seek)
    end = start + length / rate + _GAP_S
    seeks = [start - each for each in _SEEK_BACKOFFS_S if video.can_seek and start > each]
    for seek in [*seeks, None]:
        with open_video(path) as (container, _):
            try:
                if seek is not None:
                    container.seek(round(seek * av.time_base))
                runs = list(_runs(container, container.streams.audio[number], start - _LEAD_S, end, rate))
            except MemoryError:
                raise
            except (av.FFmpegError, ValueError):
                runs = None
        if seek is None or (runs and runs[0][0] <= start - _LEAD_S / 2):  # A seek may fail, or land late.
            break
    if runs is None:
        return _UNDECODABLE
    samples = np.zeros((2, length), np.float32)
    for begins, run in runs:
        place = round((begins - start) * rate)
        part = run[:, max(0, -place) : max(0, length - place)]
        samples[:, max(0, place) : max(0, place) + part.shape[1]] = part
    return np.nan_to_num(samples).clip(-1, 1)


def _track(container: InputContainer) -> AudioStream | None:
    """The one that a player would take. The sort keeps the file's order among equals."""
    tracks = sorted(container.streams.audio, key=lambda each: not each.disposition & Disposition.default)
    return tracks[0] if tracks else None


def _runs(
    container: InputContainer, stream: AudioStream, start: float, end: float, rate: int
) -> Iterator[tuple[float, np.ndarray]]:
    """Each stretch without a gap or a change of format between these times: when it begins, and its stereo samples."""
    run: list[AudioFrame] = []
    begins = 0.0
    expected = None
    for time, frame in _timed_frames(container, stream):
        if time >= end:
            break
        if time + frame.samples / frame.sample_rate <= start:
            continue
        if expected is None or abs(time - expected) > _GAP_S or _format(frame) != _format(run[-1]):
            if run:
                yield begins, _resampled(run, rate)
            run = []
            begins = expected = time
        run.append(frame)
        expected += frame.samples / frame.sample_rate
    if run:
        yield begins, _resampled(run, rate)


def _timed_frames(container: InputContainer, stream: AudioStream) -> Iterator[tuple[float, AudioFrame]]:
    reached = None
    shift = 0.0
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.InvalidDataError:  # A player skips it too. After a seek, the first is often a part of one.
            continue
        for frame in frames:
            assert isinstance(frame, AudioFrame)
            time = (reached or 0.0) if frame.time is None else frame.time + shift
            if reached is not None and time < reached - _RESTART_S:
                shift += reached - time
                time = reached
            reached = time + frame.samples / frame.sample_rate
            yield time, frame


def _format(frame: AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _resampled(frames: list[AudioFrame], rate: int) -> np.ndarray:
    resampler = av.AudioResampler("fltp", "stereo", rate)
    parts: list[np.ndarray] = [np.zeros((2, 0), np.float32)]
    for frame in [*frames, None]:
        if frame:
            frame.pts = None  # They are placed by the run's beginning.
        parts += [each.to_ndarray() for each in resampler.resample(frame)]
    return np.concatenate(parts, axis=1)
