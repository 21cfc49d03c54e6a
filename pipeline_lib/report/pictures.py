"""Videos and thumbnails, small enough to go into the page."""

import base64
import io
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from pipeline_lib.media import MediaError, probe
from pipeline_lib.media.read import read_all, read_window, shrunk
from pipeline_lib.media.write import write_mp4
from pipeline_lib.utils.process_pool import isolated
from pipeline_lib.window import Window

_VIDEO_BYTES, _VIDEO_SIDE, _CRFS = 200_000, 640, (26, 32, 38, 46)
_THUMBNAIL_SIDE, _THUMBNAIL_S = 192, 30

Moment = tuple[Path, str, float]
"""A file, and a place in it in "seconds" or "frames"."""


def inline(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def video(path: Path) -> str:
    if path.stat().st_size <= _VIDEO_BYTES:
        return inline("video/mp4", path.read_bytes())
    frames, info = read_all(path, _VIDEO_SIDE), probe(path)
    with tempfile.TemporaryDirectory(prefix="reelmill-") as folder:
        even = np.ascontiguousarray(frames[:, : frames.shape[1] // 2 * 2, : frames.shape[2] // 2 * 2])
        for crf in _CRFS:
            write_mp4(small := Path(folder, "small.mp4"), even, info.frames / info.duration, crf)
            if small.stat().st_size <= _VIDEO_BYTES:
                break
        return inline("video/mp4", small.read_bytes())


def thumbnails(moments: Sequence[Moment]) -> dict[Moment, str]:
    """Of those that can be read. Some were dropped because they crash a decoder."""
    distinct = list(dict.fromkeys(moments))
    found = isolated(_thumbnail, distinct, lambda _: _THUMBNAIL_S, workers=1, ahead=2) if distinct else ()
    return {moment: result for moment, result in found if isinstance(result, str)}


def _thumbnail(moment: Moment) -> str | None:
    path, unit, start = moment
    try:
        [frame] = read_window(path, Window(unit, start, 0, 1, *shrunk(probe(path), _THUMBNAIL_SIDE)))
    except (MediaError, OSError):
        return None
    Image.fromarray(frame).save(content := io.BytesIO(), "jpeg", quality=70)
    return inline("image/jpeg", content.getvalue())
