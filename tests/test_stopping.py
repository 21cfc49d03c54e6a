"""A stop at an awkward moment still saves, and nothing hangs."""

import multiprocessing
import os
import signal
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch

from pipeline_lib import lifetime
from pipeline_lib.checkpoint.folders import Checkpoints
from pipeline_lib.errors import ReelmillError
from pipeline_lib.parallel.launcher import launch
from pipeline_lib.training import checkpointer
from pipeline_lib.training.trainer import run_steps
from pipeline_lib.training.validation import ValidationSet
from tests.support.footage import add_mixed_footage
from tests.support.projects import SMALL, Workspace, wait_for
from tests.support.training import assert_same_run, on


@contextmanager
def running(work):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipeline_lib.training.run.run_steps", work)
        yield


def stop_while_measuring(worker, job):
    losses = ValidationSet.losses
    if worker.rank == 1:
        ValidationSet.losses = lambda *given, **named: signal.raise_signal(signal.SIGTERM) or losses(*given, **named)
    return run_steps(worker, job)


@pytest.mark.parametrize("plugin", ["ddp", "fsdp2"])
def test_a_stop_cuts_the_held_out_loss_short_and_the_next_start_measures_it(bench, plugin):
    settings = on(plugin, 2) | {"runtime.evaluate_every": 2}
    unbroken, scores = bench.train(settings), bench.scores()
    with running(stop_while_measuring), pytest.raises(KeyboardInterrupt):
        bench.train(settings)
    assert (bench.saved_steps(), bench.scores()) == ([2], {})
    assert_same_run(unbroken, bench.train(settings, fresh=False))
    assert bench.scores() == scores
    assert list(scores) == [2, 4, 6]


def commit_slowly(worker, job):
    commit = checkpointer.commit_checkpoint
    checkpointer.commit_checkpoint = lambda *arguments: time.sleep(1) or commit(*arguments)
    run_steps(worker, job)
    assert Checkpoints(job.run_folder).steps() == [6]


def test_no_rank_leaves_before_the_checkpoint_is_committed(bench):
    """Its node would report that it has gone, and the head would then end the others."""
    with running(commit_slowly):
        bench.train(on("zero1", 2))
    assert bench.saved_steps() == [6]


def ignore_a_stop(worker, launcher_pid):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with worker.process_group():
        worker.all_reduce_sum(torch.ones(1))
        os.kill(launcher_pid, signal.SIGTERM)
        time.sleep(600)


def test_ranks_that_do_not_stop_are_killed(monkeypatch, capfd):
    monkeypatch.setattr(lifetime, "_process", lifetime.Stop())
    monkeypatch.setattr("pipeline_lib.parallel.launcher.SECONDS_TO_SAVE", 1)
    monkeypatch.setattr("pipeline_lib.parallel.launcher._SECONDS_TO_LEAVE", 1)
    with pytest.raises(ReelmillError, match="did not stop in time"):
        launch(ignore_a_stop, [os.getpid()] * 2, [torch.device("cpu")] * 2)
    assert not multiprocessing.active_children()
    assert capfd.readouterr().err.count("Stopping as soon as") == 1


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    settings = {"train.steps": 100_000, "runtime.checkpoint_every": 100_000, "runtime.evaluate_every": None}
    settings |= {"runtime.sample_every": None}
    workspace = Workspace(tmp_path_factory.mktemp("stopping") / "project", SMALL | settings)
    add_mixed_footage(workspace.raw)
    return workspace


def test_a_stage_that_is_still_importing_does_not_outlive_dvc(workspace):
    def importing():
        with suppress(psutil.Error):
            stages = [each for each in psutil.Process(process.pid).children(True) if "stages.train" in each.cmdline()]
            return any("numpy" in mapped.path for each in stages for mapped in each.memory_maps())

    process = workspace.start("dvc", "repro", "train")
    wait_for(importing, process)
    process.kill()
    try:
        assert "train: interrupted" in process.communicate(timeout=60)[0]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert workspace.logged_steps() == 0


def test_a_closed_terminal_saves_though_nothing_can_be_printed(workspace):
    process = workspace.start("env", "--default-signal=HUP", "dvc", "repro", "train")
    wait_for(workspace.logged_steps, process)
    process.stdout.close()
    os.killpg(process.pid, signal.SIGHUP)
    process.wait()
    wait_for(workspace.saved_steps, seconds=60)
    assert workspace.saved_steps() == [workspace.logged_steps()]


def print_into_a_closed_pipe(worker, job):
    reading, writing = os.pipe()
    os.close(reading)
    for number in (1, 2):
        os.dup2(writing, number)
    return run_steps(worker, job)


def test_workers_go_on_when_the_reader_of_their_output_has_gone(bench):
    with running(print_into_a_closed_pipe):
        bench.train(on("ddp", 2))
    assert bench.saved_steps() == [6]
