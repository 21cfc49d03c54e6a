"""What each training process is given, and what is due at which step."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline_lib.checkpoint.folders import Checkpoint, ValidationHistory
from pipeline_lib.checkpoint.init_from import InitSource
from pipeline_lib.config.schema import Params
from pipeline_lib.extraction.reader import CacheReader
from pipeline_lib.inference.videos import VideoGenerator
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.models.locate import LocatedModel
from pipeline_lib.training.data import TrainingSamples
from pipeline_lib.training.validation import ValidationSet
from pipeline_lib.utils.user_code import UserCode

DIVERGENCE_FIX = "Lower train.optimizer.lr, or set train.precision to bf16 or fp32."


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    params: Params
    model: LocatedModel
    identity: ModelIdentity
    cache: CacheReader
    samples: TrainingSamples
    validation: ValidationSet
    run_folder: Path
    log_file: Path
    labels: dict[str, Any]  # kept in each checkpoint: the code's hash, the base model's, the settings and the data
    loss_code: UserCode | None = None  # of train.loss
    init_from: InitSource | None = None
    videos: VideoGenerator | None = None  # to generate on the way
    resume: Checkpoint | None = None
    resumes_unvalidated: bool = False  # whether a stop came before that checkpoint's validation loss or videos

    @property
    def steps_done(self) -> int:
        return self.resume.step if self.resume else self.first_step

    @property
    def first_step(self) -> int:
        """The steps that an earlier run took for this one."""
        return self.init_from.first_step(self.params.train) if self.init_from else 0

    @property
    def continues(self) -> Checkpoint | None:
        """The checkpoint whose steps and curves this run carries on."""
        return self.init_from.checkpoint if self.init_from and self.first_step else None

    @cached_property
    def history(self) -> ValidationHistory:
        return ValidationHistory(self.run_folder, self.validation.key)

    @property
    def workers_lock(self) -> Path:
        """Held by the first rank, which may still be saving after the process that started it was killed."""
        return self.cache.store.lock_file(f"workers-{self.run_folder.name}")

    @property
    def validates(self) -> bool:
        """A single validation loss, at the end, would have nothing to be compared with."""
        every = self.params.runtime.evaluate_every
        return bool(every and every < self.params.train.steps and len(self.validation.rows))

    def validates_at(self, step: int) -> bool:
        """Also where a run takes over from another, whose validation set may have been a different one."""
        is_end = step in (self.first_step, self.params.train.steps)
        is_due = _is_multiple(step, self.params.runtime.evaluate_every) or is_end or self.generates_at(step)
        return self.validates and step > 0 and is_due

    def generates_at(self, step: int) -> bool:
        is_due = _is_multiple(step, self.params.runtime.sample_every) and step > self.first_step
        return self.videos is not None and is_due

    def exports_at(self, step: int) -> bool:
        return _is_multiple(step, self.params.runtime.export_every)

    def saves_at(self, step: int) -> bool:
        return (
            _is_multiple(step, self.params.runtime.checkpoint_every)
            or step == self.params.train.steps
            or self.validates_at(step)
            or self.generates_at(step)
            or self.exports_at(step)
        )


def _is_multiple(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
