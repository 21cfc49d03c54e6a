"""Sum up how a run went, from its logs in the store, for the report and for `dvc plots`."""

import io
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pipeline_lib.fileio import atomic, write_json
from pipeline_lib.media.write import write_overview
from pipeline_lib.tables import bucket_names, write_csv
from pipeline_lib.training.job import TrainingJob
from pipeline_lib.training.validation_videos import ValidationVideos

_MOST_BYTES = 2**26  # of each kind of log, from its end: over a million samples
_LEVELS = 10
_HARDEST = 12
_MOST_STEPS_SHOWN = 8
_SHAPE = ["frames", "height", "width"]
_WHOLE_NUMBERS = {"step": "int64", "sample_id": "uint64"} | dict.fromkeys(_SHAPE, "int64")
_REAL = rb"-?(?:\d+(?:\.\d+)?(?:e[+-]\d+)?|nan|inf)"


def write_progress(job: TrainingJob, folder: Path) -> None:
    steps = job.params.train.steps
    logs = job.run_folder / "logs"
    scores = sorted((step, loss) for step, loss in job.history.losses.items() if step <= steps)
    seen = _last_rows(logs.glob("losses-*.csv"), ["step", "sample_id", *_SHAPE, "sigma", "loss"], steps)
    # Steps that a kill lost are there twice. Early losses tell more of the model than of the clip.
    seen = seen.drop_duplicates(["step", "sample_id", "sigma"], keep="last")
    seen = seen[np.isfinite(seen["loss"]) & (seen["step"] > steps // 2)]
    seen = seen.assign(level=(np.minimum(seen["sigma"] * _LEVELS // 1, _LEVELS - 1) + 0.5) / _LEVELS)
    by_shape = seen.groupby([*_SHAPE, "level"], as_index=False).agg(loss=("loss", "mean"), samples=("loss", "size"))
    with atomic(folder) as partial:
        write_csv(partial / "held_out.csv", pd.DataFrame(scores, columns=["step", "loss"]))
        write_csv(
            partial / "losses.csv",
            by_shape.assign(bucket=bucket_names(by_shape))[["bucket", "level", "loss", "samples"]],
        )
        summary = {
            "hardest": _hardest(seen, job.rows),
            "speed": _speed(logs, steps),
            "samples": _copy_videos(job, partial),
        }
        write_json(partial / "progress.json", summary | {"measured_on": job.validation.key})


def _hardest(seen: pd.DataFrame, rows: pd.DataFrame) -> list[dict[str, Any]]:
    """The clips with the highest loss, relative to the mean at the same noise level in the same bucket."""
    ratios = seen["loss"] / seen.groupby([*_SHAPE, "level"])["loss"].transform("mean")
    samples = rows[rows["sample_id"].isin(seen["sample_id"])].drop_duplicates("sample_id").set_index("sample_id")
    clips = ratios.groupby(seen["sample_id"].map(samples["clip_id"])).agg(["mean", "size"]).dropna()
    worst = clips.nlargest(_HARDEST, "mean")
    shown = samples.drop_duplicates("clip_id").set_index("clip_id")
    return [
        {"source": row.source, "path": row.path, "unit": row.unit, "start": row.start, "caption": row.captions[0]}
        | {"ratio": round(ratio, 3), "seen": times}
        for row, ratio, times in zip(shown.loc[worst.index].itertuples(), worst["mean"], worst["size"], strict=True)
    ]


def _speed(logs: Path, steps: int) -> dict[str, Any] | None:
    """The run's throughput, as medians, so that the steps that compiled do not count."""
    rates = ["seconds", "samples_per_s", "tokens_per_s", "mfu"]
    ranks = _last_rows(logs.glob("speed-*.csv"), ["step", *rates, "peak_gib", "data_wait_s"], steps)
    if not len(ranks):
        return None
    figures = dict(ranks[rates].median()) | {"peak_gib": ranks["peak_gib"].max()}
    figures["waiting"] = ranks["data_wait_s"].sum() / ranks["seconds"].sum()
    setup = (logs / "setup.txt").read_text("utf-8") if (logs / "setup.txt").is_file() else ""
    return {name: float(f"{value:.4g}") for name, value in figures.items()} | {"setup": setup}


def _copy_videos(job: TrainingJob, folder: Path) -> list[dict[str, Any]]:
    """Copy the validation videos of a few steps, evenly spread. `samples.gif` shows one prompt's."""
    generated = ValidationVideos(job.params, job.model, job.run_folder).decoded()
    steps = sorted({each["step"] for each in generated if each["step"] <= job.params.train.steps})
    chosen = {steps[round(place)] for place in np.linspace(0, len(steps) - 1, min(len(steps), _MOST_STEPS_SHOWN))}
    entries = [
        each | {"mp4": Path(shutil.copy(each["mp4"], folder)).name} for each in generated if each["step"] in chosen
    ]
    alike = [folder / each["mp4"] for each in entries if each["mp4"][9:] == entries[-1]["mp4"][9:]]
    write_overview(folder / "samples.gif", alike, job.params.buckets.fps)
    return entries


def _last_rows(files: Iterable[Path], names: list[str], steps: int) -> pd.DataFrame:
    """The last rows of CSV logs, without the lines that a kill or a full disk cut short."""
    paths = sorted(files)
    lines: list[bytes] = []
    is_whole = re.compile(b",".join(rb"\d+" if name in _WHOLE_NUMBERS else _REAL for name in names)).fullmatch
    for path in paths:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _MOST_BYTES // len(paths)))
            lines += filter(is_whole, file.read().split(b"\n")[1:-1])
    kinds = {name: _WHOLE_NUMBERS.get(name, "float64") for name in names}
    rows = pd.read_csv(io.BytesIO(b"\n".join([",".join(names).encode(), *lines])), dtype=kinds)
    return rows[rows["step"] <= steps]
