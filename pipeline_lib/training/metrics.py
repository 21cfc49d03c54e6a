"""What a run logs: log.csv and the progress bar from the first rank, and from every rank its losses and throughput."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Self

import torch

from pipeline_lib.checkpoint.step_log import read_log
from pipeline_lib.config.schema import Train
from pipeline_lib.console import format_bytes, progress, say
from pipeline_lib.memory.plan import GIB
from pipeline_lib.models.precision import training_dtype
from pipeline_lib.models.spec import ModelSpec
from pipeline_lib.parallel.device_stats import flop_limit, peak_bytes, stated_peak
from pipeline_lib.parallel.parallel_model import StepResult
from pipeline_lib.parallel.worker import ParallelDims
from pipeline_lib.training.data import Batch, StepData
from pipeline_lib.training.job import TrainingJob
from pipeline_lib.training.optimizers.base import learning_rate
from pipeline_lib.training.rank_logs import TrimmedLog

_LOG_HEADER = "step,loss,lr,grad_norm,epoch,samples\n"
_LOSSES_HEADER = "step,sample_id,frames,height,width,sigma,loss\n"
_SPEED_HEADER = "step,seconds,samples_per_s,tokens_per_s,mfu,peak_gib,data_wait_s\n"


class MetricsLogger(ExitStack):
    """Its files are open within a `with` block."""

    def __init__(self, job: TrainingJob, dims: ParallelDims, device: torch.device, opening: str) -> None:
        super().__init__()
        self._job = job
        self._dims = dims
        self._device = device
        self._opening = opening
        # From the checkpoint, so that steps that ran after it and were lost are not logged twice.
        start = job.resume or job.continues
        self._csv_lines = [read_log(start).text if start and dims.rank == 0 else _LOG_HEADER]
        self._smooth_loss: float | None = None

    def __enter__(self) -> Self:
        job = self._job
        rank = self._dims.rank
        self.throughput = ThroughputMeter(job.model.spec, job.params.train, self._dims.world_size, self._device)
        logs = job.run_folder / "logs"
        logs.mkdir(parents=True, exist_ok=True)
        self._own_log = self._open_log(logs / f"rank-{rank}.log")
        self._speeds = self._open_log(logs / f"speed-{rank}.csv", _SPEED_HEADER)
        self._losses = self._open_log(logs / f"losses-{rank}.csv", _LOSSES_HEADER)
        self.note(self._opening, aloud=rank == 0)
        if rank == 0:
            job.log_file.parent.mkdir(parents=True, exist_ok=True)
            job.log_file.unlink(missing_ok=True)  # It may be a link into DVC's cache.
            self._csv = self.enter_context(job.log_file.open("w", buffering=1, encoding="utf-8", newline=""))
            self._csv.writelines(self._csv_lines)
        self._bar = self.enter_context(progress("train", job.params.train.steps, done=job.steps_done, shown=rank == 0))
        return self

    @property
    def csv_text(self) -> str:
        """log.csv so far, on the first rank. It holds nothing that depends on the machine."""
        return "".join(self._csv_lines)

    def note(self, message: str, aloud: bool = False) -> None:
        """Write to this rank's log and, if `aloud`, to the terminal."""
        self._own_log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}\n")
        if aloud:
            say(message)

    def record(self, step: int, data: StepData, result: StepResult, epoch: int) -> None:
        self._speeds.write(self.throughput.record(step, data))
        loss = result.loss
        if self._dims.rank == 0:
            lr = learning_rate(step, self._job.params.train)
            self._csv_lines.append(f"{step},{loss:.8g},{lr:.8g},{result.grad_norm:.8g},{epoch},{data.samples}\n")
            self._csv.write(self._csv_lines[-1])
            if math.isfinite(loss):
                self._smooth_loss = loss if self._smooth_loss is None else 0.95 * self._smooth_loss + 0.05 * loss
                self._bar.set_postfix_str(f"loss {self._smooth_loss:.4f}, {self.throughput.rate}", refresh=False)
            self._bar.update()
        if self._dims.leads_sp_group:
            self._record_samples(step, data.batches, result.values)
        self.note(f"step {step} on {self._device}: {len(result.values)} of {data.samples} samples, loss {loss:.6g}")

    def sum_up(self) -> None:
        self._bar.close()
        self.note(f"Speed: {self.throughput}", aloud=self._dims.rank == 0)

    def _record_samples(self, step: int, batches: list[Batch], losses: list[float]) -> None:
        samples = [
            f"{draws.sample_id},{batch.shape.frames},{batch.shape.height},{batch.shape.width},{sigma:.4f}"
            for batch in batches
            for draws, sigma in zip(batch.draws, batch.sigma.tolist(), strict=True)
        ]
        self._losses.write("".join(f"{step},{each},{loss:.5g}\n" for each, loss in zip(samples, losses, strict=True)))

    def _open_log(self, path: Path, header: str = "") -> TrimmedLog:
        return self.enter_context(closing(TrimmedLog(path, self._dims.world_size, header)))


@dataclass(frozen=True)
class _Totals:
    seconds: float = 0
    samples: float = 0
    tokens: float = 0
    flops: float = 0
    waited_s: float = 0

    def __add__(self, other: "_Totals") -> "_Totals":
        return _Totals(*map(sum, zip(astuple(self), astuple(other), strict=True)))


class ThroughputMeter:
    """Rates are of all ranks together; the peak memory and the wait for data are this rank's."""

    def __init__(self, spec: ModelSpec, train: Train, world_size: int, device: torch.device) -> None:
        self._spec = spec
        self._frozen = train.method == "lora"
        self._device = device
        dtype = training_dtype(train.precision, device)
        seconds = 0.3 if torch.get_num_threads() > 1 else 0.01
        self._peak_flops = world_size * (stated_peak(device, dtype) or flop_limit(device, dtype, seconds))
        self._started = 0.0
        self._waited_s = 0.0
        self._steps = 0
        self._total = _Totals()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)

    def timed(self, steps: Iterable[StepData]) -> Iterator[StepData]:
        """The same steps, while it times the wait for each."""
        asked = time.perf_counter()
        self._started = asked
        for step in steps:
            self._waited_s = time.perf_counter() - asked
            yield step
            asked = time.perf_counter()

    def restart(self) -> None:
        """Leave out the time since the last step, which went on saving or validation."""
        self._started = time.perf_counter()

    def record(self, step: int, data: StepData) -> str:
        """End the timing of a step whose update is queued, and return its line for the speed log."""
        tokens = sum(each.samples * self._spec.tokens(*each[1:]) for each in data.shapes)
        flops = sum(each.samples * self._spec.flops(*each[1:], self._frozen) for each in data.shapes)
        now = time.perf_counter()
        seconds = now - self._started
        self._started = now
        self._steps += 1
        latest = _Totals(seconds, data.samples, tokens, flops, self._waited_s)
        # The first step stands for the run only until there is a second, since it may have compiled.
        self._total = self._total + latest if self._steps > 2 else latest
        rates = (each / seconds for each in (data.samples, tokens, flops / self._peak_flops))
        figures = seconds, *rates, peak_bytes(self._device) / GIB, self._waited_s
        return ",".join([str(step), *(f"{each:.5g}" for each in figures)]) + "\n"

    @property
    def rate(self) -> str:
        return f"{self._total.samples / self._total.seconds:.3g} samples/s"

    def __str__(self) -> str:
        total = self._total
        return (
            f"{self.rate}, {total.tokens / total.seconds:,.0f} tokens/s, "
            f"MFU {total.flops / total.seconds / self._peak_flops:.0%}, "
            f"peak memory {format_bytes(peak_bytes(self._device))}, "
            f"{total.waited_s / total.seconds:.1%} of the time waiting for data"
        )
