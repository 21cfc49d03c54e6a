"""Random draws that depend on what they are for, never on the device, the process or their order."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    """The numbers are part of every seeded result: add to them, never renumber."""

    POSTERIOR = 1
    NOISE = 2
    TIMESTEP = 3
    CAPTION_DROPOUT = 4
    SPLIT = 5
    KEEP = 6
    SAMPLE_ORDER = 7
    BATCH_ORDER = 8
    STEP_ORDER = 9
    GENERATION = 10
    CAPTION = 11
    MASK = 12
    DEGRADATION = 13
    DEGRADATION_NOISE = 14
    IMAGE_POSTERIOR = 15
    SAMPLING = 16
    LOSS = 17
    DROPOUT = 18
    CONTROL = 19
    CONTROL_VARIANT = 20
    HOLES = 21
    AUDIO_POSTERIOR = 22
    AUDIO_NOISE = 23
    AUDIO_GENERATION = 24
    UNIFORM_TIMESTEP = 25
    MIX = 26


@dataclass(frozen=True)
class Draws:
    """The source of every draw for one sample in one epoch."""

    seed: int
    epoch: int
    sample_id: int
    repeat: int = 0

    def rng(self, purpose: Purpose) -> np.random.Generator:
        # Philox counts upwards in the first word, so streams that differ in another never overlap.
        counter = np.array([0, purpose, self.epoch, self.repeat], np.uint64)
        key = np.array([self.seed, self.sample_id], np.uint64)
        return np.random.Generator(np.random.Philox(counter=counter, key=key))

    def normal(self, purpose: Purpose, shape: tuple[int, ...]) -> np.ndarray:
        return self.rng(purpose).standard_normal(shape, np.float32)


def ids_of(hex_digests: Iterable[str]) -> np.ndarray:
    return np.array([int(text[:16], 16) for text in hex_digests], np.uint64)


def scramble(ids: np.ndarray, *salts: int | np.ndarray) -> np.ndarray:
    """A well-mixed uint64 per id (the SplitMix64 finaliser), for draws over a whole table at once."""
    value = ids.astype(np.uint64)
    for salt in (0, *salts):
        value = (value ^ np.asarray(salt).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        value ^= value >> np.uint64(31)
    return value


def uniform(ids: np.ndarray, *salts: int | np.ndarray) -> np.ndarray:
    """One number in [0, 1) per id."""
    return (scramble(ids, *salts) >> np.uint64(11)) / 2.0**53
