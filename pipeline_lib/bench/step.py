"""One LoRA training step of the Wan transformer: forward, backward and AdamW."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from peft import LoraConfig
from torch import Tensor, nn

from pipeline_lib.bench.cases import Cases
from pipeline_lib.bench.timing import Timing, compare
from pipeline_lib.models.precision import training_dtype
from pipeline_lib.models.wan.denoiser import WanDenoiser

_TEXT_LENGTH = 512


def bench_step(cases: Cases, repeats: int, device: torch.device) -> list[Timing]:
    dtype, lora = training_dtype("auto", device), cases.lora
    stock = _random_transformer(cases, device, dtype)
    ours = WanDenoiser(copy.deepcopy(stock), device, dtype, lora)
    ours.tune(compiled=True, checkpointed=True)

    # The baseline is what diffusers' own training scripts do: fp32 adapters, autocast, full checkpointing.
    stock.requires_grad_(False)
    stock.add_adapter(LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=list(lora.targets)))
    stock.enable_gradient_checkpointing()
    adapters = [each for each in stock.parameters() if each.requires_grad]
    for theirs, mine in zip(adapters, ours.trainable().values(), strict=True):
        theirs.data = nn.init.normal_(mine, std=0.02).detach().clone()

    def stock_predict(noisy: Tensor, timestep: Tensor, text: Tensor) -> Tensor:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            return stock(noisy.to(dtype), timestep, text.to(dtype)).sample.float()

    steps = {
        "stock": _stepper(stock_predict, adapters),
        "compiled": _stepper(ours.module, list(ours.trainable().values())),
    }
    timings = []
    for frames, height, width in cases.steps:
        noisy = torch.randn(1, 16, (frames - 1) // 4 + 1, height // 8, width // 8, device=device)
        text = torch.randn(1, _TEXT_LENGTH, stock.config.text_dim, device=device)
        inputs = (noisy, torch.tensor([500.0], device=device), text, torch.randn_like(noisy))
        paths: dict[str, Callable[[], Tensor]] = {name: partial(step, *inputs) for name, step in steps.items()}
        timings += compare(f"LoRA step, {frames}×{height}×{width}", paths, repeats, device)
        if ours.compiled and ours.compiled.compiler.failed:
            timings[-1] = replace(timings[-1], path="compile failed")
    return timings


def _random_transformer(cases: Cases, device: torch.device, dtype: torch.dtype) -> Any:
    """In the dtypes that `from_pretrained` would give."""
    torch.manual_seed(0)
    transformer = WanTransformer3DModel(**cases.transformer)
    for name, parameter in transformer.named_parameters():
        if not set(name.split(".")) & set(transformer._keep_in_fp32_modules):
            parameter.data = parameter.data.to(dtype)
    return transformer.to(device)


def _stepper(predict: Callable[..., Tensor], parameters: list[nn.Parameter]) -> Callable[..., Tensor]:
    # A rate of zero costs the same, and leaves both models equal, so that their gradients can be compared.
    optimizer = torch.optim.AdamW(parameters, lr=0.0, fused=True)

    def step(noisy: Tensor, timestep: Tensor, text: Tensor, target: Tensor) -> Tensor:
        optimizer.zero_grad()
        (predict(noisy, timestep, text) - target).square().mean().backward()
        optimizer.step()
        return torch.cat([each.grad.flatten() for each in parameters if each.grad is not None])

    return step
