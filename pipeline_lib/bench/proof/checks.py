"""Check that a GPU gives the CPU's numbers on every path that only a GPU takes. The models are tiny."""

import copy
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from pipeline_lib.bench.cases import PUBLISHED, Size, VaeCase, case_for
from pipeline_lib.bench.project import made_up_project
from pipeline_lib.bench.step import dummy_inputs, dummy_loss, optimized_denoiser, seeded
from pipeline_lib.bench.timing import Setting
from pipeline_lib.bench.vae import dummy_pixels
from pipeline_lib.config.schema import Params
from pipeline_lib.errors import first_line
from pipeline_lib.extraction.extract import extract
from pipeline_lib.fileio import remove
from pipeline_lib.models.cost import BatchShape
from pipeline_lib.models.denoiser import Denoiser
from pipeline_lib.models.inputs import ModelInputs
from pipeline_lib.models.noise_schedule import FlowMatching
from pipeline_lib.models.optimizations.attention_backends import best_of, time_backends
from pipeline_lib.models.optimizations.policy import ON_DEVICE, CheckpointPolicy, WeightPlacement
from pipeline_lib.models.precision import CPU, allow_tf32
from pipeline_lib.training.data import dummy_batch
from pipeline_lib.training.loss import add_noise, mse_loss
from pipeline_lib.training.model_setup import parallelize_for_training
from pipeline_lib.training.run import train

_FP32_TOLERANCE = 1e-4
_HALF_TOLERANCE = 0.03  # A GPU's attention gives other bits each time, so even two equal runs differ.


@dataclass(frozen=True)
class Check:
    name: str
    found: str
    fault: bool


class _Fault(Exception):
    """A check ran, and found something wrong."""


def run_checks(folder: Path, setting: Setting) -> Iterator[Check]:
    """Run every check. One that fails does not stop the rest."""
    allow_tf32(False)
    device = setting.device
    tiny = replace(setting, size=Size.TINY)
    checks: dict[str, Callable[[], str]] = {}
    for part, case in PUBLISHED.items():
        if isinstance(case, VaeCase):
            checks[f"the tuned {case.name} VAE gives stock's latents on the CPU"] = partial(_vae, part, device)
        elif part != "memory":
            checks[f"{case.name} has the CPU's gradients"] = partial(_gradients, part, device)
    checks["swapping and offloading change no gradient"] = partial(_swapping, tiny)
    checks["a run that resumes ends as an unbroken one"] = partial(_resuming, folder, tiny)
    if device.type == "cuda":
        checks["no pass and no update makes the host wait"] = partial(_host_waits, tiny)
        checks["a fused attention back end is right"] = partial(_attention, setting)
    for name, check in checks.items():
        try:
            yield Check(name, check(), fault=False)
        except Exception as error:
            traceback.print_exc()
            yield Check(name, first_line(error), fault=True)


def _close(found: Tensor, expected: Tensor, tolerance: float) -> str:
    error = float((found.cpu() - expected.cpu()).norm() / expected.norm().cpu())
    if not error <= tolerance:
        raise _Fault(f"error {error:.1e}, above {tolerance:g}")
    return f"error {error:.1e}"


def _vae(part: str, device: torch.device) -> str:
    case = case_for(part, Size.TINY)
    model = case.model(CPU, torch.float32)
    pixels = dummy_pixels((41, 32, 64), CPU)  # in several chunks, and of a size that every VAE takes
    expected = case.vae_class(model).encode(pixels)
    vae = case.vae_class(model.to(device))
    vae.optimize("auto", flops=0)
    return _close(vae.encode(pixels), expected, _FP32_TOLERANCE)


def _gradients(part: str, device: torch.device) -> str:
    """Compare the device's gradients with the CPU's, in fp32. On a GPU the blocks are compiled."""
    case = case_for(part, Size.TINY)
    model = case.model(CPU, torch.float32)
    gradients = []
    for each, compiled in ((CPU, False), (device, device.type == "cuda")):
        denoiser = case.denoiser.for_training(copy.deepcopy(model), each, torch.float32, case.lora)
        denoiser.optimize(compiled=compiled, checkpointed=True)
        seeded(list(denoiser.trainable().values()))
        gradients.append(_gradient_of(denoiser, dummy_inputs(case.spec, case.shapes[0], each)))
        if compiled and not denoiser.is_compiled:
            raise _Fault("compiling failed")
    return _close(gradients[1], gradients[0], _FP32_TOLERANCE)


def _swapping(setting: Setting) -> str:
    case = case_for("memory", Size.TINY)
    layers = case.spec.layers
    inputs = dummy_inputs(case.spec, case.shapes[0], setting.device)
    gradients = []
    for placement, checkpointing in (
        (ON_DEVICE, CheckpointPolicy()),
        (WeightPlacement(swapped=layers), CheckpointPolicy(offloaded=layers)),
    ):
        denoiser = optimized_denoiser(case, setting, compiled=False, placement=placement)
        denoiser.checkpointing = checkpointing
        _gradient_of(denoiser, inputs)  # A second pass begins where this one leaves the blocks.
        gradients.append(_gradient_of(denoiser, inputs))
    return _close(gradients[1], gradients[0], _HALF_TOLERANCE)


def _gradient_of(denoiser: Denoiser, example: tuple[ModelInputs, Tensor]) -> Tensor:
    inputs, target = example
    loss = dummy_loss(denoiser(inputs), target)
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(denoiser.trainable().values()))])


def _resuming(folder: Path, setting: Setting) -> str:
    """Compare an unbroken run with one resumed from a checkpoint that left the device while the next step ran."""
    project, samples = made_up_project(folder / "resume", setting, (5, 32, 32), clips=3)
    latents, identity = extract(project, samples)
    runtime = project.params.runtime.model_copy(update={"checkpoint_every": 2})
    settings = project.params.train.model_copy(update={"steps": 4, "precision": "fp32"})
    project = replace(project, params=project.params.model_copy(update={"runtime": runtime, "train": settings}))
    trained = []
    for name in ("unbroken", "resumed"):
        train(project, latents, identity, folder / name)
        [file] = (folder / name / "weights/raw").iterdir()
        # These begin at zero, so all of them is what was learnt.
        trained.append(torch.cat([each.flatten() for key, each in load_file(file).items() if "lora_B" in key]))
        remove(max(project.store.runs.glob("*/step-*")))
    return _close(trained[1], trained[0], 1e-3)


def _host_waits(setting: Setting) -> str:
    case = case_for("step", Size.TINY)
    batch = dummy_batch(case.spec, BatchShape(2, *case.shapes[0])).pinned(setting.device)
    names = ["adamw", "prodigy", "muon"]
    if find_spec("bitsandbytes"):
        names.append("adamw8bit")
    for name in names:
        denoiser = optimized_denoiser(case, setting, compiled=False)
        params = Params.model_validate({"train": {"optimizer": {"name": name}}})
        parallel = parallelize_for_training(denoiser, params, "single", setting.device)
        for mode in ("default", "warn"):  # The first step sets things up, and may wait.
            with warnings.catch_warnings(record=True, action="always") as caught:
                torch.cuda.set_sync_debug_mode(mode)
                try:
                    parallel.backward(mse_loss(denoiser, add_noise(batch, FlowMatching(), setting.device)).sum())
                    parallel.step()  # It waits for an event alone, which does not count.
                finally:
                    torch.cuda.set_sync_debug_mode("default")
            if waits := [each for each in caught if "called a synchronizing" in str(each.message)]:
                raise _Fault(f"{name}: {len(waits)} waits, the first at {waits[0].filename}:{waits[0].lineno}")
    return f"none with {', '.join(names)}"


def _attention(setting: Setting) -> str:
    tokens = 16_400 if setting.size is Size.PUBLISHED else 60
    seconds = time_backends(setting.device, setting.dtype, 128, tokens)
    if not seconds:
        raise _Fault("none gives finite, matching numbers")
    times = ", ".join(f"{name} {1000 * each:.1f} ms" for name, each in seconds.items())
    return f"at {tokens:,} tokens: {times}; {best_of(seconds)} is taken"
