"""Time and memory as the job grows, each stage in a process of its own."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from pipeline_lib.bench import made_up
from pipeline_lib.bench.footage import write_footage
from pipeline_lib.bench.repro import run_in
from pipeline_lib.errors import ReelmillError
from pipeline_lib.project import Project
from pipeline_lib.store import Store

ROWS = (100_000, 1_000_000, 10_000_000)
RANK = "a rank, to its first step"
# A batch of one sample gives ranks the most to keep in order.
_PARAMS = """
data: {source: data/raw/clips.csv}
curate: {enabled: ENABLED}
model: {scratch: {layers: 1, heads: 1}}
train: {steps: 4, batches_per_step: 2}
buckets: {table: [{resolution: 64, frames: 9, batch_size: 1}], max_windows: 1}
evaluate: {loss_samples: 8, samples_per_prompt: 1, steps: 2}
runtime: {processes: 2, plugin: ddp}
"""
# Run in a new process, whose peak is its own: a child of this one would start with all of ours.
_PEAK = """
import runpy, sys
try:
    {}
finally:
    print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1], file=sys.stderr)
"""
_PRUNE = "sys.argv[1:] = ['store', 'prune', '--delete']; runpy.run_module('pipeline_lib.cli', run_name='__main__')"
_DECODE = (
    "from pathlib import Path; from pipeline_lib.dataset.frame_analysis import measure; "
    "from pipeline_lib.media.read import read_window; from pipeline_lib.window import Window; "
    "measure(path := Path('long.mp4')); read_window(path, Window('seconds', {} - 6, 1 / 16, 81, 240, 416))"
)
_POLL_S = 0.02


@dataclass(frozen=True)
class Cost:
    work: str
    size: str
    seconds: float
    peak_mib: float  # with the files that it maps; for a rank, without
    # These compare it with the same work at the size before.
    times_as_long: float | None = None
    bytes_a_row: float | None = None


def bench_scale(
    folder: Path, make_project: Callable[[Path], object], rows: Sequence[int] = ROWS, seconds: Sequence[int] = (60, 600)
) -> Iterator[Cost]:
    before: dict[str, tuple[int, Cost]] = {}
    for number in sorted(set(rows)):
        root = folder / str(number)
        make_project(root)
        for cost in _pipeline(root, number):
            if cost.work in before:
                fewer, smaller = before[cost.work]
                bytes_a_row = (cost.peak_mib - smaller.peak_mib) * 2**20 / (number - fewer)
                cost = replace(cost, times_as_long=cost.seconds / smaller.seconds, bytes_a_row=bytes_a_row)
            before[cost.work] = number, cost
            yield cost
        for packs in Store(root / "data/store").pack_stores:  # This machine's copies lie outside it.
            packs.drop_saved_index()
        shutil.rmtree(root)
    for length in seconds:
        write_footage(folder / "long.mp4", length, 360, 640)
        yield _cost("measure, and read a window", f"{length} s at 360p", _DECODE.format(length), folder)


def _pipeline(root: Path, rows: int) -> Iterator[Cost]:
    size = f"{rows:,} rows"

    def prepare(curates: bool) -> Project:
        (root / "params.yaml").write_text(_PARAMS.replace("ENABLED", str(curates).lower()))
        return Project.load(root / "params.yaml", root)

    def stage(work: str, watch: Callable[[int], None] | None = None) -> Cost:
        code = f"runpy.run_module('stages.{work.partition(',')[0]}', run_name='__main__')"
        return _cost(work, size, code, root, watch)

    project = prepare(curates=False)
    project.store.create()
    made_up.write_dataset(project, rows)
    run_in(root, "stages.prepare")
    yield from map(stage, ("scan", "curate, switched off", "caption, switched off", "plan"))
    made_up.write_latents(project)
    yield from map(stage, ("extract", "preview", "buckets"))
    ranks = _Ranks(project.store.runs)
    yield stage("train", ranks.look)
    yield Cost(RANK, size, ranks.seconds_to_a_step, ranks.own_kib / 1024)
    yield from map(stage, ("evaluate", "export", "report"))
    made_up.write_unused_packs(project, rows)
    yield _cost("store prune", size, _PRUNE, root)

    made_up.write_measures(prepare(curates=True))
    run_in(root, "stages.prepare")
    yield stage("curate, from stored measures")


class _Ranks:
    """Watches those of a `train` stage. They are forked from a server that it starts, which imports torch for them."""

    def __init__(self, runs: Path) -> None:
        self._runs = runs
        self._started: float | None = None
        self.seconds_to_a_step = 0.0
        self.own_kib = 0  # the peak of any rank, without what it maps

    def look(self, stage_pid: int) -> None:
        with suppress(psutil.Error, OSError, IndexError):  # One has just ended.
            for server in psutil.Process(stage_pid).children():
                self._started = self._started or time.perf_counter()
                for rank in server.children():
                    status = Path(f"/proc/{rank.pid}/status").read_text()
                    self.own_kib = max(self.own_kib, int(re.findall(r"RssAnon:\s*(\d+)", status)[0]))
        if self._started and not self.seconds_to_a_step:
            logs = self._runs.glob("*/logs/speed-0.csv")
            if any(len(log.read_bytes().splitlines()) > 1 for log in logs):
                self.seconds_to_a_step = time.perf_counter() - self._started


def _cost(work: str, size: str, code: str, folder: Path, watch: Callable[[int], None] | None = None) -> Cost:
    """`watch` is called with the process's id, again and again while it runs."""
    os.sync()  # Or it would wait for what was written before it.
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as errors:
        command = [sys.executable, "-c", _PEAK.format(code)]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=errors) as process:
            while watch and process.poll() is None:
                watch(process.pid)
                time.sleep(_POLL_S)
        errors.seek(0)
        said = errors.read()
    if process.returncode:
        raise ReelmillError(f"{work} failed in the benchmark: {said[-2000:]}")
    return Cost(work, size, time.perf_counter() - started, int(said.split()[-1]) / 1024)
