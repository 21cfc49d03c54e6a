"""Videos and thumbnails, small enough to go into the page."""

import base64
import io
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from pipeline_lib.errors import StorageError
from pipeline_lib.media import MediaError, probe
from pipeline_lib.media.audio import read_whole_audio
from pipeline_lib.media.read import read_all, read_window, shrunk
from pipeline_lib.media.write import write_mp4
from pipeline_lib.utils.process_pool import isolated
from pipeline_lib.window import Window

_VIDEO_BYTES = 200_000
_VIDEO_SIDE = 640
_AUDIO_RATE = 24_000
_CRFS = (26, 32, 38, 46)
_THUMBNAIL_SIDE = 192
_THUMBNAIL_S = 30

Moment = tuple[Path, str, float]
"""A file, and a place in it in "seconds" or "frames"."""


def inline(kind: str, content: bytes) -> str:
    """A data URL of this MIME type."""
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def video(path: Path) -> str:
    """A data URL of an MP4, which is shrunk and compressed if it is large."""
    if path.stat().st_size <= _VIDEO_BYTES:
        return inline("video/mp4", path.read_bytes())
    frames = read_all(path, _VIDEO_SIDE)
    info = probe(path)
    audio = read_whole_audio(path, _AUDIO_RATE)
    with tempfile.TemporaryDirectory(prefix="reelmill-") as folder:
        even = np.ascontiguousarray(frames[:, : frames.shape[1] // 2 * 2, : frames.shape[2] // 2 * 2])
        small = Path(folder, "small.mp4")
        for crf in _CRFS:
            write_mp4(small, even, info.frames / info.duration, crf, audio=audio)
            if small.stat().st_size <= _VIDEO_BYTES:
                break
        return inline("video/mp4", small.read_bytes())


def thumbnails(moments: Sequence[Moment]) -> dict[Moment, str]:
    """A data URL for each moment that decodes. It runs in another process, since a dropped file may crash a decoder."""
    distinct = list(dict.fromkeys(moments))
    if not distinct:
        return {}
    found = isolated(_thumbnail, distinct, lambda _: _THUMBNAIL_S, workers=1, ahead=2)
    return {moment: result for moment, result in found if isinstance(result, str)}


def _thumbnail(moment: Moment) -> str | None:
    path, unit, start = moment
    try:
        [frame] = read_window(path, Window(unit, start, 0, 1, *shrunk(probe(path), _THUMBNAIL_SIDE)))
    except (MediaError, OSError, StorageError):
        return None
    content = io.BytesIO()
    Image.fromarray(frame).save(content, "jpeg", quality=70)
    return inline("image/jpeg", content.getvalue())
