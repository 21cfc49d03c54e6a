"""Gather what the stages found."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pipeline_lib.fileio import read_json
from pipeline_lib.metrics import rounded, training_loss
from pipeline_lib.project import Project
from pipeline_lib.tables import CLIPS, FILES, LATENTS, read_table

_ORIGIN = ["source", "path"]
_CLIP = [*_ORIGIN, "clip_id"]
_DROPPED = [*_ORIGIN, "start", "end", "reason", "cause", "is_readable"]
_SCAN_NOTES = ("captions_without_a_file", "duplicate_rows", "uncovered_times", "overridden_rows", "doubts")
_UNREAD = ("captions", "sha256", "latent_key", "text_keys")


@dataclass(frozen=True)
class Results:
    outputs: Path
    files: int
    clips: pd.DataFrame  # those in use, with their split
    dropped: pd.DataFrame  # source, path, start, end, reason, its cause, and whether the file can be read
    failed_windows: pd.DataFrame  # of clips that are in use all the same
    notes: dict[str, int]
    buckets: dict[str, Any]
    preview: dict[str, Any]
    log: pd.DataFrame
    evaluation: dict[str, Any]
    loss_by_noise: pd.DataFrame
    export: dict[str, Any]
    samples: int  # of both splits
    loss_by_bucket: pd.DataFrame
    # These three are empty in a project whose stages are from before there was outputs/progress.
    held_out: dict[int, float]  # by step
    training_losses: pd.DataFrame
    progress: dict[str, Any]
    project: Project | None  # for thumbnails of its footage

    @classmethod
    def read(cls, data: Path, outputs: Path, project: Project | None = None) -> "Results":
        tables = {"files": FILES, "clips": CLIPS, "latents": LATENTS}
        files, clips, latents = (read_table(data / f"{name}.parquet", each, _UNREAD) for name, each in tables.items())
        plan, encoded = read_json(outputs / "plan.json"), latents["status"] == "ok"
        in_use = encoded.groupby([latents[name] for name in _CLIP]).transform("any")
        rejected, filtered = files[files["status"] != "ok"], clips[~clips["kept"]]
        copied = (" of " + filtered["duplicate_of"]).where(filtered["duplicate_of"] != "", "")
        misfits = pd.DataFrame(plan["dropped"], columns=[*_ORIGIN, "reason"])
        lost = [
            rejected.assign(cause=_causes(rejected["reason"]), is_readable=rejected["reason"].str.contains("caption")),
            filtered.assign(cause=_causes(filtered["reason"]), reason=filtered["reason"] + copied, is_readable=True),
            latents[~in_use].drop_duplicates(_CLIP).assign(cause="failed to decode", start=0.0, is_readable=False),
            misfits.assign(cause="fits no bucket (buckets.table)", is_readable=True),
        ]
        dropped = pd.concat([each.reindex(columns=_DROPPED) for each in lost]).fillna({"start": 0.0, "end": 0.0})
        progress, scores = outputs / "progress/progress.json", _optional(outputs / "progress/held_out.csv")
        scan = read_json(outputs / "scan.json") if (outputs / "scan.json").is_file() else {}
        noted = {f"{name.replace('_', ' ')} (outputs/scan.json)": len(scan.get(name, ())) for name in _SCAN_NOTES}
        return cls(
            outputs,
            len(files.drop_duplicates(_ORIGIN)),
            latents[encoded].drop_duplicates(_CLIP),
            dropped.sort_values(_ORIGIN),
            latents[in_use & ~encoded].drop_duplicates(_CLIP),
            {note: number for note, number in noted.items() if number} | plan["notes"],
            read_json(outputs / "buckets.json"),
            read_json(outputs / "preview/preview.json"),
            pd.read_csv(outputs / "train/log.csv"),
            read_json(outputs / "eval/summary.json"),
            pd.read_csv(outputs / "eval/loss_by_noise.csv"),
            read_json(outputs / "model/verified.json"),
            latents["sample_id"][encoded].nunique(),
            _optional(outputs / "eval/loss_by_bucket.csv"),
            {row.step: row.loss for row in scores.itertuples()},
            _optional(outputs / "progress/losses.csv"),
            read_json(progress) if progress.is_file() else {},
            project,
        )

    @property
    def held_out_compares(self) -> bool:
        """An edit to `evaluate` measures the ends again, but trains nothing."""
        return not self.held_out or self.progress.get("measured_on") == self.evaluation.get("measured_on")

    def metrics(self) -> dict[str, float | None]:
        values = {
            "clips": len(self.clips),
            "dropped": len(self.dropped),
            "steps": int(np.isfinite(self.log["grad_norm"]).sum()),
            "base_loss": self.evaluation["base_loss"],
            "val_loss": self.evaluation["val_loss"],
            "val_set": self.evaluation.get("val_set"),
            "train_loss": training_loss(self.log),
            "psnr": self.preview["psnr"],
        }
        return {name: rounded(value) for name, value in values.items()}


def of_each_cause(dropped: pd.DataFrame, most: int) -> pd.DataFrame:
    """The causes take turns, so that a common one hides no other."""
    return dropped.assign(turn=dropped.groupby("cause").cumcount().to_numpy()).sort_values("turn", kind="stable")[:most]


def _causes(reasons: pd.Series) -> pd.Series:
    """Without the figures and the advice that follow."""
    return reasons.str.replace(r"(?s)[:;].*", "", regex=True)


def _optional(path: Path) -> pd.DataFrame:
    return pd.read_csv(path) if path.is_file() else pd.DataFrame()
