"""When each frame of a video is shown, found by demuxing: headers lie about counts and durations."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition, Stream
from av.video.stream import VideoStream

from pipeline_lib.errors import StorageError
from pipeline_lib.media.info import MediaError, check_size
from pipeline_lib.media.joins import JOINABLE_FORMATS, Join, Parts
from pipeline_lib.media.shape import KeyFrames, Shape
from pipeline_lib.utils import input_limits
from pipeline_lib.utils.archives import open_source, split_member
from pipeline_lib.utils.object_storage import is_url, storage_errors_first

# Containers that hold their own frames. Playlists are left out: they open other files and URLs.
_CONTAINERS = (
    "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,gif,mxf,nut,ivf,yuv4mpegpipe,dv,rm,wtv,h264,hevc,m4v,obu,"
    "mp3,wav,flac,aac"
)
_SHORTFALL_S = 0.25
_UNKNOWN_AVI_LENGTH = 2**30  # as FFmpeg writes it to a pipe
_DOLBY_VISION_ONLY = ("dvhe", "dvh1", "dvav", "dva1")  # Those with a usual picture beneath have the usual tags.
DOLBY_VISION_5 = "it is Dolby Vision profile 5, which decodes green and purple; convert it to SDR or HDR10"

AnyStream = TypeVar("AnyStream", bound=Stream)


@dataclass(frozen=True)
class Timeline:
    ticks: np.ndarray  # each frame's timestamp, sorted
    tick_s: float
    duration: float
    stamped: bool  # False if a decoded frame's timestamp says nothing of when it is shown
    has_unshown: bool  # packets that refer to frames which were cut off
    shapes: dict[int, Shape]  # by the frame at which each begins; empty unless it changes
    joins: list[Join]
    has_rough_join: bool  # of a part that begins mid-GOP, or whose clock is far from the others'

    @property
    def times(self) -> np.ndarray:
        return (self.ticks - self.ticks[0]) * self.tick_s


def moving_streams(container: InputContainer) -> list[VideoStream]:
    return [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]


def default_stream(streams: Iterable[AnyStream]) -> AnyStream | None:
    """The one that a player would take: the first that is marked as the default, or else the first."""
    return min(streams, key=lambda each: not each.disposition & Disposition.default, default=None)


class _EndsOnFailure:
    """A file that seems to end where the storage fails. Of an error in a read, PyAV would print the traceback."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._has_failed = False
        self.seek = file.seek
        self.tell = file.tell

    def read(self, size: int) -> bytes:
        try:
            return b"" if self._has_failed else self._file.read(size)
        except StorageError:
            self._has_failed = True
            return b""


@contextmanager
def open_video(path: Path, **demuxer_options: str) -> Iterator[tuple[InputContainer, VideoStream]]:
    with ExitStack() as stack:
        source: Any = f"file:{path}"
        if is_url(path):
            stack.enter_context(storage_errors_first())
            source = _EndsOnFailure(stack.enter_context(open_source(path)))
        elif split_member(path)[1]:
            source = stack.enter_context(open_source(path))
        options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file", **demuxer_options}
        try:
            # Opening may decode a frame, so the decoders must know the limit too.
            container = av.open(
                source,
                "r",
                options={"max_pixels": str(input_limits.VIDEO_PIXELS)},
                container_options=options,
                metadata_errors="replace",
            )
        except MemoryError:
            raise
        except av.FFmpegError as error:
            raise MediaError(
                "not a video or image in a known format, or its header is damaged; convert it or fetch it again"
            ) from error
        stack.enter_context(container)
        if (stream := default_stream(moving_streams(container))) is None:
            raise MediaError("it has no video stream")
        if stream.codec_context is None:
            raise MediaError("its video codec is unknown; convert it to H.264")
        with suppress(UnicodeDecodeError):  # PyAV reads a tag as ASCII, which not all are.
            if stream.codec_context.codec_tag in _DOLBY_VISION_ONLY:
                raise MediaError(DOLBY_VISION_5)
        check_size(stream.codec_context.height, stream.codec_context.width, input_limits.VIDEO_PIXELS)
        stream.codec_context.options = {"max_pixels": str(input_limits.VIDEO_PIXELS)}
        try:
            yield container, stream
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            raise MediaError(f"its video is damaged ({error.strerror}); re-encode or replace it") from error


def read_timeline(
    container: InputContainer, stream: VideoStream, packets: Iterable[av.Packet], first_tick: int | None
) -> Timeline:
    """A stream's timeline, from the `packets` of every stream.

    `first_tick` is the timestamp of the first frame that decodes; a capture may start before it.
    """
    by_dts = container.format.name == "avi"
    stamps: list[tuple[int, int]] = []  # timestamp and length, in file order
    end_s = 0.0
    ends_corrupt = False
    stamped = True
    has_unshown = False
    key_frames = KeyFrames(stream)
    may_restart = container.format.name in JOINABLE_FORMATS
    parts = Parts()
    for packet in packets:
        tick = packet.dts if by_dts or packet.pts is None else packet.pts
        if tick is not None:
            end_s = max(end_s, float((tick + (packet.duration or 0)) * packet.time_base))
        if packet.size == 0 or packet.stream.index != stream.index:
            continue
        if tick is None and container.format.name.startswith("matroska"):  # It lies before a cut by stream copy.
            has_unshown = True
            continue
        ends_corrupt = packet.is_corrupt
        if may_restart:
            if not parts.place(packet):
                continue
            tick = packet.dts if packet.pts is None else packet.pts
        stamped &= packet.pts is not None
        if tick is None:
            tick = sum(stamps[-1]) if stamps else 0
        if packet.is_keyframe:
            key_frames.add(tick, packet)
        if not packet.is_discard:
            stamps.append((tick, packet.duration or 0))
    if not stamps:
        raise MediaError("its video stream has no frames")

    ticks = np.array([tick for tick, _ in stamps], np.int64)
    # With B-frames, true timestamps are out of order in the file. Rising ones only count packets.
    stamped &= not (stream.codec_context.has_b_frames and bool((np.diff(ticks) >= 0).all()))
    if stamped and first_tick is not None and first_tick <= ticks.max():
        ticks = ticks[ticks >= first_tick]
    ticks = np.sort(ticks)
    tick_s = float(stream.time_base or 0)
    usual = np.median(np.diff(ticks)) if len(ticks) > 1 else 1 / float(stream.guessed_rate or 25) / tick_s
    last_length = max(stamps)[1] or usual

    promised_s = (container.duration or 0) / av.time_base
    if may_restart:  # Where the 33-bit clock wraps, the times before it are negative.
        end_s -= min(0, (container.start_time or 0) / av.time_base)
    if container.format.name == "asf":  # The demuxer adds a late track's start to a duration that already has it.
        promised_s = (stream.duration or 0) * tick_s
    if by_dts:  # The demuxer shrinks an AVI's duration to match the bytes that are left.
        promised_s = 0 if stream.frames == _UNKNOWN_AVI_LENGTH else stream.frames * tick_s
    if ends_corrupt or promised_s - end_s > max(_SHORTFALL_S, 2 * float(np.diff(ticks).max(initial=0)) * tick_s):
        raise MediaError(f"it is cut short: it ends at {end_s:.2f} s of {promised_s:.2f} s; fetch it again")
    duration = round(float(ticks[-1] + last_length - ticks[0]) * tick_s, 6)
    shapes = {int(np.searchsorted(ticks, tick)): shape for tick, shape in sorted(key_frames.shapes().items())}
    has_rough_join = parts.has_skipped or (bool(parts.joins) and len(ticks) < len(stamps))
    return Timeline(ticks, tick_s, duration, stamped, has_unshown, shapes, parts.joins, has_rough_join)
