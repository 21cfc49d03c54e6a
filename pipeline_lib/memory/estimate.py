"""The VRAM that a run takes on one device: weights, gradients, the optimizer's state and a pass's activations."""

from dataclasses import dataclass
from functools import cached_property

from pipeline_lib.config.plugins import PluginTraits, choose_plugin, traits_of
from pipeline_lib.config.schema import Params
from pipeline_lib.memory.activations import Activations
from pipeline_lib.models.cost import BatchShape, ComputeMode
from pipeline_lib.models.optimizations.policy import BLOCKS_AT_ONCE, CheckpointPolicy
from pipeline_lib.models.spec import ModelSpec

MUON_VALUES_AT_ONCE = 2**24
"""How many a rank orthogonalises at once, unless one matrix has more."""
_MUON_COPIES = 6  # of those, in fp32: the gradient, its exchange, the iteration's terms and the update


@dataclass(frozen=True)
class Footprint:
    params: Params
    spec: ModelSpec
    itemsize: int  # of the compute dtype
    on_gpu: bool
    processes: int = 1
    compiled: bool = False
    has_frame_masks: bool = False

    @cached_property
    def activations(self) -> Activations:
        sp_size = self.params.runtime.sp_size
        mode = ComputeMode(self.itemsize, self.on_gpu, self.frozen, self.compiled, self.has_frame_masks, sp_size)
        lora = self.params.train.adapter
        adapted = self.spec.targeted_linears(lora.targets) if lora else []
        of_ffn = [layer.name for layer in adapted if layer.is_ffn]
        in_main_blocks = any(name.startswith(f"{self.spec.blocks_name}.") for name in of_ffn)
        return Activations(self.spec, mode, bool(of_ffn), in_main_blocks)

    @property
    def frozen(self) -> bool:
        return self.params.train.method == "lora"

    @cached_property
    def plugin(self) -> PluginTraits:
        return traits_of(choose_plugin(self.params, self.processes)[0])

    @cached_property
    def trainable(self) -> int:
        if lora := self.params.train.adapter:
            return self.spec.lora_weights(lora.rank, lora.targets)
        return self._weights_in_blocks + self.spec.other_weights

    @property
    def block_bytes(self) -> float:
        """Of one block's linear layers, as they are held."""
        each = 1 if self.params.train.fp8 else self._bytes_per_weight
        return self._weights_in_blocks / self.spec.layers * each

    @property
    def state_bytes(self) -> float:
        """For each trainable weight, in a checkpoint: itself, its moments and its EMA."""
        train = self.params.train
        moments = 8.0
        if train.optimizer.name == "prodigy":
            moments += 8 / train.optimizer.prodigy.slice_p
        elif train.optimizer.name == "muon":  # Nearly all weights are in matrices, which have one moment.
            moments = 4
        ema = 4 if train.ema.enabled else 0
        return 4 + moments + ema

    def weights(self, swapped: int = 0) -> float:
        whole = self.spec.layers * self.block_bytes + self.spec.other_weights * self._bytes_per_weight
        if self.frozen:
            whole += 4 * self.trainable
        if self.plugin.shards_weights:
            return whole / self.processes + BLOCKS_AT_ONCE * self.block_bytes
        if self.plugin.is_zero and not self.frozen:
            return whole * self.itemsize / 4
        return whole - max(0, swapped - BLOCKS_AT_ONCE) * self.block_bytes

    def in_training(self, shape: BatchShape, policy: CheckpointPolicy, swapped: int = 0) -> float:
        train = self.params.train
        runtime = self.params.runtime
        plugin = self.plugin
        shards = self.processes if plugin.shards_optimizer else 1
        held = self.weights(swapped) + self._cast_copies(policy) + self._optimizer_bytes
        if plugin.name == "ddp":  # its buckets, which stay while their expert is offloaded
            held += 4 * self.trainable * self.experts
        gradients = 4 * self.trainable / shards
        if plugin.shards_optimizer and not plugin.shards_gradients:  # whole ones, beside the shards
            gradients += 4 * self.trainable

        activations = self.activations.in_training(shape, policy)
        has_one_pass = train.batches_per_step * runtime.sp_size <= self.processes and not runtime.max_batch
        if not has_one_pass:  # The gradients of the step's pass before are there throughout.
            return held + max(activations, self._update_bytes) + gradients
        at_end = self.activations.in_training(shape, CheckpointPolicy(offloaded=self.spec.layers))
        return held + max(activations, max(at_end, self._update_bytes) + gradients)

    def in_inference(self, shape: BatchShape, swapped: int = 0) -> float:
        return self.weights(swapped) + self.activations.in_inference(shape) + self._cast_copies(CheckpointPolicy())

    def on_host(self, shape: BatchShape, policy: CheckpointPolicy, swapped: int) -> float:
        """The RAM that offloading takes."""
        offloaded = swapped * self.block_bytes + policy.offloaded * self.activations.block(shape).input
        if self.experts == 1:
            return offloaded
        # Frozen weights keep their copies. On a CPU nothing is copied, and the other expert just stays.
        return offloaded + swapped * self.block_bytes + self.expert_bytes(swapped) * (2 if self.on_gpu else 1)

    def expert_bytes(self, swapped: int) -> float:
        """What is brought to the device when an expert's turn begins."""
        return self.weights(swapped) + self._optimizer_bytes

    def switch_bytes(self, swapped: int) -> float:
        """What is copied, in both directions, when two experts change places. Frozen weights are not copied back."""
        trained = 4 * self.trainable if self.frozen else self.weights()
        return self.expert_bytes(swapped) + trained + self._optimizer_bytes

    @property
    def experts(self) -> int:
        return len(self.spec.trained_experts)

    @cached_property
    def _optimizer_bytes(self) -> float:
        """With the EMA, and the masters where they are copies."""
        state = self.state_bytes
        if not self.plugin.is_zero:  # The masters are the weights themselves.
            state -= 4
        if self.params.train.optimizer.name.endswith("8bit"):
            state -= 6
        return self.trainable * state / (self.processes if self.plugin.shards_optimizer else 1)

    @cached_property
    def _update_bytes(self) -> float:
        """What the optimizer takes for a moment, once the activations are gone."""
        if self.params.train.optimizer.name != "muon":
            return 0
        width = self.spec.width
        largest = 0 if self.frozen else width * max(self.spec.ffn_dim, 6 * width)  # 6: the timestep's projection
        values = max(largest, MUON_VALUES_AT_ONCE)
        if not self.plugin.shards_optimizer:  # Each rank then handles every rank's share of a bucket.
            values *= self.processes
        return 4 * _MUON_COPIES * min(values, self.trainable)

    @cached_property
    def _weights_in_blocks(self) -> int:
        return self.spec.block_weights

    @property
    def _bytes_per_weight(self) -> int:
        return self.itemsize if self.frozen else 4

    def _cast_copies(self, policy: CheckpointPolicy) -> float:
        """The copies that matmuls take, where the weights are held in another dtype than the compute dtype."""
        fp8 = self.params.train.fp8
        is_autocast = not self.frozen and self.itemsize < 4 and not self.plugin.shards_optimizer
        weights = self._weights_in_blocks if is_autocast or fp8 else 0
        if self.frozen and self.itemsize < 4:  # A LoRA's own are in fp32.
            weights += self.trainable
        copies = max(1, policy.keep_all) * weights / self.spec.layers * self.itemsize
        if fp8 and not self.compiled:  # The largest layer passes through fp16 and fp32.
            copies += (2 + 4) * self.spec.width * self.spec.ffn_dim
        return copies
