"""What each training process is given."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.project import Project
from pipeline_lib.training.checkpoints import Checkpoint

DIVERGENCE_FIX = "Lower train.optimizer.lr, or set train.precision to bf16 or fp32."


@dataclass(frozen=True)
class TrainingJob:
    project: Project
    identity: ModelIdentity
    rows: pd.DataFrame
    empty_text_key: str
    run_folder: Path
    resume: Checkpoint | None
    log_file: Path
    code: str

    @property
    def steps_done(self) -> int:
        return self.resume.step if self.resume else 0
