"""What a CPU build of torch lacks of CUDA on Python's side: `torch.cuda`, the attention kernels and NCCL."""

import atexit
import contextlib
import functools
import os
from dataclasses import dataclass
from unittest.mock import patch

import torch
import torch.distributed

from tests.simulated_gpu import native
from tests.simulated_gpu.streams import Streams

GIB = 2**30
CONTEXT_BYTES = GIB // 2  # what CUDA itself takes of a card
_COLLECTIVES = (
    "all_reduce",
    "broadcast",
    "all_gather",
    "all_gather_into_tensor",
    "reduce_scatter_tensor",
    "all_to_all_single",
)

aten = torch.ops.aten
_streams = Streams()
listener = native.Listener(_streams.hear)
_kernels = torch.library.Library("aten", "IMPL")


@dataclass
class Card:
    """What `get_device_properties` gives. The figures are an RTX 3090's."""

    uuid: str
    total_memory: int = 24 * GIB
    name: str = "Simulated GPU"
    gcnArchName: str = "Simulated GPU"
    major: int = 8
    minor: int = 6
    multi_processor_count: int = 82
    regs_per_multiprocessor: int = 65536
    max_threads_per_multi_processor: int = 1536
    max_threads_per_block: int = 1024
    warp_size: int = 32
    L2_cache_size: int = 6 * 2**20
    shared_memory_per_block: int = 49152
    shared_memory_per_block_optin: int = 101376


cards: list[Card] = []


def install(gpus):
    # Runs lease cards by their UUIDs, and test processes should not wait for each other.
    cards.extend(Card(f"simulated-{os.environ.get('PYTEST_XDIST_WORKER', 'main')}-{index}") for index in range(gpus))
    with _without_stderr():  # It warns that c10d's kernels for CUDA are replaced.
        native.library().install(gpus)
    native.library().set_listener(listener)
    atexit.register(native.library().set_listener, None)
    set_memory_fraction(1.0)
    _install_torch_cuda()
    _install_attention()
    _install_nccl()
    # Graphs are traced and split for the backward pass, but Triton's kernels could not run.
    torch.compiler.set_stance(force_backend="aot_eager")


@contextlib.contextmanager
def cpu_kernels_for(package):
    """Around the import of a package with operators of its own, whose CPU kernels then serve the device."""
    with patch.object(torch.cuda, "is_available", lambda: False):
        yield
    native.library().add_operators(package.encode())


@contextlib.contextmanager
def _without_stderr():
    stderr = os.dup(2)
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), 2)
    yield
    os.dup2(stderr, 2)
    os.close(stderr)


# torch.cuda


def index_of(device=None):
    if isinstance(device, str | torch.device):
        device = torch.device(device).index
    return torch._C._accelerator_getDeviceIndex() if device is None else device


def exchange_device(index):
    before = index_of()
    if index >= 0:
        torch._C._accelerator_setDeviceIndex(index)
    return before


def set_memory_fraction(fraction, device=None):
    total = cards[0].total_memory
    native.library().set_limit(int(min(fraction * total, total - CONTEXT_BYTES)))


def mem_get_info(device=None):
    total = cards[index_of(device)].total_memory
    return total - CONTEXT_BYTES - native.library().held(), total


class Event(torch.Event):
    def __new__(cls, *arguments, **options):
        return super().__new__(cls, "cuda")


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **options):
        return super().__new__(cls, torch.device("cuda", index_of(device)))


@contextlib.contextmanager
def on_stream(stream):
    before = torch.cuda.current_stream()
    torch.cuda.set_stream(stream or before)
    try:
        yield
    finally:
        torch.cuda.set_stream(before)


def resize_storage(storage, size, *, stock):
    if storage.device.type != "cuda":
        return stock(storage, size)
    if not native.library().resize(storage._cdata, size):
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
    return storage


def _nothing(*arguments, **options):
    return None


def _of_its_own(function):
    """Dynamo refuses one function under two of torch's names."""
    return lambda *arguments, **options: function(*arguments, **options)


def _install_torch_cuda():
    library = native.library()
    functions = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: False,
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_86", "sm_90"],
        "device_count": lambda: len(cards),
        "get_device_properties": lambda device=None: cards[index_of(device)],
        "current_device": index_of,
        "set_device": lambda device: exchange_device(index_of(device)),
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": exchange_device,
        "current_stream": lambda device=None: torch._C._accelerator_getStream(index_of(device)),
        "set_stream": torch._C._accelerator_setStream,
        "stream": on_stream,
        "synchronize": lambda device=None: torch._C._accelerator_synchronizeDevice(index_of(device)),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "memory_allocated": lambda device=None: library.held(),
        "memory_reserved": lambda device=None: library.held(),
        "max_memory_allocated": lambda device=None: library.peak(),
        "max_memory_reserved": lambda device=None: library.peak(),
        "reset_peak_memory_stats": lambda device=None: library.reset_peak(),
        "set_sync_debug_mode": lambda mode: setattr(_streams, "warns_of_waits", mode == "warn"),
        "mem_get_info": mem_get_info,
        "set_per_process_memory_fraction": set_memory_fraction,
    }
    for name in ("init", "_lazy_init", "empty_cache", "manual_seed", "manual_seed_all", "set_rng_state"):
        functions[name] = _nothing
    for name, function in functions.items():
        setattr(torch.cuda, name, _of_its_own(function))
    torch.cuda.Stream = Stream
    torch.cuda.Event = Event
    torch.cuda.default_generators = tuple(torch.Generator(f"cuda:{index}") for index in range(len(cards)))
    torch.UntypedStorage.resize_ = functools.partialmethod(resize_storage, stock=torch.UntypedStorage.resize_)
    torch._C._host_emptyCache = _of_its_own(_nothing)
    torch._C._accelerator_isAllocatorInitialized = lambda: False
    # For the code that Inductor writes.
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    torch._C._dynamo.guards._empty_strided_cuda = lambda size, stride, dtype: torch.empty_strided(
        size, stride, dtype=dtype, device="cuda"
    )


# The fused attention kernels. They keep what the real ones keep: their inputs, the output and its log-sum-exp.


def _attend(query, key, value, scale):
    output, log_sum_exp = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, scale=scale)
    return output, log_sum_exp.contiguous()


def _attend_backward(gradient, query, key, value, output, log_sum_exp, scale):
    workspace = torch.empty_like(query, dtype=torch.float32)  # in which the real kernels sum the query's gradient
    kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
    gradients = list(kernel(gradient, query, key, value, output, log_sum_exp, 0.0, False, scale=scale))
    del workspace
    for place, like in enumerate((query, key, value)):  # The real kernels lay each out as its input is.
        if gradients[place].stride() != like.stride():
            gradients[place] = torch.empty_like(like).copy_(gradients[place])
    return tuple(gradients)


def flash_attention(query, key, value, *rest, scale=None, **options):
    seed = query.new_zeros(2, dtype=torch.uint64)
    offset = query.new_zeros((), dtype=torch.uint64)
    lengths = query.shape[2], key.shape[2]
    return *_attend(query, key, value, scale), None, None, *lengths, seed, offset, query.new_empty(0)


def flash_attention_backward(gradient, query, key, value, output, log_sum_exp, *rest, scale=None):
    return _attend_backward(gradient, query, key, value, output, log_sum_exp, scale)


def cudnn_attention(query, key, value, *rest, scale=None, **options):
    output, log_sum_exp = _attend(query, key, value, scale)
    seed = query.new_zeros((), dtype=torch.int64)
    return output, log_sum_exp[..., None], None, None, query.shape[2], key.shape[2], seed, seed.clone(), None


def cudnn_attention_backward(gradient, query, key, value, output, log_sum_exp, *rest, scale=None):
    return _attend_backward(gradient, query, key, value, output, log_sum_exp[..., 0], scale)


def efficient_attention(query, key, value, *rest, scale=None, **options):
    output, log_sum_exp = _attend(query, key, value, scale)
    seed = query.new_zeros((), dtype=torch.int64)
    padded = torch.nn.functional.pad(log_sum_exp, (0, -query.shape[2] % 32))
    return _heads_within_tokens(output), padded, seed, seed.clone()


def efficient_attention_backward(gradient, query, key, value, bias, output, log_sum_exp, *rest, scale=None):
    gradients = _attend_backward(gradient, query, key, value, output, log_sum_exp[..., : query.shape[2]], scale)
    return *map(_heads_within_tokens, gradients), None


def _heads_within_tokens(tensor):
    """As the memory-efficient kernels lay out all their results, which compiled code relies on."""
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def _install_attention():
    forward = flash_attention, cudnn_attention, efficient_attention
    backward = flash_attention_backward, cudnn_attention_backward, efficient_attention_backward
    for kernel in (*forward, *backward):
        _kernels.impl(f"_scaled_dot_product_{kernel.__name__}", kernel, "CUDA")


# NCCL is gloo underneath. Like NCCL, it refuses a tensor that is not on the rank's own GPU.


def init_process_group(backend, *, stock, device_id=None, **options):
    if backend != "nccl":
        return stock(backend, **options)
    if device_id != torch.device("cuda", index_of()):
        raise RuntimeError(f"NCCL: device_id is {device_id}, so it would take its memory only when it is first used")
    return stock("cpu:gloo,cuda:gloo", **options)


def _only_on_own_gpu(collective):
    @functools.wraps(collective)
    def checked(*arguments, **options):
        given = torch.utils._pytree.tree_leaves((arguments, options))
        group = next((each for each in given if isinstance(each, torch.distributed.ProcessGroup)), None)
        if torch.distributed.get_backend(group) != "gloo":
            for each in given:
                if isinstance(each, torch.Tensor) and each.device != torch.device("cuda", index_of()):
                    raise RuntimeError(f"NCCL: {collective.__name__} of a tensor on {each.device}")
        return collective(*arguments, **options)

    return checked


def _install_nccl():
    distributed = torch.distributed
    distributed.init_process_group = functools.partial(init_process_group, stock=distributed.init_process_group)
    for name in _COLLECTIVES:
        setattr(distributed, name, _only_on_own_gpu(getattr(distributed, name)))
    distributed.Logger.set_runtime_stats_and_log = _nothing  # DDP's timer for CUDA is not in a CPU build.
