"""List a source's files with their captions, from sidecars and manifests, before any file is probed."""

import json
import os
import posixpath
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from pipeline_lib.config.schema import Columns, Data
from pipeline_lib.console import pluralize
from pipeline_lib.dataset.discover import Found, discover, prefetch_objects
from pipeline_lib.dataset.entries import EntryRows
from pipeline_lib.dataset.extra_files import ExtraFinder
from pipeline_lib.dataset.extra_inputs import ExtraInput, Role, WantedInputs
from pipeline_lib.dataset.manifests.columns import ChosenColumns, NotAManifest, Row, caption_of
from pipeline_lib.dataset.manifests.formats import parse_json, read_manifest
from pipeline_lib.dataset.manifests.paths import Resolver
from pipeline_lib.dataset.reasons import MASK_FILE, SPARE_INPUT, ReasonCode
from pipeline_lib.dataset.row_filters import RowFilters
from pipeline_lib.dataset.text_encoding import Decoder, Undecodable, clean_caption
from pipeline_lib.errors import ReelmillError, StorageError, first_line
from pipeline_lib.tables import LazyTable
from pipeline_lib.utils import input_limits
from pipeline_lib.utils.archives import PICTURE_SUFFIXES, disk_size, open_source
from pipeline_lib.utils.object_storage import is_url
from pipeline_lib.utils.parquet_cells import embedded_size
from pipeline_lib.utils.source_patterns import SourcePattern, folder_of, split_pattern

_MASK = re.compile(r"(.+)[-_](?:masklabel|mask|seg)\.\w+", re.IGNORECASE)
_REPEATED_FOLDER = re.compile(r"([1-9]\d{0,2})_[^/]+/")  # in kohya's layout


@dataclass
class Notes:
    """What has no row in the files table, each as a place and a remark."""

    captions_without_a_file: list[tuple[str, str]] = field(default_factory=list)
    duplicate_rows: list[tuple[str, str]] = field(default_factory=list)
    already_cut: list[tuple[str, str]] = field(default_factory=list)
    uncovered_times: list[tuple[str, str]] = field(default_factory=list)
    overridden_rows: list[tuple[str, str]] = field(default_factory=list)
    doubts: list[tuple[str, str]] = field(default_factory=list)
    idle_filters: list[tuple[str, str]] = field(default_factory=list)
    not_manifests: list[tuple[str, str]] = field(default_factory=list)
    manifests: list[tuple[str, str]] = field(default_factory=list)


def list_entries(
    source: Path, columns: Columns, skip: Collection[Path], encoding: str | None = None
) -> tuple[pa.Table, Notes]:
    """A row for each file or part of one, sorted: `path`, `start`, `end`, `in_frames`, `captions` and `problem`."""
    entries, notes, _ = list_with_inputs(source, Data(columns=columns, encoding=encoding), skip, WantedInputs())
    return entries.arrow(), notes


def list_with_inputs(
    source: Path, data: Data, skip: Collection[Path], wanted: WantedInputs
) -> tuple[LazyTable, Notes, dict[str, list[ExtraInput]]]:
    """As `list_entries`, and each file's extra inputs. Those have no rows themselves, unless a manifest lists them."""
    filters = RowFilters(data.filters)
    of_inputs = {
        role.value: (getattr(data.columns, role) or role.value) if role in wanted.most else None for role in Role
    }
    columns = ChosenColumns(**data.columns.model_dump() | of_inputs, others=filters.columns)
    folder = folder_of(source)
    found = Found()
    _, pattern_text = split_pattern(source)
    pattern = SourcePattern(pattern_text) if pattern_text else None
    is_manifest = not pattern and source.is_file() and source.suffix.lower() != ".tar"
    if pattern or source.is_dir():
        found = discover(folder, skip, pattern)
    elif not is_manifest:
        found.add_archive(folder, source.name)
    if pattern and not (found.media or found.manifests):
        raise ReelmillError(f"{source} (data.source) matches no video, image, tar or manifest. Correct the pattern.")
    if is_url(folder):
        prefetch_objects(_read_start, [folder / name for name in found.sidecars.values() if ".tar/" not in name])
    resolver = Resolver(folder, lambda: (discover(folder, skip) if is_manifest else found).media)
    finder = ExtraFinder(wanted, data.folders, resolver.listing) if wanted else None
    lister = _EntryLister(source, columns, found, resolver, Decoder(data.encoding), finder, filters)
    for name in [source.name] if is_manifest else found.manifests:
        try:
            lister.add_manifest(name, named=is_manifest or bool(pattern and name in pattern.names))
        except NotAManifest as error:
            if is_manifest:
                raise ReelmillError(f"{source} (data.source) is not a manifest: {error}.") from error
            lister.notes.not_manifests.append((name, str(error)))
        except ReelmillError as error:
            if is_manifest or isinstance(error, StorageError):
                raise
            raise ReelmillError(f"{error} If it is no manifest, start its name with a dot, which hides it.") from error
    lister.notes.not_manifests += [(name, "it is within a tar; put it beside it") for name in found.packed_manifests]
    del resolver  # Its listings of every folder then go before the rows are sorted.
    return lister.finish(), lister.notes, lister.inputs


def _read_start(path: Path) -> bytes:
    with open_source(path) as file:
        return file.read(1)


class _EntryLister:
    def __init__(
        self,
        source: Path,
        columns: Columns,
        found: Found,
        resolver: Resolver,
        decoder: Decoder,
        finder: ExtraFinder | None,
        filters: RowFilters,
    ) -> None:
        folder = folder_of(source)
        self._filters = filters
        self._finder = finder
        self._input_problems: dict[str, str] = {}
        self.inputs: dict[str, list[ExtraInput]] = {}  # by the name of their clip
        self._decoder = decoder
        self._folder = folder
        self._columns = columns
        self._found = found
        self._resolver = resolver
        self._prefix = posixpath.join(folder, "")
        self._rows = EntryRows(source, filters)
        self._listed = set[str]()  # only where extra inputs are looked for
        self._unlisted = set(found.media)
        self._with_sidecar = set[str]()
        self._folders = {name.rpartition("/")[0] for name in found.media} if found.manifests else set()
        self._frame_folders: set[str] = set()  # those that a row or a caption names
        self._captioned_by: dict[str, str] = {}  # where there are several manifests
        self._live: dict[str, list[str]] = {stem: [] for stem in _live_photos(found.media)}  # with their captions
        self.notes = Notes(captions_without_a_file=[(name, "no file has its name") for name in found.orphans])

    def add_manifest(self, name: str, named: bool) -> None:
        """Add a manifest's rows. One that the user `named` goes before sidecars; one that was found gives way."""
        base = posixpath.dirname(name)
        rows = 0
        captioned = 0
        example = ""
        doubts: dict[str, None] = {}
        for rows, row in enumerate(read_manifest(self._folder / name, self._columns, self._decoder), 1):
            if row.captions and row.media.endswith(row.captions[0]) and "." in row.captions[0]:
                row = row._replace(captions=[])  # A column of names, as in a listing of files.
            if row.captions:
                captioned += 1
            doubts[row.remark] = None
            if row.media or row.cells:
                if row.cells and (cell := self._cell_of(row, name)):
                    file = f"{name}/{cell}"
                    self._add(file, row, "")
                else:
                    file = self._add_row(row, base, named)
                if row.values:
                    self._rows.add_values(as_text(file), row)
                if self._finder and not self._add_inputs(self._finder, file, row, base):
                    doubts[f"some rows give a file other extra inputs than its first row, such as {file}"] = None
                several = row.captions and len(self._found.manifests) > 1
                if several and (other := self._captioned_by.setdefault(file, name)) != name:
                    doubts[f"it captions files that {other} does too, and they are trained with both"] = None
                if row.captions and not example:
                    example = f", such as {(row.media or file)[-40:]} with the caption {row.captions[0][:60]!r}"
            elif row.captions:
                self.notes.captions_without_a_file.append((f"{name}, row {rows}", "it names no file"))
        self.notes.doubts += [(name, doubt) for doubt in doubts if doubt]
        if rows and not captioned and not (self._filters.columns and row.values):
            self.notes.not_manifests.append(
                (name, "it has no captions; if it has a column of them, name it in data.columns.caption")
            )
        self.notes.manifests.append((name, pluralize(rows, "row") + example))

    def finish(self) -> LazyTable:
        for name, problem in self._found.problems.items():
            self._add(name, Row(name, []), problem)
        self._add_captioned_folders()
        if self._frame_folders:
            within = (name for name in self._unlisted if name.rpartition("/")[0] in self._frame_folders)
            self._unlisted -= {name for name in within if name.lower().endswith(PICTURE_SUFFIXES)}
        if self._finder:
            self._find_inputs(self._finder)
        masks = _masks(self._unlisted - self._found.sidecars.keys(), self._found.media)
        for name in masks:
            self._add(name, Row(name, []), MASK_FILE)
        self._unlisted -= masks
        self.notes.doubts += _repeated_folders(self._found.media)
        for name in sorted(self._unlisted, key=lambda name: name not in self._found.sidecars):
            captions, problem = self._read_sidecar(self._found.sidecars.get(name))
            self._add(name, Row(name, captions or self._live.get(name.rpartition(".")[0], [])), problem)
        for name, encoding in self._decoder.assumed.items():
            remark = f"it is not Unicode, and was read as {encoding}; if that is wrong, set data.encoding"
            self.notes.doubts.append((name.replace(os.sep, "/").removeprefix(self._folder.as_posix() + "/"), remark))
        self.notes.doubts.sort()
        for name in self._resolver.ambiguous:
            self._add(name, Row(name, []), "rows with different paths end in this name; make their paths relative")
        del self._found, self._unlisted, self._resolver, self._captioned_by, self._listed
        problems = {name: as_text(problem) for name, problem in self._input_problems.items()}
        entries = self._rows.merged(problems, self._record_beside)
        self.notes.duplicate_rows = [(name, "it is listed again, and used once") for name in self._rows.repeated]
        self.notes.idle_filters = [(str(rule), "none of its clips has such a value") for rule in self._filters.idle]
        return entries

    def _record_beside(self, name: str) -> dict[str, Any]:
        """The JSON object in the file of a clip's name, as WebDataset shards have one. Empty if there is none."""
        beside = f"{name.rpartition('.')[0]}.json"
        with suppress(OSError, ValueError, RecursionError), open_source(posixpath.join(self._prefix, beside)) as file:
            if isinstance(record := json.loads(file.read(input_limits.ROW_CHARACTERS)), dict):
                return record
        return {}

    def _add_inputs(self, finder: ExtraFinder, file: str, row: Row, base: str) -> bool:
        resolved = [(each, *self._resolver.resolve(each.path, base)) for each in row.inputs]
        return finder.add_named(file, [(each._replace(path=as_text(name)), why) for each, name, why in resolved])

    def _find_inputs(self, finder: ExtraFinder) -> None:
        self.inputs = {name: found for name in sorted(self._listed | self._unlisted) if (found := finder.of(name))}
        used = {each.path for found in self.inputs.values() for each in found}
        # An input may be a folder of frames.
        self._unlisted = {name for name in self._unlisted if used.isdisjoint((name, posixpath.dirname(name)))}
        spare = {name for name in self._unlisted - self._found.sidecars.keys() if finder.is_named_as_one(name)}
        for name in spare - self.inputs.keys():
            self._add(name, Row(name, []), SPARE_INPUT)
            self._unlisted.remove(name)
        self._input_problems = finder.problems

    def _add_captioned_folders(self) -> None:
        used = set()
        for folder, sidecar, names in self._found.sequences():
            captions, problem = self._read_sidecar(sidecar)
            # A list of the pictures, or a line of notes on each, is no caption.
            is_list = any(
                names[0].rpartition("/")[2] in each or each.count("\n") + 1 >= len(names) for each in captions
            )
            if self._unlisted.issuperset(names) and not is_list and folder not in self._frame_folders:
                self._add(folder, Row(folder, captions), problem)
                self._frame_folders.add(folder)
                used.add(sidecar)
        self.notes.captions_without_a_file = [
            each for each in self.notes.captions_without_a_file if each[0] not in used
        ]

    def _cell_of(self, row: Row, manifest: str) -> str | None:
        """The Parquet cell that holds a row's file, unless that is on disk too. Cells are read only to choose one."""
        name = ""
        problem = ReasonCode.MISSING_FILE.value
        if row.media:
            name, problem = self._resolver.resolve(row.media, posixpath.dirname(manifest))
        if problem and len(row.cells) == 1:
            return row.cells[0]
        sizes = {cell: size for cell in row.cells if (size := embedded_size(self._prefix + manifest, cell))}
        if problem:
            return next(iter(sizes), row.cells[0])
        return None if disk_size(self._folder / name) in sizes.values() else next(iter(sizes), None)

    def _add_row(self, row: Row, base: str, named: bool) -> str:
        name, problem = self._resolver.resolve(row.media, base)
        self._unlisted.discard(name)
        if name in self._folders:
            self._frame_folders.add(name)
        whole = row.start is None and row.end is None
        if not problem and (not row.captions or (whole and not named)):
            sidecar = self._found.sidecars.get(name) if row.captions else self._resolver.sidecar(name)
            captions, problem = self._read_sidecar(sidecar)
            # A JSON beside a file is often only what it was downloaded with.
            if captions and not (row.captions and str(sidecar).lower().endswith(".json")):
                if row.captions not in ([], captions):
                    self.notes.overridden_rows.append((name, f"{sidecar} is used, and not the manifest's caption"))
                if name in self._with_sidecar and whole:
                    return name
                self._with_sidecar.add(name)
                row = row._replace(captions=captions)
        self._add(name, row, problem)
        return name

    def _add(self, name: str, row: Row, problem: str) -> None:
        if not name.isascii() and (text := as_text(name)) != name:
            name = text
            problem = "its name is not valid UTF-8; rename it"
        if self._live and self._live.get(stem := name.rpartition(".")[0]) == []:
            self._live[stem] = row.captions
        captions = []
        for caption in row.captions or [""]:
            if caption.endswith(".txt") and " " not in caption:
                self.notes.doubts.append((name, f"its caption is the very text {caption[-40:]!r}, not that file's"))
            if len(caption) > input_limits.CAPTION_BYTES:
                caption = ""
                problem = ReasonCode.BAD_CAPTION.reason(
                    f" is over {input_limits.CAPTION_BYTES:,} characters; shorten it"
                )
            captions.append(as_text(caption) or None)
        self._rows.add(name, row, captions, as_text(problem))
        if self._finder:
            self._listed.add(name)

    def _read_sidecar(self, name: str | None) -> tuple[list[str], str]:
        """The captions in a sidecar file, or the reason why it gives none."""
        if name is None:
            return [], ""
        is_json = name[-5:].lower() == ".json"
        shown = name.rpartition("/")[2]
        subject = ReasonCode.BAD_CAPTION.reason(f" {shown}")
        limit = input_limits.ROW_CHARACTERS if is_json else input_limits.CAPTION_BYTES
        try:
            with open_source(name if name[0] == "/" else self._prefix + name, buffering=0) as file:
                # Asking for the limit at once would allocate that much for each file.
                raw = file.read(4096)
                if len(raw) == 4096:
                    raw += file.read(limit)
        except OSError as error:
            return [], f"{subject} cannot be read ({error.strerror})"
        if len(raw) > limit and not is_json:
            return [], f"{subject} is over 1 MiB; shorten it"
        try:
            text = clean_caption(self._decoder.decode(raw, name))
        except Undecodable as error:
            return [], f"{subject} {error}"
        if is_json:
            try:
                record = parse_json(text)
                if not isinstance(record, dict):
                    raise ValueError("it is not one object. List a file's parts in a manifest with another name")
                return caption_of(record, self._columns), ""
            except (ValueError, RecursionError) as error:
                self.notes.doubts.append((name, f"it gives no caption: {first_line(error)}"))
                return [], ""
        if "\0" in text or text.startswith("{\\rtf"):
            return [], f"{subject} is not plain text; save it as UTF-8"
        if not text:
            return [], ""
        return [text], ""


def _masks(uncaptioned: set[str], media: list[str]) -> set[str]:
    """The uncaptioned files that are named as other trainers name a file's mask."""
    stem_of = {name: found[1] for name in uncaptioned if (found := _MASK.fullmatch(name))}
    stems = {name.rpartition(".")[0] for name in media} if stem_of else set()
    return {name for name, stem in stem_of.items() if stem in stems}


def _repeated_folders(media: list[str]) -> list[tuple[str, str]]:
    repeats = {found[0]: int(found[1]) for name in media if (found := _REPEATED_FOLDER.match(name))}
    if len(set(repeats.values())) < 2:  # Equal repeats change nothing.
        return []
    folders = sorted(repeats)
    fix = f"list the folders in data.source, with data.repeats: {[repeats[each] for each in folders]}"
    return [(", ".join(folders), f"their numbers are not read as repeats; for that, {fix}")]


def _live_photos(names: list[str]) -> set[str]:
    """The names, without their extensions, that belong to both a MOV and an image."""
    videos = {name[:-4] for name in names if name[-4:].lower() == ".mov"}
    images = (name for name in names if videos and name.lower().endswith((".heic", ".heif", ".jpg", ".jpeg")))
    return videos.intersection(name.rpartition(".")[0] for name in images)


def as_text(text: str) -> str:
    """Valid Unicode: the bytes of a file name that are not UTF-8 are escaped."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
