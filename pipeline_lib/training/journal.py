"""What a run tells of itself: log.csv and the bar from the first rank, and a log file from every rank."""

import math
import time
from contextlib import ExitStack
from typing import Self

from pipeline_lib.console import progress, say
from pipeline_lib.training.job import TrainingJob

_HEADER = "step,loss,lr,grad_norm,epoch,samples\n"


class Journal(ExitStack):
    def __init__(self, job: TrainingJob, rank: int, opening: str) -> None:
        super().__init__()
        self._job, self._rank, self._opening = job, rank, opening
        # From the checkpoint, so that steps that ran after it and were lost are not logged twice.
        self.csv_lines = [(job.resume.folder / "log.csv").read_text() if job.resume else _HEADER]
        self._smooth_loss: float | None = None

    def __enter__(self) -> Self:
        job, own_path = self._job, self._job.run_folder / "logs" / f"rank-{self._rank}.log"
        own_path.parent.mkdir(parents=True, exist_ok=True)
        self._own = self.enter_context(own_path.open("a", buffering=1, encoding="utf-8"))
        self.note(self._opening, aloud=self._rank == 0)
        if self._rank == 0:
            job.log_file.parent.mkdir(parents=True, exist_ok=True)
            job.log_file.unlink(missing_ok=True)  # It may be a link into DVC's cache.
            self._csv = self.enter_context(job.log_file.open("w", buffering=1))
            self._csv.writelines(self.csv_lines)
        steps = job.project.params.train.steps
        self._bar = self.enter_context(progress("train", steps, done=job.steps_done, shown=self._rank == 0))
        return self

    def note(self, message: str, aloud: bool = False) -> None:
        self._own.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}\n")
        if aloud:
            say(message)

    def record(self, step: int, loss: float, lr: float, grad_norm: float, epoch: int, samples: int) -> None:
        if self._rank == 0:
            self.csv_lines.append(f"{step},{loss:.8g},{lr:.8g},{grad_norm:.8g},{epoch},{samples}\n")
            self._csv.write(self.csv_lines[-1])
            if math.isfinite(loss):
                self._smooth_loss = loss if self._smooth_loss is None else 0.95 * self._smooth_loss + 0.05 * loss
                self._bar.set_postfix_str(f"loss {self._smooth_loss:.4f}", refresh=False)
            self._bar.update()
