"""The rules that turn gradients into updates. Each sees only this rank's pieces of the master weights."""

from pipeline_lib.checkpoint.shard import FlatShards
from pipeline_lib.config.schema import OptimizerConfig
from pipeline_lib.parallel.optimizer import ShardedOptimizer
from pipeline_lib.training.optimizers.adam import Adam


def make_optimizer(masters: FlatShards, settings: OptimizerConfig, among_ranks: bool) -> ShardedOptimizer:
    """`among_ranks`: other ranks hold other pieces of these weights."""
    if settings.name == "prodigy":
        from pipeline_lib.training.optimizers.prodigy import Prodigy

        return Prodigy(masters, settings, among_ranks)
    if settings.name.endswith("8bit"):
        from pipeline_lib.training.optimizers.adam8bit import EightBitAdam

        return EightBitAdam(masters, settings)
    return Adam(masters, settings)


__all__: list[str] = []
