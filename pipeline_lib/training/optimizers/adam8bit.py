"""Adam and AdamW with their moments in 8 bits, from bitsandbytes.

Moments are quantised in blocks that start where a shard does, so they are saved in fp32, which fits any layout. The
blocks' scales are saved beside them, and give back the very same bits where the layout is the same.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from bitsandbytes.optim import Adam8bit
from torch import Tensor
from torch.nn import functional

from pipeline_lib.checkpoint.shard import FlatShard, FlatShards
from pipeline_lib.checkpoint.weights import SavedTensors
from pipeline_lib.config.schema import OptimizerConfig
from pipeline_lib.training.optimizers.base import MOMENTS, TrainerOptimizer

_BLOCK = 256
_SMALLEST = 4096  # bitsandbytes' own limit, below which moments stay in fp32
_WRITTEN = ("state1", "state2", "absmax1", "absmax2")


class _Library(Adam8bit):
    def get_config(self, gindex: int, pindex: int, group: dict[str, Any]) -> dict[str, Any]:
        return dict(super().get_config(gindex, pindex, group), optim_bits=group["bits"], min_8bit_size=0)


class EightBitAdam(TrainerOptimizer):
    optimizer: Any

    def __init__(self, masters: FlatShards, settings: OptimizerConfig) -> None:
        super().__init__(masters, settings)
        self._decouples = settings.name == "adamw8bit"
        # By the size of the whole tensor, so that sharding does not change which are quantised.
        groups = [
            {
                "params": [shard.values],
                "weight_decay": self.decay_of(name) if self._decouples else 0.0,
                "bits": 8 if shard.whole_size >= _SMALLEST else 32,
            }
            for name, shard in self.held.items()
        ]
        self.optimizer = _Library(groups, settings.lr, settings.betas, settings.eps)

    def step(self, skip: Tensor) -> None:
        """Update tensor by tensor, since the library's own `step` waits for the device after each."""
        for number, (name, group) in enumerate(zip(self.held, self.optimizer.param_groups, strict=True)):
            [weight] = group["params"]
            state = self.optimizer.state[weight]
            if not state:
                self.optimizer.init_state(group, weight, number, 0)
            group["lr"] = self.lr
            state["step"] = self.updates - 1
            weight.grad.masked_fill_(skip, 0)
            if not self._decouples and self.decay_of(name):  # The library's decay is always AdamW's.
                weight.grad.add_(weight, alpha=self.decay_of(name))
            # Its kernel cannot skip, so a skipped update is undone.
            written = [weight, *(state[key] for key in _WRITTEN if key in state)]
            before = [each.clone() for each in written]
            self.optimizer.update_step(group, weight, number, 0)
            for new, old in zip(written, before, strict=True):
                torch.where(skip, old, new, out=new)

    def state(self) -> Iterator[tuple[str, FlatShard]]:
        for key, shard, state, number in self._moments():
            values = state[f"state{number}"]
            if values.dtype == torch.uint8:
                scales = state[f"absmax{number}"]
                yield _scales_key(key, shard), FlatShard.whole(scales)
                values = state[f"qmap{number}"][values.int()] * _spread(scales, len(values))
            yield key, shard.with_values(values)

    def held_state(self) -> list[Tensor]:
        return [state[key] for state in self.optimizer.state.values() for key in _WRITTEN if key in state]

    def restore(self, saved: SavedTensors, scalars: dict[str, Any]) -> None:
        for number, group in enumerate(self.optimizer.param_groups):
            self.optimizer.init_state(group, group["params"][0], number, 0)
        wanted: FlatShards = {}  # In host memory, since the device may have no room for them.
        for key, shard, _, _ in self._moments():
            wanted[key] = shard.with_values(torch.empty(len(shard.values)))
            if _scales_key(key, shard) in saved.shapes:
                wanted[_scales_key(key, shard)] = FlatShard.whole(torch.empty(math.ceil(len(shard.values) / _BLOCK)))
        saved.fill(wanted)
        for key, shard, state, number in self._moments():
            values = wanted[key].values.to(shard.values.device)
            if state[f"state{number}"].dtype == torch.uint8:
                known = wanted.get(_scales_key(key, shard))
                scales = state[f"absmax{number}"]
                scales.copy_(known.values if known else _largest_in_blocks(values))
                levels = state[f"qmap{number}"]
                scaled = (values / _spread(scales, len(values))).nan_to_num()
                values = torch.bucketize(scaled, (levels[1:] + levels[:-1]) / 2)
            state[f"state{number}"].copy_(values)

    def _moments(self) -> Iterator[tuple[str, FlatShard, dict[str, Any], int]]:
        for name, shard in self.held.items():
            for number, kind in enumerate(MOMENTS, 1):
                yield f"{name}/{kind}", shard, self.optimizer.state[shard.values], number


def _scales_key(key: str, shard: FlatShard) -> str:
    return f"{key}/scales-{shard.start}-{shard.stop}"


def _spread(scales: Tensor, length: int) -> Tensor:
    return scales.repeat_interleave(_BLOCK)[:length]


def _largest_in_blocks(values: Tensor) -> Tensor:
    return functional.pad(values, (0, -len(values) % _BLOCK)).view(-1, _BLOCK).abs().amax(1)
