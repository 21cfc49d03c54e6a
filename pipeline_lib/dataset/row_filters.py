"""`data.filters`: which files and parts of files a manifest's own columns rule out."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pyarrow as pa

from pipeline_lib.config.rules import Rule, as_number
from pipeline_lib.dataset.manifests.columns import cell_text, plain
from pipeline_lib.dataset.reasons import ReasonCode

_Part = tuple[str, float | None, float | None]


class RowFilters:
    """For one source. Several manifests may have values for one file, and it must pass them all."""

    def __init__(self, rules: Iterable[str]) -> None:
        self._rules = list(dict.fromkeys(map(Rule.parse, rules)))
        self.columns = tuple(plain(rule.column) for rule in self._rules)
        self._passed: dict[_Part, int] = {}  # a bit for each rule that it has a value for
        self._failed: dict[_Part, str] = {}
        self._known = 0  # a bit for each rule that anything has a value for

    @property
    def idle(self) -> list[Rule]:
        """The rules for whose column this source has no value at all. They do not apply to it."""
        return [rule for number, rule in enumerate(self._rules) if not self._known >> number & 1]

    def add(self, part: _Part, values: Mapping[str, str]) -> None:
        """A file's name with its start and end, if any, and its values by the plain names of their columns."""
        for number, (rule, column) in enumerate(zip(self._rules, self.columns, strict=True)):
            if not (cell := values.get(column)):
                continue
            self._known |= 1 << number
            if rule.holds(cell):
                self._passed[part] = self._passed.get(part, 0) | 1 << number
            else:
                remark = ", which is no number" if rule.is_order and as_number(cell) is None else ""
                self._failed.setdefault(part, _reason(rule, f"it is {cell[:40]}{remark}"))

    def applied(self, entries: pa.Table, record_of: Callable[[str], Mapping[str, Any]]) -> pa.Table:
        """With a `problem` for each entry that is ruled out. `record_of` reads the JSON beside a file."""
        parts = list(zip(*(entries[name].to_pylist() for name in ("path", "start", "end")), strict=True))
        every_rule = (1 << len(self._rules)) - 1
        for path in dict.fromkeys(part[0] for part in parts if self._passed.get(part) != every_rule):
            self.add((path, None, None), {plain(name): cell_text(each) for name, each in record_of(path).items()})
        problems = [own or self._verdict(part) for part, own in zip(parts, entries["problem"].to_pylist(), strict=True)]
        return entries.drop_columns("problem").append_column("problem", pa.array(problems, pa.string()))

    def _verdict(self, part: _Part) -> str:
        """A part of a file has the values of the whole file too."""
        whole = part[0], None, None
        if failed := self._failed.get(part) or self._failed.get(whole):
            return failed
        lacking = self._known & ~(self._passed.get(part, 0) | self._passed.get(whole, 0))
        return _reason(self._rules[lacking.bit_length() - 1], "it has no such value") if lacking else ""


def _reason(rule: Rule, cause: str) -> str:
    return ReasonCode.FILTERED.reason(f" {rule} (data.filters): {cause}")
