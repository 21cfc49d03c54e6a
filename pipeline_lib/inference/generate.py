"""Generate one video. The text encoder, the VAE and each transformer take the device in turn."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from pipeline_lib.audio import Audio
from pipeline_lib.conditioning.cached import ConditionKind, start_kind
from pipeline_lib.conditioning.control import Control
from pipeline_lib.conditioning.encode import encode_condition
from pipeline_lib.conditioning.extra import control_conditioning, control_video, packed_mask
from pipeline_lib.conditioning.visual import FirstImage, VisualConditioning, build_conditioning, conditioning_latents
from pipeline_lib.config.schema import Files, Params, Train
from pipeline_lib.console import progress, say, warn
from pipeline_lib.errors import KeyProblem, ReelmillError
from pipeline_lib.fileio import user_path
from pipeline_lib.inference.denoise import Conditions, Denoising, decode_video, draws_for, run_experts
from pipeline_lib.inference.manifest import ExportManifest
from pipeline_lib.inference.request import Footage, GenerationRequest, advice, read_footage
from pipeline_lib.media.audio import read_whole_audio
from pipeline_lib.memory.estimate import Footprint
from pipeline_lib.memory.plan import MemoryPlan
from pipeline_lib.models.cost import BatchShape
from pipeline_lib.models.family import Family
from pipeline_lib.models.identity import component_digest
from pipeline_lib.models.inputs import Text, pad_text
from pipeline_lib.models.locate import LocatedModel, is_family_name, locate
from pipeline_lib.models.optimizations.policy import WeightPlacement
from pipeline_lib.models.precision import allow_tf32, encoding_dtype, training_dtype
from pipeline_lib.models.registry import open_family
from pipeline_lib.models.spec import ControlInput, ModelSpec
from pipeline_lib.models.vae import VAE
from pipeline_lib.parallel.devices import claim_devices, free_gpu_memory, usable_bytes
from pipeline_lib.randomness import Draws
from pipeline_lib.store import Store
from pipeline_lib.utils.environment import user_cache


def generate(
    folder: Path, request: GenerationRequest, base: str | None = None
) -> tuple[np.ndarray, float, Audio | None]:
    """uint8 [T, H, W, 3] from the export in `folder`, its frame rate and any sound. `base` overrides its model.name."""
    manifest = ExportManifest.read(folder.parent if folder.is_file() else folder)
    fps = request.fps or manifest.fps
    model = locate_base(folder, manifest, base).for_task(fps, bool(request.control), len(request.reference))
    spec = model.spec
    footage = read_footage(request, manifest, spec)
    for each in advice(request, manifest, spec):
        say(each)
    trained_components = ("transformer",) if spec.boundary is None else ("transformer", "other_expert")
    model.download(leave_out=() if manifest.is_lora else trained_components)
    if manifest.is_lora and not is_its_base(folder, manifest, model):
        weights = model.components["transformer"].file or model.settings.name
        warn(f"this LoRA was trained on other weights than {weights}. --base names a model or its file.")
    family = open_family(model)
    defaults = manifest.inference
    if request.negative_prompt is None:
        request = replace(request, negative_prompt=defaults.negative_prompt)
    draws = draws_for(request.prompt, request.seed)
    with claim_devices(1, most=1, advice="Lower --frames, --height or --width.") as [device]:
        allow_tf32(False)
        texts = _embed(request, family, spec, device)
        free_gpu_memory()
        visual = condition(footage, family, spec, device, draws)
        free_gpu_memory()
        guidance = request.guidance or defaults.guidance or spec.guidance
        conditions = Conditions(*texts, visual, guidance, None if request.guidance else defaults.guidance_2)
        dtype = training_dtype("auto", device)
        denoising = Denoising.start(
            family, footage.shape, request.steps, [draws], device, request.shift or defaults.shift, visual
        )
        placement = _placement(spec, BatchShape(1, *footage.shape), visual.frame_mask is not None, device, dtype)
        with progress("generate", request.steps) as bar:

            def run_own(expert: str, down_to: float) -> None:
                own_family = open_family(model.experts[expert])
                trained = own_family.load_export(folder / expert, manifest.is_lora, device, dtype, placement)
                denoising.run(trained, conditions, down_to, bar.update)

            def run_other(down_to: float) -> None:
                denoising.run(family.other_expert(device, dtype, placement), conditions, down_to, bar.update)

            run_experts(spec, run_own, run_other)
        if not denoising.latents.isfinite().all():
            raise ReelmillError("the model's output is not finite. Lower --guidance, or export an earlier checkpoint.")

        image_frames = []
        if len(footage.last) and visual.frame_mask is not None:
            image_frames = [spec.latent_frames(footage.shape[0]) - 1]
        vae = family.vae(device, encoding_dtype("auto", device))
        frames = decode_video(denoising.video, footage.shape[0], image_frames, vae, spec)
        audio = None if denoising.audio is None else family.audio_vae(device).decode(denoising.audio[0])
    if request.extend:
        frames = np.concatenate([footage.before, frames[len(footage.head) :]])
        audio = audio and _extended(request.extend, len(footage.before) / fps, audio, len(footage.head) / fps)
    return frames, fps, audio


def _extended(video: Path, seconds: float, generated: Audio, overlap_s: float) -> Audio:
    """The video's own sound, and then what was generated beyond the frames that the model was given."""
    own = read_whole_audio(video, generated.rate) or generated.lasting(0)
    later = generated.samples[:, round(overlap_s * generated.rate) :]
    return Audio(np.concatenate([own.lasting(seconds).samples, later], axis=1), generated.rate)


def condition(
    footage: Footage, family: Family, spec: ModelSpec, device: torch.device, draws: Draws
) -> VisualConditioning:
    """Encode the user's pictures as extraction encodes a clip's."""
    has_frames = len(footage.head) or len(footage.last)
    if not (has_frames or footage.control or spec.control is ControlInput.CHANNELS):
        return VisualConditioning()
    vae = family.vae(device, encoding_dtype("auto", device))
    controlled = _encode_control(footage, vae, spec)
    if not has_frames or spec.control is ControlInput.CHANNELS:
        return controlled
    return _encode_frames(footage, family, vae, device, draws).with_control(controlled)


def _encode_control(footage: Footage, vae: VAE, spec: ModelSpec) -> VisualConditioning:
    def moments(video: torch.Tensor) -> torch.Tensor:
        return vae.encode(video[None])[0].cpu()

    if spec.control is not ControlInput.CHANNELS:
        parts = {ConditionKind.CONTROL: moments(torch.from_numpy(footage.control[0]))} if footage.control else {}
        return control_conditioning(parts, [], spec)
    nothing = np.zeros((*footage.shape, 3), np.uint8)
    video, generated = (each.copy() for each in footage.control or Control().pixels(nothing))
    for place, frames in (
        (slice(len(footage.head)), footage.head),
        (slice(len(video) - len(footage.last), None), footage.last),
    ):
        video[place] = frames
        generated[place] = False
    parts = {
        kind: moments(control_video(kind, video, generated))
        for kind in (ConditionKind.INACTIVE, ConditionKind.REACTIVE)
    }
    parts[ConditionKind.CONTROL_MASK] = packed_mask(generated, spec)
    return control_conditioning(parts, [moments(torch.from_numpy(each)) for each in footage.references], spec)


def _encode_frames(
    footage: Footage, family: Family, vae: VAE, device: torch.device, draws: Draws
) -> VisualConditioning:
    spec = family.spec
    dtype = encoding_dtype("auto", device)
    head, last = (
        torch.from_numpy(family.prepare_image(each[0])[None] if len(each) == 1 else each)
        for each in (footage.head, footage.last)
    )
    length = spec.latent_frames(footage.shape[0])
    channels, _, height, width = spec.latent_shape(*footage.shape)
    frame_mask = np.zeros(length, bool)
    moments = torch.zeros(2 * channels, length, height, width)
    if len(head):
        head_length = spec.latent_frames(len(head))
        frame_mask[:head_length] = True
        moments[:, :head_length] = vae.encode(head[None])[0]
    if len(last):
        frame_mask[-1] = True
        moments[:, -1:] = encode_condition(ConditionKind.LAST, last, vae, spec)
    image = None
    if spec.image:
        start = encode_condition(start_kind(spec.image), head[:1].expand(footage.shape[0], -1, -1, -1), vae, spec)
        features = family.image_encoder(device, dtype).encode(head[0]).cpu() if spec.image.features else None
        image = FirstImage(start.cpu(), features)
    return build_conditioning(spec, frame_mask, conditioning_latents(moments, spec), image, draws)


def _placement(
    spec: ModelSpec, shape: BatchShape, has_frame_masks: bool, device: torch.device, dtype: torch.dtype
) -> WeightPlacement:
    """The base model's blocks are offloaded to the CPU, if they do not all fit."""
    params = Params(train=Train(method="lora"))
    footprint = Footprint(params, spec, dtype.itemsize, device.type == "cuda", has_frame_masks=has_frame_masks)
    return MemoryPlan(footprint, usable_bytes(device)).placement([shape], training=False)


def _embed(request: GenerationRequest, family: Family, spec: ModelSpec, device: torch.device) -> tuple[Text, Text]:
    encoder = family.text_encoder(device, encoding_dtype("auto", device))
    if encoder.truncates(request.prompt):
        say(f"The prompt is cut at the model's limit of {spec.text_length} tokens.")
    text = pad_text([encoder.encode(request.prompt)], spec)
    negative_text = pad_text([encoder.encode(request.negative_prompt or "")], spec)
    return text, negative_text


_FIX = "Give --base its folder or hub id, or its transformer's .safetensors file"


def locate_base(export: Path, manifest: ExportManifest, base: str | None) -> LocatedModel:
    """Find an export's base model. `base` overrides its model.name or, if it is a file, its transformer."""
    settings = manifest.model
    project = _project_of(export)
    if is_family_name(settings.name, export):
        if base:
            raise ReelmillError(f"{export} was trained from scratch, and has no base model. Leave out --base.")
        return locate(settings, export)
    files = settings.files.model_dump(exclude_none=True)
    own = "transformer_2" if settings.expert == "low_noise" else "transformer"
    if base or not manifest.is_lora:  # A file that has moved gives way to the base's own component.
        files = {role: path for role, path in files.items() if user_path(path, project).is_file()}
    if base and (given := user_path(base, Path.cwd())).is_file():
        files[own] = str(given)
    elif base:
        name = str(given) if given.is_dir() else base
        revision = settings.revision if name == settings.name else None
        settings = settings.model_copy(update={"name": name, "revision": revision})
    try:
        return locate(settings.model_copy(update={"files": Files(**files)}), project)
    except KeyProblem as error:
        cause = error.problem.message.partition(". Nearest valid")[0]
        raise ReelmillError(f"the base model cannot be used: {cause}. {_FIX}.") from error


def is_its_base(export: Path, manifest: ExportManifest, model: LocatedModel) -> bool:
    """Whether the LoRA was trained on this model. Hashes are cached in the project's store, or the user's cache."""
    folder = _project_of(export) / "data/store"
    store = Store(folder if folder.is_dir() else user_cache())
    return component_digest(model.components["transformer"], store) == manifest.base


def _project_of(export: Path) -> Path:
    """The project that an export still lies in, or else the working folder. The export's paths are relative to it."""
    return next((each for each in export.absolute().parents if (each / "params.yaml").is_file()), Path.cwd())
