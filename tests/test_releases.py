"""What a release wrote, and what was written against it, still works. `tests/releases` has the frozen files."""

import ast
import shutil
from dataclasses import asdict

import numpy as np
import pytest
from PIL import Image

from pipeline_lib.cli.main import main
from pipeline_lib.config import Params, load_params
from pipeline_lib.config.load import flattened
from pipeline_lib.dataset.curate import curate_files
from pipeline_lib.dataset.frame_analysis import measure
from pipeline_lib.dataset.measurer import Measurer
from pipeline_lib.dataset.scan import scan
from pipeline_lib.fileio import read_json
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.project import Project
from pipeline_lib.tables import CLIPS, FILES, LATENTS, SAMPLES, read_table
from pipeline_lib.training.run import train
from pipeline_lib.utils.hashing import digest
from tests.releases import FOLDER, PINS, run_case, unpack
from tests.support.footage import add_clip
from tests.support.projects import REPOSITORY, Workspace, load_project, stages_run
from tests.support.training import assert_same_run

RELEASES = {path.parent.name: read_json(path) for path in sorted(FOLDER.glob(f"*/{PINS}"))}
TABLES = {"files": FILES, "clips": CLIPS, "samples": SAMPLES, "latents": LATENTS}
# Other CPUs round otherwise. In 8 bits, that can move a moment to the next level.
TOLERANCES = {"adamw": 1e-5, "prodigy": 1e-5, "adamw8bit": 2e-4}


def each_of(section):
    return [(release, name) for release, pins in RELEASES.items() for name in pins[section]]


@pytest.mark.parametrize("release", RELEASES)
def test_its_params_mean_the_same_and_so_does_every_key_that_is_left_out(release):
    defaults = RELEASES[release]["defaults"]
    for params in (Params(), load_params(FOLDER / release / "params.yaml")):
        today = flattened(params.model_dump(mode="json"))
        assert {key: today[key] for key in defaults} == defaults


@pytest.mark.parametrize(("release", "case"), each_of("cases"))
def test_each_family_has_the_same_keys_and_losses(release, case, tmp_path):
    pinned = dict(RELEASES[release]["cases"][case])
    found = asdict(run_case(unpack(release, tmp_path) / "case", pinned.pop("settings")))
    assert len(pinned["losses"]) == 6
    assert found == pinned | {"losses": pytest.approx(pinned["losses"], rel=1e-4)}


@pytest.mark.parametrize("release", RELEASES)
def test_its_stages_run_its_project_to_the_end_and_encode_nothing(release, tmp_path):
    workspace = Workspace.at(unpack(release, tmp_path) / "project")
    shutil.copytree(FOLDER / release / "stages", workspace.root / "stages")
    shutil.copyfile(FOLDER / release / "dvc.yaml", workspace.root / "dvc.yaml")
    workspace.dvc("init", "--no-scm")
    held = workspace.held()
    tables = {name: read_table(workspace.root / f"data/{name}.parquet", TABLES[name]) for name in TABLES}

    output = workspace.dvc("repro")
    assert len(stages_run(output)) == 11
    assert "Latents: encoded 0, reused 5. Texts: encoded 0, reused 6." in output
    latents, texts = workspace.held()
    assert latents == held[0]
    assert (texts - held[1]).total() == 1  # the prompt of `evaluate`, which the project had not reached
    assert "Resuming from step 3 of 6" in output
    assert_same_run(tmp_path / "expected/adamw", workspace.root / "outputs/train", TOLERANCES["adamw"])
    for name, before in tables.items():
        after = read_table(workspace.root / f"data/{name}.parquet", TABLES[name])
        stored = [column for column in before if column != "period"]  # which only a new scan can know
        assert after[stored].to_json() == before[stored].to_json()


def test_release_1s_measures_are_reused_unless_transitions_are_asked_for(tmp_path, capsys):
    project = load_project(tmp_path, {"curate.enabled": True})
    path = add_clip(tmp_path / "data/raw", "a.mp4", 0)
    files = scan(project.sources, project.store, None, 1, [])
    fields = [
        "time",
        "decodes",
        "cut",
        "motion",
        "compared_with",
        "sharpness",
        "highlights",
        "shadows",
        "dark",
        "edge",
        "blend",
        "thumbnail",
    ]
    layout = np.dtype(
        {"names": fields, "formats": ["<f8", "?", "<f4", "<f4", "<u4", "<f4", "u1", "u1", "4u1", "4u1", "4u1", "96u1"]}
    )
    with project.store.measures.writer({}) as writer:
        writer.add(
            digest("measures", 1, files["sha256"][0]), b"\0" + measure(path).frames[fields].astype(layout).tobytes()
        )
    project.store.refresh()
    tables, said = [], []
    for wish in ("auto", True, "auto"):
        settings = project.params.curate.model_copy(update={"drop_transitions": wish})
        tables.append(curate_files(files, settings, 0, Measurer(project.sources, project.store, 1)).to_json())
        output = capsys.readouterr().out
        said.append(("Measured 0 files" in output, "Not searched" in output))
    assert said == [(True, True), (False, False), (True, False)]
    assert len(set(tables)) == 1


@pytest.mark.parametrize(("release", "run"), each_of("runs"))
def test_each_optimizer_resumes_from_its_tables_to_the_same_weights(release, run, tmp_path, capsys):
    workspace = Workspace.at(unpack(release, tmp_path) / "project")
    workspace.set(RELEASES[release]["runs"][run])
    project = Project.load(workspace.root / "params.yaml", workspace.root)
    latents = read_table(workspace.root / "data/latents.parquet", LATENTS)
    train(project, latents, ModelIdentity.read(workspace.root / "data/model.json"), tmp_path / "trained")
    assert "Resuming from step 3 of 6" in capsys.readouterr().out
    assert_same_run(tmp_path / "expected" / run, tmp_path / "trained", TOLERANCES[run])


@pytest.mark.parametrize("release", RELEASES)
def test_its_export_generates_the_same_video(release, tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(release, tmp_path) / "project")
    main(["generate", *RELEASES[release]["generate"], "--model", "../expected/model", "--output", "frames"])
    expected, found = (
        np.array([np.asarray(Image.open(path), int) for path in sorted(folder.iterdir())])
        for folder in (tmp_path / "expected/frames", tmp_path / "project/frames")
    )
    assert found.shape == expected.shape == (5, 32, 48, 3)
    assert np.abs(found - expected).max() <= 1 < expected.std()


def test_no_import_is_relative_since_the_stamps_would_not_follow_it():
    paths = [*REPOSITORY.glob("pipeline_lib/**/*.py"), *REPOSITORY.glob("stages/*.py")]
    relative = [
        f"{path}:{node.lineno}"
        for path in paths
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ImportFrom) and node.level
    ]
    assert paths and relative == []
