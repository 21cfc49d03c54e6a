"""Find a run by its key, bring it to `train.steps`, and hand over its weights and log."""

import shutil
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pandas as pd

from pipeline_lib.checkpoint.folders import LOG, LORA_FOLDER, Checkpoint, Checkpoints
from pipeline_lib.checkpoint.init_from import InitSource
from pipeline_lib.checkpoint.reader import SavedState
from pipeline_lib.checkpoint.weights import write_weights
from pipeline_lib.config.plugins import most_processes
from pipeline_lib.config.schema import BUILTIN
from pipeline_lib.console import pluralize, say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.extraction.jobs import caption_keys
from pipeline_lib.extraction.repair import with_repairs
from pipeline_lib.fileio import atomic, locked, write_text
from pipeline_lib.inference.prompts import VideoRequest
from pipeline_lib.inference.videos import VideoGenerator
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.parallel.launcher import claim_workers
from pipeline_lib.project import Project
from pipeline_lib.tables import data_summary, usable_rows
from pipeline_lib.training.job import DIVERGENCE_FIX, TrainingJob
from pipeline_lib.training.run_key import RunKey
from pipeline_lib.training.summary import write_progress
from pipeline_lib.training.trackers import watching
from pipeline_lib.training.trainer import run_steps
from pipeline_lib.training.validation import ValidationSet
from pipeline_lib.training.validation_videos import TrainingVideos, wanted

_DIVERGED_STEPS = 3


def train(
    project: Project,
    latents: pd.DataFrame,
    identity: ModelIdentity,
    folder: Path,
    code: str = "",
    progress: Path | None = None,
) -> None:
    """Writes `weights/` and `log.csv` in `folder`, and how it went in `progress`. `code` is kept in checkpoints."""
    rows, store = usable_rows(latents, "train"), project.store
    store.create()
    run_key = RunKey.of(project, rows, identity)
    key, held_out = run_key.key, ValidationSet(project, latents, identity)
    job = TrainingJob(
        project,
        identity,
        rows,
        held_out,
        caption_keys({""}, project, identity)[""],
        store.run_folder(key),
        (folder / LOG).absolute(),
        {
            "code": code,
            "base": identity.transformer,
            "settings": run_key.settings,
            "data": data_summary(latents),
            "identity": asdict(identity),
        },
    )
    with locked(store.lock_file(f"run-{key}"), f"Another process is training this same run ({key}); waiting for it."):
        with locked(job.workers_lock, "The workers of an earlier start of this run are saving; waiting for them."):
            is_new = not Checkpoints(job.run_folder).steps()
        if is_new and (difference := run_key.compared_with(store.runs)):
            say(difference)
        run_key.record(job.run_folder)
        last = with_repairs(project, latents, identity, lambda: _finish(job, wanted(project, latents)))
        _report_skips(pd.read_csv(last.folder / LOG))
        _report_best(job, last)
        _hand_over(last, folder)
        if progress:
            TrainingVideos(project, job.run_folder).decode_the_rest()
            write_progress(job, progress)


def _finish(job: TrainingJob, requests: list[VideoRequest]) -> Checkpoint:
    steps, origin, checkpoints = job.project.params.train.steps, job.project.origin, Checkpoints(job.run_folder)
    if resume := checkpoints.latest(at_most=steps):
        where = "This run is already at" if resume.step == steps else "Resuming from"
        say(f"{where} step {resume.step:,} of {steps:,}; a new train.run_tag would start afresh.")
        if resume.meta["code"] != job.labels["code"]:
            say("That checkpoint was written by another version of the code.")
        if resume.step == steps:
            return resume
    else:
        if later := checkpoints.steps():
            say(f"This run's earliest checkpoint, step {later[-1]:,}, is past train.steps, so it starts from step 0.")
        if origin:
            _announce_origin(job, origin)
    if job.evaluates:
        job.held_out.check_items()  # Later it would cost the steps since the last checkpoint.
    unmeasured = bool(resume and job.evaluates_at(resume.step) and resume.step not in job.scores.losses)
    samples = VideoGenerator(job.project, job.identity, requests) if requests else None
    if resume and samples and replace(job, samples=samples).samples_at(resume.step):
        unmeasured |= not TrainingVideos(job.project, job.run_folder).has(resume.step, samples)
    with watching(job := replace(job, resume=resume, unmeasured=unmeasured, samples=samples)):
        _launch(job)
    last = Checkpoint.read(checkpoints.folder_of(steps))
    if last is None:
        raise ReelmillError(f"{checkpoints.folder_of(steps)} was written but cannot be read. Run again.")
    return last


def _announce_origin(job: TrainingJob, origin: InitSource) -> None:
    checkpoint, lora = origin.checkpoint, job.project.params.train.adapter
    if checkpoint and not checkpoint.is_sound():
        raise ReelmillError(f"{origin.folder} (train.init_from) is damaged. Give another of its checkpoints.")
    say(f"Starting from {origin.lora_file or origin.folder}")
    for role in ("vae", "text_encoder") if checkpoint and not job.project.model.is_pretrained else ():
        key = f"model.scratch.{role}"
        if checkpoint and (was := checkpoint.meta["settings"].get(key, BUILTIN)) != job.labels["settings"][key]:
            say(f"That run's {key} was {was}. Its weights are of use only if this is the same model.")
    if origin.lora_file:
        say("Its strength is kept. It does not record its base model: check that it was made for model.name.")
    elif lora and not (checkpoint and "base" in checkpoint.meta):
        say(f"It does not record its base model or its alpha: check that it was trained at {lora.alpha:g}, as is set.")
    elif lora and checkpoint and checkpoint.meta["base"] != job.identity.transformer:
        say(f"That LoRA was trained on other weights than model.name's: {checkpoint.meta['settings']['model.name']}")


def _launch(job: TrainingJob) -> None:
    params = job.project.params
    batches, sp_size = params.train.batches_per_step, params.runtime.sp_size
    with claim_workers(
        params.runtime, job.project.store, most_processes(params, batches * sp_size), sp_size
    ) as launcher:
        say(f"On {launcher.description}; checkpoints and a log per rank are in {job.run_folder}")
        write_text(job.run_folder / "logs/setup.txt", launcher.description)
        if job.samples:
            say(f"Every {pluralize(params.runtime.sample_every or 0, 'step')}, samples go to its folder samples/")
        if every := params.runtime.export_every:
            say(f"Every {pluralize(every, 'step')}, a ready LoRA goes to {job.run_folder / LORA_FOLDER}")
        groups = launcher.size // sp_size
        if groups == batches and launcher.size + sp_size <= launcher.gpus:
            say("A higher train.batches_per_step would let more GPUs share a step.")
        if idle := -batches % groups:
            say(
                f"{pluralize(idle, 'turn')} of each step's {batches + idle} will be idle, because "
                "train.batches_per_step "
                f"is {batches}, and not a multiple of the {groups} that run at once."
            )
        stops = [each for each in launcher.run(run_steps, [job] * launcher.size) if each]
    if stops:  # A wish to stop goes before a repair.
        raise max(stops, key=lambda each: isinstance(each, KeyboardInterrupt))


def _hand_over(checkpoint: Checkpoint, folder: Path) -> None:
    saved = SavedState.open(checkpoint.folder, checkpoint)
    with atomic(folder / "weights") as weights:
        for kind, tensors in {"raw": saved.raw, "ema": saved.ema}.items():
            write_weights(tensors.shapes, tensors.fill, weights / kind)
    with atomic(folder / LOG) as log:
        shutil.copyfile(checkpoint.folder / LOG, log)


def _report_best(job: TrainingJob, last: Checkpoint) -> None:
    scores = job.scores
    if (best := scores.best_of(Checkpoints(job.run_folder).steps(at_most=last.step))) and best != last.step:
        message = (
            f"The validation loss was lowest at step {best:,} ({scores.losses[best]:.4f}), whose checkpoint is kept"
        )
        say(f"{message}; `reelmill export {job.run_folder.name} --step {best}` exports it.")


def _report_skips(log: pd.DataFrame) -> None:
    """Steps that are not applied leave the weights finite, so a run that has diverged would look well."""
    lost = ~np.isfinite(log["loss"])
    if len(log) > 1 and lost.tail(_DIVERGED_STEPS).all():
        raise ReelmillError(f"training diverged: the loss of its last steps is not finite. {DIVERGENCE_FIX}")
    skipped = int((~np.isfinite(log["grad_norm"])).sum())
    if skipped == len(log):
        raise ReelmillError(
            "every step was skipped for a loss or gradient that is not finite, so nothing was trained. "
            "Raise train.steps or, under fp16, lower train.loss_scale."
        )
    if skipped:
        say(f"{skipped:,} of the steps were skipped for a loss or gradient that is not finite; see log.csv.")
