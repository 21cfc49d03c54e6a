"""How generated videos compare with real clips. docs/quality.md explains each score."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import cv2
import numpy as np

_FLOW_SIDE = 96  # frames are scaled to the area of a square of this side
_GROUPS_FOR_AN_ERROR = 3


@dataclass(frozen=True)
class VideoFeatures:
    """All that the scores need of one video."""

    frames: np.ndarray  # [N, dim]: the encoder's view of evenly spaced frames, each of length 1
    motion: float  # in frame sides for each frame; NaN for an image
    flicker: float  # in 8-bit levels; NaN for an image

    @property
    def appearance(self) -> np.ndarray:
        """[dim], of length 1."""
        mean = self.frames.mean(0)
        return np.asarray(mean / np.linalg.norm(mean))

    @property
    def descriptor(self) -> np.ndarray:
        """Its appearance, how much each feature changes from frame to frame, and its motion and flicker."""
        steps = np.diff(self.frames, axis=0)
        change = np.sqrt(np.square(steps).sum(0) / max(1, len(steps)))
        dynamics = np.log1p(np.nan_to_num([self.motion * _FLOW_SIDE, self.flicker]))
        return np.concatenate([self.appearance, change, dynamics], dtype=np.float64)


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float | None  # the standard error, if the sets are large enough to tell it


def motion_and_flicker(video: np.ndarray) -> tuple[float, float]:
    """Of uint8 [T, H, W, 3]: the mean optical flow, and the mean change that the flow does not explain."""
    if len(video) < 2:
        return math.nan, math.nan
    scale = _FLOW_SIDE / math.sqrt(video.shape[1] * video.shape[2])
    size = round(video.shape[2] * scale), round(video.shape[1] * scale)
    # Brightness alone: a generated video is read from an MP4, whose coarse colours would count as flicker.
    frames = [
        cv2.resize(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), size, interpolation=cv2.INTER_AREA) for frame in video
    ]
    estimator: Any = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    places = np.indices(size[::-1], np.float32)[::-1].transpose(1, 2, 0)  # [H, W, x and y]
    speeds = []
    errors = []
    for before, after in pairwise(frames):
        flow = estimator.calc(before, after, None)
        moved_back = cv2.remap(after, places + flow, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        speeds.append(np.linalg.norm(flow, axis=2).mean())
        errors.append(cv2.absdiff(moved_back, before).mean())
    return float(np.mean(speeds)) / _FLOW_SIDE, float(np.mean(errors))


def likeness(samples: Sequence[VideoFeatures], real: Sequence[VideoFeatures]) -> float:
    """The mean cosine similarity of each sample to the real clip that is most like it."""
    similarities = _appearances(samples) @ _appearances(real).T
    return float(similarities.max(1).mean())


def nearest(sample: VideoFeatures, clips: Sequence[VideoFeatures]) -> tuple[int, float]:
    """Which clip a sample is most nearly a copy of, and how nearly.

    Each of its frames is matched with the clip's closest, so a copy is found in any order and at any speed.
    """
    similarities = [(sample.frames @ clip.frames.T).max(1).mean() for clip in clips]
    return int(np.argmax(similarities)), float(max(similarities))


def distance(
    samples: Sequence[VideoFeatures],
    sample_groups: Sequence[str],
    real: Sequence[VideoFeatures],
    real_groups: Sequence[str],
) -> Estimate | None:
    """The squared maximum mean discrepancy (MMD) between two sets, with a Gaussian kernel of width 1.

    It is the unbiased estimate, so it can be below zero. Videos of one group, such as the windows of one file, are not
    independent, so their pairs are left out. The error is the jackknife's, over groups. None unless each set has two.
    """
    if min(len(set(sample_groups)), len(set(real_groups))) < 2:
        return None
    points = np.stack([each.descriptor for each in (*samples, *real)])
    lengths = np.square(points).sum(1)
    kernel = np.exp(points @ points.T - lengths[:, None] / 2 - lengths / 2)
    _, groups = np.unique([*sample_groups, *real_groups], return_inverse=True)
    is_sample = np.arange(len(points)) < len(samples)
    are_independent = groups[:, None] != groups

    def mean_kernel(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Over all pairs, and then without each group in turn."""
        pairs = are_independent & rows[:, None] & columns
        totals = []
        for values in (kernel * pairs, pairs):
            of_groups = np.bincount(groups, values.sum(0) + values.sum(1))
            totals.append(values.sum() - np.concatenate([[0], of_groups]))
        return np.asarray(totals[0] / np.maximum(totals[1], 1))

    within = mean_kernel(is_sample, is_sample) + mean_kernel(~is_sample, ~is_sample)
    value, *without_each = within - 2 * mean_kernel(is_sample, ~is_sample)
    if min(len(set(sample_groups)), len(set(real_groups))) < _GROUPS_FOR_AN_ERROR:
        return Estimate(float(value), None)
    return Estimate(float(value), math.sqrt((len(without_each) - 1) * np.var(without_each)))


def _appearances(videos: Sequence[VideoFeatures]) -> np.ndarray:
    return np.stack([each.appearance for each in videos])
