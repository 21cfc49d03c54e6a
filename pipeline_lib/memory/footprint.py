"""The bytes that one device holds for a run: weights, gradients, the optimizer's state and a pass."""

from dataclasses import dataclass
from functools import cached_property

from pipeline_lib.config.plugins import choose_plugin
from pipeline_lib.config.schema import Params
from pipeline_lib.memory.activations import Activations, Pass
from pipeline_lib.models.frugality import BLOCKS_AT_ONCE, Kept
from pipeline_lib.models.spec import ModelSpec, is_targeted


@dataclass(frozen=True)
class Footprint:
    params: Params
    spec: ModelSpec
    itemsize: int  # of the products
    on_gpu: bool
    processes: int = 1
    compiled: bool = False
    gives_frames: bool = False

    @cached_property
    def activations(self) -> Activations:
        timed, sp_size = self.gives_frames and self.spec.frame_timesteps, self.params.runtime.sp_size
        lora = self.params.train.adapter
        adapts_ffn = lora is not None and any(
            ".net." in name and is_targeted(name, lora.targets) for name in self.spec.lora_layers
        )
        return Activations(
            self.spec, self.itemsize, self.on_gpu, self.frozen, self.compiled, timed, sp_size, adapts_ffn
        )

    @property
    def frozen(self) -> bool:
        return self.params.train.method == "lora"

    @cached_property
    def plugin(self) -> str:
        return choose_plugin(self.params, self.processes)[0].removesuffix("-seq")

    @cached_property
    def trainable(self) -> int:
        spec, lora = self.spec, self.params.train.adapter
        return spec.lora_weights(lora.rank, lora.targets) if lora else spec.block_weights + spec.other_weights

    @property
    def block_bytes(self) -> float:
        """Of one block's linear layers, as they are held."""
        each = 1 if self.params.train.fp8 else self.itemsize if self.frozen else 4
        return self.spec.block_weights / self.spec.layers * each

    @property
    def state_bytes(self) -> float:
        """For each trainable weight, in a checkpoint: itself, its moments and its average."""
        train = self.params.train
        moments = 8 + 8 / train.optimizer.prodigy.slice_p if train.optimizer.name == "prodigy" else 8
        return 4 + moments + 4 * train.ema.enabled

    def weights(self, swapped: int = 0) -> float:
        spec = self.spec
        others = spec.other_weights * (self.itemsize if self.frozen else 4) + 4 * self.trainable * self.frozen
        whole = spec.layers * self.block_bytes + others
        if self.plugin == "fsdp2":
            return whole / self.processes + BLOCKS_AT_ONCE * self.block_bytes
        if self.plugin.startswith("zero") and not self.frozen:
            return whole * self.itemsize / 4
        return whole - max(0, swapped - BLOCKS_AT_ONCE) * self.block_bytes

    def in_training(self, shape: Pass, kept: Kept, swapped: int = 0) -> float:
        train, shards = self.params.train, 1 if self.plugin in ("single", "ddp") else self.processes
        # The masters are the weights themselves, except under ZeRO.
        state = self.state_bytes - 4 * (not self.plugin.startswith("zero")) - 6 * train.optimizer.name.endswith("8bit")
        held = self.weights(swapped) + self.trainable * (state / shards + 4 * (self.plugin == "ddp"))
        gradients = 4 * self.trainable * (1 / shards + (self.plugin == "zero1"))
        passing = self.activations.in_training(shape, kept)
        at_end = self.activations.in_training(shape, Kept(on_host=self.spec.layers))
        # Gradients grow as what was kept goes, unless they are left from the step's pass before.
        one_pass = train.batches_per_step * self.params.runtime.sp_size <= self.processes
        if one_pass and not self.params.runtime.max_batch:
            return held + self._rounded(kept) + max(passing, at_end + gradients)
        return held + self._rounded(kept) + passing + gradients

    def in_inference(self, shape: Pass, swapped: int = 0) -> float:
        return self.weights(swapped) + self.activations.in_inference(shape) + self._rounded(Kept())

    def on_host(self, shape: Pass, kept: Kept, swapped: int) -> float:
        return swapped * self.block_bytes + kept.on_host * self.activations.hidden_state(shape)

    def _rounded(self, kept: Kept) -> float:
        """The copies that products are made with, where the weights are held in another dtype."""
        autocast = not self.frozen and self.itemsize < 4 and self.plugin in ("single", "ddp")
        blocks = max(1, kept.everything) if autocast or self.params.train.fp8 else 0
        copies = blocks * self.spec.block_weights / self.spec.layers * self.itemsize
        if self.params.train.fp8 and not self.compiled:  # The largest layer passes through fp16 and fp32.
            copies += (2 + 4) * self.spec.width * self.spec.ffn_dim
        return copies
