"""Real `dvc repro` with nothing to do, on a large dataset."""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from pipeline_lib.bench.footage import write_stills
from pipeline_lib.bench.timing import Comparison, medians_in_turns
from pipeline_lib.errors import ReelmillError

_PARAMS = """
data: {source: data/raw}
model: {scratch: {layers: 1, heads: 1}}
train: {steps: 2}
buckets: {table: [{resolution: 16, frames: 1, batch_size: 8}]}
evaluate: {samples_per_prompt: 0, loss_samples: 1}
"""
_ONE_STAGE = "stages: {copy: {cmd: cp params.yaml copy.yaml, deps: [params.yaml], outs: [copy.yaml]}}\n"


def run_in(folder: Path, *arguments: str) -> str:
    """Run a module of this Python."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("DVC_", "GIT_"))}
    environment |= {"PATH": path, "DVC_NO_ANALYTICS": "1"}
    done = subprocess.run(
        [sys.executable, "-m", *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise ReelmillError(f"`{' '.join(arguments)}` failed in the benchmark's project: {done.stderr[-2000:]}")
    return done.stdout


def bench_repro(folder: Path, repeats: int, make_project: Callable[[Path], object], files: int = 20_000) -> Comparison:
    """The baseline is the least that DVC takes: a project of one stage that is up to date."""
    ours = folder / "ours"
    least = folder / "least"
    for project in (ours, least):
        make_project(project)
    (least / "dvc.yaml").write_text(_ONE_STAGE)
    (ours / "params.yaml").write_text(_PARAMS)
    write_stills(ours / "data/raw", files)
    for project in (ours, least):
        run_in(project, "dvc", "repro")
    times, (said, _) = medians_in_turns(
        repeats, lambda: run_in(ours, "dvc", "repro"), lambda: run_in(least, "dvc", "repro")
    )
    if "(0 read" not in said or said.count("Running stage") != 3:
        raise ReelmillError(f"the benchmark's project was not up to date:\n{said}")
    return Comparison(f"dvc repro, {files:,} unchanged files", times[0], "DVC with one stage, up to date", times[1])
