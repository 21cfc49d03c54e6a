"""The rows of a CSV, JSON, JSON Lines, Parquet or Excel file, or of videos.txt with prompts.txt."""

import csv
import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, TextIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline_lib.config.schema import Columns
from pipeline_lib.console import pluralize, printable
from pipeline_lib.dataset.discover import PROMPT_LISTS, VIDEO_LIST
from pipeline_lib.dataset.manifests.columns import (
    Layout,
    NotAManifest,
    Row,
    caption_of,
    names_files,
    no_media_column,
    plain,
    printed_list,
    texts,
)
from pipeline_lib.dataset.text_encoding import Decoder, Undecodable
from pipeline_lib.errors import ReelmillError, StorageError, first_line
from pipeline_lib.tables import check_row_count, is_own_table, most_rows
from pipeline_lib.utils import input_limits
from pipeline_lib.utils.archives import PICTURE_SUFFIXES
from pipeline_lib.utils.object_storage import is_url
from pipeline_lib.utils.parquet_cells import bytes_column, member_name

_DELIMITERS = ",;\t|"
_LINES_BEFORE_A_HEADER = 50
_ROWS_FOR_AN_ESTIMATE = 50_000
_NUMBER = re.compile(r"\s*-?[\d.]+\s*")
_MEDIA_NAME = re.compile(
    r".+\.(mp4|m4v|mov|mkv|webm|avi|m?ts|m2ts|mpe?g|wmv|flv|gif|png|jpe?g|webp|bmp|tiff?|heic|heif|avif)\s*",
    re.IGNORECASE,
)


def read_manifest(path: Path, chosen: Columns, decoder: Decoder | None = None) -> Iterator[Row]:
    """A manifest's rows. Raises `NotAManifest` before the first, or `ReelmillError` at one that is ambiguous."""
    suffix = path.suffix.lower()
    decoder = decoder or Decoder()
    if path.name.lower() == VIDEO_LIST:
        return _two_lists(path, decoder)
    if suffix in (".xls", ".ods", ".numbers"):
        raise NotAManifest("this kind of spreadsheet is not read. Save it as CSV or .xlsx")
    if suffix == ".xlsx":
        return _workbook(path, chosen)
    if suffix == ".parquet":
        return _parquet(path, chosen)
    if suffix == ".json":
        return _json(path, chosen, decoder)
    if suffix in (".jsonl", ".ndjson"):
        return _json_lines(path, chosen, decoder)
    return _csv(path, chosen, decoder)


def _open(path: Path, decoder: Decoder) -> TextIO:
    try:
        return decoder.open(path)
    except Undecodable as error:
        raise NotAManifest(f"{path.name} {error}") from error


@contextmanager
def _errors_at(path: Path, place: list[str]) -> Iterator[None]:
    """Give a parser's errors the file's name and `place[0]`, in which the block keeps its current line or row."""
    try:
        yield
    except csv.Error as error:
        fix = 'Put a text that has quotes or line breaks in "quotes", and double the quotes within it'
        raise ReelmillError(f"{path}, {place[0]}: {printable(str(error))}. {fix}.") from error
    except (ValueError, RecursionError) as error:
        raise ReelmillError(f"{path}, {place[0]}: {error}.") from error
    except (OSError, pa.ArrowException) as error:
        raise ReelmillError(f"{path}, {place[0]}: it is damaged ({first_line(error)}). Fetch it again.") from error


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    def next_line() -> str:
        try:
            return file.readline(input_limits.ROW_CHARACTERS + 1)
        except UnicodeError as error:
            raise ReelmillError(
                f"{path} is not all {file.encoding}. Save it as UTF-8, or set data.encoding."
            ) from error

    for number, line in enumerate(iter(next_line, ""), 1):
        if len(line) > input_limits.ROW_CHARACTERS or "\0" in line:
            if "\0" in line:
                cause = "is not plain text. Save it as UTF-8"
            else:
                cause = f"has over {input_limits.ROW_CHARACTERS:,} characters. Shorten it"
            if number == 1:
                raise NotAManifest(f"its first line {cause}")
            raise ReelmillError(f"{path}, line {number} {cause}.")
        yield line


def _csv(path: Path, chosen: Columns, decoder: Decoder) -> Iterator[Row]:
    with _open(path, decoder) as file:
        yield from _unless_far_too_many(_table(path, _lines(file, path), chosen, "line"), file, path)


def _unless_far_too_many(rows: Iterator[Row], file: TextIO, path: Path) -> Iterator[Row]:
    """Tell from a text file's first rows that it is over the limit, which counting would take minutes to find."""
    yield from islice(rows, _ROWS_FOR_AN_ESTIMATE)
    if (row := next(rows, None)) is not None:
        estimate = round(_ROWS_FOR_AN_ESTIMATE * path.stat().st_size / file.buffer.tell())
        if estimate > 2 * most_rows():  # Later rows may be longer.
            check_row_count(round(estimate, -3), f"{path} has about")
        yield row
        yield from rows


def _workbook(path: Path, chosen: Columns) -> Iterator[Row]:
    """The rows of every sheet of an Excel file that has a column of files."""
    try:
        content = io.BytesIO(path.read_bytes())
        with zipfile.ZipFile(content) as archive:
            if sum(each.file_size for each in archive.infolist()) > input_limits.JSON_BYTES:
                raise ValueError(f"it unpacks to over {input_limits.JSON_BYTES:,} bytes")
        with warnings.catch_warnings(action="ignore"):  # of styles
            sheets = pd.read_excel(content, None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    except (MemoryError, StorageError):
        raise
    except Exception as error:  # A damaged workbook can make its reader raise anything.
        raise NotAManifest(f"it cannot be read as a workbook ({first_line(error)}). Save it as CSV") from error
    refusals: list[NotAManifest] = []
    rows: list[Row] = []
    for name, sheet in sheets.items():
        text = sheet.to_csv(header=False, index=False, quoting=csv.QUOTE_ALL).replace("_x000D_", "\r")
        try:
            rows += _table(path, io.StringIO(text, newline=""), chosen, f"sheet {name!r}, line", has_notes=True)
        except NotAManifest as refusal:
            refusals.append(refusal)
        except ReelmillError as error:  # Beside footage, a workbook is as often a shot list or an account.
            raise NotAManifest(str(error).removeprefix(f"{path}, ").rstrip(".")) from error
    if len(refusals) == len(sheets):
        raise refusals[0]
    return iter(rows)


def _table(path: Path, lines: Iterator[str], chosen: Columns, unit: str, has_notes: bool = False) -> Iterator[Row]:
    """The rows of CSV text. With `has_notes`, cells beyond the header's are no sign of a text that was split."""
    csv.field_size_limit(max(csv.field_size_limit(), input_limits.ROW_CHARACTERS))
    place = [f"{unit} 1"]
    with _errors_at(path, place):
        skipped, delimiter, header, rest = _find_header(lines, chosen)
        layout = Layout.of(header, chosen)
        reader = csv.reader(chain(rest, lines), delimiter=delimiter, strict=True, skipinitialspace=True)
        assert layout
        width = max(number for number, name in enumerate(header, 1) if name.strip())
        place[0] = f"{unit} {skipped + 1}"
        for cells in reader:
            if not has_notes and any(map(str.strip, cells[width:])):
                raise ValueError(
                    f'it has more cells than the header has names. Put a text with a {delimiter!r} in "quotes"'
                )
            if any(map(str.strip, cells)) and cells != header:
                yield from layout.rows(list(map(printed_list, cells)), decimal_comma=delimiter == ";")
            place[0] = f"{unit} {skipped + reader.line_num + 1}"


def _find_header(lines: Iterator[str], chosen: Columns) -> tuple[int, str, list[str], list[str]]:
    """How many lines come before the rows, the delimiter, the header, and the lines that were read beyond it."""
    seen: list[str] = []
    start = list(islice(lines, _LINES_BEFORE_A_HEADER))
    bare: tuple[int, str, list[str], list[str]] | None = None
    for number, line in enumerate(start):
        splits = {each: next(csv.reader([line], delimiter=each, skipinitialspace=True), []) for each in _DELIMITERS}
        for delimiter, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
            layout = Layout.of(cells, chosen)
            if layout and layout.caption is not None:
                return number + 1, delimiter, cells, start[number + 1 :]
            if layout and not bare:  # It may be only a title, such as "Video".
                bare = number + 1, delimiter, cells, start[number + 1 :]
        for delimiter, cells in splits.items():
            if not (seen or bare) and len(cells) == 2 and _MEDIA_NAME.fullmatch(cells[0]):
                if all(_NUMBER.fullmatch(each.rpartition(delimiter)[2]) for each in start[number:] if each.strip()):
                    raise NotAManifest("it gives each file a number. If those are captions, add the header path,text")
                return number, delimiter, ["path", "text"], start[number:]
        seen = max(seen, *([cell for cell in cells if cell.strip()] for cells in splits.values()), key=len)
    if bare:
        return bare
    raise no_media_column(seen)


def _parquet(path: Path, chosen: Columns) -> Iterator[Row]:
    try:
        file = pq.ParquetFile(path.open("rb", buffering=0) if is_url(path) else path)
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise NotAManifest(f"it is not whole Parquet ({first_line(error)}). Fetch it again") from error
    place = ["row 1"]
    with file, _errors_at(path, place):
        names = file.schema_arrow.names
        if is_own_table(file.schema_arrow):
            raise NotAManifest("it is one of Reelmill's own tables. Give the footage's folder or manifest")
        if not (layout := Layout.of(names, chosen)):
            raise no_media_column(names)
        check_row_count(file.metadata.num_rows, f"{path} has")
        names = [names[each] for each in layout.places]
        remark = layout.remark
        layout = Layout.of(names, chosen)
        assert layout
        layout = replace(layout, remark=remark)
        files = [names[each] for each in dict.fromkeys([layout.media, *layout.other_media])]
        files = [name for name in files if bytes_column(file.schema_arrow, name)]
        # Beside the path of a video, a picture is only its thumbnail.
        videos = [name for name in files if name == names[layout.media] or plain(name) != "image"]
        for number, cells in enumerate(_cells_without_files(file, names, files)):
            place[0] = f"row {number + 1}"
            for row in layout.rows(cells):
                if files:
                    holders = files if not row.media or row.media.lower().endswith(PICTURE_SUFFIXES) else videos
                    yield row._replace(cells=tuple(member_name(name, number, row.media) for name in holders))
                else:
                    yield row


def _cells_without_files(file: pq.ParquetFile, names: list[str], files: list[str]) -> Iterator[Sequence[Any]]:
    """Each row's cells. Of a file that is embedded with its path, only the path is read."""
    columns: dict[str, str] = {}
    for name in names:
        kind = file.schema_arrow.field(name).type
        if pa.types.is_struct(kind):
            if kind.get_field_index("path") >= 0:
                columns[name] = f"{name}.path"
        elif name not in files:
            columns[name] = name
    if not columns:
        yield from repeat([None] * len(names), file.metadata.num_rows)
        return
    for batch in file.iter_batches(4096, columns=list(columns.values())):
        table = pa.Table.from_batches([batch]).flatten()
        values = [table[columns[name]].to_pylist() if name in columns else [None] * len(table) for name in names]
        yield from zip(*values, strict=True)


class _Object(dict[str, Any]):
    """A JSON object that remembers a name which is given twice."""

    pairs: Sequence[tuple[str, Any]] = ()

    @classmethod
    def of(cls, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        single = dict(pairs)
        if len(single) == len(pairs):
            return single
        repeated = cls(single)
        repeated.pairs = pairs
        return repeated


# A number stays as it is written, since it may be a caption or a name.
parse_json = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=_Object.of, strict=False).decode


def _json(path: Path, chosen: Columns, decoder: Decoder) -> Iterator[Row]:
    if path.stat().st_size > input_limits.JSON_BYTES:
        raise NotAManifest(f"it is over {input_limits.JSON_BYTES:,} bytes. Save it as JSON Lines or Parquet")
    try:
        content = parse_json(decoder.decode(path.read_bytes(), str(path)))
    except Undecodable as error:
        raise NotAManifest(f"it {error}") from error
    except (ValueError, RecursionError) as error:
        if not str(error).startswith("Extra data"):
            raise NotAManifest(f"it is not valid JSON ({first_line(error)}). Correct it there") from error
        return _json_lines(path, chosen, decoder)
    if isinstance(content, dict):
        pairs = content.pairs if isinstance(content, _Object) else list(content.items())
        lists = [value for _, value in pairs if isinstance(value, list) and value and isinstance(value[0], dict)]
        if not lists and _is_by_column(content, chosen):
            columns = (each.values() if isinstance(each, dict) else each for each in content.values())
            content = [dict(zip(content, cells, strict=True)) for cells in zip(*columns, strict=True)]
        elif not lists and "caption" in path.stem.lower():
            return _by_name(path, pairs, chosen)
        elif any(_MEDIA_NAME.fullmatch(name) for name, _ in pairs):
            if all(isinstance(value, str) and _NUMBER.fullmatch(value) for _, value in pairs):
                raise NotAManifest("it gives each file a number. If those are captions, name it captions.json")
            return _by_name(path, pairs, chosen)
        else:  # Such as one list for training and one for testing.
            named = [each for each in lists if names_files(each[0], chosen)]
            content = [*chain.from_iterable(named)] or max(lists, key=len, default=[content])
    if not isinstance(content, list):
        raise no_media_column([])
    return _records(path, ((f"entry {number}", each) for number, each in enumerate(content, 1)), chosen)


def _is_by_column(content: dict[str, Any], chosen: Columns) -> bool:
    """Whether a JSON object holds a table column by column, as pandas writes one."""
    lengths = {len(each) if isinstance(each, dict | list) else None for each in content.values()}
    return len(lengths) == 1 and None not in lengths and names_files(content, chosen)


def _by_name(path: Path, pairs: Iterable[tuple[str, Any]], chosen: Columns) -> Iterator[Row]:
    place = [""]
    with _errors_at(path, place):
        for name, value in pairs:
            place[0] = f"entry {name[:80]!r}"
            for part in value if isinstance(value, list) and value and isinstance(value[0], dict) else [value]:
                if not isinstance(part, dict):
                    yield Row(name.strip(), texts(part))
                elif layout := Layout.of(["path", *part], chosen.model_copy(update={"media": "path"})):
                    yield from layout.rows([name, *part.values()])


def _json_lines(path: Path, chosen: Columns, decoder: Decoder) -> Iterator[Row]:
    def records(file: TextIO) -> Iterator[tuple[str, Any]]:
        started = False
        for number, line in enumerate(_lines(file, path), 1):
            try:
                if line.strip():
                    yield f"line {number}", parse_json(line)
                    started = True
            except (ValueError, RecursionError) as error:
                cause = f"line {number} is not valid JSON ({getattr(error, 'msg', 'too deep')}). Correct it there"
                if started:
                    raise ReelmillError(f"{path}, {cause}.") from error
                raise NotAManifest(cause) from error

    with _open(path, decoder) as file:
        yield from _unless_far_too_many(_records(path, records(file), chosen), file, path)


def _records(path: Path, records: Iterable[tuple[str, Any]], chosen: Columns) -> Iterator[Row]:
    layouts: dict[tuple[str, ...], Layout | None] = {}
    place = [""]
    with _errors_at(path, place):
        for label, record in records:
            place[0] = label
            if record in ({}, None):
                continue
            names = tuple(record) if isinstance(record, dict) else ()
            if names not in layouts:
                layout = Layout.of(names, chosen)
                if not layout and not layouts:
                    raise no_media_column(names)
                layouts[names] = layout
            if layout := layouts[names]:
                yield from layout.rows(list(record.values()))
            else:
                yield Row("", caption_of(record, chosen) if names else [])


def _two_lists(path: Path, decoder: Decoder) -> Iterator[Row]:
    """The rows of CogVideoX's layout: videos.txt and prompts.txt, paired line by line."""
    prompts = [each for each in sorted(path.parent.iterdir()) if each.name.lower() in PROMPT_LISTS]
    if not prompts:
        raise NotAManifest(f"there is no {PROMPT_LISTS[0]} beside it. Write one, with a caption on each line")
    with _open(path, decoder) as first, _open(prompts[-1], decoder) as second:
        names = [line.strip() for line in _lines(first, path)]
        captions = [line.strip() for line in _lines(second, prompts[-1])]
    filled = [name for name in names if name], [caption for caption in captions if caption]
    if len(filled[0]) == len(filled[1]):
        by_line = [bool(name) == bool(caption) for name, caption in zip(names, captions, strict=False)]
        if names[-1:] != [""] != captions[-1:] and len(names) == len(captions) and not all(by_line):
            cause = f"line {by_line.index(False) + 1} is empty in only one of {path} and {prompts[-1].name}"
            raise ReelmillError(f"{cause}, so they could be paired in two ways. Give both one line for each file.")
        names, captions = filled
    elif len(names) != len(captions):
        files = pluralize(len(filled[0]), "file")
        counts = f"{path} lists {files}, and {prompts[-1].name} {pluralize(len(filled[1]), 'caption')}"
        raise ReelmillError(f"{counts}, so they cannot be paired. Give both one line for each file.")
    return (Row(name, texts(caption)) for name, caption in zip(names, captions, strict=True) if name or caption)
