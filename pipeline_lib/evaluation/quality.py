"""Score the generated videos against the footage: likeness, distance, motion, flicker and copying."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pipeline_lib.console import listing, pluralize, printable, say, warn
from pipeline_lib.evaluation import scores
from pipeline_lib.evaluation.features import FeatureCache, RealClip
from pipeline_lib.evaluation.scores import VideoFeatures
from pipeline_lib.fileio import read_json
from pipeline_lib.inference.prompts import VideoRequest
from pipeline_lib.inference.videos import VideoGenerator
from pipeline_lib.media.write import write_mp4
from pipeline_lib.models.loading.hub import HubOutOfReach
from pipeline_lib.project import ENCODER, Project
from pipeline_lib.tables import LazyTable, largest_buckets

_PROMPTS_AS_GROUPS = 3


@dataclass(frozen=True)
class Generated:
    """What `evaluate` has written."""

    folder: Path
    trained: VideoGenerator
    base: list[VideoRequest]
    progress: Path | None  # the folder with the videos that were generated during training


@dataclass(frozen=True)
class _Sample:
    request: VideoRequest
    features: VideoFeatures


def score_samples(project: Project, latents: LazyTable, generated: Generated) -> dict[str, Any] | None:
    """The `quality` of eval/summary.json. Also writes each sample's nearest training clip to `nearest/`."""
    if ENCODER not in project.side_models or not generated.trained.requests:
        return None
    try:
        with FeatureCache(project) as cache:
            quality = _Scorer(project, latents, generated, cache).quality()
    except HubOutOfReach as error:  # The export matters more than the scores.
        warn(f"{error}. The generated videos get no scores; for those, then run `dvc repro -f evaluate`.")
        return None
    say(f"Features for the scores: {pluralize(cache.encoded, 'video')} encoded, the rest reused")
    if cache.unread:
        warn(f"the scores leave out {pluralize(cache.unread, 'clip')} whose files are gone or have changed.")
    _announce(quality)
    return quality


class _Scorer:
    def __init__(self, project: Project, latents: LazyTable, generated: Generated, cache: FeatureCache) -> None:
        self._params = project.params
        self._generated = generated
        self._cache = cache
        # Conditioning frames are real, and would flatter a video. An image-to-video model makes no other kind.
        self._is_all_conditioned = all(each.clip for each in generated.trained.requests)
        self._trained = self._samples(generated.trained.requests)
        self._base = self._samples(generated.base)

        settings = project.params.evaluate
        frames = self._trained[0].request.shape[0]
        validation_rows = _of_like_kind(largest_buckets(latents, "holdout"), frames).head(settings.loss_samples)
        self._validation = cache.of_clips(validation_rows.read(), "validation clips")
        self._training_rows = largest_buckets(latents, "train")
        prompts = [each.request.prompt for each in self._trained]
        searched = _likeliest_copied(
            self._training_rows, prompts, project.params.data.regularization, settings.nearest_clips
        )
        self._training = cache.of_clips(searched, "training clips")

    def quality(self) -> dict[str, Any]:
        real = [each.features for each in self._validation or self._training]
        of_base = {each.request.name for each in self._base}
        paired = [each for each in self._trained if each.request.name in of_base]
        return {
            "encoder": self._params.evaluate.encoder,
            "validation_clips": len(self._validation),
            "training_clips": len(self._training_rows),
            "searched_clips": len(self._training),
            "copy_threshold": self._params.evaluate.copy_threshold,
            "real": {"videos": len(real), **self._dynamics(real)},
            "base": self._scores(self._base) if self._base else None,
            "paired": self._scores(paired) if 0 < len(paired) < len(self._trained) else None,
            "trained": self._scores(self._trained),
            "nearest": self._write_nearest(),
            "by_step": self._by_step(),
        }

    def _samples(self, requests: list[VideoRequest]) -> list[_Sample]:
        scored = [each for each in requests if each.clip is None or self._is_all_conditioned]
        return [_Sample(each, self._cache.of_video(self._generated.folder / each.files["mp4"])) for each in scored]

    def _scores(self, samples: list[_Sample]) -> dict[str, Any]:
        features = [each.features for each in samples]
        real = [each.features for each in self._validation]
        distance = scores.distance(
            features, self._groups(samples), real, [each.row.sha256 for each in self._validation]
        )
        return {
            "videos": len(samples),
            "likeness": self._likeness(samples),
            "distance": distance and asdict(distance),
            **self._dynamics(features),
        }

    def _likeness(self, samples: list[_Sample]) -> float | None:
        if not self._validation:
            return None
        return scores.likeness([each.features for each in samples], [each.features for each in self._validation])

    def _dynamics(self, videos: Sequence[VideoFeatures]) -> dict[str, float | None]:
        moving = [each for each in videos if np.isfinite(each.motion)]
        if not moving:
            return {"motion": None, "flicker": None}
        motion = np.mean([each.motion for each in moving]) * self._params.buckets.fps
        return {"motion": float(motion), "flicker": float(np.mean([each.flicker for each in moving]))}

    def _groups(self, samples: list[_Sample]) -> list[str]:
        """What each depends on: a validation file that it starts from or has the caption of, or else its prompt."""
        has_many_prompts = len({each.request.prompt for each in samples}) >= _PROMPTS_AS_GROUPS
        groups = []
        for sample in samples:
            request = sample.request
            rows = [each.row for each in self._validation]
            if clip := request.clip:
                files = {row.sha256 for row in rows if (row.source, row.path) == (clip.source, clip.path)}
            else:
                files = {row.sha256 for row in rows if request.prompt in row.captions}
            if len(files) == 1 and has_many_prompts:
                groups.append(files.pop())
            else:
                groups.append(request.prompt if has_many_prompts else request.name)
        return groups

    def _nearest(self, sample: _Sample) -> tuple[RealClip, float] | None:
        """The file that a video starts from is no copy."""
        given = sample.request.clip and (sample.request.clip.source, sample.request.clip.path)
        clips = [each for each in self._training if (each.row.source, each.row.path) != given]
        if not clips:
            return None
        number, similarity = scores.nearest(sample.features, [each.features for each in clips])
        return clips[number], similarity

    def _is_copy(self, similarity: float) -> bool:
        return similarity >= self._params.evaluate.copy_threshold

    def _write_nearest(self) -> list[dict[str, Any]]:
        """For each of the trained model's videos, the closest copies first."""
        matches = [(sample, *found) for sample in self._trained if (found := self._nearest(sample))]
        rows = self._training_rows
        written = {}
        is_nearest = rows["sample_id"].isin([each[1].row.sample_id for each in matches])
        for row, frames in self._cache.read(rows.filter(is_nearest).read()):
            written[row.sample_id] = f"nearest/{row.sample_id:016x}.mp4"
            write_mp4(self._generated.folder / written[row.sample_id], frames, self._params.buckets.fps)
        return [
            {
                "prompt": sample.request.prompt,
                "mp4": sample.request.files["mp4"],
                "similarity": similarity,
                "is_copy": self._is_copy(similarity),
                "clip": {name: getattr(clip.row, name) for name in ("source", "path", "unit", "start")}
                | {"length": clip.row.step * clip.row.frames, "mp4": written.get(clip.row.sample_id)},
            }
            for sample, clip, similarity in sorted(matches, key=lambda each: -each[2])
        ]

    def _by_step(self) -> list[dict[str, Any]]:
        """Each step that has the videos of the last one that was sampled: the same prompts, noise and settings."""
        generated = self._generated
        progress = generated.progress
        if not (progress and (progress / "progress.json").is_file() and self._validation):
            return []
        requests = {(f"{each.request.name}.mp4", each.request.prompt): each.request for each in self._trained}
        steps: dict[int, dict[tuple[VideoRequest, str | None], Path]] = {}
        for video in read_json(progress / "progress.json")["samples"]:
            if request := requests.get((video["mp4"].partition("-")[2], video["prompt"])):
                steps.setdefault(video["step"], {})[request, video.get("settings")] = progress / video["mp4"]
        if not steps:
            return []
        compared = list(steps[max(steps)])
        final = {(each, generated.trained.settings_of(each)): each.files["mp4"] for each in requests.values()}
        steps.setdefault(self._params.train.steps, {key: generated.folder / name for key, name in final.items()})

        entries = []
        for step, files in sorted(steps.items()):
            if all(key in files for key in compared):
                samples = [_Sample(key[0], self._cache.of_video(files[key])) for key in compared]
                copies = sum(self._is_copy(found[1]) for found in map(self._nearest, samples) if found)
                likeness = self._likeness(samples)
                entries.append({"step": step, "videos": len(samples), "likeness": likeness, "copies": copies})
        return entries


def _of_like_kind(rows: LazyTable, frames: int) -> LazyTable:
    """Videos for videos and images for images, if there are such."""
    alike = rows.filter((rows["frames"] > 1) == (frames > 1))
    return alike if len(alike) else rows


def _likeliest_copied(rows: LazyTable, prompts: list[str], regularization: list[str], most: int) -> pd.DataFrame:
    """Those that have a prompt as their caption, and then others, with those of `regularization` sources last.

    Ids are hashes, so the first are a fair choice.
    """

    def has_prompt(batch: pd.DataFrame) -> np.ndarray:
        captions = batch["captions"].explode()
        return np.asarray(batch.index.isin(captions.index[captions.isin(prompts).to_numpy(bool)]))

    order = np.lexsort((rows.has("source", *regularization), ~rows.compute(has_prompt, ["captions"])))
    return rows.take(order[:most]).read()


def _announce(quality: dict[str, Any]) -> None:
    trained = quality["trained"]
    if trained["likeness"] is None:
        say("The videos have no likeness or distance: those need a validation clip whose file can be read.")
    else:
        clips = pluralize(quality["validation_clips"], "validation clip")
        text = f"Likeness of {pluralize(trained['videos'], 'video')} to {clips}: {trained['likeness']:.3f}"
        if base := quality["base"]:
            after = (quality["paired"] or trained)["likeness"]
            text += (
                f". Of the base model's {base['videos']:,}: {base['likeness']:.3f} before, {after:.3f} after training"
            )
        say(text)
    if copies := [each for each in quality["nearest"] if each["is_copy"]]:
        names = [each["mp4"] for each in copies]
        reasons = [f"{each['similarity']:.3f} like {printable(each['clip']['path'])}" for each in copies]
        warn(
            f"near copies of training clips (evaluate.copy_threshold): {len(copies):,} of {trained['videos']:,} "
            f"generated videos. Export an earlier step, or add footage.{listing(names, reasons, '')}"
        )
