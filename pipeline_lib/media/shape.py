"""The shape that a video is shown in: its container's crop, its pixel aspect and interlacing, and changes of those."""

import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import av
import av.logging
from av.container import InputContainer
from av.video.codeccontext import VideoCodecContext
from av.video.frame import VideoFrame
from av.video.stream import VideoStream

from pipeline_lib.media.info import Size
from pipeline_lib.utils import input_limits
from pipeline_lib.window import NO_CROP

Crop = tuple[int, int, int, int]
"""Stored pixels off the top, bottom, left and right."""

Statement = tuple[bytes | None, tuple[object, ...]]
"""The stream's extradata at a key frame, and those of the frame's own bytes that state its shape."""

# Where a key frame states its shape. To decode them all would slow the scan, so only a change in these bytes is.
_SHAPE_BYTES = {
    codec: re.compile(pattern, re.DOTALL)
    for codec, pattern in {
        "h264": rb"\0\0(?:\x01|\0.)([\x27\x47\x67].*?)\0\0[\0\x01]",  # the sequence parameter set
        "hevc": rb"\0\0(?:\x01|\0.)(\x42\x01.*?)\0\0[\0\x01]",
        "mpeg1video": rb"\0\0\x01\xb3(.{4})",  # the sequence header
        "mpeg2video": rb"\0\0\x01\xb3(.{4})|\0\0\x01\xb5[\x80-\x8f]...(.)",  # and whether it is progressive
        "mpeg4": rb"\0\0\x01[\x20-\x2f](.*?)\0\0\x01",  # the video object layer
        "mjpeg": rb"JFIF\0...(.{4})|\xff[\xc0-\xc2]\0[\x0b\x11]\x08(.{4})",  # the density, and the size
        "av1": rb"^(?:\x12\0)?\x0a(.{10})",
        "vp8": rb"^.{6}(.{4})",
        "vp9": rb"^(.{8})",
    }.items()
}
_HEAD_BYTES = 2048
_CROPPING = re.compile(r"^ +Frame Cropping: (\d+)/(\d+)/(\d+)/(\d+)$", re.MULTILINE)
_STREAM = re.compile(r"^ +Stream #0:(\d+)", re.MULTILINE)
_LOG_LEVEL_LOCK = threading.Lock()
_WITH_FIELD_ORDER = ("mov", "matroska", "avi", "mxf")
_PARITIES = {2: "tff", 3: "bff", 4: "tff", 5: "bff"}  # by FFmpeg's field order
_SAME_ASPECT = 0.02  # 854×480 is 1280×720's shape.


@dataclass(frozen=True)
class Shape:
    size: Size  # as stored
    pixel_aspect: Fraction
    is_interlaced: bool

    @property
    def aspect(self) -> float:
        return float(self.size[1] * self.pixel_aspect / self.size[0])


@dataclass(frozen=True)
class Interlacing:
    """Whether a video's frames are to be deinterlaced, and with which field first."""

    is_flagged: bool  # Some of its frames say that they are interlaced.
    is_mpeg2: bool  # As on a DVD, any later frame may say so.
    parity: str | None  # "tff" or "bff", if only the container says that all frames are

    @classmethod
    def of(
        cls, container_format: str, codec: str, field_order: int, first: VideoFrame, shapes: Sequence[Shape]
    ) -> "Interlacing":
        """Decide from the frames' flags, or else from the container's field order: many codecs have no flags."""
        is_mpeg2 = codec == "mpeg2video"
        is_flagged = first.interlaced_frame or any(each.is_interlaced for each in shapes)
        parity = None
        if container_format.startswith(_WITH_FIELD_ORDER) and not is_flagged and not is_mpeg2:
            parity = _PARITIES.get(field_order)
        return cls(is_flagged, is_mpeg2, parity)

    @property
    def is_certain(self) -> bool:
        """Whether some frame is known to be interlaced."""
        return self.is_flagged or self.parity is not None

    @property
    def is_possible(self) -> bool:
        """Whether frames must pass through the deinterlacer."""
        return self.is_certain or self.is_mpeg2


def pixel_aspects(stream: VideoStream, shapes: Sequence[Shape]) -> list[Fraction]:
    """The pixel aspect of each part of a video. `shapes` is empty if it is all one part."""
    of_parts = [each.pixel_aspect for each in shapes]
    if len(set(of_parts)) > 1:  # The stream's is then that of whichever part FFmpeg looked at last.
        return of_parts
    return [stream.sample_aspect_ratio or Fraction(1)] * max(1, len(shapes))


def is_same_aspect(ratio: float) -> bool:
    """Whether two aspects, of which this is the ratio, are as good as equal."""
    return abs(ratio - 1) < _SAME_ASPECT


def changes_aspect(shapes: Sequence[Shape]) -> bool:
    """Whether some part of a video is shown in another aspect than the first."""
    return any(not is_same_aspect(each.aspect / shapes[0].aspect) for each in shapes)


class KeyFrames:
    """Keeps those of a stream's packets that may begin another shape."""

    def __init__(self, stream: VideoStream) -> None:
        self._decoder = stream.codec_context.name
        self._extradata = stream.codec_context.extradata
        self._pattern = _SHAPE_BYTES.get(stream.codec_context.codec.canonical_name)
        self._changes: list[tuple[int, Statement]] = []
        self._packets: dict[Statement, av.Packet] = {}  # the first with each

    def add(self, tick: int, packet: av.Packet) -> None:
        if self._pattern is None:
            return
        if packet.has_sidedata("new_extradata"):  # as in an MP4 with several sample descriptions
            self._extradata = bytes(packet.get_sidedata("new_extradata"))
        stated = self._extradata, tuple(self._pattern.findall(bytes(memoryview(packet)[:_HEAD_BYTES])))
        last = self._changes[-1][1] if self._changes else None
        if last is None or last[0] != stated[0] or (stated[1] and last != stated):
            self._changes.append((tick, stated))
            self._packets.setdefault(stated, packet)

    def shapes(self) -> dict[int, Shape]:
        """The stream's shapes, by the tick at which each begins. Empty if there is only one."""
        if len(self._packets) < 2:
            return {}
        decoded = {stated: self._shape(packet, stated[0]) for stated, packet in self._packets.items()}
        found = {tick: shape for tick, stated in self._changes if (shape := decoded[stated])}
        return found if len(set(found.values())) > 1 else {}

    def _shape(self, packet: av.Packet, extradata: bytes | None) -> Shape | None:
        decoder = av.CodecContext.create(self._decoder, "r")
        assert isinstance(decoder, VideoCodecContext)
        decoder.extradata = extradata
        decoder.thread_count = 1
        decoder.options = {"max_pixels": str(input_limits.VIDEO_PIXELS)}
        try:
            frames = [*decoder.decode(packet), *decoder.decode(None)]
        except av.InvalidDataError:  # Curation lists the damage.
            return None
        if not frames:
            return None
        return Shape(
            (frames[0].height, frames[0].width), decoder.sample_aspect_ratio or Fraction(1), frames[0].interlaced_frame
        )


def container_crop(container: InputContainer, stream: VideoStream) -> Crop:
    """A MOV's clean aperture, or Matroska's pixel crop. PyAV shows them only in FFmpeg's description of the file."""
    if not container.format.name.startswith(("mov", "matroska")):
        return NO_CROP
    with _LOG_LEVEL_LOCK:
        level = av.logging.get_level()
        av.logging.set_level(av.logging.INFO)
        try:
            parts = _STREAM.split(container.dumps_format())  # type: ignore[attr-defined]
        finally:
            av.logging.set_level(level)
    described = dict(zip(parts[1::2], parts[2::2], strict=True)).get(str(stream.index), "")
    if not (found := _CROPPING.search(described)):
        return NO_CROP
    left, right, top, bottom = map(int, found.groups())
    leaves_some = top + bottom < stream.codec_context.height and left + right < stream.codec_context.width
    return (top, bottom, left, right) if leaves_some else NO_CROP
