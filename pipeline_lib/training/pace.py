"""How fast a run goes. It is kept apart from log.csv, which holds nothing that depends on the machine."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass

import torch

from pipeline_lib.console import gib
from pipeline_lib.memory.plan import GIB
from pipeline_lib.models.precision import training_dtype
from pipeline_lib.parallel.meter import flop_limit, peak_bytes, stated_peak
from pipeline_lib.parallel.worker import Worker
from pipeline_lib.project import Project
from pipeline_lib.training.feed import LoadedStep

HEADER = "step,seconds,samples_per_s,tokens_per_s,mfu,peak_gib,data_wait_s\n"


@dataclass(frozen=True)
class _Work:
    seconds: float = 0
    samples: float = 0
    tokens: float = 0
    flops: float = 0
    waited_s: float = 0


class Pace:
    """Rates are of all ranks together; the peak and the wait are this rank's."""

    def __init__(self, project: Project, worker: Worker) -> None:
        self._spec, self._frozen, self._device = (
            project.model.spec,
            project.params.train.method == "lora",
            worker.device,
        )
        dtype = training_dtype(project.params.train.precision, worker.device)
        seconds = 0.3 if torch.get_num_threads() > 1 else 0.01
        peak = stated_peak(worker.device, dtype) or flop_limit(worker.device, dtype, seconds)
        self._peak_flops = worker.world_size * peak
        self._started = self._waited_s = 0.0
        self._total, self.latest = _Work(), ""
        self._is_warm = False
        if worker.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(worker.device)

    def timed(self, steps: Iterable[LoadedStep]) -> Iterator[LoadedStep]:
        self._started = asked = time.perf_counter()
        for step in steps:
            self._waited_s = time.perf_counter() - asked
            yield step
            asked = time.perf_counter()

    def restart(self) -> None:
        """After a save or a held-out loss, which are no step's time."""
        self._started = time.perf_counter()

    def line(self, step: int, loaded: LoadedStep) -> str:
        """Once its update is under way."""
        tokens = sum(each.samples * self._spec.tokens(*each[1:]) for each in loaded.shapes)
        flops = sum(each.samples * self._spec.flops(*each[1:], self._frozen) for each in loaded.shapes)
        now, waited_s = time.perf_counter(), self._waited_s
        seconds, self._started = now - self._started, now
        work = _Work(seconds, loaded.samples, tokens, flops, waited_s)
        # The first step stands for the run only until there is a second, since it may have compiled.
        before, self._is_warm = self._total if self._is_warm else _Work(), bool(self._total.samples)
        self._total = _Work(*map(sum, zip(astuple(before), astuple(work), strict=True)))
        self.latest = f"{self._total.samples / self._total.seconds:.3g} samples/s"
        rates = (each / seconds for each in (loaded.samples, tokens, flops / self._peak_flops))
        figures = seconds, *rates, peak_bytes(self._device) / GIB, waited_s
        return ",".join([str(step), *(f"{each:.5g}" for each in figures)]) + "\n"

    def __str__(self) -> str:
        work = self._total
        return (
            f"{self.latest}, {work.tokens / work.seconds:,.0f} tokens/s, "
            f"MFU {work.flops / work.seconds / self._peak_flops:.0%}, peak memory {gib(peak_bytes(self._device))}, "
            f"{work.waited_s / work.seconds:.1%} of the time waiting for data"
        )
