"""`edits.csv`, in which a person overrules curation and captions: reading and writing it. See docs/review.md."""

import csv
import io
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice, product
from pathlib import Path
from typing import TypeVar

from pipeline_lib.dataset.manifests.columns import parse_time, plain
from pipeline_lib.dataset.text_encoding import Decoder, Undecodable, clean_caption
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import write_text
from pipeline_lib.utils import input_limits
from pipeline_lib.window import CROP_COLUMNS

Value = TypeVar("Value")

COLUMNS = ("path", "start", "end", "keep", "caption", "split", *CROP_COLUMNS, "join", "source")
_USUAL_COLUMNS = COLUMNS[:-2]  # The others are written only once a row needs them.
_DELIMITERS = ",;\t"
_LINES_BEFORE_THE_HEADER = 20
_SWITCH = dict.fromkeys(("yes", "true", "1", "y"), True) | dict.fromkeys(("no", "false", "0", "n"), False)
_KEEP = _SWITCH | {"keep": True, "drop": False}
_SPLITS = {"train": "train", "training": "train"} | dict.fromkeys(("validation", "val", "holdout"), "holdout")
# A spreadsheet would run such a cell as a formula. An apostrophe before it makes it text.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


@dataclass(frozen=True, slots=True)
class Edit:
    """One row. None leaves a thing as it is."""

    cells: Mapping[str, str]  # as written, by column; with any columns of the user's own
    line: int
    path: str
    source: str
    start: float | None
    end: float | None
    keep: bool | None
    caption: str | None
    split: str | None
    crop: tuple[int | None, ...]  # by CROP_COLUMNS
    join: bool

    @classmethod
    def parse(cls, cells: Mapping[str, str], line: int = 0, decimal_comma: bool = False) -> "Edit":
        """Raises ValueError, with the column and the fix."""
        if not cells.get("path", "").strip():
            raise ValueError("path is empty. Give the file's path within data.source")
        start = parse_time(cells.get("start"), decimal_comma)
        end = parse_time(cells.get("end"), decimal_comma)
        if start is not None and end is not None and (end < start or 0 < end == start):
            raise ValueError(f"its end, {end:g}, is not after its start, {start:g}. Correct the times")
        caption = clean_caption(cells.get("caption", ""))
        if len(caption) > input_limits.CAPTION_BYTES:
            raise ValueError(f"its caption is over {input_limits.CAPTION_BYTES:,} characters. Shorten it")
        return cls(
            cells=cells,
            line=line,
            path=comparable_path(cells["path"]),
            source=comparable_path(cells.get("source", "")),
            start=start,
            end=end or None,  # An image's is 0.
            keep=_choice(cells, "keep", _KEEP, "yes or no"),
            caption=caption or None,
            split=_choice(cells, "split", _SPLITS, "train or validation"),
            crop=tuple(_pixels(cells, name) for name in CROP_COLUMNS),
            join=bool(_choice(cells, "join", _SWITCH, "yes or no")),
        )

    @property
    def has_times(self) -> bool:
        return self.start is not None or self.end is not None


@dataclass(frozen=True)
class EditsFile:
    rows: list[Edit] = field(default_factory=list)
    columns: tuple[str, ...] = _USUAL_COLUMNS
    delimiter: str = ","
    title: str = ""  # any lines above the header

    @classmethod
    def read(cls, path: Path, encoding: str | None = None) -> "EditsFile":
        """It has no rows if there is no such file."""
        if not path.exists():
            return cls()
        try:
            text = Decoder(encoding).decode(path.read_bytes(), path.name)
        except Undecodable as error:
            raise ReelmillError(f"{path.name} {error}.") from error
        if not text.strip():
            return cls()
        csv.field_size_limit(max(csv.field_size_limit(), input_limits.ROW_CHARACTERS))
        lines = io.StringIO(text, newline="")
        header_line, delimiter, columns = _read_header(lines, path)
        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
        rows = []
        line = header_line + 1
        try:
            for cells in reader:
                if any(map(str.strip, cells[len(columns) :])):
                    raise ValueError(f'it has more cells than the header. Put a text with a {delimiter!r} in "quotes"')
                if any(map(str.strip, cells)):
                    named = dict(zip(columns, map(_without_guard, cells), strict=False))
                    rows.append(Edit.parse(named, line, decimal_comma=delimiter == ";"))
                line = header_line + reader.line_num + 1
        except csv.Error as error:
            raise ReelmillError(f"{path.name}, line {line}: {error}. Check the quotes there.") from error
        except ValueError as error:
            raise ReelmillError(f"{path.name}, line {line}: {error}.") from error
        title = "".join(islice(io.StringIO(text, newline=""), header_line - 1))
        return cls(rows, columns, delimiter, title)

    @property
    def own_columns(self) -> list[str]:
        """Those that Reelmill does not know, and keeps as they are."""
        return [name for name in self.columns if name not in COLUMNS]

    def write(self, path: Path) -> None:
        added = [name for name in COLUMNS if name not in self.columns and any(row.cells.get(name) for row in self.rows)]
        columns = [*self.columns, *added]
        table = [[_guarded(row.cells.get(name, "")) for name in columns] for row in self.rows]
        times = [place for place, name in enumerate(columns) if name in ("start", "end")]
        if self.delimiter == ";" and any("," in cells[place] for cells in table for place in times):
            for cells, place in product(table, times):  # That spreadsheet would take a point for a thousands mark.
                cells[place] = cells[place].replace(".", ",")
        text = io.StringIO()
        writer = csv.writer(text, delimiter=self.delimiter, lineterminator="\n")
        writer.writerow(map(_guarded, columns))
        writer.writerows(table)
        # Without the mark, Excel takes it for a legacy encoding.
        write_text(path, "\N{BYTE ORDER MARK}" + self.title + text.getvalue())


def comparable_path(path: str) -> str:
    """The same however the system or the person wrote its slashes and accents."""
    return unicodedata.normalize("NFC", path).strip().replace("\\", "/").removeprefix("./").rstrip("/")


def _read_header(lines: io.StringIO, path: Path) -> tuple[int, str, tuple[str, ...]]:
    """Its line number, its delimiter and its columns."""
    known = {plain(name): name for name in COLUMNS}
    for number in range(1, _LINES_BEFORE_THE_HEADER + 1):
        line = lines.readline()
        delimiter = max(_DELIMITERS, key=line.count)
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        while cells and not cells[-1].strip():
            cells.pop()
        columns = tuple(
            known.get(plain(cell), _without_guard(cell) or f"column {place}") for place, cell in enumerate(cells, 1)
        )
        if "path" in columns:
            if repeated := [name for name in columns if columns.count(name) > 1]:
                raise ReelmillError(f"{path.name} has two columns named {repeated[0]}. Delete or rename one.")
            return number, delimiter, columns
    raise ReelmillError(
        f"{path.name} has no column named path. Save it as CSV, with the header {','.join(_USUAL_COLUMNS)}"
    )


def _choice(cells: Mapping[str, str], column: str, choices: Mapping[str, Value], valid: str) -> Value | None:
    word = cells.get(column, "").strip().lower().removesuffix(".0")
    if word and word not in choices:
        raise ValueError(f"{column} is {word[:40]!r}. Write {valid}, or leave it empty")
    return choices.get(word)


def _pixels(cells: Mapping[str, str], column: str) -> int | None:
    text = cells.get(column, "").strip()
    if not text:
        return None
    if not (number := re.fullmatch(r"(\d{1,6})([.,]0{1,2})?", text, re.ASCII)):
        raise ValueError(f"{column} is {text[:40]!r}. Write a whole number of pixels, or leave it empty")
    return int(number[1])


def _guarded(cell: str) -> str:
    return f"'{cell}" if cell and _FORMULA.match(cell) else cell


def _without_guard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
