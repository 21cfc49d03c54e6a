"""Frame masks: which latent frames are conditioning frames, and which are generated. Imports no torch."""

import importlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias, overload

import numpy as np

from pipeline_lib.errors import closest_match

if TYPE_CHECKING:
    import torch

AnyGenerator: TypeAlias = "np.random.Generator | torch.Generator"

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
"""The numbers 0 to T − 1, for a T of 2 or more -> whether each is a conditioning frame."""


def _quarter(frame: np.ndarray, rng: np.random.Generator) -> int:
    """A random length, from one frame to a quarter of the frames."""
    return int(rng.integers(1, max(1, len(frame) // 4), endpoint=True))


def _both_ends(frame: np.ndarray, length: int) -> np.ndarray:
    """`length` frames at each end, but fewer at the tail where none would be left to generate."""
    return (frame < length) | (frame[::-1] < min(length, len(frame) - length - 1))


def _quarter_anywhere(frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    length = _quarter(frame, rng)
    start = rng.integers(len(frame) - length, endpoint=True)
    return (start <= frame) & (frame < start + length)


def _either_end(frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if rng.random() >= 0.5:
        frame = frame[::-1]
    return frame < rng.integers(1, len(frame))


def _scattered(frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    conditioning = rng.random(len(frame)) < rng.uniform(0.1, 0.9)
    if conditioning.all():
        return frame != rng.integers(len(frame))
    return conditioning


def _first_half(frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return frame < len(frame) // 2


@dataclass(frozen=True)
class _MaskType:
    """How a named mask is drawn, and what its conditioning frames stand for."""

    rule: MaskRule
    images: bool = False  # Each conditioning frame is an image by itself, not part of a video.
    degraded: bool = False  # The conditioning frames come from a degraded copy of the video.
    may_end_alone: bool = False  # A last frame without its neighbour stands for an image.


# The order is part of every seeded result.
_MASKS = {
    "image_head": _MaskType(lambda frame, rng: frame == 0, images=True),
    "image_tail": _MaskType(lambda frame, rng: frame[::-1] == 0, images=True, may_end_alone=True),
    "image_head_tail": _MaskType(lambda frame, rng: _both_ends(frame, 1), images=True, may_end_alone=True),
    "image_random": _MaskType(lambda frame, rng: frame == rng.integers(len(frame)), images=True, may_end_alone=True),
    "quarter_head": _MaskType(lambda frame, rng: frame < _quarter(frame, rng)),
    "quarter_tail": _MaskType(lambda frame, rng: frame[::-1] < _quarter(frame, rng), may_end_alone=True),
    "quarter_head_tail": _MaskType(lambda frame, rng: _both_ends(frame, _quarter(frame, rng)), may_end_alone=True),
    "quarter_random": _MaskType(_quarter_anywhere, may_end_alone=True),
    "v2v_head": _MaskType(_first_half),
    "v2v_tail": _MaskType(lambda frame, rng: _first_half(frame[::-1], rng), may_end_alone=True),
    "other": _MaskType(_either_end, may_end_alone=True),
    "interpolate": _MaskType(lambda frame, rng: frame % 2 == rng.integers(2)),
    "random": _MaskType(_scattered),
    "v2v_head_noisy": _MaskType(_first_half, degraded=True),
    "other_noisy": _MaskType(_either_end, degraded=True),
    IDENTITY: _MaskType(lambda frame, rng: frame < 0),
}


@dataclass(frozen=True)
class FrameMask:
    """One sample's mask. `given` is bool [T], and true at the conditioning frames."""

    name: str
    given: np.ndarray

    @classmethod
    def named(cls, name: str, frames: int, rng: AnyGenerator) -> "FrameMask":
        """Draw the mask of this name for this many latent frames. A single frame is always generated."""
        if frames < 1:
            raise ValueError(f"frames is {frames}, and must be 1 or more")
        name = _canonical(name)
        if frames == 1:
            return cls(name, np.zeros(1, bool))
        return cls(name, _MASKS[name].rule(np.arange(frames), numpy_generator(rng)))

    @property
    def generated(self) -> np.ndarray:
        """bool [T], true at the frames that the model generates. There is always one."""
        return ~self.given


class MaskGenerator:
    """Draws frame masks, from a mapping of mask names to probabilities.

    `identity`, which has no conditioning frames, takes what the others leave, whatever its own entry says.
    """

    def __init__(self, probabilities: Mapping[str, float]) -> None:
        shares = dict.fromkeys(_MASKS, 0.0)
        for name, probability in probabilities.items():
            if not 0 <= probability <= 1:
                raise ValueError(f"the probability of {name} is {probability}, and must be from 0 to 1")
            shares[_canonical(name)] += probability
        left = 1 - math.fsum(share for name, share in shares.items() if name != IDENTITY)
        if left < -_ROUNDING:
            raise ValueError(f"the masks other than identity add up to {1 - left:.6g}, and may add up to 1 at most")
        shares[IDENTITY] = 0
        if left > _ROUNDING:
            shares[IDENTITY] = left
        self.probabilities = {name: share for name, share in shares.items() if share}
        """The probability of each mask that can be drawn, with aliases resolved."""

    @property
    def gives_frames(self) -> bool:
        """Whether any mask with conditioning frames can be drawn."""
        return list(self.probabilities) != [IDENTITY]

    def __call__(self, frames: int, rng: AnyGenerator) -> FrameMask:
        """Draw one sample's mask for this many latent frames, from a NumPy or torch generator."""
        rng = numpy_generator(rng)
        bounds = np.cumsum(list(self.probabilities.values()))
        chosen = np.searchsorted(bounds[:-1], rng.random(), "right")
        return FrameMask.named(list(self.probabilities)[chosen], frames, rng)

    @overload
    def batch(
        self, batch_size: int, frames: int, generator: AnyGenerator, *, return_names: Literal[False] = False
    ) -> "torch.Tensor": ...

    @overload
    def batch(
        self, batch_size: int, frames: int, generator: AnyGenerator, *, return_names: Literal[True]
    ) -> "tuple[torch.Tensor, list[str]]": ...

    def batch(
        self, batch_size: int, frames: int, generator: AnyGenerator, *, return_names: bool = False
    ) -> "torch.Tensor | tuple[torch.Tensor, list[str]]":
        """Draw a mask for each sample: a bool tensor [B, T] on the CPU, true at the conditioning frames.

        With `return_names`, also each sample's mask name. Those that end in `_noisy` ask for degradations.
        """
        if batch_size < 1:
            raise ValueError(f"batch_size is {batch_size}, and must be 1 or more")
        masks = [self(frames, generator) for _ in range(batch_size)]
        tensor = importlib.import_module("torch").from_numpy(np.stack([mask.given for mask in masks]))
        if return_names:
            return tensor, [mask.name for mask in masks]
        return tensor


def numpy_generator(generator: AnyGenerator) -> np.random.Generator:
    """A NumPy generator as it is, or a new one seeded by a draw from a torch generator, which that advances."""
    if isinstance(generator, np.random.Generator):
        return generator
    torch_module = importlib.import_module("torch")
    if not isinstance(generator, torch_module.Generator):
        raise TypeError(f"expected a torch.Generator or a numpy.random.Generator, not {type(generator).__name__}")
    seed = torch_module.randint(2**62, (2,), generator=generator, device=generator.device)
    return np.random.default_rng(seed.tolist())


def gives_images(name: str) -> bool:
    """Whether each conditioning frame of this mask is an image by itself, rather than part of a video."""
    return _MASKS[_canonical(name)].images


def is_degraded(name: str) -> bool:
    """Whether this mask's conditioning frames get the degradations."""
    return _MASKS[_canonical(name)].degraded


def may_end_alone(name: str) -> bool:
    """Whether this mask can condition on the last frame as an image, which must then be encoded by itself."""
    return _MASKS[_canonical(name)].may_end_alone


def _canonical(name: str) -> str:
    if name not in _MASKS and name not in ALIASES:
        raise ValueError(f"there is no mask {name}. Nearest valid: {closest_match(name, [*_MASKS, *ALIASES])}")
    return ALIASES.get(name, name)
