"""The kinds of value that the command line takes."""

import argparse
import math
from collections.abc import Callable
from typing import Literal


def whole(lowest: int, highest: int = 2**32 - 1) -> Callable[[str], int]:
    """An argparse type for an integer within these bounds."""

    def parse(text: str) -> int:
        if not (text.isdecimal() and lowest <= int(text) <= highest):
            raise argparse.ArgumentTypeError(f"{text} is not a whole number from {lowest} to {highest}")
        return int(text)

    return parse


def step(text: str) -> int | Literal["best"]:
    """An argparse type for a run's step."""
    if text == "best":
        return "best"
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is neither a step's number nor best")
    return int(text)


def number(lowest: float, highest: float) -> Callable[[str], float]:
    """An argparse type for a float within these bounds."""

    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not lowest <= value <= highest:
            raise argparse.ArgumentTypeError(f"{text} is not a number from {lowest:g} to {highest:g}")
        return value

    return parse


def text(value: str) -> str:
    """An argparse type for text, which refuses bytes that are not UTF-8."""
    try:
        value.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError("it is not valid UTF-8; set the terminal's encoding to that") from None
    return value
