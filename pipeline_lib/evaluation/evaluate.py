"""Measure the validation loss of the base and the trained model, generate videos with both, and score those."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pipeline_lib.checkpoint.weights import chosen_weights
from pipeline_lib.conditioning.masks import IDENTITY
from pipeline_lib.config.plugins import asks_for_fsdp2, inference_plugin, most_processes
from pipeline_lib.config.schema import DEMO
from pipeline_lib.console import pluralize, say
from pipeline_lib.evaluation.controls import write_controls
from pipeline_lib.evaluation.demo_scores import continues_image, follows_caption
from pipeline_lib.evaluation.quality import Generated, score_samples
from pipeline_lib.evaluation.worker import EvaluationJob, evaluate_share
from pipeline_lib.extraction.cache_keys import CacheKeys
from pipeline_lib.extraction.reader import CacheReader
from pipeline_lib.extraction.repair import cache_prompts, with_repairs
from pipeline_lib.fileio import write_json
from pipeline_lib.inference.prompts import requests_for, spread
from pipeline_lib.inference.videos import VideoGenerator
from pipeline_lib.metrics import describe_validation_files
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.parallel.launcher import claim_workers
from pipeline_lib.project import Project
from pipeline_lib.tables import Rows, bucket_names, lazy, write_csv
from pipeline_lib.training.validation import ValidationSet

_SET_DIGITS = 5  # hexadecimal, of the number that stands for the validation set in the metrics


def evaluate(
    project: Project,
    latents: Rows,
    identity: ModelIdentity,
    weights: Path,
    folder: Path,
    progress: Path | None = None,
) -> None:
    """`progress` is the folder that `train` was given. The videos in it are scored too."""
    params = project.params
    latents = lazy(latents)
    cache = CacheReader(project.store, CacheKeys(params, project.model.spec, identity))
    requests = requests_for(params, project.model.spec, latents)
    base_requests = {each: replace(each, folder="base") for each in spread(requests, params.evaluate.base_samples)}
    base_videos = list(base_requests.values())
    job = EvaluationJob(
        params=params,
        model=project.model,
        identity=identity,
        store=project.store,
        validation=ValidationSet(latents, cache, params),
        base_videos=VideoGenerator(base_videos, cache, params),
        trained_videos=VideoGenerator(requests, cache, params),
        weights=chosen_weights(weights, params.export).absolute(),
        folder=folder.absolute(),
        plugin="single",
    )
    base, trained, *with_other_controls = with_repairs(project, latents, identity, partial(_launch, project, job))

    summary: dict[str, Any] = {"weights": job.weights.name, "has_sound": project.model.spec.audio is not None}
    summary |= _write_losses(job.validation, base, trained, folder)
    summary["control"] = _control_summary(job.validation, trained, *with_other_controls)
    is_demo = latents.has("source", DEMO).all()
    summary["follows_caption"] = follows_caption(requests, folder) if is_demo else None
    summary["continues_image"] = continues_image(requests, folder, project.source_folder(DEMO)) if is_demo else None
    entries = {each: each.entry for each in requests}
    for request, of_base in base_requests.items():
        entries[request]["base"] = of_base.files["mp4"]
    for request, name in write_controls(project, job.trained_videos, folder).items():
        entries[request]["given"] = name
    _announce(summary)
    summary["quality"] = score_samples(project, latents, Generated(folder, job.trained_videos, base_videos, progress))
    write_json(folder / "summary.json", summary | {"samples": list(entries.values())})
    say(f"{pluralize(len(requests), 'generated video')} in {folder / 'samples'}")


def _launch(project: Project, job: EvaluationJob) -> np.ndarray:
    """Writes the videos, and returns the losses as `evaluate_share` does."""
    params = job.params
    cache_prompts(project, job.identity, job.trained_videos.prompts)
    (job.folder / "samples").mkdir(parents=True, exist_ok=True)
    shares = max(1, *map(len, job.validation.passes.values()), len(job.trained_videos.batches))
    most = sys.maxsize if asks_for_fsdp2(params) else most_processes(params, shares)
    with claim_workers(params.runtime, job.store, most) as launcher:
        say(f"Evaluating on {launcher.description}")
        plugin = inference_plugin(params, job.model.spec.block_weights, launcher.size, launcher.device_bytes)
        job.store.prepare_for_ranks()
        losses = np.sum(launcher.run(evaluate_share, [replace(job, plugin=plugin)] * launcher.size), axis=0)
    job.trained_videos.write_overview(job.folder)
    return np.asarray(losses)


def _write_losses(validation: ValidationSet, base: np.ndarray, trained: np.ndarray, folder: Path) -> dict[str, Any]:
    """By bucket and by noise level. Returns their summary."""
    rows = validation.rows
    parts = {
        "base_parts": validation.parts(base) if len(rows) else {},
        "val_parts": validation.parts(trained) if len(rows) else {},
    }
    base, trained = base[0], trained[0]  # the video's
    by_sample = pd.DataFrame({"bucket": bucket_names(rows), "base": base.mean(1), "trained": trained.mean(1)})
    write_csv(folder / "loss_by_bucket.csv", by_sample.groupby("bucket", as_index=False).mean())
    by_clip = by_sample.assign(clip_id=rows["clip_id"].array).groupby("clip_id", as_index=False)
    write_csv(folder / "loss_by_clip.csv", by_clip.agg(base=("base", "mean"), loss=("trained", "mean")))
    by_noise = pd.DataFrame(columns=["sigma", "base", "trained"])
    if len(rows):
        by_noise = pd.DataFrame({"sigma": validation.sigmas, "base": base.mean(0), "trained": trained.mean(0)})
    write_csv(folder / "loss_by_noise.csv", by_noise)
    return {
        "held_out_samples": len(rows),
        "held_out_files": sorted(rows.drop_duplicates("sha256")["path"]),
        "mask": validation.mask,
        "measured_on": validation.key,
        "val_set": int(validation.set_key[:_SET_DIGITS], 16) if len(rows) else None,
        "base_loss": float(by_noise["base"].mean()) if len(rows) else None,
        "val_loss": float(by_noise["trained"].mean()) if len(rows) else None,
        **parts,
    }


def _control_summary(
    validation: ValidationSet, own: np.ndarray, other: np.ndarray | None = None
) -> dict[str, Any] | None:
    """A model that follows its control has a lower loss with each clip's own than with another clip's."""
    if other is None:
        return None
    rows = list(validation.partners)
    losses = {"own_loss": float(own[0, rows].mean()), "other_loss": float(other[0, rows].mean())}
    own_is_lower = int((own[0, rows].mean(1) < other[0, rows].mean(1)).sum())
    return {"kind": validation.control, "samples": len(rows), "own_is_lower": own_is_lower} | losses


def _announce(summary: dict[str, Any]) -> None:
    if summary["held_out_samples"]:
        subject = f"Validation loss on {pluralize(summary['held_out_samples'], 'sample')}"
        if summary["mask"] != IDENTITY:
            subject += f", with the mask {summary['mask']}"
        say(f"{subject}: {summary['base_loss']:.4f} before, {summary['val_loss']:.4f} after training")
        for name, loss in summary["val_parts"].items():
            say(f"  {name}: {summary['base_parts'][name]:.4f} before, {loss:.4f} after")
        if control := summary["control"]:
            say(
                f"With each clip's own control ({control['kind']}) it is {control['own_loss']:.4f}, and with another "
                f"clip's {control['other_loss']:.4f}. It is lower for {control['own_is_lower']} of {control['samples']}"
            )
        say(describe_validation_files(summary["held_out_files"]))
    else:
        say("No validation sample, so no validation loss. It needs two usable videos and a higher curate.holdout.")
    if followed := summary["follows_caption"]:
        say(
            f"Colour follows the caption in {followed['colour']:.0%} of videos, direction in "
            f"{followed['direction']:.0%}, and shape in {followed['shape']:.0%}"
        )
    if continued := summary["continues_image"]:
        say(
            f"Of {continued['clips']} first frames from the validation split, {continued['place']:.0%} go on in the "
            f"right place and {continued['colour']:.0%} in the right colour"
        )
