"""A preset's own stages, from `prepare` to `train`, with random weights and the memory of a 24 GB card."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from ruamel.yaml import YAML

import pipeline_lib
from pipeline_lib.bench.cases import Size, StepCase, case_for
from pipeline_lib.bench.footage import caption, distinct_copy
from pipeline_lib.bench.project import save_random_wan
from pipeline_lib.bench.proof import held_stage
from pipeline_lib.bench.timing import Setting
from pipeline_lib.console import format_bytes, say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import read_json
from pipeline_lib.media.write import write_mp4
from pipeline_lib.parallel.devices import claim_devices
from pipeline_lib.project import Project
from pipeline_lib.sampling.shapes import bucket_size

PRESET_CASES = {"wan-1.3b": "step", "wan-14b": "memory"}
_STAGES = ("prepare", "scan", "curate", "caption", "plan", "extract", "train")
_STEPS = {"wan-1.3b": 40, "wan-14b": 16}  # over an epoch, so that every bucket has a turn
_UMT5_XXL = {"vocab_size": 256_384, "d_kv": 64, "d_ff": 10_240, "num_layers": 24, "num_heads": 64}
_TINY_BUCKETS = [{"resolution": 48, "frames": 5}, {"resolution": 48, "frames": 1, "batch_size": 2}]
_BESIDE_THE_TRANSFORMER_BYTES = 16 * 2**30  # on disk: the text encoder, the store and a checkpoint
_LIBRARY_FOLDER = Path(pipeline_lib.__file__).parents[1]


@dataclass(frozen=True)
class StageRun:
    preset: str
    stage: str
    seconds: float
    peak_gib: float  # of tensors
    reserved_gib: float  # by torch's allocator, with its gaps
    steps_taken_again: int  # for lack of memory
    compiling_failed: bool
    step_seconds: dict[str, float]  # the quickest of each bucket


def run_preset(preset: str, folder: Path, setting: Setting, files: dict[str, bytes]) -> Iterator[StageRun]:
    root = folder / "project"
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    _save_model(folder / "wan", case_for(PRESET_CASES[preset], setting.size), setting)
    changes = {
        "model": {"name": str(folder / "wan")},
        "curate": {"enabled": False, "holdout": 0},
        "train": {"steps": _STEPS[preset]},
        "evaluate": {"encoder": None},  # The proof needs no network.
        "runtime": {"processes": 1, "memory_gib": held_stage.LIMIT_GIB},
    }
    if setting.size is not Size.PUBLISHED:
        changes |= {"train": {"steps": 3}, "buckets": {"table": _TINY_BUCKETS}}
    _change_params(root, changes)
    _write_footage(Project.load(root / "params.yaml", root))
    for stage in _STAGES:
        if stage == "train" and setting.device.type == "cuda":  # The preset's own run is long enough to compile.
            _change_params(root, {"runtime": {"tuned": True}})
        run = _run_stage(preset, stage, root, setting)
        if stage in ("extract", "train"):
            yield run


def _save_model(folder: Path, case: StepCase, setting: Setting) -> None:
    is_published = setting.size is Size.PUBLISHED
    needed = 2 * 12 * case.spec.layers * case.spec.width**2 + _BESIDE_THE_TRANSFORMER_BYTES
    if is_published and shutil.disk_usage(folder.parent).free < needed:
        raise ReelmillError(
            f"{folder.parent} has no room for {format_bytes(needed)} of weights. Set TMPDIR to a larger disk."
        )
    with claim_devices(1, most=1):
        save_random_wan(folder, case, setting, _UMT5_XXL if is_published else None)


def _change_params(root: Path, changes: dict[str, Any]) -> None:
    yaml = YAML()
    params = yaml.load(root / "params.yaml")
    for section, values in changes.items():
        params.setdefault(section, {}).update(values)
    yaml.dump(params, root / "params.yaml")


def _write_footage(project: Project) -> None:
    """For each row of the bucket table, files of just its size and length, which no earlier row can take."""
    buckets = project.params.buckets
    raw = project.root / "data/raw"
    rng = np.random.default_rng(0)
    raw.mkdir(parents=True)
    for row_number, row in enumerate(buckets.table):
        height, width = bucket_size(row.resolution, "16:9", project.model.spec.size_multiple)
        cells = rng.integers(256, size=(1, height // 16, width // 16, 3), dtype=np.uint8)
        frames = cells.repeat(row.frames, axis=0).repeat(16, axis=1).repeat(16, axis=2)
        first = raw / f"{row_number}-0.{'png' if row.frames == 1 else 'mp4'}"
        if row.frames == 1:
            Image.fromarray(frames[0]).save(first)
        else:
            write_mp4(first, frames, buckets.fps, crf=30)
        content = first.read_bytes()
        for number in range(round(2 * row.batch_size / row.keep_prob)):
            path = first.with_stem(f"{row_number}-{number}")
            path.write_bytes(distinct_copy(content, number))
            path.with_suffix(".txt").write_text(caption(number))


def _run_stage(preset: str, stage: str, root: Path, setting: Setting) -> StageRun:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("DVC_", "SLURM_"))}
    # The checkout may not be installed.
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_LIBRARY_FOLDER)]))
    command = [sys.executable, "-m", f"stages.{stage}"]
    uses_gpu = setting.device.type == "cuda" and stage in ("extract", "train")
    if uses_gpu:
        environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        command = [sys.executable, "-m", held_stage.__name__, stage, "peaks.json"]
    started = time.perf_counter()
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    lines = []
    with subprocess.Popen(command, cwd=root, env=environment, text=True, errors="replace", **pipes) as process:
        assert process.stdout
        for line in process.stdout:  # As they come, since the part may be stopped at its time limit.
            lines.append(line.rstrip())
            say(lines[-1])
    if process.returncode:
        raise ReelmillError(f"{stage} ended with status {process.returncode}: {''.join(lines[-1:])}")
    peaks = read_json(root / "peaks.json") if uses_gpu else {"allocated": 0, "reserved": 0}
    return StageRun(
        preset,
        stage,
        time.perf_counter() - started,
        peaks["allocated"] / 2**30,
        peaks["reserved"] / 2**30,
        sum("ran out of GPU memory" in line for line in lines),
        any("runs uncompiled" in line for line in lines),
        _step_seconds(root) if stage == "train" else {},
    )


def _step_seconds(root: Path) -> dict[str, float]:
    [logs] = root.glob("data/store/runs/*/logs")
    steps = pd.read_csv(logs / "losses-0.csv").merge(pd.read_csv(logs / "speed-0.csv"), on="step")
    quickest = steps.groupby(["frames", "height", "width"])["seconds"].min()
    return {"×".join(map(str, shape)): float(seconds) for shape, seconds in quickest.items()}
