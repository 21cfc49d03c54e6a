"""A `cuda` device for a CPU build of torch, on which the code for GPUs runs without one. docs/testing.md has its use.

| File | Job |
| --- | --- |
| `device.cpp`, `native.py` | the device itself, and how it is built and loaded |
| `cuda_api.py` | `torch.cuda`, NCCL and the kernels that a CPU build lacks |
| `streams.py` | races between streams, and the host's waits |
| `dry_run.py` | real sizes with nothing computed |
| `allocator.py` | a model of torch's caching allocator |
| `site/` | on `PYTHONPATH` and `PATH`, it gives the device to every process |

It says nothing of speed, cuDNN, real NCCL or Triton's kernels. A result from it is never a GPU result.
"""

import importlib.abc
import importlib.machinery
import os
import sys
from pathlib import Path

GPUS_VARIABLE = "SIMULATED_GPUS"
LOG_VARIABLE = "SIMULATED_GPU_LOG"
_SITE = Path(__file__).parent / "site"


def is_wanted():
    return GPUS_VARIABLE in os.environ


def share_with_children():
    for variable in ("PYTHONPATH", "PATH"):
        os.environ[variable] = os.pathsep.join(filter(None, [str(_SITE), os.environ.get(variable)]))


def install():
    """From now on, importing torch gives it the device. A process that never imports torch pays nothing."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        assert "torch" not in sys.modules, "The simulated GPU must be installed before torch is imported."
        sys.meta_path.insert(0, _Finder())


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name not in ("torch", "bitsandbytes") or not (spec := importlib.machinery.PathFinder.find_spec(name)):
            return None
        spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        from tests.simulated_gpu import native

        native.library()  # Its hooks must be there before torch asks for them.
        if self.name == "torch":
            super().exec_module(module)
            from tests.simulated_gpu import cuda_api

            cuda_api.install(int(os.environ[GPUS_VARIABLE]))
        else:
            importlib.import_module("torch")  # which imports cuda_api, and so must come before it
            from tests.simulated_gpu import cuda_api

            with cuda_api.cpu_kernels_for(self.name):
                super().exec_module(module)
