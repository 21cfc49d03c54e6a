"""Projects in temporary folders, driven through the library or through real DVC."""

import io
import json
import os
import runpy
import shutil
import subprocess
import sys
import time
from collections import Counter
from contextlib import chdir, redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import pandas as pd
from ruamel.yaml import YAML

from pipeline_lib.cli.init import init_project
from pipeline_lib.cli.presets import PRESETS
from pipeline_lib.config import Params
from pipeline_lib.config.load import flattened
from pipeline_lib.config.phases import phases_of
from pipeline_lib.config.schema import Data
from pipeline_lib.dataset.curate import curate
from pipeline_lib.dataset.extra_inputs import WantedInputs
from pipeline_lib.dataset.scan import scan_sources
from pipeline_lib.project import Project
from pipeline_lib.sampling.plan import plan_samples
from pipeline_lib.store import Store

REPOSITORY = Path(__file__).parents[2]

STAGES = ("prepare", "scan", "curate", "caption", "plan", "extract", "preview", "buckets", "train", "evaluate")
STAGES += ("export", "report")

SMALL = {
    "data.source": "data/raw",
    "model.scratch": {"layers": 1, "heads": 2, "head_dim": 12, "ffn_dim": 32},
    "buckets.table": [
        {"resolution": 48, "frames": 9, "batch_size": 2, "keep_prob": 0.5},
        {"resolution": 32, "frames": 5, "batch_size": 3},
        {"resolution": 32, "frames": 1, "batch_size": 2},
    ],
    "curate.holdout": 0.2,
    "curate.enabled": False,
    "train.steps": 6,
    "train.batches_per_step": 3,
    "train.optimizer.lr": 1e-3,
    "train.schedule.warmup_steps": 2,
    "evaluate.prompts": ["a first prompt"],
    "evaluate.steps": 3,
    "evaluate.base_samples": 0,
    "evaluate.loss_timesteps": 2,
    "preview.count": 2,
}


def set_params(path, settings):
    yaml = YAML()
    yaml.preserve_quotes = True
    params = yaml.load(path) if path.exists() else {}
    for key, value in settings.items():
        *parents, last = key.split(".")
        holder = params
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[last] = json.loads(json.dumps(value, default=str))
    yaml.dump(params, path)
    return path


def load_project(root, settings=None):
    """A project with small params, for calls to the library."""
    (root / "params.yaml").unlink(missing_ok=True)
    return Project.load(set_params(root / "params.yaml", SMALL | (settings or {})), root)


def planned_samples(project):
    params, spec = project.params, project.model.spec
    data = Data(default_caption=params.data.default_caption)
    files = scan_sources(project.sources, project.store, data, workers=1, skip=[], wanted=WantedInputs.of(params)).files
    clips = curate(files, params.curate.holdout, params.data.seed)
    return plan_samples(clips, params.buckets, spec.grid, phases_of(params)).samples


def git(folder, *arguments):
    identity = ["-c", "user.name=a", "-c", "user.email=a@localhost"]
    return subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout


def wait_for(condition, process=None, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, f"it ended early:\n{process.stdout.read()}"
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


class Workspace:
    """A project made by `reelmill init`."""

    def __init__(self, root, settings=None):
        self.root, self.raw = root, root / "data/raw"
        init_project(root)
        if settings:  # They are changes to the defaults, as in `load_project`, and not to the demo's recipe.
            defaults = flattened(Params().model_dump(mode="json"))
            self.set({key: defaults[key] for key in PRESETS["demo"]} | settings)

    @classmethod
    def at(cls, root):
        """One that is there already."""
        workspace = cls.__new__(cls)
        workspace.root, workspace.raw = root, root / "data/raw"
        return workspace

    def copy(self, root):
        return self.at(shutil.copytree(self.root, root))

    def set(self, settings):
        set_params(self.root / "params.yaml", settings)

    def start(self, *command):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL}
        return subprocess.Popen(command, cwd=self.root, env=environment, text=True, start_new_session=True, **pipes)

    def run(self, *command, fails=False):
        process = self.start(*command)
        output = process.communicate(timeout=900)[0]
        assert bool(process.returncode) == fails, output
        assert "Traceback" not in output, output
        return output

    def dvc(self, *arguments, fails=False):
        return self.run("dvc", *arguments, fails=fails)

    def commit(self):
        self.run("git", "add", "--all")
        self.run("git", "commit", "--message", "A baseline")

    def held(self):
        """How often the store holds each latent and each text."""
        store = Store(self.root / "data/store")
        return Counter(store.latents.keys()), Counter(store.text.keys())

    def run_stages(self, *names):
        """Their scripts, in this process: without DVC, and without each importing torch again."""
        with chdir(self.root), redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()):
            for name in names:
                runpy.run_module(f"stages.{name}", run_name="__main__")
        return output.getvalue()

    def newly_encoded(self, *arguments):
        """The numbers of latents and texts that a DVC command adds to the store, or else the stages up to `extract`."""
        before = self.held()
        if arguments:
            self.dvc(*arguments)
        else:
            self.run_stages("prepare", "scan", "curate", "caption", "plan", "extract")
        return tuple((now - then).total() for now, then in zip(self.held(), before, strict=True))

    def logged_steps(self):
        with suppress(FileNotFoundError):
            return max(0, (self.root / "outputs/train/log.csv").read_text().count("\n") - 1)
        return 0

    def saved_steps(self):
        return sorted(int(each.name[5:]) for each in self.root.glob("data/store/runs/*/step-*"))

    def trained_files(self):
        folder = self.root / "outputs/train"
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}

    def table(self, name):
        return pd.read_parquet(self.root / f"data/{name}.parquet")

    def json(self, path):
        return json.loads((self.root / path).read_text())


def stages_run(output):
    return {line.split("'")[1] for line in output.splitlines() if line.startswith("Running stage")}
