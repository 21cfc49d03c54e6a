"""Small copies of clips that any browser plays, made when the page asks for them."""

import math
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from pipeline_lib.dataset.probe import probing_seconds
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import atomic
from pipeline_lib.media.read import read_fitted, stream_frames
from pipeline_lib.media.write import write_mp4
from pipeline_lib.utils.hashing import digest
from pipeline_lib.utils.input_limits import DECODING_FACTOR
from pipeline_lib.utils.process_pool import decoder_pool

_SIDE = 512  # of a square of the same area
_MOST_FRAMES = 240  # A longer clip plays in real time, at a lower rate.
_HIGHEST_FPS = 16
_CRF = 27
_MOST_KEPT = 4000


@dataclass(frozen=True)
class PreviewOf:
    """A span of a file, uncropped: the page crops it, so that a crop can move without a new preview."""

    path: Path
    start: float
    end: float
    frames: int
    height: int
    width: int
    is_image: bool
    aligned: Path | None = None  # an extra input, whose frames are shown in the place of the file's own
    is_fitted: bool = False  # whole, on a white canvas of this size, as a reference image is


class Previews:
    """Decoders run in other processes, since a file that was dropped may crash one."""

    def __init__(self, folder: Path, workers: int) -> None:
        self._folder = folder
        self._pool = decoder_pool(workers)
        self._made: dict[PreviewOf, Future[Path]] = {}  # the last used last
        self._lock = threading.Lock()

    def get(self, clip: PreviewOf) -> Path:
        with self._lock:
            future = self._made.pop(clip, None)
            if future is None:
                seconds = DECODING_FACTOR * probing_seconds(clip.path)
                future = self._pool.schedule(_write, [clip, self._file_of(clip)], timeout=seconds)
            self._made[clip] = future
            if len(self._made) > _MOST_KEPT:
                oldest = next(iter(self._made))
                del self._made[oldest]
                self._file_of(oldest).unlink(missing_ok=True)
        try:
            return future.result()
        except Exception as error:  # The file's fault, a crash or a time-out: either way, it costs one preview.
            with self._lock:
                self._made.pop(clip, None)
            raise ReelmillError(f"It cannot be played: {error or 'decoding took too long'}") from error

    def close(self) -> None:
        self._pool.stop()
        self._pool.join()

    def _file_of(self, clip: PreviewOf) -> Path:
        name = digest(str(clip.path), str(clip.aligned), clip.is_fitted, clip.start, clip.end)
        return self._folder / f"{name}.{'jpg' if clip.is_image else 'mp4'}"


def _write(clip: PreviewOf, target: Path) -> Path:
    scale = min(1, _SIDE / math.sqrt(clip.height * clip.width))
    size = 2 * max(1, round(clip.height * scale / 2)), 2 * max(1, round(clip.width * scale / 2))
    seconds = clip.end - clip.start
    number = max(1, min(clip.frames, round(seconds * _HIGHEST_FPS), _MOST_FRAMES))
    frames = stream_frames(clip.path, clip.start + seconds * (np.arange(number) + 0.5) / number, size, clip.aligned)
    if clip.is_fitted:
        frames = iter(read_fitted(clip.path, size))
    with atomic(target) as partial:
        if clip.is_image:
            Image.fromarray(next(frames)).save(partial, "jpeg", quality=85)
        else:
            write_mp4(partial, frames, number / seconds, _CRF, preset="veryfast")
    return target
