"""Gather what the stages found."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pipeline_lib.dataset.reasons import causes_of, may_decode
from pipeline_lib.fileio import read_json
from pipeline_lib.metrics import rounded, training_loss
from pipeline_lib.project import Project
from pipeline_lib.tables import CLIPS, FILES, HAS_AUDIO, LATENTS, LazyTable, audio_counts, open_table

_ORIGIN = ["source", "path"]
_CLIP = [*_ORIGIN, "clip_id"]
_DROPPED = [*_ORIGIN, "start", "end", "reason", "cause", "is_readable"]
_SCAN_NOTES = ("captions_without_a_file", "duplicate_rows", "uncovered_times", "overridden_rows", "doubts")


@dataclass(frozen=True)
class Results:
    """All that the report shows, read from the stages' outputs."""

    outputs: Path
    files: int
    clips: LazyTable  # those in use, with their split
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
    # These four are empty in a project whose stages are from before there was outputs/progress.
    validation_losses: dict[int, float]  # by step
    validation_parts: pd.DataFrame  # by step, a column for each loss that is measured beside those
    training_losses: pd.DataFrame
    progress: dict[str, Any]
    source_folder: Callable[[str], Path] | None  # where a source's files are, for thumbnails

    @classmethod
    def read(cls, data: Path, outputs: Path, project: Project | None = None) -> "Results":
        """Read a finished pipeline's folders. Without the project, the report has no thumbnails."""
        files = open_table(data / "files.parquet", FILES)
        has_caption_stage = (data / "captioned.parquet").is_file()
        clips = open_table(data / ("captioned.parquet" if has_caption_stage else "clips.parquet"), CLIPS)
        latents = open_table(data / "latents.parquet", LATENTS)
        plan = read_json(outputs / "plan.json")
        scan = _optional_json(outputs / "scan.json")
        encoded = latents.has("status", "ok")
        clip_ids = latents.hashes(*_CLIP)
        in_use = pd.Index(clip_ids).isin(clip_ids[encoded])
        notes = {
            f"{name.replace('_', ' ')} (outputs/scan.json)": len(scan[name]) for name in _SCAN_NOTES if scan.get(name)
        }
        for cause, number in audio_counts(latents).items():
            note = "windows with sound" if cause == HAS_AUDIO else f"windows that train no sound weights ({cause})"
            notes[note] = number
        validation = _optional_csv(outputs / "progress/held_out.csv")
        return cls(
            outputs=outputs,
            files=len(files.distinct(*_ORIGIN)),
            clips=latents.take(np.flatnonzero(encoded)[~pd.Index(clip_ids[encoded]).duplicated()]),
            dropped=_dropped(files, clips, latents.filter(~in_use), plan["dropped"]),
            failed_windows=latents.filter(in_use & ~encoded).distinct(*_CLIP).read(),
            notes=notes | plan["notes"],
            buckets=read_json(outputs / "buckets.json"),
            preview=read_json(outputs / "preview/preview.json"),
            log=pd.read_csv(outputs / "train/log.csv"),
            evaluation=read_json(outputs / "eval/summary.json"),
            loss_by_noise=pd.read_csv(outputs / "eval/loss_by_noise.csv"),
            export=read_json(outputs / "model/verified.json"),
            samples=latents["sample_id"][encoded].nunique(),
            loss_by_bucket=_optional_csv(outputs / "eval/loss_by_bucket.csv"),
            validation_losses={row.step: row.loss for row in validation.itertuples()},
            validation_parts=validation.set_index("step").drop(columns="loss") if len(validation) else validation,
            training_losses=_optional_csv(outputs / "progress/losses.csv"),
            progress=_optional_json(outputs / "progress/progress.json"),
            source_folder=project.source_folder if project else None,
        )

    @property
    def losses_are_comparable(self) -> bool:
        """Whether validation in training was measured as in `evaluate`, an edit to which trains nothing again."""
        return not self.validation_losses or self.progress.get("measured_on") == self.evaluation.get("measured_on")

    @property
    def scores_by_step(self) -> list[dict[str, Any]]:
        """The likeness of the videos that were generated during training, if evaluate.encoder is set."""
        return list((self.evaluation.get("quality") or {}).get("by_step", []))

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
        values |= {f"val_{name}": loss for name, loss in self.evaluation.get("val_parts", {}).items()}
        if quality := self.evaluation.get("quality"):
            values["likeness"] = quality["trained"]["likeness"]
        return {name: rounded(value) for name, value in values.items()}


def of_each_cause(dropped: pd.DataFrame, limit: int) -> pd.DataFrame:
    """Up to `limit` dropped clips. Their causes take turns, so that a common one hides no other."""
    turn = dropped.groupby("cause").cumcount().to_numpy()
    return dropped.assign(turn=turn).sort_values("turn", kind="stable")[:limit]


def _dropped(
    files: LazyTable, clips: LazyTable, failed: LazyTable, without_bucket: list[dict[str, Any]]
) -> pd.DataFrame:
    """What scan, curate, caption, extract and plan left out, in one table."""
    rejected = files.filter(~files.has("status", "ok")).read([*_ORIGIN, "start", "end", "duration", "reason"])
    filtered = clips.filter(~clips["kept"]).read([*_ORIGIN, "start", "end", "reason", "duplicate_of"])
    undecodable = failed.distinct(*_CLIP).read([*_ORIGIN, "reason"])
    original = (" of " + filtered["duplicate_of"]).where(filtered["duplicate_of"] != "", "")
    unplanned = pd.DataFrame(without_bucket, columns=[*_ORIGIN, "start", "end", "reason"])
    parts = [
        rejected.assign(
            end=rejected["end"].fillna(rejected["duration"]),
            cause=causes_of(rejected["reason"]),
            is_readable=may_decode(rejected["reason"]),
        ),
        filtered.assign(cause=causes_of(filtered["reason"]), reason=filtered["reason"] + original, is_readable=True),
        undecodable.assign(cause="failed to decode", start=0.0, is_readable=False),
        unplanned.assign(cause="fits no bucket (buckets.table)", is_readable=True),
    ]
    dropped = pd.concat([each.reindex(columns=_DROPPED) for each in parts])
    return dropped.fillna({"start": 0.0, "end": 0.0}).sort_values(_ORIGIN)


def _optional_json(path: Path) -> Any:
    return read_json(path) if path.is_file() else {}


def _optional_csv(path: Path) -> pd.DataFrame:
    return pd.read_csv(path) if path.is_file() else pd.DataFrame()
