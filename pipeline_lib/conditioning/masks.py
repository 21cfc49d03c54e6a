"""Frame masks: which latent frames are given, and which are to be generated."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from pipeline_lib.errors import closest_match

IDENTITY = "identity"
ALIASES = {
    "none": IDENTITY,
    "i2v": "image_head",
    "i2v_head": "image_head",
    "i2v_tail": "image_tail",
    "i2v_loop": "image_head_tail",
    "intepolate": "interpolate",  # as Open-Sora's configs spell it
}
_ROUNDING = 1e-6

MaskRule = Callable[[np.ndarray, np.random.Generator], np.ndarray]
"""The numbers 0 to T − 1, for a T of 2 or more -> whether each of those frames is given."""


def _quarter(frame: np.ndarray, rng: np.random.Generator) -> int:
    return int(rng.integers(1, max(1, len(frame) // 4), endpoint=True))


def _both_ends(frame: np.ndarray, length: int) -> np.ndarray:
    """Of two frames, only the first."""
    return (frame < length) | (frame[::-1] < min(length, len(frame) - length - 1))


def _quarter_anywhere(frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    length = _quarter(frame, rng)
    start = rng.integers(len(frame) - length, endpoint=True)
    return (start <= frame) & (frame < start + length)


def _either_end(frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (frame if rng.random() < 0.5 else frame[::-1]) < rng.integers(1, len(frame))


def _scattered(frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    given = rng.random(len(frame)) < rng.uniform(0.1, 0.9)
    return frame != rng.integers(len(frame)) if given.all() else given


def _first_half(frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return frame < len(frame) // 2


# The order is part of every seeded result.
_RULES: dict[str, MaskRule] = {
    "image_head": lambda frame, rng: frame == 0,
    "image_tail": lambda frame, rng: frame[::-1] == 0,
    "image_head_tail": lambda frame, rng: _both_ends(frame, 1),
    "image_random": lambda frame, rng: frame == rng.integers(len(frame)),
    "quarter_head": lambda frame, rng: frame < _quarter(frame, rng),
    "quarter_tail": lambda frame, rng: frame[::-1] < _quarter(frame, rng),
    "quarter_head_tail": lambda frame, rng: _both_ends(frame, _quarter(frame, rng)),
    "quarter_random": _quarter_anywhere,
    "v2v_head": _first_half,
    "v2v_tail": lambda frame, rng: _first_half(frame[::-1], rng),
    "other": _either_end,
    "interpolate": lambda frame, rng: frame % 2 == rng.integers(2),
    "random": _scattered,
    "v2v_head_noisy": _first_half,
    "other_noisy": _either_end,
    IDENTITY: lambda frame, rng: frame < 0,
}


@dataclass(frozen=True)
class FrameMask:
    name: str
    given: np.ndarray  # bool [T]

    @classmethod
    def named(cls, name: str, frames: int, rng: np.random.Generator) -> "FrameMask":
        if frames < 1:
            raise ValueError(f"frames is {frames}, and must be 1 or more")
        name = _canonical(name)
        return cls(name, _RULES[name](np.arange(frames), rng) if frames > 1 else np.zeros(1, bool))

    @property
    def generated(self) -> np.ndarray:
        """bool [T], never all false."""
        return ~self.given


class MaskGenerator:
    """Draws a mask by its probability. `identity` takes what the others leave, whatever it is given."""

    def __init__(self, probabilities: Mapping[str, float]) -> None:
        shares = dict.fromkeys(_RULES, 0.0)
        for name, probability in probabilities.items():
            if not 0 <= probability <= 1:
                raise ValueError(f"the probability of {name} is {probability}, and must be from 0 to 1")
            shares[_canonical(name)] += probability
        left = 1 - math.fsum(share for name, share in shares.items() if name != IDENTITY)
        if left < -_ROUNDING:
            raise ValueError(f"the masks other than identity add up to {1 - left:.6g}, and may add up to 1 at most")
        shares[IDENTITY] = left if left > _ROUNDING else 0
        self.probabilities = {name: share for name, share in shares.items() if share}
        """Of the masks that can be drawn, under their main names."""

    @property
    def gives_frames(self) -> bool:
        return list(self.probabilities) != [IDENTITY]

    def __call__(self, frames: int, rng: np.random.Generator) -> FrameMask:
        """A mask for this many latent frames."""
        bounds = np.cumsum(list(self.probabilities.values()))
        chosen = np.searchsorted(bounds[:-1], rng.random(), "right")
        return FrameMask.named(list(self.probabilities)[chosen], frames, rng)


def gives_images(name: str) -> bool:
    """Whether each given frame is a picture by itself, rather than part of a video."""
    return name.startswith("image_")


def is_degraded(name: str) -> bool:
    return name.endswith("_noisy")


def _canonical(name: str) -> str:
    if name not in _RULES and name not in ALIASES:
        raise ValueError(f"there is no mask {name}. Nearest valid: {closest_match(name, [*_RULES, *ALIASES])}")
    return ALIASES.get(name, name)
