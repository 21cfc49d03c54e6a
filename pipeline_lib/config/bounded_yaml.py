"""Parse YAML, but refuse a document whose nesting or aliases would take all the stack or memory."""

from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import Composer, ComposerError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from pipeline_lib.utils import input_limits

_CHARACTERS_A_NODE = 256  # A long text counts as several, since an alias can repeat it.


def load_yaml(content: bytes) -> Any:
    # ruamel.yaml, as in DVC: PyYAML would read 1e-5 as text and 16:9 as a number.
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = _BoundedComposer
    try:
        return yaml.load(content)
    except (LookupError, TypeError, AttributeError, AssertionError, OverflowError) as error:  # as for `!!bool maybe`
        raise YAMLError(f"a value does not suit its tag, or cannot be a key ({error})") from error


class _BoundedComposer(Composer):
    def __init__(self, loader: Any = None) -> None:
        super().__init__(loader)
        self._depth = 0
        self._parsed = 0
        self._extents: dict[int, tuple[int, int]] = {}  # of each finished node: its nodes and levels, aliases expanded

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark = self.parser.peek_event().start_mark
        self._depth += 1
        self._parsed += 1
        _check(self._parsed, self._depth, mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(node, ScalarNode) and "\0" in node.value:  # as in "D:\01"
            problem = "a text holds the character NUL; put one with backslashes in 'single quotes'"
            raise ComposerError(problem=problem, problem_mark=mark)
        if id(node) not in self._extents:
            if node.end_mark is None:
                raise ComposerError(problem="this alias is inside what it stands for", problem_mark=mark)
            self._extents[id(node)] = self._extent(node)
        _check(*self._extents[id(node)], mark)
        return node

    def _extent(self, node: Node) -> tuple[int, int]:
        if isinstance(node, ScalarNode):
            return 1 + len(node.value) // _CHARACTERS_A_NODE, 1
        children = [each for pair in node.value for each in pair] if isinstance(node, MappingNode) else node.value
        extents = [self._extents[id(child)] for child in children]
        return 1 + sum(nodes for nodes, _ in extents), 1 + max((levels for _, levels in extents), default=0)


def _check(nodes: int, levels: int, mark: Any) -> None:
    if nodes > input_limits.YAML_NODES:
        raise ComposerError(
            problem=f"there are over {input_limits.YAML_NODES:,} values, with aliases", problem_mark=mark
        )
    if levels > input_limits.YAML_LEVELS:
        raise ComposerError(problem=f"values are nested over {input_limits.YAML_LEVELS} deep", problem_mark=mark)
