"""Writes docs/params.md from the schema and the comments in params.yaml: python -m tests.support.reference"""

import json
import re

from pipeline_lib.config import Params
from tests.support.projects import REPOSITORY

_BOUNDS = {"ge": "≥", "gt": ">", "minimum": "≥", "exclusiveMinimum": ">", "le": "≤", "lt": "<", "maximum": "≤"}
_BOUNDS |= {"exclusiveMaximum": "<", "multipleOf": "a multiple of", "multiple_of": "a multiple of"}
_TYPES = {
    "boolean": "`true`, `false`",
    "integer": "whole number",
    "number": "number",
    "string": "text",
    "object": "mapping",
    "null": "`null`",
}
_OPENING = """# Params

Every key of `params.yaml`. A key that is left out takes its default, which never changes; `train:` itself must
stay. [Migrating](migrating.md) maps other trainers' options to these keys. This page is generated from the schema and
the comments in `params.yaml` by `python -m tests.support.reference`.
"""


def _number(value):
    return f"{value:,}" if value < 10**12 else f"{value:.0e}".replace("+", "")


def _takes(node, definitions):
    node = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else node
    if "anyOf" in node:
        return ", ".join(_takes(each, definitions) for each in node["anyOf"])
    if "enum" in node or "const" in node:
        return ", ".join(f"`{each}`" for each in node.get("enum") or [node["const"]])
    if "prefixItems" in node:
        return f"two of: {_takes(node['prefixItems'][0], definitions)}"
    if "items" in node:
        return f"list of: {_takes(node['items'], definitions)}"
    if node.get("properties"):
        return "{" + ", ".join(node["properties"]) + "}"
    return " ".join(
        [_TYPES[node["type"]], *(f"{sign} {_number(node[key])}" for key, sign in _BOUNDS.items() if key in node)]
    )


def meanings():
    """Each key's comment, with those on the lines below it."""
    found, path = {}, []
    for line in (REPOSITORY / "params.yaml").read_text().splitlines():
        if key := re.match(r"( *)(\w+):.*?(?: # (.*))?$", line):
            path[len(key[1]) // 2 :] = [key[2]]
            found[".".join(path)] = key[3] or ""
        elif more := re.match(r" +# (.*)", line):
            found[".".join(path)] = f"{found['.'.join(path)].rstrip('.')}. {more[1]}"
    return found


def reference():
    schema, defaults = Params.model_json_schema(), Params().model_dump(mode="json")
    definitions, lines = schema["$defs"], [_OPENING.rstrip()]
    for name, meaning in meanings().items():
        node, default = schema, defaults
        for part in name.split("."):
            node, default = node["properties"][part], default[part]
            node = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else node
        meaning = re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", meaning).replace("*", r"\*")
        is_section = bool(node.get("properties"))
        if "." not in name:
            lines += ["", f"## {name}", ""]
            if meaning and is_section:
                lines += [f"{meaning[0].upper()}{meaning[1:]}.", ""]
            lines += ["| Key | Default | Takes | Meaning |", "| --- | --- | --- | --- |"]
        if not is_section:
            lines.append(f"| `{name}` | `{json.dumps(default)}` | {_takes(node, definitions)} | {meaning} |")
        elif meaning and "." in name:
            lines.append(f"| **`{name}`** | | | {meaning} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    (REPOSITORY / "docs/params.md").write_text(reference())
