"""The figures that DVC shows. Few and short, since `dvc metrics show` gives each a column."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from pipeline_lib.console import pluralize, printable
from pipeline_lib.fileio import write_json

FILES_TO_JUDGE_BY = 3
_FILES_NAMED = 8


def write_stage_metrics(folder: Path, stage: str, **figures: float | None) -> None:
    """Write one stage's metrics, which DVC calls `stage.name`. An experiment that stops before `report` has these."""
    write_json(folder / f"{stage}.json", {stage: {name: rounded(value) for name, value in figures.items()}})


def describe_validation_files(paths: Sequence[str]) -> str:
    """Which files a validation loss is of, and whether they are enough to judge by."""
    names = ", ".join(map(printable, paths[:_FILES_NAMED]))
    if len(paths) > _FILES_NAMED:
        names += f" and {len(paths) - _FILES_NAMED:,} more"
    text = f"It is measured on {pluralize(len(paths), 'file')}: {names}."
    if len(paths) < FILES_TO_JUDGE_BY:
        text += " That is too few to judge by, so go by the generated videos."
    return text


def rounded(value: float | None) -> float | None:
    return value if value is None or isinstance(value, int) else float(f"{value:.7g}")


def training_loss(log: pd.DataFrame) -> float | None:
    """The mean training loss of the last tenth of the steps."""
    losses = log["loss"].tail(max(1, len(log) // 10))
    losses = losses[np.isfinite(losses)]
    return float(losses.mean()) if len(losses) else None
