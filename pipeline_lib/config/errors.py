"""Turn pydantic's findings into one line per key: the key, the cause and the nearest valid value."""

import difflib
import json
import re
from collections.abc import Iterator
from decimal import Context, Decimal
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from pipeline_lib.config.foreign_keys import find_equivalent
from pipeline_lib.config.schema import Masks, Params, PhaseConfig, Section
from pipeline_lib.errors import Location, Problem, closest_match

_SECRET_IN_URL = re.compile(r'(?<=://)[^/"]*:[^"]*(?=@)|(?<=\?)[^"]+')


def explain(error: ValidationError) -> list[Problem]:
    """One problem for each key that failed validation."""
    by_key: dict[Location, list[ErrorDetails]] = {}
    for details in error.errors():
        by_key.setdefault(_location(details), []).append(details)
    # A bad entry in a list also fails the other kinds that the key accepts, which is not worth saying.
    parents = {location[:-1] for location in by_key}
    return [
        Problem(location, _message(location, found)) for location, found in by_key.items() if location not in parents
    ]


def _subsection(section: type[Section], key: str) -> type[Section] | None:
    annotation = section.model_fields[key].annotation
    kinds = (annotation, *get_args(annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)


def _location(details: ErrorDetails) -> Location:
    """The path of an error's key, without the labels that pydantic adds for the members of a union."""
    section: type[Section] | None = Params
    location: list[str | int] = []
    for part in details["loc"]:
        if isinstance(part, int):
            location.append(part)
        elif section is not None:
            location.append(part)
            section = _subsection(section, part) if part in section.model_fields else None
    return tuple(location)


def _all_keys(section: type[Section] = Params, prefix: str = "") -> Iterator[str]:
    for key in section.model_fields:
        yield prefix + key
        if (inner := _subsection(section, key)) and inner is not PhaseConfig:  # whose keys only repeat others
            yield from _all_keys(inner, f"{prefix}{key}.")


def _unknown_key(location: Location) -> str:
    section: type[Section] = Params
    parents = [part for part in location[:-1] if isinstance(part, str)]
    for part in parents:
        section = _subsection(section, part) or section
    word = str(location[-1])
    keys = list(section.model_fields)
    if equivalent := find_equivalent([*parents, word]):
        if equivalent.note:
            return f"unknown key. Reelmill calls it {equivalent.key}, {equivalent.note}"
        return f"unknown key. Reelmill calls it {equivalent.key}"
    if section is Masks:
        return f"unknown mask. Nearest valid: {closest_match(word, keys)} (the masks are: {', '.join(keys)})"
    # A key at the wrong depth, such as train.lr, is as common as a misspelt one.
    elsewhere = [key for key in _all_keys() if key.rpartition(".")[2] == word]
    if elsewhere and not difflib.get_close_matches(word.lower(), keys, cutoff=0.8):
        return f"unknown key. Nearest valid: {closest_match('.'.join([*parents, word]), elsewhere)}"
    if ".".join([*parents, word]) in _all_keys():
        return "unknown key. Write each part of a dotted key on its own line, indented under the last"
    return f"unknown key. Nearest valid: {'.'.join([*parents, closest_match(word, keys)])}"


def _message(location: Location, found: list[ErrorDetails]) -> str:
    kind = found[0]["type"]
    value = found[0]["input"]
    if kind in ("extra_forbidden", "invalid_key"):
        return _unknown_key(location)
    if kind == "missing":
        return "is missing. Add it"
    shown = json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    shown = (_SECRET_IN_URL.sub("…", shown) if "://" in shown else shown)[:80]
    if isinstance(value, int) and abs(value) >= 2**63:
        shown = f"{Decimal(value).normalize(Context(prec=6)):g}"
    if kind == "model_type":
        return f"{shown} should be a group of `key: value` lines, indented under it"
    expected = " or ".join(re.sub(r"^(Value error, |\w+ )?should (be )?", "", each["msg"]) for each in found)
    expected = expected.removesuffix(" after validation, not 0").partition(", unable to")[0]
    verb = "should" if expected.startswith(("have", "name")) else "should be"
    suggestions = [text for each in found if (text := _suggestion(each, value)) is not None]
    if suggestions:
        return f"{shown} {verb} {expected}. Nearest valid: {suggestions[-1]}"
    return f"{shown} {verb} {expected}"


def _suggestion(details: ErrorDetails, value: Any) -> str | None:
    limits = details.get("ctx", {})
    if details["type"] == "literal_error":
        return closest_match(str(value), re.findall(r"'([^']+)'", limits["expected"]) or [limits["expected"]])
    if "ge" in limits or "le" in limits:
        return f"{limits.get('ge', limits.get('le')):.10g}"
    if "multiple_of" in limits and isinstance(value, int):
        return str(value + -value % limits["multiple_of"])
    if details["type"] == "int_from_float":
        return str(max(1, round(value)))
    return None
