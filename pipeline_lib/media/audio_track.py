"""Decode a stretch of a video's audio track, of any codec, rate and channel layout, to stereo."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.audio.frame import AudioFrame
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.filter import Graph
from numpy.lib.stride_tricks import sliding_window_view

from pipeline_lib.media.audio_lag import container_lag
from pipeline_lib.media.joins import Join
from pipeline_lib.media.timeline import default_stream, open_video
from pipeline_lib.media.video import Video

NO_TRACK = "no audio track"
_UNDECODABLE = "its audio track does not decode"

_LEAD_S = 0.5  # A decoder needs the packets before the first that it is to give whole.
_SEEK_BACKOFFS_S = (_LEAD_S, 20)
_GAP_S = 0.005  # Less than this between two packets is their timestamps' rounding.
_JITTER_FRAMES = 10  # on either side, among which a frame's timestamp is smoothed
_RESTART_S = 0.2  # Timestamps that go back by more are those of a file that was joined on.
_FADE_S = 0.001
_MOST_NAMED_CHANNELS = 8
_HIGHEST_PEAK = 4  # of a loud downmix. More is damage, which must not silence the rest.
# As in FFmpeg's downmix, for a channel that has a track of its own, which comes 3 dB down on both sides.
_CHANNEL_GAINS = {
    "FL": (math.sqrt(2), 0.0),
    "FR": (0.0, math.sqrt(2)),
    "FC": (1.0, 1.0),
    "LFE": (0.0, 0.0),
    "SL": (1.0, 0.0),
    "SR": (0.0, 1.0),
    "BL": (1.0, 0.0),
    "BR": (0.0, 1.0),
}


class _Timed(NamedTuple):
    time: float
    frame: AudioFrame


def read_track(path: Path, video: Video, start: float, rate: int, length: int) -> np.ndarray | str:
    """[2, length] from `start` seconds after the video's first frame, or why not. Gaps in the track are silence."""
    with open_video(path) as (container, pictures):
        if (stream := default_stream(container.streams.audio)) is None:
            return NO_TRACK
        if stream.codec_context is None:
            return _UNDECODABLE
        gains = _tracks_to_mix(list(container.streams.audio), stream)
        start += video.first_frame_s + container_lag(path, video, container, pictures, stream)
    samples = np.zeros((2, length), np.float32)
    for number, gain in gains.items():
        if (track := _decode(path, video, number, start, rate, length)) is None:
            return _UNDECODABLE
        samples += track * np.array(gain, np.float32)[:, None]
    # Surround channels can add up to more than full scale.
    return samples / max(1, float(np.abs(samples).max(initial=0)))


def _tracks_to_mix(tracks: list[AudioStream], default: AudioStream) -> dict[int, tuple[float, float]]:
    """Each one's number, and its gains to the left and the right. A master may have a track for each channel."""
    first = tracks.index(default)
    gains = {}
    unused = dict(_CHANNEL_GAINS)
    for number, track in enumerate(tracks[first:], first):
        names = [each.name for each in track.layout.channels] if track.codec_context else []
        if len(names) != 1 or names[0] not in unused:
            break
        gains[number] = unused.pop(names[0])
    return gains if unused.keys().isdisjoint(("FL", "FR")) else {first: (1, 1)}


def _decode(path: Path, video: Video, number: int, start: float, rate: int, length: int) -> np.ndarray | None:
    """One track as stereo, from `start` on its own clock, unless it is damaged."""
    span = start - _LEAD_S, start + length / rate + _LEAD_S
    seeks = [start - each for each in _SEEK_BACKOFFS_S if video.can_seek and start > each]
    for seek in [*seeks, None]:
        with open_video(path) as (container, _):
            try:
                if seek is not None:
                    container.seek(round(seek * av.time_base))
                frames = _frames_within(container, container.streams.audio[number], video.joins, *span)
                runs = [(begins, _stereo(run, rate)) for begins, run in _runs(frames)]
            except MemoryError:
                raise
            except (av.FFmpegError, ValueError):
                runs = None
        if seek is None or (runs and runs[0][0] <= start - _LEAD_S / 2):  # A seek may fail, or land late.
            break
    if runs is None:
        return None
    samples = np.zeros((2, length), np.float32)
    for begins, run in runs:
        _paste(samples, run, round((begins - start) * rate), round(_FADE_S * rate) if len(runs) > 1 else 1)
    return samples


def _frames_within(
    container: InputContainer, stream: AudioStream, joins: list[Join], start: float, end: float
) -> list[_Timed]:
    """Raises `ValueError` if most of the packets there are damaged."""
    found = []
    reached = 0.0
    packets = damaged = 0
    for packet, shift in _with_shifts(container.demux(stream), joins):
        time = reached if packet.pts is None else float(packet.pts * packet.time_base) + shift
        if time >= end:
            break
        if packet.pts is not None and time < start - _SEEK_BACKOFFS_S[-1]:  # Without a seek, that may be hours.
            reached = time
            continue
        packets += time >= start and packet.size > 0
        try:
            frames = packet.decode()
        except MemoryError:
            raise
        except av.FFmpegError:  # A player skips it too. After a seek, the first is often a part of one.
            damaged += time >= start
            continue
        for frame in frames:
            assert isinstance(frame, AudioFrame)
            time = reached if frame.time is None else frame.time + shift
            reached = time + frame.samples / frame.sample_rate
            if reached > start:
                found.append(_Timed(time, frame))
    if 2 * damaged > packets:
        raise ValueError("the track is damaged")
    return found


def _with_shifts(packets: Iterator[av.Packet], joins: list[Join]) -> Iterator[tuple[av.Packet, float]]:
    """In a file that was joined from several, each part's sound moves as its frames do, and lasts no longer."""
    positions = [each.position for each in joins]
    shifts = [0.0, *(each.shift_s for each in joins)]
    bounds = [-math.inf, *(each.begins_s for each in joins), math.inf]
    part = 0
    latest = -math.inf
    is_within_part = True
    for packet in packets:
        if packet.pts is not None:
            time = float(packet.pts * packet.time_base)
            has_restarted = time < latest - _RESTART_S  # A part's sound may lie before its first frame in the file.
            part = min(len(joins), max(bisect_right(positions, packet.pos or 0), part + has_restarted))
            latest = time
            length = float((packet.duration or 0) * packet.time_base)
            is_within_part = bounds[part] - length <= time + shifts[part] < bounds[part + 1]
        if is_within_part:
            yield packet, shifts[part]


def _runs(timed: list[_Timed]) -> Iterator[tuple[float, list[AudioFrame]]]:
    """Each stretch without a gap or a change of format, and when it begins.

    Live captures stamp packets as they arrive. Such jitter comes and goes, where a gap delays all that follows.
    """
    for _, alike in groupby(timed, lambda each: _format(each.frame)):
        times, frames = zip(*alike, strict=True)
        elapsed = np.cumsum([0, *(each.samples / each.sample_rate for each in frames[:-1])])
        delays = np.array(times) - elapsed
        smooth = np.median(sliding_window_view(np.pad(delays, _JITTER_FRAMES, "edge"), 2 * _JITTER_FRAMES + 1), axis=1)
        tolerance = _GAP_S + 2 * np.quantile(abs(delays - smooth), 0.9)
        first = 0
        for stop in range(1, len(frames) + 1):
            if stop == len(frames) or abs(smooth[stop] - smooth[first]) > tolerance:
                yield float(elapsed[first] + np.median(delays[first:stop])), list(frames[first:stop])
                first = stop


def _format(frame: AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _stereo(frames: list[AudioFrame], rate: int) -> np.ndarray:
    sample_format, layout, own_rate = _format(frames[0])
    graph = Graph()
    graph.threads = 1  # Callers decode several files at once.
    nodes = [graph.add("abuffer", sample_fmt=sample_format, channel_layout=layout, sample_rate=str(own_rate))]
    if layout.startswith("ambisonic"):  # Its first channel hears all directions.
        nodes.append(graph.add("pan", "stereo|c0=c0|c1=c0"))
    elif (channels := frames[0].layout.nb_channels) > _MOST_NAMED_CHANNELS:  # FFmpeg has no downmix for most of these.
        left, right = ("+".join(f"c{each}" for each in range(side, channels, 2)) for side in (0, 1))
        nodes.append(graph.add("pan", f"stereo|c0<{left}|c1<{right}"))
    nodes.append(graph.add("aformat", sample_fmts="fltp", channel_layouts="stereo", sample_rates=str(rate)))
    graph.link_nodes(*nodes, graph.add("abuffersink")).configure()

    parts: list[np.ndarray] = [np.zeros((2, 0), np.float32)]
    for frame in [*frames, None]:
        if frame:
            frame.pts = None  # They are placed by the run's beginning.
        graph.push(frame)
        with suppress(av.BlockingIOError, av.EOFError):
            while True:
                parts.append(graph.pull().to_ndarray())
    return np.nan_to_num(np.concatenate(parts, axis=1)).clip(-_HIGHEST_PEAK, _HIGHEST_PEAK)


def _paste(samples: np.ndarray, run: np.ndarray, place: int, fade: int) -> None:
    """Lay a run over `samples` from `place` on, fading in and out over that many samples."""
    own = np.arange(max(0, -place), min(run.shape[1], samples.shape[1] - place))
    weights = np.minimum(np.minimum(own + 1, run.shape[1] - own) / fade, 1)
    samples[:, place + own] = (1 - weights) * samples[:, place + own] + weights * run[:, own]
