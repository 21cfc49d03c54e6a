"""The machine that a forecast is for."""

import os
from dataclasses import dataclass

from pipeline_lib.config.plugins import most_processes
from pipeline_lib.config.schema import Params
from pipeline_lib.memory.plan import GIB
from pipeline_lib.models.optimizations.policy import encoding_precision, training_precision
from pipeline_lib.utils.hardware import nvidia_cards, rank_count, usable_ram

_PROCESS_BYTES = {"cpu": 0.9 * GIB, "cuda": 2.5 * GIB}
_CUDA_BYTES = GIB / 2  # of a card, for its context and kernels


@dataclass(frozen=True)
class Machine:
    gpus: int
    gpu_bytes: float = 0  # that are free on each
    has_bf16: bool = True
    measured_process_bytes: float | None = None

    @classmethod
    def of_cards(cls, gpus: int, card_bytes: float, has_bf16: bool = True) -> "Machine":
        """With what the trainer will find free on a card of that size, in whole GiB."""
        return cls(gpus, max(1, (card_bytes - _CUDA_BYTES) // GIB) * GIB, has_bf16)

    @classmethod
    def without_torch(cls) -> "Machine":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        cards = nvidia_cards()
        shown = [each for each in (visible or "").split(",") if each not in ("", "-1")]
        size, capability = min(cards, default=(0, 8))
        return cls.of_cards(len(cards) if visible is None else min(len(cards), len(shown)), size, capability >= 8)

    @property
    def device_type(self) -> str:
        return "cuda" if self.gpus else "cpu"

    @property
    def process_bytes(self) -> float:
        """The RAM that Python takes with the model libraries, before any tensor."""
        return self.measured_process_bytes or _PROCESS_BYTES[self.device_type]

    def usable_bytes(self, local_world_size: int) -> float:
        return self.gpu_bytes if self.gpus else usable_ram(local_world_size)

    def training_itemsize(self, params: Params) -> int:
        return 4 if training_precision(params.train.precision, self.gpus > 0, self.has_bf16) == "fp32" else 2

    def encoding_itemsize(self, params: Params) -> int:
        return 4 if encoding_precision(params.extract.precision, self.gpus > 0, self.has_bf16) == "fp32" else 2

    def processes(self, params: Params, shares: int, multiple: int = 1) -> tuple[int, int]:
        """The world size and the processes on each node, for `shares` tasks. All nodes are taken to be like this."""
        runtime = params.runtime
        nodes = len(runtime.nodes) if isinstance(runtime.nodes, list) else int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
        if runtime.nodes == "ray" and runtime.processes != "auto":
            nodes = -(-runtime.processes // max(1, self.gpus))
        wanted = rank_count(runtime.processes, shares, multiple, nodes * self.gpus, nodes)
        return wanted, -(-wanted // nodes)

    def has_several_devices(self, params: Params) -> bool:
        return self.gpus > 1 or self.training_processes(params)[0] > 1

    def training_processes(self, params: Params) -> tuple[int, int]:
        sp_size = params.runtime.sp_size
        return self.processes(params, most_processes(params, params.train.batches_per_step * sp_size), sp_size)
