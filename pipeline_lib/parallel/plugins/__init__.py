"""Ways to train one model on several devices, behind one protocol."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from torch import nn

from pipeline_lib.parallel.launch import Worker
from pipeline_lib.parallel.plugins.ddp import ddp
from pipeline_lib.parallel.plugins.protocol import Plugin
from pipeline_lib.parallel.plugins.single import single

_PLUGINS: dict[str, Callable[[nn.Module, Worker], AbstractContextManager[Plugin]]] = {
    "single": single,
    "ddp": ddp,
}


def choose_plugin(setting: str, world_size: int) -> str:
    return setting if setting != "auto" else "single" if world_size == 1 else "ddp"


def most_processes(setting: str, batches_per_step: int) -> int:
    return 1 if setting == "single" else batches_per_step


def start_plugin(name: str, module: nn.Module, worker: Worker) -> AbstractContextManager[Plugin]:
    return _PLUGINS[name](module, worker)
