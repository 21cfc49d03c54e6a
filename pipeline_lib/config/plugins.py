"""What each plugin shards, and which one the params lead to."""

from dataclasses import dataclass
from importlib.util import find_spec

from pipeline_lib.config.schema import Params

BITSANDBYTES = '"bitsandbytes>=0.50,<0.51"'
# Without --no-deps, ColossalAI's pins would replace torch and diffusers with versions too old for Wan.
INSTALL_COLOSSALAI = f"python -m pip install --no-deps colossalai==0.5.0 galore-torch==1.0 {BITSANDBYTES}"


@dataclass(frozen=True)
class PluginTraits:
    name: str
    shards_optimizer: bool = False  # and the fp32 master weights and the EMA
    shards_gradients: bool = False  # so that every backward pass is a collective, and all ranks must run equally many
    shards_weights: bool = False
    is_zero: bool = False  # It runs on ColossalAI, and keeps the masters apart from the model's weights.


PLUGINS = {
    each.name: each
    for each in (
        PluginTraits("single"),
        PluginTraits("ddp"),
        PluginTraits("zero1", shards_optimizer=True, is_zero=True),
        PluginTraits("zero2", shards_optimizer=True, shards_gradients=True, is_zero=True),
        PluginTraits("fsdp2", shards_optimizer=True, shards_gradients=True, shards_weights=True),
    )
}


def traits_of(plugin: str) -> PluginTraits:
    """For any value of `runtime.plugin` but `auto`."""
    return PLUGINS[plugin.removesuffix("-seq")]


def choose_plugin(params: Params, world_size: int) -> tuple[str, str]:
    """Its name and, if `auto` chose it, why."""
    runtime = params.runtime
    if runtime.plugin != "auto":
        return runtime.plugin, ""
    if world_size == 1:
        return "single", "one process"
    if needs_whole_tensors(params):
        return "ddp", "Prodigy's slice_p needs whole tensors"
    if not has_colossalai():
        return "fsdp2-seq" if runtime.sp_size > 1 else "ddp", "ColossalAI is not installed"
    if runtime.sp_size > 1:
        return "zero2-seq", f"runtime.sp_size is {runtime.sp_size}"
    return "zero2", "several processes"


def asks_for_fsdp2(params: Params) -> bool:
    return params.runtime.plugin != "auto" and traits_of(params.runtime.plugin).shards_weights


def inference_plugin(params: Params, block_weights: int, world_size: int, device_bytes: float) -> str:
    """Without training, ranks need each other only if the model is too large for one."""
    is_crowded = params.train.method == "full" and 4 * block_weights > device_bytes / 2
    return "fsdp2" if world_size > 1 and (asks_for_fsdp2(params) or is_crowded) else "single"


def most_processes(params: Params, shares: int) -> int:
    """That can be put to use on this many pieces of work."""
    return 1 if params.runtime.plugin == "single" else shares


def needs_whole_tensors(params: Params) -> bool:
    """Whether the optimizer would give another result on shards."""
    optimizer = params.train.optimizer
    return optimizer.name == "prodigy" and optimizer.prodigy.slice_p > 1


def has_colossalai() -> bool:
    return all(find_spec(name) for name in ("colossalai", "galore_torch", "bitsandbytes"))
