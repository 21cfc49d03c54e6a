"""Every clip of a project as the review page shows it: edited, captioned, and with its bucket and its loss."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from pipeline_lib.captioning.stored import StoredCaptions
from pipeline_lib.config.phases import phases_of
from pipeline_lib.dataset.curate import unedited_clips, usable_files
from pipeline_lib.dataset.edits import Clip, Editor, FileName, captioned_paths
from pipeline_lib.dataset.edits_file import EditsFile
from pipeline_lib.dataset.extra_inputs import ExtraInput, ExtraInputs, Role
from pipeline_lib.dataset.reasons import NO_CAPTION, ReasonCode
from pipeline_lib.errors import ReelmillError
from pipeline_lib.footage import measurer_of, scan_project
from pipeline_lib.project import Project
from pipeline_lib.review.previews import PreviewOf
from pipeline_lib.sampling.plan import clip_buckets
from pipeline_lib.tables import CLIPS, SCORES, CaptionFrom, completed, has_captions, lazy, records_of, table_of
from pipeline_lib.window import CROP_COLUMNS

_REFERENCE_SIDE = 256
_PENDING = "pending"  # as a `caption_from`: `caption` has yet to run for it


@dataclass(slots=True)
class Shown:
    """A clip as training would have it."""

    id: str
    clip: Clip  # after curation and the edits
    captions: list[str]
    caption_from: str
    reason: str  # why any stage drops it
    bucket: tuple[int, int, int] | None  # frames, height, width
    loss: Mapping[str, float] | None
    searched: str  # what a search looks in

    @property
    def file(self) -> FileName:
        return self.clip["source"], self.clip["path"]

    @property
    def frame_size(self) -> tuple[int, int]:
        """The height and width before any crop."""
        clip = self.clip
        return clip["height"] + clip["crop_top"] + clip["crop_bottom"], clip["width"] + clip["crop_left"] + clip[
            "crop_right"
        ]

    @property
    def extra_inputs(self) -> tuple[ExtraInput, ...]:
        return () if "is_rejected" in self.clip else ExtraInputs.parse(self.clip["extra_inputs"]).every

    def view(self) -> dict[str, int]:
        """The part of the frame that training sees: within the crop, the middle that has the bucket's shape."""
        clip = self.clip
        height, width = clip["height"], clip["width"]
        if self.bucket:
            _, bucket_height, bucket_width = self.bucket
            scale = min(height / bucket_height, width / bucket_width)
            height = min(height, math.ceil(bucket_height * scale))
            width = min(width, math.ceil(bucket_width * scale))
        top = clip["crop_top"] + (clip["height"] - height) // 2
        left = clip["crop_left"] + (clip["width"] - width) // 2
        return {"top": top, "left": left, "height": height, "width": width}

    def as_json(self) -> dict[str, Any]:
        clip = self.clip
        plain = (
            "source",
            "path",
            "start",
            "end",
            "is_image",
            "frames",
            "split",
            "duplicate_of",
            *SCORES,
            *CROP_COLUMNS,
        )
        return {name: clip[name] for name in plain} | {
            "id": self.id,
            "captions": self.captions,
            "caption_from": self.caption_from,
            "reason": self.reason,
            "is_kept": clip["kept"],
            "is_rejected": "is_rejected" in clip,
            "is_edited": bool(clip.get("edits")),
            "bucket": self.bucket,
            "loss": self.loss,
            "frame_size": self.frame_size,
            "view": self.view(),
            "extra_inputs": [{"noun": each.role.noun, "path": each.path} for each in self.extra_inputs],
        }


class Catalogue:
    """The clips before any edit, and what turns a file's edited clips into those that are shown."""

    def __init__(self, project: Project, edits: EditsFile) -> None:
        """It scans and curates as the stages do, so it needs none of their outputs."""
        self._project = project
        params = project.params
        files = scan_project(project, needs_captions=False).files
        usable = usable_files(files)
        measurer = measurer_of(project, retry=False)
        self.editor = Editor(usable, params.curate, measurer)

        # Files that `scan` rejects for want of a caption are shown too, but have no say in the split or the duplicates.
        is_accepted = has_captions(usable) | bool(params.caption.model)
        for source, paths in usable["path"][~is_accepted].groupby(usable["source"]):
            is_accepted |= (usable["source"] == source).to_numpy() & usable["path"].isin(
                captioned_paths(edits, source, paths)
            )
        groups = (
            (usable[is_accepted], params.curate),
            (usable[~is_accepted], params.curate.model_copy(update={"holdout": 0.0})),
        )
        unedited: dict[FileName, list[Clip]] = {}
        for rows, settings in groups:
            if len(rows):
                clips, _ = unedited_clips(lazy(rows), settings, params.data.seed, measurer, params.data.regularization)
                for clip in records_of(clips.read(CLIPS.names), CLIPS):
                    unedited.setdefault((clip["source"], clip["path"]), []).append(clip)
        self.unedited = dict(sorted(unedited.items()))
        self.rejected = _rejected(files[files["status"] != "ok"])
        self._numbers = {name: number for number, name in enumerate(self.unedited)}
        self._captions = StoredCaptions(project) if params.caption.model else None
        self._losses = _losses(project.root / "outputs")

    def show(self, clips: Sequence[Clip]) -> list[Shown]:
        if not clips:
            return []
        project = self._project
        table = table_of(list(clips), CLIPS)
        answers = {}
        if self._captions:
            keys = self._captions.keys(table.assign(kept=True))  # A clip that was dropped keeps the caption it had.
            stored = self._captions.answers(keys)
            answers = {index: stored.get(key) for index, key in keys.items()}
        buckets = clip_buckets(table, project.params.buckets, project.model.spec.grid, phases_of(project.params))
        shown = []
        for index, (clip, bucket) in enumerate(zip(clips, buckets.itertuples(), strict=True)):
            captions, caption_from, reason = clip["captions"], clip["caption_from"], clip["reason"]
            answer = answers.get(index)
            if answer and not answer.failed:
                captions, caption_from = [answer.text], CaptionFrom.MODEL
            elif index in answers and not answer:
                caption_from = _PENDING
            elif not captions and not reason:
                reason = ReasonCode.NOT_CAPTIONED.reason(f": {answer.text}") if answer else NO_CAPTION
            reason = reason or bucket.reason
            shown.append(
                Shown(
                    id=f"{self._numbers[clip['source'], clip['path']]}_{clip['start']}_{clip['end']}",
                    clip=clip,
                    captions=captions,
                    caption_from=caption_from,
                    reason=reason,
                    bucket=None if bucket.reason else (bucket.frames, bucket.height, bucket.width),
                    loss=self._losses.get(bucket.clip_id),
                    searched="\n".join([clip["path"], *captions, reason]).casefold(),
                )
            )
        return shown

    def preview_of(self, shown: Shown, extra_input: int | None = None) -> PreviewOf:
        """Of the clip, or of its extra input of this number."""
        clip = shown.clip
        folder = self._project.source_folder(clip["source"])
        own = PreviewOf(
            folder / clip["path"], clip["start"], clip["end"], clip["frames"], *shown.frame_size, clip["is_image"]
        )
        if extra_input is None:
            return own
        if extra_input >= len(shown.extra_inputs):
            raise ReelmillError("That clip has no such input. Reload the page.")
        extra = shown.extra_inputs[extra_input]
        if extra.role is Role.REFERENCE:
            return PreviewOf(
                folder / extra.path, 0, 0, 1, _REFERENCE_SIDE, _REFERENCE_SIDE, is_image=True, is_fitted=True
            )
        return replace(own, aligned=folder / extra.path)


def _rejected(files: pd.DataFrame) -> list[Shown]:
    """The files that give no clip at all. No edit can change that."""
    clips = completed(files.assign(kept=False, split=""), CLIPS).fillna({"start": 0.0, "end": 0.0})
    return [
        Shown(
            id=f"rejected_{number}",
            clip=clip | {"is_rejected": True},
            captions=clip["captions"],
            caption_from=CaptionFrom.FILE,
            reason=clip["reason"],
            bucket=None,
            loss=None,
            searched=f"{clip['path']}\n{clip['reason']}".casefold(),
        )
        for number, clip in enumerate(records_of(clips, CLIPS))
    ]


def _losses(outputs: Path) -> dict[int, dict[str, float]]:
    """By clip id, from the last run: the loss, and its ratio to that of the other clips on its side of the split."""
    losses: dict[int, dict[str, float]] = {}
    for folder in ("eval", "progress"):
        if (path := outputs / folder / "loss_by_clip.csv").is_file():
            rows = pd.read_csv(path, dtype={"clip_id": "uint64"}).dropna()
            if "ratio" not in rows:
                rows["ratio"] = rows["loss"] / rows["loss"].mean()
            losses |= {row.clip_id: {"loss": row.loss, "ratio": row.ratio} for row in rows.itertuples()}
    return losses
