"""`torch.compile` with an eager fallback, and one compiled function for every transformer block and bucket."""

import functools
import logging
import os
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from pipeline_lib.console import say
from pipeline_lib.errors import first_line
from pipeline_lib.models.optimizations.attention_backends import preferring
from pipeline_lib.utils.environment import user_cache

_RECOMPILE_LIMIT = 64
_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_TRITON_VARIABLE = "TRITON_CACHE_DIR"


class Compiler:
    """Compiles functions for static shapes, except where marked. After one failure all run eagerly."""

    def __init__(self, subject: str, options: dict[str, Any] | None = None) -> None:
        """`options` are Inductor's. Those that this version of torch lacks are left out."""
        self._subject = subject
        self._options = options or {}
        self.failed = False

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        _keep_compiled_code()
        config = torch._dynamo.config
        config.recompile_limit = max(config.recompile_limit, _RECOMPILE_LIMIT)
        config.optimize_ddp = False  # It would split the small graphs that are compiled here.
        torch._functorch.config.force_non_lazy_backward_lowering = True  # Or it would fail out of our reach.
        # It warns of in-place operations under every selective checkpoint, whether there are any or not.
        logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)
        known = torch._inductor.list_options()
        options = {name: value for name, value in self._options.items() if name in known}
        compiled = torch.compile(function, fullgraph=True, dynamic=False, options=options)

        @functools.wraps(function)
        def run(*arguments: Any) -> Any:
            if not self.failed:
                try:
                    return compiled(*arguments)
                except (
                    torch._dynamo.exc.TorchDynamoException,
                    torch._dynamo.exc.FailOnRecompileLimitHit,
                ) as error:
                    self._give_up(error)
            return function(*arguments)

        return run

    def works_on(self, device: torch.device) -> bool:
        """Try a trivial function. It fails without a C compiler, Python's headers or, on a GPU, Triton."""
        try:
            self(_trivial)(torch.zeros(8, device=device))
        except (RuntimeError, OSError, subprocess.CalledProcessError) as error:  # Triton builds at the first launch.
            self._give_up(error)
        return not self.failed

    def _give_up(self, error: BaseException) -> None:
        self.failed = True
        cause = getattr(error, "inner_exception", error)  # The outer one only names the back end.
        say(f"Compiling {self._subject} failed, so it runs uncompiled and slower: {first_line(cause)}")


def _trivial(values: torch.Tensor) -> torch.Tensor:
    return values.sin()


def _keep_compiled_code() -> None:
    """Keep compiled code in the user's cache. torch's default is the temporary folder, which a restart empties."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    if os.environ.get(_CACHE_VARIABLE, default_cache_dir()) == default_cache_dir():  # torch sets it too.
        with suppress(OSError, RuntimeError):
            folder = user_cache() / "compiled"
            folder.mkdir(parents=True, exist_ok=True)
            os.environ[_CACHE_VARIABLE] = str(folder)
    # One for each host, since hosts that share a Triton cache over NFS break it: pytorch#173679.
    caches = Path(cache_dir(), "triton")
    given = os.environ.get(_TRITON_VARIABLE)
    if given is None or Path(given).parent == caches:  # It may have come from the host that started this one.
        os.environ[_TRITON_VARIABLE] = str(caches / socket.gethostname())


def vary(tensor: torch.Tensor, *dims: int) -> None:
    """Let one compiled graph serve every size of these dimensions. A size of 1 always gets its own."""
    for dim in dims:
        if tensor.shape[dim] > 1:
            torch._dynamo.maybe_mark_dynamic(tensor, dim)


# Attention's output is small and expensive, so it is kept; the rest of a block is recomputed.
_KEEP_ATTENTION = functools.partial(
    create_selective_checkpoint_contexts,
    [
        torch.ops.aten._scaled_dot_product_cudnn_attention.default,
        torch.ops.aten._scaled_dot_product_efficient_attention.default,
        torch.ops.aten._scaled_dot_product_flash_attention.default,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
    ],
)


def run_block(
    block_forward: Callable[..., Any],
    block: nn.Module,
    inputs: tuple[Any, ...],
    backend: str | None,
    recomputes: bool,
    keeps_attention: bool,
) -> Any:
    """Run a block, with or without gradient checkpointing.

    The attention back end is set within the block, so that it holds when the backward pass recomputes it.
    """

    def forward(*inputs: Any) -> Any:
        with preferring(backend):
            return block_forward(block, *inputs)

    if not recomputes:
        return forward(*inputs)
    if keeps_attention:
        return checkpoint(forward, *inputs, use_reentrant=False, context_fn=_KEEP_ATTENTION)
    return checkpoint(forward, *inputs, use_reentrant=False)
