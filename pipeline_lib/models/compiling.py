"""When to compile, and what to do if that fails."""

import functools
import logging
from collections.abc import Callable
from typing import Any, Literal

import torch

from pipeline_lib.console import say
from pipeline_lib.errors import first_line

# The work at which the time saved passes the time spent compiling; docs/performance.md has the reckoning.
_BREAK_EVEN_FLOPS = {"cuda": 2e16, "cpu": 2e13}
_RECOMPILE_LIMIT = 64


def worth_compiling(setting: bool | Literal["auto"], flops: float, device: torch.device) -> bool:
    """`flops` is the whole job of one process."""
    return flops >= _BREAK_EVEN_FLOPS[device.type] if setting == "auto" else setting


class Compiler:
    """Compiles functions for static shapes, except where marked. After one failure all run eagerly."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self.failed = False

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        config = torch._dynamo.config
        config.recompile_limit = max(config.recompile_limit, _RECOMPILE_LIMIT)
        config.optimize_ddp = False  # It would split the small graphs that are compiled here.
        # It warns of in-place operations under every selective checkpoint, whether there are any or not.
        logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)
        compiled = torch.compile(function, fullgraph=True, dynamic=False)

        @functools.wraps(function)
        def run(*arguments: Any) -> Any:
            if not self.failed:
                try:
                    return compiled(*arguments)
                except (
                    torch._dynamo.exc.TorchDynamoException,
                    torch._dynamo.exc.FailOnRecompileLimitHit,
                ) as error:
                    self.failed = True
                    say(f"Compiling {self._subject} failed, so it runs uncompiled and slower: {first_line(error)}")
            return function(*arguments)

        return run


def vary(tensor: torch.Tensor, *dims: int) -> None:
    """Let one compiled graph serve every size of these dimensions. A size of 1 always gets its own."""
    for dim in dims:
        if tensor.shape[dim] > 1:
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
