"""Time and memory as the job grows, each stage in a process of its own."""

import csv
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline_lib.bench.footage import caption, distinct_copy, write_footage
from pipeline_lib.bench.repro import run_in
from pipeline_lib.errors import ReelmillError
from pipeline_lib.tables import LATENTS, SAMPLES, read_table, write_table

_PARAMS = """
data: {source: data/raw/clips.csv}
curate: {enabled: false}
train: {}
buckets: {table: [{resolution: 64, frames: 9, batch_size: 8}], max_windows: 1}
"""
_KEY = "0" * 32
_CAPTION_BYTES = 500
_LINKS_EACH = 1000
# Run in a new process, whose peak is its own: a child of this one would start with all of ours.
_PEAK = """
import runpy, sys
try:
    {}
finally:
    print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1], file=sys.stderr)
"""
_DECODE = (
    "from pathlib import Path; from pipeline_lib.dataset.frame_analysis import measure; "
    "from pipeline_lib.media.read import read_window; from pipeline_lib.window import Window; "
    "measure(path := Path('long.mp4')); read_window(path, Window('seconds', {} - 6, 1 / 16, 81, 240, 416))"
)


@dataclass(frozen=True)
class Cost:
    work: str
    size: str
    seconds: float
    peak_mib: float


def bench_scale(
    folder: Path,
    make_project: Callable[[Path], object],
    rows: Sequence[int] = (100_000, 1_000_000),
    seconds: Sequence[int] = (60, 600),
) -> Iterator[Cost]:
    for number in rows:
        project = folder / str(number)
        make_project(project)
        (project / "params.yaml").write_text(_PARAMS)
        write_dataset(project / "data/raw", number)
        run_in(project, "stages.prepare")
        for work in ("scan, first", "scan, again", "curate, switched off", "caption, switched off", "plan", "buckets"):
            if work == "buckets":  # It reads no latent, so none is encoded.
                samples = read_table(project / "data/samples.parquet", SAMPLES)
                encoded = samples.assign(latent_key=_KEY, text_keys=[[_KEY]] * len(samples), status="ok", reason="")
                write_table(project / "data/latents.parquet", encoded, LATENTS)
            code = f"runpy.run_module('stages.{work.partition(',')[0]}', run_name='__main__')"
            yield _cost(work, f"{number:,} rows", code, project)
    for length in seconds:
        write_footage(folder / "long.mp4", length, 360, 640)
        yield _cost("measure, and read a window", f"{length} s at 360p", _DECODE.format(length), folder)


def write_dataset(folder: Path, rows: int) -> None:
    """Each row has a path and a caption of its own. A thousand paths link to each file, so that it fits a disk."""
    content = write_footage(folder / "original.mp4", 2, 64, 64).read_bytes()
    with (folder / "clips.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "text"])
        for row in range(rows):
            subfolder = f"videos/{row // _LINKS_EACH:04}"
            name = f"{subfolder}/{row:08}.mp4"
            first = f"{subfolder}/{row - row % _LINKS_EACH:08}.mp4"
            if name != first:
                os.link(folder / first, folder / name)
            else:
                (folder / name).parent.mkdir(parents=True)
                (folder / name).write_bytes(distinct_copy(content, row))
            writer.writerow([name, (caption(row) * 3)[:_CAPTION_BYTES]])


def _cost(work: str, size: str, code: str, folder: Path) -> Cost:
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", _PEAK.format(code)], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise ReelmillError(f"{work} failed in the benchmark: {done.stderr[-2000:]}")
    return Cost(work, size, time.perf_counter() - started, int(done.stderr.split()[-1]) / 1024)
