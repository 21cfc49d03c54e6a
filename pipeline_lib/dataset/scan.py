"""One row for every file under the sources. Only new and changed files are read."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pipeline_lib.config.schema import Data
from pipeline_lib.console import listing, pluralize, printable, say, warn
from pipeline_lib.dataset.captions import Notes, as_text, list_with_inputs
from pipeline_lib.dataset.edits import captioned_paths
from pipeline_lib.dataset.edits_file import EditsFile
from pipeline_lib.dataset.entries import cuts_between_files
from pipeline_lib.dataset.extra_files import with_extra_inputs
from pipeline_lib.dataset.extra_inputs import ExtraInputs, Role, WantedInputs, counted
from pipeline_lib.dataset.probe_cache import UNKNOWN, Probes
from pipeline_lib.dataset.reasons import NO_CAPTION, ReasonCode, has_code
from pipeline_lib.dataset.spans import FrameClock, spans_of, uncovered
from pipeline_lib.errors import ReelmillError
from pipeline_lib.store import Store
from pipeline_lib.tables import FILES, LazyTable, Spill, check_row_count, has_captions, list_rows
from pipeline_lib.utils import object_storage
from pipeline_lib.utils.ray_tasks import Workers
from pipeline_lib.utils.source_patterns import folder_of

_END_SLACK_S = 1.0  # An end may be rounded up, or be that of the audio.
_NOTE_TITLES = {
    "doubts": "Check these",
    "idle_filters": "Rules of data.filters that do not apply to a source",
    "captions_without_a_file": "Captions without a file",
    "duplicate_rows": "Duplicate rows",
    "already_cut": "Files that were cut already, and are used whole",
    "uncovered_times": "Files with time that is not used, as no row covers it",
    "overridden_rows": "Rows whose caption gives way to a sidecar's (name the manifest in data.source to prefer it)",
}


@dataclass(frozen=True)
class Scan:
    table: LazyTable
    notes: dict[str, list[dict[str, str]]]  # the fields of `Notes` -> the source, path and reason of each

    @cached_property
    def files(self) -> pd.DataFrame:
        """The whole table, in memory."""
        return self.table.read()

    def summary(self) -> dict[str, Any]:
        """The content of outputs/scan.json."""
        return self._counts | self.notes

    @cached_property
    def _counts(self) -> dict[str, int]:
        table = self.table
        has_parts = table["start"].notna().any()  # A file then has a row for each.
        counts = Counter(files=len(table.distinct("source", "path") if has_parts else table))
        for rows in table.batches(["reason", "captions"]):
            reasons = rows["reason"]
            is_waiting = (reasons == "") & ~has_captions(rows)
            counts["rejected"] += int((reasons != "").sum())
            counts["missing_files"] += int(has_code(reasons, ReasonCode.MISSING_FILE).sum())
            counts["without_a_caption"] += int((has_code(reasons, ReasonCode.NO_CAPTION) | is_waiting).sum())
        return dict(counts)


def scan(
    folders: Mapping[str, Path], store: Store, default_caption: str | None, workers: Workers, skip: Collection[Path]
) -> pd.DataFrame:
    """The files table, with the rest of the `data` params at their defaults."""
    return scan_sources(folders, store, Data(default_caption=default_caption), workers, skip).files


def scan_sources(
    sources: Mapping[str, Path],
    store: Store,
    data: Data,
    workers: Workers,
    skip: Collection[Path],
    retry: bool = False,
    captioned_later: bool | EditsFile = False,
    wanted: WantedInputs | None = None,
) -> Scan:
    """List and probe every file. `sources` maps each source, as the user wrote it, to its path on this machine.

    A file needs no caption if `captioned_later` is true, or is edits that have one for it.
    """
    store.create()
    object_storage.forget()
    files = Spill(FILES)
    read = 0
    notes: dict[str, list[dict[str, str]]] = {name: [] for name in asdict(Notes())}
    for (source, place), repeats in zip(sources.items(), data.repeats * len(sources), strict=False):
        entries, noted, inputs = list_with_inputs(place, data, skip, wanted or WantedInputs())
        check_row_count(files.rows + len(entries), "data.source has at least")
        is_listed_ok = entries.has("problem", "")
        names = (batch["path"] for batch in entries.filter(is_listed_ok).arrow_batches(["path"]))
        input_names = list(dict.fromkeys(each.path for found in inputs.values() for each in found))
        facts, newly_read = Probes(store, place).learn(
            chain(names, [pa.chunked_array([input_names], pa.large_string())]), workers, retry
        )
        listed_before = np.concatenate([[0], is_listed_ok.cumsum()])
        of_inputs = facts.take(np.arange(listed_before[-1], len(facts)))
        input_facts = dict(zip(input_names, of_inputs.arrow().to_pylist(), strict=True))
        clock = FrameClock(folder_of(place), store, workers)
        cuts = cuts_between_files(entries)
        batches_of_facts = facts.head(listed_before[-1]).arrow_batches(cuts=listed_before[cuts].tolist())
        for batch, its_facts in zip(entries.arrow_batches(cuts=cuts), batches_of_facts, strict=True):
            rows, precut = _rows(batch, its_facts, clock, source, repeats, data.default_caption)
            if captioned_later and not data.require_captions:
                rows = _accept_uncaptioned(rows, source, captioned_later)
            if wanted:
                rows = with_extra_inputs(rows, inputs, input_facts, wanted)
            noted.already_cut += [(name, "its row's span is in the original") for name in precut]
            noted.uncovered_times += uncovered(rows)
            files.add(rows)
        for name, found in vars(noted).items():
            notes[name] += [{"source": source, "path": as_text(path), "reason": as_text(why)} for path, why in found]
        read += newly_read
    result = Scan(files.finish(), notes)
    _announce(result, read, sources, data, bool(wanted and wanted.needs_control))
    return result


def _rows(
    entries: pa.Table,
    facts: pa.Table,
    clock: FrameClock,
    source: str,
    repeats: int,
    default: str | None,
) -> tuple[pa.Table, list[str]]:
    """Rows of the files table, and the names of the files that were cut to their spans already.

    `facts` has a row for each entry without a problem.
    """
    is_listed_ok = pc.equal(entries["problem"], "").to_numpy()
    facts = facts.take(pa.array(is_listed_ok.cumsum() - 1, mask=~is_listed_ok))
    columns = {name: facts[name].fill_null(blank) for name, blank in UNKNOWN.items()}
    captions = entries["captions"]
    lacks_caption = pc.equal(pc.list_value_length(captions), 0)
    if default is not None and pc.any(lacks_caption).as_py():
        captions = pc.if_else(lacks_caption, pa.scalar([default], captions.type), captions)

    duration = columns["duration"].to_numpy()
    start, end, is_precut = spans_of(entries, pa.table(columns), clock)
    is_past = (start >= duration) | (end > duration + _END_SLACK_S)
    reason = pa.repeat("", len(entries))
    for applies, text in [  # The last that applies counts.
        (lacks_caption.to_numpy() & (default is None), NO_CAPTION),
        (is_past, "its row's times lie past its end; give them in seconds"),
        (entries["in_frames"].to_numpy() & is_past, "its row's frames lie past its last; correct the manifest"),
        (end <= start, "its row's end is not after its start; correct the manifest"),
        (pc.not_equal(columns["reason"], ""), columns["reason"]),
        (~is_listed_ok, entries["problem"]),
    ]:
        reason = pc.if_else(applies, text, reason)
    columns |= {
        "source": pa.repeat(source, len(entries)),
        "path": entries["path"],
        "status": pc.if_else(pc.equal(reason, ""), "ok", "rejected"),
        "reason": reason,
        "captions": captions,
        "start": start,
        "end": np.where(np.isnan(start), np.nan, np.where(is_listed_ok, np.fmin(end, duration), end)),
        "repeats": np.full(len(entries), repeats),
        "extra_inputs": pa.repeat("", len(entries)),
    }
    return pa.table(columns, FILES), entries["path"].filter(is_precut).to_pylist()


def _accept_uncaptioned(rows: pa.Table, source: str, captioned_later: bool | EditsFile) -> pa.Table:
    accepted = pc.equal(rows["reason"], NO_CAPTION)
    if isinstance(captioned_later, EditsFile):
        paths = captioned_paths(captioned_later, source, rows["path"].filter(accepted).to_pylist())
        accepted = pc.and_(accepted, pc.is_in(rows["path"], pa.array(paths, pa.string())))
    for name, value in (("status", "ok"), ("reason", "")):
        rows = rows.set_column(FILES.get_field_index(name), name, pc.if_else(accepted, value, rows[name]))
    return rows


def _announce(result: Scan, read: int, sources: Mapping[str, Path], data: Data, needs_control: bool) -> None:
    files = result.table
    summary = result.summary()
    notes = result.notes
    is_ok = files.has("status", "ok")
    rejected = files.filter(~is_ok)
    uncaptioned = rejected.filter(
        rejected.compute(lambda rows: has_code(rows["reason"], ReasonCode.NO_CAPTION), ["reason"])
    )
    for rule, idle_in in Counter(each["path"] for each in notes["idle_filters"]).items():
        if idle_in == len(sources) and len(files):
            cause = "no manifest, and no JSON beside a clip, has a value in that column"
            raise ReelmillError(f"data.filters has the rule {rule}, but {cause}. Correct its name, or remove it.")
    hints = ""
    if notes["not_manifests"] and (
        summary["without_a_caption"] or len(rejected) == len(files) or data.default_caption is not None
    ):
        hints = f"\nThese gave no captions:{_noted(notes['not_manifests'], 'outputs/scan.json')}"
    if len(rejected) == len(files):
        places = ", ".join(str(place) for place in sources.values())
        what = "every file was rejected:" if len(files) else "there is no media there."
        raise ReelmillError(
            f"no usable video or image in {places} (data.source): {what}{list_rows(rejected, '')}{hints}\n"
            "Point data.source at a folder of videos or images with their captions, or at a manifest."
        )
    if data.require_captions and len(uncaptioned):
        raise ReelmillError(
            f"data.require_captions is true, and there is no caption for {pluralize(len(uncaptioned), 'file')}:"
            f"{list_rows(uncaptioned, '')}{hints}"
        )
    if (data.columns.start or data.columns.end) and files["start"].isna().all() and not notes["already_cut"]:
        doubts = _noted(notes["doubts"], "")
        raise ReelmillError(f"data.columns names times, but no row has any. Correct the names, or set null.{doubts}")
    if notes["manifests"]:
        say(f"Manifests:{_noted(notes['manifests'], 'outputs/scan.json')}")
    line = pluralize(summary["files"], "file")
    if len(files) != summary["files"]:
        line += f" in {pluralize(len(files), 'row')}"
    line += f": {len(files) - len(rejected):,} usable, {len(rejected):,} rejected"
    if summary["missing_files"]:
        line += f", {summary['missing_files']:,} missing"
    if summary["without_a_caption"]:
        line += f", {summary['without_a_caption']:,} without a caption"
    say(f"{line} ({read:,} read, the rest unchanged){list_rows(rejected, 'data/files.parquet')}{hints}")
    with_inputs = files.filter(is_ok & ~files.has("extra_inputs", ""))
    if counts := counted(text for rows in with_inputs.batches(["extra_inputs"]) for text in rows["extra_inputs"]):
        kinds = ", ".join(f"{number:,} with a {role.noun}" for role, number in counts.items())
        say(f"Files with extra inputs: {kinds}")
    if 0 < counts.get(Role.CONTROL, 0) < len(with_inputs) and needs_control:
        lacking = with_inputs.filter(with_inputs.compute(_lack_a_control, ["extra_inputs"]))["path"]
        warn(
            f"others have a control video, but {pluralize(len(lacking), 'clip')} only a mask, such as "
            f"{printable(lacking.iloc[0])}. Those teach inpainting. If that is not meant, add their control videos."
        )
    for name, title in _NOTE_TITLES.items():
        if notes[name]:
            say(f"{title}: {len(notes[name]):,}{_noted(notes[name], 'outputs/scan.json')}")


def _lack_a_control(rows: pd.DataFrame) -> list[bool]:
    return [not ExtraInputs.parse(text).control for text in rows["extra_inputs"]]


def _noted(notes: list[dict[str, str]], full_list: str) -> str:
    return listing([each["path"] for each in notes], [each["reason"] for each in notes], full_list)
