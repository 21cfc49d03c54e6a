"""Experiments, stops and resumes under real DVC."""

import json
import os
import re
import shutil
import signal

import pandas as pd
import psutil
import pytest

from tests.support.docs import commands
from tests.support.footage import add_clip, add_mixed_footage
from tests.support.projects import SMALL, Workspace, stages_run, wait_for


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("experiments") / "project", SMALL | {"runtime.evaluate_every": 3})
    add_mixed_footage(workspace.raw)
    workspace.dvc("repro")
    workspace.commit()
    return workspace


@pytest.fixture
def workspace(baseline, tmp_path):
    return baseline.copy(tmp_path / "project")


def experiments(workspace):
    """Each one's learning rate and metrics."""
    [_, head] = json.loads(workspace.dvc("exp", "show", "--json"))
    found = [each["revs"][0]["data"] for each in head["experiments"]]
    return {
        data["params"]["params.yaml"]["data"]["train"]["optimizer"]["lr"]: data["metrics"]["outputs/metrics.json"][
            "data"
        ]
        for data in found
    }


def foretold(workspace):
    """What `reelmill status` says, the stages that it is sure will run, and those that may."""
    said = workspace.run("reelmill", "status")
    stages = dict(line.split(maxsplit=1) for line in said.partition("Stages:\n")[2].splitlines())
    assert len(stages) == 12
    may = {name for name, what in stages.items() if what.startswith("runs if")}
    return said, {name for name, what in stages.items() if what.startswith("runs")} - may, may


def alarms(workspace):
    status = json.loads(workspace.dvc("status", "--json"))
    return {stage: found for stage, found in status.items() if found != ["always changed"]}


def follow(workspace, which, remote):
    for command in commands("docs/store.md"):
        if re.search(which, command):
            workspace.run("bash", "-c", command.replace("s3://bucket", str(remote)))


def test_editing_the_runtime_reruns_nothing(workspace):
    workspace.set(
        {"runtime.processes": 2, "runtime.plugin": "ddp", "runtime.checkpoint_every": 1, "runtime.tuned": False}
    )
    assert alarms(workspace) == {
        "prepare": [{"changed deps": {"params.yaml": {"runtime": "modified"}}}, "always changed"]
    }
    said, sure, may = foretold(workspace)
    assert "Encoding: nothing.\nTraining: up to date." in said
    assert stages_run(workspace.dvc("repro")) == {"prepare", "scan", "extract"} == sure | may
    assert not alarms(workspace)


def test_a_single_stage_is_not_called_up_to_date_after_an_edit(workspace):
    workspace.set({"train.optimizer.lr": 0.5})
    assert "would restart at step 0 of 6, because of train.optimizer.lr (0.001 → 0.5)" in foretold(workspace)[0]
    assert "train changed after `prepare` ran" in workspace.dvc("repro", "-s", "train", fails=True)


def test_editing_a_prompt_retrains_nothing(workspace):
    workspace.set({"evaluate.prompts": ["another", "a first prompt"], "evaluate.samples_per_prompt": 1})
    workspace.set({"evaluate.loss_timesteps": 3})
    said, sure, may = foretold(workspace)
    assert "evaluate.prompts" in said and may == {"report"}
    assert stages_run(workspace.dvc("repro")) == {"prepare", "scan", "extract", "evaluate", "report"} == sure | may
    assert len(list(workspace.root.glob("outputs/eval/samples/*"))) == 4
    assert "val_set" in json.loads(workspace.dvc("metrics", "diff", "--json"))["outputs/metrics.json"]

    workspace.run("git", "checkout", ".")
    workspace.dvc("checkout")
    assert not alarms(workspace)


def test_an_experiment_that_stops_early_has_its_own_figures(workspace):
    workspace.dvc("exp", "run", "-S", "curate.enabled=true", "-S", "curate.min_motion=0.9", "curate")
    kept = workspace.table("clips")["kept"]
    assert not kept.all()
    [_, head] = json.loads(workspace.dvc("exp", "show", "--json"))
    before, own = (each["data"]["metrics"] for each in (head, head["experiments"][0]["revs"][0]))
    assert before["outputs/metrics/curate.json"]["data"] == {"curate": {"clips": 11, "dropped": 0}}
    assert own["outputs/metrics/curate.json"]["data"] == {"curate": {"clips": kept.sum(), "dropped": (~kept).sum()}}
    headline = before["outputs/metrics.json"]["data"]
    assert before["outputs/metrics/train.json"]["data"]["train"]["loss"] == headline["train_loss"]
    assert before["outputs/metrics/evaluate.json"]["data"]["evaluate"]["loss"] == headline["val_loss"]


def test_the_documented_experiments_encode_nothing_compare_and_survive_pruning(workspace):
    held, (first, *queued, show, plots) = workspace.held(), commands("docs/training.md")[:5]
    output = workspace.run("bash", "-c", first)
    assert stages_run(output) == {"prepare", "scan", "extract", "train", "evaluate", "export", "report"}
    changes = json.loads(workspace.dvc("metrics", "diff", "--json"))["outputs/metrics.json"]
    assert set(changes) == {"val_loss", "train_loss"}
    assert changes["val_loss"]["diff"] > 0
    for command in queued:
        workspace.run("bash", "-c", command)
    found = experiments(workspace)
    assert len(found) == len({metrics["val_loss"] for metrics in found.values()}) == 3
    assert workspace.held() == held
    assert "val_loss" in workspace.run("bash", "-c", show)
    drawn = json.loads(workspace.run("bash", "-c", f"{plots} --json -o dvc_plots"))
    assert not drawn.get("errors")
    for plot in ("Training loss", "Validation loss"):
        assert len({row["rev"] for row in drawn["data"][plot][0]["content"]["data"]["values"]}) >= 3
    assert len(drawn["data"]["outputs/eval/samples.gif"]) >= 3
    assert "data/raw/short" not in workspace.run("git", "log", "--all", "--name-only")

    def runs_after_pruning():
        workspace.run("reelmill", "store", "prune", "--delete", "--runs")
        return len({each.parent for each in workspace.root.glob("data/store/runs/*/step-*")})

    assert runs_after_pruning() == 4
    workspace.dvc("exp", "remove", "--all-commits")
    assert runs_after_pruning() == 2  # the commit's, and the workspace's
    assert workspace.held()[0] == held[0]


def test_a_teammate_who_pulls_as_documented_encodes_and_trains_nothing(workspace, tmp_path):
    follow(workspace, "dvc add|remote add| push", tmp_path / "remote")
    workspace.commit()
    workspace.run("git", "clone", ".", tmp_path / "clone")
    clone = Workspace.at(tmp_path / "clone")
    follow(clone, " pull", tmp_path / "remote")
    assert {each.name for each in clone.raw.iterdir()} == {each.name for each in workspace.raw.iterdir()}
    assert not alarms(clone)
    assert clone.trained_files() == workspace.trained_files()
    assert clone.held()[0] == workspace.held()[0]
    output = clone.dvc("repro")
    assert stages_run(output) == {"prepare", "scan", "extract"}
    assert "Latents: encoded 0," in output and "Texts: encoded 0," in output
    assert "differ" not in output


def test_an_old_commit_retrains_as_documented_and_a_plain_run_names_the_footage_that_differs(workspace, tmp_path):
    follow(workspace, "remote add| push", tmp_path / "remote")
    workspace.commit()
    for name in ("retrained", "plain"):
        workspace.run("git", "clone", ".", tmp_path / name)

    clone = Workspace.at(tmp_path / "retrained")  # It has no footage at all.
    follow(clone, " pull", tmp_path / "remote")
    shutil.rmtree(clone.root / "outputs/train")
    follow(clone, "dvc repro", tmp_path / "remote")
    assert clone.saved_steps()[-1] == 6
    assert clone.trained_files() == workspace.trained_files()
    assert "outputs/train/weights" not in clone.dvc("diff")
    assert "there is no folder or file" in clone.dvc("repro", fails=True)

    clone = Workspace.at(tmp_path / "plain")  # It has not pulled, so the lock's table comes from the remote.
    shutil.copytree(workspace.raw, clone.raw)
    (clone.raw / "short-0.mp4").unlink()
    add_clip(clone.raw, "new.mp4", 100)
    assert "in dvc.lock: 1 gone, 1 new\n  short-0.mp4: gone\n  new.mp4: new\n" in clone.dvc("repro", "scan")


@pytest.mark.exhaustive
def test_a_run_that_is_killed_and_interrupted_ends_as_an_unbroken_one(workspace):
    steps, log = 150, workspace.root / "outputs/train/log.csv"
    workspace.set({"train.steps": steps, "train.optimizer.lr": 5e-4, "runtime.evaluate_every": None})
    workspace.set({"runtime.checkpoint_every": 7, "runtime.processes": 2})

    logged = workspace.logged_steps

    def stop_past(step, send):
        process = workspace.start("dvc", "repro", "train")
        wait_for(lambda: logged() > step, process)
        family = psutil.Process(process.pid).children(recursive=True)
        send(process.pid)
        output = process.communicate(timeout=120)[0]  # It ends when the last process lets go of the pipe.
        assert process.returncode != 0
        assert "Traceback" not in output, output
        assert len(family) > 2
        return output

    stop_past(20, lambda pid: os.killpg(pid, signal.SIGKILL))
    # Ctrl-C reaches every process; DVC passes on no signal that it gets alone. test_cluster.py sends it SIGTERM.
    for send in (lambda pid: os.killpg(pid, signal.SIGINT), lambda pid: os.kill(pid, signal.SIGKILL)):
        output = stop_past(logged() + 10, send)
        assert "Resuming from step" in output
        assert f"Saved step {logged()}\n" in output
    last = logged()
    assert re.search(rf"would resume the run \w+ from step {last} of {steps}", foretold(workspace)[0])
    assert f"Resuming from step {last} " in workspace.dvc("repro", "train")
    assert pd.read_csv(log).step.tolist() == list(range(1, steps + 1))

    broken = workspace.trained_files()
    workspace.set({"train.run_tag": "unbroken", "runtime.checkpoint_every": 1000})
    assert "Resuming" not in workspace.dvc("repro", "train")
    assert workspace.trained_files() == broken
