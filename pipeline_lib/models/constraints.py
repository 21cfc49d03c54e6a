"""The params that a model cannot work with, and those that it works badly with."""

import math
from collections.abc import Iterator

from pipeline_lib.config.schema import SCRATCH, Masks, Params
from pipeline_lib.errors import Location, Problem, closest_match
from pipeline_lib.models.spec import ALL_SIGMAS, ControlInput, ModelSpec, is_targeted

_TARGETS = ("train", "lora", "targets")
_HIGHEST_USUAL_SHIFT = 15


def model_problems(spec: ModelSpec, params: Params) -> Iterator[Problem]:
    for row, bucket in enumerate(params.buckets.table):
        yield from frames_problems(spec, ("buckets", "table", row, "frames"), bucket.frames)
        if bucket.frames > 1 or spec.image is None:
            yield from _resolution(spec, ("buckets", "table", row, "resolution"), bucket.resolution)
    if spec.image and all(bucket.frames == 1 for bucket in params.buckets.table):
        fix = f"Add a row of {spec.frame_multiple + 1} frames or more"
        yield Problem(("buckets", "table"), f"an image-to-video model learns nothing from images. {fix}")
    yield from _controls(spec, params)
    evaluate = params.evaluate
    if evaluate.shift != "auto":
        yield from shift_problems(spec, ("evaluate", "shift"))
    if evaluate.guidance_2 and not spec.has_two_experts:
        yield Problem(
            ("evaluate", "guidance_2"), "it is for a second expert, and this model has none. Nearest valid: null"
        )
    if evaluate.frames:
        yield from frames_problems(spec, ("evaluate", "frames"), evaluate.frames)
    for axis, (key, side) in enumerate((("height", evaluate.height), ("width", evaluate.width))):
        if side:
            yield from side_problems(spec, ("evaluate", key), side, axis)
    lora = params.train.adapter
    if lora and spec.has_lora:
        yield from _targets(spec, lora.targets)
    elif lora and params.model.name != SCRATCH:  # `conflicts` says so of that, without looking for the model.
        cause = f"the family {spec.family} has none that it can adapt"
        yield Problem(("train", "method"), f"lora adapts trained weights, and {cause}. Nearest valid: full")


def model_warnings(spec: ModelSpec, params: Params) -> Iterator[str]:
    if spec.sigmas != ALL_SIGMAS and params.model.expert == "auto":
        yield (
            "this model has two experts, and this run trains one: the high-noise one, which lays out the scene and its "
            "motion. A subject or a style also needs the low-noise one, which adds the detail: set model.expert: both."
        )
    timesteps = params.train.timesteps
    if timesteps.shift_tokens:
        tokens = max(spec.tokens(row.frames, row.resolution, row.resolution) for row in params.buckets.table)
        shift = spec.sample_shift(timesteps, tokens)
        if shift > _HIGHEST_USUAL_SHIFT:
            yield (
                f"train.timesteps.shift_tokens is {timesteps.shift_tokens:,}, which gives the largest bucket, of about "
                f"{tokens:,} tokens, a shift of {shift:.0f}: it would train on little but noise. Raise it, or set it "
                "to null with train.timesteps.shift: auto."
            )
    unusual = sorted({bucket.frames for bucket in params.buckets.table} - {1, *spec.usual_frames})
    if spec.usual_frames and unusual:
        near = min(spec.usual_frames, key=lambda frames: abs(frames - unusual[0]))
        yield f"buckets.table has a row of {unusual[0]} frames, which this model was not made for; {near} is nearest."
    if needs_a_clip(params, spec) and (params.evaluate.frames or params.evaluate.height or params.evaluate.width):
        yield (
            "evaluate.frames, height and width have no effect: image-to-video and control take the bucket of the clip "
            "that they start from. `reelmill generate` takes any size."
        )
    if licence := spec.licence:
        subject = f"the weights of {params.model.name}, and all that is trained from them,"
        yield f"{subject} are under the {licence.name}. {licence.terms} See {licence.url}"


def needs_a_clip(params: Params, spec: ModelSpec) -> bool:
    """Whether each validation video is conditioned on a clip, and none comes from its prompt alone."""
    is_always_controlled = sum(params.train.control.probabilities.values()) > 1 - 1e-6
    return bool(spec.image) or spec.control is ControlInput.CHANNELS or is_always_controlled


def generates_in_training(params: Params, spec: ModelSpec) -> bool:
    """Whether validation videos are generated during training. One of two experts generates nothing alone."""
    every = params.runtime.sample_every
    is_due = every is not None and every < params.train.steps
    return is_due and spec.sigmas == ALL_SIGMAS and params.evaluate.samples_per_prompt > 0


def shift_problems(spec: ModelSpec, key: Location) -> Iterator[Problem]:
    if spec.noise_schedule_digest:
        yield Problem(key, "only a flow-matching model has a shift, and this is none. Leave it out")


def frames_problems(spec: ModelSpec, key: Location, frames: int) -> Iterator[Problem]:
    step = spec.frame_multiple
    most = spec.grid.frames_within((spec.max_positions - 1) * spec.temporal_compression + 1)
    over = (frames - 1) % step
    if frames > most:
        yield Problem(key, f"{frames} is more frames than the model has positions for. Nearest valid: {most}")
    elif over:
        near = sorted((frames - over, frames - over + step), key=lambda valid: abs(valid - frames))
        cause = f"{frames} frames cannot be encoded: the VAE takes {step}k+1"
        yield Problem(key, f"{cause}. Nearest valid: {near[0]} or {near[1]}")


def side_problems(spec: ModelSpec, key: Location, side: int, axis: int) -> Iterator[Problem]:
    """The problems with a height (axis 0) or a width (axis 1)."""
    if spec.fixed_size is None:
        yield from _within_positions(spec, key, side, round(side / spec.size_multiple) * spec.size_multiple)
    elif side != spec.fixed_size[axis]:
        yield _not_native(spec.fixed_size, key, side, spec.fixed_size[axis])


def _resolution(spec: ModelSpec, key: Location, resolution: int) -> Iterator[Problem]:
    if spec.fixed_size is None:
        yield from _within_positions(spec, key, resolution, resolution)
        return
    native = math.ceil(math.sqrt(math.prod(spec.fixed_size)))
    if abs(resolution - native) >= spec.size_multiple:
        yield _not_native(spec.fixed_size, key, resolution, native)


def _not_native(size: tuple[int, int], key: Location, value: int, valid: int) -> Problem:
    cause = f"{value} does not fit the model, which takes only a height of {size[0]} and a width of {size[1]}"
    return Problem(key, f"{cause}. Nearest valid: {valid}")


def _within_positions(spec: ModelSpec, key: Location, side: int, rounded: int) -> Iterator[Problem]:
    multiple = spec.size_multiple
    valid = min(max(multiple, rounded), spec.max_positions * multiple)
    if valid != side:
        limits = f"multiples of {multiple}, from {multiple} to {spec.max_positions * multiple}"
        yield Problem(key, f"{side} does not fit the model, whose sides are {limits}. Nearest valid: {valid}")


def _controls(spec: ModelSpec, params: Params) -> Iterator[Problem]:
    control = params.train.control
    for kind, share in control.probabilities.items():
        if share and spec.control is None:
            cause = "this model takes no control video; Wan VACE and LTX-2 do"
            yield Problem(("train", "control", kind), f"{cause}. Nearest valid: 0")
    if control.references and spec.control is not ControlInput.CHANNELS:
        yield Problem(("train", "control", "references"), "only Wan VACE takes reference images. Nearest valid: 0")
    written: dict[Location, Masks | None] = {("train", "masks"): params.train.masks}
    written |= {("train", "phases", number, "masks"): each.masks for number, each in enumerate(params.train.phases)}
    for key, masks in written.items():
        for name, share in masks or ():
            if share and name.endswith("_noisy") and spec.control is ControlInput.CHANNELS:
                fix = f"Use {name.removesuffix('_noisy')}. Nearest valid: 0"
                yield Problem((*key, name), f"VACE's conditioning frames cannot be degraded. {fix}")


def _targets(spec: ModelSpec, targets: list[str]) -> Iterator[Problem]:
    names = spec.lora_layers
    endings = {name.split(".", cut)[-1] for name in names for cut in range(name.count(".") + 1)}
    endings = {ending for ending in endings if not ending.isdigit()}
    for target in targets:
        if not any(is_targeted(name, [target]) for name in names):
            cause = f'"{target}" ends the name of no linear layer in a block'
            yield Problem(_TARGETS, f"{cause}. Nearest valid: {closest_match(target, endings)}")
    chosen = {name.rpartition(".")[2] for name in names if is_targeted(name, targets)}
    if len(lacking := {"add_k_proj", "add_v_proj"} - chosen) == 1:
        cause = "diffusers loads adapters of add_k_proj and add_v_proj only together"
        yield Problem(_TARGETS, f"{cause}. Add {lacking.pop()}")
