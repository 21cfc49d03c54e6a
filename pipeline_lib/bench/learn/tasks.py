"""What the recipes are trained on: the demo's footage, or crops of a user's, encoded by the built-in VAE."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pipeline_lib.config.schema import DEMO, Params
from pipeline_lib.console import pluralize, say, silenced
from pipeline_lib.dataset.curate import curate
from pipeline_lib.errors import ReelmillError
from pipeline_lib.extraction.extract import extract
from pipeline_lib.footage import plan_project, scan_project
from pipeline_lib.media import MediaError
from pipeline_lib.media.read import read_window
from pipeline_lib.media.write import write_mp4
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.project import Project
from pipeline_lib.window import Window

TUNE = "tune"
REPORT = "report"
_DEMO_HOLDOUT = 0.2
_VALIDATION_CROPS = 32  # for tuning, and as many for the report
_VALIDATION_SHARE = 0.2  # of each video, at its end
_MOST_VIDEOS = 64
_MOST_SECONDS = 60  # of each
_BUCKETS = Params().buckets
_FRAMES = _BUCKETS.table[0].frames
_SIDE = _BUCKETS.table[0].resolution


@dataclass(frozen=True)
class Footage:
    """Encoded samples. Their `split` is `train`, or one of two validation splits of different videos."""

    project: Project
    latents: pd.DataFrame
    identity: ModelIdentity

    def only(self, rows: pd.Series) -> "Footage":
        return replace(self, latents=self.latents[rows])


def demo_footage(folder: Path) -> Footage:
    footage = _encoded(_project(folder, {"source": DEMO}), _DEMO_HOLDOUT)
    latents = footage.latents
    turns = latents["sha256"].where(latents["split"] == "holdout").rank(method="dense")
    splits = (turns % 2).map({0: TUNE, 1: REPORT}).fillna("train")
    return replace(footage, latents=latents.assign(split=splits))


def cropped_footage(folder: Path, source: Path, crops: int) -> Footage:
    """Random crops in time and space, so that a few videos are enough for a run that does not overfit.

    The last fifth of each video is kept for validation. Half of the videos' serve for tuning, and half for the report.
    """
    videos = list(_small_videos(folder / "source", source))
    if len(videos) < 2:
        seconds = 2 * _FRAMES / _BUCKETS.fps
        cause = f"has {pluralize(len(videos), 'readable video')} of {seconds:g} seconds or more"
        raise ReelmillError(f"{source} (--footage) {cause}. Give a folder with two or more.")
    say(f"Cutting {crops:,} crops from {len(videos)} videos of {source}")
    rng = np.random.default_rng(0)
    numbers = range(len(videos))
    validation_crops = min(crops, _VALIDATION_CROPS)
    for split, count, chosen in (
        ("train", crops, numbers),
        (TUNE, validation_crops, numbers[::2]),
        (REPORT, validation_crops, numbers[1::2]),
    ):
        for crop in range(count):
            number = chosen[crop % len(chosen)]
            video = videos[number]
            cut = len(video) - max(_FRAMES, round(_VALIDATION_SHARE * len(video)))
            part = video[:cut] if split == "train" else video[cut:]
            first, top, left = rng.integers(np.subtract(part.shape[:3], (_FRAMES, _SIDE, _SIDE)) + 1)
            path = folder / "crops" / split / f"{crop}.mp4"
            write_mp4(path, part[first : first + _FRAMES, top : top + _SIDE, left : left + _SIDE], _BUCKETS.fps)
            path.with_suffix(".txt").write_text(f"video {number}")
    footage = _encoded(_project(folder, {"source": str(folder / "crops")}), 0)
    return replace(footage, latents=footage.latents.assign(split=footage.latents["path"].str.partition("/")[0]))


def _small_videos(folder: Path, source: Path) -> Iterator[np.ndarray]:
    """At the buckets' frame rate, with a shorter side of twice a crop's."""
    project = _project(folder, {"source": str(source.absolute()), "default_caption": "any"})
    with silenced(progress=True):
        files = scan_project(project).files
    is_usable = (files["status"] == "ok") & ~files["is_image"] & (files["duration"] * _BUCKETS.fps >= 2 * _FRAMES)
    for file in files[is_usable].drop_duplicates("sha256").sort_values("sha256")[:_MOST_VIDEOS].itertuples():
        scale = 2 * _SIDE / min(file.height, file.width)
        frames = int(min(file.duration, _MOST_SECONDS) * _BUCKETS.fps)
        window = Window("seconds", 0, 1 / _BUCKETS.fps, frames, round(file.height * scale), round(file.width * scale))
        try:
            yield read_window(project.source_folder(file.source) / file.path, window)
        except MediaError as error:
            say(f"Left out: {error}")


def _project(folder: Path, data: dict[str, Any]) -> Project:
    """Its other keys are left out, so they are release 1's."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "params.yaml").write_text(json.dumps({"data": data, "train": {}, "runtime": {"processes": 1}}))
    return Project.load(folder / "params.yaml", folder)


def _encoded(project: Project, holdout: float) -> Footage:
    with silenced(progress=True):
        samples = plan_project(project, curate(scan_project(project).files, holdout, 0)).samples
        return Footage(project, *extract(project, samples))
