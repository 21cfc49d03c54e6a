"""A run together with the runs that it continues, so that their steps read as one run's."""

import glob
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pipeline_lib.checkpoint.folders import RECORD, SAMPLED_FOLDER, Checkpoints, ValidationHistory
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import read_json, user_path

StepChoice = int | Literal["best"] | None
"""None is the newest."""


def read_record(run_folder: Path) -> dict[str, Any]:
    """A run's `run.json`. It is empty if that is missing or damaged, since a run can do without."""
    with suppress(OSError, ReelmillError, TypeError, ValueError):
        return dict(read_json(run_folder / RECORD))
    return {}


def find_run(name: str, root: Path, runs: Path) -> Path:
    """The folder that a path, a run's key or the start of one key names. It may not exist."""
    folder = user_path(name, root).absolute()
    matches = list(runs.glob(f"{glob.escape(Path(name).name)}*"))
    return matches[0].absolute() if len(matches) == 1 and not folder.exists() else folder


@dataclass(frozen=True)
class Lineage:
    parts: list[tuple[Path, float]]  # each run's folder and the last of its steps that counts; the earliest first

    @classmethod
    def of(cls, run_folder: Path) -> Self:
        parts = [(run_folder, math.inf)]
        while earlier := _continued_by(parts[0][0]):
            if any(earlier[0] == folder for folder, _ in parts):
                break
            parts.insert(0, (earlier[0], min(earlier[1], parts[0][1])))
        return cls(parts)

    @property
    def first_step(self) -> int:
        """The step from which the last run took over."""
        return int(self.parts[-2][1]) if len(self.parts) > 1 else 0

    def checkpoints(self) -> dict[int, Path]:
        """The folder of each step that can be resumed from."""
        return self._steps_in("")

    def exportable(self) -> dict[int, Path]:
        """The folder of each step that has a checkpoint or sampled weights."""
        return dict(sorted((self._steps_in(SAMPLED_FOLDER) | self.checkpoints()).items()))

    def choose(self, step: StepChoice, folders: dict[int, Path]) -> Path:
        """One of `folders`, which are by step."""
        run_folder = self.parts[-1][0]
        kept = f"Those that it kept: {', '.join(map(str, sorted(folders)))}"
        if step == "best":
            step = ValidationHistory.latest(run_folder).best_of(folders)
            if step is None:
                cause = "has no validation losses (runtime.evaluate_every, curate.holdout), and so no best step"
                raise ReelmillError(f"{run_folder} {cause}. Give a step's number. {kept}")
        if step is not None and step not in folders:
            raise ReelmillError(f"{run_folder} has no step {step}. {kept}")
        return folders[step or max(folders)]

    def _steps_in(self, subfolder: str) -> dict[int, Path]:
        found: dict[int, Path] = {}
        for folder, last in self.parts:
            checkpoints = Checkpoints(folder / subfolder)
            found |= {step: checkpoints.folder_of(step) for step in checkpoints.steps(last)}
        return found


def _continued_by(run_folder: Path) -> tuple[Path, int] | None:
    """The run that this one continues, and from which step."""
    with suppress(KeyError, TypeError, ValueError):
        earlier = read_record(run_folder)["continues"]
        if re.fullmatch(r"\w+", earlier["run"]):
            return run_folder.with_name(earlier["run"]), int(earlier["step"])
    return None
