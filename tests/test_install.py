"""`reelmill init`, its presets, and what an installation is made from."""

import re
import shutil
import subprocess
import sys
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pipeline_lib.cli.main import main
from pipeline_lib.cli.presets import PRESETS
from pipeline_lib.cli.template import project_files
from pipeline_lib.config import load_params
from pipeline_lib.config.load import flattened
from pipeline_lib.memory.plan import plan_memory
from pipeline_lib.models.cost import BatchShape
from pipeline_lib.project import Project
from tests.support.footage import add_clip
from tests.support.projects import REPOSITORY, git
from tests.support.published import save_configs


@pytest.mark.parametrize("name", sorted(set(PRESETS) - {"demo"}))
def test_a_preset_is_right_for_its_model_keeps_the_comments_and_fits_its_card(name, tmp_path):
    (path := tmp_path / "params.yaml").write_bytes(project_files(name, None)["params.yaml"])
    values = flattened(load_params(path).model_dump())
    values["train.phases"] = [each.model_dump(exclude_unset=True) for each in load_params(path).train.phases]
    assert PRESETS[name].items() <= values.items()
    written = flattened(yaml.safe_load(path.read_bytes()))  # YAML 1.1
    assert written.pop("data.source") == "data/raw"
    assert written == {key: values[key] for key in written}
    assert len(written) < 45 and values["caption.model"]
    assert bool(re.search("GPUs|plugin|nodes", path.read_text())) == (name == "multi-node")
    (whole := tmp_path / "whole.yaml").write_bytes(project_files(name, None, all_keys=True)["params.yaml"])
    assert load_params(whole) == load_params(path)
    for hub_id in {each for key, each in values.items() if key.startswith("model.") and "/" in str(each)}:
        save_configs(hub_id, tmp_path)
    project = Project.load(path, tmp_path)
    assert ["Community License" in each for each in project.warnings()] == [True] * name.startswith("ltx")
    comments = [re.findall(r"\S +(# .*)", each.read_text()) for each in (whole, REPOSITORY / "params.yaml")]
    assert comments[0] == comments[1]

    params, spec = project.params, project.model.spec
    gib, processes = (79, 16) if name == "multi-node" else (23, 1)
    plan = plan_memory(params, spec, 2, "cuda", gib * 2**30, processes, flops=1e20)
    shapes = [
        BatchShape(row.batch_size, row.frames, *size)
        for row in params.buckets.table
        for size in spec.grid.sizes(row.resolution, params.buckets.aspect_ratios)
    ]
    swapped = plan.placement(shapes).swapped
    for shape in shapes:
        assert plan.footprint.in_training(shape, kept := plan.checkpointing(shape, swapped), swapped) <= plan.room
        assert plan.footprint.on_host(shape, kept, swapped) < {"wan-i2v": 29e9, "wan-2.2-a14b": 41e9}.get(name, 26e9)


@pytest.mark.parametrize("name", ["clips #1: 'all'", "007", "é, [x]"])
def test_the_source_is_found_from_the_new_project_whatever_its_name(name, tmp_path):
    (path := tmp_path / "params.yaml").write_bytes(project_files("wan-1.3b", name)["params.yaml"])
    assert load_params(path).data.source == [name]


@pytest.mark.parametrize("folder", [".", "video/lora"])
def test_init_joins_an_existing_repository_and_leaves_its_files_and_history(folder, tmp_path, monkeypatch):
    (footage := tmp_path / folder / "my [clips]").mkdir(parents=True)
    (footage / "a.mp4").touch()
    (tmp_path / ".gitignore").write_text("*.log")
    for command in (["init"], ["add", ".gitignore"], ["commit", "-m", "Mine"]):
        git(tmp_path, *command)
    monkeypatch.chdir(tmp_path)
    main(["init", folder, "--preset", "wan-1.3b", "--source", f"{folder}/my [clips]"])
    assert load_params(tmp_path / folder / "params.yaml").data.source == ["my [clips]"]
    assert (tmp_path / ".gitignore").read_text().splitlines()[0] == "*.log"
    assert (list(tmp_path.rglob(".git")), git(tmp_path, "log", "--format=%s")) == ([tmp_path / ".git"], "Mine\n")
    assert "??" not in git(tmp_path, "status", "--porcelain")
    assert (tmp_path / folder / ".dvc/config").is_file()


def test_init_says_what_it_found(tmp_path, capsys):
    for seed, name in enumerate(("a.mp4", "more/b.mp4", "c.png")):
        add_clip(tmp_path / "clips", name, seed)
    (tmp_path / "clips/a.txt").unlink()
    main(["init", str(tmp_path / "project"), "--preset", "wan-1.3b", "--source", str(tmp_path / "clips")])
    assert re.search(r"Found 2 videos and 1 image in .*Without a caption: 1.*Qwen", capsys.readouterr().out)


def test_init_overwrites_nothing_and_makes_nothing_of_a_bad_source(tmp_path):
    (tmp_path / "params.yaml").write_text("mine")
    with pytest.raises(SystemExit, match=r"it has params\.yaml, and init overwrites nothing"):
        main(["init", str(tmp_path)])
    with pytest.raises(SystemExit, match="there is no folder or file"):
        main(["init", str(tmp_path / "new"), "--source", "no such footage"])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_init_refuses_a_folder_with_files_that_a_stage_would_delete(tmp_path):
    (tmp_path / "outputs/preview").mkdir(parents=True)
    with pytest.raises(SystemExit, match="it has outputs/preview"):
        main(["init", str(tmp_path)])
    with pytest.raises(SystemExit, match="within the footage's folder"):
        main(["init", str(tmp_path / "outputs/project"), "--source", str(tmp_path / "outputs")])


def test_a_source_named_demo_is_not_the_demo_and_a_failed_commit_is_left_to_the_user(tmp_path, monkeypatch, capsys):
    (tmp_path / "demo").mkdir()
    monkeypatch.setenv("GIT_AUTHOR_DATE", "never")
    main(["init", str(tmp_path), "--source", str(tmp_path / "demo")])
    assert Project.load(tmp_path / "params.yaml", tmp_path).sources == {"./demo": tmp_path / "demo"}
    assert "git commit -m" in capsys.readouterr().out


def test_each_dependency_is_bounded_and_its_pin_is_within_the_bounds():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    pins = (line.split("==") for line in (REPOSITORY / "constraints.txt").read_text().split())
    pinned, extras = {canonicalize_name(name): version for name, version in pins}, project["optional-dependencies"]
    for needed in map(Requirement, project["dependencies"] + extras["tensorboard"] + extras["wandb"]):
        assert {each.operator for each in needed.specifier} == {">=", "<"}, needed
        assert pinned[canonicalize_name(needed.name)] in needed.specifier, needed


@pytest.mark.parametrize("has_environment", [True, False])
def test_make_sets_up_an_environment_only_where_none_works(tmp_path, has_environment):
    """Another Python must not be laid over the one that is there."""
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(REPOSITORY / name, tmp_path)
    if has_environment:
        (python := tmp_path / ".venv/bin/python").parent.mkdir(parents=True)
        python.write_text("#!/bin/sh\n")
        python.chmod(0o755)
    subprocess.run(["make", "setup", "PYTHON=touch made --"], cwd=tmp_path, capture_output=True)
    assert (tmp_path / "made").exists() != has_environment


@pytest.mark.parametrize(("call", "is_tuned"), [("main()", True), ("main(sys.argv[1:])", False)])
def test_the_command_tunes_garbage_collection_but_not_in_another_program(tmp_path, call, is_tuned):
    script = f"""
import atexit, gc, sys
from pipeline_lib.cli.main import main
threshold, frozen = gc.get_threshold(), gc.get_freeze_count()
atexit.register(lambda: print(gc.get_threshold() > threshold, gc.get_freeze_count() > frozen))
{call}
"""
    output = subprocess.check_output([sys.executable, "-c", script, "init", tmp_path / "project"], text=True)
    assert output.splitlines()[-1] == f"{is_tuned} {is_tuned}"
