"""Measure the base and the trained model on held-out clips, and sample from the trained one."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from pipeline_lib.checkpoint.weights import chosen_weights
from pipeline_lib.conditioning.masks import IDENTITY
from pipeline_lib.config.plugins import most_processes
from pipeline_lib.config.schema import DEMO
from pipeline_lib.console import pluralize, say
from pipeline_lib.evaluation.demo_scores import continues_image, follows_caption
from pipeline_lib.evaluation.worker import EvaluationJob, evaluate_share
from pipeline_lib.extraction.repair import with_repairs
from pipeline_lib.fileio import write_json
from pipeline_lib.inference.prompts import VideoRequest, requests_for, spread
from pipeline_lib.inference.videos import VideoGenerator
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.parallel.launcher import claim_workers
from pipeline_lib.parallel.plugins import inference_plugin
from pipeline_lib.project import Project
from pipeline_lib.tables import bucket_names, write_csv
from pipeline_lib.training.validation import ValidationSet

_SET_DIGITS = 5  # hexadecimal, of the number that stands for the validation set in the metrics


def evaluate(project: Project, latents: pd.DataFrame, identity: ModelIdentity, weights: Path, folder: Path) -> None:
    weights, held_out = chosen_weights(weights, project.params.export), ValidationSet(project, latents, identity)
    requests = requests_for(project, latents)
    twins = {each: replace(each, folder="base") for each in spread(requests, project.params.evaluate.base_samples)}
    measure = partial(_measure, project, identity, held_out, [*twins.values()], requests, weights, folder)
    base, trained = with_repairs(project, latents, identity, measure)

    rows = held_out.rows
    losses = pd.DataFrame(columns=["sigma", "base", "trained"])
    if len(rows):
        losses = pd.DataFrame({"sigma": held_out.sigmas, "base": base.mean(0), "trained": trained.mean(0)})
    means = [float(losses[name].mean()) if len(rows) else None for name in ("base", "trained")]
    is_demo = (latents["source"] == DEMO).all()
    followed = follows_caption(requests, folder) if is_demo else None
    continued = continues_image(requests, folder, project.source_folder(DEMO)) if is_demo else None
    summary = {
        "weights": weights.name,
        "held_out_samples": len(rows),
        "mask": held_out.mask,
        "measured_on": held_out.key,
        "val_set": int(held_out.set_key[:_SET_DIGITS], 16) if len(rows) else None,
        "base_loss": means[0],
        "val_loss": means[1],
    }
    summary |= {"follows_caption": followed, "continues_image": continued}
    entries = [each.entry | ({"base": twins[each].files["mp4"]} if each in twins else {}) for each in requests]
    write_json(folder / "summary.json", summary | {"samples": entries})
    each = pd.DataFrame({"bucket": bucket_names(rows), "base": base.mean(1), "trained": trained.mean(1)})
    write_csv(folder / "loss_by_bucket.csv", each.groupby("bucket", as_index=False).mean())
    write_csv(folder / "loss_by_noise.csv", losses)

    if len(rows):
        mask = f", with the mask {held_out.mask}" * (held_out.mask != IDENTITY)
        say(
            f"Validation loss on {pluralize(len(rows), 'sample')}{mask}: {means[0]:.4f} before, {means[1]:.4f} "
            "after training"
        )
    else:
        say("No held-out sample, so no validation loss. It needs two usable videos and a higher curate.holdout.")
    if followed:
        say("Colour follows the caption in {colour:.0%} of samples, direction in {direction:.0%}".format(**followed))
    if continued:
        say(
            "Of {clips} held-out first frames, {place:.0%} go on in the right place and {colour:.0%} in the right "
            "colour".format(**continued)
        )
    say(f"{pluralize(len(requests), 'sample')} in {folder / 'samples'}")


def _measure(
    project: Project,
    identity: ModelIdentity,
    held_out: ValidationSet,
    of_base: list[VideoRequest],
    requests: list[VideoRequest],
    weights: Path,
    folder: Path,
) -> np.ndarray:
    """Writes the samples, and returns the losses [base or trained, rows, levels]."""
    samples, base = VideoGenerator(project, identity, requests), VideoGenerator(project, identity, of_base)
    (folder / "samples").mkdir(parents=True, exist_ok=True)
    shares = max(1, len(held_out.passes), len(samples.batches))
    runtime = project.params.runtime
    most = sys.maxsize if runtime.plugin == "fsdp2" else most_processes(project.params, shares)
    with claim_workers(runtime, project.store, most) as launcher:
        say(f"Evaluating on {launcher.description}")
        plugin = inference_plugin(project.params, project.model.spec, launcher.size, launcher.device_bytes)
        job = EvaluationJob(project, identity, held_out, base, samples, weights.absolute(), folder.absolute(), plugin)
        losses = np.sum(launcher.run(evaluate_share, [job] * launcher.size), axis=0)
    samples.finish(folder)
    return np.asarray(losses)
