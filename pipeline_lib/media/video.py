"""Decode chosen frames of a video, upright and with square pixels."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, tee
from pathlib import Path

import av
import numpy as np
from av.video.codeccontext import VideoCodecContext
from av.video.frame import VideoFrame
from av.video.stream import VideoStream

from pipeline_lib.media.colour import ColourTags, ToRgb
from pipeline_lib.media.filters import cropped, deinterlaced
from pipeline_lib.media.info import MediaError, MediaInfo, Size, check_size
from pipeline_lib.media.joins import Join, Parts
from pipeline_lib.media.shape import Interlacing, changes_aspect, container_crop, is_same_aspect, pixel_aspects
from pipeline_lib.media.timeline import DOLBY_VISION_5, moving_streams, open_video, read_timeline
from pipeline_lib.utils import input_limits
from pipeline_lib.window import even_period

# FFmpeg's own VP8 and VP9 decoders ignore the alpha plane.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_SEEK_BACKOFFS_S = (0, 2, 20)
_WORTH_A_SEEK_S = 10
_DOLBY_VISION_MATRICES = (2, 15)  # untagged, and IPT
_MISSING_AT_END = 2  # Some encoders close a stream with packets that hold no picture.


@dataclass(frozen=True)
class _Orientation:
    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False

    @classmethod
    def of(cls, frame: VideoFrame) -> "_Orientation":
        """A frame's orientation, from its display matrix, since `frame.rotation` takes a mirror for a half turn."""
        data = frame.side_data.get("DISPLAYMATRIX")
        if data is None:
            return cls()
        a, b, _, c, d = np.frombuffer(bytes(data), np.int32)[:5].tolist()
        # The matrix shows (x, y) at (a·x + c·y, b·x + d·y).
        return cls(True, c < 0, b < 0) if abs(b) > abs(a) else cls(False, a < 0, d < 0)

    def turn(self, size: Size) -> Size:
        return (size[1], size[0]) if self.transpose else size

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        if self.transpose:
            pixels = pixels.swapaxes(0, 1)
        if self.flip_y:
            pixels = pixels[::-1]
        if self.flip_x:
            pixels = pixels[:, ::-1]
        return pixels


class Video:
    """Holds what was learned of the file, not an open handle, so threads can share it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with open_video(path) as (container, stream):
            self._tags = ColourTags.of(stream.codec_context)  # Decoding overwrites them.
            field_order = stream.codec_context.field_order
            # One pass: the packets that the first frame takes are kept for the timeline.
            packets, again = tee(container.demux())
            first = next(_decode(stream, (each for each in packets if each.stream.index == stream.index)), None)
            del packets
            if first is None:
                raise MediaError("no frame of it decodes; re-encode or replace it")
            if first.side_data.get("DOVI_METADATA") is not None and first.colorspace in _DOLBY_VISION_MATRICES:
                raise MediaError(DOLBY_VISION_5)
            self._orientation = _Orientation.of(first)
            self._crop = container_crop(container, stream)
            self._timeline = read_timeline(container, stream, again, first.pts)
            shapes = list(self._timeline.shapes.values())
            codec = stream.codec_context.name
            self._interlacing = Interlacing.of(container.format.name, codec, field_order, first, shapes)
            self._pixel_aspects = pixel_aspects(stream, shapes)
            top, bottom, left, right = self._crop
            height = max(1, first.height - top - bottom)
            width = max(1, first.width - left - right)
            self._aspect = width * self._pixel_aspects[0] / height
            stored = height, max(1, round(width * self._pixel_aspects[0]))
            check_size(*stored, input_limits.VIDEO_PIXELS)
            periods = [float(1 / rate) for rate in (stream.guessed_rate, stream.average_rate) if rate]
            corrections = {
                "default stream": stream.index != moving_streams(container)[0].index,
                "deinterlaced": self._interlacing.is_certain,
                "gamut": self._tags.as_fallback_for(first).is_wide,
                "open GOP": self._timeline.has_unshown,
                "container crop": any(self._crop),
                "changing shape": changes_aspect(shapes),
                "joined captures": self._timeline.has_rough_join,
            }
        height, width = self._orientation.turn(stored)
        self.times = self._timeline.times
        self.info = MediaInfo(
            False,
            width,
            height,
            len(self.times),
            self._timeline.duration,
            even_period(self.times, periods),
            ", ".join(name for name, applies in corrections.items() if applies),
        )

    @property
    def first_frame_s(self) -> float:
        """On the file's own clock, which its other tracks share."""
        return float(self._timeline.ticks[0] * self._timeline.tick_s)

    @property
    def joins(self) -> list[Join]:
        return self._timeline.joins

    @property
    def can_seek(self) -> bool:
        return self._timeline.stamped and not self.joins

    def pictures(self, indexes: list[int], size: Size) -> Iterator[np.ndarray]:
        """The frames at rising `indexes`, resized to `size`."""
        to_rgb = ToRgb(self._tags)
        gaps = np.flatnonzero(np.diff(self.times[indexes]) > _WORTH_A_SEEK_S) + 1
        for run in np.split(np.array(indexes), gaps if self.can_seek else []):
            frames = self._frames(run.tolist())
            if any(self._crop):
                frames = cropped(frames, self._crop)
            for index, frame in zip(run, frames, strict=True):
                if frame.is_corrupt:
                    raise MediaError("its video is damaged (a frame decodes in part); re-encode or replace it")
                yield self._orientation.apply(self._fitted(to_rgb, frame, index, self._orientation.turn(size)))

    def _fitted(self, to_rgb: ToRgb, frame: VideoFrame, index: int, size: Size) -> np.ndarray:
        """A frame as RGB of `size`. One of another aspect than the first gets black bars, which curation crops."""
        part = max(0, bisect_right(list(self._timeline.shapes), index) - 1)
        widening = float(frame.width * self._pixel_aspects[part] / frame.height / self._aspect)
        if is_same_aspect(widening):
            return to_rgb(frame, size)
        height = max(1, round(size[0] * min(1, 1 / widening)))
        width = max(1, round(size[1] * min(1, widening)))
        top = (size[0] - height) // 2
        left = (size[1] - width) // 2
        pixels = np.zeros((*size, 3), np.uint8)
        pixels[top : top + height, left : left + width] = to_rgb(frame, (height, width))
        return pixels

    def _frames(self, indexes: list[int]) -> Iterator[VideoFrame]:
        if self._interlacing.is_possible:
            # From the frame before, so that a frame is the same wherever the reading began.
            numbered = deinterlaced(self._numbered_from(max(0, indexes[0] - 1)), self._interlacing.parity)
        else:
            numbered = self._numbered_from(indexes[0])
        number, shown = next(numbered, (0, None))
        upcoming = None
        for index in indexes:
            while number < index:
                upcoming = upcoming or next(numbered, None)
                if upcoming is None or upcoming[0] > index:
                    break
                number, shown = upcoming
                upcoming = None
            if shown is None or index - number > _MISSING_AT_END:
                raise MediaError(f"the frame at {self.times[index]:.2f} s does not decode; re-encode or replace it")
            yield shown

    def _numbered_from(self, index: int) -> Iterator[tuple[int, VideoFrame]]:
        """Frames with their indexes, from `index` or earlier. A seek may land late, so it is checked."""
        timeline = self._timeline
        earlier = [timeline.ticks[index] - round(seconds / timeline.tick_s) for seconds in _SEEK_BACKOFFS_S]
        for tick in [tick for tick in earlier if tick > timeline.ticks[0] and self.can_seek]:
            with open_video(self._path) as (container, stream):
                try:
                    # The first frame names the encoder, and old x264 streams decode wrongly without that.
                    next(_decode(stream, container.demux(stream)), None)
                    container.seek(int(tick), stream=stream)
                    numbered = self._number(_decode(stream, container.demux(stream)))
                    first = next(numbered, None)
                except av.FFmpegError:
                    continue
                if first is not None and first[0] <= index and first[1].key_frame:
                    yield first
                    yield from numbered
                    return
        with open_video(self._path) as (container, stream):
            frames = (_decode_parts if self.joins else _decode)(stream, container.demux(stream))
            yield from self._number(frames) if timeline.stamped else enumerate(frames)

    def _number(self, frames: Iterator[VideoFrame]) -> Iterator[tuple[int, VideoFrame]]:
        for frame in frames:
            if frame.pts is not None:
                yield int(np.searchsorted(self._timeline.ticks, frame.pts, "right")) - 1, frame


def _decode_parts(stream: VideoStream, packets: Iterable[av.Packet]) -> Iterator[VideoFrame]:
    """Each part of a joined file is decoded afresh, since its frames do not refer to the last one's."""
    parts = Parts()
    shown = (each for each in packets if each.size and parts.place(each))
    for _, part in groupby(shown, lambda _: len(parts.joins)):
        yield from _decode(stream, part)
        stream.codec_context.flush_buffers()


def _decode(stream: VideoStream, packets: Iterable[av.Packet]) -> Iterator[VideoFrame]:
    decoder = stream.codec_context
    has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if has_alpha and decoder.name in _ALPHA_DECODERS:
        replacement = av.CodecContext.create(_ALPHA_DECODERS[decoder.name], "r")
        assert isinstance(replacement, VideoCodecContext)
        decoder = replacement
    if not decoder.is_open:
        decoder.thread_count = 1  # Callers decode several files at once.
    started = False
    for packet in packets:
        started |= packet.is_keyframe
        if packet.size:
            try:
                yield from decoder.decode(packet)
            except av.InvalidDataError:
                if started:
                    raise
    yield from decoder.decode(None)
