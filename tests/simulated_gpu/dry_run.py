"""Real sizes with nothing computed: tensors have shapes and sizes but no memory, so a 14B step runs in little RAM."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch

from tests.simulated_gpu import cuda_api, native
from tests.simulated_gpu.native import Notice


@contextmanager
def dry_run():
    """Yields a list that gets each allocation as (address, bytes), and each release as (address, -bytes)."""
    trace = []

    @native.Listener
    def listener(notice, address, size, stream, name):
        trace.append((address, size if notice == Notice.ALLOCATE else -size))

    native.library().set_dry(True)
    native.library().set_listener(listener)
    try:
        yield trace
    finally:
        native.library().set_listener(cuda_api.listener)
        native.library().set_dry(False)


@contextmanager
def card_of(gib):
    try:
        with patch.object(cuda_api.cards[0], "total_memory", gib * cuda_api.GIB):
            cuda_api.set_memory_fraction(1.0)
            yield
    finally:
        cuda_api.set_memory_fraction(1.0)


@contextmanager
def real_inductor():
    """Inductor plans its buffers and writes its Triton kernels as for a real card. They are never built or launched."""
    import triton
    from torch._inductor import async_compile
    from torch._inductor.runtime import triton_helpers
    from triton.backends.compiler import GPUTarget

    card = cuda_api.cards[0]
    properties = {"max_shared_mem": card.shared_memory_per_block_optin, "mem_clock_rate": 9e6, "mem_bus_width": 384}
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 10 * card.major + card.minor, card.warp_size),
        get_current_device=lambda: 0,
        is_active=lambda: True,
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
    triton.runtime.driver.set_active(driver)
    idle_kernel = SimpleNamespace(run=lambda *arguments, **options: None)
    settings = {
        "compile_threads": 1,
        "fx_graph_cache": False,
        "use_static_cuda_launcher": False,
        # Both would compute something.
        "shape_padding": False,
        "joint_graph_constant_folding": False,
    }
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("default"))
        stack.enter_context(torch._inductor.config.patch(settings))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        stack.enter_context(patch.object(triton_helpers, "set_driver_to_gpu", lambda *arguments: None))
        stack.enter_context(patch.object(async_compile.AsyncCompile, "triton", lambda *_, **__: idle_kernel))
        stack.callback(torch._dynamo.reset)
        yield
