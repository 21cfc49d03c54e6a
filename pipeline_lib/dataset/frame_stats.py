"""What curation knows of each frame of a file."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

CACHE_VERSION = 2  # Raise it when a change to the code gives other measures, or another layout of them.
LONGEST_SIDE = 256

FRAME = np.dtype(
    [
        ("time", "<f8"),
        ("decodes", "?"),
        ("cut", "<f4"),  # how many times more it differs from the last frame than its neighbours do; 0 if only a little
        ("transition", "u1"),  # the `Transition` that it is part of
        ("motion", "<f4"),  # the share of the picture that has changed since...
        ("compared_with", "<u4"),  # ...this frame, which is never before a cut
        ("sharpness", "<f4"),
        ("highlights", "u1"),
        ("shadows", "u1"),
        ("dark", "u1", 4),  # black lines at the top, bottom, left and right; 255 if all is black
        ("edge", "u1", 4),  # how much of the line beside them is lit, of 255
        ("blend", "u1", 4),  # how much darker the first lit line is than the second, of 255: its share of bar
        ("thumbnail", "u1", 96),  # 8×8 of luma, and 4×4 of two chromas
    ]
)
FIRST_CACHE_VERSION = 1  # Release 1's, which marks no transitions.
_FIRST_FIELDS = [name for name in FRAME.names or () if name != "transition"]
_FIRST_FRAME = np.dtype([(name, FRAME[name]) for name in _FIRST_FIELDS])


class Transition(IntEnum):
    NONE = 0
    FADE = 1
    DISSOLVE = 2
    WIPE = 3


@dataclass(frozen=True)
class Measures:
    """The statistics of each frame of one file, as the store caches them."""

    frames: np.ndarray  # of FRAME; empty if the file cannot be read at all
    problem: str = ""  # why some frames do not decode

    def to_bytes(self) -> bytes:
        return self.problem.encode(errors="backslashreplace") + b"\0" + self.frames.tobytes()

    @classmethod
    def from_bytes(cls, content: bytes, cache_version: int = CACHE_VERSION) -> "Measures":
        end = content.index(0)
        if cache_version == FIRST_CACHE_VERSION:
            stored = np.frombuffer(content, _FIRST_FRAME, offset=end + 1)
            frames = np.zeros(len(stored), FRAME)
            frames[_FIRST_FIELDS] = stored
        else:
            frames = np.frombuffer(content, FRAME, offset=end + 1)
        return cls(frames, content[:end].decode())
