"""Controls: the second video that a model follows, from a clip's own file or derived from the clip. No torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pipeline_lib.config.schema import Params

NONE = "none"
FILE = "file"
HOLES = "holes"
GREY = 127.5
"""What a VAE sees as zero, and so what stands where there is nothing."""

_CANNY_THRESHOLDS = (100, 200)
_BLUR_SHARE = 1 / 32  # the Gaussian's standard deviation, of a frame's shorter side
_MOST_HOLES = 3
_HOLE_SIDES = (0.2, 0.6)  # of a frame's


def _edges(frame: np.ndarray) -> np.ndarray:
    import cv2  # Here, since it takes a while to import.

    return cv2.Canny(frame, *_CANNY_THRESHOLDS)[..., None].repeat(3, axis=-1)


def _grey(frame: np.ndarray) -> np.ndarray:
    import cv2

    return cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)[..., None].repeat(3, axis=-1)


def _blur(frame: np.ndarray) -> np.ndarray:
    import cv2

    return cv2.GaussianBlur(frame, (0, 0), _BLUR_SHARE * min(frame.shape[:2]))


FILTERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {"edges": _edges, "grey": _grey, "blur": _blur}
"""The controls that are derived frame by frame, by their keys in `train.control`."""


def trained_controls(params: Params) -> dict[str, float]:
    """The probability of each kind of control that can be drawn. `none` takes what the others leave."""
    shares = params.train.control.probabilities
    shares[NONE] = round(1 - math.fsum(shares.values()), 6)
    return {kind: share for kind, share in shares.items() if share > 0}


def usual_control(params: Params) -> str:
    """The kind that validation uses: the most probable, and `none` only if no other is trained."""
    shares = {kind: share for kind, share in trained_controls(params).items() if kind != NONE}
    return max(shares, key=shares.__getitem__, default=NONE)


@dataclass(frozen=True)
class Control:
    """How one sample's control is made."""

    kind: str = NONE
    seed: int = 0  # of its holes
    given: tuple[int, ...] = ()  # the frames at which it is the clip itself, for a model without frame masks

    def pixels(
        self, clip: np.ndarray, control: np.ndarray | None = None, mask: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The control video as float16 [T, H, W, 3], and bool [T, H, W] that is true where the model is to generate.

        All three are uint8 [T, H, W, 3]. `control` and `mask` are the clip's files, which only the kind `file` reads.
        """
        generated = np.ones(clip.shape[:3], bool)
        if self.kind == HOLES:
            generated = _holes(clip.shape[:3], np.random.Generator(np.random.Philox(key=self.seed)))
        elif self.kind == FILE and mask is not None:
            generated = mask.max(-1) > GREY  # in any colour

        if self.kind in FILTERS:
            video = np.stack([FILTERS[self.kind](np.ascontiguousarray(frame)) for frame in clip]).astype(np.float16)
        elif self.kind == FILE and control is not None:
            video = control.astype(np.float16)
        else:
            video = greyed(clip, generated)
        video[list(self.given)] = clip[list(self.given)]
        generated[list(self.given)] = False
        return video, generated


def greyed(video: np.ndarray, where: np.ndarray) -> np.ndarray:
    """As float16, with grey at the pixels of `where`, bool [T, H, W]."""
    return np.where(where[..., None], np.float16(GREY), video).astype(np.float16)


def _holes(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """A few boxes. Half of them stand still, and the others move in a line, as a mask that tracks a subject does."""
    size = np.array(shape[1:])
    holes = np.zeros(shape, bool)
    for _ in range(rng.integers(1, _MOST_HOLES + 1)):
        sides = np.ceil(rng.uniform(*_HOLE_SIDES, 2) * size).astype(int)
        first, last = rng.random((2, 2)) * (size - sides)
        if rng.random() < 0.5:
            last = first
        for frame, (top, left) in zip(holes, np.linspace(first, last, len(holes)).astype(int), strict=True):
            frame[top : top + sides[0], left : left + sides[1]] = True
    return holes
