"""Build a model's transformer on a worker, and hand it to `parallelize`. Training and evaluation both start here."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from pipeline_lib.config.plugins import traits_of
from pipeline_lib.config.schema import Params
from pipeline_lib.errors import ReelmillError
from pipeline_lib.models.denoiser import Denoiser
from pipeline_lib.models.family import Family
from pipeline_lib.models.optimizations.policy import WeightPlacement
from pipeline_lib.models.precision import CPU, allow_tf32, training_dtype
from pipeline_lib.parallel.parallel_model import ParallelModel, persistent_buffers
from pipeline_lib.parallel.ulysses import Ulysses
from pipeline_lib.parallel.worker import Worker
from pipeline_lib.parallel.wrap import parallelize
from pipeline_lib.randomness import Draws, Purpose
from pipeline_lib.training.optimizers.base import make_optimizer


@contextmanager
def process_groups(worker: Worker, plugin: str, sp_size: int = 1) -> Iterator[Ulysses | None]:
    """Open those that the plugin needs. NCCL has taken its memory by then, so a memory plan can be made within."""
    with nullcontext() if plugin == "single" else worker.process_group():
        ulysses = None
        if sp_size > 1:
            ulysses = Ulysses(sp_size)
            ulysses.warm_up(worker.device)
        yield ulysses


def load_denoiser(family: Family, params: Params, worker: Worker, plugin: str, placement: WeightPlacement) -> Denoiser:
    """The model as it is before training, on the device from which this plugin takes it best."""
    traits = traits_of(plugin)
    device = worker.device
    if traits.shards_weights:  # The first rank reads the model and sends it block by block; the rest read nothing.
        device = CPU if worker.rank == 0 else torch.device("meta")
    elif traits.is_zero and params.train.method == "full":  # The device then never holds all of it in fp32.
        device = CPU
    allow_tf32(params.train.tf32)
    dtype = training_dtype(params.train.precision, worker.device)
    return family.denoiser(device, dtype, params.train.adapter, params.seed, placement)


def parallelize_for_training(
    denoiser: Denoiser, params: Params, plugin: str, device: torch.device, ulysses: Ulysses | None = None
) -> ParallelModel:
    train = params.train
    matrices = {
        denoiser.saved_name(f"{name}.weight")
        for name, layer in denoiser.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)
    }
    parallel = parallelize(
        denoiser,
        lambda masters, among_ranks: make_optimizer(train.optimizer, masters, among_ranks, matrices, denoiser.dtype),
        traits_of(plugin).name,
        max_grad_norm=train.max_grad_norm,
        ema_decay=train.ema.decay if train.ema.enabled else None,
        ulysses=ulysses,
        reduction="sum",  # Each rank gives its term of the step's mean, however many samples it holds.
        loss_scale=train.loss_scale if denoiser.dtype == torch.float16 else None,
        zero_options=params.runtime.zero.model_dump(),
        **_options_of(denoiser, device),
    )
    if ulysses:
        denoiser.enable_sequence_parallel(ulysses)
    return parallel


def parallelize_for_inference(denoiser: Denoiser, plugin: str, device: torch.device) -> ParallelModel:
    """With `single`, each of several workers has the model to itself."""
    return parallelize(denoiser, None, plugin, **_options_of(denoiser, device))


def seed_torch(draws: Draws, device: torch.device) -> None:
    """Before a pass through a user's code, so that its dropout is the same after a resume, and along a sequence."""
    seed = int(draws.rng(Purpose.DROPOUT).integers(2**63))
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


@contextmanager
def constant_buffers(denoiser: Denoiser) -> Iterator[None]:
    """Raise if the block changes a persistent buffer. Checkpoints hold only parameters, so it would be lost."""
    before = {name: each.clone() for name, each in persistent_buffers(denoiser).items()}
    yield
    for name, each in denoiser.named_buffers():
        if name in before and not torch.equal(each, before[name]):
            raise ReelmillError(
                f"the model's buffer {denoiser.saved_name(name)} changes in training, as a BatchNorm's does, and only "
                "parameters are saved and exported. Use a LayerNorm or GroupNorm, or keep the buffer constant."
            )


def _options_of(denoiser: Denoiser, device: torch.device) -> dict[str, Any]:
    trains_all = all(each.requires_grad for each in denoiser.parameters())
    return {
        "param_dtype": denoiser.dtype if trains_all else None,  # A LoRA is small, so its copies stay exact.
        "device": device,
        "blocks": denoiser.blocks,
        "sync_frozen": False,  # Every rank has read them, and may have offloaded some.
        "saved_name": denoiser.saved_name,
    }
