"""Checks before any work: the files, folders and code that the params point at, and settings that deserve a warning."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from pipeline_lib.checkpoint.init_from import InitSource, mismatches
from pipeline_lib.conditioning.cached import trained_masks
from pipeline_lib.conditioning.captions import has_trigger
from pipeline_lib.config.load import ParamsError, read_params
from pipeline_lib.config.phases import phases_of
from pipeline_lib.config.schema import BUILTIN, BUILTIN_VAES, DEMO, Params, Runtime
from pipeline_lib.dataset.discover import MANIFEST_SUFFIXES
from pipeline_lib.errors import KeyProblem, Problem, ReelmillError, StorageError, closest_match
from pipeline_lib.fileio import user_path
from pipeline_lib.models.constraints import model_warnings
from pipeline_lib.models.locate import LocatedModel
from pipeline_lib.models.lora.load import lora_problems
from pipeline_lib.models.optimizations.policy import BLOCKS_AT_ONCE
from pipeline_lib.store import Store
from pipeline_lib.utils.object_storage import RemotePath, is_url
from pipeline_lib.utils.source_patterns import split_pattern
from pipeline_lib.utils.user_code import UserCode

SOURCE_FILES = (*MANIFEST_SUFFIXES, ".txt", ".tar")
# Above these, fine-tuning is likely to wreck a pretrained model.
_HIGHEST_SENSIBLE_LR = {"lora": 1e-3, "full": 1e-4}
_LOWEST_PRODIGY_LR = 0.1


def store_of(root: Path) -> Store:
    """Whatever else is wrong with the project's params, and without looking for its model."""
    params, problems = read_params(root / "params.yaml")
    if own := [each for each in problems if each.location in (("runtime",), ("runtime", "store"))]:
        raise ParamsError(root / "params.yaml", own)
    return Store(user_path(params.runtime.store, root))


def source_place(source: str, root: Path) -> Path:
    source = source.removeprefix("file://")
    if is_url(source):
        return RemotePath(source)
    return root / "data" / "demo" if source == DEMO else user_path(source, root)


def init_from_problems(params: Params, root: Path, model: LocatedModel | None) -> list[Problem]:
    """There is no `model` if the params have other problems: the defaults that stand in are not worth comparing."""
    if params.train.init_from is None:
        return []
    try:
        source = InitSource.find(params.train.init_from, root, Store(user_path(params.runtime.store, root)))
    except ReelmillError as error:
        return [Problem(("train", "init_from"), str(error))]
    if model is None:
        return []
    settings = source.checkpoint.meta["settings"] if source.checkpoint else None
    found = list(mismatches(params, settings, source.has_ema, model.is_pretrained))
    if (first := source.first_step(params.train)) >= params.train.steps:
        message = (
            f"train.init_step counts on from step {first:,}, which leaves none to take. Nearest valid: {first + 1}"
        )
        found.append(Problem(("train", "steps"), message))
    found += source.pairing_problems(params.model.expert)
    for each in filter(None, (source, source.low_noise)):
        if each.lora_file:
            found += lora_problems(each.lora_file, params.train, model.spec)
    return found


def store_problems(params: Params, root: Path) -> list[Problem]:
    store = user_path(params.runtime.store, root).resolve()
    if any(path.is_file() for path in (store, *store.parents)):
        cause = "is a file, or lies under one"
    elif store.is_relative_to(root.resolve() / "outputs"):
        cause = "lies in outputs/, where DVC deletes things"
    else:
        return []
    return [Problem(("runtime", "store"), f"{store} {cause}. Nearest valid: {Runtime().store}")]


def source_problems(params: Params, root: Path, may_be_absent: Collection[str] = ()) -> list[Problem]:
    messages = []
    first_named: dict[Path, str] = {}
    for source in params.data.source:
        place = source_place(source, root)
        if (first := first_named.setdefault(place.resolve(), source)) != source:
            messages.append(f"{source} is the same folder or file as {first}. Remove one of them")
        if is_url(place):
            if source not in may_be_absent and (message := remote_source_problem(place)):
                messages.append(message)
            continue
        folder, _ = split_pattern(place)
        if source == DEMO or folder.is_dir() or (place.is_file() and place.name.lower().endswith(SOURCE_FILES)):
            continue
        if place.exists():
            messages.append(f"{place} is a file, but no manifest or .tar. Give the folder that holds the videos")
        elif "://" in source:
            messages.append(f"{source} is not a plain URL. Write it as s3://bucket/folder, in lower case up to the ://")
        elif source not in may_be_absent and place.with_name(f"{place.name}.dvc").is_file():
            messages.append(f"there is no folder or file {place}, which DVC tracks. Fetch it with `dvc pull`")
        elif source not in may_be_absent:
            others = [
                path for path in place.parent.glob("[!.]*") if path.is_dir() or path.name.lower().endswith(SOURCE_FILES)
            ]
            near = closest_match(source, [DEMO, *(str(Path(source).with_name(path.name)) for path in others)])
            messages.append(f"there is no folder or file {place}. Nearest valid: {near}")
    return [Problem(("data", "source"), message) for message in messages]


def remote_source_problem(place: Path) -> str | None:
    if str(place).startswith("http") and (
        re.search(r"[*{]", str(place)) or not place.name.lower().endswith(SOURCE_FILES)
    ):
        return f"{place} is not one tar or manifest, and HTTP lists no folders. Give each tar's URL, or download them"
    try:
        folder, _ = split_pattern(place)
        if not folder.exists():
            return f"there is no bucket, folder or object {folder}. Check the name, and which endpoint is set"
        if folder.is_file() and not folder.name.lower().endswith(SOURCE_FILES):
            return f"{folder} is a file, but no manifest or .tar. Give the folder that holds the videos"
    except StorageError as error:
        return str(error).replace(" (data.source)", "").rstrip(".")
    return None


def find_loss(name: str, folders: Sequence[Path]) -> UserCode:
    """The code of `module:function`, which is not run. Raises `KeyProblem`."""
    module, _, function = name.partition(":")
    try:
        code = UserCode.find(module, list(dict.fromkeys(folders)))
    except ReelmillError as error:
        raise KeyProblem("train.loss", str(error)) from error
    if code is None:
        file = folders[-1].joinpath(*module.split(".")).with_suffix(".py")
        raise KeyProblem("train.loss", f"there is no {file}, and no installed module {module}. Write it there")
    if function not in code.names and "*" not in code.names:
        cause = f"{code.files[module]} has no function {function}"
        fix = f"Nearest valid: {module}:{closest_match(function, code.names)}" if code.names else "Write it there"
        raise KeyProblem("train.loss", f"{cause}. {fix}")
    return code


def loss_problems(params: Params, folders: Sequence[Path]) -> list[Problem]:
    try:
        if params.train.loss:
            find_loss(params.train.loss, folders)
    except KeyProblem as error:
        return [error.problem]
    return []


def params_warnings(params: Params, model: LocatedModel) -> list[str]:
    return [*_rate_warnings(params, model), *model_warnings(model.spec, params), *_idle_keys(params, model)]


def _rate_warnings(params: Params, model: LocatedModel) -> Iterator[str]:
    method = params.train.method
    for lr in dict.fromkeys(phase.lr for phase in phases_of(params)):
        key = "train.optimizer.lr" if lr == params.train.optimizer.lr else "an lr of train.phases"
        if params.train.optimizer.name == "prodigy":
            if lr <= _LOWEST_PRODIGY_LR:
                yield f"{key} is {lr:g}, which holds Prodigy back; it is meant to be 1."
        elif model.is_pretrained and lr > _HIGHEST_SENSIBLE_LR[method]:
            usual = _HIGHEST_SENSIBLE_LR[method] / 10
            yield f"{key} is {lr:g}, which is high for {method} fine-tuning; {usual:g} is usual."


def _idle_keys(params: Params, model: LocatedModel) -> Iterator[str]:
    masks = trained_masks(params)
    left = masks.probabilities.get("identity", 0)
    if masks.gives_frames and all(bucket.frames == 1 for bucket in params.buckets.table):
        yield "train.masks has no effect, because every row of buckets.table has 1 frame."
    if masks.gives_frames and (asked := params.train.masks.identity) != 1 and abs(asked - left) > 1e-6:
        yield f"train.masks.identity is {asked:g}, but it takes what the other masks leave, which is {left:g}."
    if unreached := [phase.name for phase in phases_of(params) if not phase.steps]:
        yield f"train.steps ends the run before phase {unreached[0]} of train.phases."
    if params.runtime.swap_blocks in range(1, BLOCKS_AT_ONCE + 1):
        yield f"runtime.swap_blocks saves nothing: {BLOCKS_AT_ONCE} swapped blocks are always on the device."
    prompts, trigger = params.evaluate.prompts, params.data.trigger.strip()
    if prompts != "auto" and prompts and not any(has_trigger(prompt, trigger) for prompt in prompts):
        yield f"none of evaluate.prompts has data.trigger, {trigger}, so no validation video shows what it does."
    if params.export.merged and params.train.method != "lora":
        yield "export.merged has no effect, because train.method is full."
    scratch = params.model.scratch
    if model.is_pretrained and (scratch.vae not in BUILTIN_VAES or scratch.text_encoder != BUILTIN):
        yield "model.scratch has no effect, because model.name is not scratch."
