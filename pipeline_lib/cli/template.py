"""The files that a new project starts with."""

import io
from pathlib import Path
from typing import Any

import pipeline_lib
from pipeline_lib.cli.presets import PRESETS

_LIBRARY = Path(pipeline_lib.__file__).parent
_TEMPLATE = _LIBRARY / "template" if (_LIBRARY / "template").is_dir() else _LIBRARY.parent  # in a wheel, or a checkout
IGNORE_FILES = (".gitignore", ".dvcignore")


def project_files(preset: str, source: str | None) -> dict[str, bytes]:
    """The content of each file of a new project, by its path within the project."""
    scripts = (f"stages/{each.name}" for each in sorted(_TEMPLATE.glob("stages/*.py")))
    names = "dvc.yaml", "params.yaml", "slurm.sbatch", *IGNORE_FILES, *scripts
    files = {name: (_TEMPLATE / name).read_bytes() for name in names}
    if preset != "demo" or source:
        changes = PRESETS[preset] | {"data.source": source or "data/raw"}
        heading = f"# The preset {preset}. Every key, the most used first; one that is left out takes the demo's value."
        heading += "\n# The docs/ that are named here are in Reelmill's repository."
        _, _, body = files["params.yaml"].decode().replace("\r\n", "\n").partition("\n\n")
        files["params.yaml"] = f"{heading}\n\n{_with_changes(body, changes)}".encode()
    return files


def _with_changes(params: str, changes: dict[str, Any]) -> str:
    """YAML text with new values at these dotted keys. Every comment stays where it is."""
    from ruamel.yaml import YAML  # The benchmark's model parts run without it.
    from ruamel.yaml.representer import RoundTripRepresenter

    class Representer(RoundTripRepresenter):
        """Writes `null` out. It is a subclass because representers are registered for a whole class."""

    Representer.add_representer(type(None), lambda self, _: self.represent_scalar("tag:yaml.org,2002:null", "null"))
    yaml = YAML()
    yaml.Representer = Representer
    yaml.preserve_quotes = True
    yaml.width = 2**16
    yaml.indent(mapping=2, sequence=4, offset=2)

    tree = yaml.load(params)
    for dotted, value in changes.items():
        *parents, key = dotted.split(".")
        section = tree
        for parent in parents:
            section = section[parent]
        if dotted == "buckets.table":  # In place, since the comments above its rows belong to the list.
            section[key].clear()
            section[key].extend(map(_on_one_line, value))
        else:
            section[key] = _on_one_line(value)
    text = io.StringIO()
    yaml.dump(tree, text)
    return text.getvalue()


def _on_one_line(value: Any) -> Any:
    """A value for ruamel.yaml to write in flow style."""
    from ruamel.yaml.comments import CommentedMap, CommentedSeq
    from ruamel.yaml.scalarstring import DoubleQuotedScalarString

    flow: CommentedMap | CommentedSeq
    if isinstance(value, dict):
        flow = CommentedMap(value)
    elif isinstance(value, list):  # Quoted, since with ruamel.yaml's C parser DVC cannot read [3:2].
        flow = CommentedSeq(DoubleQuotedScalarString(each) if isinstance(each, str) else each for each in value)
    else:
        return value
    flow.fa.set_flow_style()
    return flow
