"""Work for ranks that fails in chosen ways. It imports little, so that it starts quickly."""

import os
import signal
import threading
import time

import torch
import torch.distributed

from pipeline_lib.errors import ReelmillError


def fail_on_the_second_rank(worker, how):
    if (worker.rank, how) == (1, "stopped early"):
        raise KeyboardInterrupt("before the ranks met")
    with worker.process_group():
        if worker.rank == 1:
            if how in ("killed", "node lost"):
                if how == "node lost":
                    os.kill(os.getppid(), signal.SIGKILL)
                os.kill(os.getpid(), signal.SIGKILL)
            if how == "stuck at exit":  # As a process group's teardown can be.
                threading.Thread(target=time.sleep, args=(600,)).start()
            raise (ReelmillError if how != "bug" else ZeroDivisionError)("the real cause")
        if how == "bug":  # Under NCCL the others neither notice nor heed SIGTERM.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(600)
        torch.distributed.all_reduce(torch.ones(1))


def crash_on_zero(number):
    if not number:
        os.kill(os.getpid(), signal.SIGSEGV)
    return number


def report_device(worker, _):
    with worker.process_group():
        ranks = worker.all_reduce_sum(torch.ones(1, device=worker.device)).item()
    return str(worker.device), os.environ["CUDA_VISIBLE_DEVICES"], ranks
