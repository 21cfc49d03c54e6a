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

from pipeline_lib.conditioning.control import Control
from pipeline_lib.conditioning.visual import VisualConditioning
from pipeline_lib.config import load_params
from pipeline_lib.config.schema import Buckets, Lora, Model, Params
from pipeline_lib.console import say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.inference.denoise import Conditions, Denoising, draws_for, run_experts
from pipeline_lib.inference.generate import condition
from pipeline_lib.inference.request import Footage
from pipeline_lib.models.denoiser import Denoiser
from pipeline_lib.models.diffusers_family import DiffusersFamily
from pipeline_lib.models.family import Family
from pipeline_lib.models.inputs import ModelInputs, pad_text
from pipeline_lib.models.latents import sample_posterior
from pipeline_lib.models.locate import LocatedModel, locate
from pipeline_lib.models.optimizations.policy import CheckpointPolicy, WeightPlacement
from pipeline_lib.models.precision import allow_tf32, dtype_name, encoding_dtype
from pipeline_lib.models.registry import open_family
from pipeline_lib.models.spec import PROMPT_EMBEDS, ControlInput, ModelSpec
from pipeline_lib.parallel.devices import claim_devices, free_gpu_memory
from pipeline_lib.randomness import Purpose


@dataclass(frozen=True)
class ParityCase:
    prompt: str
    frames: np.ndarray  # uint8 [T, H, W, 3]
    steps: int
    device: torch.device
    dtype: torch.dtype

    def control(self, spec: ModelSpec) -> tuple[np.ndarray, np.ndarray] | None:
        """Its edges, for a model that is to be controlled."""
        is_controlled = spec.has_control_tokens or spec.control is ControlInput.CHANNELS
        return Control("edges").pixels(self.frames) if is_controlled else None

    def start(self, family: Family, visual: VisualConditioning | None = None) -> Denoising:
        frames, height, width, _ = self.frames.shape
        return Denoising.start(family, (frames, height, width), self.steps, [_DRAWS], self.device, visual=visual)


@torch.no_grad()
def stock_results(model: LocatedModel, case: ParityCase) -> dict[str, Tensor]:
    spec = model.spec
    family = _family_of(model)
    device = case.device
    pipeline: Any = diffusers.DiffusionPipeline.from_pretrained(
        model.components["transformer"].repository.folder, dtype=case.dtype, local_files_only=True
    )
    pipeline.set_progress_bar_config(disable=True)
    pictures = [Image.fromarray(each) for each in case.frames]
    pipeline.vae.to(device)
    latent = family.stock_latent(pipeline, pipeline.video_processor.preprocess_video(pictures).to(device, case.dtype))
    if device.type == "cuda":  # A layer at a time, so that any model fits.
        pipeline.enable_sequential_cpu_offload(device=device)
    text = family.stock_embedding(pipeline, case.prompt, device)

    options = {
        "prompt": case.prompt,
        "generator": torch.Generator().manual_seed(int(_DRAWS.rng(Purpose.SAMPLING).integers(2**32))),
        "num_inference_steps": case.steps,
        "guidance_scale": 1,
        "max_sequence_length": spec.text_length,
        **dict(zip(("num_frames", "height", "width"), case.frames.shape, strict=False)),
    }
    if spec.image:
        options["image"] = pictures[0]
    if control := case.control(spec):
        options["video"] = [Image.fromarray(each) for each in control[0].astype(np.uint8)]
    generated = family.stock_sample(pipeline, _latents_of(case.start(family)), options)
    return {name: each.cpu() for name, each in {"text embedding": text, "VAE latent": latent, **generated}.items()}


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
    head = case.frames[:1] if spec.image else nothing
    footage = Footage((frames, height, width), nothing, head, nothing, case.control(spec))
    visual = condition(footage, family, spec, device, _DRAWS).to(device)
    conditions = Conditions(text, text, visual, guidance=1)
    free_gpu_memory()

    # Swapped, so that any model fits, and so that swapping is checked too.
    placement = WeightPlacement(swapped=spec.layers)
    denoising = case.start(family, visual)
    timestep = family.noise_schedule.timestep(torch.tensor([0.9], device=device))
    inputs = denoising.inputs(visual, timestep, {name: each.to(device) for name, each in text.items()})

    def run_own(expert: str, down_to: float) -> tuple[Tensor, Tensor]:
        own_family = open_family(model.experts[expert])
        denoiser = own_family.denoiser(device, dtype, Lora(), 0, placement)  # A new LoRA adds nothing.
        denoising.run(denoiser, conditions, down_to)
        return _gradients(denoiser, inputs, compiled=True), _gradients(denoiser, inputs, compiled=False)

    def run_other(down_to: float) -> None:
        denoising.run(family.other_expert(device, dtype, placement), conditions, down_to)

    optimized, plain = zip(*run_experts(spec, run_own, run_other), strict=True)
    found = {"text embedding": text[PROMPT_EMBEDS].values, "VAE latent": latent, **_latents_of(denoising)}
    return {name: each.cpu() for name, each in found.items()}, (torch.cat(optimized), torch.cat(plain))


def _latents_of(denoising: Denoising) -> dict[str, Tensor]:
    return {"video": denoising.latents} | ({} if denoising.audio is None else {"audio": denoising.audio})


def _family_of(model: LocatedModel) -> DiffusersFamily:
    family = open_family(model)
    if not (model.is_pretrained and isinstance(family, DiffusersFamily)):
        name = model.settings.name
        raise ReelmillError(f"model.name is {name}, which has no stock pipeline. Name a pretrained model.")
    return family


def _gradients(denoiser: Denoiser, inputs: ModelInputs, compiled: bool) -> Tensor:
    denoiser.optimize(compiled=compiled, checkpointed=True)
    if compiled:
        half = len(denoiser.blocks) // 2
        denoiser.checkpointing = CheckpointPolicy(keep_attention=half, offloaded=half)
    prediction = denoiser(inputs)
    loss = (prediction["video"] - inputs.latents).square().mean()
    if inputs.audio is not None:
        loss = loss + (prediction["audio"] - inputs.audio).square().mean()
    gradients = torch.autograd.grad(loss, list(denoiser.trainable().values()))
    return torch.cat([each.flatten() for each in gradients]).cpu()


# Root mean square, relative. Two correct bf16 paths differ by their rounding, and a wrong one by about 1.
_LIMITS = {torch.float32: 2e-3, torch.bfloat16: 0.1}
_FRAMES = 17
_STEPS = 4
_FPS = 24
_DRAWS = draws_for("", 0)
_TOKENS = {"cuda": (16, 24), "cpu": (4, 6)}  # high and wide


def check_model(root: Path, name: str | None) -> None:
    params = Params(model=Model(name=name), buckets=Buckets(fps=_FPS)) if name else load_params(root / "params.yaml")
    settings = params.model
    ours = locate(settings, root).for_params(params)
    # diffusers' pipeline reads the model's folder, so any single files are checked against that.
    in_folder = Model(name=settings.name, revision=settings.revision, text_length=settings.text_length)
    stock = locate(in_folder, root).for_params(params)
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
    return ParityCase("A cat walks on the grass.", frames, _STEPS, device, encoding_dtype("auto", device))
