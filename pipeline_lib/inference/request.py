"""What a user asks `reelmill generate` for, checked against the model before any weights load."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline_lib.conditioning.captions import has_trigger
from pipeline_lib.conditioning.control import FILE, FILTERS, NONE, Control
from pipeline_lib.console import pluralize
from pipeline_lib.dataset.extra_inputs import has_other_aspect
from pipeline_lib.errors import ReelmillError
from pipeline_lib.inference.manifest import ExportManifest
from pipeline_lib.media import probe
from pipeline_lib.media.read import read_fitted, read_window
from pipeline_lib.models.constraints import frames_problems, shift_problems, side_problems
from pipeline_lib.models.spec import ControlInput, ModelSpec
from pipeline_lib.window import Window

_MOST_SOURCE_BYTES = 2**31
_TEACH_HALF = ("v2v_head", "v2v_head_noisy", "other", "other_noisy")
_TEACH_QUARTER = ("quarter_head", "quarter_head_tail", "quarter_random")


@dataclass(frozen=True)
class GenerationRequest:
    prompt: str
    negative_prompt: str | None = None
    first_image: Path | None = None
    last_image: Path | None = None
    extend: Path | None = None
    context: int | None = None  # how many of that video's last frames are conditioning frames
    frames: int | None = None
    height: int | None = None
    width: int | None = None
    fps: float | None = None
    steps: int = 30
    guidance: float | None = None
    seed: int = 0
    shift: float | None = None
    control: Path | None = None
    derive: str | None = None  # the kind of control to derive from that video, which is otherwise the control itself
    mask: Path | None = None
    reference: Sequence[Path] = ()


@dataclass(frozen=True)
class Footage:
    """The user's pictures, at the size to generate: uint8 [T, H, W, 3]."""

    shape: tuple[int, int, int]  # frames, height and width of what the model makes
    before: np.ndarray  # the video to extend; else empty
    head: np.ndarray  # its end, or the first image; else empty
    last: np.ndarray  # the last image; else empty
    control: tuple[np.ndarray, np.ndarray] | None = None  # as `Control.pixels` gives it
    references: Sequence[np.ndarray] = ()


def read_footage(request: GenerationRequest, manifest: ExportManifest, spec: ModelSpec) -> Footage:
    if request.first_image and request.extend:
        raise ReelmillError("--first-image and --extend both give the start. Leave out one.")
    if request.context and not request.extend:
        raise ReelmillError("--context counts frames of the video to --extend. Give one, or leave it out.")
    if spec.image and not (request.first_image or request.extend):
        raise ReelmillError("this is an image-to-video model. Give it a --first-image, or a video to --extend.")
    _check_control(request, spec)
    frames, height, width = shape = _shape(request, manifest, spec)
    before = head = last = np.empty((0, height, width, 3), np.uint8)
    if request.first_image:
        head = read_window(request.first_image, Window("frames", 0, 0, 1, height, width))
    if request.last_image:
        last = read_window(
            request.last_image, Window("frames", probe(request.last_image).frames - 1, 0, 1, height, width)
        )
    if request.extend:
        before = _whole_video(request.extend, request.fps or manifest.fps, height, width)
        context = min(len(before), request.context or _usual_context(spec.latent_frames(frames), manifest, spec))
        head = before[len(before) - spec.grid.frames_within(context) :]
    conditioning_frames = len(last)
    if len(head):
        conditioning_frames += spec.latent_frames(len(head))
    if conditioning_frames >= spec.latent_frames(frames):
        multiples = math.ceil(conditioning_frames * spec.temporal_compression / spec.frame_multiple)
        least = multiples * spec.frame_multiple + 1
        lower = ", or lower --context" if request.context else ""
        raise ReelmillError(
            f"the conditioning frames leave nothing to generate. Raise --frames from {frames} to {least}{lower}."
        )
    control = _read_control(request, request.fps or manifest.fps, shape) if request.control else None
    return Footage(
        shape, before, head, last, control, [read_fitted(each, (height, width)) for each in request.reference]
    )


def _check_control(request: GenerationRequest, spec: ModelSpec) -> None:
    if request.control and spec.control is None:
        raise ReelmillError("this model takes no control video; Wan VACE and LTX-2 do. Leave out --control.")
    if request.reference and spec.control is not ControlInput.CHANNELS:
        raise ReelmillError("only Wan VACE takes reference images. Leave out --reference.")
    if (request.derive or request.mask) and not request.control:
        raise ReelmillError("--derive and --mask act on the video of --control. Give one, or leave them out.")
    if request.derive and request.mask:
        raise ReelmillError("--derive makes a control of the whole video, and --mask inpaints it. Leave out one.")


def _read_control(request: GenerationRequest, fps: float, shape: tuple[int, int, int]) -> tuple[np.ndarray, np.ndarray]:
    """From its start, at the frame rate that is generated. Under a mask, it is the video to inpaint."""
    assert request.control
    info = probe(request.control)
    frames, height, width = shape
    if (available := max(1, math.ceil(info.duration * fps - 0.01))) < frames:
        cause = f"has {pluralize(available, 'frame')} at {fps:g} a second, and {frames} are to be generated"
        raise ReelmillError(f"{request.control} (--control) {cause}. Lower --frames, or give a longer video.")
    window = Window("seconds", 0, 1 / fps, frames, height, width)
    video = read_window(request.control, window)
    if request.mask is None:
        return Control(request.derive or FILE).pixels(video, control=video)
    if (mask := probe(request.mask)).frames not in (1, info.frames):
        cause = f"has {mask.frames:,} frames, and {request.control} {info.frames:,}"
        raise ReelmillError(f"{request.mask} (--mask) {cause}. Give it as many, or one image for all.")
    if has_other_aspect((mask.height, mask.width), (info.height, info.width)):
        cause = f"is {mask.width}×{mask.height}, and {request.control} {info.width}×{info.height}"
        raise ReelmillError(f"{request.mask} (--mask) {cause}. Give both the same aspect ratio.")
    control, generated = Control(FILE).pixels(video, mask=read_window(request.control, window, aligned=request.mask))
    if not generated.any():
        raise ReelmillError(f"{request.mask} (--mask) marks nothing to generate. Paint that white, on black.")
    return control, generated


def advice(request: GenerationRequest, manifest: ExportManifest, spec: ModelSpec) -> Iterator[str]:
    if not has_trigger(request.prompt, manifest.trigger):
        yield f"The prompt lacks this model's trigger, {manifest.trigger}."
    if not (spec.image or request.first_image or request.last_image or request.extend or "identity" in manifest.masks):
        yield f"This model always had conditioning frames in training ({', '.join(manifest.masks)}), and has none now."
    if not request.control and NONE not in manifest.controls:
        yield f"This model always had a control in training ({', '.join(manifest.controls)}), and has no --control now."
    elif request.control:
        yield from _advice_on_control(request, [each for each in manifest.controls if each != NONE], spec)
    masks_by_flag = {
        "--first-image": ("image_head", "image_head_tail", "image_random", *_TEACH_QUARTER, "other"),
        "--last-image": ("image_tail", "image_head_tail", "image_random", "quarter_tail", "quarter_head_tail", "other"),
        "--extend": (*_TEACH_HALF, *_TEACH_QUARTER),
    }
    untaught_first = request.first_image and not (spec.image or spec.knows_first_frame)
    in_use = (untaught_first, request.last_image, request.extend)
    for (flag, masks), used in zip(masks_by_flag.items(), in_use, strict=True):
        if used and spec.control is not ControlInput.CHANNELS and not set(masks) & set(manifest.masks):
            yield f"This model was not trained for {flag}, and may ignore it. train.masks.{masks[0]} teaches it."


def _advice_on_control(request: GenerationRequest, trained: list[str], spec: ModelSpec) -> Iterator[str]:
    if not trained and spec.control is ControlInput.TOKENS:
        yield "This model was not trained for --control, and may ignore it. train.control teaches it."
    elif trained and request.derive and request.derive not in trained:
        yield f"This model was trained with these controls, and not with {request.derive}: {', '.join(trained)}."
    elif trained and not (request.derive or request.mask) and set(trained) <= set(FILTERS):
        yield f"This model was trained on {', '.join(trained)}. For an ordinary video, add --derive {trained[0]}."


def _shape(request: GenerationRequest, manifest: ExportManifest, spec: ModelSpec) -> tuple[int, int, int]:
    """The shape to generate. By default the most trained, of those nearest in aspect ratio to the user's picture."""
    shapes = [shape for shape in manifest.shapes if (shape[0] > 1) == (manifest.shapes[0][0] > 1)]
    if picture := request.control or request.first_image or request.extend or request.last_image:
        info = probe(picture)
        shapes.sort(key=lambda shape: round(abs(math.log(shape[2] / shape[1] * info.height / info.width)), 1))
    frames = request.frames or shapes[0][0]
    height = request.height or shapes[0][1]
    width = request.width or shapes[0][2]
    problems = [
        *frames_problems(spec, ("--frames",), frames),
        *side_problems(spec, ("--height",), height, 0),
        *side_problems(spec, ("--width",), width, 1),
        *(shift_problems(spec, ("--shift",)) if request.shift else ()),
    ]
    if problems:
        raise ReelmillError("\n".join(map(str, problems)))
    return frames, height, width


def _usual_context(latent_frames: int, manifest: ExportManifest, spec: ModelSpec) -> int:
    only_quarters = set(manifest.masks) & set(_TEACH_QUARTER) and not set(manifest.masks) & set(_TEACH_HALF)
    context_latents = max(1, latent_frames // (4 if only_quarters else 2))
    return (context_latents - 1) * spec.temporal_compression + 1


def _whole_video(path: Path, fps: float, height: int, width: int) -> np.ndarray:
    frames = max(1, round(probe(path).duration * fps))
    if frames > (most := _MOST_SOURCE_BYTES // (height * width * 3)):
        raise ReelmillError(f"{path} is too long to hold in memory. Give its last {most / fps:.0f} seconds or fewer.")
    return read_window(path, Window("seconds", 0, 1 / fps, frames, height, width))
