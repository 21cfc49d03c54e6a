"""CPU offload of activations, and block swap of frozen weights.

An offloaded tensor's storage is emptied and filled again, as FSDP does with a block's weights. So all that refers to
it stays as it is, and autograd and compiled graphs need not know. Copies run beside the computation, and the host
never waits for one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline_lib.models.blocks import block_linears, find_blocks
from pipeline_lib.models.optimizations.policy import BLOCKS_AT_ONCE

_CHUNK_BYTES = 2**24  # torch rounds pinned memory up to a power of two, which would waste up to half.


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()


def _on_host(size: int, device: torch.device) -> Tensor:
    if device.type == "cuda":
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)
    return torch.from_numpy(np.empty(size, np.uint8))  # Outside torch's allocator, which then stands for a device.


class OffloadedTensor:
    def __init__(self, tensor: Tensor) -> None:
        """Starts to copy the tensor to the CPU."""
        self._storage = tensor.untyped_storage()
        self._device = tensor.device
        self._size = self._storage.nbytes()
        self._streams = torch.get_device_module(tensor.device)
        starts = range(0, self._size, _CHUNK_BYTES)
        self._chunks = [_on_host(min(_CHUNK_BYTES, self._size - start), self._device) for start in starts]
        self._copy(to_host=True)

    def release(self) -> None:
        self.wait()
        self._storage.resize_(0)

    def fetch(self) -> None:
        if not self._storage.nbytes():
            self._storage.resize_(self._size)
            self._copy(to_host=False)

    def wait(self) -> None:
        """Make the device's later work wait for the copy."""
        self._streams.current_stream(self._device).wait_event(self._copied)

    def _copy(self, to_host: bool) -> None:
        side = _side_stream(self._device)
        side.wait_stream(self._streams.current_stream(self._device))
        # A tensor of its own, so that autograd sees no change to the one that it has saved.
        whole = torch.empty(0, dtype=torch.uint8, device=self._device).set_(self._storage)
        with self._streams.stream(side):
            for on_device, on_host in zip(whole.split(_CHUNK_BYTES), self._chunks, strict=True):
                if to_host:
                    on_host.copy_(on_device, non_blocking=True)
                else:
                    on_device.copy_(on_host, non_blocking=True)
        self._copied = side.record_event()


def before_backward(outputs: Tensor | tuple[Tensor, ...], act: Callable[[], None]) -> None:
    """Call `act` before the backward pass of the block that gave these outputs, perhaps once for each."""
    for output in outputs if isinstance(outputs, tuple) else [outputs]:
        if output.requires_grad:
            output.register_hook(lambda gradient: act())


class ActivationOffloader:
    """Offloads the inputs of the blocks of one pass, from the first on, until the backward pass needs them."""

    def __init__(self) -> None:
        self._away: dict[int, OffloadedTensor] = {}

    def run(self, number: int, hidden: Tensor, block: Callable[[], Any]) -> Any:
        self._away[number] = OffloadedTensor(hidden)
        outputs = block()
        self._away[number].release()
        before_backward(outputs, functools.partial(self._bring_back, number))
        return outputs

    def _bring_back(self, number: int) -> None:
        if own := self._away.pop(number, None):
            own.fetch()
            own.wait()
        if following := self._away.get(number - 1):
            following.fetch()


class BlockSwapper:
    """Brings each block's offloaded weights to the device ahead of its turn, in the forward and the backward pass."""

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self._offloaded: dict[int, list[OffloadedTensor]] = {}
        self._present: set[int] = set()
        for number, block in enumerate(blocks):
            block.register_forward_pre_hook(functools.partial(self._before_forward, number))
            block.register_forward_hook(functools.partial(self._after_forward, number))

    @property
    def swapped(self) -> set[int]:
        return set(self._offloaded)

    def offload(self, number: int, weight: Tensor) -> None:
        """Offload one of that block's weights to the CPU. Call it only between passes."""
        away = OffloadedTensor(weight)
        away.release()
        self._offloaded.setdefault(number, []).append(away)

    def release_all(self) -> None:
        """Free the blocks that the last pass left on the device."""
        while self._present:
            for weight in self._offloaded[self._present.pop()]:
                weight.release()

    def _before_forward(self, number: int, block: nn.Module, inputs: object) -> None:
        self._approach(number, 1)

    def _after_forward(self, number: int, block: nn.Module, inputs: object, outputs: Any) -> None:
        before_backward(outputs, functools.partial(self._approach, number, -1))

    def _approach(self, number: int, direction: int) -> None:
        upcoming = [each for each in sorted(self._offloaded)[::direction] if (each - number) * direction >= 0]
        del upcoming[BLOCKS_AT_ONCE:]
        for wanted in upcoming:
            if wanted not in self._present and len(self._present) == BLOCKS_AT_ONCE:
                done = min(self._present.difference(upcoming))
                self._present.remove(done)
                for weight in self._offloaded[done]:
                    weight.release()
            self._present.add(wanted)
            for weight in self._offloaded[wanted]:
                weight.fetch()
        for weight in self._offloaded.get(number, ()):
            weight.wait()


class ModelOffloader:
    """Offloads a whole model between its passes, so that another can have the device."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._frozen: dict[int, OffloadedTensor] = {}  # by storage. They never change, so they are copied once.
        self._away: list[OffloadedTensor] = []

    def offload(self, trained: Sequence[Tensor]) -> None:
        """`trained` are all tensors that change in training, with those of the optimizer."""
        if swapper := vars(self._model).get("block_swapper"):
            swapper.release_all()
        frozen = _by_storage([each for each in self._model.parameters() if not each.requires_grad])
        for key, tensor in frozen.items():
            if key not in self._frozen:
                self._frozen[key] = OffloadedTensor(tensor)
        self._away = [*(self._frozen[key] for key in frozen), *map(OffloadedTensor, _by_storage(trained).values())]
        for each in self._away:
            each.release()

    def fetch(self) -> None:
        for each in self._away:
            each.fetch()
            each.wait()
        self._away = []


def _by_storage(tensors: Sequence[Tensor]) -> dict[int, Tensor]:
    """One tensor for each storage that holds anything: a swapped block's is empty. Of a sharded one, the own shard."""
    local = [each.detach().to_local() if hasattr(each, "to_local") else each for each in tensors]  # type: ignore[attr-defined]
    return {each.untyped_storage()._cdata: each for each in local if each.untyped_storage().nbytes()}


def swap_blocks(model: Any, number: int) -> None:
    """Offload blocks of an assembled model to the CPU, until this many are."""
    swapper = swapper_of(model)
    on_device = [block for block in range(len(find_blocks(model))) if block not in swapper.swapped]
    chosen = evenly_spread(on_device, number - len(swapper.swapped))
    for name, block in block_linears(model).items():
        if block in chosen:
            swapper.offload(block, model.get_submodule(name).weight)


def swapper_of(model: Any) -> BlockSwapper:
    if "block_swapper" not in vars(model):
        model.block_swapper = BlockSwapper(list(find_blocks(model).values()))
    return model.block_swapper


def evenly_spread(blocks: Sequence[int], number: int) -> set[int]:
    return {blocks[place * len(blocks) // number] for place in range(number)}
