"""Scanning and decoding 1080p files, beside the usual ways of doing each."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import imageio.v3 as iio
import numpy as np
import torch
from torch.nn import functional

from pipeline_lib.bench.footage import FPS, write_footage
from pipeline_lib.bench.timing import Comparison, medians_in_turns
from pipeline_lib.console import silenced
from pipeline_lib.dataset.scan import scan
from pipeline_lib.errors import ReelmillError
from pipeline_lib.media.read import read_window
from pipeline_lib.store import Store
from pipeline_lib.utils.hardware import usable_cores
from pipeline_lib.window import Window

_HEIGHT = 1080
_WIDTH = 1920
_MOST_WORKERS = 8


def bench_scan(folder: Path, files_each: int = 8, seconds: int = 30) -> Comparison:
    """Time a scan into an empty store, with its workers' start. Both ways read the page cache, on the same cores."""
    workers = min(usable_cores(), _MOST_WORKERS)
    raw = folder / "raw"
    raw.mkdir()
    original = write_footage(folder / "scan.mp4", seconds, _HEIGHT, _WIDTH)
    paths = [shutil.copyfile(original, raw / f"{number}.mp4") for number in range(files_each * workers)]

    def ours() -> list[int]:
        with silenced():
            return list(scan({"raw": raw}, Store(folder / "store"), "", workers, [])["frames"])

    def by_decoding() -> list[int]:
        with ThreadPoolExecutor(workers) as pool:
            return list(pool.map(_count_by_decoding, paths))

    times, (counted, decoded) = medians_in_turns(1, ours, by_decoding)
    if counted != decoded:
        raise ReelmillError(f"scan counted {counted[0]} frames, and decoding {decoded[0]}. Check the version of av.")
    return Comparison(
        f"cold scan, {len(paths)} 1080p files of {seconds} s", times[0], "counting frames by decoding", times[1]
    )


def bench_decode(folder: Path, repeats: int, frames: int = 81) -> Comparison:
    """Time decoding a window on one thread, as extraction runs one such process for each core."""
    window = Window("seconds", 0, 1 / 16, frames, 480, 832)
    path = write_footage(folder / "decode.mp4", frames // 16 + 3, _HEIGHT, _WIDTH)

    def ours() -> np.ndarray:
        os.utime(path)  # So that it is probed afresh.
        return read_window(path, window)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        times, (mine, theirs) = medians_in_turns(repeats, ours, lambda: _with_imageio(path, window))
    finally:
        torch.set_num_threads(threads)
    if (error := np.abs(mine - theirs).mean()) > 4:
        raise ReelmillError(f"the two ways of decoding differ by {error:.1f} levels. Check the version of av.")
    return Comparison(f"decode {frames}×480×832 from 1080p", times[0], "imageio, float resize in torch", times[1])


def _count_by_decoding(path: Path) -> int:
    with av.open(str(path)) as container:
        container.streams.video[0].thread_count = 1
        return sum(1 for _ in container.decode(video=0))


def _with_imageio(path: Path, window: Window) -> np.ndarray:
    """float [T, H, W, 3]. It stops at the last frame that is wanted, and resizes only those."""
    wanted = np.ceil(np.arange(window.frames) * window.step * FPS - 0.501).astype(int)  # the nearest, or the earlier
    size = window.height, round(_WIDTH * window.height / _HEIGHT)
    left = (size[1] - window.width) // 2
    resized = []
    for number, frame in zip(range(wanted[-1] + 1), iio.imiter(path, plugin="pyav", thread_count=1), strict=False):
        if number in wanted:
            picture = torch.from_numpy(frame).permute(2, 0, 1)[None].float()
            resized.append(
                functional.interpolate(picture, size, mode="bilinear", antialias=True)[..., left : left + window.width]
            )
    return torch.cat(resized).permute(0, 2, 3, 1).numpy()
