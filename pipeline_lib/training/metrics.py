"""How fast a run goes. It is kept apart from log.csv, which holds nothing that depends on the machine."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Self, TextIO

import torch

from pipeline_lib.console import format_bytes, progress, say
from pipeline_lib.memory.plan import GIB
from pipeline_lib.models.precision import training_dtype
from pipeline_lib.parallel.device_stats import flop_limit, peak_bytes, stated_peak
from pipeline_lib.parallel.worker import Worker
from pipeline_lib.project import Project
from pipeline_lib.training.data import Batch, LoadedStep
from pipeline_lib.training.job import TrainingJob

HEADER = "step,seconds,samples_per_s,tokens_per_s,mfu,peak_gib,data_wait_s\n"


@dataclass(frozen=True)
class _Work:
    seconds: float = 0
    samples: float = 0
    tokens: float = 0
    flops: float = 0
    waited_s: float = 0


class ThroughputMeter:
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
        """After a save or a validation loss, which are no step's time."""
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
            f"MFU {work.flops / work.seconds / self._peak_flops:.0%}, peak memory "
            f"{format_bytes(peak_bytes(self._device))}, "
            f"{work.waited_s / work.seconds:.1%} of the time waiting for data"
        )


_HEADER = "step,loss,lr,grad_norm,epoch,samples\n"
_LOSSES_HEADER = "step,sample_id,frames,height,width,sigma,loss\n"


class MetricsLogger(ExitStack):
    def __init__(self, job: TrainingJob, rank: int, opening: str, speed: ThroughputMeter) -> None:
        super().__init__()
        self._job, self._rank, self._opening, self._pace = job, rank, opening, speed
        # From the checkpoint, so that steps that ran after it and were lost are not logged twice.
        self.csv_lines = [(job.resume.folder / "log.csv").read_text() if job.resume else _HEADER]
        self._smooth_loss: float | None = None

    def __enter__(self) -> Self:
        job, own_path = self._job, self._job.run_folder / "logs" / f"rank-{self._rank}.log"
        own_path.parent.mkdir(parents=True, exist_ok=True)
        self._own = self.enter_context(own_path.open("a", buffering=1, encoding="utf-8"))
        self._speeds = self._table(own_path.with_name(f"speed-{self._rank}.csv"), HEADER)
        self._losses = self._table(own_path.with_name(f"losses-{self._rank}.csv"), _LOSSES_HEADER)
        self.note(self._opening, aloud=self._rank == 0)
        if self._rank == 0:
            job.log_file.parent.mkdir(parents=True, exist_ok=True)
            job.log_file.unlink(missing_ok=True)  # It may be a link into DVC's cache.
            self._csv = self.enter_context(job.log_file.open("w", buffering=1, encoding="utf-8", newline=""))
            self._csv.writelines(self.csv_lines)
        steps = job.project.params.train.steps
        self._bar = self.enter_context(progress("train", steps, done=job.steps_done, shown=self._rank == 0))
        return self

    def note(self, message: str, aloud: bool = False) -> None:
        self._own.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}\n")
        if aloud:
            say(message)

    def record(self, step: int, loss: float, lr: float, grad_norm: float, epoch: int, loaded: LoadedStep) -> None:
        self._speeds.write(self._pace.line(step, loaded))
        if self._rank == 0:
            self.csv_lines.append(f"{step},{loss:.8g},{lr:.8g},{grad_norm:.8g},{epoch},{loaded.samples}\n")
            self._csv.write(self.csv_lines[-1])
            if math.isfinite(loss):
                self._smooth_loss = loss if self._smooth_loss is None else 0.95 * self._smooth_loss + 0.05 * loss
                self._bar.set_postfix_str(f"loss {self._smooth_loss:.4f}, {self._pace.latest}", refresh=False)
            self._bar.update()

    def record_samples(self, step: int, batches: list[Batch], losses: list[float]) -> None:
        if self._rank % self._job.project.params.runtime.sp_size == 0:  # for its group
            seen = [
                (*each, batch.shape) for batch in batches for each in zip(batch.ids, batch.sigma.tolist(), strict=True)
            ]
            lines = (
                f"{step},{sample},{shape.frames},{shape.height},{shape.width},{sigma:.4f},{loss:.5g}\n"
                for (sample, sigma, shape), loss in zip(seen, losses, strict=True)
            )
            self._losses.write("".join(lines))

    def _table(self, path: Path, header: str) -> TextIO:
        file = self.enter_context(path.open("a", buffering=1, encoding="utf-8", newline=""))
        file.write("\n" if file.tell() else header)  # A kill may have left half a line.
        return file

    def sum_up(self) -> None:
        self._bar.close()
        self.note(f"Speed: {self._pace}", aloud=self._rank == 0)
