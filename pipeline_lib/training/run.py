"""Find a run by its key, launch the workers that bring it to `train.steps`, and write its final weights and log."""

import io
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pipeline_lib.checkpoint.folders import LOG, LORA_FOLDER, Checkpoint, Checkpoints
from pipeline_lib.checkpoint.init_from import InitSource
from pipeline_lib.checkpoint.lineage import Lineage, read_record
from pipeline_lib.checkpoint.step_log import PARTS_FOLDER, read_log
from pipeline_lib.checkpoint.weights import SavedState, write_weights
from pipeline_lib.config.plugins import most_processes
from pipeline_lib.config.schema import BUILTIN
from pipeline_lib.console import pluralize, printable, say, warn
from pipeline_lib.errors import ReelmillError
from pipeline_lib.extraction.cache_keys import CacheKeys
from pipeline_lib.extraction.reader import CacheReader
from pipeline_lib.extraction.repair import cache_prompts, with_repairs
from pipeline_lib.fileio import atomic, locked, write_text
from pipeline_lib.inference.prompts import automatic_settings
from pipeline_lib.inference.videos import VideoGenerator
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.parallel.launcher import claim_workers
from pipeline_lib.project import Project
from pipeline_lib.tables import LazyTable, Rows, data_summary, lazy, usable_rows
from pipeline_lib.training.data import TrainingSamples
from pipeline_lib.training.job import DIVERGENCE_FIX, TrainingJob
from pipeline_lib.training.run_key import RunKey
from pipeline_lib.training.summary import write_progress
from pipeline_lib.training.trackers import tracking
from pipeline_lib.training.trained_files import record_files, trained_before
from pipeline_lib.training.trainer import run_steps
from pipeline_lib.training.validation import ValidationSet
from pipeline_lib.training.validation_videos import ValidationVideos, videos_during_training

_DIVERGED_STEPS = 3


def train(
    project: Project,
    latents: Rows,
    identity: ModelIdentity,
    folder: Path,
    code: str = "",
    progress: Path | None = None,
) -> None:
    """Writes `weights/` and `log.csv` in `folder`, and how it went in `progress`. `code` is kept in checkpoints."""
    store = project.store
    store.create()
    latents = lazy(latents)
    rows = usable_rows(latents, "train")
    run_key = RunKey.of(project, rows, identity)
    key = run_key.key
    job = _make_job(project, latents, rows, identity, run_key, folder, code)
    with locked(store.lock_file(f"run-{key}"), f"Another process is training this same run ({key}); waiting for it."):
        with locked(job.workers_lock, "The workers of an earlier start of this run are saving; waiting for them."):
            is_new = not Checkpoints(job.run_folder).steps()
        _record_start(job, rows, run_key, is_new, automatic_settings(project.params, project.model.spec, latents))
        last = with_repairs(project, latents, identity, lambda: _train_to_the_end(project, job))
        log = read_log(last)
        if not log.is_intact:
            warn(f"files in {job.run_folder / PARTS_FOLDER} are damaged or gone, so log.csv lacks their steps.")
        _report_skips(pd.read_csv(io.StringIO(log.text)))
        _report_best(job, last)
        _write_final_weights(last, folder)
        write_text(folder / LOG, log.text)
        if progress:
            for run_folder, _ in Lineage.of(job.run_folder).parts:
                ValidationVideos(job.params, job.model, run_folder).decode_the_rest()
            write_progress(job, rows, progress)


def _make_job(
    project: Project,
    latents: LazyTable,
    rows: LazyTable,
    identity: ModelIdentity,
    run_key: RunKey,
    folder: Path,
    code: str,
) -> TrainingJob:
    params = project.params
    cache = CacheReader(project.store, CacheKeys(params, project.model.spec, identity))
    requests = videos_during_training(params, project.model.spec, latents)
    return TrainingJob(
        params=params,
        model=project.model,
        identity=identity,
        cache=cache,
        samples=TrainingSamples.of(rows, cache, params),
        validation=ValidationSet(latents, cache, params),
        run_folder=project.store.run_folder(run_key.key),
        log_file=(folder / LOG).absolute(),
        labels={
            "code": code,
            "base": identity["transformer"],
            "commit": project.model.commit,
            "settings": run_key.settings,
            "data": data_summary(latents),
            "identity": identity.as_dict(),
        },
        loss_code=project.loss_code,
        init_from=project.init_from,
        videos=VideoGenerator(requests, cache, params) if requests else None,
    )


def _record_start(job: TrainingJob, rows: LazyTable, run_key: RunKey, is_new: bool, automatic: dict[str, Any]) -> None:
    """Write what later runs and commands read of this one, and say why a new run does not resume an earlier one."""
    instead_of = read_record(job.run_folder).get("instead_of")
    continues = None
    if job.continues:
        continues = {"run": job.continues.folder.parent.name, "step": job.first_step}
        if is_new:
            job.history.inherit(job.continues.folder.parent, job.first_step)
    if is_new and (earlier := run_key.nearest_run(job.run_folder.parent)):
        start = f"again from step {job.first_step:,} (train.init_from)" if job.first_step else "afresh"
        say(f"Starting {start}, {earlier.explain_restart(rows)}")
        instead_of = earlier.folder.name
    run_key.record(job.run_folder, continues=continues, instead_of=instead_of, automatic=automatic)
    record_files(job.run_folder, rows)
    earlier_runs = [folder for folder, _ in Lineage.of(job.run_folder).parts[:-1]]
    if seen := trained_before(earlier_runs, job.validation.rows):
        names = ", ".join(map(printable, seen[:8]))
        warn(f"earlier steps trained on files that are now for validation, so its loss will look too good: {names}")


def _train_to_the_end(project: Project, job: TrainingJob) -> Checkpoint:
    steps = job.params.train.steps
    checkpoints = Checkpoints(job.run_folder)
    if resume := checkpoints.latest(at_most=steps):
        where = "This run is already at" if resume.step == steps else "Resuming from"
        say(f"{where} step {resume.step:,} of {steps:,}; a new train.run_tag would start afresh.")
        if resume.meta["code"] != job.labels["code"]:
            say("That checkpoint was written by another version of the code.")
        if resume.step == steps:
            return resume
    else:
        if later := checkpoints.steps():
            cause = f"This run's earliest checkpoint, step {later[-1]:,}, is past train.steps"
            say(f"{cause}, so it starts from step {job.first_step:,}.")
        if job.init_from:
            _announce_init_from(job, job.init_from)
    if (start := resume or job.continues) and not read_log(start).is_intact:
        warn(f"files in {start.folder.parent / PARTS_FOLDER} are damaged or gone, so log.csv will lack their steps.")
    if job.validates:
        job.validation.check_items()  # Later it would cost the steps since the last checkpoint.
    if job.videos:
        cache_prompts(project, job.identity, job.videos.prompts)

    job = replace(
        job, resume=resume, resumes_unvalidated=_lacks_validation(job, resume.step if resume else job.first_step)
    )
    with tracking(job):
        _launch(job)
    last = Checkpoint.read(checkpoints.folder_of(steps))
    if last is None:
        raise ReelmillError(f"{checkpoints.folder_of(steps)} was written but cannot be read. Run again.")
    return last


def _lacks_validation(job: TrainingJob, step: int) -> bool:
    if job.validates_at(step) and step not in job.history.losses:
        return True
    if job.videos and job.generates_at(step):
        return not ValidationVideos(job.params, job.model, job.run_folder).has(step, job.videos)
    return False


def _announce_init_from(job: TrainingJob, source: InitSource) -> None:
    checkpoint = source.checkpoint
    lora = job.params.train.adapter
    if checkpoint and not checkpoint.is_sound():
        raise ReelmillError(f"{source.folder} (train.init_from) is damaged. Give another of its checkpoints.")
    if job.first_step:
        say(f"Continuing from step {job.first_step:,} of {job.params.train.steps:,}: {source.folder}")
    else:
        say(f"Starting from {source.lora_file or source.folder}")
    if checkpoint and not job.model.is_pretrained:
        for key in ("model.scratch.vae", "model.scratch.text_encoder"):
            if (was := checkpoint.meta["settings"].get(key, BUILTIN)) != job.labels["settings"][key]:
                say(f"That run's {key} was {was}. Its weights are of use only if this is the same model.")
    if source.lora_file:
        say("Its strength is kept. It does not record its base model: check that it was made for model.name.")
    elif lora and not (checkpoint and "base" in checkpoint.meta):
        say(f"It does not record its base model or its alpha: check that it was trained at {lora.alpha:g}, as is set.")
    elif lora and checkpoint and checkpoint.meta["base"] != job.identity["transformer"]:
        say(f"That LoRA was trained on other weights than model.name's: {checkpoint.meta['settings']['model.name']}")


def _launch(job: TrainingJob) -> None:
    runtime = job.params.runtime
    batches = job.params.train.batches_per_step
    most = most_processes(job.params, batches * runtime.sp_size)
    with claim_workers(runtime, job.cache.store, most, runtime.sp_size) as launcher:
        say(f"On {launcher.description}; checkpoints and logs are in {job.run_folder}")
        write_text(job.run_folder / "logs/setup.txt", launcher.description)
        if job.videos:
            say(f"Every {pluralize(runtime.sample_every or 0, 'step')}, validation videos go to its folder samples/")
        if every := runtime.export_every:
            say(f"Every {pluralize(every, 'step')}, a LoRA snapshot goes to {job.run_folder / LORA_FOLDER}")
        dp_size = launcher.size // runtime.sp_size
        if dp_size == batches and launcher.size + runtime.sp_size <= launcher.gpus:
            say("A higher train.batches_per_step would let more GPUs share a step.")
        if idle := -batches % dp_size:
            say(
                f"{pluralize(idle, 'slot')} of each step's {batches + idle} will be idle, because "
                f"train.batches_per_step is {batches}, and not a multiple of the {dp_size} that run at once."
            )
        job.cache.store.prepare_for_ranks()
        stops = [each for each in launcher.run(run_steps, [job] * launcher.size) if each]
    if stops:  # A wish to stop goes before a repair.
        raise max(stops, key=lambda each: isinstance(each, KeyboardInterrupt))


def _write_final_weights(checkpoint: Checkpoint, folder: Path) -> None:
    saved = SavedState.open(checkpoint.folder, checkpoint)
    with atomic(folder / "weights") as weights:
        for kind, tensors in {"raw": saved.raw, "ema": saved.ema}.items():
            write_weights(tensors.shapes, tensors.fill, weights / kind)


def _report_best(job: TrainingJob, last: Checkpoint) -> None:
    best = job.history.best_of([step for step in Lineage.of(job.run_folder).exportable() if step <= last.step])
    if best and best != last.step:
        say(
            f"The validation loss was lowest at step {best:,} ({job.history.losses[best]:.4f}), whose weights are "
            f"kept; `reelmill export {job.run_folder.name} --step {best}` exports it."
        )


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
