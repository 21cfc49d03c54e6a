"""Freeze a release. In a checkout of it: `python -m tests.releases.record NUMBER`."""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from pipeline_lib.config import Params
from pipeline_lib.config.load import flattened
from tests.releases import ARCHIVE, FOLDER, PINS, run_case
from tests.support.footage import add_clip
from tests.support.projects import REPOSITORY, SMALL, Workspace
from tests.support.training import CAPTIONS, EVERY_MASK, LORA, STEADY
from tests.support.variants import PRETRAINED, SCRATCH, Zoo

GENERATE = ["a cat", "--steps", "2", "--frames", "5", "--height", "32", "--width", "48", "--format", "png"]
OPTIMIZERS = {
    "adamw": {},
    "prodigy": {"train.optimizer.name": "prodigy", "train.optimizer.lr": 1, "train.optimizer.prodigy.d0": 1e-4},
    # Wide enough for moments in 8 bits.
    "adamw8bit": {
        "train.optimizer.name": "adamw8bit",
        "train.lora.rank": 171,
        "train.lora.targets": ["blocks.1.attn1.to_v"],
    },
}


def record(target):
    shutil.copytree(REPOSITORY / "stages", target / "stages", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("dvc.yaml", "params.yaml"):
        shutil.copyfile(REPOSITORY / name, target / name)
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        write_footage(root / "footage")
        cases = write_models(root)
        pins = {"defaults": flattened(Params().model_dump(mode="json")), "cases": {}}
        for case, settings in cases.items():
            pins["cases"][case] = {"settings": settings} | asdict(run_case(root / f"case-{case}", settings))
        write_project(root, cases["wan2.1"])
        pins |= {"runs": OPTIMIZERS, "generate": GENERATE}
        (target / PINS).write_text(json.dumps(pins, indent=1) + "\n")
        with tarfile.open(target / ARCHIVE, "w:xz", preset=9) as archive:
            for folder in ("models", "footage", "project", "expected"):
                archive.add(root / folder, folder)


def write_footage(folder):
    for seed in range(3):
        add_clip(folder, f"wide-{seed}.mp4", seed, frames=9, size=(64, 96), caption=CAPTIONS[seed])
    add_clip(folder, "tall.mp4", 3, frames=27, size=(96, 64), fps=24)
    add_clip(folder, "still.png", 4, size=(64, 96))


def write_models(root):
    """Returns each case's settings, whose paths are from a project beside the models."""
    zoo = Zoo(root / "models")
    cases = {}
    for number, name in enumerate([*PRETRAINED, "scratch", *SCRATCH]):
        side = 79 if name == "wan2.2-5b" else 40
        settings = SMALL | STEADY | {"data.source": "../footage", "train.batches_per_step": 2, "curate.holdout": 0.01}
        settings["buckets.table"] = [{"resolution": side, "frames": frames, "batch_size": 2} for frames in (9, 1)]
        settings["buckets.aspect_ratios"] = ["3:2", "2:3"]
        for key, value in zoo.settings(name).items():
            settings[key] = os.path.relpath(value, root / "project") if isinstance(value, Path) else value
        if name in PRETRAINED and number % 2 == 0:
            settings |= LORA
        if name in ("wan2.2-5b", "cog-5b", "scratch"):
            settings |= EVERY_MASK
        cases[name] = settings
    for unused in root.glob("models/*/plain"):
        shutil.rmtree(unused)
    for path in root.glob("models/**/*.safetensors"):
        coarse = {name: with_few_bits(each) for name, each in load_file(path).items()}
        save_file(coarse, path, {"format": "pt"})
    return cases


def with_few_bits(weight):
    """So that the archive is small."""
    return weight.to(torch.float8_e5m2).to(weight.dtype) if weight.ndim > 1 else weight


def write_project(root, settings):
    """Each run's weights go to `expected/`, and its last checkpoint is taken away."""
    workspace = Workspace(root / "project", settings | {"runtime.checkpoint_every": 3, "runtime.evaluate_every": None})
    params = (workspace.root / "params.yaml").read_bytes()
    for name, changes in reversed(OPTIMIZERS.items()):
        (workspace.root / "params.yaml").write_bytes(params)
        workspace.set(changes)
        workspace.dvc("repro", "train")
        shutil.copytree(workspace.root / "outputs/train", root / "expected" / name)
    workspace.dvc("repro", "export")
    shutil.copytree(workspace.root / "outputs/model", root / "expected/model")
    workspace.run("reelmill", "generate", *GENERATE, "--output", root / "expected/frames")
    for last in workspace.root.glob("data/store/runs/*/step-*6"):
        shutil.rmtree(last)
    for name in (".git", ".dvc", "outputs", "stages"):
        shutil.rmtree(workspace.root / name)
    for name in ("dvc.yaml", "dvc.lock", "slurm.sbatch"):
        (workspace.root / name).unlink()


if __name__ == "__main__":
    record(FOLDER / sys.argv[1])
