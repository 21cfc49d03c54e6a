"""LTX-2's shapes, components and costs, read from a checkpoint's configs."""

import math
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Self

from pipeline_lib.models.cost import BatchShape, BlockMemory, ComputeMode, HiddenStates
from pipeline_lib.models.loading.components import Components, ModelSource
from pipeline_lib.models.spec import (
    PROMPT_EMBEDS,
    AudioSpace,
    BlockLinear,
    ControlInput,
    LatentSpace,
    Licence,
    ModelSpec,
)

if TYPE_CHECKING:
    from pipeline_lib.config.schema import Timesteps
    from pipeline_lib.models.family import Family

AUDIO_PROMPT_EMBEDS = "audio_prompt_embeds"
MEL_FRAMES_PER_LATENT = 4  # The audio VAE shrinks time and frequency alike.


_TEXT_LENGTH = 1024
_GUIDANCE = 3.0  # the pipeline's default
_AUDIO_GUIDANCE = 7.0  # and that for the sound
_USUAL_FPS = 24.0
_SHIFT_LINE = {"base_image_seq_len": 1024, "base_shift": 0.95, "max_image_seq_len": 4096, "max_shift": 2.05}
_SHRINKS = {"spatial": 4, "temporal": 2, "spatiotemporal": 8, "conv": 8}

# What a block saves, and the peak of its backward pass: by whether it is compiled, and whether its weights are frozen.
_IN_TRAINING = {
    (False, True): (HiddenStates(20, 10, 1, 5, 6), HiddenStates(30, 14, 2, 12, 10)),
    (False, False): (HiddenStates(30, 14, 2, 5, 8), HiddenStates(40, 18, 3, 20, 12)),
    (True, True): (HiddenStates(24, 0, 1, 0, 6), HiddenStates(34, 2, 2, 5, 10)),
    (True, False): (HiddenStates(30, 0, 2, 0, 8), HiddenStates(44, 2, 2, 14, 12)),
}
_IN_INFERENCE = HiddenStates(6, 4, 2, 10, 6)


@dataclass(frozen=True, kw_only=True)
class LTX2Spec(ModelSpec):
    """A block has two streams, the video and the sound. Each attends to itself, the text and the other."""

    description = "LTX-2.0, 2.3 and 2.5, such as diffusers/LTX-2.3-Diffusers"
    pipelines = ("LTX2Pipeline", "LTX2ImageToVideoPipeline", "LTX2ConditionPipeline", "LTX2InContextPipeline")
    blocks_name = comfy_blocks_name = "transformer_blocks"
    control = ControlInput.TOKENS
    control_argument = "reference_conditions=[LTX2ReferenceCondition(control)]"
    control_imports = ("from diffusers.pipelines.ltx2 import LTX2ReferenceCondition",)
    text_is_padded = True
    text_components = ("text_encoder", "tokenizer", "connectors")
    swaps_text_encoder = True
    licence = Licence(
        "LTX-2 Community License Agreement",
        "https://github.com/Lightricks/LTX-2",
        "From $10 million of yearly revenue, a company needs a paid licence.",
    )
    caption_words = 120
    caption_style = (
        "in one flowing paragraph and in the order in which it happens, the main action, the subjects and how they "
        "look, the setting and light, and the framing and any camera movement"
    )

    audio_width: int
    audio_text_dim: int
    gates: tuple[int, int] = (0, 0)  # the heads that have a gate, in the video's attentions and in the sound's
    shift_line: tuple[float, ...]  # the logarithm of the shift passes through these two: tokens, value, tokens, value

    @staticmethod
    def family_class() -> "type[Family]":
        from pipeline_lib.models.ltx2.model import LTX2Family

        return LTX2Family

    @classmethod
    def read(cls, source: ModelSource) -> tuple[Self, Components]:
        components = source.components("transformer", "vae", "audio_vae", "vocoder", "text_encoder", "connectors")
        components |= source.components("tokenizer", "scheduler", has_weights=False)
        configs = {role: each.config for role, each in components.items() if role != "tokenizer"}
        transformer = configs["transformer"]
        if transformer.get("_class_name") != "LTX2VideoTransformer3DModel":
            raise source.unsupported(f"holds a {transformer.get('_class_name')}")
        if (transformer["patch_size"], transformer["patch_size_t"]) != (1, 1):
            raise source.unsupported("has patches of more than one latent")
        if not all(configs["connectors"][f"{each}_connector_num_learnable_registers"] for each in ("video", "audio")):
            raise source.unsupported("has text connectors without registers")
        if not configs["scheduler"].get("use_dynamic_shifting"):
            raise source.unsupported(
                "has a scheduler of one fixed shift, as the distilled weights do. Train the `dev` ones"
            )
        return cls.of_configs(transformer, configs["vae"], configs["audio_vae"], configs["scheduler"]), components

    @classmethod
    def of_configs(
        cls, transformer: dict[str, Any], vae: dict[str, Any], audio_vae: dict[str, Any], scheduler: dict[str, Any]
    ) -> Self:
        heads = transformer["num_attention_heads"], transformer["audio_num_attention_heads"]
        width = heads[0] * transformer["attention_head_dim"]
        audio_width = heads[1] * transformer["audio_attention_head_dim"]
        text_dims = transformer["cross_attention_dim"], transformer["audio_cross_attention_dim"]
        # Outside the blocks, each stream has the timestep's embeddings: 14 matrices of its width, and more from 2.3 on.
        other_weights = (20 if transformer.get("cross_attn_mod") else 14) * (width**2 + audio_width**2)
        if transformer.get("use_prompt_embeddings", True):  # 2.0 projects the text itself.
            text_dims = (transformer["caption_channels"],) * 2
            other_weights += sum(each * (each + text_dims[0]) for each in (width, audio_width))
        line = tuple(scheduler.get(key, usual) for key, usual in _SHIFT_LINE.items())
        return cls(
            family="ltx2",
            **asdict(ltx_latents(vae)),
            text_length=_TEXT_LENGTH,
            text_dim=text_dims[0],
            audio_text_dim=text_dims[1],
            text_is_fixed=True,
            patch=1,
            layers=transformer["num_layers"],
            width=width,
            audio_width=audio_width,
            ffn_dim=4 * width,
            other_weights=other_weights,
            gates=(heads[0] * transformer.get("gated_attn", 0), heads[1] * transformer.get("audio_gated_attn", 0)),
            knows_first_frame=True,
            audio=AudioSpace(
                sample_rate=audio_vae["sample_rate"],
                samples_per_latent=audio_vae["mel_hop_length"] * MEL_FRAMES_PER_LATENT,
                channels=transformer["audio_in_channels"],
                guidance=_AUDIO_GUIDANCE,
            ),
            fps=_USUAL_FPS,
            shift_line=line,
            shift=math.exp(line[3]),
            guidance=_GUIDANCE,
        )

    def log_shift(self, tokens: int) -> float:
        """The scheduler's μ. As in the pipeline, the line goes on beyond both of its points."""
        few, low, many, high = self.shift_line
        return low + (high - low) * (tokens - few) / (many - few)

    def sample_shift(self, timesteps: "Timesteps", tokens: int) -> float:
        if timesteps.shift == "auto" and not timesteps.shift_tokens:
            return math.exp(self.log_shift(tokens))
        return super().sample_shift(timesteps, tokens)

    def text_shapes(self) -> dict[str, tuple[int, int]]:
        """What the connectors give. All of the text encoder's hidden states, which go in, are 30 times as large."""
        length = self.text_length
        return {PROMPT_EMBEDS: (length, self.text_dim), AUDIO_PROMPT_EMBEDS: (length, self.audio_text_dim)}

    def clean_prompt(self, caption: str) -> str:
        return caption.strip()

    def text_encoder_weights(self, components: Components) -> int:
        gemma = components["text_encoder"].config["text_config"]
        width = gemma["hidden_size"]
        layers = gemma["num_hidden_layers"]
        attention = 2 * gemma.get("head_dim", 256) * (gemma["num_attention_heads"] + gemma["num_key_value_heads"])
        language = width * (gemma.get("vocab_size", 2**18) + layers * (attention + 3 * gemma["intermediate_size"]))
        connectors = components["connectors"].config
        widths = self.text_dim, self.audio_text_dim
        projections = width * (layers + 1) * (sum(widths) if connectors.get("per_modality_projections") else width)
        return int(language + projections + 12 * connectors["video_connector_num_layers"] * sum(w**2 for w in widths))

    def block_linears(self) -> tuple[BlockLinear, ...]:
        return tuple(layer for layer, _ in self._linears_and_inputs())

    def flops(self, frames: int, height: int, width: int, frozen: bool = True) -> float:
        video = float(self.block_tokens(frames, height, width))
        audio = float(self.audio_shape(frames)[1])
        text = self.text_length
        tokens = {"video": video, "audio": audio, "text": text}
        linear = sum(2 * each.in_features * each.out_features * tokens[of] for each, of in self._linears_and_inputs())
        attention = 4 * (self.width * video * (video + text) + self.audio_width * audio * (audio + text + 2 * video))
        return self.layers * ((2 if frozen else 3) * linear + 3 * attention)

    def block_memory(self, shape: BatchShape, mode: ComputeMode) -> BlockMemory:
        hidden = self.hidden_bytes(shape, mode)
        audio = shape.samples * self.audio_shape(shape.frames)[1] * self.audio_width * mode.itemsize
        context = shape.samples * self.text_length * (self.width + self.audio_width) * mode.itemsize
        has_token_timesteps = self.has_control_tokens or (mode.has_frame_masks and shape.frames > 1)
        fp32_ratio = 4 / mode.itemsize

        def size(count: HiddenStates) -> float:
            total = count.total(fp32_ratio, self.ffn_dim / self.width) * (hidden + audio)
            total += has_token_timesteps * fp32_ratio * count.per_frame_timesteps * hidden
            return total + count.per_context_token * context

        saved, backward = _IN_TRAINING[mode.compiled, mode.frozen]
        attentions = 2 * hidden + hidden * self.audio_width / self.width + 3 * audio
        return BlockMemory(hidden + audio, attentions, size(saved), size(backward), size(_IN_INFERENCE))

    def _linears_and_inputs(self) -> list[tuple[BlockLinear, str]]:
        """Each of a block's layers, with the sequence that it reads. Within a block, ComfyUI has diffusers' names."""
        widths = {"video": self.width, "audio": self.audio_width}
        gates = dict(zip(widths, self.gates, strict=True))
        found = []

        def add(name: str, reads: str, sizes: tuple[int, int], is_ffn: bool = False) -> None:
            found.append((BlockLinear(name, name, *sizes, is_ffn), reads))

        for name, asks, answers, heads_of in (
            ("attn1", "video", "video", "video"),
            ("audio_attn1", "audio", "audio", "audio"),
            ("attn2", "video", "text", "video"),
            ("audio_attn2", "audio", "text", "audio"),
            ("audio_to_video_attn", "video", "audio", "audio"),
            ("video_to_audio_attn", "audio", "video", "audio"),
        ):
            own = widths[asks]
            inner = widths[heads_of]
            add(f"{name}.to_q", asks, (own, inner))
            add(f"{name}.to_k", answers, (widths.get(answers, own), inner))
            add(f"{name}.to_v", answers, (widths.get(answers, own), inner))
            add(f"{name}.to_out.0", asks, (inner, own))
            if gates[asks]:
                add(f"{name}.to_gate_logits", asks, (own, gates[heads_of]))
        for name, stream in (("ff", "video"), ("audio_ff", "audio")):
            add(f"{name}.net.0.proj", stream, (widths[stream], 4 * widths[stream]), is_ffn=stream == "video")
            add(f"{name}.net.2", stream, (4 * widths[stream], widths[stream]), is_ffn=stream == "video")
        return found


def ltx_latents(vae: dict[str, Any]) -> LatentSpace:
    """Its latents' mean and std are among its weights, so `LTX2VAE` normalises them itself."""
    channels = vae["latent_channels"]
    patch = vae["patch_size"]
    widths = [channels, *vae["block_out_channels"]]
    shrinks = [_SHRINKS[kind] for kind in vae["downsample_type"]]
    weights = flops = 0.0
    pixels = 1 / patch**2
    for width, blocks, shrink in zip(widths, vae["layers_per_block"], [*shrinks, math.inf], strict=True):
        own = 27 * width**2 * (2 * blocks + 2 / shrink)
        weights += own
        flops += 2 * own * pixels
        pixels /= shrink
    temporal = vae.get("temporal_compression_ratio") or 2 ** sum(kind != "spatial" for kind in vae["downsample_type"])
    spatial = vae.get("spatial_compression_ratio") or patch * 2 ** sum(each > 2 for each in shrinks)
    return LatentSpace(
        temporal_compression=temporal,
        frame_multiple=temporal,
        spatial_compression=spatial,
        latents_mean=(0.0,) * channels,
        latents_std=(1.0,) * channels,
        vae_recipe="normalised",
        vae_flops=flops,
        vae_width=3.6 * channels / patch**2,  # It takes several times as many frames at once as the forecast counts on.
        vae_weights=weights,
    )
