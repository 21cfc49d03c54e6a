"""CogVideoX's shapes, components and costs, read from a checkpoint's configs."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Self

from pipeline_lib.models.cogvideox import CHUNK_FRAMES
from pipeline_lib.models.cost import BatchShape, BlockMemory, ComputeMode, HiddenStates
from pipeline_lib.models.loading.components import Components, ModelSource
from pipeline_lib.models.spec import BlockLinear, ImageInput, LatentSpace, ModelSpec, encoder_size
from pipeline_lib.utils.hashing import digest

if TYPE_CHECKING:
    from pipeline_lib.models.family import Family

_SCHEDULERS = ("CogVideoXDDIMScheduler", "CogVideoXDPMScheduler")
_SCHEDULE_KEYS = (
    *("num_train_timesteps", "beta_start", "beta_end", "beta_schedule", "trained_betas"),
    *("snr_shift_scale", "rescale_betas_zero_snr"),
)
_LONGEST = 161  # frames, of 1.5
_GUIDANCE = 6.0  # the pipeline's default

# What a block saves, and the peak of its backward pass: by whether it is compiled, and whether its weights are frozen.
_IN_TRAINING = {
    (False, True): (HiddenStates(5.5, 5.6, 1), HiddenStates(9.4, 7.7, 1.65)),
    (False, False): (HiddenStates(7.4, 8, 2), HiddenStates(11.6, 12, 2)),
    (True, True): (HiddenStates(10.5, 0, 1), HiddenStates(16.4, 0, 2)),
    (True, False): (HiddenStates(13, 0, 2), HiddenStates(24, 0, 2)),
}
_IN_INFERENCE = HiddenStates(5, 3, 2)


@dataclass(frozen=True, kw_only=True)
class CogVideoXSpec(ModelSpec):
    """Text and video tokens pass through the blocks as one sequence."""

    description = "CogVideoX 2B, 5B, 5B-I2V, 1.5-5B and 1.5-5B-I2V, such as zai-org/CogVideoX-2b"
    pipelines = ("CogVideoXPipeline", "CogVideoXImageToVideoPipeline")
    blocks_name = "transformer_blocks"
    text_is_padded = True
    caption_words = 120  # Its text encoder reads 226 tokens.
    caption_style = (
        "in detailed, flowing prose, the subjects and how they look, what they do, the setting, the colours and "
        "light, and the framing and any camera movement"
    )

    @staticmethod
    def family_class() -> "type[Family]":
        from pipeline_lib.models.cogvideox.model import CogVideoXFamily

        return CogVideoXFamily

    @classmethod
    def read(cls, source: ModelSource) -> tuple[Self, Components]:
        components = source.components("vae", "text_encoder", "transformer")
        components |= source.components("tokenizer", "scheduler", has_weights=False)
        transformer, vae, scheduler = (components[role].config for role in ("transformer", "vae", "scheduler"))
        latents = cogvideox_latents(vae)
        if transformer.get("_class_name") != "CogVideoXTransformer3DModel":
            raise source.unsupported(f"holds a {transformer.get('_class_name')}")
        if scheduler.get("_class_name") not in _SCHEDULERS or scheduler.get("prediction_type") != "v_prediction":
            raise source.unsupported(f"has another scheduler than a {' or '.join(_SCHEDULERS)} with v_prediction")

        image = None
        channels = len(latents.latents_mean)
        if transformer["in_channels"] == 2 * channels:
            # With this flag the pipeline divides the image's latent by the factor that it multiplies a video's by.
            scale = vae["scaling_factor"] ** -2 if vae.get("invert_scale_latents") else 1.0
            image = ImageInput(sampled=True, scale=scale)
        elif transformer["in_channels"] != channels:
            raise source.unsupported("takes other conditions than a text and a first image")

        width = transformer["num_attention_heads"] * transformer["attention_head_dim"]
        has_learned_positions = transformer.get("use_learned_positional_embeddings")
        patch_frames = transformer.get("patch_size_t") or 1
        fixed_size = None
        usual_frames = tuple(range(17, _LONGEST + 1, 16)) if patch_frames > 1 else ()
        if has_learned_positions:
            compression = latents.spatial_compression
            fixed_size = transformer["sample_height"] * compression, transformer["sample_width"] * compression
            # At any other length, diffusers puts computed positions in the place of the learned ones.
            usual_frames = (transformer["sample_frames"],)
        modulation = 12 * transformer["num_layers"] * transformer["time_embed_dim"]
        spec = cls(
            family=source.family,
            **asdict(latents),
            text_length=transformer["max_text_seq_length"],
            text_dim=transformer["text_embed_dim"],
            text_is_fixed=bool(has_learned_positions or not transformer.get("use_rotary_positional_embeddings")),
            text_recipe="padded",
            patch=transformer["patch_size"],
            patch_frames=patch_frames,
            layers=transformer["num_layers"],
            width=width,
            ffn_dim=4 * width,
            other_weights=width * (modulation + transformer["text_embed_dim"]),
            fixed_size=fixed_size,
            usual_frames=usual_frames,
            image=image,
            noise_schedule_digest=digest([scheduler.get(key) for key in _SCHEDULE_KEYS]),
            shift=1.0,
            guidance=_GUIDANCE,
        )
        return spec, components

    def block_linears(self) -> tuple[BlockLinear, ...]:
        width = self.width
        return (
            *(BlockLinear(f"attn1.to_{each}", each, width, width) for each in "qkv"),
            BlockLinear("attn1.to_out.0", "attn_out", width, width),
            BlockLinear("ff.net.0.proj", "ff_proj", width, self.ffn_dim, is_ffn=True),
            BlockLinear("ff.net.2", "ff_out", self.ffn_dim, width, is_ffn=True),
        )

    def block_tokens(self, frames: int, height: int, width: int) -> int:
        return self.tokens(frames, height, width) + self.text_length

    def block_memory(self, shape: BatchShape, mode: ComputeMode) -> BlockMemory:
        hidden = self.hidden_bytes(shape, mode)
        # Its fp32 tensors come from autocast, which on a CPU leaves norms alone.
        fp32_ratio = 4 / mode.itemsize if mode.on_gpu else 1
        counts = *_IN_TRAINING[mode.compiled, mode.frozen], _IN_INFERENCE
        saved, backward, inference = (hidden * each.total(fp32_ratio, self.ffn_dim / self.width) for each in counts)
        return BlockMemory(hidden, hidden, saved, backward, inference)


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
