"""CogVideoX's rules, read from a checkpoint's configs."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipeline_lib.config.schema import Model
from pipeline_lib.models.cogvideox import CHUNK_FRAMES
from pipeline_lib.models.loading.components import Component, Components
from pipeline_lib.models.loading.hub import Repository
from pipeline_lib.models.spec import ImageInput, LatentSpace, ModelSpec, encoder_size
from pipeline_lib.models.unsupported import unsupported
from pipeline_lib.utils.hashing import digest

_BLOCK_LAYERS = (
    *((f"attn1.to_{each}", each) for each in "qkv"),
    ("attn1.to_out.0", "attn_out"),
    ("ff.net.0.proj", "ff_proj"),
    ("ff.net.2", "ff_out"),
)
_SCHEDULERS = ("CogVideoXDDIMScheduler", "CogVideoXDPMScheduler")
_SCHEDULE_KEYS = (
    *("num_train_timesteps", "beta_start", "beta_end", "beta_schedule", "trained_betas"),
    *("snr_shift_scale", "rescale_betas_zero_snr"),
)
_LONGEST = 161  # frames, of 1.5
_GUIDANCE = 6.0  # the pipeline's default
_MAX_POSITIONS = 1024  # Its positions are computed for each shape, so this only keeps out typing errors.


def read_cogvideox(repository: Repository, settings: Model, root: Path) -> tuple[ModelSpec, Components]:
    components = {
        role: Component(repository, role) for role in ("vae", "text_encoder", "tokenizer", "transformer", "scheduler")
    }
    transformer, vae, scheduler = (components[role].config for role in ("transformer", "vae", "scheduler"))
    latents = cogvideox_latents(vae)
    if transformer.get("_class_name") != "CogVideoXTransformer3DModel":
        raise unsupported(repository, f"holds a {transformer.get('_class_name')}")
    if scheduler.get("_class_name") not in _SCHEDULERS or scheduler.get("prediction_type") != "v_prediction":
        raise unsupported(repository, f"has another scheduler than a {' or '.join(_SCHEDULERS)} with v_prediction")
    image, channels = None, len(latents.latents_mean)
    if transformer["in_channels"] == 2 * channels:
        # With this flag the pipeline divides the image's latent by the factor that it multiplies a video's by.
        scale = vae["scaling_factor"] ** -2 if vae.get("invert_scale_latents") else 1.0
        image = ImageInput(drawn=True, scale=scale)
    elif transformer["in_channels"] != channels:
        raise unsupported(repository, "takes other conditions than a text and a first image")

    width = transformer["num_attention_heads"] * transformer["attention_head_dim"]
    learned, patch_frames = transformer.get("use_learned_positional_embeddings"), transformer.get("patch_size_t") or 1
    native = (
        transformer["sample_height"] * latents.spatial_compression,
        transformer["sample_width"] * latents.spatial_compression,
    )
    usual = range(17, _LONGEST + 1, 16) if patch_frames > 1 else ()
    spec = ModelSpec(
        family="cogvideox",
        **asdict(latents),
        text_length=transformer["max_text_seq_length"],
        text_dim=transformer["text_embed_dim"],
        text_is_fixed=bool(learned or not transformer.get("use_rotary_positional_embeddings")),
        text_is_padded=True,
        text_is_joined=True,
        patch=transformer["patch_size"],
        patch_frames=patch_frames,
        layers=transformer["num_layers"],
        width=width,
        ffn_dim=4 * width,
        other_weights=width
        * (12 * transformer["num_layers"] * transformer["time_embed_dim"] + transformer["text_embed_dim"]),
        max_positions=_MAX_POSITIONS,
        fixed_size=native if learned else None,
        # At any other length, diffusers puts computed positions in the place of the learned ones.
        usual_frames=(transformer["sample_frames"],) if learned else tuple(usual),
        image=image,
        frame_timesteps=False,
        blocks="transformer_blocks",
        block_layers=_BLOCK_LAYERS,
        noise_schedule_digest=digest([scheduler.get(key) for key in _SCHEDULE_KEYS]),
        shift=1.0,
        guidance=_GUIDANCE,
    )
    return spec, components


def cogvideox_latents(vae: dict[str, Any]) -> LatentSpace:
    channels = vae["latent_channels"]
    halvings = int(vae["temporal_compression_ratio"]).bit_length() - 1
    shrinks = [8 if level < halvings else 4 for level in range(len(vae["block_out_channels"]))]
    return LatentSpace(
        **encoder_size(vae["block_out_channels"], vae["layers_per_block"], shrinks, 27),
        temporal_compression=int(vae["temporal_compression_ratio"]),
        frame_multiple=CHUNK_FRAMES,
        spatial_compression=2 ** (len(vae["block_out_channels"]) - 1),
        latents_mean=(0.0,) * channels,
        latents_std=(1 / vae["scaling_factor"],) * channels,
        causal=False,
        vae_recipe=f"chunks of {CHUNK_FRAMES}, no tiles",
    )
