"""A folder of pictures, read as one video."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from pipeline_lib.media.info import MediaError, MediaInfo, Size
from pipeline_lib.media.picture import Picture, read_still, stored_size
from pipeline_lib.utils.archives import frame_files, sequence_problem
from pipeline_lib.window import FRAME_FOLDER

_FPS = 24  # It has no rate. This one gives it times, for curation and for a manifest's parts.


class FrameFolder:
    def __init__(self, path: Path) -> None:
        self._files = frame_files(path)
        if not self._files:
            raise MediaError("it is a folder with no pictures in it; name a file, or a folder of frames")
        if problem := sequence_problem([each.name for each in self._files]):
            raise MediaError(f"it is a folder, and {problem}; keep one video's frames in it, or name each picture")
        sizes = set()
        for file in self._files:
            with _naming(file):
                sizes.add(stored_size(file))
                if len(sizes) > 1:
                    raise MediaError("its size is not the first's; if they are stills, caption each and not the folder")
        first, frames = Picture(self._files[0]).info, len(self._files)
        self.times = np.arange(frames) / _FPS
        self.info = MediaInfo(False, first.width, first.height, frames, round(frames / _FPS, 6), 1 / _FPS, FRAME_FOLDER)

    def pictures(self, indexes: list[int], size: Size) -> Iterator[np.ndarray]:
        """The frames at rising `indexes`, resized to `size`."""
        for file in (self._files[index] for index in indexes):
            with _naming(file):
                pixels = read_still(file, size)
            yield pixels


@contextmanager
def _naming(file: Path) -> Iterator[None]:
    try:
        yield
    except MediaError as error:
        raise MediaError(f"its frame {file.name}: {error.reason}") from error
