"""Read `params.yaml` and find all that is wrong with it in one pass."""

import copy
import os
from collections.abc import Iterable, Mapping
from datetime import date
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from pipeline_lib.config.bounded_yaml import load_yaml
from pipeline_lib.config.checks import conflicts
from pipeline_lib.config.errors import explain
from pipeline_lib.config.schema import Buckets, Params
from pipeline_lib.errors import Location, Problem, ReelmillError, first_line
from pipeline_lib.utils import input_limits

_TEXTS = (
    *(("data", key) for key in ("source", "default_caption", "trigger", "regularization")),
    ("model", "revision"),
    ("caption", "prompt"),
    *(("evaluate", key) for key in ("prompts", "negative_prompt")),
)


class ParamsError(ReelmillError):
    def __init__(self, path: Path, problems: Iterable[Problem]) -> None:
        lines = [f"\n  {problem}" for problem in problems]
        super().__init__(f"{path.name} has {len(lines)} error{'s' * (len(lines) > 1)}:{''.join(lines)}")


def load_params(path: str | os.PathLike[str] = "params.yaml") -> Params:
    """Checks all that can be checked without looking at the model or the footage."""
    params, problems = read_params(Path(path))
    if problems:
        raise ParamsError(Path(path), problems)
    return params


def read_params(path: Path) -> tuple[Params, list[Problem]]:
    """The params, with defaults in place of bad values so that checking can go on, and the problems."""
    raw = _read_yaml(path)
    try:
        params, problems = Params.model_validate(raw), []
    except ValidationError as error:
        problems = explain(error)
        params = Params.model_validate(_without(raw, [problem.location for problem in problems]))
    faulty = [problem.location for problem in problems]
    for problem, *others in conflicts(params):
        keys = [problem.location, *others]
        if not any(bad[: len(key)] == key or key[: len(bad)] == bad for bad in faulty for key in keys):
            problems.append(problem)
    return params, problems


def _read_yaml(path: Path) -> dict[Any, Any]:
    try:
        if path.stat().st_size > input_limits.PARAMS_BYTES:
            raise ReelmillError(f"{path.name} has over {input_limits.PARAMS_BYTES:,} bytes. Shorten it.")
        raw = load_yaml(path.read_bytes())
    except FileNotFoundError as error:
        raise ReelmillError(f"{path} does not exist. Run this in a project; `reelmill init` makes one.") from error
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        pasted = b"\xc2\xa0" in path.read_bytes()
        fix = (
            "It has no-break spaces, as text from a web page may; type them again"
            if pasted
            else "Correct the YAML there"
        )
        raise ReelmillError(f"{path.name}{line}: {error.problem}. {fix}.") from error
    except (YAMLError, ValueError) as error:
        raise ReelmillError(f"{path.name} cannot be read: {first_line(error)}. Save it as UTF-8 YAML.") from error
    if not isinstance(raw, dict | None):
        raise ReelmillError(f"{path.name} should hold `key: value` lines. `reelmill init` writes an example.")
    _keep_as_written(raw or {}, path)
    return dict(_with_text_keys(raw or {}))


def _with_text_keys(value: Any) -> Any:
    """So that a key such as `null` is only an unknown one."""
    if isinstance(value, dict):
        return {str(key): _with_text_keys(each) for key, each in value.items()}
    return [_with_text_keys(each) for each in value] if isinstance(value, list) else value


def _keep_as_written(raw: dict[Any, Any], path: Path) -> None:
    """To YAML, the trigger word 007 is the number 7."""
    for section, key in _TEXTS:
        value = raw[section].get(key) if isinstance(raw.get(section), dict) else None
        if any(isinstance(each, int | float | date) for each in (value if isinstance(value, list) else [value])):
            written = YAML(typ="base", pure=True).load(path.read_bytes())[section].get(key, value)
            raw[section][key] = value if isinstance(value, bool) else written


def _without(raw: dict[Any, Any], locations: list[Location]) -> dict[Any, Any]:
    raw = copy.deepcopy(raw)
    for location in locations:
        if location[:2] == ("buckets", "table") and len(location) > 2:
            # Mend the row where it stands, so that the other rows keep their numbers.
            table, row = raw["buckets"]["table"], int(location[2])
            sound = Buckets().table[0].model_dump()
            kept = {key: table[row][key] for key in sound if len(location) > 3 and key in table[row]}
            table[row] = sound | {key: value for key, value in kept.items() if key != location[3]}
            continue
        holder = raw
        for part, following in zip(location, (*location[1:], None), strict=True):
            if following is None or not isinstance(holder.get(part), dict) or following not in holder[part]:
                holder.pop(part, None)
                break
            holder = holder[part]
    return raw


def flattened(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat
