"""Choose among torch's attention back ends by timing them, once for each kind of card and class of shapes.

None is the fastest everywhere: cuDNN's is reported well ahead of flash attention on Hopper, and behind it on others.
"""

import functools
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from warnings import catch_warnings

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import read_json, write_json
from pipeline_lib.utils.environment import user_cache
from pipeline_lib.utils.hashing import digest

BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
# A class is timed at its most tokens. Like those of real buckets, they are no multiple of a kernel's tile.
# Each has a batch size, or the time would be the host's. Only toy models are in the first two.
_CLASSES = {60: 1, 250: 1, 1000: 16, 4100: 4, 16_400: 1}
_HEADS = 12
_CHECKED_QUERIES = 48
_TOLERANCE = 0.03  # of the root mean square, several times what bf16 rounds away
_REPEATS = 5
_MARGIN = 1.03  # by which a later back end must win, so that noise does not decide

Attended = tuple[Tensor, ...]
"""The output, and the gradients of the query, the key and the value."""


def fastest_backend(device: torch.device, dtype: torch.dtype, head_dim: int, tokens: int) -> str | None:
    """A key of `BACKENDS`, or None where torch has no choice worth making."""
    if device.type != "cuda" or dtype == torch.float32:
        return None
    return _chosen(device, dtype, head_dim, next((most for most in _CLASSES if tokens <= most), max(_CLASSES)))


def preferring(backend: str | None) -> AbstractContextManager[object]:
    """A context in which attention tries this back end first. The others still take any call that it cannot."""
    if backend is None:
        return nullcontext()
    others = [each for name, each in BACKENDS.items() if name != backend]
    return sdpa_kernel([BACKENDS[backend], *others, SDPBackend.MATH], set_priority=True)


@functools.cache
def _chosen(device: torch.device, dtype: torch.dtype, head_dim: int, tokens: int) -> str | None:
    """The fastest back end. It is kept in the user's cache, so that later stages and resumed runs take the same."""
    # On Hopper and later, a process's first attention puts cuDNN's first, whatever is preferred just then.
    functional.scaled_dot_product_attention(*torch.zeros(3, 1, 1, 8, head_dim, device=device, dtype=dtype))
    setup = torch.cuda.get_device_name(device), torch.__version__, torch.backends.cudnn.version()
    path = user_cache() / "attention" / f"{digest(*setup, str(dtype), head_dim, tokens)}.json"
    with suppress(OSError, ReelmillError):
        if (known := read_json(path)) in list(BACKENDS):
            return str(known)
    best = best_of(time_backends(device, dtype, head_dim, tokens))
    with suppress(OSError):
        write_json(path, best)
    return best


def best_of(seconds: dict[str, float]) -> str | None:
    least = min(seconds.values(), default=0)
    return next((name for name, each in seconds.items() if each <= _MARGIN * least), None)


def time_backends(device: torch.device, dtype: torch.dtype, head_dim: int, tokens: int) -> dict[str, float]:
    """The seconds of a forward and backward pass, for each back end that runs here and gives the right numbers."""
    generator = torch.Generator(device).manual_seed(0)
    shape = _CLASSES.get(tokens, 1), tokens, _HEADS, head_dim
    tensors = torch.randn(4, *shape, generator=generator, device=device, dtype=dtype)
    query, key, value, gradient = tensors.transpose(2, 3)  # laid out as the models' are
    seconds = {}
    with torch.enable_grad(), torch.autocast(device.type, enabled=False):
        for name, backend in BACKENDS.items():
            try:
                with catch_warnings(action="ignore"):  # of why it cannot run
                    if _is_right(backend, query, key, value, gradient):
                        seconds[name] = min(_seconds(backend, query, key, value, gradient) for _ in range(_REPEATS))
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # It has no kernel for this card or shape.
                continue
    return seconds


def _is_right(backend: SDPBackend, query: Tensor, key: Tensor, value: Tensor, gradient: Tensor) -> bool:
    """Whether it agrees with plain attention in fp32. To keep that cheap, only the last queries have a gradient."""
    last = slice(-_CHECKED_QUERIES, None)
    sparse = torch.zeros_like(gradient)
    sparse[:, :, last] = gradient[:, :, last]
    found = _attend(backend, query, key, value, sparse)
    if not all(each.isfinite().all() for each in found):
        return False
    inputs = query[:, :, last], key, value, gradient[:, :, last]
    exact = _attend(SDPBackend.MATH, *(each.float() for each in inputs))
    found = found[0][:, :, last], found[1][:, :, last], *found[2:]
    return all((ours - right).norm() <= _TOLERANCE * right.norm() for ours, right in zip(found, exact, strict=True))


def _seconds(backend: SDPBackend, *tensors: Tensor) -> float:
    torch.cuda.synchronize(tensors[0].device)
    started = time.perf_counter()
    _attend(backend, *tensors)
    torch.cuda.synchronize(tensors[0].device)
    return time.perf_counter() - started


def _attend(backend: SDPBackend, query: Tensor, key: Tensor, value: Tensor, gradient: Tensor) -> Attended:
    inputs = [each.detach().requires_grad_() for each in (query, key, value)]
    with sdpa_kernel(backend):
        output = functional.scaled_dot_product_attention(inputs[0], inputs[1], inputs[2])
    return output.detach(), *torch.autograd.grad(output, inputs, gradient)
