"""Two nodes, as two real torchrun agents on loopback. Shell scripts stand in for ssh and Slurm's commands."""

import os
import re
import signal

import pandas as pd
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline_lib.config.schema import Runtime
from pipeline_lib.errors import ReelmillError
from pipeline_lib.extraction.extract import extract
from pipeline_lib.parallel.cluster.head import place
from pipeline_lib.parallel.launcher import claim_workers
from pipeline_lib.project import Project
from pipeline_lib.store import Store
from pipeline_lib.training.run import train
from tests.support.failing import fail_on_the_second_rank
from tests.support.footage import add_mixed_footage
from tests.support.projects import REPOSITORY, SMALL, Workspace, planned_samples, wait_for
from tests.support.training import STEADY, assert_same_run

STAND_INS = {
    # As on another machine, the command starts in another folder and without this one's variables.
    "ssh": """
        while [[ $1 == -* ]]; do shift; done
        [[ $1 == second-node ]] || { echo "ssh: Could not resolve hostname $1" >&2; exit 255; }
        cd / && exec env -i PATH=/usr/bin:/bin HOME="$HOME" sh -c "$2"
    """,
    "srun": """
        while [[ $1 == -* ]]; do shift; done
        exec 3>&1
        exec tee --output-error=warn >(SLURM_PROCID=0 "$@" >&3) >(SLURM_PROCID=1 "$@" >&3) >/dev/null 2>&1
    """,
    "sbatch": """
        for each; do [[ -f $each ]] && script=$each; done
        echo "$@" $(grep '^#SBATCH.*gpus' "$script") >>submitted
        echo '41;a-cluster'
    """,
    "scontrol": 'echo "scontrol $*"',
}


@pytest.fixture(autouse=True)
def stand_ins(tmp_path, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    for name, script in STAND_INS.items():
        (folder / name).write_text(f"#!/bin/bash\n{script}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(REPOSITORY)


def running_from(folder):
    return [each for each in psutil.process_iter(["cmdline"]) if f"{folder}/" in " ".join(each.info["cmdline"] or [])]


def test_two_nodes_extract_and_train_over_ssh_then_under_slurm_to_the_result_of_one_process(tmp_path, monkeypatch):
    settings = SMALL | {"train.steps": 100_000, "train.optimizer.lr": 1e-4, "runtime.checkpoint_every": 100_000}
    settings["runtime.sample_every"] = None  # Or the endless run would encode a prompt that the short one never needs.
    workspace = Workspace(tmp_path / "a project's folder", settings | STEADY)
    add_mixed_footage(workspace.raw)
    alone = workspace.copy(tmp_path / "alone")

    def stopped(process, send):
        """The output, and the step that was saved."""
        before = workspace.logged_steps()
        wait_for(lambda: workspace.logged_steps() > before + 1, process)
        send(process.pid)
        output = process.communicate(timeout=120)[0]
        wait_for(lambda: not running_from(workspace.root), seconds=60)
        assert "Traceback" not in output, output
        assert "On 2 CPU processes on 2 nodes" in output
        assert workspace.saved_steps() == [*filter(None, [before]), workspace.logged_steps()]
        return output

    workspace.set({"runtime.nodes": ["localhost", "second-node"]})
    output = stopped(workspace.start("dvc", "repro", "train"), lambda pid: os.kill(pid, signal.SIGTERM))
    assert "texts on 2 CPU processes on 2 nodes" in output
    assert len(list(workspace.root.glob("data/store/latents/*.pack"))) == 2

    workspace.set({"runtime.nodes": "auto", "runtime.plugin": "fsdp2"})
    job = workspace.start("env", "SLURM_JOB_NUM_NODES=2", "SLURM_JOB_ID=7", "bash", "slurm.sbatch", "train")
    output = stopped(job, lambda pid: os.kill(pid, signal.SIGUSR1))
    assert output.endswith("scontrol requeue 7\n")
    assert "outputs/train" not in (workspace.root / ".dvc/tmp/rwlock").read_text()
    assert f"Saved step {workspace.logged_steps()}\n" in output

    for each in (workspace, alone):
        each.set({"train.steps": workspace.saved_steps()[-1]})
    assert "scontrol" not in workspace.run("bash", "slurm.sbatch", "train")
    project = Project.load(alone.root / "params.yaml", alone.root)
    train(project, *extract(project, planned_samples(project)), alone.root / "outputs/train")
    assert workspace.held() == alone.held()
    assert_same_run(workspace.root / "outputs/train", alone.root / "outputs/train", 1e-4)
    assert pd.read_csv(workspace.root / "outputs/train/log.csv").step.is_unique
    assert [path.name for path in workspace.root.glob("data/store/launches/*")] == [".gitignore"]


def test_submit_curates_in_a_job_without_gpus_which_the_other_waits_for(tmp_path):
    workspace = Workspace(tmp_path / "project")
    workspace.run("env", "CPU_OPTIONS=-p cpu", "bash", "slurm.sbatch", "submit", "--nodes=8")
    curation, training = (workspace.root / "submitted").read_text().splitlines()
    assert re.fullmatch(r"--parsable --nodes=1 -p cpu \S+ curate", curation)
    assert (
        training == "--dependency=afterok:41 --kill-on-invalid-dep=yes --nodes=8 slurm.sbatch #SBATCH --gpus-per-node=8"
    )


def test_a_job_that_fails_is_not_requeued(tmp_path):
    workspace = Workspace(tmp_path / "project", {"train.stpes": 1})
    assert "scontrol" not in workspace.run("bash", "slurm.sbatch", fails=True)


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("plain", ReelmillError, "^the real cause$"),
        ("bug", RuntimeError, "ZeroDivisionError: the real cause"),
        ("killed", ReelmillError, "rank 1 was ended by SIGKILL"),
        ("node lost", ReelmillError, r"node 1 \(.*\) was lost"),
    ],
)
def test_when_one_node_fails_all_end_and_its_error_is_the_one_raised(tmp_path, how, kind, message):
    runtime = Runtime(nodes=["localhost", "second-node"])
    with pytest.raises(kind, match=message), claim_workers(runtime, Store(tmp_path), most=2) as team:
        team.run(fail_on_the_second_rank, [how] * 2)
    assert not running_from(tmp_path)


def test_a_node_that_cannot_be_reached_is_named(tmp_path):
    runtime = Runtime(nodes=["localhost", "no-such-node"])
    message = r"no-such-node \(runtime.nodes\) could not start"
    with pytest.raises(ReelmillError, match=message), claim_workers(runtime, Store(tmp_path), most=2):
        pass
    assert not running_from(tmp_path)


@given(st.lists(st.integers(1, 8), min_size=1, max_size=5) | st.just([0] * 3), st.integers(1, 12), st.integers(1, 4))
def test_ranks_are_placed_on_every_gpu_that_can_be_used(gpus, groups, sp_size):
    machines = [(f"host-{number}", each) for number, each in enumerate(gpus)]
    if 0 < sum(gpus) < sp_size:
        with pytest.raises(ReelmillError, match=r"runtime\.sp_size"):
            place(machines, "auto", groups * sp_size, sp_size)
        return
    counts = place(machines, "auto", groups * sp_size, sp_size)
    assert sum(counts) == sp_size * max(1, min(groups, (sum(gpus) or len(gpus)) // sp_size))
    assert all(count <= (room or count) for count, room in zip(counts, gpus, strict=True))
    assert sorted(map(bool, counts), reverse=True) == list(map(bool, counts))
    if all(gpus) and not any(each % sp_size for each in gpus):
        assert not any(count % sp_size for count in counts)
