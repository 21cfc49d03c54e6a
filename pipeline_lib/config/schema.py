"""Every key of `params.yaml`, with its type and default. The file's comments say what each means."""

import math
import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from pipeline_lib.config.rules import MOST_RULES, Rule


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if isinstance(value, float) and value.is_integer() and abs(value) >= 2**63:
        return int(value)  # Or pydantic would fail to convert it, and name no bound.
    return value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _ratio(text: str) -> str:
    match = re.fullmatch(r"(\d+(?:\.\d+)?):(\d+(?:\.\d+)?)", text)
    if not match or not all(float(side) for side in match.groups()):
        raise ValueError('should be width:height, such as "16:9"')
    return text


def _rule(text: str) -> str:
    Rule.parse(text)
    return text


def _not_all_zero(weights: list[float]) -> list[float]:
    if not any(weights):
        raise ValueError("should have a weight above 0")
    return weights


def _distinct(values: list[str]) -> list[str]:
    if len(set(values)) < len(values):
        raise ValueError("should name each entry once")
    return values


def _auto_or_list(value: Any) -> Any:
    return value if value == "auto" else _as_list(value)


def _word_or_hosts(value: Any) -> Any:
    return value if value in ("auto", "ray") else _as_list(value)


def _host(text: str) -> str:
    if not re.fullmatch(r"\w[\w.@:-]*", text):
        raise ValueError("should be a host name as ssh takes it, such as gpu-01 or me@gpu-01")
    return text


def _encoding(name: str) -> str:
    try:
        b"    ".decode(name, errors="ignore")
    except (LookupError, ValueError) as error:
        raise ValueError("should be an encoding that Python knows, such as cp932, gbk or cp1251") from error
    return name


def _no_url(text: str) -> str:
    if re.match(r"[\w+]{2,}://", text):
        raise ValueError(
            "should be a folder. To share a store through that place, use `reelmill store push` and `pull`"
        )
    return text


def without_secret(source: str) -> str:
    """Params are committed and kept in checkpoints, and every table names its sources."""
    if re.match(r"[\w+.-]+://([^/]*:(?!\d+/).*@|.*\?.*=)|https?://.*\?", source):
        raise ValueError("should be a URL with no password or query. Set credentials as docs/object-storage.md says")
    return source


def _server(text: str) -> str:
    """Params are committed and kept in checkpoints, so the URL must hold no secret."""
    if not re.fullmatch(r"https?://(\[[\da-fA-F:]+\]|[\w.-]+)(:\d{1,5})?(/[^\s?#]*)?", text):
        raise ValueError(
            "should be a URL such as http://localhost:8000/v1, with no password or query. "
            "An API key goes in the environment variable OPENAI_API_KEY"
        )
    return text


def _revision(text: str) -> str:
    if not re.fullmatch(r"\w[\w./-]*", text, re.ASCII) or ".." in text:
        raise ValueError("should be a commit, branch or tag on the hub, such as main")
    return text


def _function(text: str) -> str:
    module, _, function = text.partition(":")
    if not all(name.isidentifier() for name in (*module.split("."), function)) or module.endswith(".py"):
        raise ValueError("should be module:function, such as my_losses:huber for the function huber in my_losses.py")
    return text


def _own_keys(section: Any) -> Any:
    """They go into the run's key and into JSON files, and `dvc exp run -S` reaches them by dotted names."""
    if not isinstance(section, dict | None):
        raise ValueError("should be a group of `key: value` lines, indented under it")
    waiting = [("", section)]
    while waiting:
        name, value = waiting.pop()
        if isinstance(value, dict):
            if dotted := [key for key in value if "." in key]:
                raise ValueError(f"should have no dot in a key, as {dotted[0]} has. Indent each part under the last")
            waiting += value.items()
        elif isinstance(value, list | tuple):
            waiting += [(name, each) for each in value]
        elif not isinstance(value, str | int | float | None) or (isinstance(value, float) and not math.isfinite(value)):
            raise ValueError(f'should have only text, finite numbers, true, false and null. Put {name} in "quotes"')
    return section or {}


def _low_to_high(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("should be [lowest, highest]")
    return pair


def _as_numbers(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _as_range(value: Any) -> Any:
    return [value, value] if isinstance(value, int | float) else value


_NUMBER = BeforeValidator(_not_a_switch)
# Every number has an upper bound, far above real use, so that a slip is refused before it takes all memory.
_LARGEST_REAL = 1e30
Positive = Annotated[int, Field(ge=1, le=100_000), _NUMBER]
Count = Annotated[int, Field(ge=0, le=100_000), _NUMBER]
Large = Annotated[int, Field(ge=1, le=1_000_000), _NUMBER]
Limit = Annotated[int, Field(ge=1, le=10**15), _NUMBER]  # A huge one only means "never" or "all".
LimitOrZero = Annotated[int, Field(ge=0, le=10**15), _NUMBER]
Seed = Annotated[int, Field(ge=0, le=2**32 - 1), _NUMBER]
Amount = Annotated[float, Field(ge=0, le=_LARGEST_REAL), _NUMBER]
Rate = Annotated[float, Field(gt=0, le=_LARGEST_REAL), _NUMBER]
Guidance = Annotated[float, Field(ge=1, le=_LARGEST_REAL), _NUMBER]
Probability = Annotated[float, Field(ge=0, le=1), _NUMBER]
BelowOne = Annotated[float, Field(ge=0, lt=1), _NUMBER]
Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], Field(min_length=1), BeforeValidator(_as_list), AfterValidator(_distinct)]
Source = Annotated[Name, AfterValidator(without_secret)]
Sources = Annotated[list[Source], Field(min_length=1), BeforeValidator(_as_list), AfterValidator(_distinct)]
Hosts = Annotated[list[Annotated[str, AfterValidator(_host)]], Field(min_length=1)]
Strengths = Annotated[tuple[Probability, Probability], BeforeValidator(_as_range), AfterValidator(_low_to_high)]
Weights = Annotated[list[Amount], Field(min_length=1), BeforeValidator(_as_numbers), AfterValidator(_not_all_zero)]
Rules = Annotated[list[Annotated[str, AfterValidator(_rule)]], Field(max_length=MOST_RULES), BeforeValidator(_as_list)]
Factor = Literal[2, 4, 8]
Factors = Annotated[tuple[Factor, Factor], BeforeValidator(_as_range), AfterValidator(_low_to_high)]
Auto = Literal["auto"]
Sliceable = TypeVar("Sliceable", bound=Any)

DEMO = "demo"
SCRATCH = "scratch"
BUILTIN = "builtin"
BUILTIN_16 = "builtin-16"
BUILTIN_VAES = (BUILTIN, BUILTIN_16)
CARD_SECTIONS = ("data", "model", "train", "buckets", "curate", "seed", "extract", "export", "custom")
"""Those that shape an exported model."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class Columns(Section):
    media: Name | None = None
    caption: Name | None = None
    start: Name | None = None
    end: Name | None = None
    control: Name | None = None
    mask: Name | None = None
    reference: Name | None = None
    loss_mask: Name | None = None


class Folders(Section):
    control: Name | None = None
    mask: Name | None = None
    reference: Name | None = None
    loss_mask: Name | None = None


class Data(Section):
    source: Sources = [DEMO]
    repeats: Annotated[
        list[Annotated[int, Field(ge=1, le=10_000), _NUMBER]], Field(min_length=1), BeforeValidator(_as_numbers)
    ] = [1]
    weights: Weights = [1.0]
    filters: Rules = []
    columns: Columns = Columns()
    folders: Folders = Folders()
    encoding: Annotated[str, AfterValidator(_encoding)] | None = None
    default_caption: str | None = None
    require_captions: bool = False
    trigger: str = ""
    regularization: Annotated[list[Name], BeforeValidator(_as_list)] = []
    caption_per_line: bool = False
    seed: Seed = 0


class Scratch(Section):
    layers: Annotated[int, Field(ge=1, le=4096), _NUMBER] = 3
    heads: Annotated[int, Field(ge=1, le=4096), _NUMBER] = 8
    head_dim: Annotated[int, Field(ge=6, le=4096, multiple_of=2), _NUMBER] = 12
    ffn_dim: Large = 256
    vae: Name = BUILTIN
    text_encoder: Name = BUILTIN
    init: Literal["pytorch", "local"] = "pytorch"


class Files(Section):
    transformer: Name | None = None
    transformer_2: Name | None = None
    vae: Name | None = None
    text_encoder: Name | None = None
    image_encoder: Name | None = None


class Model(Section):
    name: Name = SCRATCH
    revision: Annotated[str, AfterValidator(_revision)] | None = None
    expert: Literal["auto", "high_noise", "low_noise", "both"] = "auto"
    text_length: Auto | Annotated[int, Field(ge=2, le=4096), _NUMBER] = "auto"
    files: Files = Files()
    scratch: Scratch = Scratch()


class ProdigyConfig(Section):
    beta3: BelowOne | None = None
    decouple: bool = True
    use_bias_correction: bool = False
    safeguard_warmup: bool = False
    d0: Rate = 1e-6
    d_coef: Rate = 1.0
    growth_rate: Annotated[float, Field(ge=1, le=_LARGEST_REAL), _NUMBER] | None = None
    slice_p: Positive = 1


class OptimizerConfig(Section):
    name: Literal["adam", "adamw", "adam8bit", "adamw8bit", "prodigy", "muon"] = "adamw"
    lr: Rate = 0.002
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.99)
    eps: Rate = 1e-8
    weight_decay: Amount = 0.0
    prodigy: ProdigyConfig = ProdigyConfig()

    def can_take_state_of(self, name: str) -> bool:
        """Whether a checkpoint of the optimizer of this name serves this one. All kinds of Adam keep the same state."""
        return name == self.name or (name.startswith("adam") and self.name.startswith("adam"))


class Lora(Section):
    rank: Positive = 32
    alpha: Rate = 32.0
    targets: Names = ["to_q", "to_k", "to_v", "to_out.0"]


class Schedule(Section):
    name: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: LimitOrZero = 50


class Timesteps(Section):
    distribution: Literal["uniform", "logit_normal"] = "uniform"
    shift: Auto | Rate = "auto"
    shift_tokens: Limit | None = None
    uniform_share: Probability = 0.0


class EmaConfig(Section):
    enabled: bool = True
    decay: BelowOne = 0.9999


class Masks(Section):
    identity: Probability = 1.0  # takes whatever other masks leave
    none: Probability = 0.0
    image_head: Probability = 0.0
    i2v: Probability = 0.0
    i2v_head: Probability = 0.0
    image_tail: Probability = 0.0
    i2v_tail: Probability = 0.0
    image_head_tail: Probability = 0.0
    i2v_loop: Probability = 0.0
    image_random: Probability = 0.0
    quarter_head: Probability = 0.0
    quarter_tail: Probability = 0.0
    quarter_head_tail: Probability = 0.0
    quarter_random: Probability = 0.0
    v2v_head: Probability = 0.0
    v2v_tail: Probability = 0.0
    other: Probability = 0.0
    interpolate: Probability = 0.0
    intepolate: Probability = 0.0
    random: Probability = 0.0
    v2v_head_noisy: Probability = 0.0
    other_noisy: Probability = 0.0


class Downsampling(Section):
    probability: Probability = 0.5
    strength: Factors = (2, 4)


class Noising(Section):
    probability: Probability = 0.5
    strength: Strengths = (0.02, 0.2)


class Degradations(Section):
    variants: Annotated[int, Field(ge=1, le=64), _NUMBER] = 2
    downsample_spatial: Downsampling = Downsampling()
    downsample_temporal: Downsampling = Downsampling()
    gaussian_pixel: Noising = Noising()
    gaussian_feature: Noising = Noising()


class Controls(Section):
    file: Probability = 0.0
    edges: Probability = 0.0
    grey: Probability = 0.0
    blur: Probability = 0.0
    holes: Probability = 0.0
    variants: Annotated[int, Field(ge=1, le=64), _NUMBER] = 2
    references: Annotated[int, Field(ge=0, le=16), _NUMBER] = 0

    @property
    def probabilities(self) -> dict[str, float]:
        return self.model_dump(exclude={"variants", "references"})


class LossMask(Section):
    enabled: bool = False
    floor: Probability = 0.0


class PhaseConfig(Section):
    name: Name | None = None
    steps: Limit | None = None
    bucket_weights: Weights | None = None
    source_weights: Weights | None = None
    masks: Masks | None = None
    lr: Rate | None = None


class Train(Section):
    method: Literal["lora", "full"] = "full"
    steps: Limit = 1500
    batches_per_step: Large = 2
    optimizer: OptimizerConfig = OptimizerConfig()
    lora: Lora = Lora()
    schedule: Schedule = Schedule()
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    tf32: bool = True
    fp8: bool = False
    loss_scale: Annotated[float, Field(ge=1, le=2**24), _NUMBER] = 2.0**16
    max_grad_norm: Amount = 1.0
    caption_dropout: Probability = 0.1
    timesteps: Timesteps = Timesteps()
    loss: Annotated[str, AfterValidator(_function)] | None = None
    ema: EmaConfig = EmaConfig()
    masks: Masks = Masks()
    degradations: Degradations = Degradations()
    control: Controls = Controls()
    loss_mask: LossMask = LossMask()
    phases: Annotated[list[PhaseConfig], Field(max_length=100)] = []
    run_tag: str = ""
    init_from: Name | None = None
    init_optimizer: bool = False
    init_ema: bool = False
    init_step: bool = False

    @property
    def adapter(self) -> Lora | None:
        return self.lora if self.method == "lora" else None


class Bucket(Section):
    resolution: Positive
    frames: Positive
    batch_size: Large = 1
    keep_prob: Probability = 1.0


class Buckets(Section):
    table: Annotated[list[Bucket], Field(min_length=1)] = [
        Bucket(resolution=64, frames=9, batch_size=8),
        Bucket(resolution=64, frames=1, batch_size=8),
    ]
    fps: Annotated[float, Field(ge=0.01, le=1000), _NUMBER] = 8.0
    frame_interval: Positive | None = None
    max_windows: Limit = 4
    aspect_ratios: Annotated[
        list[Annotated[str, AfterValidator(_ratio)]], Field(min_length=1), BeforeValidator(_as_list)
    ] = ["1:1", "4:3", "3:4", "16:9", "9:16"]


class Curate(Section):
    holdout: BelowOne = 0.1
    max_holdout: Limit | None = None
    enabled: bool = True
    split_scenes: bool = True
    cut_threshold: Annotated[float, Field(gt=1, le=_LARGEST_REAL), _NUMBER] = 3.0
    min_seconds: Amount = 0.2
    drop_transitions: Auto | bool = "auto"
    crop_bars: bool = True
    min_bar: Annotated[float, Field(ge=0, le=0.5), _NUMBER] = 0.01
    drop_static: bool = True
    min_motion: Probability = 0.001
    drop_blurred: bool = True
    min_sharpness: Amount = 0.1
    drop_dark: bool = True
    min_highlights: Probability = 0.1
    drop_bright: bool = True
    max_shadows: Probability = 0.92
    find_duplicates: bool = True
    duplicate_distance: Annotated[float, Field(ge=0, le=16), _NUMBER] = 4.0
    drop_duplicates: Literal["same_caption", "all", "none"] = "same_caption"


class Caption(Section):
    model: Name | None = None
    url: Annotated[str, AfterValidator(_server)] | None = None
    prompt: Name = "auto"
    replace_shared: bool = False
    fps: Annotated[float, Field(ge=0.01, le=1000), _NUMBER] = 2.0
    max_images: Annotated[int, Field(ge=1, le=1024), _NUMBER] = 16
    resolution: Annotated[int, Field(ge=32, le=4096), _NUMBER] = 512
    max_tokens: Positive = 512
    concurrency: Annotated[int, Field(ge=1, le=1024), _NUMBER] = 8
    timeout: Annotated[float, Field(gt=0, le=86_400), _NUMBER] = 300.0
    retries: Annotated[int, Field(ge=0, le=1000), _NUMBER] = 5


class Evaluate(Section):
    prompts: Annotated[Auto | list[str], BeforeValidator(_auto_or_list)] = "auto"
    samples_per_prompt: Count = 2
    clips_per_mask: Count = 2
    base_samples: Count = 4
    steps: Positive = 20
    guidance: Auto | Guidance = "auto"
    guidance_2: Guidance | None = None
    shift: Auto | Rate = "auto"
    negative_prompt: str = ""
    frames: Positive | None = None
    height: Positive | None = None
    width: Positive | None = None
    loss_timesteps: Positive = 8
    loss_samples: Limit = 64
    encoder: Name | None = None
    nearest_clips: LimitOrZero = 256
    copy_threshold: Probability = 0.9


class ZeroConfig(Section):
    reduce_bucket_size: Limit = 20_000_000
    overlap_communication: bool = True


class Runtime(Section):
    processes: Auto | Positive = "auto"
    plugin: Literal[
        "auto", "single", "ddp", "fsdp2", "zero1", "zero2", "ddp-seq", "fsdp2-seq", "zero1-seq", "zero2-seq"
    ] = "auto"
    sp_size: Positive = 1
    nodes: Annotated[Literal["auto", "ray"] | Hosts, BeforeValidator(_word_or_hosts)] = "auto"
    zero: ZeroConfig = ZeroConfig()
    store: Annotated[Name, AfterValidator(_no_url)] = "data/store"
    checkpoint_every: Limit = 500
    keep_checkpoints: Limit = 2
    evaluate_every: Limit | None = 500
    sample_every: Limit | None = 500
    sample_count: Positive = 2
    keep_sampled_weights: Auto | bool = "auto"
    tensorboard: bool = False
    wandb: bool = False
    export_every: Limit | None = None
    max_batch: Limit | None = None
    tuned: Auto | bool = "auto"
    memory_gib: Auto | Rate = "auto"
    activation_checkpointing: Auto | bool = "auto"
    offload_activations: Auto | bool = "auto"
    swap_blocks: Auto | Count = "auto"
    workers: Auto | Positive = "auto"
    retry_failed: bool = False

    @property
    def loggers(self) -> list[str]:
        return [name for name in ("tensorboard", "wandb") if getattr(self, name)]

    def per_pass(self, batch_size: int) -> int:
        """How many samples of a micro-batch go through the model at once."""
        return min(batch_size, self.max_batch or batch_size)

    def split_into_passes(self, items: Sliceable, batch_size: int) -> list[Sliceable]:
        """Cut samples of one bucket, whose micro-batches are of this size, into what goes through the model at once."""
        size = self.per_pass(batch_size)
        return [items[first : first + size] for first in range(0, len(items), size)]


class Extract(Section):
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    tile: Annotated[int, Field(ge=32, le=2**20, multiple_of=32), _NUMBER] | None = None


class Preview(Section):
    count: Count = 4


class Export(Section):
    weights: Literal["auto", "raw", "ema"] = "auto"
    merged: bool = False
    inference_defaults: bool = False


class Params(Section):
    data: Data = Data()
    model: Model = Model()
    train: Train = Train()
    buckets: Buckets = Buckets()
    curate: Curate = Curate()
    caption: Caption = Caption()
    evaluate: Evaluate = Evaluate()
    runtime: Runtime = Runtime()
    seed: Seed = 0
    extract: Extract = Extract()
    preview: Preview = Preview()
    export: Export = Export()
    custom: Annotated[dict[str, Any], BeforeValidator(_own_keys)] = {}

    @property
    def exports_ema(self) -> bool:
        return self.train.ema.enabled and self.export.weights != "raw"
