"""A transformer as the trainer calls it: mixed precision, the LoRA, and how each block is run."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor, nn

from pipeline_lib.errors import ReelmillError
from pipeline_lib.models.blocks import find_blocks
from pipeline_lib.models.inputs import ModelInputs, Prediction
from pipeline_lib.models.optimizations.attention_backends import fastest_backend, preferring
from pipeline_lib.models.optimizations.compile import Compiler, run_block, vary
from pipeline_lib.models.optimizations.offload import ActivationOffloader
from pipeline_lib.models.optimizations.policy import CheckpointPolicy
from pipeline_lib.models.spec import LoraSettings, is_targeted

if TYPE_CHECKING:
    from pipeline_lib.parallel.ulysses import Ulysses


class Denoiser(nn.Module):
    """Wraps a transformer that takes `ModelInputs`. For any other, a family's subclass translates in `forward`."""

    inductor_options: ClassVar[dict[str, Any]] = {}

    def __init__(self, transformer: Any, dtype: torch.dtype) -> None:
        """For inference, with the transformer's blocks left as they are. `dtype` is the compute dtype."""
        super().__init__()
        self.transformer = transformer
        self.dtype = dtype
        self.blocks: list[Any] = list(find_blocks(transformer).values())
        self.checkpointing = CheckpointPolicy(keep_all=len(self.blocks))
        """For the passes to come. It changes no result."""
        self.compiler: Compiler | None = None
        self.ulysses: Ulysses | None = None
        self._compiled_block: Callable[..., Any] = run_block
        self._attention_backend: str | None = None  # of the latest pass
        self._offloader = ActivationOffloader()

    @classmethod
    def for_training(
        cls, transformer: Any, device: torch.device, dtype: torch.dtype, lora: LoraSettings | None
    ) -> Self:
        """A LoRA's first weights come from torch's global CPU generator."""
        transformer.requires_grad_(lora is None)
        if lora:
            _add_lora(transformer, lora)
        denoiser = cls(transformer, dtype).to(device)
        # Within `forward`, so that the hooks of a plugin stay outside what is compiled or recomputed.
        for number, block in enumerate(denoiser.blocks):
            block.forward = partial(denoiser._run_block, block, type(block).forward, number)
        return denoiser

    def forward(self, inputs: ModelInputs) -> Prediction:
        device = inputs.latents.device
        text = {name: each.to(device, self.dtype) for name, each in inputs.text.items()}
        with self.autocast(device):
            prediction = self.transformer(replace(inputs, text=text))
        video = prediction.get("video") if isinstance(prediction, dict) else None
        if not isinstance(video, Tensor) or video.shape != inputs.latents.shape:
            name = type(self.transformer).__name__
            raise ReelmillError(f'{name}.forward must return {{"video": a tensor of the latents\' shape}}.')
        return {name: each.float() for name, each in prediction.items()}

    @contextmanager
    def autocast(self, device: torch.device, head_dim: int = 0, tokens: int = 0) -> Iterator[None]:
        """Around the transformer's call: mixed precision and, given a sample's sizes, the best attention back end."""
        self._attention_backend = fastest_backend(device, self.dtype, head_dim, tokens) if head_dim else None
        # Its cache would hold a rounded copy of every weight until the pass ends, even of a sharded model.
        autocast = torch.autocast(device.type, self.dtype, self.dtype != torch.float32, cache_enabled=False)
        with autocast, preferring(self._attention_backend):
            yield

    @staticmethod
    def saved_name(name: str) -> str:
        """From a name in `named_parameters` to the one in checkpoints and exports."""
        return name.removeprefix("transformer.").replace(".default.", ".")

    def trainable(self) -> dict[str, nn.Parameter]:
        """By the names that they are saved with."""
        return {self.saved_name(name): each for name, each in self.named_parameters() if each.requires_grad}

    @property
    def is_compiled(self) -> bool:
        """False again once compiling has failed."""
        return self.compiler is not None and not self.compiler.failed

    def optimize(self, *, compiled: bool, checkpointed: bool) -> None:
        """Switch `torch.compile` and gradient checkpointing on or off, for all blocks.

        One function is compiled for all blocks and shapes: for a batch of one and for any other, for each of the
        three things that a block may keep, with and without per-frame timesteps, and for each attention back end.
        """
        self.compiler = None
        if compiled:
            self.compiler = Compiler("the transformer", self.inductor_options)
            self._compiled_block = self.compiler(run_block)
        if checkpointed:
            self.checkpointing = CheckpointPolicy(keep_attention=len(self.blocks))
        else:
            self.checkpointing = CheckpointPolicy(keep_all=len(self.blocks))

    def enable_sequence_parallel(self, ulysses: "Ulysses") -> None:
        """From now on, compute a share of each sample's tokens. Inputs and predictions stay whole."""
        self.ulysses = ulysses
        self._install_ulysses(ulysses)

    def _install_ulysses(self, ulysses: "Ulysses") -> None:
        if not hasattr(self.transformer, "enable_sequence_parallel"):
            cause = f"{type(self.transformer).__name__} has no method enable_sequence_parallel"
            raise ReelmillError(f"runtime.sp_size is {ulysses.size}, but {cause}. Add one, or set it to 1.")
        self.transformer.enable_sequence_parallel(ulysses)

    def _block_inputs(self, number: int, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """A family's chance to change a block's arguments, such as to split the sequence before the first."""
        return inputs

    def _input_to_offload(self, number: int, inputs: tuple[Any, ...]) -> Tensor | None:
        """The large one of a block's arguments, which nothing else reads until the backward pass."""
        return inputs[0]

    def _mark_dynamic(self, hidden: Tensor, *others: Any) -> tuple[Any, ...]:
        """A block's arguments, marked so that one compiled graph serves every block and shape."""
        hidden = with_gradient(hidden)
        vary(hidden, 0, 1)
        for each in others:
            if isinstance(each, Tensor) and each.shape[:1] == hidden.shape[:1]:
                vary(each, 0)
        return hidden, *others

    def _run_block(self, block: nn.Module, forward: Callable[..., Any], number: int, *inputs: Any, **named: Any) -> Any:
        if named:
            bound = inspect.signature(forward).bind(block, *inputs, **named)
            bound.apply_defaults()
            if bound.kwargs:
                raise ReelmillError(f"{type(block).__name__}.forward has keyword-only arguments. Make them ordinary.")
            inputs = bound.args[1:]
        inputs = self._block_inputs(number, inputs)
        if not torch.is_grad_enabled():
            return forward(block, *inputs)
        if number == 0:
            self._offloader = ActivationOffloader()
        compute = partial(self._compute_block, block, forward, len(self.blocks) - number, inputs)
        if number < self.checkpointing.offloaded and (hidden := self._input_to_offload(number, inputs)) is not None:
            return self._offloader.run(number, hidden, compute)
        return compute()

    def _compute_block(
        self, block: nn.Module, forward: Callable[..., Any], from_end: int, inputs: tuple[Any, ...]
    ) -> Any:
        # Eager blocks keep more than was planned. Ranks that share a sequence must go on keeping alike, though.
        if self.compiler and self.compiler.failed and not self.ulysses:
            self.compiler = None
            self.checkpointing = CheckpointPolicy(offloaded=self.checkpointing.offloaded)
        policy = self.checkpointing
        recomputes = from_end > policy.keep_all
        if self.compiler is None:
            return run_block(forward, block, inputs, self._attention_backend, recomputes, keeps_attention=False)
        keeps_attention = from_end <= policy.keep_all + policy.keep_attention
        inputs = self._mark_dynamic(*inputs)
        return self._compiled_block(forward, block, inputs, self._attention_backend, recomputes, keeps_attention)


def with_gradient(hidden: Tensor) -> Tensor:
    """Under a LoRA the first block's input has none, and would need a compiled graph of its own."""
    return hidden if hidden.requires_grad else hidden.detach().requires_grad_()


def _add_lora(transformer: Any, lora: LoraSettings) -> None:
    # Here, since peft takes seconds to import, and a process that only starts workers needs none of it.
    from peft import LoraConfig
    from peft.tuners.lora import LoraLayer

    # By full names, since a layer outside the blocks may end alike.
    targets = [
        name
        for prefix, block in find_blocks(transformer).items()
        for name, layer in block.named_modules(prefix=prefix)
        if isinstance(layer, nn.Linear) and is_targeted(name, lora.targets)
    ]
    transformer.add_adapter(LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets))
    for layer in transformer.modules():
        if isinstance(layer, LoraLayer):
            # fp32 masters, initialised again because peft rounded them to the base's dtype. Under autocast the
            # matmuls stay in that dtype, so peft need not cast each input up and back.
            layer.lora_A.float()
            layer.lora_B.float()
            layer.reset_lora_parameters("default", True)
            layer.cast_input_dtype_enabled = False
