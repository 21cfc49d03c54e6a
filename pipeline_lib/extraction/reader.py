"""Read back what extraction cached: latents, text embeddings, and the visual conditioning that a mask calls for."""

from dataclasses import dataclass

from torch import Tensor

from pipeline_lib.conditioning.cached import ConditionKind, start_kind
from pipeline_lib.conditioning.encode import degrade_latents
from pipeline_lib.conditioning.masks import FrameMask, MaskGenerator, is_degraded
from pipeline_lib.conditioning.visual import FirstImage, VisualConditioning, build_conditioning, conditioning_latents
from pipeline_lib.extraction.cache_keys import CacheKeys
from pipeline_lib.models.spec import PROMPT_EMBEDS, ModelSpec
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

    def conditioning(self, latent_key: str, moments: Tensor, masks: MaskGenerator, draws: Draws) -> VisualConditioning:
        """Sample a mask for one sample, whose own latent is `moments`, and read what that mask calls for."""
        spec = self.spec
        if not (masks.gives_frames or spec.image):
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
