"""The spec of a model that is trained from scratch, as `model.scratch` describes it."""

import re
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from pipeline_lib.config.schema import BUILTIN, BUILTIN_16, BUILTIN_VAES, SCRATCH, Model
from pipeline_lib.errors import KeyProblem
from pipeline_lib.models.cogvideox.spec import cogvideox_latents
from pipeline_lib.models.loading.components import Component, Components, ModelSource
from pipeline_lib.models.loading.hub import Repository
from pipeline_lib.models.scratch import CHROMA_WAVES, LUMA_WAVES, SPATIAL_COMPRESSION, TEMPORAL_COMPRESSION
from pipeline_lib.models.spec import LatentSpace, ModelSpec, encoder_size
from pipeline_lib.models.wan.spec import WanArchitecture, clean_prompt, wan_latents
from pipeline_lib.utils.hashing import digest

if TYPE_CHECKING:
    from pipeline_lib.models.family import Family

# These name the built-in components in cache keys: one that gives other numbers needs another name.
VAE_NAMES = {BUILTIN: "builtin-dct-1", BUILTIN_16: "builtin-luma-dct-1"}
TEXT_ENCODER_NAME = "builtin-words-1"
TEXT_LENGTH = 16
TEXT_DIM = 64

# Constants, since numbers fitted to the data would let one new clip change every latent. One scale serves
# all channels: with one each, the faint ones count as much as the picture, and motion is not learned.
_BUILTIN_LATENTS = LatentSpace(
    temporal_compression=TEMPORAL_COMPRESSION,
    frame_multiple=TEMPORAL_COMPRESSION,
    spatial_compression=SPATIAL_COMPRESSION,
    latents_mean=(-0.7, 0.0, 0.0, 0.0) * 3,
    latents_std=(0.18,) * 12,
)
# Here a finer wave counts for more, though not for as much as the picture, so that corners are learned too.
_WAVES = (*LUMA_WAVES, *CHROMA_WAVES, *CHROMA_WAVES)
_BUILTIN_16_LATENTS = replace(
    _BUILTIN_LATENTS,
    latents_mean=(-0.7, *[0.0] * (len(_WAVES) - 1)),
    latents_std=tuple(round(0.2 * 0.4 ** (y + x + (0.5 if t == 2 else 0)), 4) for t, y, x in _WAVES),
)
# In the demo a caption says something new about motion only under heavy noise. At 5, some seeds learn it far later.
_BUILTIN_SHIFT = 10.0
_SHIFT = 3.0  # Wan's, at 480p
_T5_LENGTH = 128
_IMAGE_VAE_SCALE = 0.18215  # diffusers' default; the first Stable Diffusion VAEs give none


@dataclass(frozen=True, kw_only=True)
class ScratchSpec(ModelSpec):
    """Any transformer of the sizes in `model.scratch`, over the VAE and the text encoder that it names."""

    @classmethod
    def read(cls, source: ModelSource) -> tuple[Self, Components]:
        settings = source.settings.scratch
        components = {}
        for role, name, built_in in (
            ("vae", settings.vae, BUILTIN_VAES),
            ("text_encoder", settings.text_encoder, (BUILTIN,)),
        ):
            if name not in built_in:
                repository = Repository.find(name, source.root, f"model.scratch.{role}", partial(list, built_in))
                components[role] = Component.within(repository, role)
        text_length, text_dim = TEXT_LENGTH, TEXT_DIM
        if encoder := components.get("text_encoder"):
            components["tokenizer"] = Component(encoder.repository, "tokenizer", encoder.alone, has_weights=False)
            text_length, text_dim = _text_sizes(encoder, source.settings)
        width = settings.heads * settings.head_dim
        latents = _BUILTIN_16_LATENTS if settings.vae == BUILTIN_16 else _BUILTIN_LATENTS
        spec = cls(
            family=source.family,
            **asdict(_latents(components["vae"]) if "vae" in components else latents),
            text_length=text_length,
            text_dim=text_dim,
            patch=2,
            layers=settings.layers,
            width=width,
            ffn_dim=settings.ffn_dim,
            other_weights=width * (8 * width + text_dim),
            shift=_SHIFT if "vae" in components else _BUILTIN_SHIFT,
            guidance=2.0,
        )
        return spec, components

    def built_in_digests(self, settings: Model) -> dict[str, str]:
        sizes = settings.scratch.model_dump(exclude={"vae", "text_encoder"})
        # Runs that began before there was a choice keep their keys, and another family has its own first weights.
        if settings.scratch.init == "pytorch" or settings.name != SCRATCH:
            del sizes["init"]
        vae = VAE_NAMES.get(settings.scratch.vae, VAE_NAMES[BUILTIN])
        return {"vae": vae, "text_encoder": TEXT_ENCODER_NAME, "transformer": digest(sizes)}

    @property
    def has_lora(self) -> bool:
        return False  # There are no trained weights to adapt.

    def clean_prompt(self, caption: str) -> str:
        return clean_prompt(caption)


@dataclass(frozen=True, kw_only=True)
class WanScratchSpec(ScratchSpec, WanArchitecture):
    """`model.name: scratch`, which has Wan's architecture."""

    description = SCRATCH

    @staticmethod
    def family_class() -> "type[Family]":
        from pipeline_lib.models.scratch.model import WanScratchFamily

        return WanScratchFamily


def _latents(vae: Component) -> LatentSpace:
    readers = {
        "AutoencoderKL": _image_latents,
        "AutoencoderKLWan": wan_latents,
        "AutoencoderKLCogVideoX": cogvideox_latents,
    }
    if (kind := vae.config.get("_class_name")) not in readers:
        supported = f"{', '.join((*BUILTIN_VAES, *readers))}, such as stabilityai/sd-vae-ft-mse"
        raise KeyProblem(vae.key, f"{vae.repository.name} holds {kind or 'no VAE'}. Supported: {supported}")
    return readers[kind](vae.config)


def _image_latents(vae: dict[str, Any]) -> LatentSpace:
    channels, scale = vae["latent_channels"], vae.get("scaling_factor", _IMAGE_VAE_SCALE)
    widths = vae["block_out_channels"]
    return LatentSpace(
        **encoder_size(widths, vae.get("layers_per_block", 1), [4] * len(widths), 9),
        temporal_compression=1,
        frame_multiple=1,
        spatial_compression=2 ** (len(vae["block_out_channels"]) - 1),
        latents_mean=tuple(vae.get("latents_mean") or [vae.get("shift_factor") or 0.0] * channels),
        latents_std=tuple(each / scale for each in vae.get("latents_std") or [1.0] * channels),
    )


def _text_sizes(encoder: Component, settings: Model) -> tuple[int, int]:
    """The length that `auto` means, and the width."""
    config = encoder.config
    if (kind := config.get("model_type")) in ("t5", "umt5"):
        return _T5_LENGTH, config["d_model"]
    if kind not in ("clip", "clip_text_model"):
        supported = f"{BUILTIN}, T5, UMT5 and CLIP, such as google/flan-t5-base"
        raise KeyProblem(
            encoder.key, f"{encoder.repository.name} holds {kind or 'no text model'}. Supported: {supported}"
        )
    config = config.get("text_config") or config
    positions = config.get("max_position_embeddings", 77)  # A whole CLIP's config leaves out the defaults.
    if settings.text_length != "auto" and settings.text_length > positions:
        raise KeyProblem("model.text_length", f"this CLIP has {positions} positions. Nearest valid: {positions}")
    return positions, config.get("hidden_size", 512)


def words_of(caption: str) -> list[str]:
    """The built-in text encoder's tokens."""
    return re.findall(r"\w+", caption.casefold())
