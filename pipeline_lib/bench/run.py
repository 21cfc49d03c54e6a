"""Run the benchmark's parts and show their figures."""

import platform
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import diffusers
import torch

from pipeline_lib.bench.cases import cases_for
from pipeline_lib.bench.schedule import CLIPS, bench_schedule
from pipeline_lib.bench.step import bench_step
from pipeline_lib.bench.timing import Timing
from pipeline_lib.bench.vae import bench_vae
from pipeline_lib.console import count, say
from pipeline_lib.fileio import write_json
from pipeline_lib.models.precision import dtype_name, training_dtype
from pipeline_lib.parallel.devices import claim_devices

_TIMED_PARTS = {"vae": bench_vae, "step": bench_step}
_ROW = "{:<24} {:<22} {:>10} {:>10} {:>9} {:>8} {:>11} {:>9}"
_WAITING_ROW = "{:>6} {:>19} {:>10} {:>16}"


def run_bench(parts: Sequence[str], repeats: int, json_file: Path | None) -> None:
    figures: dict[str, Any] = {}
    if timed := [part for part in dict.fromkeys(parts) if part in _TIMED_PARTS]:
        figures |= _time(timed, repeats)
    if "schedule" in parts:
        figures["waiting"] = _simulate()
    if json_file:
        write_json(json_file, figures)


def _time(parts: list[str], repeats: int) -> dict[str, Any]:
    timings: list[Timing] = []
    with claim_devices(1, most=1) as [device]:
        setup = _setup(device)
        say(f"{setup}\nThe first call of a compiled path can take a minute or two.\n")
        say(_ROW.format("work", "path", "median ms", "spread ms", "speed-up", "error", "first call", "peak GiB"))
        for part in parts:
            for timing in _TIMED_PARTS[part](cases_for(device), repeats, device):
                timings.append(timing)
                say(_format(timing))
    return {"setup": setup, "repeats": repeats, "timings": [asdict(each) for each in timings]}


def _simulate() -> list[dict[str, Any]]:
    say(f"\nTime spent waiting for the slowest rank, simulated for {CLIPS:,} mixed clips and Wan 2.1 1.3B's FLOPs\n")
    say(_WAITING_ROW.format("ranks", "micro-batches each", "scheduled", "dealt at random"))
    rows = []
    for row in bench_schedule():
        rows.append(asdict(row))
        say(_WAITING_ROW.format(row.ranks, row.batches_each, f"{row.scheduled:.2%}", f"{row.at_random:.1%}"))
    return rows


def _setup(device: torch.device) -> str:
    if device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name(device)}, Wan 2.1 1.3B configs"
    else:
        hardware = f"{platform.machine()} CPU, {count(torch.get_num_threads(), 'thread')}, small configs"
    versions = f"torch {torch.__version__}, diffusers {diffusers.__version__}"
    return f"{hardware}, random weights, {dtype_name(training_dtype('auto', device))}; {versions}"


def _format(timing: Timing) -> str:
    peak = "-" if timing.peak_gib is None else f"{timing.peak_gib:.1f}"
    times = f"{timing.median_ms:.1f}", f"{timing.spread_ms:.1f}", f"{timing.speedup:.2f}×"
    return _ROW.format(timing.work, timing.path, *times, f"{timing.error:.1e}", f"{timing.first_call_s:.1f} s", peak)
