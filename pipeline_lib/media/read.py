"""Probe and read any supported file. Its content decides its format, not its name."""

import functools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from pipeline_lib.errors import StorageError, first_line
from pipeline_lib.media.info import MediaError, MediaInfo, Size
from pipeline_lib.media.picture import FrameFolder, Picture, is_picture, read_transparency
from pipeline_lib.media.video import Video
from pipeline_lib.utils.archives import open_source, source_signature, split_member
from pipeline_lib.utils.object_storage import as_path, storage_errors_first
from pipeline_lib.window import ON_SHOW, Window, frames_taken, on_show

Media = Picture | Video | FrameFolder


def probe(path: str | os.PathLike[str]) -> MediaInfo:
    """A video's or image's size and length. Raises `MediaError`, with the reason, if the file cannot be used."""
    with opened(as_path(path)) as media:
        return media.info


def read_frames(path: str | os.PathLike[str], times: Sequence[float] | np.ndarray) -> np.ndarray:
    """uint8 [T, H, W, 3]: the sRGB frames on show at `times`, upright and at displayed size.

    Times are seconds from the first frame shown, in any order. Past the end, the last frame stays on show.
    """
    times = np.asarray(times, np.float64)
    with opened(as_path(path)) as media:
        size = media.info.height, media.info.width
        return _read(media, on_show(media.times, times), size, size, (0, 0))


def read_all(path: Path, longest_side: int | None = None) -> np.ndarray:
    """Every frame of a short file, shrunk if need be to `longest_side`."""
    with opened(path) as media:
        size = shrunk(media.info, longest_side)
        return _read(media, np.arange(media.info.frames), size, size, (0, 0))


def shrunk(info: MediaInfo, longest_side: int | None) -> Size:
    scale = min(1, (longest_side or max(info.height, info.width)) / max(info.height, info.width))
    return max(1, round(info.height * scale)), max(1, round(info.width * scale))


def read_window(path: Path, window: Window, aligned: Path | None = None) -> np.ndarray:
    """A window's frames, resized and cropped: uint8 [frames, height, width, 3].

    With `aligned`, they are that file's: the frames of the same numbers, and the same part of the picture.
    """
    with opened(path) as media:
        indexes = window_indexes(media, window)
        top, bottom, left, right = window.crop
        height = media.info.height
        width = media.info.width
        scale = max(window.height / (height - top - bottom), window.width / (width - left - right))
        resized = round(height * scale), round(width * scale)
        corner = (
            _centred(resized[0], window.height, (top - bottom) * scale),
            _centred(resized[1], window.width, (left - right) * scale),
        )
        if aligned is None:
            return _read(media, indexes, resized, (window.height, window.width), corner)
    with opened(aligned) as other:
        return _read(other, _within(indexes, other), resized, (window.height, window.width), corner)


def window_indexes(media: Media, window: Window) -> np.ndarray:
    """The numbers of the frames that a window takes."""
    places = window.start + window.step * np.arange(window.frames)
    if window.unit == "frames":
        return places.astype(np.int64)
    if window.until == ON_SHOW:
        return on_show(media.times, places)
    return frames_taken(media.times, window.start, window.step, window.frames, window.until)


def read_fitted(path: Path, size: Size) -> np.ndarray:
    """uint8 [1, H, W, 3]: a file's first frame, whole, in the middle of a white canvas."""
    with opened(path) as media:
        info = media.info
        scale = min(size[0] / info.height, size[1] / info.width)
        height, width = (max(1, int(side * scale + 1e-6)) for side in (info.height, info.width))
        canvas = np.full((1, *size, 3), 255, np.uint8)
        top = (size[0] - height) // 2
        left = (size[1] - width) // 2
        picture = next(media.pictures([0], (height, width)))
        if isinstance(media, Picture):  # It was read on black.
            picture = picture + np.minimum(read_transparency(path, (height, width)), 255 - picture)
        canvas[0, top : top + height, left : left + width] = picture
        return canvas


def stream_frames(path: Path, times: np.ndarray, size: Size, aligned: Path | None = None) -> Iterator[np.ndarray]:
    """The frames on show at rising `times`, resized, one at a time: a long clip may not fit in memory.

    With `aligned`, they are that file's frames of the same numbers.
    """
    with opened(path) as media, opened(aligned or path) as shown:
        indexes, repeats = np.unique(_within(on_show(media.times, times), shown), return_counts=True)
        for picture, number in zip(shown.pictures(indexes.tolist(), size), repeats, strict=True):
            yield from [picture] * number


def _within(indexes: np.ndarray, media: Media) -> np.ndarray:
    """An image stands for every frame."""
    return np.minimum(indexes, media.info.frames - 1)


def _centred(whole: int, part: int, lean: float) -> int:
    """Where a part begins if it is centred between two margins, the first of them wider by `lean`."""
    return min(max(0, (whole - part + round(lean)) // 2), whole - part)


def _read(media: Media, indexes: np.ndarray, resized: Size, cropped: Size, corner: Size) -> np.ndarray:
    frames = np.empty((len(indexes), *cropped, 3), np.uint8)
    top, left = corner
    if wanted := np.unique(indexes).tolist():
        for index, picture in zip(wanted, media.pictures(wanted, resized), strict=True):
            frames[indexes == index] = picture[top : top + cropped[0], left : left + cropped[1]]
    return frames


@contextmanager
def opened(path: Path) -> Iterator[Media]:
    try:
        with storage_errors_first():
            yield _inspect(path.absolute(), source_signature(path))
    except StorageError:
        raise
    except MediaError as error:
        raise MediaError(error.reason, path) from error
    except MemoryError as error:  # This machine's trouble is not the file's.
        raise MemoryError(str(path)) from error
    except Exception as error:  # A damaged file can make a decoder raise anything.
        if isinstance(error, OSError) and error.errno:
            raise
        raise MediaError(f"the decoder failed ({first_line(error)}); re-encode or remove it", path) from error


@functools.lru_cache(maxsize=32)
@storage_errors_first()
def _inspect(path: Path, _signature: str) -> Media:
    """The reader for a file's format. Cached, since the windows of one long video would each demux all of it."""
    if not split_member(path)[1] and path.is_dir():
        return FrameFolder(path)
    with open_source(path) as file:
        head = file.read(64)
    if not head:
        raise MediaError("the file is empty; fetch it again")
    if head.startswith(b"version https://git-lfs"):
        raise MediaError("it is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if head.startswith((b"PK\3\4", b"\x1f\x8b", b"7z\xbc\xaf", b"Rar!", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")):
        raise MediaError("it is compressed; unpack it, or decompress it to a plain .tar")
    return Picture(path) if is_picture(path) else Video(path)
