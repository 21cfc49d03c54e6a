"""The docs' snippets and commands run, their links lead somewhere, and the reference is up to date."""

import importlib
import os
import pkgutil
import re
import shlex
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from ruamel.yaml import YAML

import pipeline_lib
from pipeline_lib.cli import main as cli
from pipeline_lib.config import Params, load_params
from pipeline_lib.tables import LATENTS, write_table
from tests.support.docs import PAGES, blocks, commands
from tests.support.footage import add_clip
from tests.support.projects import REPOSITORY, set_params
from tests.support.reference import reference
from tests.support.training import LORA

COMMANDS = list(dict.fromkeys(command for page in PAGES for command in commands(page)))
# test_dvc_experiments.py runs these.
UNDER_DVC = {*commands("docs/training.md")[:5], *commands("docs/store.md"), "dvc repro", "dvc repro caption"}
UNDER_DVC |= {"reelmill status"}
# These install, or need a cluster or a browser. Slurm's script and Ray have tests of their own.
NOT_RUN = ("make ", "python -m pip ", "python3 -m venv ", "source ", "cd ", "sbatch ", "tensorboard ")
NOT_RUN += ("bash slurm.sbatch ", "ray start ")


def test_the_reference_is_what_the_schema_gives():
    assert (REPOSITORY / "docs/params.md").read_text() == reference(), "Run python -m tests.support.reference"


def test_the_params_in_the_docs_are_valid(tmp_path):
    examples = [block for page in PAGES for block in blocks(page, "yaml")]
    assert len(examples) >= 4
    for example in examples:
        (tmp_path / "params.yaml").write_text(example)
        assert load_params(tmp_path / "params.yaml") != Params()


def test_the_library_examples_run():
    names = {}
    for example in blocks("docs/library.md", "python"):
        exec(example, names)
    assert names["result"].updated
    assert names["state"]["offset"] > 0
    assert len(names["mask"].generated) == 21


def test_the_public_names_are_those_in_the_docs():
    packages = [each.name for each in pkgutil.walk_packages(pipeline_lib.__path__, "pipeline_lib.") if each.ispkg]
    public = {f"{name}.{each}" for name in packages for each in importlib.import_module(name).__all__}
    listed = re.findall(r"^\| `(pipeline_lib\.[\w.]+)", (REPOSITORY / "docs/library.md").read_text(), re.MULTILINE)
    assert public | {"pipeline_lib.errors.ReelmillError"} == set(listed)


@pytest.mark.parametrize("page", [*PAGES, REPOSITORY / "params.yaml"], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    links = re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)" if page.suffix == ".md" else r"(docs/[\w-]+\.md)()", page.read_text()
    )
    for name, anchor in links:
        target = page.parent / (name or page.name)
        assert target.exists(), name
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.fixture(scope="module")
def project(bench, tmp_path_factory):
    """As `dvc repro` leaves one, with the files that the examples name."""
    own = bench.copy(tmp_path_factory.mktemp("docs") / "project")
    settings = LORA | {"runtime.evaluate_every": 3, "buckets.table": [{"resolution": 32, "frames": 9}]}
    own.latents = own.extract(settings)
    (own.root / "outputs").mkdir()
    own.export(settings, own.train(settings)).rename(own.root / "outputs/model")
    write_table(own.root / "data/latents.parquet", own.latents, LATENTS)
    own.identity.write(own.root / "data/model.json")
    add_clip(own.root, "cat.mp4", 0, frames=9)
    for name in ("cat", "landed"):
        add_clip(own.root, f"{name}.png", 0).rename(own.root / f"{name}.jpg")
    subprocess.run(["git", "init", "--quiet", own.root], check=True)
    return own


@pytest.mark.parametrize("command", [each for each in COMMANDS if not each.startswith(NOT_RUN)])
def test_a_command_works(command, request, monkeypatch, tmp_path):
    program, *arguments = shlex.split(command)
    if program == "dvc":
        changes = [each.split("=") for flag, each in pairwise(arguments) if flag == "-S"]
        assert command in UNDER_DVC or changes
        settings = {key: YAML(typ="safe").load(value.partition(",")[0]) for key, value in changes}
        assert (load_params(set_params(tmp_path / "params.yaml", settings)) != Params()) == bool(changes)
        return
    assert program == "reelmill"
    if (
        arguments[0] in ("bench", "review", "clips", "continue")
        or any(each in command for each in ("s3://", "--control"))
        or command in UNDER_DVC
    ):  # Each of these commands has tests of its own.
        assert cli._parser().parse_args(arguments).command == arguments[0]
        return
    own = request.getfixturevalue("project")
    monkeypatch.chdir(tmp_path if arguments[0] == "init" else own.root)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    stand_ins = {"RUN": own.checkpoints()[-1].parent.name, "1000": "3", "~/clips": own.root / "data/raw"}
    stand_ins["Wan-AI/Wan2.1-T2V-1.3B-Diffusers"] = own.model
    with torch.compiler.set_stance("force_eager"):
        cli.main([str(stand_ins.get(each, each)) for each in arguments])
