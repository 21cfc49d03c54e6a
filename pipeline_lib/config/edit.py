"""Change keys in the text of a `params.yaml`, and leave its comments and order as they are."""

import io
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.representer import RoundTripRepresenter
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

_TABLE = "buckets.table"
_LONGEST_LINE = 80  # of a list, beyond which each entry gets a line


class _Representer(RoundTripRepresenter):
    """Writes `null` out. It is a subclass because representers are registered for a whole class."""


_Representer.add_representer(type(None), lambda self, _: self.represent_scalar("tag:yaml.org,2002:null", "null"))


def with_changes(params: bytes, changes: Mapping[str, Any]) -> bytes:
    """The YAML with new values at these dotted keys. A key that it lacks is added to its section."""
    yaml = YAML()
    yaml.Representer = _Representer
    yaml.preserve_quotes = True
    yaml.width = 2**16
    yaml.indent(mapping=2, sequence=4, offset=2)

    tree = yaml.load(params.replace(b"\r\n", b"\n")) or CommentedMap()
    added: Counter[int] = Counter()  # by section
    for dotted, value in changes.items():
        *parents, key = dotted.split(".")
        section = tree
        for parent in parents:
            if not isinstance(section.get(parent), dict):
                section[parent] = CommentedMap()
            section = section[parent]
        if dotted == _TABLE and isinstance(section.get(key), list):
            section[key].clear()  # In place, since the comments above its rows belong to the list.
            section[key].extend(map(_styled, value))
        elif key in section:
            section[key] = _styled(value)
        else:  # At the top, since what follows a section's last key is the next section's comments.
            section.insert(added[id(section)], key, _styled(value))
            added[id(section)] += 1
    text = io.BytesIO()
    yaml.dump(tree, text)
    return text.getvalue()


def _styled(value: Any) -> Any:
    styled: CommentedMap | CommentedSeq
    if isinstance(value, dict):
        styled = CommentedMap(value)
    elif isinstance(value, list | tuple):  # Quoted, since with ruamel.yaml's C parser DVC cannot read [3:2].
        styled = CommentedSeq(DoubleQuotedScalarString(each) if isinstance(each, str) else each for each in value)
        if len(str(value)) > _LONGEST_LINE:
            return styled
    else:
        return value
    styled.fa.set_flow_style()
    return styled
