"""Draw a sample's mask, and read from the store what that mask gives."""

import torch
from torch import Tensor

from pipeline_lib.conditioning.cached import ConditionKind, start_kind
from pipeline_lib.conditioning.degradations import draw_strength
from pipeline_lib.conditioning.masks import FrameMask, MaskGenerator, is_degraded
from pipeline_lib.conditioning.visual import FirstImage, VisualConditioning, build_conditioning, conditioning_latents
from pipeline_lib.extraction.jobs import extras_of
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.project import Project
from pipeline_lib.randomness import Draws, Purpose
from pipeline_lib.store.tensors import read_tensor


class ConditioningReader:
    def __init__(self, project: Project, identity: ModelIdentity, masks: MaskGenerator) -> None:
        self._project, self._spec, self._masks = project, project.model.spec, masks
        self._extras = extras_of(project, identity)

    def mask(self, latent_frames: int, draws: Draws) -> FrameMask:
        return self._extras.givable(self._masks(latent_frames, draws.rng(Purpose.MASK)))

    def stills(self, latent_frames: int, draws: Draws) -> list[int]:
        return list(self._extras.stills(self.mask(latent_frames, draws)))

    def read(self, latent_key: str, moments: Tensor, draws: Draws) -> VisualConditioning:
        """For one sample, whose own stored latent is `moments`."""
        if not (self._masks.gives_frames or self._spec.image):
            return VisualConditioning()
        mask, latents, image = self.mask(moments.shape[1], draws), None, None
        if mask.given.any() and is_degraded(mask.name):
            latents = self._degraded(latent_key, moments, mask, draws)
        elif mask.given.any():
            latents = conditioning_latents(self._with_stills(latent_key, moments, mask), self._spec)
        if self._spec.image:
            features = self._item(latent_key, ConditionKind.FEATURES) if self._spec.image.features else None
            image = FirstImage(self._item(latent_key, start_kind(self._spec.image)), features)
        return build_conditioning(self._spec, mask.given, latents, image, draws)

    def _with_stills(self, latent_key: str, moments: Tensor, mask: FrameMask) -> Tensor:
        """A user gives an image, or a video's first frame, by itself; in a video's latent it has seen the others."""
        moments = moments.clone()
        for place, kind in self._extras.stills(mask).items():
            moments[:, place] = self._item(latent_key, kind)[:, place if kind is ConditionKind.EACH else 0]
        return moments

    def _degraded(self, latent_key: str, moments: Tensor, mask: FrameMask, draws: Draws) -> Tensor:
        settings, rng = self._project.params.train.degradations, draws.rng(Purpose.DEGRADATION)
        if variant := self._extras.variant(latent_key, int(rng.random() * settings.variants)):
            stored = read_tensor(self._project.store.latents, variant.key)
            moments = stored[:, : len(mask.given)].clone()
            if 0 in self._extras.stills(mask):
                moments[:, 0] = stored[:, -1]
        else:
            moments = self._with_stills(latent_key, moments, mask)
        latents = conditioning_latents(moments, self._spec)
        if strength := draw_strength(settings.gaussian_feature, rng):
            noise = torch.from_numpy(draws.normal(Purpose.DEGRADATION_NOISE, tuple(latents.shape)))
            return latents.lerp(noise, strength)
        return latents

    def _item(self, latent_key: str, kind: ConditionKind) -> Tensor:
        return read_tensor(self._project.store.latents, self._extras.extra(latent_key, kind).key)
