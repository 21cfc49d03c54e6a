"""Where FFmpeg's timestamps for a file's frames and for its sound are not on one clock: in AVI, and in a cut MP4."""

import math
from itertools import islice
from pathlib import Path

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.video.stream import VideoStream

from pipeline_lib.media.timeline import open_video
from pipeline_lib.media.video import Video

_CODEC_DELAYS = {"mp3": 1105, "mp2": 481, "aac": 1024, "ac3": 256, "eac3": 256}  # in samples


def container_lag(
    path: Path, video: Video, container: InputContainer, pictures: VideoStream, sound: AudioStream
) -> float:
    """By how many seconds the sound's timestamps follow those of its frames. The container has just been opened."""
    if container.format.name == "avi":
        return _avi_lag(video, container, pictures, _codec_delay(sound))
    if container.format.name.startswith("mov"):
        first = _first_packets(container, pictures, sound)
        return _edit_shift(path, first[pictures.index]) - _edit_shift(path, first[sound.index])
    return 0.0


def _avi_lag(video: Video, container: InputContainer, pictures: VideoStream, delay: float) -> float:
    """AVI cannot say that a track begins with its codec's delay.

    To make room for that delay, FFmpeg may hold the first frame for longer, but by whole frames. And it stamps H.264
    that has no B-frames one frame late.
    """
    if len(video.times) < 3:
        return delay
    first, second = islice((each for each in container.demux(pictures) if each.size), 2)
    period = float(np.median(np.diff(video.times)))
    held = float(((second.dts or 0) - (first.dts or 0)) * second.time_base) - period
    held = min(max(0, held), period * math.ceil(delay / period))  # Any more are frames that were dropped.
    is_stamped_late = video.can_seek and second.pts != second.dts
    return delay - held - period * is_stamped_late


def _codec_delay(sound: AudioStream) -> float:
    """In seconds, of the encoder and the decoder together."""
    rate = sound.codec_context.sample_rate
    name = sound.codec_context.codec.canonical_name
    samples = _CODEC_DELAYS.get(name, 0)
    if name in ("wmav1", "wmav2"):  # One of its frames.
        samples = 512 if rate <= 16000 else 1024 if rate <= (32000 if name == "wmav1" else 22050) else 2048
    return samples / rate if rate else 0


def _first_packets(container: InputContainer, pictures: VideoStream, sound: AudioStream) -> dict[int, av.Packet]:
    """By the stream's index. A stream that has none gives the empty packet that ends it."""
    first: dict[int, av.Packet] = {}
    for packet in container.demux(pictures, sound):
        first.setdefault(packet.stream.index, packet)
        if len(first) == 2:
            break
    return first


def _edit_shift(path: Path, first: av.Packet) -> float:
    """By how many seconds FFmpeg stamps a track early, where its edit list begins within a frame or between two.

    Its simple handling of edit lists gives the true time of the same packet.
    """
    if first.pts is None:
        return 0.0
    with open_video(path, advanced_editlist="0") as (plain, _):
        stream = plain.streams[first.stream.index]
        earlier = first.pts - round(1 / first.time_base)
        if (stream.start_time or 0) < earlier:  # A trim in QuickTime keeps all that lies before it.
            plain.seek(earlier, stream=stream)
        same = next((each for each in plain.demux(stream) if each.pos == first.pos), None)
        return float((same.pts - first.pts) * first.time_base) if same and same.pts is not None else 0.0
