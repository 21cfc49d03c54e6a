"""What the denoisers of all families share: the LoRA, mixed precision and the way that blocks are run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from pipeline_lib.models.loading.weights import swap_blocks
from pipeline_lib.models.optimizations.attention_backends import fastest_backend, preferring
from pipeline_lib.models.optimizations.compile import CompiledBlocks, run_block
from pipeline_lib.models.optimizations.offload import InputOffloader
from pipeline_lib.models.optimizations.policy import CheckpointPolicy
from pipeline_lib.models.protocols import LoraSettings, SequenceGroup
from pipeline_lib.models.spec import is_targeted


class Predictor(nn.Module):
    """A diffusers transformer as a `Predict`. A family's subclass turns the inputs into that class's own."""

    def __init__(self, transformer: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.transformer, self.dtype = transformer, dtype
        self.group: SequenceGroup | None = None
        self.attention_backend: str | None = None  # of the latest pass

    @contextmanager
    def computing(self, device: torch.device, tokens: int) -> Iterator[None]:
        """Around the transformer's call: mixed precision, and the attention back end for so many tokens a sample."""
        head_dim = self.transformer.config.attention_head_dim
        self.attention_backend = fastest_backend(device, self.dtype, head_dim, tokens)
        # Its cache would hold a rounded copy of every weight until the pass ends, even of a sharded model.
        autocast = torch.autocast(device.type, self.dtype, self.dtype != torch.float32, cache_enabled=False)
        with autocast, preferring(self.attention_backend):
            yield


class BlockDenoiser(ABC):
    predictor_class: type[Predictor]
    blocks_name: str
    stock_block: Callable[..., Any]
    """What diffusers computes, whatever has taken the place of `block.forward`."""
    inductor_options: ClassVar[dict[str, Any]] = {}

    def __init__(self, transformer: Any, device: torch.device, dtype: torch.dtype, lora: LoraSettings | None) -> None:
        """A LoRA's first weights come from torch's global CPU generator."""
        self.transformer = transformer.requires_grad_(lora is None)
        if lora:
            self._add_lora(lora)
        self._predictor = self.predictor_class(transformer, dtype).to(device)
        self.module: nn.Module = self._predictor
        self.compiled: CompiledBlocks | None = None
        self._layers, self._offloader = len(self.blocks), InputOffloader()
        self.checkpointing = CheckpointPolicy(keep_all=self._layers)
        # Within `forward`, so that the hooks of a plugin stay outside what is compiled or computed twice.
        for number, block in enumerate(self.blocks):
            block.forward = partial(self._run_block, block, number)

    @property
    def blocks(self) -> list[nn.Module]:
        return list(getattr(self.transformer, self.blocks_name))

    @property
    def is_compiled(self) -> bool:
        return bool(self.compiled and not self.compiled.compiler.failed)

    def trainable(self) -> dict[str, nn.Parameter]:
        named = self.transformer.named_parameters()
        return {name.replace(".default.", "."): parameter for name, parameter in named if parameter.requires_grad}

    def optimize(self, *, compiled: bool, checkpointed: bool) -> None:
        self.compiled = CompiledBlocks(type(self).stock_block, self.inductor_options) if compiled else None
        self.checkpointing = (
            CheckpointPolicy(keep_attention=self._layers) if checkpointed else CheckpointPolicy(keep_all=self._layers)
        )

    def swap_blocks(self, number: int) -> None:
        swap_blocks(self.transformer, number)

    def enable_sequence_parallel(self, group: SequenceGroup) -> None:
        self._predictor.group = group

    @abstractmethod
    def _block_inputs(self, is_first: bool, *arguments: Any, **named: Any) -> tuple[Any, ...]:
        """From what the transformer passes to a block, to the arguments of `stock_block`."""

    @abstractmethod
    def _for_one_graph(self, *inputs: Any) -> tuple[Any, ...]:
        """The same, marked so that a compiled graph serves every block and shape."""

    def _run_block(self, block: nn.Module, number: int, *arguments: Any, **named: Any) -> Any:
        inputs = self._block_inputs(number == 0, *arguments, **named)
        if not torch.is_grad_enabled():
            return type(self).stock_block(block, *inputs)
        if number == 0:
            self._offloader = InputOffloader()
        compute = partial(self._compute, block, self._layers - number, inputs)
        return self._offloader.run(number, inputs[0], compute) if number < self.checkpointing.offloaded else compute()

    def _compute(self, block: nn.Module, from_end: int, inputs: tuple[Any, ...]) -> Any:
        # Eager blocks keep more than was planned. Ranks that share a sequence must go on keeping alike, though.
        if self.compiled and not self.is_compiled and not self._predictor.group:
            self.compiled = None
            self.checkpointing = CheckpointPolicy(offloaded=self.checkpointing.offloaded)
        recomputes = from_end > self.checkpointing.keep_all
        backend = self._predictor.attention_backend
        if self.compiled:
            keeps_attention = from_end <= self.checkpointing.keep_all + self.checkpointing.keep_attention
            return self.compiled(block, self._for_one_graph(*inputs), backend, recomputes, keeps_attention)
        return run_block(type(self).stock_block, block, inputs, backend, recomputes, keeps_attention=False)

    def _add_lora(self, lora: LoraSettings) -> None:
        # By full names, since a layer outside the blocks may end alike.
        layers = getattr(self.transformer, self.blocks_name).named_modules(prefix=self.blocks_name)
        targets = [name for name, layer in layers if isinstance(layer, nn.Linear) and is_targeted(name, lora.targets)]
        self.transformer.add_adapter(LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets))
        for layer in self.transformer.modules():
            if isinstance(layer, LoraLayer):
                # fp32 masters, drawn again because peft rounded them to the base's dtype. Under autocast the
                # products stay in that dtype, so peft need not cast each input up and back.
                layer.lora_A.float()
                layer.lora_B.float()
                layer.reset_lora_parameters("default", True)
                layer.cast_input_dtype_enabled = False


def with_gradient(hidden: Tensor) -> Tensor:
    """Under a LoRA the first block's input has none, and would need a graph of its own."""
    return hidden if hidden.requires_grad else hidden.detach().requires_grad_()
