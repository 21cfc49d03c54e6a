"""Conditioning that is cached beside a window's latent, so that training can give a model what a user can give it."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass
from enum import StrEnum

import numpy as np

from pipeline_lib.conditioning.control import Control
from pipeline_lib.conditioning.degradations import Degradation
from pipeline_lib.conditioning.masks import (
    IDENTITY,
    FrameMask,
    MaskGenerator,
    gives_images,
    is_degraded,
    may_end_alone,
)
from pipeline_lib.config.phases import phases_of
from pipeline_lib.config.schema import Params
from pipeline_lib.dataset.extra_inputs import ExtraInput
from pipeline_lib.models.spec import ControlInput, ImageInput, ModelSpec
from pipeline_lib.randomness import Draws, Purpose, ids_of
from pipeline_lib.utils.hashing import digest

CACHE_VERSION = 1  # Raise it when a change to the code gives other numbers for the same window.


class ConditionKind(StrEnum):
    """The values are part of cache keys."""

    FIRST = "first"  # the first frame, encoded as an image
    LAST = "last"  # the last frame, encoded as an image
    EACH = "each"  # each latent frame's last frame, encoded as an image
    PADDED = "padded"  # the first frame, followed by frames of zeros
    FEATURES = "features"  # of the first frame, from the image encoder
    DEGRADED = "degraded"  # a degraded copy and then, unless the VAE is causal, its first frame as an image
    # Those of `cached_inputs.py`:
    CONTROL = "control"  # a control video
    INACTIVE = "inactive"  # the part of one that is kept, with grey elsewhere
    REACTIVE = "reactive"  # the part that is to be generated, with grey elsewhere
    CONTROL_MASK = "control mask"  # which part that is
    REFERENCE = "reference"  # a reference image
    LOSS_MASK = "loss mask"
    AUDIO = "audio"

    @property
    def is_control_video(self) -> bool:
        return self in (ConditionKind.CONTROL, ConditionKind.INACTIVE, ConditionKind.REACTIVE)

    @property
    def is_video(self) -> bool:
        """Whether as many frames go through the VAE for it as for the window itself."""
        return self.is_control_video or self in (ConditionKind.PADDED, ConditionKind.DEGRADED)

    def images(self, spec: ModelSpec, frames: int) -> int:
        """How many single frames go through the VAE for it."""
        if self is ConditionKind.EACH:
            return spec.latent_frames(frames)
        if self is ConditionKind.DEGRADED:
            return 0 if spec.causal else 1
        return 1 if self in (ConditionKind.FIRST, ConditionKind.LAST, ConditionKind.REFERENCE) else 0


def start_kind(image: ImageInput) -> ConditionKind:
    """That of an image-to-video model's image."""
    return ConditionKind.PADDED if image.padded else ConditionKind.FIRST


def trained_masks(params: Params) -> MaskGenerator:
    """Those of all phases together, each phase counting alike."""
    phases = phases_of(params)
    return MaskGenerator({name: sum(each.masks[name] for each in phases) / len(phases) for name in phases[0].masks})


def usual_mask(params: Params) -> str:
    """That of validation. Without conditioning frames, experiments compare whatever their masks; if that is trained."""
    masks = trained_masks(params).probabilities
    return IDENTITY if IDENTITY in masks else max(masks, key=masks.__getitem__)


def has_frame_masks(params: Params, spec: ModelSpec) -> bool:
    """Whether some samples have clean frames among their latents. VACE takes such frames in its control instead."""
    return trained_masks(params).gives_frames and spec.control is not ControlInput.CHANNELS


@dataclass(frozen=True)
class CachedCondition:
    kind: ConditionKind
    key: str
    degradation: Degradation | None = None
    control: Control | None = None
    extra: ExtraInput | None = None  # a reference image's or a loss mask's file


class CachedConditions:
    """Which conditions each window needs. Their keys follow from that of its latent, so no table lists them."""

    def __init__(self, params: Params, spec: ModelSpec, image_encoder: str) -> None:
        """`image_encoder` stands for the bytes of that model, if there is one."""
        self._spec = spec
        self._image_encoder = image_encoder
        self._seed = params.data.seed
        self.degradations = params.train.degradations
        masks = trained_masks(params).probabilities if has_frame_masks(params, spec) else {}
        self._variants = self.degradations.variants if any(map(is_degraded, masks)) else 0
        kinds = {kind for mask in masks for kind in self._image_kinds_of(mask)}
        if spec.image:
            kinds.add(start_kind(spec.image))
        if spec.image and spec.image.features:
            kinds.add(ConditionKind.FEATURES)
        self._kinds = [kind for kind in ConditionKind if kind in kinds]

    def __bool__(self) -> bool:
        return bool(self._kinds or self._variants)

    def of(self, latent_key: str, frames: int) -> list[CachedCondition]:
        if frames == 1:  # An image has no conditioning frame.
            return []
        variants = (self.degraded_variant(latent_key, number) for number in range(self._variants))
        return [*(self.of_kind(latent_key, kind) for kind in self._kinds), *dict.fromkeys(filter(None, variants))]

    def of_kind(self, latent_key: str, kind: ConditionKind) -> CachedCondition:
        encoder = self._image_encoder if kind is ConditionKind.FEATURES else ""
        return CachedCondition(kind, digest(kind, CACHE_VERSION, latent_key, encoder))

    def degraded_variant(self, latent_key: str, number: int) -> CachedCondition | None:
        """None if no degradation fell to it."""
        draws = Draws(self._seed, number, int(ids_of([latent_key])[0]))
        degradation = Degradation.draw(self.degradations, draws.rng(Purpose.DEGRADATION))
        if degradation == Degradation():
            return None
        key = digest(ConditionKind.DEGRADED, CACHE_VERSION, latent_key, astuple(degradation))
        return CachedCondition(ConditionKind.DEGRADED, key, degradation)

    def without_leaks(self, mask: FrameMask) -> FrameMask:
        """Where a VAE's norms span a chunk, leading frames that end within one have seen the frames after them."""
        leading = int(mask.given.argmin())
        per_chunk = self._spec.frame_multiple // self._spec.temporal_compression
        given = mask.given.copy()
        if leading:
            given[leading - (leading - 1) % per_chunk : leading] = False
        return FrameMask(mask.name, given)

    def image_frames(self, mask: FrameMask) -> dict[int, ConditionKind]:
        """The conditioning frames that are images, and what holds each. Not those whose latent is the video's own."""
        places = np.flatnonzero(mask.given).tolist()
        if not gives_images(mask.name):  # A lone frame at either end is what a user's image is.
            last = len(mask.given) - 1
            neighbours = {0: 1, last: last - 1} if may_end_alone(mask.name) else {0: 1}
            places = [place for place in places if place in neighbours and neighbours[place] not in places]
        kinds = {place: self._image_kind(mask.name, place) for place in places}
        return {place: kind for place, kind in kinds.items() if kind}

    def _image_kind(self, mask: str, place: int) -> ConditionKind | None:
        if self._spec.temporal_compression == 1 or (place == 0 and self._spec.causal):
            return None
        if place == 0:
            return ConditionKind.FIRST
        return ConditionKind.EACH if mask == "image_random" else ConditionKind.LAST

    def _image_kinds_of(self, mask: str) -> Iterator[ConditionKind | None]:
        if mask != IDENTITY:
            yield self._image_kind(mask, 0)
        if may_end_alone(mask):
            yield self._image_kind(mask, -1)
