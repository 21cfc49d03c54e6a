"""What torchrun starts on each device."""

import json
import os
import signal
import sys
from pathlib import Path

from pipeline_lib.console import quiet_libraries
from pipeline_lib.lifetime import stop_with
from pipeline_lib.utils.environment import tune_garbage_collection


def main(folder: str, agent_pid: str, gpu_indexes: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Until there is work to save, a stop needs no traceback.
    stop_with(int(agent_pid))
    quiet_libraries()
    tune_garbage_collection()

    import torch

    from pipeline_lib.parallel.job_dir import JobDir
    from pipeline_lib.parallel.worker import Worker

    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    rank, world_size, local_rank, local_world_size = (int(os.environ[name]) for name in names)
    gpus = json.loads(gpu_indexes)
    device = torch.device("cuda", gpus[local_rank]) if gpus else torch.device("cpu")
    JobDir(Path(folder)).run_worker(Worker(rank, world_size, device, "env://", local_world_size))


if __name__ == "__main__":
    main(*sys.argv[1:])
