"""Experiments, stops and resumes under real DVC."""

import json
import os
import signal

import pandas as pd
import psutil
import pytest

from tests.support.footage import add_mixed_footage
from tests.support.projects import SMALL, Workspace, stages_run, wait_for


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("experiments") / "project", SMALL)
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


def test_editing_the_runtime_reruns_nothing(workspace):
    workspace.set(
        {"runtime.processes": 2, "runtime.plugin": "ddp", "runtime.checkpoint_every": 1, "runtime.tuned": False}
    )
    assert stages_run(workspace.dvc("repro")) == {"prepare", "scan", "extract"}


def test_a_single_stage_is_not_called_up_to_date_after_an_edit(workspace):
    workspace.set({"train.optimizer.lr": 0.5})
    assert "train changed after `prepare` ran" in workspace.dvc("repro", "-s", "train", fails=True)


def test_editing_a_prompt_retrains_nothing(workspace):
    workspace.set({"evaluate.prompts": ["another", "a first prompt"], "evaluate.samples_per_prompt": 1})
    assert stages_run(workspace.dvc("repro")) == {"prepare", "scan", "extract", "evaluate", "report"}
    assert len(list(workspace.root.glob("outputs/eval/samples/*"))) == 4


def test_a_new_learning_rate_reruns_training_and_encodes_nothing(workspace):
    held = workspace.held()
    output = workspace.dvc("exp", "run", "-S", "train.optimizer.lr=1e-05")
    assert stages_run(output) == {"prepare", "scan", "extract", "train", "evaluate", "export", "report"}
    assert workspace.held() == held
    assert list(experiments(workspace)) == [1e-5]
    changes = json.loads(workspace.dvc("metrics", "diff", "--json"))["outputs/metrics.json"]
    assert set(changes) == {"val_loss", "train_loss"}
    assert changes["val_loss"]["diff"] > 0
    assert "train.optimizer.lr" in workspace.dvc("params", "diff")
    plots = json.loads(workspace.dvc("plots", "diff", "--json", "-o", "dvc_plots"))
    assert not plots.get("errors")
    assert {"Training loss", "Held-out loss by noise level", "outputs/eval/samples.gif"} <= set(plots["data"])
    assert '"prepare" -> "scan"' in workspace.dvc("dag", "--dot")
    assert "data/raw/short" not in workspace.run("git", "log", "--all", "--name-only")


def test_temporary_and_queued_experiments_share_the_store_and_run_side_by_side(workspace):
    held = workspace.held()
    workspace.dvc("exp", "run", "--temp", "-S", "train.optimizer.lr=0.002")
    workspace.dvc("exp", "run", "--queue", "-S", "train.optimizer.lr=0.003,0.004", "-S", "runtime.processes=2")
    workspace.dvc("exp", "run", "--run-all", "--jobs", "2")
    found = experiments(workspace)
    assert sorted(found) == [0.002, 0.003, 0.004]
    assert len({metrics["val_loss"] for metrics in found.values()}) == 3
    assert workspace.held() == held
    assert len(list(workspace.root.glob("data/store/runs/*/step-*"))) == 4
    assert len(list(workspace.root.glob("data/store/runs/*/logs/rank-1.log"))) == 2


def test_a_run_that_is_killed_and_interrupted_ends_as_an_unbroken_one(workspace):
    steps, log = 150, workspace.root / "outputs/train/log.csv"
    workspace.set(
        {"train.steps": steps, "train.optimizer.lr": 5e-4, "runtime.checkpoint_every": 7, "runtime.processes": 2}
    )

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
    assert f"Resuming from step {last} " in workspace.dvc("repro", "train")
    assert pd.read_csv(log).step.tolist() == list(range(1, steps + 1))

    broken = workspace.trained_files()
    workspace.set({"train.run_tag": "unbroken", "runtime.checkpoint_every": 1000})
    assert "Resuming" not in workspace.dvc("repro", "train")
    assert workspace.trained_files() == broken
