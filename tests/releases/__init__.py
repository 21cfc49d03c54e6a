"""What each release wrote, frozen, and how it was recorded. `tests/test_releases.py` holds today's code to it.

A release's folder has:

- `stages/`, `dvc.yaml` and `params.yaml`, as `reelmill init` wrote them;
- `files.tar.xz`: tiny models with random weights, made-up footage, and `project/`, whose runs stand in mid-run;
- `pins.json`: the defaults, and each case's params, keys and losses.

Nothing in a release's folder is ever edited. If a test of it fails, the change breaks a promise to users.
"""

import tarfile
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from pipeline_lib.extraction.extract import extract
from pipeline_lib.project import Project
from pipeline_lib.training.run import train
from tests.support.projects import planned_samples, set_params

FOLDER = Path(__file__).parent
ARCHIVE = "files.tar.xz"
PINS = "pins.json"


def unpack(release, folder):
    with tarfile.open(FOLDER / release / ARCHIVE) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12's Python has none.
        archive.extractall(folder)
    return folder


@dataclass(frozen=True)
class Outcome:
    latent_keys: list  # of the windows, stills, image conditions and degraded copies
    text_keys: list
    run_key: str
    losses: list


def run_case(root, settings):
    """Extract and train in a new project. Keys that `settings` leaves out take their defaults."""
    root.mkdir()
    project = Project.load(set_params(root / "params.yaml", settings), root)
    latents, identity = extract(project, planned_samples(project))
    train(project, latents, identity, root / "outputs")
    [run] = filter(Path.is_dir, project.store.runs.iterdir())
    return Outcome(
        latent_keys=sorted(project.store.latents.keys()),
        text_keys=sorted(project.store.text.keys()),
        run_key=run.name,
        losses=pd.read_csv(root / "outputs/log.csv")["loss"].tolist(),
    )
