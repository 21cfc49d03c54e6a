"""What the trainer's optimizers share, the choice among them, and the learning-rate schedule."""

import math
from collections.abc import Collection

import torch

from pipeline_lib.checkpoint.shard import FlatShards
from pipeline_lib.config.phases import peak_lr
from pipeline_lib.config.schema import OptimizerConfig, Train
from pipeline_lib.parallel.optimizer import ShardedOptimizer

MOMENTS = ("exp_avg", "exp_avg_sq")


class TrainerOptimizer(ShardedOptimizer):
    """An update never makes the host wait for the device, so the host does not know whether it is to be skipped."""

    flops = 0.0  # of an update's matmuls, over all ranks

    def __init__(self, masters: FlatShards, settings: OptimizerConfig) -> None:
        super().__init__(masters)
        self.settings = settings
        self.lr = settings.lr  # of the next update

    def decay_of(self, name: str) -> float:
        # Biases, norm gains and modulation tables set scales and offsets, which decay would only distort.
        is_matrix = name.endswith(".weight") and len(self.held[name].shape) > 1
        return self.settings.weight_decay if is_matrix else 0.0


def make_optimizer(
    settings: OptimizerConfig,
    masters: FlatShards,
    among_ranks: bool,
    matrices: Collection[str] = (),
    dtype: torch.dtype = torch.float32,
) -> TrainerOptimizer:
    """`among_ranks`: other ranks hold other shards of these weights. The last two are for Muon.

    `matrices` names the weights of linear and convolution layers, and `dtype` is the model's compute dtype.
    """
    if settings.name == "muon":
        from pipeline_lib.training.optimizers.muon import Muon

        # fp16 has too little range for the iteration.
        return Muon(masters, settings, among_ranks, matrices, dtype if dtype == torch.bfloat16 else torch.float32)
    if settings.name == "prodigy":
        from pipeline_lib.training.optimizers.prodigy import Prodigy

        return Prodigy(masters, settings, among_ranks)
    if settings.name.endswith("8bit"):
        from pipeline_lib.training.optimizers.adam8bit import EightBitAdam  # bitsandbytes is optional.

        return EightBitAdam(masters, settings)
    from pipeline_lib.training.optimizers.adam import Adam

    return Adam(masters, settings)


def learning_rate(step: int, train: Train) -> float:
    """The learning rate of this step, counted from 1. No step gets a rate of zero."""
    warmup = train.schedule.warmup_steps
    if step <= warmup:
        return peak_lr(step, train) * step / warmup
    done = (step - warmup - 1) / (train.steps - warmup)
    share = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return peak_lr(step, train) * share[train.schedule.name]
