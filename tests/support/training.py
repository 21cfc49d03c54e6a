"""Training runs through the library, and how to compare them."""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from pipeline_lib.checkpoint.folders import Checkpoint
from pipeline_lib.conditioning.masks import ALIASES
from pipeline_lib.config.schema import Masks
from pipeline_lib.evaluation.evaluate import evaluate
from pipeline_lib.export import export
from pipeline_lib.extraction.cache_keys import CacheKeys
from pipeline_lib.extraction.extract import extract
from pipeline_lib.extraction.reader import CacheReader
from pipeline_lib.fileio import read_json
from pipeline_lib.inference.videos import VideoGenerator
from pipeline_lib.media.read import read_window
from pipeline_lib.models.inputs import ModelInputs, TextEmbedding
from pipeline_lib.models.optimizations.policy import ON_DEVICE
from pipeline_lib.models.precision import CPU
from pipeline_lib.models.registry import open_family
from pipeline_lib.models.spec import PROMPT_EMBEDS
from pipeline_lib.parallel.worker import ParallelDims
from pipeline_lib.sampling.steps import Position
from pipeline_lib.tables import usable_rows
from pipeline_lib.training.data import StepLoader, TrainingSamples
from pipeline_lib.training.model_setup import load_denoiser, parallelize_for_training, process_groups
from pipeline_lib.training.run import train
from pipeline_lib.window import Window
from tests.support.footage import add_clip, add_extra_inputs, add_mixed_footage
from tests.support.projects import load_project, planned_samples

LORA = {"train.method": "lora", "train.lora.rank": 4, "train.lora.alpha": 6}
METHODS = {"argnames": "method", "argvalues": [{}, LORA], "ids": ["full", "lora"]}
# Adam turns the rounding of a gradient near `eps` into a good part of a step. At 1e-8 a rare weight passes 1e-4.
STEADY = {"train.optimizer.eps": 1e-6}
CAPTIONS = ["A  cafÃ©\n &amp; a cat ", "too long " * 99, "a cat"]
EVERY_MASK = {"train.masks": {name: 0.06 for name in Masks.model_fields if name not in (*ALIASES, "identity")}}
_numbers = count()


def on(plugin, processes, sp_size=1):
    return {"runtime.plugin": plugin, "runtime.processes": processes, "runtime.sp_size": sp_size}


def without_kernels():
    return torch.compiler.set_stance(force_backend="aot_eager")


@dataclass
class Bench:
    """Extracted footage, on which each test trains runs of its own."""

    root: Path
    model: Path
    latents: pd.DataFrame
    identity: object
    settings: dict = field(default_factory=dict)

    @classmethod
    def of_variant(cls, root, zoo, name, settings):
        """Clips of two shapes and lengths, and a still. For LTX-2, the first two of each shape have sound."""
        raw, is_ltx = root / "data/raw", name.startswith("ltx")
        for seed in range(3):
            has_sound = is_ltx and seed < 2
            add_clip(raw, f"wide-{seed}.mp4", seed, frames=17, size=(64, 96), caption=CAPTIONS[seed], sound=has_sound)
            add_clip(raw, f"tall-{seed}.mp4", 3 + seed, frames=9, size=(96, 64), sound=has_sound)
        add_clip(raw, "still.png", 6, size=(64, 96))
        add_extra_inputs(raw, settings)
        side = 79 if name == "wan2.2-5b" or is_ltx else 40
        table = [{"resolution": side, "frames": frames, "batch_size": 2} for frames in (17, 9, 1)]
        small = {"buckets.table": table, "buckets.aspect_ratios": ["3:2", "2:3"], "train.steps": 3}
        small |= {"evaluate.samples_per_prompt": 1, "evaluate.clips_per_mask": 1, "evaluate.steps": 4}
        project = load_project(root, settings := small | zoo.settings(name) | settings)
        return cls(root, Path(project.params.model.name), *extract(project, planned_samples(project)), settings)

    @classmethod
    def make(cls, root, model):
        add_mixed_footage(root / "data/raw")
        project = load_project(root, {"model.name": model})
        return cls(root, model, *extract(project, planned_samples(project)))

    def copy(self, root):
        return replace(self, root=shutil.copytree(self.root, root))

    def project(self, settings):
        return load_project(self.root, {"model.name": self.model} | STEADY | self.settings | settings)

    def extract(self, settings):
        project = self.project(settings)
        return extract(project, planned_samples(project))[0]

    def folder(self):
        return self.root.parent / f"out-{next(_numbers)}"

    def forget(self):
        shutil.rmtree(self.root / "data/store/runs", ignore_errors=True)

    def train(self, settings, latents=None, fresh=True):
        if fresh:
            self.forget()
        folder = self.folder()
        train(self.project(settings), self.latents if latents is None else latents, self.identity, folder)
        return folder

    def evaluate(self, settings, trained, latents=None):
        folder, latents = self.folder(), self.latents if latents is None else latents
        evaluate(self.project(settings), latents, self.identity, trained / "weights", folder)
        return folder

    def export(self, settings, trained):
        export(self.project(settings), self.identity, trained / "weights", folder := self.folder(), self.latents)
        return folder

    def samples(self, settings, trained):
        """What `evaluate` generates, before it is decoded: request -> latents."""
        generated, write = {}, VideoGenerator.write
        with patch.object(VideoGenerator, "write", lambda *given: generated.update(given[1]) or write(*given)):
            self.evaluate(settings, trained)
        return generated

    def frames(self, row):
        return read_window(self.root / "data/raw" / row.path, Window.of(row) if hasattr(row, "unit") else row.window)

    def checkpoints(self):
        return sorted(self.root.glob("data/store/runs/*/step-*[0-9]"))

    def saved_steps(self):
        return [int(each.name[5:]) for each in self.checkpoints()]

    def scores(self):
        files = self.root.glob("data/store/runs/*/held_out.json")
        return {
            int(step): loss
            for file in files
            for each in read_json(file)["losses"].values()
            for step, loss in each.items()
        }

    def lose_last_checkpoint(self):
        shutil.rmtree(self.checkpoints()[-1])

    def meta(self, checkpoint=None):
        return Checkpoint.read(checkpoint or self.checkpoints()[-1]).meta

    def cache(self, settings):
        project = self.project(settings)
        return CacheReader(project.store, CacheKeys(project.params, project.model.spec, self.identity))

    def steps(self, settings, number):
        rows, params = usable_rows(self.latents, "train"), self.project(settings).params
        cache = self.cache(settings)
        return StepLoader(TrainingSamples.of(rows, cache, params), cache, params, ParallelDims(), CPU).steps(
            Position(), number
        )


def text_of(batch):
    return batch.text[PROMPT_EMBEDS].padded().values


def wan_inputs(latents, timestep, text):
    lengths = torch.full([len(text)], text.shape[1])
    return ModelInputs(latents=latents, timestep=timestep, text={PROMPT_EMBEDS: TextEmbedding(text, lengths)})


def stock_arguments(inputs):
    """Those of diffusers' Wan transformer."""
    return inputs.latents, inputs.timestep, inputs.text[PROMPT_EMBEDS].values


@contextmanager
def parallel_model(project, worker, plugin, placement=ON_DEVICE):
    """As the trainer sets one up."""
    with process_groups(worker, plugin, project.params.runtime.sp_size) as ulysses:
        denoiser = load_denoiser(open_family(project.model), project.params, worker, plugin, placement)
        yield parallelize_for_training(denoiser, project.params, plugin, worker.device, ulysses)


def weights_of(folder):
    return {
        kind.name: {name: each for file in kind.iterdir() for name, each in load_file(file).items()}
        for kind in (folder / "weights").iterdir()
    }


def log_of(folder):
    return pd.read_csv(folder / "log.csv")


def assert_same_run(first, second, tolerance=0.0):
    assert_close(weights_of(first), weights_of(second), atol=tolerance, rtol=0)
    logs = log_of(first).to_numpy(), log_of(second).to_numpy()
    assert_close(*logs, atol=tolerance, rtol=tolerance, equal_nan=True)
