"""The rules of `data.filters`, such as `aesthetic >= 4.5`."""

import math
import operator
import re
from contextlib import suppress
from typing import NamedTuple, Self

_COMPARISONS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
}
_TRUTHS = {"true": 1.0, "false": 0.0}
MOST_RULES = 64  # Each is a bit in a column of the rows.
_RULE = re.compile(rf"([^<>=!]*\w[^<>=!]*)({'|'.join(_COMPARISONS)})([^<>=!]+)")


class Rule(NamedTuple):
    column: str
    sign: str
    value: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises `ValueError`, with the fix."""
        match = _RULE.fullmatch(text)
        if not match or not match[3].strip():
            signs = ", ".join(_COMPARISONS)
            raise ValueError(f"should be one column, one of {signs} and a value, such as aesthetic >= 4.5")
        rule = cls(match[1].strip(), match[2], match[3].strip().strip("'\""))
        if rule.is_order and as_number(rule.value) is None:
            raise ValueError(f"should have a number after {rule.sign}, with a decimal point")
        return rule

    @property
    def is_order(self) -> bool:
        return self.sign not in ("==", "!=")

    def holds(self, cell: str) -> bool:
        """Numbers are compared as numbers, with true as 1 and false as 0, and anything else as text in any case."""
        found = _TRUTHS.get(cell.casefold(), as_number(cell))
        wanted = _TRUTHS.get(self.value.casefold(), as_number(self.value))
        if found is not None and wanted is not None:
            return bool(_COMPARISONS[self.sign](found, wanted))
        return not self.is_order and bool(_COMPARISONS[self.sign](cell.casefold(), self.value.casefold()))

    def __str__(self) -> str:
        return " ".join(self)


def as_number(text: str) -> float | None:
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    return None
