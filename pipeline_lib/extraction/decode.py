"""Decode windows in worker processes, which need no torch."""

import tempfile
from collections.abc import Generator
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from pipeline_lib.dataset.probe import Scanned, probing_seconds
from pipeline_lib.errors import ReelmillError
from pipeline_lib.media import MediaError
from pipeline_lib.media.read import probe, read_window
from pipeline_lib.utils.archives import source_signature
from pipeline_lib.utils.input_limits import DECODING_FACTOR
from pipeline_lib.utils.process_pool import Lost, isolated
from pipeline_lib.window import Window

_PIPED_BYTES = 2**20  # Through a pipe, a long clip would take as long as a GPU does to encode it.

Wanted = tuple[int, Scanned, Window, Path]


def decode_all(
    windows: list[tuple[Scanned, Window]], workers: int
) -> Generator[tuple[int, np.ndarray | str], None, None]:
    """As each finishes: its index, and its frames or the reason why these bytes give none."""
    workers = min(workers, len(windows))
    with tempfile.TemporaryDirectory(prefix="reelmill-frames-") as folder:
        wanted = ((number, *each, Path(folder, f"{number}.npy")) for number, each in enumerate(windows))
        with closing(isolated(_decode, wanted, _seconds, workers, ahead=workers + 2)) as results:
            for (number, file, _, handed_over), result in results:
                if isinstance(result, Lost):
                    file.confirm(source_signature(file.path), decoded=False)
                    result = result.reason
                elif result is None:
                    result = np.load(handed_over)
                handed_over.unlink(missing_ok=True)
                yield number, result


def _seconds(wanted: Wanted) -> float:
    """A file without usable timestamps is decoded from its start."""
    return DECODING_FACTOR * probing_seconds(wanted[1].path)


def _decode(wanted: Wanted) -> np.ndarray | str | None:
    """A window's frames, or why it has none. None if the frames were written to the temporary file."""
    _, file, window, handed_over = wanted
    before = source_signature(file.path)
    try:
        frames = read_window(file.path, window)
    except MediaError as error:
        file.confirm(before, decoded=False)
        return error.reason
    file.confirm(before, decoded=True)
    if probe(file.path).corrections != window.corrections:  # Its key would stand for other pixels.
        raise ReelmillError(
            f"{file.path} was scanned by a release that read it otherwise. Run `dvc repro`, without -s."
        )
    if frames.nbytes > _PIPED_BYTES:
        with suppress(OSError):  # If the temporary folder is full, the pipe will do.
            np.save(handed_over, frames)
            return None
    return frames
