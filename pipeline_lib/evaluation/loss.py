"""Held-out loss at fixed noise levels with fixed noise, so that experiments can be compared."""

import numpy as np
import pandas as pd
import torch

from pipeline_lib.console import progress
from pipeline_lib.models.protocols import Objective, Predict
from pipeline_lib.project import Project
from pipeline_lib.randomness import Draws
from pipeline_lib.training.batches import BatchReader, Pick

_SEED = 0x5EED_0000_0000  # Beyond the range of `seed`, so that no run has trained on this noise.


def noise_levels(count: int) -> np.ndarray:
    return (np.arange(count) + 0.5) / count


@torch.no_grad()
def loss_by_level(
    project: Project,
    rows: pd.DataFrame,
    predict: Predict,
    objective: Objective,
    device: torch.device,
    label: str,
) -> np.ndarray:
    """The mean loss over `rows` at each noise level."""
    sigmas = noise_levels(project.params.evaluate.loss_timesteps)
    reader, totals = BatchReader(rows, project.store, project.model.spec), np.zeros(len(sigmas))
    with progress(label, len(rows)) as bar:
        for row, batch_size in enumerate(rows["batch_size"]):
            picks = [
                Pick(row, Draws(_SEED, level, reader.sample_id(row)), float(sigma), reader.text_key(row))
                for level, sigma in enumerate(sigmas)
            ]
            size = project.params.runtime.per_pass(batch_size)
            for first in range(0, len(picks), size):
                losses = reader.read(picks[first : first + size]).losses(predict, objective, device)
                totals[first : first + size] += losses.cpu().numpy()
            bar.update()
    return totals / len(rows)
