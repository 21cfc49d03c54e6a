"""Run the benchmark's parts. Those of the models import nothing that reads footage, tables or params."""

import platform
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import diffusers
import torch

from pipeline_lib.bench import tables
from pipeline_lib.bench.cases import PUBLISHED, Size, VaeCase, case_for
from pipeline_lib.bench.memory import bench_frugal_step, bench_tiles
from pipeline_lib.bench.step import bench_step
from pipeline_lib.bench.timing import Comparison, Setting, Timing
from pipeline_lib.bench.vae import bench_vae
from pipeline_lib.console import pluralize, say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import write_json
from pipeline_lib.models.precision import dtype_name, encoding_dtype, training_dtype
from pipeline_lib.parallel.devices import claim_devices, free_gpu_memory
from pipeline_lib.utils.hardware import usable_cores

if TYPE_CHECKING:
    from pipeline_lib.bench.learn.compare import LearnOptions

_SEEDS = 3
_REPEATS = {Size.PUBLISHED: 5, Size.REDUCED: 3, Size.TINY: 1}


def run_bench(
    parts: Sequence[str],
    repeats: int | None,
    json_file: Path | None,
    make_project: Callable[[Path], object],
    small: bool = False,
    learn: "LearnOptions | None" = None,
    rows: Sequence[int] = (),
) -> None:
    figures: dict[str, Any] = {}
    with _saving(figures, json_file), tempfile.TemporaryDirectory(prefix="reelmill-bench-") as name:
        with claim_devices(1, most=1, advice="Run one --part at a time, on a card of 40 GB or more.") as [device]:
            setting = setting_for(device, repeats, small)
            figures |= {"repeats": setting.repeats, "setup": describe_setup(setting)}
            if set(parts) != {"learn"}:
                say(f"{figures['setup']}\nCompiling a path, or making footage, can take a minute or two.")
            for part in (part for part in PUBLISHED if part in parts):
                tables.TIMINGS.show(timings(part, setting), figures)
                torch._dynamo.reset()
                free_gpu_memory()
        if learn:
            say(describe_hardware(setting))
            _run_learning(learn, Path(name), repeats or _SEEDS, small, figures)
        if set(parts) - {*PUBLISHED, "learn"}:
            _run_others(parts, Path(name), setting, make_project, rows, figures)


def setting_for(device: torch.device, repeats: int | None, small: bool) -> Setting:
    size = Size.PUBLISHED if device.type == "cuda" else Size.REDUCED
    if small:
        size = Size.TINY
    return Setting(device, training_dtype("auto", device), repeats or _REPEATS[size], size)


def timings(part: str, setting: Setting) -> Iterator[Timing]:
    case = case_for(part, setting.size)
    encoding = replace(setting, dtype=encoding_dtype("auto", setting.device))
    # A CPU never compiles a VAE unless it is told to. A rehearsal there would spend all its time on compiling.
    on_gpu = setting.device.type == "cuda"
    compiles_steps = on_gpu or setting.size is not Size.TINY
    if part == "memory":
        yield from bench_frugal_step(case, setting, compiles_steps)
        yield from bench_tiles(case_for("vae", setting.size), encoding)
    elif isinstance(case, VaeCase):
        yield from bench_vae(case, encoding, compiled=on_gpu)
    else:
        yield from bench_step(case, setting, compiles_steps)


def _run_learning(options: "LearnOptions", folder: Path, seeds: int, small: bool, figures: dict[str, Any]) -> None:
    from pipeline_lib.bench.learn.compare import bench_learning

    duration = "" if small else " On a CPU, a task takes about 20 minutes."
    say(f"Training the demo's transformer with each recipe, on {pluralize(seeds, 'seed')}.{duration}")
    tables.LEARNING.show(bench_learning(folder, options, seeds, small), figures)


def _run_others(
    parts: Sequence[str],
    folder: Path,
    setting: Setting,
    make_project: Callable[[Path], object],
    rows: Sequence[int],
    figures: dict[str, Any],
) -> None:
    from pipeline_lib.bench import loader, on_ray, reading, repro, review, scale, schedule, stages

    comparisons: dict[str, Callable[[], Comparison]] = {
        "extract": lambda: stages.bench_extract(folder, setting),
        "loop": lambda: stages.bench_loop(folder, setting),
        "scan": lambda: reading.bench_scan(folder),
        "ray": lambda: on_ray.bench_ray(folder),
        "decode": lambda: reading.bench_decode(folder, setting.repeats),
        "repro": lambda: repro.bench_repro(folder, setting.repeats, make_project),
    }
    if chosen := [run for part, run in comparisons.items() if part in parts]:
        tables.COMPARISONS.show((run() for run in chosen), figures)
    if "schedule" in parts:
        stream = schedule.made_up_stream()
        tables.COMPARISONS.show(schedule.bench_epoch(stream, setting.repeats), figures)
        tables.WAITING.show(schedule.bench_waiting(stream), figures)
    if "scale" in parts:
        tables.COSTS.show(scale.bench_scale(folder, make_project, rows or scale.ROWS), figures)
    if "review" in parts:
        tables.COMPARISONS.show(review.bench_review(folder, setting.repeats), figures)
    if "loader" in parts:
        if Path("data/latents.parquet").is_file():
            tables.LOADING.show(loader.bench_loader(Path.cwd()), figures)
        elif set(parts) == {"loader"}:
            raise ReelmillError("there is no data/latents.parquet here. Run `dvc repro extract` in a project first.")
        else:
            say("\nThe loader is timed only in a project, after `dvc repro extract`.")


@contextmanager
def _saving(figures: dict[str, Any], json_file: Path | None) -> Iterator[None]:
    """Write the figures at the start, so that a bad path costs no time, and at the end, even after a failure."""
    if json_file:
        write_json(json_file, figures)
    try:
        yield
    finally:
        if json_file:
            write_json(json_file, figures)


def describe_setup(setting: Setting) -> str:
    versions = f"torch {torch.__version__}, diffusers {diffusers.__version__}"
    return (
        f"{describe_hardware(setting)}, {setting.size.value}, random weights, {dtype_name(setting.dtype)}; {versions}"
    )


def describe_hardware(setting: Setting) -> str:
    if setting.device.type == "cuda":
        return f"{torch.cuda.get_device_name(setting.device)}, {pluralize(usable_cores(), 'core')}"
    return f"{platform.machine()} CPU, {pluralize(torch.get_num_threads(), 'thread')}"
