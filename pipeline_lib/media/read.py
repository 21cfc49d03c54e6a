"""Probe and read any supported file. Its content decides its format, not its name."""

import functools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from pipeline_lib.hashing import signature
from pipeline_lib.media.info import TIME_SLACK_S, MediaError, MediaInfo, Size
from pipeline_lib.media.picture import Picture, is_picture
from pipeline_lib.media.video import Video
from pipeline_lib.window import Window


def probe(path: str | os.PathLike[str]) -> MediaInfo:
    """Raises `MediaError`, with the reason, if the file cannot be used."""
    with _opened(Path(path)) as media:
        return media.info


def read_frames(path: str | os.PathLike[str], times: Sequence[float] | np.ndarray) -> np.ndarray:
    """uint8 [T, H, W, 3]: the sRGB frames on show at `times`, upright and at displayed size.

    Times are seconds from the first frame shown, in any order. Past the end, the last frame stays on show.
    """
    with _opened(Path(path)) as media:
        size = media.info.height, media.info.width
        return _read(media, _on_show(media, np.asarray(times, np.float64)), size, size)


def read_all(path: Path, longest_side: int | None = None) -> np.ndarray:
    """Every frame of a short file, shrunk if need be to `longest_side`."""
    with _opened(path) as media:
        height, width = media.info.height, media.info.width
        scale = min(1, (longest_side or max(height, width)) / max(height, width))
        size = max(1, round(height * scale)), max(1, round(width * scale))
        return _read(media, np.arange(media.info.frames), size, size)


def read_window(path: Path, window: Window) -> np.ndarray:
    """uint8 [frames, height, width, 3]."""
    with _opened(path) as media:
        places = window.start + window.step * np.arange(window.frames)
        indexes = _on_show(media, places) if window.unit == "seconds" else places.astype(np.int64)
        height, width = media.info.height, media.info.width
        scale = max(window.height / height, window.width / width)
        return _read(media, indexes, (round(height * scale), round(width * scale)), (window.height, window.width))


def _on_show(media: Picture | Video, times: np.ndarray) -> np.ndarray:
    return np.maximum(np.searchsorted(media.times, times + TIME_SLACK_S, "right") - 1, 0)


def _read(media: Picture | Video, indexes: np.ndarray, resized: Size, cropped: Size) -> np.ndarray:
    frames = np.empty((len(indexes), *cropped, 3), np.uint8)
    top, left = (resized[0] - cropped[0]) // 2, (resized[1] - cropped[1]) // 2
    if wanted := np.unique(indexes).tolist():
        for index, picture in zip(wanted, media.pictures(wanted, resized), strict=True):
            frames[indexes == index] = picture[top : top + cropped[0], left : left + cropped[1]]
    return frames


@contextmanager
def _opened(path: Path) -> Iterator[Picture | Video]:
    try:
        yield _inspect(path.absolute(), signature(path))
    except MediaError as error:
        raise MediaError(error.reason, path) from error


@functools.lru_cache(maxsize=32)
def _inspect(path: Path, _signature: str) -> Picture | Video:
    """Cached, since the windows of one long video would each demux all of it."""
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        raise MediaError("the file is empty; fetch it again")
    if head.startswith(b"version https://git-lfs"):
        raise MediaError("it is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if head[4:8] == b"ftyp" and head[8:12] in (b"heic", b"heix", b"mif1", b"avif"):
        # FFmpeg would open these as a video of one tile.
        raise MediaError("HEIC and AVIF stills are not supported; convert it to JPEG or PNG")
    return Picture(path) if is_picture(path) else Video(path)
