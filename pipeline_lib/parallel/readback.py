"""Copy tensors to the host while the device goes on with what is queued after them."""

from typing import Any

import torch
from torch import Tensor

_SLAB_BYTES = 2**26
_ALIGNMENT = 64


class Readback:
    """An asynchronous copy of a few numbers to the CPU. Waiting for it does not wait for work that was queued later."""

    def __init__(self, values: Tensor) -> None:
        self._values = values.to("cpu", non_blocking=True)
        self._arrived = torch.get_device_module(values.device).Event()
        self._arrived.record()

    def wait(self) -> list[float]:
        self._arrived.synchronize()
        return self._values.tolist()


class HostCopies:
    """Asynchronous copies of large tensors to the CPU. From a GPU they go to pinned memory, on their own stream."""

    def __init__(self, device: torch.device) -> None:
        self._stream: Any = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._arrived: Any = None
        self._unused: list[Tensor] = []  # the rest of each slab

    def start(self, values: Tensor) -> Tensor:
        """The copy of a 1-D tensor, which may be read after `wait`."""
        if self._stream is None:
            return values.clone()
        copy = self._pinned(values.nbytes).view(values.dtype)
        self._stream.wait_stream(torch.cuda.current_stream(values.device))
        with torch.cuda.stream(self._stream):
            copy.copy_(values, non_blocking=True)
        values.record_stream(self._stream)  # It may be a temporary.
        self._arrived = self._stream.record_event()
        # With a storage of its own size, or the checkpoint's writer would copy it out of its slab.
        return torch.from_numpy(copy.numpy())

    def before_change(self) -> None:
        """Call it before the originals are written to. The device then waits for the copies, and the host does not."""
        if self._arrived is not None:
            torch.cuda.current_stream(self._stream.device).wait_event(self._arrived)

    def wait(self) -> None:
        if self._arrived is not None:
            self._arrived.synchronize()
        self._unused.clear()

    def _pinned(self, size: int) -> Tensor:
        """Pinned bytes from a shared slab, since torch rounds pinned memory up to a power of two."""
        place = next((place for place, rest in enumerate(self._unused) if len(rest) >= size), len(self._unused))
        if place == len(self._unused):
            slab_bytes = max(_SLAB_BYTES, 2 ** (size - 1).bit_length())
            self._unused.append(torch.empty(slab_bytes, dtype=torch.uint8, pin_memory=True))
        rest = self._unused[place]
        self._unused[place] = rest[size + -size % _ALIGNMENT :]
        return rest[:size]
