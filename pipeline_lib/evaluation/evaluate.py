"""Measure the base and the trained model on held-out clips, and sample from the trained one."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from pipeline_lib.config.schema import DEMO
from pipeline_lib.console import count, say
from pipeline_lib.dataset import demo
from pipeline_lib.errors import ReelmillError
from pipeline_lib.evaluation.loss import loss_by_level, noise_levels
from pipeline_lib.evaluation.samples import Samples
from pipeline_lib.fileio import write_json, write_text
from pipeline_lib.media.read import read_all
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.models.precision import allow_tf32, encoding_dtype, training_dtype
from pipeline_lib.models.protocols import Family
from pipeline_lib.models.registry import open_family
from pipeline_lib.parallel.devices import claim_devices
from pipeline_lib.project import Project
from pipeline_lib.tables import largest_buckets
from pipeline_lib.training.weights import chosen_weights, load_into


def evaluate(project: Project, latents: pd.DataFrame, identity: ModelIdentity, weights: Path, folder: Path) -> None:
    params, family = project.params, open_family(project.model)
    weights = chosen_weights(weights, params.export)
    # Ids are hashes, so the first few are a fair draw.
    rows = largest_buckets(latents, "holdout")[: params.evaluate.loss_samples]
    project.check_identity(identity)
    with claim_devices(1, most=1) as [device]:
        samples = Samples(project, latents, identity, device)
        allow_tf32(params.train.tf32)
        losses = _run_transformer(project, family, rows, samples, weights, device)
        index = samples.write(family.codec(device, encoding_dtype(params.extract.precision, device)), folder)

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


def _run_transformer(
    project: Project,
    family: Family,
    rows: pd.DataFrame,
    samples: Samples,
    weights: Path,
    device: torch.device,
) -> pd.DataFrame:
    params = project.params
    denoiser = family.denoiser(
        device, training_dtype(params.train.precision, device), params.train.adapter, params.seed
    )

    def measure(label: str) -> np.ndarray:
        return loss_by_level(project, rows, denoiser.module, family.objective, device, label)

    base = measure("base loss") if len(rows) else np.empty(0)
    load_into(denoiser.trainable(), weights)
    trained = measure("trained loss") if len(rows) else np.empty(0)
    if not np.isfinite([base, trained]).all():
        raise ReelmillError("the held-out loss is not finite. Lower train.optimizer.lr, or raise train.precision.")
    samples.generate(denoiser.module, family)
    sigmas = noise_levels(params.evaluate.loss_timesteps)[: len(base)]
    return pd.DataFrame({"sigma": sigmas, "base": base, "trained": trained})


def _judge_demo(index: list[dict[str, Any]], folder: Path) -> dict[str, float] | None:
    """The share of the demo's prompts whose written MP4 shows the colour, and the direction, asked for."""
    asked = [entry for entry in index if entry["prompt"] in demo.PROMPTS]
    if not asked:
        return None
    seen = np.array([demo.judge(read_all(folder / entry["mp4"])) for entry in asked])
    right = (seen == np.array([demo.PROMPTS[entry["prompt"]] for entry in asked])).mean(0)
    return {"colour": float(right[0]), "direction": float(right[1])}
