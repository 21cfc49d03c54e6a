"""Sum up how a run went, from its logs in the store, for the report and for `dvc plots`."""

import io
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from pipeline_lib.checkpoint.lineage import Lineage
from pipeline_lib.fileio import atomic, write_json
from pipeline_lib.media.write import write_overview
from pipeline_lib.tables import LazyTable, bucket_names, first_choices, write_csv
from pipeline_lib.training.job import TrainingJob
from pipeline_lib.training.rank_logs import KEPT_BYTES
from pipeline_lib.training.validation_videos import ValidationVideos

Item = TypeVar("Item")

_LEVELS = 10
_HARDEST = 12
_MOST_STEPS_SHOWN = 100
_STEPS_IN_THE_GIF = 8
_SHAPE = ["frames", "height", "width"]
_WHOLE_NUMBERS = {"step": "int64", "sample_id": "uint64"} | dict.fromkeys(_SHAPE, "int64")
_REAL = rb"-?(?:\d+(?:\.\d+)?(?:e[+-]\d+)?|nan|inf)"


def write_progress(job: TrainingJob, rows: LazyTable, folder: Path) -> None:
    """`rows` are those of the latents table that are trained on."""
    steps = job.params.train.steps
    logs = job.run_folder / "logs"
    parts = job.history.parts
    scores = [
        {"step": step, "loss": loss} | parts.get(step, {})
        for step, loss in sorted(job.history.losses.items())
        if step <= steps
    ]
    seen = _last_rows(logs.glob("losses-*.csv"), ["step", "sample_id", *_SHAPE, "sigma", "loss"], steps)
    # Steps that a kill lost are there twice. Early losses tell more of the model than of the clip.
    seen = seen.drop_duplicates(["step", "sample_id", "sigma"], keep="last")
    seen = seen[np.isfinite(seen["loss"]) & (seen["step"] > steps // 2)]
    seen = seen.assign(level=(np.minimum(seen["sigma"] * _LEVELS // 1, _LEVELS - 1) + 0.5) / _LEVELS)
    by_shape = seen.groupby([*_SHAPE, "level"], as_index=False).agg(loss=("loss", "mean"), samples=("loss", "size"))
    by_clip = _by_clip(seen, rows)
    lineage = Lineage.of(job.run_folder)
    with atomic(folder) as partial:
        write_csv(partial / "loss_by_clip.csv", by_clip.reset_index())
        write_csv(partial / "held_out.csv", pd.DataFrame(scores or {"step": [], "loss": []}))
        write_csv(
            partial / "losses.csv",
            by_shape.assign(bucket=bucket_names(by_shape))[["bucket", "level", "loss", "samples"]],
        )
        summary = {
            "hardest": _hardest(by_clip, rows),
            "speed": _speed(logs, steps),
            "samples": _copy_videos(job, lineage, partial),
            "exportable": [step for step in lineage.exportable() if step <= steps],
            "continued_at": [step for _, step in lineage.parts[:-1]],
            "earlier_losses": job.history.on_other_sets(job.first_step),
        }
        write_json(partial / "progress.json", summary | {"measured_on": job.validation.key})


def _by_clip(seen: pd.DataFrame, rows: LazyTable) -> pd.DataFrame:
    """By clip_id: the mean loss, its ratio to the mean at the same noise level and bucket, and the times seen."""
    samples = first_choices(rows.filter(rows["sample_id"].isin(seen["sample_id"]))).read(["sample_id", "clip_id"])
    seen = seen.assign(ratio=seen["loss"] / seen.groupby([*_SHAPE, "level"])["loss"].transform("mean"))
    by_clip = seen.merge(samples, on="sample_id").groupby("clip_id")
    return by_clip.agg(loss=("loss", "mean"), ratio=("ratio", "mean"), seen=("loss", "size")).dropna()


def _hardest(by_clip: pd.DataFrame, rows: LazyTable) -> list[dict[str, Any]]:
    worst = by_clip.nlargest(_HARDEST, "ratio")
    windows = rows.filter(rows["clip_id"].isin(worst.index)).read().sort_values("start")
    shown = windows.drop_duplicates("clip_id").set_index("clip_id")
    shown["end"] = (windows["start"] + windows["step"] * windows["frames"]).groupby(windows["clip_id"]).max()
    return [
        {"source": row.source, "path": row.path, "unit": row.unit, "start": row.start, "caption": row.captions[0]}
        | {"length": row.end - row.start, "ratio": round(ratio, 3), "seen": times}
        for row, ratio, times in zip(shown.loc[worst.index].itertuples(), worst["ratio"], worst["seen"], strict=True)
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
    processes = len(list(logs.glob("speed-*.csv")))
    return {name: float(f"{value:.4g}") for name, value in figures.items()} | {"setup": setup, "processes": processes}


def _copy_videos(job: TrainingJob, lineage: Lineage, folder: Path) -> list[dict[str, Any]]:
    """Copy the validation videos, with those of the runs that this one continues. `samples.gif` shows one prompt's."""
    generated = [
        each
        for run_folder, last in lineage.parts
        for each in ValidationVideos(job.params, job.model, run_folder).decoded()
        if each["step"] <= min(last, job.params.train.steps)
    ]
    chosen = set(_evenly_spread(sorted({each["step"] for each in generated}), _MOST_STEPS_SHOWN))
    entries = [
        each | {"mp4": Path(shutil.copy(each["mp4"], folder)).name} for each in generated if each["step"] in chosen
    ]
    alike = [folder / each["mp4"] for each in entries if each["mp4"][9:] == entries[-1]["mp4"][9:]]
    write_overview(folder / "samples.gif", _evenly_spread(alike, _STEPS_IN_THE_GIF), job.params.buckets.fps)
    return entries


def _evenly_spread(items: list[Item], most: int) -> list[Item]:
    return [items[round(place)] for place in np.linspace(0, len(items) - 1, min(len(items), most))]


def _last_rows(files: Iterable[Path], names: list[str], steps: int) -> pd.DataFrame:
    """The last rows of CSV logs, without the lines that a kill or a full disk cut short."""
    paths = sorted(files)
    lines: list[bytes] = []
    is_whole = re.compile(b",".join(rb"\d+" if name in _WHOLE_NUMBERS else _REAL for name in names)).fullmatch
    for path in paths:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - KEPT_BYTES // len(paths)))
            lines += filter(is_whole, file.read().split(b"\n")[1:-1])
    kinds = {name: _WHOLE_NUMBERS.get(name, "float64") for name in names}
    rows = pd.read_csv(io.BytesIO(b"\n".join([",".join(names).encode(), *lines])), dtype=kinds)
    return rows[rows["step"] <= steps]
