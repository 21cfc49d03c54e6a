"""What can be known of a model from its configs, without torch or weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol, Self

from pipeline_lib.errors import KeyProblem, ReelmillError
from pipeline_lib.models.cost import BatchShape, BlockMemory, ComputeMode, HiddenStates
from pipeline_lib.sampling.shapes import Grid

if TYPE_CHECKING:
    from pipeline_lib.config.schema import Model, Timesteps
    from pipeline_lib.models.family import Family
    from pipeline_lib.models.loading.components import Components, ModelSource

ALL_SIGMAS = (0.0, 1.0)
HIGH_NOISE = "high_noise"
LOW_NOISE = "low_noise"
PROMPT_EMBEDS = "prompt_embeds"
"""The name of a text encoder's main output."""
_PLAIN_BLOCK = HiddenStates(12, 12, 2), HiddenStates(18, 16, 2), HiddenStates(5, 3, 2)


@dataclass(frozen=True, kw_only=True)
class LatentSpace:
    temporal_compression: int  # frames per latent frame, after the first
    frame_multiple: int  # clips have this many times k, plus 1, frames
    spatial_compression: int
    latents_mean: tuple[float, ...]
    latents_std: tuple[float, ...]
    causal: bool = True  # whether a video's first latent is that of its first frame alone
    vae_recipe: str = ""  # what else, of the way that the VAE is run, decides its numbers
    # Of its encoder, for forecasts: about the FLOPs a pixel, the values a pixel at its widest, and the weights.
    vae_flops: float = 0
    vae_width: float = 4
    vae_weights: float = 0


@dataclass(frozen=True, kw_only=True)
class ImageInput:
    """How an image-to-video transformer takes the first frame: in channels beside those of the noisy latents."""

    padded: bool = False  # encoded as a video whose other frames are zeros, rather than alone
    sampled: bool = False  # a sample of the posterior, rather than its mode
    scale: float = 1.0  # of the normalised latent
    flag_channels: int = 0  # before it; 1 at the first frame and 0 elsewhere
    features: tuple[int, int] | None = None  # the tokens and width of an image encoder's view of it


class ControlInput(StrEnum):
    """How a transformer takes a control video."""

    CHANNELS = "channels"  # as VACE does: beside a mask, in blocks of their own. It has no other kind of frame mask.
    TOKENS = "tokens"  # in context: as clean tokens that join the sequence


@dataclass(frozen=True, kw_only=True)
class AudioSpace:
    """The latents of a model's sound, which is stereo."""

    sample_rate: int
    samples_per_latent: int
    channels: int
    guidance: float  # the CFG scale of the sound, wherever the video has one


class Licence(NamedTuple):
    """Of weights whose terms a user must know before training."""

    name: str
    url: str
    terms: str


class LoraSettings(Protocol):
    @property
    def rank(self) -> int: ...

    @property
    def alpha(self) -> float: ...

    @property
    def targets(self) -> Sequence[str]: ...


class BlockLinear(NamedTuple):
    """A linear layer of a block, which a LoRA may target."""

    name: str  # in diffusers
    comfy_name: str
    in_features: int
    out_features: int
    is_ffn: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelSpec(LatentSpace):
    """A model's shapes, limits and costs. Each family has a subclass, which is how Reelmill finds the family.

    The costs here are those of a plain DiT, with self-attention and a feed-forward layer in each block.
    """

    description: ClassVar[str] = ""  # for the list of what is supported
    pipelines: ClassVar[tuple[str, ...]] = ()  # the `_class_name`s in model_index.json of the checkpoints it reads
    reads_single_files: ClassVar[bool] = False  # under model.files
    blocks_name: ClassVar[str] = "blocks"
    comfy_blocks_name: ClassVar[str] = "blocks"
    licence: ClassVar[Licence | None] = None
    control: ClassVar[ControlInput | None] = None
    # For the model card: how its pipeline takes `control`, a list of pictures.
    control_argument: ClassVar[str] = "video=control"
    control_imports: ClassVar[tuple[str, ...]] = ()
    fewest_layers: ClassVar[int] = 1  # with which its transformer can be built, to be timed
    swaps_text_encoder: ClassVar[bool] = False  # whether those of its layers that a GPU has no room for stay in RAM
    text_is_padded: ClassVar[bool] = False  # whether the text encoder sees the padding, and its embedding is kept
    # For caption.prompt: how long the captions that it was trained on are, and what they describe.
    caption_words: ClassVar[int] = 40
    caption_style: ClassVar[str] = "the subjects, what they do, and the setting"

    # The components whose bytes decide each kind of cached item.
    latent_components: ClassVar[tuple[str, ...]] = ("vae",)
    text_components: ClassVar[tuple[str, ...]] = ("text_encoder", "tokenizer")
    image_components: ClassVar[tuple[str, ...]] = ("image_encoder", "image_processor")
    audio_components: ClassVar[tuple[str, ...]] = ("audio_vae",)
    # For a family from another package. Once set, these stand for its code in the keys of latents and embeddings.
    vae_version: ClassVar[str] = ""
    text_version: ClassVar[str] = ""

    family: str

    text_length: int
    text_dim: int
    text_is_fixed: bool = False  # whether the transformer takes no other length
    text_recipe: str = ""  # what else, of the way that the text encoder is run, decides its numbers

    patch: int  # latent pixels a side per token
    patch_frames: int = 1
    layers: int
    width: int
    ffn_dim: int
    other_weights: int = 0  # about as many as are not in the blocks' linear layers
    max_positions: int = 1024  # tokens along any one axis
    fixed_size: tuple[int, int] | None = None  # the only height and width that it takes
    usual_frames: tuple[int, ...] = ()  # the lengths that it was made for, if it does worse at others

    image: ImageInput | None = None
    knows_first_frame: bool = False  # whether it continues a first frame without being trained on masks
    audio: AudioSpace | None = None

    # Set by `for_task`, where they change what passes through the blocks.
    fps: float = 0
    has_control_tokens: bool = False
    references: int = 0  # the most images before a video

    sigmas: tuple[float, float] = ALL_SIGMAS  # the noise levels that it serves; another expert has the rest
    boundary: float | None = None  # the noise level between two experts, if both are trained
    noise_schedule_digest: str = ""  # if the schedule is the checkpoint's own
    shift: float  # what `auto` means for train.timesteps.shift
    guidance: float  # what `auto` means for evaluate.guidance, the CFG scale

    @classmethod
    def read(cls, source: "ModelSource") -> tuple[Self, "Components"]:
        """The spec, and the model's components by name. `transformer` is the one that is trained."""
        raise KeyProblem("model.name", f"{cls.__name__} has no class method read. Add one")

    @staticmethod
    def family_class() -> "type[Family]":
        """Imports the family's torch code, which only the stages that run a model need."""
        raise ReelmillError("the model family's spec has no static method family_class. Add one.")

    def for_task(self, fps: float, has_control: bool, references: int) -> Self:
        """For videos of this frame rate, some of which may have a control video and this many reference images."""
        return replace(
            self,
            fps=float(fps) if self.audio else 0,
            has_control_tokens=has_control and self.control is ControlInput.TOKENS,
            references=references if self.control is ControlInput.CHANNELS else 0,
        )

    def built_in_digests(self, settings: "Model") -> dict[str, str]:
        """What stands for each component that has no files."""
        return {}

    def text_shapes(self) -> dict[str, tuple[int, int]]:
        """The most tokens, and the width, of each tensor that the text encoder gives."""
        return {PROMPT_EMBEDS: (self.text_length, self.text_dim)}

    def clean_prompt(self, caption: str) -> str:
        """The text that the tokenizer is given."""
        return caption

    def timestep_shift(self, setting: float | Literal["auto"]) -> float:
        """What train.timesteps.shift means for this model."""
        return self.shift if setting == "auto" else setting

    def sample_shift(self, timesteps: "Timesteps", tokens: int) -> float:
        """The shift of the noise levels that a sample of this many tokens is trained on."""
        shift = self.timestep_shift(timesteps.shift)
        return shift_for_tokens(shift, tokens, timesteps.shift_tokens) if timesteps.shift_tokens else shift

    def cfg_scale(self, setting: float | Literal["auto"]) -> float:
        """What evaluate.guidance means for this model."""
        return self.guidance if setting == "auto" else setting

    @property
    def trained_experts(self) -> dict[str, tuple[float, float]]:
        """The noise levels of each transformer that is trained, the noisiest first. A lone one has no name."""
        if self.boundary is None:
            return {"": self.sigmas}
        return {HIGH_NOISE: (self.boundary, 1.0), LOW_NOISE: (0.0, self.boundary)}

    @property
    def has_two_experts(self) -> bool:
        return self.boundary is not None or self.sigmas != ALL_SIGMAS

    @property
    def size_multiple(self) -> int:
        return self.spatial_compression * self.patch

    @property
    def grid(self) -> Grid:
        return Grid(self.frame_multiple, self.size_multiple, self.fixed_size, self.image is None)

    def latent_frames(self, frames: int) -> int:
        return (frames - 1) // self.temporal_compression + 1

    def padding_frames(self, latent_frames: int) -> int:
        """The copies of the first latent frame that go before it, to fill the first token."""
        return -latent_frames % self.patch_frames

    def latent_shape(self, frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        """Channels, frames, height and width of what is denoised, with the padding frames."""
        latent_frames = self.latent_frames(frames)
        latent_frames += self.padding_frames(latent_frames)
        scale = self.spatial_compression
        return len(self.latents_mean), latent_frames, height // scale, width // scale

    def tokens(self, frames: int, height: int, width: int) -> int:
        return math.prod(self.latent_shape(frames, height, width)[1:]) // (self.patch_frames * self.patch**2)

    def audio_shape(self, frames: int) -> tuple[int, int]:
        """Channels and length of the latents of the sound that goes with this many frames."""
        assert self.audio
        latents_per_second = self.audio.sample_rate / self.audio.samples_per_latent
        return self.audio.channels, max(1, round(frames / self.fps * latents_per_second))

    def block_linears(self) -> tuple[BlockLinear, ...]:
        """Those that each block has. Empty for a family without LoRA."""
        return ()

    def all_linears(self) -> list[BlockLinear]:
        """Those of all blocks, by their full names."""
        return linears_of_blocks(self.block_linears(), self.layers, self.blocks_name, self.comfy_blocks_name)

    @property
    def has_lora(self) -> bool:
        return bool(self.block_linears())

    @property
    def lora_layers(self) -> dict[str, str]:
        """Each layer's name in diffusers -> its name in ComfyUI."""
        return {layer.name: layer.comfy_name for layer in self.all_linears()}

    def targeted_linears(self, targets: Sequence[str]) -> list[BlockLinear]:
        """Those that a LoRA adapts, in all blocks."""
        return [layer for layer in self.all_linears() if is_targeted(layer.name, targets)]

    def lora_weights(self, rank: int, targets: Sequence[str]) -> int:
        return rank * sum(layer.in_features + layer.out_features for layer in self.targeted_linears(targets))

    @property
    def block_weights(self) -> int:
        """The number of weights in all blocks' linear layers."""
        listed = sum(layer.in_features * layer.out_features for layer in self.all_linears())
        return listed or self.layers * self.width * (4 * self.width + 2 * self.ffn_dim)

    def text_encoder_weights(self, components: "Components") -> int:
        """About how many the text encoder has, if it is a T5 or a CLIP."""
        if "text_encoder" not in components:
            return 0
        config = components["text_encoder"].config
        if "d_ff" in config:
            layer = 4 * config["num_heads"] * config["d_kv"] + 3 * config["d_ff"]
            return int(config["d_model"] * (config["vocab_size"] + config["num_layers"] * layer))
        clip = config.get("text_config") or config  # A whole CLIP's config leaves out the defaults.
        width = clip.get("hidden_size", 512)
        return int(width * (clip.get("vocab_size", 49408) + 12 * clip.get("num_hidden_layers", 12) * width))

    def block_tokens(self, frames: int, height: int, width: int) -> int:
        """The length of the sequence that passes through the blocks, with the most that controls and images add."""
        videos = 2 if self.has_control_tokens else 1
        return videos * self.tokens(frames, height, width) + self.references * self.tokens(1, height, width)

    def flops(self, frames: int, height: int, width: int, frozen: bool = True) -> float:
        """Of the blocks, for one sample's forward and backward pass. Steps are made of batches of like FLOPs."""
        tokens = float(self.block_tokens(frames, height, width))
        linear = 2 * self.width * tokens * (4 * self.width + 2 * self.ffn_dim)
        attention = 4 * self.width * tokens**2
        return self.layers * ((2 if frozen else 3) * linear + 3 * attention)

    def hidden_bytes(self, shape: BatchShape, mode: ComputeMode) -> float:
        """Of one hidden state, on one device."""
        return shape.samples * self.block_tokens(*shape[1:]) / mode.sp_size * self.width * mode.itemsize

    def block_memory(self, shape: BatchShape, mode: ComputeMode) -> BlockMemory:
        """The memory plan and the forecast are made from this. Here it is a rough and generous count."""
        hidden = self.hidden_bytes(shape, mode)
        ratios = 4 / mode.itemsize, self.ffn_dim / self.width
        saved, backward, inference = (hidden * each.total(*ratios) for each in _PLAIN_BLOCK)
        return BlockMemory(hidden, 2 * hidden, saved, backward, inference)


def encoder_size(
    widths: Sequence[int], blocks: int, shrinks: Sequence[int], taps: int, patch: int = 1
) -> dict[str, Any]:
    """The `vae_` fields, for levels of residual blocks. Each level has `shrinks` times fewer pixels than the last."""
    weights = flops = 0.0
    pixels = 1 / patch**2
    for before, width, shrink in zip([widths[0], *widths], widths, [1, *shrinks], strict=False):
        pixels /= shrink
        own = taps * width * (before + (2 * blocks - 1) * width) + 9 * before**2 * (shrink > 1)
        weights, flops = weights + own, flops + 2 * own * pixels
    middle = 4 * taps * widths[-1] ** 2
    return {
        "vae_flops": flops + 2 * middle * pixels,
        "vae_width": widths[0] / patch**2,
        "vae_weights": weights + middle,
    }


def shift_for_tokens(shift: float, tokens: int, reference_tokens: int) -> float:
    """The shift for a sample of `tokens`, given that for one of `reference_tokens`.

    More tokens show more of the picture through the same noise, as the square root of their number: this is
    Stable Diffusion 3's rule. Few tokens do not take it below 1, which would favour nearly clean inputs.
    """
    return max(min(shift, 1.0), shift * math.sqrt(tokens / reference_tokens))


def linears_of_blocks(layers: Sequence[BlockLinear], blocks: int, name: str, comfy_name: str) -> list[BlockLinear]:
    """Each of these layers in each block of a list, by their full names."""
    return [
        layer._replace(name=f"{name}.{block}.{layer.name}", comfy_name=f"{comfy_name}.{block}.{layer.comfy_name}")
        for block in range(blocks)
        for layer in layers
    ]


def is_targeted(layer: str, targets: Sequence[str]) -> bool:
    """Whether a target is an ending of the layer's name, from a dot on. `*` in a target stands for any text."""
    return any(fnmatchcase(f".{layer}", f"*.{target}") for target in targets)
