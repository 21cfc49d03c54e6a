"""Which columns of a manifest hold what, and what their cells mean."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline_lib.config.schema import Columns
from pipeline_lib.dataset.extra_inputs import ExtraInput, Role
from pipeline_lib.dataset.text_encoding import clean_caption
from pipeline_lib.errors import ReelmillError

# Of several, the first in this order counts.
_USUAL = {
    "media": ("path", "video", "video_path", "image_path", "media_path", "file_name", "image", "file_path", "file"),
    "caption": ("text", "caption", "prompt", "cap", "captions", "description", "name"),
    "start": ("start", "start_time", "start_s", "start_sec", "start_seconds", "start_timestamp", "begin"),
    "end": ("end", "end_time", "end_s", "end_sec", "end_seconds", "end_timestamp", "stop", "stop_time"),
}
# Those of musubi-tuner, DiffSynth and LTX's trainer.
_USUAL_INPUTS = {
    Role.CONTROL: (
        *("control", "control_path", "control_video", "vace_video", "in_context_videos"),
        *("reference_video", "reference_path", "ref_media_path"),
    ),
    Role.MASK: ("mask", "mask_path", "vace_video_mask", "video_mask"),
    Role.REFERENCE: ("reference", "reference_image", "reference_images", "vace_reference_image"),
    Role.LOSS_MASK: ("loss_mask", "loss_mask_path"),
}
_INVERTED = "videomask"  # LTX's is white where the clip is kept.
_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?(\d+(?:[.,]\d*)?(?:[eE][-+]?\d{1,2})?|\.\d+)\s*s?", re.ASCII)
_FRAME = re.compile(r"\s*\d{1,12}(\.0*)?\s*", re.ASCII)
_LIKE_A_TIME = re.compile(r"(clip|scene)?(start|begin|end|stop)(frame|ms|milli\w*|idx|index|pts|time\w*|sec\w*)?")
_LIKE_AN_ORDER = re.compile(r"keep|skip|exclude|use|split|cut|crop(top|bottom|left|right)?|(num)?repeats?|weight")
_NO_VALUE = ("", "na", "n/a", "nan", "none", "null")


class NotAManifest(ReelmillError):
    """Raised before a file's first row. In a folder, such a file is only something else."""


class ChosenColumns(Columns):
    others: tuple[str, ...] = ()  # the plain names of further columns whose values are wanted


class Row(NamedTuple):
    media: str  # as written
    captions: list[str]
    start: float | None = None
    end: float | None = None
    remark: str = ""  # what a user should check in the manifest that this is a row of
    in_frames: bool = False  # whether `start` and `end` count frames
    cells: tuple[str, ...] = ()  # the names, within the manifest, of those that may hold the file itself
    inputs: tuple[ExtraInput, ...] = ()  # with their paths as written
    values: dict[str, str] | None = None  # of `ChosenColumns.others`


def plain(name: object) -> str:
    """A column's name without letter case, spaces and the like: `File Name` and `filename` are `file_name`."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


_PLAIN = {role: [plain(name) for name in names] for role, names in _USUAL.items()}


@dataclass(frozen=True)
class Layout:
    """The indexes of the columns that are read."""

    media: int
    caption: int | None
    start: int | None
    end: int | None
    folder: int | None = None  # WebVid's page_dir
    length: int | None = None  # in the place of an end
    spans: int | None = None  # Panda-70M's list of starts and ends, one for each of a list of captions
    cut: int | None = None  # Open-Sora-Plan's first frame and the one after its last
    first_frame: int | None = None
    end_frame: int | None = None
    other_media: tuple[int, ...] = ()  # for the rows whose `media` is empty, as where videos and images are mixed
    remark: str = ""
    inputs: tuple[tuple[int, ExtraInput], ...] = ()  # the columns of extra inputs, each with what its cells are
    others: tuple[tuple[int, str], ...] = ()  # the columns of `Row.values`, each with its plain name

    @classmethod
    def of(cls, header: Sequence[object], chosen: Columns) -> "Layout | None":
        """The layout of a manifest with this header. None if it has no column of files.

        Of the extra inputs, it reads those for which `chosen` names a column, under that name or a usual one.
        """
        names = [plain(each) for each in header]

        def place(*spellings: str) -> int | None:
            return next((names.index(each) for each in spellings if each in names), None)

        wanted = {role: plain(name) for role in _USUAL if (name := getattr(chosen, role))}

        def place_of(role: str) -> int | None:
            if role in wanted:
                return place(wanted[role], *_PLAIN[role])
            return place(*_PLAIN[role])

        media = place_of("media")
        caption = place_of("caption")
        start = place_of("start")
        end = place_of("end")
        folder = None
        if media is None:
            folder = place("pagedir")
            media = place("videoid")
        if media is None:
            return None
        # Sources differ, so one may lack a chosen column of files or times. Other captions would be a silent mistake.
        if chosen.caption and caption is not None and wanted["caption"] not in names:
            raise ValueError(
                f"it has no column {chosen.caption} (data.columns.caption), only {_shown(header)}. Name one"
            )
        length = place("duration") if start is not None and end is None else None
        others = tuple(names.index(each) for each in _PLAIN["media"] if each in names and "media" not in wanted)
        absent = [role for role, name in wanted.items() if name not in names]
        cut = place("cut")
        first_frame = place("startframe", "framestart")
        end_frame = place("endframe", "frameend")
        if start is not None or end is not None:
            cut = None
            first_frame = None
            end_frame = None
        elif first_frame is None or end_frame is None:
            first_frame = None
            end_frame = None
        unread = [
            header[at]
            for at, name in enumerate(names)
            if _LIKE_A_TIME.fullmatch(name) and at not in (start, end, first_frame, end_frame)
        ]
        remark = ""
        if absent:
            remark = f"it has no column {getattr(chosen, absent[0])} (data.columns.{absent[0]}), only {_shown(header)}"
        elif unread and None in (start, end):
            remark = f"it is read without {_shown(unread)}; data.columns.start and data.columns.end name seconds"
        elif start is not None and end is None and length is None:
            remark = "it has starts and no ends, so each part runs to its file's end; data.columns.end names them"
        if orders := [header[at] for at, name in enumerate(names) if _LIKE_AN_ORDER.fullmatch(name) and at != cut]:
            remark = "; ".join(filter(None, [remark, f"it is read without {_shown(orders)}"]))
        if caption == media:
            caption = None
        inputs, about_inputs = _input_columns(header, chosen)
        remark = "; ".join(filter(None, [remark, *about_inputs]))
        times = start, end, folder, length, place("timestamp"), cut, first_frame, end_frame
        further = chosen.others if isinstance(chosen, ChosenColumns) else ()
        valued = tuple((names.index(name), name) for name in further if name in names)
        return cls(media, caption, *times, others, remark, inputs, valued)

    @property
    def places(self) -> list[int]:
        single = (each for each in vars(self).values() if isinstance(each, int))
        return sorted({*self.other_media, *single, *(place for place, _ in (*self.inputs, *self.others))})

    def rows(self, cells: Sequence[Any], decimal_comma: bool = False) -> Iterator[Row]:
        """The rows that one line's cells give. Raises `ValueError`, with the cause and the fix."""
        inputs = tuple(
            extra._replace(path=path)
            for place, extra in self.inputs
            if place < len(cells)
            for cell in _listed(cells[place])
            if (path := _path(cell)) and path.lower() != "nan"
        )
        values = {name: cell_text(cells[place], decimal_comma) for place, name in self.others if place < len(cells)}
        for row in self._rows(cells, decimal_comma):
            yield row._replace(inputs=inputs, values=values) if inputs or values else row

    def _rows(self, cells: Sequence[Any], decimal_comma: bool) -> Iterator[Row]:
        def cell(place: int | None) -> Any:
            return cells[place] if place is not None and place < len(cells) else None

        media = _path(cell(self.media)) or next(filter(None, (_path(cell(each)) for each in self.other_media)), "")
        if media and (folder := cell(self.folder)):
            media = f"{str(folder).strip()}/{media}"
        if spans := _spans(cell(self.spans)):
            captions = _listed(cell(self.caption))
            if len(captions) != len(spans):
                raise ValueError(f"it has {len(spans)} timestamps and {len(captions)} captions. Give one for each")
            for (start, end), caption in zip(spans, captions, strict=True):
                yield Row(media, texts(caption), parse_time(start, False), parse_time(end, False))
            return
        cut = []
        if self.cut is not None:
            cut = _listed(cell(self.cut))
        elif self.first_frame is not None:
            cut = [cell(self.first_frame), cell(self.end_frame)]
        if cut and any(str(each).strip().lower() not in _NO_VALUE for each in cut):
            if len(cut) == 2 and all(_FRAME.fullmatch(str(each)) for each in cut) and float(cut[0]) < float(cut[1]):
                yield Row(media, texts(cell(self.caption)), float(cut[0]), float(cut[1]), self.remark, in_frames=True)
            else:
                remark = "some rows are read without their cut or frames, which are not two rising frame numbers"
                yield Row(media, texts(cell(self.caption)), remark="; ".join(filter(None, [self.remark, remark])))
            return
        start = None
        end = None
        if self.start is not None or self.end is not None:
            start = parse_time(cell(self.start), decimal_comma)
            end = parse_time(cell(self.end), decimal_comma)
            length = parse_time(cell(self.length), decimal_comma)
            if length is not None:
                end = (start or 0) + length
        yield Row(media, texts(cell(self.caption)), start, end, self.remark)


def _input_columns(header: Sequence[object], chosen: Columns) -> tuple[tuple[tuple[int, ExtraInput], ...], list[str]]:
    """`Layout.inputs`, and remarks on the columns that are lacking or are not read."""
    names = [plain(each) for each in header]
    inputs = []
    remarks = []
    for role, usual in _USUAL_INPUTS.items():
        own = getattr(chosen, role)
        found = next((names.index(each) for each in map(plain, filter(None, (own, *usual))) if each in names), None)
        if own and own not in usual and plain(own) not in names:
            remarks.append(f"it has no column {own} (data.columns.{role}), only {_shown(header)}")
        if found is not None and own:
            inputs.append((found, ExtraInput(role, "", is_inverted=names[found] == _INVERTED)))
        elif found is not None:
            remarks.append(f"it is read without {_shown([header[found]])}; see train.control and train.loss_mask")
    return tuple(inputs), remarks


def names_files(header: Iterable[object], chosen: Columns) -> bool:
    return Layout.of(list(header), Columns(media=chosen.media)) is not None


def caption_of(record: dict[str, Any], chosen: Columns) -> list[str]:
    """The captions in a JSON object that is about one file."""
    by_name = {plain(name): value for name, value in record.items()}
    names = _PLAIN["caption"][:-2]
    if chosen.caption and plain(chosen.caption):
        names = [plain(chosen.caption), *names]
    return next((found for name in names if (found := texts(by_name.get(name)))), [])


def texts(value: Any) -> list[str]:
    """A cell's captions. Whatever it looks like, it is text."""
    if isinstance(value, str):
        return [text] if (text := clean_caption(value)) else []
    if isinstance(value, list | tuple):
        return [text for each in value for text in texts(each)]
    if isinstance(value, dict):
        raise ValueError("its caption is a group of fields. Give a text, or a list of them")
    if isinstance(value, bytes):
        return texts(value.decode(errors="replace"))
    if isinstance(value, bool):
        return [str(value).lower()]
    if value is None or value != value:  # NaN differs from itself.
        return []
    return [str(value)]


def cell_text(value: Any, decimal_comma: bool = False) -> str:
    """For a rule to compare. Empty if the cell has no value."""
    text = str(value).strip()
    if decimal_comma and re.fullmatch(r"-?\d+,\d+", text):
        return text.replace(",", ".")
    return "" if text.lower() in _NO_VALUE else text


def no_media_column(header: Iterable[object]) -> NotAManifest:
    return NotAManifest(
        f"it has no column of files, such as path or file_name, but {_shown(header)}. Name one in data.columns.media"
    )


def printed_list(cell: str) -> str | list[str]:
    """A CSV cell as a list, if JSON or Python printed it from one. Anything else in brackets is a caption."""
    if not (cell.startswith(("['", '["')) and cell.endswith("]")):
        return cell
    found = _listed(cell)
    spellings = repr(found), json.dumps(found, default=str), json.dumps(found, default=str, ensure_ascii=False)
    is_list = all(isinstance(each, str) for each in found)
    return found if is_list and cell.replace(" ", "") in (each.replace(" ", "") for each in spellings) else cell


def _path(cell: Any) -> str:
    path = cell.get("path") if isinstance(cell, dict) else cell
    if isinstance(path, list) and any(isinstance(each, dict | bytes) for each in path):
        raise ValueError("it holds a list of files. Give each a row, or join them into a video")
    if isinstance(path, bytes) or (isinstance(cell, dict) and not path):
        raise ValueError("it gives no path. Give the path of a file; only Parquet may hold the files themselves")
    return str(path or "").strip()


def _shown(header: Iterable[object]) -> str:
    return ", ".join(str(each)[:30] for each in list(header)[:12]) or "nothing"


def _listed(value: Any) -> list[Any]:
    """A cell as a list. A CSV holds one as Python prints it, and any other value is a list of one."""
    try:
        if isinstance(value, str) and value.lstrip().startswith("["):
            value = ast.literal_eval(value)
    except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
        return [value]
    return list(value) if isinstance(value, list | tuple) else [value]


def _spans(value: Any) -> list[Any]:
    spans = _listed(value) if value else []
    if len(spans) == 2 and not any(isinstance(each, list | tuple) for each in spans):
        return [spans]
    return spans if all(isinstance(each, list | tuple) and len(each) == 2 for each in spans) else []


def parse_time(value: Any, decimal_comma: bool) -> float | None:
    if hasattr(value, "total_seconds"):
        return float(value.total_seconds())
    text = str(value).strip()
    if value is None or value != value or text.lower() in _NO_VALUE:
        return None
    if not (match := _TIME.fullmatch(text)):
        raise ValueError(f"{text[:40]!r} is not a time. Write seconds, such as 75.5, or h:mm:ss, such as 0:01:15.5")
    if not decimal_comma and re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise ValueError(f"{text!r} may have a decimal comma or a thousands mark. Use a point, or neither")
    hours, minutes, seconds = (float((each or "0").replace(",", ".")) for each in match.groups())
    return 3600 * hours + 60 * minutes + seconds
