"""One script per stage of dvc.yaml: read params, call the library, write outputs."""

import atexit
import gc

from pipeline_lib.console import quiet_libraries
from pipeline_lib.lifetime import starter_pid

# Here, because both must come before a script's own imports.
quiet_libraries()
gc.set_threshold(50_000)  # The default spends over a second on the objects that importing torch makes.
atexit.register(gc.freeze)  # Or leaving would search them all for garbage.
starter_pid()  # Now, since DVC may die while a stage imports torch.
