"""The exponential moving average (EMA) of the trainable weights. It follows the fp32 masters, and is sharded alike."""

import torch

from pipeline_lib.checkpoint.shard import FlatShards


class Ema:
    def __init__(self, masters: FlatShards, decay: float | None) -> None:
        """Without a `decay` it holds nothing."""
        self._masters = masters
        self._decay = decay
        self.shards: FlatShards = {}
        if decay is not None:
            self.shards = {name: each.with_values(each.values.clone()) for name, each in masters.items()}
        self.age = 0  # in steps

    def update(self, weights_changed: bool) -> None:
        self.age += 1
        if self._decay is not None and weights_changed:
            # The warm-up: the average spans about the last tenth of the run, until it reaches its set length.
            decay = min(self._decay, self.age / (self.age + 9))
            averages = [each.values for each in self.shards.values()]
            masters = [each.values for each in self._masters.values()]
            torch._foreach_lerp_(averages, masters, 1 - decay)

    def swap_with_masters(self) -> None:
        for name, average in self.shards.items():
            master = self._masters[name].values
            before = master.clone()
            master.copy_(average.values)
            average.values.copy_(before)
