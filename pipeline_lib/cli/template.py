"""The files that a new project starts with."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pipeline_lib
from pipeline_lib.cli.presets import PRESETS

_LIBRARY = Path(pipeline_lib.__file__).parent
_TEMPLATE = _LIBRARY / "template" if (_LIBRARY / "template").is_dir() else _LIBRARY.parent  # in a wheel, or a checkout
IGNORE_FILES = (".gitignore", ".dvcignore")

_TABLE = "buckets.table"
_LISTS_OF_ROWS = (_TABLE, "train.phases")
_LORA_KEYS = ("train.lora.rank", "train.lora.alpha", "train.lora.targets")
# A preset's file has these, in this order, and whatever else it sets at the end of each section or of the file.
_MAIN_KEYS = (
    *("data.source", "data.trigger", "caption.model", "model.name"),
    *("train.method", "train.steps", "train.batches_per_step", "train.optimizer.lr", *_LORA_KEYS),
    *("train.caption_dropout", "buckets.fps", _TABLE),
    *("runtime.sample_every", "runtime.sample_count", "runtime.evaluate_every", "runtime.checkpoint_every"),
    *("evaluate.prompts", "evaluate.guidance"),
)
_COMMENT_COLUMN = 26
_SHORT_HEADING = """\
# The preset {preset}: the keys that matter most come first, and then the rest of those that it sets.
# Any other key of docs/params.md can be added to its section. That and the other docs/ are in Reelmill's repository.
# `dvc exp run -S` needs a + before a key that is not written here, as in -S +curate.min_motion=0.01."""
_LONG_HEADING = """\
# The preset {preset}. Every key, the most used first; one that is left out takes its default.
# The docs/ that are named here are in Reelmill's repository."""


def project_files(preset: str, source: str | None, all_keys: bool = False) -> dict[str, bytes]:
    """The content of each file of a new project, by its path within the project. The demo's params have all keys."""
    scripts = (f"stages/{each.name}" for each in sorted(_TEMPLATE.glob("stages/*.py")))
    names = "dvc.yaml", "params.yaml", "slurm.sbatch", *IGNORE_FILES, *scripts
    files = {name: (_TEMPLATE / name).read_bytes() for name in names}
    if preset != "demo" or source:
        changes = PRESETS[preset] | {"data.source": source or "data/raw"}
        _, _, body = files["params.yaml"].decode().replace("\r\n", "\n").partition("\n\n")
        if all_keys or preset == "demo":
            from pipeline_lib.config.edit import with_changes  # The benchmark's model parts run without ruamel.yaml.

            defaults = _defaults()
            changes = {key: defaults[key] for key in PRESETS["demo"]} | changes
            heading, text = _LONG_HEADING, with_changes(body.encode(), changes).decode()
        else:
            heading, text = _SHORT_HEADING, "".join(_short_params(body, changes)).lstrip()
        files["params.yaml"] = f"{heading.format(preset=preset)}\n\n{text}".encode()
    return files


def _defaults() -> dict[str, Any]:
    from pipeline_lib.config.load import flattened
    from pipeline_lib.config.schema import Params

    return flattened(Params().model_dump(mode="json"))


def _short_params(template: str, changes: dict[str, Any]) -> Iterator[str]:
    """The lines of a file with the main keys and those that change, each with the first line of its comment."""
    values = _defaults() | changes
    main = [key for key in _MAIN_KEYS if values["train.method"] == "lora" or key not in _LORA_KEYS]
    tree: dict[str, Any] = {}
    for dotted in (*main, "curate.holdout", *changes, "seed"):
        *parents, key = dotted.split(".")
        section = tree
        for parent in parents:
            section = section.setdefault(parent, {})
        section[key] = values[dotted]
    yield from _lines(tree, "", _comments(template))


def _lines(section: dict[str, Any], prefix: str, comments: dict[str, list[str]]) -> Iterator[str]:
    indent = "  " * prefix.count(".")
    for key, value in section.items():
        dotted = prefix + key
        gap = "" if prefix else "\n"
        if isinstance(value, dict):
            yield f"{gap}{indent}{key}:\n"
            yield from _lines(value, f"{dotted}.", comments)
            continue
        line = f"{indent}{key}:" if dotted in _LISTS_OF_ROWS else f"{indent}{key}: {_as_yaml(value)}"
        yield f"{gap}{line:{_COMMENT_COLUMN - 1}} {comments[dotted][0].removesuffix('.')}\n"
        if dotted in _LISTS_OF_ROWS:
            yield from (f"{indent}  {comment}\n" for comment in comments[dotted][1:])
            yield from (f"{indent}  - {_as_row(row)}\n" for row in value)


def _as_row(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{name}: {_as_row(each)}' for name, each in value.items())}}}"
    return f"{value:g}" if isinstance(value, float) else _as_yaml(value)


def _comments(template: str) -> dict[str, list[str]]:
    """The lines of each dotted key's comment."""
    found: dict[str, list[str]] = {}
    path: list[str] = []
    for line in template.splitlines():
        if key := re.match(r"( *)(\w+):", line):
            path[len(key[1]) // 2 :] = [key[2]]
        if comment := re.search(r" (# .*)", line):
            found.setdefault(".".join(path), []).append(comment[1])
    return found


def _as_yaml(value: Any) -> str:
    """JSON is YAML too. Only a text that can be nothing else goes without its quotes."""
    is_word = isinstance(value, str) and re.fullmatch(r"[A-Za-z/][\w./-]*", value, re.ASCII)
    if is_word and value.lower() not in ("null", "true", "false", "yes", "no", "on", "off", "y", "n"):
        return str(value)
    return json.dumps(value, ensure_ascii=False)
