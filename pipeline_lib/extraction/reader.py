"""Read back what extraction cached: latents, text embeddings, sound, and the conditioning that a sample calls for."""

from dataclasses import dataclass

from torch import Tensor

from pipeline_lib.conditioning.cached import ConditionKind, start_kind
from pipeline_lib.conditioning.cached_inputs import EncodedWindow
from pipeline_lib.conditioning.control import NONE, Control
from pipeline_lib.conditioning.encode import degrade_latents
from pipeline_lib.conditioning.extra import control_conditioning
from pipeline_lib.conditioning.masks import FrameMask, MaskGenerator, is_degraded
from pipeline_lib.conditioning.visual import FirstImage, VisualConditioning, build_conditioning, conditioning_latents
from pipeline_lib.extraction.cache_keys import CacheKeys
from pipeline_lib.models.spec import PROMPT_EMBEDS, ControlInput, ModelSpec
from pipeline_lib.randomness import Draws, Purpose
from pipeline_lib.store import Store
from pipeline_lib.store.tensors import read_named, read_tensor


@dataclass(frozen=True)
class CacheReader:
    store: Store
    keys: CacheKeys

    @property
    def spec(self) -> ModelSpec:
        return self.keys.spec

    def moments(self, latent_key: str) -> Tensor:
        """The mean and log-variance of the VAE's posterior, [2C, T, H, W], in the dtype that they were cached in."""
        return read_tensor(self.store.latents, latent_key)

    def text(self, text_key: str) -> dict[str, Tensor]:
        """What the text encoder gave for a caption."""
        main = PROMPT_EMBEDS if PROMPT_EMBEDS in self.spec.text_shapes() else None
        return read_named(self.store.text, text_key, main)

    def conditioning(
        self,
        window: EncodedWindow,
        moments: Tensor,
        masks: MaskGenerator,
        draws: Draws,
        kind: str = NONE,
        control_of: EncodedWindow | None = None,
    ) -> VisualConditioning:
        """Sample a mask for one sample, whose own latent is `moments`, and read that and this `kind` of control.

        `control_of` is another window of the same shape, whose control it is to get in the place of its own.
        """
        frames = self._frames(window.latent_key, moments, masks, draws)
        if self.spec.control is None:
            return frames
        inputs = self.keys.inputs
        source = control_of or window
        control = self.control(source, kind, masks, draws)
        parts = {each.kind: self.moments(each.key) for each in inputs.of_control(source, control)}
        references = [self.moments(each.key) for each in inputs.references(window)]
        return frames.with_control(control_conditioning(parts, references, self.spec))

    def control(self, window: EncodedWindow, kind: str, masks: MaskGenerator, draws: Draws) -> Control:
        mask = self.mask(self.spec.latent_frames(window.frames), masks, draws)
        return self.keys.inputs.control(window, kind, mask.name, draws)

    def loss_weights(self, window: EncodedWindow) -> Tensor | None:
        """[1, T, H, W], if it has a loss mask."""
        if not (item := self.keys.inputs.loss_mask(window)):
            return None
        floor = self.keys.inputs.loss_floor
        return floor + (1 - floor) * read_tensor(self.store.latents, item.key)

    def audio_moments(self, window: EncodedWindow) -> Tensor | None:
        """The mean and log-variance of its sound's latent, [2C, L], if it has sound."""
        if not (item := self.keys.inputs.audio(window)):
            return None
        _, [has_none] = self.store.latents.lookup([item.key])
        return None if has_none else read_tensor(self.store.latents, item.key)

    def _frames(self, latent_key: str, moments: Tensor, masks: MaskGenerator, draws: Draws) -> VisualConditioning:
        spec = self.spec
        if spec.control is ControlInput.CHANNELS or not (masks.gives_frames or spec.image):
            return VisualConditioning()
        mask = self.mask(moments.shape[1], masks, draws)
        latents = None
        if mask.given.any() and is_degraded(mask.name):
            latents = self._degraded(latent_key, moments, mask, draws)
        elif mask.given.any():
            latents = conditioning_latents(self._with_images(latent_key, moments, mask), spec)
        image = None
        if spec.image:
            features = self._condition(latent_key, ConditionKind.FEATURES) if spec.image.features else None
            image = FirstImage(self._condition(latent_key, start_kind(spec.image)), features)
        return build_conditioning(spec, mask.given, latents, image, draws)

    def mask(self, latent_frames: int, masks: MaskGenerator, draws: Draws) -> FrameMask:
        return self.keys.conditions.without_leaks(masks(latent_frames, draws.rng(Purpose.MASK)))

    def _with_images(self, latent_key: str, moments: Tensor, mask: FrameMask) -> Tensor:
        """A user gives an image, or a video's first frame, by itself; in a video's latent it has seen the others."""
        moments = moments.clone()
        for place, kind in self.keys.conditions.image_frames(mask).items():
            moments[:, place] = self._condition(latent_key, kind)[:, place if kind is ConditionKind.EACH else 0]
        return moments

    def _degraded(self, latent_key: str, moments: Tensor, mask: FrameMask, draws: Draws) -> Tensor:
        conditions = self.keys.conditions
        settings = conditions.degradations
        rng = draws.rng(Purpose.DEGRADATION)
        if variant := conditions.degraded_variant(latent_key, int(rng.random() * settings.variants)):
            stored = self.moments(variant.key)
            moments = stored[:, : len(mask.given)].clone()
            if 0 in conditions.image_frames(mask):
                moments[:, 0] = stored[:, -1]
        else:
            moments = self._with_images(latent_key, moments, mask)
        latents = conditioning_latents(moments, self.spec)
        return degrade_latents(latents, settings.gaussian_feature, rng, draws.rng(Purpose.DEGRADATION_NOISE))

    def _condition(self, latent_key: str, kind: ConditionKind) -> Tensor:
        return read_tensor(self.store.latents, self.keys.conditions.of_kind(latent_key, kind).key)
