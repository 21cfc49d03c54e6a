"""Params that are each valid but cannot go together, or that need a package which is not installed."""

import math
from collections.abc import Iterator, Sized
from importlib.util import find_spec

from pipeline_lib.config.phases import phases_of
from pipeline_lib.config.plugins import (
    BITSANDBYTES,
    INSTALL_COLOSSALAI,
    asks_for_fsdp2,
    has_colossalai,
    needs_whole_tensors,
    traits_of,
)
from pipeline_lib.config.schema import SCRATCH, Masks, Params
from pipeline_lib.errors import Location, Problem

Conflict = tuple[Problem, *tuple[Location, ...]]
"""A problem, and the other keys that it rests on."""

_PLUGIN = ("runtime", "plugin")
_PROCESSES = ("runtime", "processes")
_SP_SIZE = ("runtime", "sp_size")


def conflicts(params: Params) -> Iterator[Conflict]:
    yield from _in_data(params)
    yield from _in_training(params)
    yield from _in_masks(params)
    yield from _in_phases(params)
    yield from _in_memory(params)
    yield from _in_plugin(params)
    yield from _in_processes(params)
    seen: dict[tuple[int, int], int] = {}
    for row, bucket in enumerate(params.buckets.table):
        first = seen.setdefault((bucket.resolution, bucket.frames), row)
        if first != row:
            message = f"has the resolution and frames of row {first}. Remove one of them"
            yield Problem(("buckets", "table", row), message), ("buckets", "table", first)


def _in_data(params: Params) -> Iterator[Conflict]:
    data = params.data
    for key in ("repeats", "weights"):
        yield from _one_for_each_source(getattr(data, key), ("data", key), params)
    if data.require_captions and data.default_caption is not None:
        message = "data.default_caption is set too, so no caption is ever missing. Nearest valid: false"
        yield Problem(("data", "require_captions"), message), ("data", "default_caption")
    for source in data.regularization:
        if source not in data.source:
            message = f"{source} is not in data.source. Add it there, or write it as it is written there"
            yield Problem(("data", "regularization"), message), ("data", "source")
    if set(data.source) <= set(data.regularization):
        message = "it lists every source, which leaves no footage to learn from. List only the regularization data"
        yield Problem(("data", "regularization"), message), ("data", "source")
    if params.caption.url and not params.caption.model:
        message = "caption.url is set, so this must be the name under which that server has its model"
        yield (Problem(("caption", "model"), message),)


def _one_for_each_source(numbers: Sized, key: Location, params: Params) -> Iterator[Conflict]:
    sources = len(params.data.source)
    if len(numbers) not in (1, sources):
        message = f"has {len(numbers)} numbers for {sources} in data.source. Give one each, or one for all"
        yield Problem(key, message), ("data", "source")


def _in_phases(params: Params) -> Iterator[Conflict]:
    phases = params.train.phases
    rows = len(params.buckets.table)
    for number, phase in enumerate(phases):
        key = ("train", "phases", number)
        if phase.steps is None and number < len(phases) - 1:
            yield (Problem(key, "has no steps, which only the last phase may leave to train.steps. Add them"),)
        if phase.bucket_weights and len(phase.bucket_weights) != rows:
            message = f"has {len(phase.bucket_weights)} numbers for {rows} rows of buckets.table. Give one each"
            yield Problem((*key, "bucket_weights"), message), ("buckets", "table")
        if phase.source_weights:
            yield from _one_for_each_source(phase.source_weights, (*key, "source_weights"), params)
        if phase.masks:
            yield from _within_one(phase.masks, (*key, "masks"))
    total = sum(phase.steps or 0 for phase in phases)
    if phases and all(phase.steps for phase in phases) and total != params.train.steps:
        message = f"the phases have {total} steps in all. Leave out the last one's, so that it takes the rest"
        yield Problem(("train", "steps"), f"{message}. Nearest valid: {total}"), ("train", "phases")


def _within_one(masks: Masks, key: Location) -> Iterator[Conflict]:
    total = math.fsum(masks.model_dump(exclude={"identity", "none"}).values())
    if total > 1 + 1e-6:
        message = f"the masks other than identity add up to {total:.6g}. Lower them to a sum of 1 at most"
        yield (Problem(key, message),)


def _in_training(params: Params) -> Iterator[Conflict]:
    train = params.train
    ema = ("train", "ema")
    if params.model.name == SCRATCH and train.method == "lora":
        message = "lora adapts trained weights, and model.name is scratch. Nearest valid: full"
        yield Problem(("train", "method"), message), ("model",)
    if train.method == "full" and params.runtime.export_every:
        message = "it writes LoRA files, and train.method is full. Nearest valid: null"
        yield Problem(("runtime", "export_every"), message), ("train", "method")
    if params.export.weights == "ema" and not train.ema.enabled:
        yield Problem(("export", "weights"), "train.ema.enabled is false. Nearest valid: raw"), ema
    for key in ("init_optimizer", "init_ema", "init_step"):
        if getattr(train, key) and train.init_from is None:
            message = "there is no run to take it from. Set train.init_from. Nearest valid: false"
            yield Problem(("train", key), message), ("train", "init_from")
    if train.init_from and train.init_ema and not train.ema.enabled:
        yield Problem(("train", "init_ema"), "train.ema.enabled is false. Nearest valid: false"), ema


def _in_masks(params: Params) -> Iterator[Conflict]:
    degradations = params.train.degradations
    yield from _within_one(params.train.masks, ("train", "masks"))
    if (total := math.fsum(params.train.control.probabilities.values())) > 1 + 1e-6:
        message = f"the probabilities add up to {total:.6g}. Lower them to a sum of 1 at most"
        yield (Problem(("train", "control"), message),)
    chances = [each["probability"] for each in degradations.model_dump(exclude={"variants"}).values()]
    is_degraded = any(phase.masks["v2v_head_noisy"] or phase.masks["other_noisy"] for phase in phases_of(params))
    if is_degraded and not any(chances):
        message = "every probability is 0, so the _noisy masks would degrade nothing. Raise one, or use v2v_head"
        yield Problem(("train", "degradations"), message), ("train", "masks")


def _in_memory(params: Params) -> Iterator[Conflict]:
    runtime = params.runtime
    method = ("train", "method")
    swaps = runtime.swap_blocks not in ("auto", 0)
    if params.train.method == "full":
        cause = "it is for frozen weights, and train.method is full"
        if params.train.fp8:
            yield Problem(("train", "fp8"), f"{cause}. Nearest valid: false"), method
        if swaps:
            yield Problem(("runtime", "swap_blocks"), f"{cause}. Nearest valid: auto"), method
    if swaps and asks_for_fsdp2(params):
        yield Problem(("runtime", "swap_blocks"), "fsdp2 shards the blocks instead. Nearest valid: auto"), _PLUGIN
    if runtime.activation_checkpointing is False and (params.train.fp8 or runtime.offload_activations is True):
        key = "train.fp8" if params.train.fp8 else "runtime.offload_activations"
        message = f"{key} saves no memory without it. Nearest valid: auto"
        yield (Problem(("runtime", "activation_checkpointing"), message),)


def _in_plugin(params: Params) -> Iterator[Conflict]:
    plugin = params.runtime.plugin
    processes = params.runtime.processes
    sp_size = params.runtime.sp_size
    if plugin.endswith("-seq") and sp_size == 1:
        message = f"{plugin} needs a runtime.sp_size above 1. Nearest valid: {plugin.removesuffix('-seq')}"
        yield Problem(_PLUGIN, message), _SP_SIZE
    elif plugin == "single" and sp_size > 1:
        yield (Problem(_PLUGIN, f"single runs one process, and runtime.sp_size is {sp_size}. Nearest valid: auto"),)
    elif plugin == "single" and processes not in ("auto", 1):
        message = f"single runs one process, and runtime.processes is {processes}. Nearest valid: ddp"
        yield (Problem(_PLUGIN, message),)
    if needs_whole_tensors(params) and plugin != "auto" and traits_of(plugin).shards_optimizer:
        message = (
            "every Nth value of a shard is another choice on each number of processes, so above 1 it cannot go with "
            "ZeRO or FSDP2. Nearest valid: 1, or runtime.plugin: ddp"
        )
        yield (Problem(("train", "optimizer", "prodigy", "slice_p"), message),)


def _in_processes(params: Params) -> Iterator[Conflict]:
    processes = params.runtime.processes
    sp_size = params.runtime.sp_size
    batches = params.train.batches_per_step
    if processes == "auto":
        return
    if processes % sp_size:
        nearest = max(1, min(processes // sp_size, batches)) * sp_size
        message = f"{processes} is not a multiple of runtime.sp_size, {sp_size}. Nearest valid: {nearest}"
        yield (Problem(_PROCESSES, message),)
    elif (groups := processes // sp_size) > batches:
        who = f"{processes} processes" if sp_size == 1 else f"{groups} groups of {sp_size} processes"
        message = (
            f"{who} cannot share the {batches} micro-batches of a step. "
            f"Nearest valid: {batches * sp_size}, or raise train.batches_per_step to {groups}"
        )
        yield Problem(_PROCESSES, message), ("train", "batches_per_step"), _SP_SIZE


def missing_packages(params: Params) -> Iterator[Problem]:
    runtime = params.runtime
    optimizer = params.train.optimizer.name
    if runtime.plugin != "auto" and traits_of(runtime.plugin).is_zero and not has_colossalai():
        yield Problem(_PLUGIN, f"{runtime.plugin} needs ColossalAI. Install it: {INSTALL_COLOSSALAI}")
    if optimizer.endswith("8bit") and not find_spec("bitsandbytes"):
        message = f"{optimizer} needs bitsandbytes. Install it: python -m pip install {BITSANDBYTES}"
        yield Problem(("train", "optimizer", "name"), message)
    if runtime.nodes == "ray" and not find_spec("ray"):
        yield Problem(("runtime", "nodes"), "Ray is not installed. Install it: python -m pip install ray")
    for logger in runtime.loggers:
        if not find_spec(logger):
            yield Problem(("runtime", logger), f"{logger} is not installed. Install it: python -m pip install {logger}")
