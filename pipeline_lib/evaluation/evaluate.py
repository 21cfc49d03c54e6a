"""Measure the base and the trained model on held-out clips, and sample from the trained one."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pipeline_lib.config.schema import DEMO
from pipeline_lib.console import count, say
from pipeline_lib.dataset import demo
from pipeline_lib.evaluation.samples import Samples
from pipeline_lib.evaluation.share import EvaluationJob, evaluate_share
from pipeline_lib.extraction.repair import with_repairs
from pipeline_lib.fileio import write_json, write_text
from pipeline_lib.media.read import read_all
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.parallel.plugins import inference_plugin, most_processes
from pipeline_lib.parallel.team import claim_team
from pipeline_lib.project import Project
from pipeline_lib.training.held_out import HeldOut
from pipeline_lib.training.weights import chosen_weights


def evaluate(project: Project, latents: pd.DataFrame, identity: ModelIdentity, weights: Path, folder: Path) -> None:
    weights, held_out = chosen_weights(weights, project.params.export), HeldOut(project, latents)
    measure = partial(_measure, project, latents, identity, held_out, weights, folder)
    (base, trained), index = with_repairs(project, latents, identity, measure)

    rows = held_out.rows
    losses = pd.DataFrame(columns=["sigma", "base", "trained"])
    if len(rows):
        losses = pd.DataFrame({"sigma": held_out.sigmas, "base": base.mean(0), "trained": trained.mean(0)})
    means = [float(losses[name].mean()) if len(rows) else None for name in ("base", "trained")]
    followed = _judge_demo(index, folder) if (latents["source"] == DEMO).all() else None
    summary = {
        "weights": weights.name,
        "held_out_samples": len(rows),
        "base_loss": means[0],
        "val_loss": means[1],
    }
    write_json(folder / "summary.json", summary | {"follows_caption": followed, "samples": index})
    write_text(folder / "loss_by_noise.csv", losses.to_csv(index=False, float_format="%.6g", lineterminator="\n"))

    if len(rows):
        say(f"Held-out loss on {count(len(rows), 'sample')}: {means[0]:.4f} before, {means[1]:.4f} after training")
    else:
        say("No held-out sample, so no held-out loss. It needs two usable videos and a higher curate.holdout.")
    if followed:
        say("Colour follows the caption in {colour:.0%} of samples, direction in {direction:.0%}".format(**followed))
    say(f"{count(len(index), 'sample')} in {folder / 'samples'}")


def _measure(
    project: Project, latents: pd.DataFrame, identity: ModelIdentity, held_out: HeldOut, weights: Path, folder: Path
) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """The losses [base or trained, rows, levels], and the index of the samples."""
    samples = Samples(project, latents, identity)
    (folder / "samples").mkdir(parents=True, exist_ok=True)
    shares = max(1, len(held_out.passes), len(samples.batches))
    runtime = project.params.runtime
    most = sys.maxsize if runtime.plugin == "fsdp2" else most_processes(project.params, shares)
    with claim_team(runtime, project.store, most) as team:
        say(f"Evaluating on {team.description}")
        plugin = inference_plugin(project.params, project.model.spec, team.size, team.device_bytes)
        job = EvaluationJob(project, identity, held_out, samples, weights.absolute(), folder.absolute(), plugin)
        losses = np.sum(team.run(evaluate_share, [job] * team.size), axis=0)
    return losses, samples.finish(folder)


def _judge_demo(index: list[dict[str, Any]], folder: Path) -> dict[str, float] | None:
    """The share of the demo's prompts whose written MP4 shows the colour, and the direction, asked for."""
    asked = [entry for entry in index if entry["prompt"] in demo.PROMPTS]
    if not asked:
        return None
    seen = np.array([demo.judge(read_all(folder / entry["mp4"])) for entry in asked])
    right = (seen == np.array([demo.PROMPTS[entry["prompt"]] for entry in asked])).mean(0)
    return {"colour": float(right[0]), "direction": float(right[1])}
