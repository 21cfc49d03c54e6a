"""What each training process is given."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from pipeline_lib.checkpoint.folders import Checkpoint, ValidationHistory
from pipeline_lib.inference.videos import VideoGenerator
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.project import Project
from pipeline_lib.training.validation import ValidationSet

DIVERGENCE_FIX = "Lower train.optimizer.lr, or set train.precision to bf16 or fp32."


@dataclass(frozen=True)
class TrainingJob:
    project: Project
    identity: ModelIdentity
    rows: pd.DataFrame
    held_out: ValidationSet
    empty_text_key: str
    run_folder: Path
    log_file: Path
    labels: dict[str, Any]  # kept in each checkpoint: the code's hash, the base model's, the settings and the data
    samples: VideoGenerator | None = None  # to draw on the way
    resume: Checkpoint | None = None
    unmeasured: bool = False  # whether a stop came before the validation loss or the samples of that checkpoint

    @property
    def steps_done(self) -> int:
        return self.resume.step if self.resume else 0

    @cached_property
    def scores(self) -> ValidationHistory:
        return ValidationHistory(self.run_folder, self.held_out.key)

    @property
    def workers_lock(self) -> Path:
        """Held by the first rank, which may still be saving after the process that started it was killed."""
        return self.project.store.lock_file(f"workers-{self.run_folder.name}")

    @property
    def evaluates(self) -> bool:
        """A single measurement, at the end, would have nothing to be compared with."""
        every = self.project.params.runtime.evaluate_every
        return bool(every and every < self.project.params.train.steps and len(self.held_out.rows))

    def saves_at(self, step: int) -> bool:
        params = self.project.params
        return (
            step % params.runtime.checkpoint_every == 0
            or step == params.train.steps
            or self.evaluates_at(step)
            or self.exports_at(step)
            or self.samples_at(step)
        )

    def samples_at(self, step: int) -> bool:
        every = self.project.params.runtime.sample_every
        return bool(self.samples and every and step % every == 0)

    def exports_at(self, step: int) -> bool:
        every = self.project.params.runtime.export_every
        return bool(every and step % every == 0)

    def evaluates_at(self, step: int) -> bool:
        every = self.project.params.runtime.evaluate_every
        return bool(
            step and every and self.evaluates and (step % every == 0 or step == self.project.params.train.steps)
        )
