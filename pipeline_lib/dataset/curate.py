"""From files to clips, each kept or dropped with its reason, and in the training or the validation split."""

from collections import Counter
from collections.abc import Collection, Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pipeline_lib.config.schema import Curate
from pipeline_lib.console import LISTED, listing, pluralize, progress, say
from pipeline_lib.dataset.duplicates import QUARTERS, THUMBNAIL, are_alike, find_groups
from pipeline_lib.dataset.edits import Editor, with_edits
from pipeline_lib.dataset.edits_file import EditsFile
from pipeline_lib.dataset.filters import Clip, clips_of
from pipeline_lib.dataset.measurer import Measurer
from pipeline_lib.dataset.reasons import ReasonCode, causes_of, has_code
from pipeline_lib.dataset.split import source_ids, validation_split
from pipeline_lib.errors import ReelmillError
from pipeline_lib.tables import (
    CLIPS,
    FILES,
    CaptionFrom,
    LazyTable,
    SameRows,
    completed,
    content_ids,
    has_captions,
    joined_captions,
    lazy,
    like,
    ranks_among_copies,
    spilled,
)
from pipeline_lib.window import CROP_COLUMNS

_DUPLICATE = "duplicate (curate.drop_duplicates)"
_ORIGINALS_TRIED = 32
_CUT = pa.schema([*CLIPS, pa.field("fingerprint", pa.binary())])


def curate(files: pd.DataFrame, holdout: float, seed: int) -> pd.DataFrame:
    """The clips table, with each usable file whole."""
    return curate_files(files, Curate(holdout=holdout, enabled=False), seed, None)


def curate_files(
    files: SameRows,
    settings: Curate,
    seed: int,
    measurer: Measurer | None,
    edits: EditsFile | None = None,
    never_held_out: Collection[str] = (),
) -> SameRows:
    """The clips table, from the files table. Without a `measurer`, or with curation off, each file is one clip.

    The edits come last, so that one moves no other clip. `never_held_out` are sources.
    """
    usable = usable_files(lazy(files))
    clips, borrowed = unedited_clips(usable, settings, seed, measurer, never_held_out)
    has_bars = clips.compute(lambda rows: rows.any(axis=1), CROP_COLUMNS)
    with_bars = int((has_bars & clips["kept"]).sum())
    if edits:
        clips = with_edits(clips, edits, Editor(usable, settings, measurer))
    _announce(clips, usable, settings, with_bars)
    _announce_split(clips, borrowed)
    return like(files, clips)


def usable_files(files: SameRows) -> SameRows:
    """The rows of the files table that were not rejected, each with a start and an end."""
    table = completed(lazy(files), FILES)
    usable = table.filter(table.has("status", "ok"))
    return like(files, usable.assign(start=usable["start"].fillna(0), end=usable["end"].fillna(usable["duration"])))


def unedited_clips(
    usable: LazyTable, settings: Curate, seed: int, measurer: Measurer | None, never_held_out: Collection[str]
) -> tuple[LazyTable, LazyTable]:
    """The clips of the usable files, and those of them that their side of the split only borrows."""
    if settings.enabled and measurer:
        measurer = measurer.under(settings)
        measured = measurer.prepare(usable)
        clips, copy_of = _with_duplicates(spilled(_cut_into_clips(usable, settings, measurer), _CUT), settings)
        say(f"Measured {pluralize(measured, 'file')}; the rest were known")
        if settings.split_scenes and settings.drop_transitions == "auto" and (old := measurer.unsearched(usable)):
            say(
                f"Not searched for fades, dissolves and wipes: {pluralize(old, 'video')} that an earlier release "
                "measured. curate.drop_transitions: true decodes them once more."
            )
    else:
        clips = completed(_whole_files(usable), CLIPS)
        copy_of = np.arange(len(clips))
    is_kept = clips.has("reason", "")

    ids = source_ids(clips, copy_of, seed)
    candidates = is_kept & ~pd.Index(ids).isin(ids[clips.has("source", *never_held_out)])
    is_validation, borrowed = validation_split(ids[candidates], settings.holdout, seed, settings.max_holdout)
    split = pc.if_else(pd.Index(ids).isin(ids[candidates][is_validation]), "holdout", "train")
    clips = clips.assign(kept=is_kept, split=split)
    return clips, clips.take(np.flatnonzero(candidates)[borrowed])


def _whole_files(files: LazyTable) -> LazyTable:
    """One clip for each row. Nothing is decoded, so a part's frames are counted at the file's mean rate."""
    duration = files["duration"]
    rate = (files["frames"] / duration).where(duration > 0, 0)
    first = (files["start"] * rate).round().astype(np.int64)
    stop = (files["end"] * rate).round().astype(np.int64)
    return files.assign(first_frame=first, frames=(stop - first).clip(lower=1), reason="")


def _cut_into_clips(files: LazyTable, settings: Curate, measurer: Measurer) -> Iterator[pd.DataFrame]:
    """The clips in batches, each that is kept with its fingerprint. They have yet to be compared and split."""
    sha256 = ""
    with progress("curate", len(files), shown=len(files) > 5000) as bar:
        for batch in files.batches(cuts=files.cuts(batches=1 / 4)):
            rows = []
            for file in batch[["sha256", "start", "end", "frames", "height", "width", "corrections"]].itertuples():
                if sha256 != file.sha256:
                    sha256 = file.sha256
                    measures = measurer.read(files, file.sha256, file.corrections)
                for clip, fingerprint in clips_of(file, measures, settings):
                    rows.append((file.Index, *clip, None if fingerprint is None else fingerprint.tobytes()))
                bar.update()
            cut = pd.DataFrame(rows, columns=["file", *Clip._fields, "fingerprint"])
            is_scene = ~has_code(cut["reason"], ReasonCode.TRANSITION, ReasonCode.SLIVER, ReasonCode.UNDECODABLE)
            has_siblings = is_scene.groupby(cut["file"]).transform("sum") > 1
            clips = batch.loc[cut.pop("file")].reset_index(drop=True).assign(**cut)
            clips["caption_from"] = np.where(has_siblings & has_captions(clips), CaptionFrom.SHARED, CaptionFrom.FILE)
            clips["height"] -= clips["crop_top"] + clips["crop_bottom"]
            clips["width"] -= clips["crop_left"] + clips["crop_right"]
            yield clips.assign(duplicate_of="", kept=True, split="")


def _best_first(clips: LazyTable) -> np.ndarray:
    """The largest, smoothest and sharpest first; and then by content, so that no name decides which copy stays."""
    content = content_ids(clips)
    start = clips["start"].to_numpy()
    pixels = clips["height"] * clips["width"]
    ranks = ranks_among_copies(clips, content, start)
    return np.lexsort((ranks, start, content, -clips["sharpness"], -clips["frames"], -pixels))


def _fingerprints(clips: LazyTable, order: np.ndarray) -> np.ndarray:
    """Those of the clips, in this order. They are most of this stage's memory, so they are never copied."""
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    fingerprints = np.empty((len(clips), QUARTERS, THUMBNAIL), np.uint8)
    for batch in clips.batches(["fingerprint"]):
        values = np.frombuffer(b"".join(batch["fingerprint"].tolist()), np.uint8)
        fingerprints[places[batch.index]] = values.reshape(-1, QUARTERS, THUMBNAIL)
    return fingerprints


def _with_duplicates(clips: LazyTable, settings: Curate) -> tuple[LazyTable, np.ndarray]:
    """The clips with their duplicates marked; and for each clip, the row of one that is like it, or its own."""
    copy_of = np.arange(len(clips))
    rows = np.flatnonzero(clips.has("reason", ""))
    if not settings.find_duplicates or len(rows) < 2:
        return clips.select(CLIPS.names), copy_of
    kept = clips.take(rows)
    order = _best_first(kept)
    rows = rows[order]
    seconds = (kept["end"] - kept["start"]).to_numpy()[order]
    texts = np.zeros(len(rows), np.uint64)
    if settings.drop_duplicates == "same_caption":
        texts = kept.compute(
            lambda batch: pd.util.hash_pandas_object(joined_captions(batch), index=False), ["captions"]
        )
        texts = texts[order]
    groups, shown, dropped = _find_duplicates(_fingerprints(kept, order), seconds, texts, settings)
    copy_of[rows] = rows[groups]

    copies = np.flatnonzero(shown != np.arange(len(rows)))
    originals = pa.array(clips.take(rows[shown[copies]])["path"], pa.large_string())
    places = np.full(len(clips), -1)
    places[rows[copies]] = np.arange(len(copies))
    is_dropped = np.zeros(len(clips), bool)
    is_dropped[rows[dropped]] = True
    marked = clips.select(CLIPS.names).assign(
        duplicate_of=originals.take(pa.array(places, mask=places < 0)).fill_null(""),
        reason=clips["reason"].mask(is_dropped, _DUPLICATE),
    )
    return marked, copy_of


def _find_duplicates(
    fingerprints: np.ndarray, seconds: np.ndarray, texts: np.ndarray, settings: Curate
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For clips that are best first: each one's group, the clip to show as its original, and whether it gives way."""
    groups = find_groups(fingerprints, seconds, settings.duplicate_distance)
    # A chain of near-duplicates may end far from where it began, so a clip gives way only to one that it is like.
    candidates = []
    if settings.drop_duplicates != "none":
        candidates = np.flatnonzero(groups != np.arange(len(groups))).tolist()
    originals: dict[tuple[int, int], list[int]] = {}  # the clips that stay, by their group and caption
    shown = groups.copy()
    dropped = np.zeros(len(groups), bool)
    for index in candidates:
        group = groups[index]
        others = originals.setdefault((group, texts[index]), [group] if texts[group] == texts[index] else [])
        tried = np.array(others[-_ORIGINALS_TRIED:], np.int64)
        alike = tried[are_alike(fingerprints, seconds, tried, np.full_like(tried, index), settings.duplicate_distance)]
        if len(alike):
            shown[index] = alike[0]
            dropped[index] = True
        else:
            others.append(index)
    return groups, shown, dropped


def _announce_split(clips: LazyTable, borrowed: LazyTable) -> None:
    is_validation = clips.has("split", "holdout")[clips["kept"]]
    say(f"{np.sum(~is_validation):,} to train on, {np.sum(is_validation):,} for validation")
    if len(borrowed) and is_validation.any():
        [first] = borrowed.head(1).read(["split", "path"]).itertuples()
        side = "validation" if first.split == "holdout" else "training"
        reason = "it goes back once a file is added that belongs there"
        say(f"With so few files, none fell to the {side} split, so it borrows:{listing([first.path], [reason], '')}")


def _announce(clips: LazyTable, files: LazyTable, settings: Curate, with_bars: int) -> None:
    is_kept = clips["kept"].to_numpy()
    dropped = clips.filter(~is_kept)
    line = (
        f"{pluralize(len(files.distinct('source', 'path')), 'file')} → {pluralize(len(clips) - len(dropped), 'clip')}"
    )
    if len(dropped):
        causes = Counter(cause for rows in dropped.batches(["reason"]) for cause in causes_of(rows["reason"]).tolist())
        counts = ", ".join(f"{number:,} {cause}" for cause, number in causes.most_common())
        line += f"; {len(dropped):,} dropped: {counts}{list_clips(dropped, 'data/clips.parquet')}"
    if len(dropped) == len(clips):
        raise ReelmillError(f"no clip is left. {line}\nChange the keys that are named, or set curate.enabled: false.")
    say(line)
    if with_bars:
        say(f"Black bars are cropped from {pluralize(with_bars, 'clip')} (curate.crop_bars)")
    if copies := int((is_kept & ~clips.has("duplicate_of", "")).sum()):
        say(f"Duplicates that are kept (curate.drop_duplicates is {settings.drop_duplicates}): {copies:,}")


def list_clips(clips: LazyTable, full_list: str) -> str:
    """The first few clips' names, with their times and their reasons."""
    names = []
    reasons = []
    for row in clips.head(LISTED).read(["path", "start", "end", "reason", "duplicate_of"]).itertuples():
        names.append(f"{row.path} ({row.start:.2f} to {row.end:.2f} s)" if row.end > 0 else row.path)
        reasons.append(f"{row.reason} of {row.duplicate_of}" if row.duplicate_of else row.reason)
    return listing(names, reasons, full_list, len(clips))
