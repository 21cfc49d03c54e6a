"""The files that a new project starts with."""

import io
import json
import re
from pathlib import Path
from typing import Any

import pipeline_lib
from pipeline_lib.cli.presets import PRESETS

_LIBRARY = Path(pipeline_lib.__file__).parent
_TEMPLATE = _LIBRARY / "template" if (_LIBRARY / "template").is_dir() else _LIBRARY.parent  # in a wheel, or a checkout
IGNORE_FILES = (".gitignore", ".dvcignore")


def project_files(preset: str, source: str | None) -> dict[str, bytes]:
    """By their paths within the project."""
    scripts = (f"stages/{each.name}" for each in sorted(_TEMPLATE.glob("stages/*.py")))
    names = "dvc.yaml", "params.yaml", "slurm.sbatch", *IGNORE_FILES, *scripts
    files = {name: (_TEMPLATE / name).read_bytes() for name in names}
    if preset != "demo" or source:
        changes = PRESETS[preset] | {"data.source": source or "data/raw"}
        heading = f"# The preset {preset}. Every key, the most used first; one that is left out takes the demo's value."
        heading += "\n# The docs/ that are named here are in Reelmill's repository."
        files["params.yaml"] = (heading + "\n\n" + _changed(files["params.yaml"].decode(), changes)).encode()
    return files


def _changed(params: str, changes: dict[str, Any]) -> str:
    """Line by line, so that every comment stays where it is."""
    lines, path = list[str](), list[str]()
    for line in params.replace("\r\n", "\n").partition("\n\n")[2].splitlines():
        if found := re.fullmatch(r"( *)(\w+):(.*?)( +# .*)?", line):
            indent, key, _, comment = found.groups("")
            path[len(indent) // 2 :] = [key]
            if (name := ".".join(path)) in changes and name != "buckets.table":
                line = f"{indent}{key}: {_inline(changes[name])}".ljust(25) + " " + comment.strip()
        elif line.startswith("    - {") and "buckets.table" in changes:
            if lines[-1].startswith("    - {"):
                continue
            lines += [f"    - {_inline(row)}" for row in changes["buckets.table"]]
            continue
        lines.append(line)
    return "\n".join(lines) + "\n"


def _inline(value: Any) -> str:
    from ruamel.yaml import YAML  # The benchmark's model parts run without it.

    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return json.dumps(value, ensure_ascii=False)  # With ruamel.yaml's C parser, DVC cannot read [3:2] unquoted.
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = True, 2**16
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump([value], text)
    return text.getvalue().strip()[1:-1]
