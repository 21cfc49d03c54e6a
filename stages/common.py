"""How a stage starts, and where stages find each other's files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline_lib.console import outlast_the_terminal
from pipeline_lib.errors import plain_errors
from pipeline_lib.lifetime import stop_with_parent
from pipeline_lib.project import Project
from pipeline_lib.stamps import check_stamp

SCRIPTS = Path(__file__).parent
PARAMS = Path("params.yaml")
DATA, OUTPUTS = Path("data"), Path("outputs")
STAMPS = DATA / "stamps"
MODEL_JSON = DATA / "model.json"
METRICS = OUTPUTS / "metrics"
WEIGHTS = OUTPUTS / "train/weights"


@contextmanager
def stage(name: str) -> Iterator[Project]:
    with plain_errors(name):
        outlast_the_terminal()
        if "DVC_STAGE" in os.environ:  # DVC forwards no signal, and its stages outlive it.
            stop_with_parent()
        # An experiment may run in a temporary copy; DVC_ROOT is the real workspace in every mode.
        project = Project.load(PARAMS, Path(os.environ.get("DVC_ROOT", ".")).absolute())
        if name != "prepare":
            check_stamp(project, STAMPS, SCRIPTS, name)
        yield project
