"""The keys of cached latents and embeddings. A key covers all that decides an item's numbers, and nothing else."""

import math
from collections.abc import Iterable

import pandas as pd

from pipeline_lib.conditioning.cached import CachedCondition, CachedConditions
from pipeline_lib.conditioning.cached_inputs import CachedInputs, EncodedWindow
from pipeline_lib.config.schema import Params
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.models.spec import ModelSpec
from pipeline_lib.utils.hashing import digest
from pipeline_lib.window import ON_SHOW, WINDOW_COLUMNS, Window

# Raise one when a change to the code gives other numbers for the same input.
LATENT_CACHE_VERSION = 1
TEXT_CACHE_VERSION = 1


class CacheKeys:
    """For one model under one set of params."""

    def __init__(self, params: Params, spec: ModelSpec, identity: ModelIdentity) -> None:
        self.spec = spec
        precision = params.extract.precision
        # A recipe is left out where there is none, so that what was cached before it existed is found.
        vae_recipe = [spec.vae_recipe] if spec.vae_recipe else []
        text_recipe = [spec.text_recipe] if spec.text_recipe else []
        self._vae = digest(*identity.of(spec.latent_components), precision, *vae_recipe)
        self._text_encoder = digest(
            *identity.of(text_components(spec, identity)), spec.text_length, precision, *text_recipe
        )
        self._tile = params.extract.tile or math.inf
        self._tiled_vae = digest(self._vae, "tiles", str(self._tile))
        self.conditions = CachedConditions(params, spec, digest(*identity.of(spec.image_components)))
        self.inputs = CachedInputs(params, spec, self._vae_at, digest(*identity.of(spec.audio_components)))

    def beside(self, window: EncodedWindow) -> list[CachedCondition]:
        """All that is cached beside a window's latent."""
        return [*self.conditions.of(window.latent_key, window.frames), *self.inputs.of(window)]

    def _vae_at(self, height: int, width: int) -> str:
        return self._tiled_vae if max(height, width) > self._tile else self._vae

    def of_latents(self, rows: pd.DataFrame) -> list[str]:
        """For rows of the samples table."""
        columns = rows[list(WINDOW_COLUMNS)].astype({"unit": object, "corrections": object})
        windows = map(Window.of, columns.itertuples())
        return [
            latent_key(sha256, window, self._vae_at(window.height, window.width))
            for sha256, window in zip(rows["sha256"].tolist(), windows, strict=True)
        ]

    def of_caption(self, caption: str) -> str:
        return text_key(caption, self._text_encoder)

    def of_captions(self, captions: Iterable[str]) -> dict[str, str]:
        """Each distinct caption -> its key."""
        return {caption: self.of_caption(caption) for caption in sorted(set(captions))}


def text_components(spec: ModelSpec, identity: ModelIdentity) -> list[str]:
    """Those that the spec names, and any other that diffusers' naming shows to be one, such as `text_encoder_2`."""
    others = {name for name in identity.digests if name.startswith(("text_encoder", "tokenizer"))}
    return [*spec.text_components, *sorted(others - set(spec.text_components))]


def latent_key(sha256: str, window: Window, encoder: str) -> str:
    """`encoder` stands for the VAE's bytes and `extract.precision`."""
    frames = [window.unit, float(window.start), float(window.step), int(window.frames)]
    crop = [list(map(int, window.crop))] if any(window.crop) else []
    # Each is left out where it changes nothing, so that what was stored without it is found.
    timing = [{"until": float(window.until)}] if window.until not in (ON_SHOW, math.inf) else []
    corrections = [window.corrections] if window.corrections else []
    size = int(window.height), int(window.width)
    return digest("latent", LATENT_CACHE_VERSION, sha256, frames, *size, encoder, *crop, *timing, *corrections)


def text_key(caption: str, encoder: str) -> str:
    """`encoder` stands for the bytes of the text model and tokenizer, the length and `extract.precision`."""
    return digest("text", TEXT_CACHE_VERSION, caption, encoder)
