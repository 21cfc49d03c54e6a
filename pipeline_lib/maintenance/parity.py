"""`reelmill check`: a parity test of Reelmill's own paths against diffusers' pipeline, on a model's real weights."""

import gc
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pipeline_lib.config import load_params
from pipeline_lib.config.schema import Lora, Model
from pipeline_lib.console import say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.inference.denoise import Conditions, Denoising, draws_for, run_experts
from pipeline_lib.inference.generate import condition
from pipeline_lib.inference.request import Footage
from pipeline_lib.models.denoiser import Denoiser
from pipeline_lib.models.diffusers_family import DiffusersFamily
from pipeline_lib.models.family import Family
from pipeline_lib.models.inputs import pad_text
from pipeline_lib.models.latents import sample_posterior
from pipeline_lib.models.locate import LocatedModel, locate
from pipeline_lib.models.optimizations.policy import CheckpointPolicy, WeightPlacement
from pipeline_lib.models.precision import allow_tf32, dtype_name, encoding_dtype
from pipeline_lib.models.registry import open_family
from pipeline_lib.models.spec import PROMPT_EMBEDS
from pipeline_lib.parallel.devices import claim_devices, free_gpu_memory


@dataclass(frozen=True)
class ParityCase:
    prompt: str
    frames: np.ndarray  # uint8 [T, H, W, 3]
    noise: Tensor  # [1, C, T, H, W]
    steps: int
    device: torch.device
    dtype: torch.dtype


@torch.no_grad()
def stock_results(model: LocatedModel, case: ParityCase) -> dict[str, Tensor]:
    spec = model.spec
    device = case.device
    pipeline: Any = diffusers.DiffusionPipeline.from_pretrained(
        model.components["transformer"].repository.folder, dtype=case.dtype, local_files_only=True
    )
    pipeline.set_progress_bar_config(disable=True)
    pictures = [Image.fromarray(each) for each in case.frames]
    video = pipeline.video_processor.preprocess_video(pictures).to(device, case.dtype)
    moments = pipeline.vae.to(device).encode(video).latent_dist.parameters
    if device.type == "cuda":  # A layer at a time, so that any model fits.
        pipeline.enable_sequential_cpu_offload(device=device)
    text = pipeline.encode_prompt(case.prompt, max_sequence_length=spec.text_length, device=device)[0]

    to_pipeline = _family_of(model).pipeline_latents
    generated = pipeline(
        prompt=case.prompt,
        latents=to_pipeline(case.noise, case.dtype).to(device),
        generator=torch.Generator().manual_seed(0),
        num_inference_steps=case.steps,
        guidance_scale=1,
        max_sequence_length=spec.text_length,
        output_type="latent",
        **dict(zip(("num_frames", "height", "width"), case.frames.shape, strict=False)),
        **({"image": pictures[0]} if spec.image else {}),
    ).frames
    return {
        "text embedding": text.cpu(),
        "VAE latent": moments.chunk(2, dim=1)[0].cpu(),
        "video": to_pipeline(generated, torch.float32).cpu(),
    }


def own_results(model: LocatedModel, case: ParityCase) -> tuple[dict[str, Tensor], tuple[Tensor, Tensor]]:
    """As `stock_results`; and a LoRA's gradients with compiled blocks, and with diffusers' own."""
    family = open_family(model)
    spec = model.spec
    device = case.device
    dtype = case.dtype
    text = pad_text([family.text_encoder(device, dtype).encode(case.prompt)], spec)
    free_gpu_memory()
    vae = family.vae(device, dtype)
    vae.optimize(True, flops=0)
    latent = sample_posterior(vae.encode(torch.from_numpy(case.frames)[None])).cpu()
    del vae
    frames, height, width, _ = case.frames.shape
    nothing = case.frames[:0]
    footage = Footage((frames, height, width), nothing, case.frames[:1] if spec.image else nothing, nothing)
    conditions = Conditions(text, text, condition(footage, family, spec, device, draws_for("", 0)), guidance=1)
    free_gpu_memory()

    # Swapped, so that any model fits, and so that swapping is checked too.
    placement = WeightPlacement(swapped=spec.layers)
    scheduler = family.scheduler(case.steps, tuple(case.noise.shape[1:]), device)
    denoising = Denoising(scheduler, case.noise.to(device), [torch.Generator().manual_seed(0)])

    def run_own(expert: str, down_to: float) -> tuple[Tensor, Tensor]:
        own_family = open_family(model.experts[expert])
        denoiser = own_family.denoiser(device, dtype, Lora(), 0, placement)  # A new LoRA adds nothing.
        denoising.run(denoiser, conditions, down_to)
        optimized = _gradients(denoiser, family, case, conditions, compiled=True)
        plain = _gradients(denoiser, family, case, conditions, compiled=False)
        return optimized, plain

    def run_other(down_to: float) -> None:
        denoising.run(family.other_expert(device, dtype, placement), conditions, down_to)

    optimized, plain = zip(*run_experts(spec, run_own, run_other), strict=True)
    gradients = torch.cat(optimized), torch.cat(plain)
    embedding = text[PROMPT_EMBEDS].values.cpu()
    return {"text embedding": embedding, "VAE latent": latent, "video": denoising.latents.cpu()}, gradients


def _family_of(model: LocatedModel) -> DiffusersFamily:
    family = open_family(model)
    if not (model.is_pretrained and isinstance(family, DiffusersFamily)):
        name = model.settings.name
        raise ReelmillError(f"model.name is {name}, which has no stock pipeline. Name a Wan or CogVideoX model.")
    return family


def _gradients(denoiser: Denoiser, family: Family, case: ParityCase, conditions: Conditions, compiled: bool) -> Tensor:
    denoiser.optimize(compiled=compiled, checkpointed=True)
    if compiled:
        half = len(denoiser.blocks) // 2
        denoiser.checkpointing = CheckpointPolicy(keep_attention=half, offloaded=half)
    device = case.device
    noisy = case.noise.to(device)
    timestep = family.noise_schedule.timestep(torch.tensor([0.9], device=device))
    text = {name: each.to(device) for name, each in conditions.text.items()}
    prediction = denoiser(conditions.visual.to(device).inputs(noisy, timestep, text))["video"]
    gradients = torch.autograd.grad((prediction - noisy).square().mean(), list(denoiser.trainable().values()))
    return torch.cat([each.flatten() for each in gradients]).cpu()


# Root mean square, relative. Two correct bf16 paths differ by their rounding, and a wrong one by about 1.
_LIMITS = {torch.float32: 2e-3, torch.bfloat16: 0.1}
_FRAMES = 17
_STEPS = 4
_TOKENS = {"cuda": (16, 24), "cpu": (4, 6)}  # high and wide


def check_model(root: Path, name: str | None) -> None:
    settings = Model(name=name) if name else load_params(root / "params.yaml").model
    ours = locate(settings, root)
    # diffusers' pipeline reads the model's folder, so any single files are checked against that.
    stock = locate(Model(name=settings.name, revision=settings.revision, text_length=settings.text_length), root)
    _family_of(ours)
    stock.download()
    with claim_devices(1, most=1) as [device]:
        allow_tf32(False)
        case = _make_case(ours, device)
        say(f"{settings.name} on {device}, in {dtype_name(case.dtype)}. Compiling takes a minute or two.")
        found, gradients = own_results(ours, case)
        gc.collect()
        free_gpu_memory()
        pairs = {result: (found[result], expected) for result, expected in stock_results(stock, case).items()}
    limit = _LIMITS[case.dtype]
    faulty = []
    for result, (mine, theirs) in (pairs | {"LoRA gradients": gradients}).items():
        error = float((mine.float() - theirs.float()).norm() / theirs.float().norm())
        if not error <= limit:
            faulty.append(result)
        say(f"  {result:<15} differs by {error:.1e}  {'FAULT' if result in faulty else 'ok'}")
    if faulty:
        raise ReelmillError(
            f"{', '.join(faulty)}: more than {limit:g} from stock diffusers. Run `reelmill doctor`, check that any "
            "model.files are copies of model.name, and otherwise report it with this output."
        )
    say(f"All are within {limit:g} of stock diffusers.")


def _make_case(model: LocatedModel, device: torch.device) -> ParityCase:
    spec = model.spec
    rng = np.random.default_rng(0)
    height, width = spec.fixed_size or (tokens * spec.size_multiple for tokens in _TOKENS[device.type])
    scene = Image.fromarray(rng.integers(256, size=(6, 8, 3), dtype=np.uint8)).resize((width + _FRAMES, height))
    frames = np.stack([np.asarray(scene)[:, shift : shift + width] for shift in range(_FRAMES)])
    noise = torch.from_numpy(rng.standard_normal((1, *spec.latent_shape(_FRAMES, height, width)), np.float32))
    return ParityCase("A cat walks on the grass.", frames, noise, _STEPS, device, encoding_dtype("auto", device))
