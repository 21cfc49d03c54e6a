"""Find a run by its key, bring it to `train.steps`, and hand over its weights and log."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pandas as pd

from pipeline_lib.console import say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.extraction.jobs import caption_keys
from pipeline_lib.fileio import atomic, locked
from pipeline_lib.hashing import digest
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.project import Project
from pipeline_lib.tables import usable_rows
from pipeline_lib.training.checkpoints import Checkpoints
from pipeline_lib.training.job import DIVERGENCE_FIX, TrainingJob

RECIPE = 1  # Raise it when a change to the code would train another model from the same params.
_DIVERGED_STEPS = 3
_KEYED_COLUMNS = ("sample_id", "latent_key", "resolution", "aspect", "batch_size", "keep_prob")


def run_key(project: Project, rows: pd.DataFrame, identity: ModelIdentity) -> str:
    """Covers all that shapes training, but no path, nothing in `runtime`, and the steps only if it must."""
    train = project.params.train
    unused = set()
    if train.schedule.name == "constant":
        unused.add("steps")
    if train.method != "lora":
        unused.add("lora")
    samples = hashlib.sha256()
    for *fields, text_keys in zip(*(rows[name].tolist() for name in (*_KEYED_COLUMNS, "text_keys")), strict=True):
        samples.update(repr((*fields, *text_keys)).encode())
    # A key that is added later must be left out at the value that trains as before, or runs would restart.
    settings = train.model_dump(exclude=unused | {"masks"})  # `identity` alone is 1, whatever it says.
    settings["timesteps"]["shift"] = project.timestep_shift
    return digest("run", RECIPE, samples.hexdigest(), identity.transformer, project.params.seed, settings)


def train(project: Project, latents: pd.DataFrame, identity: ModelIdentity, folder: Path, code: str = "") -> None:
    """Writes `weights/` and `log.csv` in `folder`. `code` is a hash of the code, kept in checkpoints."""
    rows, steps, store = usable_rows(latents, "train"), project.params.train.steps, project.store
    key = run_key(project, rows, identity)
    run_folder = store.run_folder(key)
    checkpoints = Checkpoints(run_folder)
    store.create()
    with locked(store.lock_file(f"run-{key}"), f"Another process is training this same run ({key}); waiting for it."):
        resume = checkpoints.latest(at_most=steps)
        if resume:
            where = "This run is already at" if resume.step == steps else "Resuming from"
            say(f"{where} step {resume.step:,} of {steps:,}; a new train.run_tag would start afresh.")
            if resume.meta["code"] != code:
                say("That checkpoint was written by another version of the code.")
        if resume is None or resume.step < steps:
            empty_text_key = caption_keys({""}, project, identity)[""]
            log_file = (folder / "log.csv").absolute()
            _launch(TrainingJob(project, identity, rows, empty_text_key, run_folder, resume, log_file, code))
        _report_skips(pd.read_csv(checkpoints.folder_of(steps) / "log.csv"))
        _hand_over(checkpoints.folder_of(steps), folder)


def _launch(job: TrainingJob) -> None:
    # A finished run needs no torch.
    import torch

    from pipeline_lib.parallel.devices import claim_devices, describe
    from pipeline_lib.parallel.launch import launch
    from pipeline_lib.parallel.plugins import most_processes
    from pipeline_lib.training.loop import run_steps

    params = job.project.params
    most = most_processes(params.runtime.plugin, params.train.batches_per_step)
    with claim_devices(params.runtime.processes, most) as devices:
        say(f"On {describe(devices)}; checkpoints and a log per rank are in {job.run_folder}")
        if len(devices) == params.train.batches_per_step < torch.cuda.device_count():
            say("A higher train.batches_per_step would let more GPUs share a step.")
        if not all(launch(run_steps, [job] * len(devices), devices)):
            raise KeyboardInterrupt


def _hand_over(checkpoint: Path, folder: Path) -> None:
    with atomic(folder / "weights") as weights:
        for kind in ("raw", "ema"):
            if (checkpoint / kind).is_dir():
                shutil.copytree(checkpoint / kind, weights / kind)
    with atomic(folder / "log.csv") as log:
        shutil.copyfile(checkpoint / "log.csv", log)


def _report_skips(log: pd.DataFrame) -> None:
    """Steps that are not applied leave the weights finite, so a run that has diverged would look well."""
    lost = ~np.isfinite(log["loss"])
    if len(log) > 1 and lost.tail(_DIVERGED_STEPS).all():
        raise ReelmillError(f"training diverged: the loss of its last steps is not finite. {DIVERGENCE_FIX}")
    if skipped := int((~np.isfinite(log["grad_norm"])).sum()):
        say(f"{skipped:,} of the steps were skipped for a loss or gradient that is not finite; see log.csv.")
