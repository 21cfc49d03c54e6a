"""What is stored beside a window's latent, so that training can give a model what a user can give it."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass
from enum import StrEnum

import numpy as np

from pipeline_lib.conditioning.degradations import Degradation
from pipeline_lib.conditioning.masks import IDENTITY, FrameMask, MaskGenerator, gives_images, is_degraded
from pipeline_lib.config.schema import Params
from pipeline_lib.models.spec import ImageInput, ModelSpec
from pipeline_lib.randomness import Draws, Purpose, ids_of
from pipeline_lib.utils.hashing import digest

RECIPE = 1  # Raise it when a change to the code gives other numbers for the same window.


class ConditionKind(StrEnum):
    FIRST = "first"  # frame, encoded alone
    LAST = "last"
    EACH = "each"  # latent frame's last frame, encoded alone
    PADDED = "padded"  # the first frame, followed by grey ones
    FEATURES = "features"  # of the first frame, from the image encoder
    DEGRADED = "degraded"  # and then, unless the VAE is causal, its first frame alone


def start_kind(image: ImageInput) -> ConditionKind:
    """That of an image-to-video model's image."""
    return ConditionKind.PADDED if image.padded else ConditionKind.FIRST


@dataclass(frozen=True)
class CachedCondition:
    kind: ConditionKind
    key: str
    degradation: Degradation | None = None


class CachedConditions:
    """An extra's key follows from that of its window's latent, so no table lists it."""

    def __init__(self, params: Params, spec: ModelSpec, image_encoder: str) -> None:
        """`image_encoder` stands for the bytes of that model, if there is one."""
        self._spec, self._image_encoder = spec, image_encoder
        self._degradations, self._seed = params.train.degradations, params.data.seed
        masks = MaskGenerator(params.train.masks.model_dump()).probabilities
        self._variants = self._degradations.variants if any(map(is_degraded, masks)) else 0
        kinds = {spec.image and start_kind(spec.image), *(kind for mask in masks for kind in self._stills_of(mask))}
        self._kinds = [kind for kind in ConditionKind if kind in kinds]
        if spec.image and spec.image.features:
            self._kinds.append(ConditionKind.FEATURES)

    def __bool__(self) -> bool:
        return bool(self._kinds or self._variants)

    def of(self, latent_key: str, frames: int) -> list[CachedCondition]:
        if frames == 1:  # No mask gives a still's only frame.
            return []
        variants = (self.variant(latent_key, number) for number in range(self._variants))
        return [*(self.extra(latent_key, kind) for kind in self._kinds), *dict.fromkeys(filter(None, variants))]

    def extra(self, latent_key: str, kind: ConditionKind) -> CachedCondition:
        return CachedCondition(
            kind, digest(kind, RECIPE, latent_key, self._image_encoder if kind is ConditionKind.FEATURES else "")
        )

    def variant(self, latent_key: str, number: int) -> CachedCondition | None:
        """None if it drew no degradation."""
        draws = Draws(self._seed, number, int(ids_of([latent_key])[0]))
        degradation = Degradation.draw(self._degradations, draws.rng(Purpose.DEGRADATION))
        if degradation == Degradation():
            return None
        return CachedCondition(
            ConditionKind.DEGRADED,
            digest(ConditionKind.DEGRADED, RECIPE, latent_key, astuple(degradation)),
            degradation,
        )

    def givable(self, mask: FrameMask) -> FrameMask:
        """Where a VAE's norms span a chunk, a first run that ends within one has seen the frames after it."""
        run, per_chunk = int(mask.given.argmin()), self._spec.frame_multiple // self._spec.temporal_compression
        given = mask.given.copy()
        given[run - (run - 1) % per_chunk : run] &= run == 0
        return FrameMask(mask.name, given)

    def stills(self, mask: FrameMask) -> dict[int, ConditionKind]:
        """The given frames that are images, and what holds each. Not those whose latent in the video is the same."""
        places, last = np.flatnonzero(mask.given).tolist(), len(mask.given) - 1
        if not gives_images(mask.name):  # A lone frame at either end is what a user's image is.
            ends = {0: 1, last: last - 1} if _may_end_alone(mask.name) else {0: 1}
            places = [place for place in places if place in ends and ends[place] not in places]
        kinds = {place: self._still_kind(mask.name, place) for place in places}
        return {place: kind for place, kind in kinds.items() if kind}

    def _still_kind(self, mask: str, place: int) -> ConditionKind | None:
        if self._spec.temporal_compression == 1 or (place == 0 and self._spec.causal):
            return None
        return (
            ConditionKind.FIRST if place == 0 else ConditionKind.EACH if mask == "image_random" else ConditionKind.LAST
        )

    def _stills_of(self, mask: str) -> Iterator[ConditionKind | None]:
        if mask != IDENTITY:
            yield self._still_kind(mask, 0)
        if _may_end_alone(mask):
            yield self._still_kind(mask, -1)


def _may_end_alone(mask: str) -> bool:
    return "tail" in mask or mask in ("image_random", "quarter_random", "other")
