"""`python -m … STAGE FILE`: run a project's stage within the memory of a 24 GB card, and write its peaks to FILE."""

import runpy
import sys
from pathlib import Path

import torch

from pipeline_lib.fileio import write_json
from pipeline_lib.parallel.devices import count_gpus

LIMIT_GIB = 23  # what such a card has free once CUDA has started


def main(stage: str, peaks_file: str) -> None:
    count_gpus()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, LIMIT_GIB * 2**30 / total), 0)
    runpy.run_module(f"stages.{stage}", run_name="__main__", alter_sys=True)
    peaks = {"allocated": torch.cuda.max_memory_allocated(0), "reserved": torch.cuda.max_memory_reserved(0)}
    write_json(Path(peaks_file), peaks)


if __name__ == "__main__":
    main(*sys.argv[1:])
