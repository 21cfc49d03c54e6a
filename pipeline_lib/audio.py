"""Stereo sound, as it passes between files and models."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Audio:
    samples: np.ndarray  # float32 [2, N], from -1 to 1
    rate: int

    def lasting(self, seconds: float) -> "Audio":
        """Cut, or filled up with silence."""
        length = round(seconds * self.rate)
        return Audio(np.pad(self.samples[:, :length], ((0, 0), (0, max(0, length - self.samples.shape[1])))), self.rate)
