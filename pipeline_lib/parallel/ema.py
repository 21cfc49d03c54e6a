"""The moving average of the trainable weights. It follows the fp32 masters, and is sharded as they are."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pipeline_lib.checkpoint.shard import FlatShards
from pipeline_lib.config import schema
from pipeline_lib.parallel.plugins.base import Plugin


class Ema:
    def __init__(self, masters: FlatShards, settings: schema.EmaConfig) -> None:
        self._masters, self._decay = masters, settings.decay
        self.shards = {
            name: each.with_values(each.values.clone()) for name, each in masters.items() if settings.enabled
        }
        self.age = 0  # in steps

    def follow(self, updated: bool) -> None:
        self.age += 1
        if self.shards and updated:
            # The average then spans about the last tenth of the run, until it reaches its set length.
            decay = min(self._decay, self.age / (self.age + 9))
            averages, masters = ([each.values for each in side.values()] for side in (self.shards, self._masters))
            torch._foreach_lerp_(averages, masters, 1 - decay)

    @contextmanager
    def in_use(self, plugin: Plugin) -> Iterator[None]:
        """Within the block the model computes with the average. Not undone after an error, when ranks may be gone."""
        self._swap(plugin)
        yield
        self._swap(plugin)

    def _swap(self, plugin: Plugin) -> None:
        for name, average in self.shards.items():
            master = self._masters[name].values
            kept = master.clone()
            master.copy_(average.values)
            average.values.copy_(kept)
        plugin.publish()
