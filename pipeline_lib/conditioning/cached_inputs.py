"""What is cached of a window's controls, reference images, loss mask and sound, and which control a sample gets.

Like those of `cached.py`, the keys follow from the window's own, and from the bytes of each file that goes in.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from pipeline_lib.conditioning.cached import CACHE_VERSION, CachedCondition, ConditionKind, trained_masks
from pipeline_lib.conditioning.control import FILE, HOLES, NONE, Control, trained_controls
from pipeline_lib.conditioning.masks import IDENTITY, FrameMask, gives_images
from pipeline_lib.config.schema import Params
from pipeline_lib.dataset.extra_inputs import ExtraInputs
from pipeline_lib.models.spec import ControlInput, ModelSpec
from pipeline_lib.randomness import Draws, Purpose, ids_of
from pipeline_lib.utils.hashing import digest

_AUDIO_VERSION = 2  # Raise it when the same window gets other sound.


class EncodedWindow(NamedTuple):
    """What the keys need of a row of the latents table."""

    latent_key: str
    frames: int
    height: int
    width: int
    extra_inputs: str = ""

    @classmethod
    def of(cls, row: Any) -> Self:
        return cls(row.latent_key, int(row.frames), int(row.height), int(row.width), row.extra_inputs)

    @property
    def inputs(self) -> ExtraInputs:
        return ExtraInputs.parse(self.extra_inputs)


def draw_kind(kinds: Mapping[str, float], draws: Draws) -> str:
    """One sample's kind of control, from their probabilities."""
    if len(kinds) == 1:
        return next(iter(kinds))
    bounds = np.cumsum(list(kinds.values()))
    return list(kinds)[np.searchsorted(bounds[:-1], draws.rng(Purpose.CONTROL).random(), "right")]


class CachedInputs:
    def __init__(self, params: Params, spec: ModelSpec, vae_at: Callable[[int, int], str], audio_vae: str) -> None:
        """`vae_at` stands for the VAE as it encodes frames of a height and width, and `audio_vae` for that model."""
        self._spec = spec
        self._vae_at = vae_at
        self._audio_vae = audio_vae
        self._seed = params.data.seed
        self._variants = params.train.control.variants
        self._has_loss_masks = params.train.loss_mask.enabled
        self.loss_floor = params.train.loss_mask.floor
        self.kinds = trained_controls(params)
        self._masks = list(trained_masks(params).probabilities) if spec.control is ControlInput.CHANNELS else [IDENTITY]

    def __bool__(self) -> bool:
        has_controls = self._spec.control is ControlInput.CHANNELS or list(self.kinds) != [NONE]
        return has_controls or self._has_loss_masks or self._spec.audio is not None

    def of(self, window: EncodedWindow) -> list[CachedCondition]:
        """All that training may ask for, each once."""
        if not self:
            return []
        controls = (
            self._control(window, kind, mask, number)
            for kind in self.kinds
            for mask in self._masks
            for number in range(self._variants)
        )
        items = [item for control in dict.fromkeys(controls) for item in self.of_control(window, control)]
        items += [*self.references(window), *filter(None, [self.loss_mask(window), self.audio(window)])]
        return list({each.key: each for each in items}.values())

    def control(self, window: EncodedWindow, kind: str, mask: str, draws: Draws) -> Control:
        """One of the cached variants of this kind of control, with the frames of this mask."""
        return self._control(window, kind, mask, int(draws.rng(Purpose.CONTROL_VARIANT).integers(self._variants)))

    def of_control(self, window: EncodedWindow, control: Control) -> list[CachedCondition]:
        """For a model that takes tokens, the control video. For one that takes channels, its two parts and its mask."""
        if self._spec.control is ControlInput.CHANNELS:
            return list(self._channels(window, control))
        if control.kind == NONE:
            return []
        key = digest(ConditionKind.CONTROL, CACHE_VERSION, window.latent_key, self._recipe(window, control))
        return [CachedCondition(ConditionKind.CONTROL, key, control=control)]

    def references(self, window: EncodedWindow) -> list[CachedCondition]:
        """Clips of one size that have the same image share its latent."""
        size = window.height, window.width
        kind = ConditionKind.REFERENCE
        return [
            CachedCondition(kind, digest(kind, CACHE_VERSION, each.content, size, self._vae_at(*size)), extra=each)
            for each in window.inputs.references
        ]

    def loss_mask(self, window: EncodedWindow) -> CachedCondition | None:
        if not (self._has_loss_masks and (mask := window.inputs.loss_mask)):
            return None
        key = digest(ConditionKind.LOSS_MASK, CACHE_VERSION, window.latent_key, mask.content)
        return CachedCondition(ConditionKind.LOSS_MASK, key, extra=mask)

    def audio(self, window: EncodedWindow) -> CachedCondition | None:
        """The store holds its latent or, as a failure, the reason why the window has no sound."""
        if self._spec.audio is None or window.frames == 1:
            return None
        key = digest(ConditionKind.AUDIO, _AUDIO_VERSION, window.latent_key, self._audio_vae, self._spec.fps)
        return CachedCondition(ConditionKind.AUDIO, key)

    def _control(self, window: EncodedWindow, kind: str, mask: str, variant: int) -> Control:
        has_frames = self._spec.control is ControlInput.CHANNELS and mask != IDENTITY
        if not (has_frames or kind == HOLES):
            return Control(kind)
        draws = Draws(self._seed, variant, int(ids_of([window.latent_key])[0]))
        seed = int(draws.rng(Purpose.HOLES).integers(2**63)) if kind == HOLES else 0
        if not has_frames:
            return Control(kind, seed)
        spec = self._spec
        frames = np.arange(window.frames)
        latent_frames = FrameMask.named(mask, spec.latent_frames(window.frames), draws.rng(Purpose.MASK)).given
        is_given = latent_frames[-(-frames // spec.temporal_compression)]
        if gives_images(mask):  # The last frame of each latent frame, as for other models.
            is_given &= frames % spec.temporal_compression == 0
        return Control(kind, seed, tuple(frames[is_given].tolist()))

    def _channels(self, window: EncodedWindow, control: Control) -> Iterator[CachedCondition]:
        """A part that is all grey is the same for every clip of its shape, and is encoded once."""
        inputs = window.inputs
        is_file = control.kind == FILE
        has_mask = control.kind == HOLES or (is_file and inputs.mask is not None)
        has_video = control.kind not in (NONE, HOLES) and not (is_file and inputs.control is None)
        own = window.latent_key, self._recipe(window, control)
        blank = digest("blank", CACHE_VERSION, window[1:4], self._vae_at(window.height, window.width))

        # What is shared is made without this clip's files, whose faults must not be stored under its key.
        if has_mask:
            key = digest(ConditionKind.INACTIVE, CACHE_VERSION, *own)
            yield CachedCondition(ConditionKind.INACTIVE, key, control=control)
        else:
            key = (
                digest(ConditionKind.INACTIVE, CACHE_VERSION, window.latent_key, control.given)
                if control.given
                else blank
            )
            yield CachedCondition(ConditionKind.INACTIVE, key, control=Control(given=control.given))
        if has_video:
            yield CachedCondition(
                ConditionKind.REACTIVE, digest(ConditionKind.REACTIVE, CACHE_VERSION, *own), control=control
            )
        else:
            yield CachedCondition(ConditionKind.REACTIVE, blank, control=Control())
        if has_mask or control.given:
            key = digest(ConditionKind.CONTROL_MASK, CACHE_VERSION, *own)
            yield CachedCondition(ConditionKind.CONTROL_MASK, key, control=control)

    @staticmethod
    def _recipe(window: EncodedWindow, control: Control) -> list[object]:
        files = (window.inputs.control, window.inputs.mask) if control.kind == FILE else ()
        return [control.kind, control.seed, control.given, [each and each.content for each in files]]
