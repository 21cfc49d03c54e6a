"""Time the fast and compiled paths beside upstream diffusers in one run, with random weights."""

import os

from pipeline_lib.utils.environment import import_bitsandbytes_offline

os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Its profiler remarks on what it did not see.
import_bitsandbytes_offline()

__all__: list[str] = []
