"""From files to clips, each kept or dropped with its reason, and in the training or the validation split."""

from collections import Counter
from collections.abc import Collection

import numpy as np
import pandas as pd

from pipeline_lib.config.schema import Curate
from pipeline_lib.console import listing, pluralize, progress, say
from pipeline_lib.dataset.duplicates import QUARTERS, THUMBNAIL, are_alike, find_groups
from pipeline_lib.dataset.edits import Editor, with_edits
from pipeline_lib.dataset.edits_file import EditsFile
from pipeline_lib.dataset.filters import Clip, clips_of
from pipeline_lib.dataset.measurer import Measurer
from pipeline_lib.dataset.reasons import ReasonCode, causes_of, has_code
from pipeline_lib.dataset.split import source_ids, validation_split
from pipeline_lib.errors import ReelmillError
from pipeline_lib.tables import CLIPS, FILES, CaptionFrom, completed, has_captions, joined_captions
from pipeline_lib.window import CROP_COLUMNS

_DUPLICATE = "duplicate (curate.drop_duplicates)"
_ORIGINALS_TRIED = 32
_FILES_AT_ONCE = 2**16


def curate(files: pd.DataFrame, holdout: float, seed: int) -> pd.DataFrame:
    """The clips table, with each usable file whole."""
    return curate_files(files, Curate(holdout=holdout, enabled=False), seed, None)


def curate_files(
    files: pd.DataFrame,
    settings: Curate,
    seed: int,
    measurer: Measurer | None,
    edits: EditsFile | None = None,
    never_held_out: Collection[str] = (),
) -> pd.DataFrame:
    """The clips table, from the files table. Without a `measurer`, or with curation off, each file is one clip.

    The edits come last, so that one moves no other clip. `never_held_out` are sources.
    """
    usable = usable_files(files)
    clips, borrowed = unedited_clips(usable, settings, seed, measurer, never_held_out)
    with_bars = int((clips["kept"] & clips[list(CROP_COLUMNS)].any(axis=1)).sum())
    if edits:
        clips = with_edits(clips, edits, Editor(usable, settings, measurer))
    _announce(clips, usable, settings, with_bars)
    _announce_split(clips, borrowed)
    return clips


def usable_files(files: pd.DataFrame) -> pd.DataFrame:
    """The rows of the files table that were not rejected, each with a start and an end."""
    usable = completed(files[files["status"] == "ok"], FILES).reset_index(drop=True)
    return usable.assign(start=usable["start"].fillna(0), end=usable["end"].fillna(usable["duration"]))


def unedited_clips(
    usable: pd.DataFrame, settings: Curate, seed: int, measurer: Measurer | None, never_held_out: Collection[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The clips of the usable files, and those of them that their side of the split only borrows."""
    if settings.enabled and measurer:
        measurer = measurer.under(settings)
        measured = measurer.prepare(usable)
        clips, fingerprints = _cut_into_clips(usable, settings, measurer)
        clips, copy_of = _with_duplicates(clips, fingerprints, settings)
        say(f"Measured {pluralize(measured, 'file')}; the rest were known")
        if settings.split_scenes and settings.drop_transitions == "auto" and (old := measurer.unsearched(usable)):
            say(
                f"Not searched for fades, dissolves and wipes: {pluralize(old, 'video')} that an earlier release "
                "measured. curate.drop_transitions: true decodes them once more."
            )
    else:
        clips = completed(_whole_files(usable), CLIPS)
        copy_of = np.arange(len(clips))
    clips = clips.assign(kept=clips["reason"] == "")

    ids = source_ids(clips, copy_of, seed)
    candidates = clips["kept"].to_numpy() & ~np.isin(ids, ids[clips["source"].isin(list(never_held_out)).to_numpy()])
    is_validation, borrowed = validation_split(ids[candidates], settings.holdout, seed, settings.max_holdout)
    clips = clips.assign(split=np.where(np.isin(ids, ids[candidates][is_validation]), "holdout", "train"))
    return clips, clips.take(np.flatnonzero(candidates)[borrowed])


def _whole_files(files: pd.DataFrame) -> pd.DataFrame:
    """One clip for each row. Nothing is decoded, so a part's frames are counted at the file's mean rate."""
    rate = (files["frames"] / files["duration"]).where(files["duration"] > 0, 0)
    first = (files["start"] * rate).round().astype(np.int64)
    stop = (files["end"] * rate).round().astype(np.int64)
    return files.assign(first_frame=first, frames=(stop - first).clip(lower=1), reason="")


def _cut_into_clips(files: pd.DataFrame, settings: Curate, measurer: Measurer) -> tuple[pd.DataFrame, np.ndarray]:
    """The clips, and the fingerprints of those that are kept."""
    parts = []
    fingerprints = bytearray()
    sha256 = ""
    with progress("curate", len(files), shown=len(files) > 5000) as bar:
        for first in range(0, len(files), _FILES_AT_ONCE):
            rows = []
            chunk = files[["sha256", "start", "end", "frames", "height", "width", "corrections"]]
            for file in chunk[first : first + _FILES_AT_ONCE].itertuples():
                if sha256 != file.sha256:
                    sha256 = file.sha256
                    measures = measurer.read(files, file.sha256, file.corrections)
                for clip, fingerprint in clips_of(file, measures, settings):
                    rows.append((file.Index, *clip))
                    if fingerprint is not None:
                        fingerprints += fingerprint.tobytes()
                bar.update()
            parts.append(pd.DataFrame(rows, columns=["file", *Clip._fields]))
    cut = pd.concat(parts, ignore_index=True)
    is_scene = ~has_code(cut["reason"], ReasonCode.TRANSITION, ReasonCode.SLIVER, ReasonCode.UNDECODABLE)
    has_siblings = is_scene.groupby(cut["file"]).transform("sum") > 1
    clips = files.take(cut.pop("file")).reset_index(drop=True).assign(**cut, duplicate_of="")
    clips["caption_from"] = np.where(has_siblings & has_captions(clips), CaptionFrom.SHARED, CaptionFrom.FILE)
    clips["height"] -= clips["crop_top"] + clips["crop_bottom"]
    clips["width"] -= clips["crop_left"] + clips["crop_right"]
    return clips, np.frombuffer(fingerprints, np.uint8).reshape(-1, QUARTERS, THUMBNAIL)


def _with_duplicates(
    clips: pd.DataFrame, fingerprints: np.ndarray, settings: Curate
) -> tuple[pd.DataFrame, np.ndarray]:
    """The clips with their duplicates marked; and for each clip, the row of one that is like it, or its own."""
    copy_of = np.arange(len(clips))
    kept = clips[clips["reason"] == ""]
    if not settings.find_duplicates or len(kept) < 2:
        return clips, copy_of
    # The largest, smoothest and sharpest first; and then by content, so that no name decides which copy stays.
    kept = kept[["sha256", "start", "source", "path", "end"]].assign(
        small=-kept["height"] * kept["width"],
        jerky=-kept["frames"],
        soft=-kept["sharpness"],
        text=joined_captions(kept),
        number=np.arange(len(kept)),
    )
    kept = kept.sort_values(["small", "jerky", "soft", "sha256", "start", "text", "source", "path"])
    rows = kept.index.to_numpy()
    fingerprints = fingerprints[kept["number"]]
    seconds = (kept["end"] - kept["start"]).to_numpy()
    groups = find_groups(fingerprints, seconds, settings.duplicate_distance)
    copy_of[rows] = rows[groups]

    # A chain of near-duplicates may end far from where it began, so a clip gives way only to one that it is like.
    texts = np.zeros(len(rows), np.int64)
    if settings.drop_duplicates == "same_caption":
        texts = pd.factorize(kept["text"])[0]
    candidates = []
    if settings.drop_duplicates != "none":
        candidates = np.flatnonzero(groups != np.arange(len(rows))).tolist()
    originals: dict[tuple[int, int], list[int]] = {}  # the clips that stay, by their group and caption
    shown = rows[groups]
    dropped = np.zeros(len(rows), bool)
    for index in candidates:
        group = groups[index]
        others = originals.setdefault((group, texts[index]), [group] if texts[group] == texts[index] else [])
        tried = np.array(others[-_ORIGINALS_TRIED:], np.int64)
        alike = tried[are_alike(fingerprints, seconds, tried, np.full_like(tried, index), settings.duplicate_distance)]
        if len(alike):
            shown[index] = rows[alike[0]]
            dropped[index] = True
        else:
            others.append(index)
    copies = shown != rows
    clips.loc[rows[copies], "duplicate_of"] = clips["path"].array[shown[copies]]
    clips.loc[rows[dropped], "reason"] = _DUPLICATE
    return clips, copy_of


def _announce_split(clips: pd.DataFrame, borrowed: pd.DataFrame) -> None:
    is_validation = clips["split"][clips["kept"]] == "holdout"
    say(f"{np.sum(~is_validation):,} to train on, {np.sum(is_validation):,} for validation")
    if len(borrowed) and is_validation.any():
        side = "validation" if borrowed["split"].iloc[0] == "holdout" else "training"
        names = borrowed["path"][:1].tolist()
        reason = "it goes back once a file is added that belongs there"
        say(f"With so few files, none fell to the {side} split, so it borrows:{listing(names, [reason], '')}")


def _announce(clips: pd.DataFrame, files: pd.DataFrame, settings: Curate, with_bars: int) -> None:
    dropped = clips[["path", "start", "end", "reason", "duplicate_of"]][~clips["kept"]]
    distinct = len(files[["source", "path"]].drop_duplicates())
    line = f"{pluralize(distinct, 'file')} → {pluralize(len(clips) - len(dropped), 'clip')}"
    if len(dropped):
        causes = Counter(causes_of(dropped["reason"]))
        counts = ", ".join(f"{number:,} {cause}" for cause, number in causes.most_common())
        line += f"; {len(dropped):,} dropped: {counts}"
        line += listing(*described(dropped), "data/clips.parquet")
    if len(dropped) == len(clips):
        raise ReelmillError(f"no clip is left. {line}\nChange the keys that are named, or set curate.enabled: false.")
    say(line)
    if with_bars:
        say(f"Black bars are cropped from {pluralize(with_bars, 'clip')} (curate.crop_bars)")
    if copies := int((clips["kept"] & (clips["duplicate_of"] != "")).sum()):
        say(f"Duplicates that are kept (curate.drop_duplicates is {settings.drop_duplicates}): {copies:,}")


def described(dropped: pd.DataFrame) -> tuple[list[str], list[str]]:
    """Each dropped clip's name, with its times, and its reason."""
    names = []
    reasons = []
    for row in dropped.itertuples():
        names.append(f"{row.path} ({row.start:.2f} to {row.end:.2f} s)" if row.end > 0 else row.path)
        reasons.append(f"{row.reason} of {row.duplicate_of}" if row.duplicate_of else row.reason)
    return names, reasons
