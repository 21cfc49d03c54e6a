"""Where the params point, and what is wrong with those places."""

from collections.abc import Collection
from pathlib import Path

from pipeline_lib.checkpoint.init_from import InitSource, init_from_problems
from pipeline_lib.config.load import ParamsError, read_params
from pipeline_lib.config.schema import DEMO, Params, Runtime
from pipeline_lib.dataset.discover import MANIFEST_SUFFIXES
from pipeline_lib.errors import Problem, ReelmillError, closest_match
from pipeline_lib.fileio import user_path
from pipeline_lib.models.locate import LocatedModel
from pipeline_lib.models.lora.formats import lora_problems
from pipeline_lib.store import Store

SOURCE_FILES = (*MANIFEST_SUFFIXES, ".txt", ".tar")


def store_of(root: Path) -> Store:
    """Whatever else is wrong with the project's params, and without looking for its model."""
    params, problems = read_params(root / "params.yaml")
    if own := [each for each in problems if each.location in (("runtime",), ("runtime", "store"))]:
        raise ParamsError(root / "params.yaml", own)
    return Store(user_path(params.runtime.store, root))


def source_place(source: str, root: Path) -> Path:
    return root / "data" / "demo" if source == DEMO else user_path(source, root)


def origin_problems(params: Params, root: Path, model: LocatedModel | None) -> list[Problem]:
    """There is no `model` if the params have other problems: the defaults that stand in are not worth comparing."""
    if params.train.init_from is None:
        return []
    try:
        origin = InitSource.find(params.train.init_from, root, Store(user_path(params.runtime.store, root)))
    except ReelmillError as error:
        return [Problem(("train", "init_from"), str(error))]
    if model is None:
        return []
    settings = origin.checkpoint.meta["settings"] if origin.checkpoint else None
    found = list(init_from_problems(params, settings, origin.has_ema))
    return found + (list(lora_problems(origin.lora_file, params.train, model.spec)) if origin.lora_file else [])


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
        if source == DEMO or place.is_dir() or (place.is_file() and place.name.lower().endswith(SOURCE_FILES)):
            continue
        if place.exists():
            messages.append(f"{place} is a file, but no manifest or .tar. Give the folder that holds the videos")
        elif "://" in source:
            messages.append(f"{source} is a URL, and none is opened. Download it, and give its folder")
        elif source not in may_be_absent and place.with_name(f"{place.name}.dvc").is_file():
            messages.append(f"there is no folder or file {place}, which DVC tracks. Fetch it with `dvc pull`")
        elif source not in may_be_absent:
            others = [
                path for path in place.parent.glob("[!.]*") if path.is_dir() or path.name.lower().endswith(SOURCE_FILES)
            ]
            near = closest_match(source, [DEMO, *(str(Path(source).with_name(path.name)) for path in others)])
            messages.append(f"there is no folder or file {place}. Nearest valid: {near}")
    return [Problem(("data", "source"), message) for message in messages]
