import os
import signal
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed

from pipeline_lib.errors import ReelmillError
from pipeline_lib.lifetime import deferred_stop
from pipeline_lib.parallel.devices import lease
from pipeline_lib.parallel.launcher import launch
from tests.support.failing import fail_on_the_second_rank
from tests.support.projects import wait_for

GPUS = ["gpu-a", "gpu-b", "gpu-c"]
HOLDER = """
import sys
from pathlib import Path
from pipeline_lib.parallel.devices import lease
with lease(sys.argv[2:], 2, 2, Path(sys.argv[1])) as held:
    print(held, flush=True)
    input()
"""


def test_runs_never_hold_the_same_gpu_and_a_killed_one_frees_its_own(tmp_path, capsys):
    command = [sys.executable, "-c", HOLDER, tmp_path, *GPUS]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as other:
        assert other.stdout.readline() == "[0, 1]\n"
        with lease(GPUS, 1, 3, tmp_path) as held:
            assert held == [2]
        threading.Timer(2, other.kill).start()
        with lease(GPUS, 3, 3, tmp_path) as held:
            assert held == [0, 1, 2]
            assert other.wait(10) == -signal.SIGKILL
    assert capsys.readouterr().out.count("Waiting for 3 free GPUs") == 1


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("plain", ReelmillError, "^the real cause$"),
        ("stuck at exit", ReelmillError, "^the real cause$"),
        ("bug", RuntimeError, "ZeroDivisionError: the real cause"),
        ("stopped early", KeyboardInterrupt, "before the ranks met"),
        ("killed", ReelmillError, "rank 1 was ended by SIGKILL"),
    ],
)
def test_the_first_real_error_is_the_one_raised(how, kind, message, monkeypatch):
    monkeypatch.setattr("pipeline_lib.parallel.launcher._SECONDS_TO_LEAVE", 1)
    with pytest.raises(kind, match=message):
        launch(fail_on_the_second_rank, [how] * 2, [torch.device("cpu")] * 2)


def stop_twice(worker, job):
    with deferred_stop() as stop:
        signal.raise_signal(signal.SIGINT)
    signal.raise_signal(signal.SIGTERM)
    return stop.asked


def test_a_late_second_signal_does_not_interrupt_a_worker_that_is_already_stopping():
    try:
        assert launch(stop_twice, [None] * 2, [torch.device("cpu")] * 2) == [True, True]
    except KeyboardInterrupt:
        pytest.fail("the second signal interrupted it")


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two cores of Linux")
def test_openmp_stops_spinning_while_another_process_has_a_core(monkeypatch):
    def has_idle_pool():
        return any(each.name == "idle pool" for each in threading.enumerate())

    def work(_worker, _job):
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                wait_for(has_idle_pool, seconds=60)
            finally:
                neighbour.kill()

    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    try:
        launch(work, [None], [torch.device("cpu")])
    finally:
        os.sched_setaffinity(0, cores)
    assert not has_idle_pool()
