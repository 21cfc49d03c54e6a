"""Ways to train one model on several devices, behind one protocol."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from pipeline_lib.config.schema import Params
from pipeline_lib.models.spec import ModelSpec
from pipeline_lib.parallel.plugins.base import Plugin, Setup


def inference_plugin(params: Params, spec: ModelSpec, world_size: int, device_bytes: float) -> str:
    """Without training, ranks need each other only if the model is too large for one."""
    crowded = params.train.method == "full" and 4 * spec.block_weights > device_bytes / 2
    return "fsdp2" if world_size > 1 and (params.runtime.plugin == "fsdp2" or crowded) else "single"


def start_plugin(name: str, setup: Setup) -> AbstractContextManager[Plugin]:
    # Here, since they are slow to import and only workers need them.
    from pipeline_lib.parallel.plugins.base import single
    from pipeline_lib.parallel.plugins.ddp import ddp
    from pipeline_lib.parallel.plugins.fsdp2 import fsdp2
    from pipeline_lib.parallel.plugins.zero import zero

    plugins: dict[str, Callable[[Setup], AbstractContextManager[Plugin]]] = {
        "single": single,
        "ddp": ddp,
        "fsdp2": fsdp2,
        "zero1": partial(zero, stage=1),
        "zero2": partial(zero, stage=2),
    }
    return plugins[name.removesuffix("-seq")](setup)


__all__: list[str] = []
