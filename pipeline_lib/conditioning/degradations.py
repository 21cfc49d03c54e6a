"""Draws which degradations a video's conditioning frames get, and how strong they are. `encode` applies them."""

from dataclasses import dataclass

import numpy as np

from pipeline_lib.config.schema import Degradations, Downsampling, Noising

_FACTORS = (2, 4, 8)


@dataclass(frozen=True)
class Degradation:
    """What is done to one video's pixels, in this order. The defaults do nothing."""

    spatial: int = 1  # Downsample height and width by this factor, and upsample again.
    temporal: int = 1  # Keep every Nth frame, and hold it.
    noise: float = 0.0  # s in (1 − s)·x + s·noise
    noise_seed: int = 0

    @classmethod
    def draw(cls, settings: Degradations, rng: np.random.Generator) -> "Degradation":
        """Draw each pixel degradation by its probability, at a strength from its range."""
        # The same draws whatever the settings, so that an edit to one degradation leaves the others as they were.
        spatial = _draw_factor(settings.downsample_spatial, rng)
        temporal = _draw_factor(settings.downsample_temporal, rng)
        noise = draw_strength(settings.gaussian_pixel, rng)
        noise_seed = int(rng.integers(2**63))
        if not noise:  # An unused seed would give equal copies different cache keys.
            noise_seed = 0
        return cls(spatial, temporal, noise, noise_seed)


def draw_strength(settings: Noising, rng: np.random.Generator) -> float:
    """The strength of Gaussian noise: from the settings' range with their probability, and otherwise 0."""
    chance = rng.random()
    strength = rng.uniform(*settings.strength)
    if chance < settings.probability:
        return strength
    return 0.0


def _draw_factor(settings: Downsampling, rng: np.random.Generator) -> int:
    """A downsampling factor: from the settings' range with their probability, and otherwise 1."""
    chance = rng.random()
    place = rng.random()
    lowest, highest = settings.strength
    factors = [factor for factor in _FACTORS if lowest <= factor <= highest]
    if chance < settings.probability:
        return factors[int(place * len(factors))]
    return 1
