"""Write uint8 [T, H, W, 3] frames as MP4 or GIF."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import av
import imageio.v3 as iio
import numpy as np
from einops import rearrange

from pipeline_lib.audio import Audio
from pipeline_lib.media.read import read_all

_BT601 = 6
_OVERVIEW_WIDTH = 800
_GAP = 2


@contextmanager
def _cheap_collections() -> Iterator[None]:
    """imageio collects garbage twice per video, which takes half a second once torch is loaded."""
    if gc.get_freeze_count():  # Someone else has seen to it, and that is not ours to undo.
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@_cheap_collections()
def write_mp4(
    path: Path,
    frames: Iterable[np.ndarray],
    fps: float,
    crf: int = 14,
    preset: str = "medium",
    audio: Audio | None = None,
) -> None:
    """Write H.264, and AAC for any sound, that browsers play. Height and width must be even."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with iio.imopen(path, "w", plugin="pyav", extension=".mp4", container="mp4") as file:
        file.init_video_stream("libx264", fps=float(fps), pixel_format="yuv420p")
        # imageio has no argument for these. It converts with the BT.601 matrix, which a player would
        # not assume of an untagged HD file. The rest give the same bytes every time: x264's
        # AVX-512 code reads memory that it has not written.
        assert file._video_stream is not None
        assert file._container is not None
        encoder = file._video_stream.codec_context
        encoder.options = {"crf": str(crf), "preset": preset, "x264-params": "cpu-independent=1"}
        encoder.colorspace = _BT601
        encoder.thread_count = 1
        track = file._container.add_stream("aac", audio.rate, layout="stereo") if audio else None
        written = 0
        for frame in frames:
            file.write_frame(frame)
            written += 1
        if audio and track:  # imageio writes no sound.
            samples = np.ascontiguousarray(audio.lasting(written / fps).samples, np.float32)
            whole = av.AudioFrame.from_ndarray(samples, "fltp", "stereo")
            whole.sample_rate = audio.rate
            whole.pts = 0
            file._container.mux([*track.encode(whole), *track.encode(None)])


def write_gif(path: Path, frames: np.ndarray, fps: float) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    delay_ms = max(20, 10 * round(100 / fps))  # GIF counts in hundredths of a second.
    iio.imwrite(path, frames, plugin="pillow", extension=".gif", is_batch=True, duration=delay_ms, loop=0)


def write_overview(path: Path, videos: list[Path], fps: float) -> None:
    """Write the videos of the first one's shape as one GIF, in a grid with white lines. Blank if there are none."""
    columns = 8 if len(videos) > 16 else min(4, len(videos) or 1)
    cells = [read_all(video, _OVERVIEW_WIDTH // columns) for video in videos] or [np.full((1, 8, 8, 3), 255, np.uint8)]
    cells = [cell for cell in cells if cell.shape == cells[0].shape]
    padding = ((0, -len(cells) % columns), (0, 0), (0, _GAP), (0, _GAP), (0, 0))
    padded = np.pad(np.stack(cells), padding, constant_values=255)
    grid = rearrange(padded, "(row column) t h w c -> t (row h) (column w) c", column=columns)
    write_gif(path, grid[:, :-_GAP, :-_GAP], fps)
