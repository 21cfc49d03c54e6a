"""What the params make of `runtime.plugin`."""

from pipeline_lib.config.checks import has_colossalai, needs_whole_tensors
from pipeline_lib.config.schema import Params


def choose_plugin(params: Params, world_size: int) -> tuple[str, str]:
    """Its name and, if `auto` chose it, why."""
    runtime = params.runtime
    if runtime.plugin != "auto":
        return runtime.plugin, ""
    if world_size == 1:
        return "single", "one process"
    if runtime.sp_size > 1:
        return "zero2-seq", f"runtime.sp_size is {runtime.sp_size}"
    if needs_whole_tensors(params):
        return "ddp", "Prodigy's slice_p needs whole tensors"
    return ("zero2", "several processes") if has_colossalai() else ("ddp", "ColossalAI is not installed")


def most_processes(params: Params, shares: int) -> int:
    """That can be put to use on this many pieces of work."""
    return 1 if params.runtime.plugin == "single" else shares
