"""Wan's shapes, components and costs, read from a checkpoint's configs."""

import html
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pipeline_lib.models.cost import BatchShape, BlockMemory, ComputeMode, HiddenStates
from pipeline_lib.models.loading.components import Component, Components, ModelSource
from pipeline_lib.models.loading.hub import INDEX
from pipeline_lib.models.spec import BlockLinear, ImageInput, LatentSpace, ModelSpec, encoder_size
from pipeline_lib.models.wan.comfyui_check import with_files

if TYPE_CHECKING:
    from pipeline_lib.models.family import Family

_TEXT_LENGTH = 512  # what the pipeline's call uses; its `encode_prompt` alone defaults to 226
_GUIDANCE = 5.0  # the pipeline's default

# What a block saves, and the peak of its backward pass: by whether it is compiled, and whether its weights are frozen.
_IN_TRAINING = {
    (False, True): (HiddenStates(7, 7.6, 1, 7.5, 4.3), HiddenStates(15, 8.75, 1.65, 13, 7)),
    (False, False): (HiddenStates(9.5, 13.5, 2, 8, 6), HiddenStates(15, 16, 2, 16.7, 11)),
    (True, True): (HiddenStates(16.1, 0, 1, 0, 3.1), HiddenStates(21, 0, 2.1, 4.7, 5)),
    (True, False): (HiddenStates(19.5, 0, 2, 0, 3), HiddenStates(30, 0, 2, 8.7, 7)),
}
_IN_INFERENCE = HiddenStates(3, 2, 2, 12, 6)


@dataclass(frozen=True, kw_only=True)
class WanArchitecture(ModelSpec):
    """Blocks of self-attention, cross-attention to the text and any image, and a feed-forward layer."""

    @property
    def image_tokens(self) -> int:
        return self.image.features[0] if self.image and self.image.features else 0

    def block_linears(self) -> tuple[BlockLinear, ...]:
        width = self.width
        layers = [
            BlockLinear(f"{attention}.{name}", f"{comfy_attention}.{comfy_name}", width, width)
            for attention, comfy_attention in (("attn1", "self_attn"), ("attn2", "cross_attn"))
            for name, comfy_name in (("to_q", "q"), ("to_k", "k"), ("to_v", "v"), ("to_out.0", "o"))
        ]
        layers.append(BlockLinear("ffn.net.0.proj", "ffn.0", width, self.ffn_dim, is_ffn=True))
        layers.append(BlockLinear("ffn.net.2", "ffn.2", self.ffn_dim, width, is_ffn=True))
        if self.image_tokens:
            layers += [BlockLinear(f"attn2.add_{each}_proj", f"cross_attn.{each}_img", width, width) for each in "kv"]
        return tuple(layers)

    def flops(self, frames: int, height: int, width: int, frozen: bool = True) -> float:
        tokens = float(self.block_tokens(frames, height, width))
        dim = self.width
        linear = 2 * dim * (tokens * (6 * dim + 2 * self.ffn_dim) + self.text_length * 2 * dim)
        attention = 4 * dim * tokens * (tokens + self.text_length)
        return self.layers * ((2 if frozen else 3) * linear + 3 * attention)

    def block_memory(self, shape: BatchShape, mode: ComputeMode) -> BlockMemory:
        hidden = self.hidden_bytes(shape, mode)
        context = shape.samples * (self.text_length + self.image_tokens) * self.width * mode.itemsize
        fp32_ratio = 4 / mode.itemsize

        def size(count: HiddenStates) -> float:
            states = count.total(fp32_ratio, self.ffn_dim / self.width)
            if mode.has_frame_masks and shape.frames > 1:  # An image has no conditioning frame.
                states += fp32_ratio * count.per_frame_timesteps
            return states * hidden + count.per_context_token * context

        saved, backward = _IN_TRAINING[mode.compiled, mode.frozen]
        image_attention = hidden if self.image_tokens else 0  # a third attention's output
        return BlockMemory(
            input=hidden,
            attention=2 * hidden + image_attention,
            saved=size(saved) + image_attention,
            backward=size(backward) + 2 * image_attention,  # with its gradient
            inference=size(_IN_INFERENCE),
        )


@dataclass(frozen=True, kw_only=True)
class WanSpec(WanArchitecture):
    description = (
        "Wan 2.1 (T2V 1.3B and 14B, I2V 14B) and 2.2 (TI2V 5B, T2V and I2V A14B), such as "
        "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
    )
    pipelines: ClassVar[tuple[str, ...]] = ("WanPipeline", "WanImageToVideoPipeline")
    transformer_name: ClassVar[str] = "WanTransformer3DModel"
    reads_single_files = True
    caption_words = 100
    caption_style = (
        "its visual style, the main subject and how it looks, what it does, the setting and light, and then the "
        "framing and any camera movement"
    )

    @staticmethod
    def family_class() -> "type[Family]":
        from pipeline_lib.models.wan.model import WanFamily

        return WanFamily

    @classmethod
    def read(cls, source: ModelSource) -> tuple[Self, Components]:
        components = source.components("vae", "text_encoder", "transformer")
        components |= source.components("tokenizer", "scheduler", has_weights=False)
        index = source.repository.read(INDEX)
        boundary = index.get("boundary_ratio")
        is_low_noise = source.settings.expert == "low_noise"
        if boundary is not None:
            experts = components["transformer"], Component(source.repository, "transformer_2")
            components["transformer"], components["other_expert"] = experts[::-1] if is_low_noise else experts
            if not 0 < boundary < 1 or not source.repository.has("transformer_2/config.json"):
                raise source.unsupported("has a boundary_ratio, but not the two experts of Wan 2.2 A14B")

        transformer = components["transformer"].config
        vae = components["vae"].config
        if transformer.get("_class_name") != cls.transformer_name:
            raise source.unsupported(f"holds a {transformer.get('_class_name')}")
        if (patch := transformer["patch_size"]) != [1, patch[1], patch[1]]:
            raise source.unsupported(f"has a patch_size of {patch}, not [1, n, n]")
        spec = cls.of_configs(transformer, vae, components["scheduler"].config)
        spec = replace(spec, knows_first_frame=bool(index.get("expand_timesteps")))
        if boundary is not None and source.settings.expert == "both":
            spec = replace(spec, boundary=boundary)
        elif boundary is not None:
            spec = replace(spec, sigmas=(0.0, boundary) if is_low_noise else (boundary, 1.0))

        channels = len(spec.latents_mean)
        flag_channels = spec.temporal_compression
        if transformer["in_channels"] == 2 * channels + flag_channels and not transformer.get("pos_embed_seq_len"):
            image = ImageInput(padded=True, flag_channels=flag_channels)
            if transformer.get("image_dim"):
                components |= source.components("image_encoder")
                components |= source.components("image_processor", has_weights=False)
                clip = components["image_encoder"].config
                tokens = (clip["image_size"] // clip["patch_size"]) ** 2 + 1
                image = replace(image, features=(tokens, transformer["image_dim"]))
            # With features, its attention takes the last 512 tokens for the text, and the rest for the image.
            spec = replace(spec, image=image, text_is_fixed=image.features is not None)
        elif transformer["in_channels"] != channels or transformer.get("image_dim"):
            raise source.unsupported("takes other conditions than a text and a first image")
        return spec, with_files(components, source.settings.files, source.root)

    @classmethod
    def of_configs(cls, transformer: dict[str, Any], vae: dict[str, Any], scheduler: dict[str, Any]) -> Self:
        """As a text-to-video model."""
        width = transformer["num_attention_heads"] * transformer["attention_head_dim"]
        return cls(
            family="wan",
            **asdict(wan_latents(vae)),
            text_length=_TEXT_LENGTH,
            text_dim=transformer["text_dim"],
            patch=transformer["patch_size"][1],
            layers=transformer["num_layers"],
            width=width,
            other_weights=width * (8 * width + transformer["text_dim"]),
            ffn_dim=transformer["ffn_dim"],
            max_positions=transformer["rope_max_seq_len"],
            shift=float(scheduler["flow_shift" if "flow_shift" in scheduler else "shift"]),
            guidance=_GUIDANCE,
        )

    def clean_prompt(self, caption: str) -> str:
        return clean_prompt(caption)


def clean_prompt(caption: str) -> str:
    """As Wan's pipeline does, without importing it."""
    if not (caption.isascii() and caption.isprintable()) or "&" in caption:
        import ftfy  # It is slow, and leaves any other caption as it is.

        caption = html.unescape(html.unescape(ftfy.fix_text(caption)))
    return " ".join(caption.split())


def wan_latents(vae: dict[str, Any]) -> LatentSpace:
    stride = 2 ** sum(vae["temperal_downsample"])
    widths, shrinks = (
        [vae["base_dim"] * each for each in vae["dim_mult"]],
        [4 + 4 * each for each in vae["temperal_downsample"]],
    )
    return LatentSpace(
        **encoder_size(widths, vae["num_res_blocks"], shrinks, 27, vae.get("patch_size") or 1),
        temporal_compression=stride,
        frame_multiple=stride,
        spatial_compression=2 ** (len(vae["dim_mult"]) - 1) * (vae.get("patch_size") or 1),
        latents_mean=tuple(vae["latents_mean"]),
        latents_std=tuple(vae["latents_std"]),
    )
