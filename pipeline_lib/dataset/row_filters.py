"""`data.filters`: which files and parts of files a manifest's own columns rule out."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pyarrow as pa

from pipeline_lib.config.rules import Rule, as_number
from pipeline_lib.dataset.manifests.columns import cell_text, plain
from pipeline_lib.dataset.reasons import ReasonCode

_Part = tuple[str, float | None, float | None]
# A bit for each rule that a row meets, and the reason if it fails one.
JUDGEMENT = {"passed": pa.uint64(), "failed": pa.string()}


class RowFilters:
    """For one source. Several manifests may have values for one file, and it must pass them all."""

    def __init__(self, rules: Iterable[str]) -> None:
        self._rules = list(dict.fromkeys(map(Rule.parse, rules)))
        self.columns = tuple(plain(rule.column) for rule in self._rules)
        self._known = 0  # a bit for each rule that anything has a value for

    @property
    def idle(self) -> list[Rule]:
        """The rules for whose column this source has no value at all. They do not apply to it."""
        return [rule for number, rule in enumerate(self._rules) if not self._known >> number & 1]

    def judge(self, values: Mapping[str, str]) -> tuple[int, str]:
        """The `JUDGEMENT` of a row's values, which are by the plain names of their columns."""
        passed = 0
        failed = ""
        for number, (rule, column) in enumerate(zip(self._rules, self.columns, strict=True)):
            if not (cell := values.get(column)):
                continue
            self._known |= 1 << number
            if rule.holds(cell):
                passed |= 1 << number
            elif not failed:
                remark = ", which is no number" if rule.is_order and as_number(cell) is None else ""
                failed = _reason(rule, f"it is {cell[:40]}{remark}")
        return passed, failed

    def judged(self, entries: pa.Table, rows: pa.Table, record_of: Callable[[str], Mapping[str, Any]]) -> pa.Table:
        """Entries with the `JUDGEMENT` of all `rows` for them. `record_of` reads the JSON beside a file.

        A part of a file has the values of the whole file too.
        """
        found: dict[_Part, tuple[int, str]] = {}

        def add(part: _Part, passed: int, failed: str) -> None:
            passed_before, failed_before = found.get(part, (0, ""))
            found[part] = passed_before | passed, failed_before or failed

        for part, passed, failed in zip(
            _parts(rows), rows["passed"].to_pylist(), rows["failed"].to_pylist(), strict=True
        ):
            add(part, passed, failed)
        parts = _parts(entries)
        every_rule = (1 << len(self._rules)) - 1
        for path in dict.fromkeys(part[0] for part in parts if found.get(part, (0, ""))[0] != every_rule):
            values = {plain(name): cell_text(each) for name, each in record_of(path).items()}
            add((path, None, None), *self.judge(values))
        for part in parts:
            add(part, *found.get((part[0], None, None), (0, "")))
        for place, (name, kind) in enumerate(JUDGEMENT.items()):
            entries = entries.append_column(name, pa.array([found[part][place] for part in parts], kind))
        return entries

    def applied(self, entries: pa.Table) -> pa.Table:
        """With a `problem` for each entry that is ruled out. All of the source's must have been `judged`."""
        rows = zip(*(entries[name].to_pylist() for name in ("problem", "failed", "passed")), strict=True)
        problems = [own or failed or self._lacking(passed) for own, failed, passed in rows]
        return entries.drop_columns("problem").append_column("problem", pa.array(problems, pa.string()))

    def _lacking(self, passed: int) -> str:
        lacking = self._known & ~passed
        return _reason(self._rules[lacking.bit_length() - 1], "it has no such value") if lacking else ""


def _parts(rows: pa.Table) -> list[_Part]:
    return list(zip(*(rows[name].to_pylist() for name in ("path", "start", "end")), strict=True))


def _reason(rule: Rule, cause: str) -> str:
    return ReasonCode.FILTERED.reason(f" {rule} (data.filters): {cause}")
