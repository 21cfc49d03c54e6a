"""Everything in examples/ runs, as its user would run it."""

import ast
import importlib
import os
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from pipeline_lib.config import ParamsError
from pipeline_lib.errors import ReelmillError
from pipeline_lib.extraction.cache_keys import CacheKeys
from pipeline_lib.extraction.extract import extract
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.tables import LATENTS, write_table
from pipeline_lib.training.run_key import RunKey
from tests.support.footage import add_mixed_footage
from tests.support.projects import REPOSITORY, SMALL, Workspace, load_project, planned_samples, stages_run
from tests.support.training import Bench, assert_same_run, on

EXAMPLES = REPOSITORY / "examples"
TINY_DIT = {"model.name": "tiny_dit", "train.masks.image_head": 0.4, "train.optimizer.lr": 0.01}


def test_they_import_public_names_alone():
    imports = [
        node
        for path in EXAMPLES.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("pipeline_lib")
    ]
    assert imports
    for node in imports:
        assert {each.name for each in node.names} <= set(importlib.import_module(node.module).__all__)
    assert not [path for path in REPOSITORY.glob("pipeline_lib/**/*.py") if "tiny_dit" in path.read_text("utf-8")]


def run_script(processes, plugin, output, *options):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(processes)] if processes else []
    command = [sys.executable, *launcher, EXAMPLES / "own_training_script.py", "--plugin", plugin, "--output", output]
    done = subprocess.run([*command, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    losses = [float(line.split()[3].rstrip(",")) for line in done.stdout.splitlines() if line.startswith("step")]
    return torch.load(output / "weights.pt"), losses


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run_script(0, "single", tmp_path_factory.mktemp("alone"))


def test_the_script_ends_as_one_process_does_though_it_resumes_under_each_plugin_in_turn(alone, tmp_path):
    """An epoch has four steps, so it stops both within one and at the end of one."""
    losses = []
    for plugin, steps in [("ddp", 1), ("fsdp2", 4), ("zero1", 6), ("zero2", 9), ("fsdp2-seq", 12)]:
        weights, more = run_script(2, plugin, tmp_path, "--steps", str(steps))
        losses += more
    assert_close((weights, losses), alone, atol=1e-4, rtol=0)
    assert sum(losses[-4:]) < 0.9 * sum(losses[:4])


def test_the_script_trains_on_a_projects_latents(bench, tmp_path):
    own = bench.copy(tmp_path / "project")
    own.project({})
    write_table(own.root / "data/latents.parquet", own.latents, LATENTS)
    own.identity.write(own.root / "data/model.json")
    weights, losses = run_script(0, "single", tmp_path, "--project", own.root, "--steps", "3")
    assert (weights["raw"]["head.bias"].shape, len(losses)) == ((16,), 3)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed") / "site-packages"
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", folder]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, EXAMPLES / "tiny_dit"], check=True)
    return folder


@pytest.fixture
def installed(site, tmp_path, monkeypatch):
    """A copy that a test may edit, for this process and its children."""
    folder = shutil.copytree(site, tmp_path / "site-packages")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])))
    yield folder
    for name in [name for name in sys.modules if name.partition(".")[0] == "tiny_dit"]:
        del sys.modules[name]


def test_the_family_and_the_loss_go_through_the_whole_graph_and_dvc_sweeps_custom(installed, tmp_path):
    settings = {"train.loss": "custom_loss:pseudo_huber", "custom.delta": 0.5, "train.steps": 30}
    workspace = Workspace(tmp_path / "project", SMALL | TINY_DIT | settings)
    add_mixed_footage(workspace.raw)
    shutil.copy(EXAMPLES / "custom_loss.py", workspace.root)
    assert len(stages_run(workspace.dvc("repro"))) == 12
    summary = workspace.json("outputs/eval/summary.json")
    assert summary["val_loss"] < 0.95 * summary["base_loss"]
    assert workspace.json("outputs/model/verified.json")["error"] < 1e-5
    workspace.run("reelmill", "generate", "a cat", "--steps", "2", "--output", "cat.mp4")
    assert (workspace.root / "cat.mp4").stat().st_size

    # An experiment in a temporary copy takes the code that it was queued with.
    workspace.commit()
    workspace.dvc("exp", "run", "--queue", "-S", "custom.delta=0.01", "train")
    (workspace.root / "custom_loss.py").write_text("def pseudo_huber(model, batch, custom): raise ValueError\n")
    workspace.dvc("exp", "run", "--run-all")
    logs = workspace.root.glob("data/store/runs/*/step-000000030/log.csv")
    smaller, larger = sorted(pd.read_csv(each).loss[0] for each in logs)
    assert smaller < 0.1 * larger


@pytest.fixture
def dit(installed, tmp_path):
    add_mixed_footage(tmp_path / "project/data/raw")
    project = load_project(tmp_path / "project", TINY_DIT)
    return Bench(project.root, "tiny_dit", *extract(project, planned_samples(project)), TINY_DIT)


def test_the_family_trains_the_same_sharded_with_its_sequences_split_and_its_activations_offloaded(dit):
    frugal = {"runtime.offload_activations": True, "runtime.max_batch": 1, "runtime.evaluate_every": 3}
    assert_same_run(dit.train({}), dit.train(on("fsdp2", 2, 2) | frugal), 1e-4)
    with pytest.raises(ParamsError, match=r"train\.method: .* the family tiny_dit has none"):
        dit.project({"train.method": "lora"})
    with pytest.raises(ParamsError, match="Nearest valid: tiny_dit"):
        dit.project({"model.name": "tiny_dot"})


def edit(installed, name, old, new):
    path = installed / "tiny_dit" / name
    path.write_text(path.read_text().replace(old, new))
    shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)
    sys.modules.pop(f"tiny_dit.{path.stem}", None)


def edited(dit, installed, old, new):
    edit(installed, "model.py", old, new)
    project = dit.project({})
    dit.latents, dit.identity = extract(project, planned_samples(project))
    return dit


def test_a_family_with_dropout_resumes_exactly(dit, installed, tmp_path):
    dit = edited(dit, installed, "nn.GELU()", "nn.Dropout(0.5)")
    unbroken = dit.copy(tmp_path / "other").train({"train.steps": 4})
    dit.train({"train.steps": 2})
    torch.rand(3)
    assert_same_run(unbroken, dit.train({"train.steps": 4}), 0)


def test_a_family_whose_buffers_learn_is_refused(dit, installed):
    norm = "nn.Flatten(0, 1), nn.BatchNorm1d(ffn_dim)"
    edit(installed, "model.py", "x + self.ffn(x)", "x + self.ffn(x).view_as(x)")
    with pytest.raises(ReelmillError, match=r"buffer blocks\.0\.ffn\.3\.running_mean changes in training"):
        edited(dit, installed, "nn.GELU()", norm).train({})


def test_every_component_of_a_family_is_in_a_key(dit):
    project = dit.project({})

    def keys(**more):
        identity = ModelIdentity(dit.identity.family, dit.identity.digests | more)
        caption = CacheKeys(project.params, project.model.spec, identity).of_caption("a cat")
        return caption, RunKey.of(project, dit.latents, identity).key

    assert keys(text_encoder_2="a")[0] != keys(text_encoder_2="b")[0]
    assert keys(connectors="a")[0] == keys(connectors="b")[0]
    assert keys(connectors="a")[1] != keys(connectors="b")[1]


def test_an_edit_to_the_family_trains_again_and_encodes_only_what_it_may_have_changed(dit, installed):
    def keys(settings):
        project = dit.project(settings)
        latents, identity = extract(project, planned_samples(project))
        return latents.latent_key[0], latents.text_keys[0][0], RunKey.of(project, latents, identity).key

    def changes(before, after):
        return [one != other for one, other in zip(before, after, strict=True)]

    first = keys({})
    assert changes(first, keys({"model.name": "scratch"})) == [False, True, True]
    edit(installed, "model.py", "nn.GELU()", "nn.ReLU()")
    assert changes(first, keys({})) == [False, False, True]
    edit(installed, "spec.py", 'text_version = "1"', 'text_version = ""')
    unversioned = keys({})
    edit(installed, "model.py", "nn.ReLU()", "nn.GELU()")
    assert changes(unversioned, keys({})) == [False, True, True]
