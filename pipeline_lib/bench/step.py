"""One LoRA training step: forward, backward and AdamW."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from peft import LoraConfig
from torch import Tensor, nn

from pipeline_lib.bench.cases import Shape, StepCase
from pipeline_lib.bench.timing import Setting, Timing, Way, compare, held_bytes
from pipeline_lib.memory.activations import Activations
from pipeline_lib.models.cost import BatchShape, ComputeMode
from pipeline_lib.models.denoiser import Denoiser
from pipeline_lib.models.inputs import ModelInputs, Predict, Prediction, TextEmbedding
from pipeline_lib.models.optimizations.policy import ON_DEVICE, CheckpointPolicy, WeightPlacement
from pipeline_lib.models.precision import allow_tf32
from pipeline_lib.models.spec import ModelSpec
from pipeline_lib.parallel.devices import free_gpu_memory, usable_bytes

_ROOM = 0.6  # of the device, for activations: the baseline's model is on it too
_COPIES_OF_ADAPTERS = 3  # their gradients and two moments

Step = Callable[[ModelInputs, Tensor], Tensor]
"""The inputs and the target -> the gradients."""


def bench_step(case: StepCase, setting: Setting, compiled: bool = True) -> Iterator[Timing]:
    allow_tf32(False)
    device = setting.device
    dtype = setting.dtype
    spec = case.spec
    exact = exact_gradients(case, setting)
    stock, stock_bytes = stock_step(case, device, dtype)
    ours = optimized_denoiser(case, setting, compiled)
    activations = Activations(spec, ComputeMode(dtype.itemsize, device.type == "cuda", compiled=compiled))
    policies = [CheckpointPolicy(whole, spec.layers - whole) for whole in range(spec.layers, -1, -1)]
    room = _ROOM * usable_bytes(device)
    label = "compiled" if compiled else "eager"
    for shape in case.shapes:
        inputs = dummy_inputs(spec, shape, device)
        fitting = [each for each in policies if activations.in_training(BatchShape(1, *shape), each) <= room]
        most = fitting[0] if fitting else policies[-1]
        ways = [
            Way("stock", partial(stock, *inputs), stock_bytes),
            way_of(label, ours, policies[-1], inputs),
            way_of(f"{label}, {most.keep_all} keep all", ours, most, inputs),
        ]
        reference = exact if shape == case.shapes[0] else None
        yield from compare(case.work("step", shape), ways, setting, spec.flops(*shape), reference)


def exact_gradients(case: StepCase, setting: Setting) -> Tensor | None:
    """diffusers' gradients in fp32, for the first shape alone, since fp32 attention on a long clip takes minutes."""
    if setting.dtype == torch.float32:
        return None
    inputs = dummy_inputs(case.spec, case.shapes[0], setting.device)
    exact = stock_step(case, setting.device, torch.float32)[0](*inputs)
    free_gpu_memory()
    return exact


def stock_step(case: StepCase, device: torch.device, dtype: torch.dtype) -> tuple[Step, int]:
    """A step as in diffusers' scripts (fp32 adapters, autocast, gradient checkpointing), and the bytes it holds."""
    model = case.model(device, dtype)
    lora = case.lora
    model.add_adapter(LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=list(lora.targets)))
    model.enable_gradient_checkpointing()
    adapters = seeded([each for each in model.parameters() if each.requires_grad])

    def predict(inputs: ModelInputs) -> Prediction:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            return case.stock_prediction(model, inputs, dtype)

    return stepper(predict, adapters), _training_bytes(model)


def optimized_denoiser(
    case: StepCase, setting: Setting, compiled: bool, placement: WeightPlacement = ON_DEVICE
) -> Denoiser:
    model = case.model(setting.device, setting.dtype, placement)
    denoiser = case.denoiser.for_training(model, setting.device, setting.dtype, case.lora)
    denoiser.optimize(compiled=compiled, checkpointed=True)
    seeded(list(denoiser.trainable().values()))
    return denoiser


def way_of(name: str, denoiser: Denoiser, checkpointing: CheckpointPolicy, inputs: tuple[ModelInputs, Tensor]) -> Way:
    step = stepper(denoiser, list(denoiser.trainable().values()))

    def run() -> Tensor:
        denoiser.checkpointing = checkpointing
        return step(*inputs)

    return Way(name, run, _training_bytes(denoiser), denoiser.compiler)


def dummy_inputs(spec: ModelSpec, shape: Shape, device: torch.device) -> tuple[ModelInputs, Tensor]:
    """Random inputs for a step, and a target."""
    generator = torch.Generator().manual_seed(0)
    noisy, target = torch.randn(2, 1, *spec.latent_shape(*shape), generator=generator).to(device)
    text = {
        name: TextEmbedding(torch.randn(1, *size, generator=generator), torch.tensor(size[:1])).to(device)
        for name, size in spec.text_shapes().items()
    }
    inputs = ModelInputs(latents=noisy, timestep=torch.tensor([500.0], device=device), text=text)
    if spec.audio:
        audio = torch.randn(1, *spec.audio_shape(shape[0]), generator=generator).to(device)
        inputs = replace(inputs, audio=audio, has_audio=torch.tensor([True], device=device), fps=spec.fps)
    return inputs, target


def dummy_loss(prediction: Prediction, target: Tensor) -> Tensor:
    """With any sound, or its weights would get no gradient."""
    loss = (prediction["video"] - target).square().mean()
    return loss + prediction["audio"].square().mean() if "audio" in prediction else loss


def stepper(predict: Predict, parameters: list[nn.Parameter]) -> Step:
    # A rate of zero costs the same, and leaves all models equal, so that their gradients can be compared.
    optimizer = torch.optim.AdamW(parameters, lr=0.0, fused=True)

    def step(inputs: ModelInputs, target: Tensor) -> Tensor:
        dummy_loss(predict(inputs), target).backward()
        optimizer.step()
        gradients = torch.cat([each.grad.flatten() for each in parameters if each.grad is not None])
        optimizer.zero_grad()
        return gradients

    return step


def seeded(adapters: list[nn.Parameter]) -> list[nn.Parameter]:
    generator = torch.Generator().manual_seed(0)
    for each in adapters:
        each.data = 0.02 * torch.randn(each.shape, generator=generator).to(each.device)
    return adapters


def _training_bytes(module: nn.Module) -> int:
    return held_bytes(module) + sum(
        _COPIES_OF_ADAPTERS * each.nbytes for each in module.parameters() if each.requires_grad
    )
