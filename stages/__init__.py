"""One script per stage of dvc.yaml: read params, call the library, write outputs."""

from pipeline_lib.console import quiet_libraries
from pipeline_lib.lifetime import starter_pid
from pipeline_lib.utils.environment import tune_garbage_collection

# Here, because both must come before a script's own imports.
quiet_libraries()
tune_garbage_collection()
starter_pid()  # Now, since DVC may die while a stage imports torch.
