"""A clip's extra inputs: its control video, masks and reference images, as the tables hold them."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # Decoder processes import this module, and have no use for the schema, which is slow to build.
    from pipeline_lib.config.schema import Params

_ASPECT_TOLERANCE = 0.05  # Depth and pose models round a picture's sides to their own multiples.


class Role(StrEnum):
    """The values are the keys of `data.columns` and `data.folders`, and are stored in tables."""

    CONTROL = "control"
    MASK = "mask"  # white where the model is to generate
    REFERENCE = "reference"
    LOSS_MASK = "loss_mask"  # white where the loss counts

    @property
    def noun(self) -> str:
        return {Role.CONTROL: "control video", Role.REFERENCE: "reference image"}.get(self, self.replace("_", " "))


class ExtraInput(NamedTuple):
    role: Role
    path: str  # within its clip's source
    sha256: str = ""
    corrections: str = ""  # see `MediaInfo`
    is_inverted: bool = False  # for a mask that is white where the clip is kept

    @property
    def content(self) -> tuple[str, str, bool]:
        """All that decides its pixels. Its name does not."""
        return self.sha256, self.corrections, self.is_inverted


@dataclass(frozen=True)
class ExtraInputs:
    every: tuple[ExtraInput, ...] = ()

    @staticmethod
    @lru_cache(maxsize=4096)
    def parse(text: str) -> "ExtraInputs":
        """From a table's column `extra_inputs`."""
        records = json.loads(text or "[]")
        return ExtraInputs(tuple(ExtraInput(**each | {"role": Role(each["role"])}) for each in records))

    def as_text(self) -> str:
        return json.dumps([each._asdict() for each in self.every], ensure_ascii=False) if self.every else ""

    @property
    def control(self) -> ExtraInput | None:
        return self._first(Role.CONTROL)

    @property
    def mask(self) -> ExtraInput | None:
        return self._first(Role.MASK)

    @property
    def loss_mask(self) -> ExtraInput | None:
        """Other trainers call this one a mask, so that serves where there is no other."""
        return self._first(Role.LOSS_MASK) or self.mask

    @property
    def references(self) -> list[ExtraInput]:
        return [each for each in self.every if each.role is Role.REFERENCE]

    def _first(self, role: Role) -> ExtraInput | None:
        return next((each for each in self.every if each.role is role), None)


@dataclass(frozen=True)
class WantedInputs:
    """Which extra inputs the params train on. No others are looked for."""

    most: Mapping[Role, int] = field(default_factory=dict)  # of each role, for one clip
    needs_control: bool = False  # whether a clip with neither a control video nor a mask is left out
    has_control: bool = False  # of any kind, so that a file that is named as an input is no footage

    @classmethod
    def of(cls, params: "Params") -> "WantedInputs":
        control = params.train.control
        has_loss_mask = params.train.loss_mask.enabled
        most = {
            Role.CONTROL: int(control.file > 0),
            Role.MASK: int(control.file > 0 or has_loss_mask),
            Role.REFERENCE: control.references,
            Role.LOSS_MASK: int(has_loss_mask),
        }
        has_control = any(control.probabilities.values())
        return cls({role: number for role, number in most.items() if number}, control.file > 0, has_control)

    def __bool__(self) -> bool:
        return bool(self.most) or self.has_control


def counted(texts: Iterable[str]) -> dict[Role, int]:
    """How many of these rows have an input of each role."""
    counts = dict.fromkeys(Role, 0)
    for text in texts:
        for role in {each.role for each in ExtraInputs.parse(text).every}:
            counts[role] += 1
    return {role: number for role, number in counts.items() if number}


def has_other_aspect(own: tuple[int, int], clip: tuple[int, int]) -> bool:
    """Whether an input of this height and width could not be resized to its clip's without stretching."""
    return abs(math.log(own[1] / own[0] * clip[0] / clip[1])) > _ASPECT_TOLERANCE
