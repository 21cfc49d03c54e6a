"""Decode windows in worker processes, which need no torch."""

import tempfile
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline_lib.dataset.extra_inputs import ExtraInput, Role
from pipeline_lib.dataset.probe import Scanned, probing_seconds
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import remove
from pipeline_lib.media import MediaError
from pipeline_lib.media.audio import read_window_audio
from pipeline_lib.media.read import probe, read_fitted, read_window
from pipeline_lib.utils.archives import source_signature
from pipeline_lib.utils.input_limits import DECODING_FACTOR
from pipeline_lib.utils.process_pool import Lost, isolated
from pipeline_lib.utils.ray_tasks import OnRay, Workers, on_workers
from pipeline_lib.window import Window

_PIPED_BYTES = 2**20  # Through a pipe, a long clip would take as long as a GPU does to encode it.

_DARKEST_MARK = {Role.MASK: 128, Role.LOSS_MASK: 8}

FRAMES = "frames"
AUDIO = "audio"

Decoded = dict[str | ExtraInput, np.ndarray | str]
"""Under `FRAMES`, `AUDIO` and each extra input: its array, or the reason why these bytes give none."""


class AudioFormat(NamedTuple):
    fps: float  # at which the window's frames play
    sample_rate: int
    length: int


@dataclass(frozen=True)
class ToDecode:
    file: Scanned
    window: Window
    inputs: Mapping[ExtraInput, Scanned] = field(default_factory=dict)
    audio: AudioFormat | None = None


_Wanted = tuple[int, ToDecode, Path]


def decode_all(
    windows: list[tuple[Scanned, Window]], workers: Workers
) -> Generator[tuple[int, np.ndarray | str], None, None]:
    """As each finishes: its index, and its frames or the reason why these bytes give none."""
    with closing(decode_with_inputs([ToDecode(*each) for each in windows], workers)) as results:
        for number, decoded in results:
            yield number, decoded[FRAMES]


def decode_with_inputs(windows: list[ToDecode], workers: Workers) -> Generator[tuple[int, Decoded], None, None]:
    """As each finishes: its index, and all that it asks for. If its own frames fail, it has nothing else."""
    with tempfile.TemporaryDirectory(prefix="reelmill-frames-") as folder:
        wanted = ((number, each, Path(folder, str(number))) for number, each in enumerate(windows))
        if isinstance(workers, OnRay):
            decoding = on_workers(_decode_elsewhere, wanted, len(windows), _seconds, workers, ahead_each=1)
        else:
            workers = min(workers, len(windows))
            decoding = isolated(_decode, wanted, _seconds, workers, ahead=workers + 2)
        with closing(decoding) as results:
            for (number, window, handed_over), result in results:
                if isinstance(result, Lost):
                    window.file.confirm(source_signature(window.file.path), decoded=False)
                    result = {FRAMES: result.reason}
                decoded = {name: np.load(each) if isinstance(each, Path) else each for name, each in result.items()}
                remove(handed_over)
                yield number, decoded


def read_input(extra: ExtraInput, path: Path, clip: Path, window: Window) -> np.ndarray:
    """uint8 [T, H, W, 3] of one of a window's extra inputs, which lies at `path`. A reference image has one frame."""
    if extra.role is Role.REFERENCE:
        return read_fitted(path, (window.height, window.width))
    frames = read_window(clip, window, aligned=path)
    return 255 - frames if extra.is_inverted else frames


def _usable_input(extra: ExtraInput, path: Path, clip: Path, window: Window) -> np.ndarray | str:
    pixels = read_input(extra, path, clip, window)
    if extra.role in (Role.MASK, Role.LOSS_MASK) and pixels.max() < _DARKEST_MARK[extra.role]:
        return "it marks nothing in this window; paint white on black, without transparency"
    return pixels


def _seconds(wanted: _Wanted) -> float:
    """A file without usable timestamps is decoded from its start."""
    window = wanted[1]
    return DECODING_FACTOR * sum(probing_seconds(each.path) for each in (window.file, *window.inputs.values()))


def _decode(wanted: _Wanted) -> dict[str | ExtraInput, np.ndarray | str | Path]:
    """A large array is written to the temporary folder, and its path stands for it."""
    _, job, handed_over = wanted
    decoded = _read_all(job)
    return {
        name: _handed_over(each, handed_over / f"{number}.npy") for number, (name, each) in enumerate(decoded.items())
    }


def _decode_elsewhere(wanted: _Wanted) -> dict[str | ExtraInput, np.ndarray | str | Path]:
    """On another node, which does not share the temporary folder."""
    return dict(_read_all(wanted[1]))


def _read_all(job: ToDecode) -> Decoded:
    path = job.file.path
    decoded: Decoded = {FRAMES: _confirmed(job.file, partial(read_window, path, job.window))}
    if not isinstance(decoded[FRAMES], str):
        if probe(path).corrections != job.window.corrections:  # Its key would stand for other pixels.
            raise ReelmillError(f"{path} was scanned by a release that read it otherwise. Run `dvc repro`, without -s.")
        for extra, file in job.inputs.items():
            decoded[extra] = _confirmed(file, partial(_usable_input, extra, file.path, path, job.window))
        if job.audio:
            decoded[AUDIO] = _confirmed(job.file, partial(_samples, path, job.window, job.audio))
    return decoded


def _samples(path: Path, window: Window, wanted: AudioFormat) -> np.ndarray | str:
    audio = read_window_audio(path, window, *wanted)
    return audio if isinstance(audio, str) else audio.samples


def _confirmed(file: Scanned, read: Callable[[], np.ndarray | str]) -> np.ndarray | str:
    """What `read` gives, or why it fails, once the file is known to be the one that was scanned."""
    before = source_signature(file.path)
    try:
        result = read()
    except MediaError as error:
        file.confirm(before, decoded=False)
        return error.reason
    file.confirm(before, decoded=True)
    return result


def _handed_over(result: np.ndarray | str, path: Path) -> np.ndarray | str | Path:
    if not isinstance(result, str) and result.nbytes > _PIPED_BYTES:
        with suppress(OSError):  # If the temporary folder is full, the pipe will do.
            path.parent.mkdir(exist_ok=True)
            np.save(path, result)
            return path
    return result
