"""From files to clips, each kept or dropped with its reason, and in the training or the held-out split."""

from collections import Counter

import numpy as np
import pandas as pd

from pipeline_lib.config.schema import Curate
from pipeline_lib.console import listing, pluralize, progress, say
from pipeline_lib.dataset.duplicates import QUARTERS, THUMBNAIL, are_alike, find_groups
from pipeline_lib.dataset.filters import Clip, clips_of
from pipeline_lib.dataset.measurer import Measurer
from pipeline_lib.dataset.split import held_out, source_ids
from pipeline_lib.errors import ReelmillError
from pipeline_lib.tables import CLIPS, FILES, completed, joined_captions
from pipeline_lib.window import CROP_COLUMNS

_DUPLICATE = "duplicate (curate.drop_duplicates)"
_ORIGINALS_TRIED = 32
_FILES_AT_ONCE = 2**16


def curate(files: pd.DataFrame, holdout: float, seed: int) -> pd.DataFrame:
    """The clips table, with each usable file whole."""
    return curate_files(files, Curate(holdout=holdout, enabled=False), seed, None)


def curate_files(files: pd.DataFrame, settings: Curate, seed: int, measurer: Measurer | None) -> pd.DataFrame:
    """`measurer` is needed unless curation is off."""
    usable = completed(files[files["status"] == "ok"], FILES).reset_index(drop=True)
    usable = usable.assign(start=usable["start"].fillna(0), end=usable["end"].fillna(usable["duration"]))
    if settings.enabled and measurer:
        measurer = measurer.under(settings)
        measured = measurer.prepare(usable)
        clips, prints = _cut(usable, settings, measurer)
        clips, copy_of = _with_duplicates(clips, prints, settings)
        say(f"Measured {pluralize(measured, 'file')}; the rest were known")
        if settings.split_scenes and settings.drop_transitions == "auto" and (old := measurer.unsearched(usable)):
            say(
                f"Not searched for fades, dissolves and wipes: {pluralize(old, 'video')} that an earlier release "
                "measured. "
                "curate.drop_transitions: true decodes them once more."
            )
    else:
        clips = completed(_whole(usable), CLIPS)
        copy_of = np.arange(len(clips))
    clips = clips.assign(kept=clips["reason"] == "")
    _announce(clips, usable, settings)
    return _with_split(clips, source_ids(clips, copy_of, seed), settings.holdout, seed)


def _whole(files: pd.DataFrame) -> pd.DataFrame:
    """Nothing is decoded, so a part's frames are counted at the file's mean rate."""
    rate = (files["frames"] / files["duration"]).where(files["duration"] > 0, 0)
    first, stop = ((files[name] * rate).round().astype(np.int64) for name in ("start", "end"))
    return files.assign(first_frame=first, frames=(stop - first).clip(lower=1), reason="")


def _cut(files: pd.DataFrame, settings: Curate, measurer: Measurer) -> tuple[pd.DataFrame, np.ndarray]:
    """The clips, and the fingerprints of those that are kept."""
    parts, prints, sha256 = [], bytearray(), ""
    with progress("curate", len(files), shown=len(files) > 5000) as bar:
        for first in range(0, len(files), _FILES_AT_ONCE):
            rows = []
            for file in files[["sha256", "start", "end", "frames", "height", "width", "corrections"]][
                first : first + _FILES_AT_ONCE
            ].itertuples():
                if sha256 != file.sha256:
                    sha256, measures = file.sha256, measurer.read(files, file.sha256, file.corrections)
                for clip, fingerprint in clips_of(file, measures, settings):
                    rows.append((file.Index, *clip))
                    prints += b"" if fingerprint is None else fingerprint.tobytes()
                bar.update()
            parts.append(pd.DataFrame(rows, columns=["file", *Clip._fields]))
    cut = pd.concat(parts, ignore_index=True)
    clips = files.take(cut.pop("file")).reset_index(drop=True).assign(**cut, duplicate_of="")
    clips["height"] -= clips["crop_top"] + clips["crop_bottom"]
    clips["width"] -= clips["crop_left"] + clips["crop_right"]
    return clips, np.frombuffer(prints, np.uint8).reshape(-1, QUARTERS, THUMBNAIL)


def _with_duplicates(clips: pd.DataFrame, prints: np.ndarray, settings: Curate) -> tuple[pd.DataFrame, np.ndarray]:
    """Also returns, for each clip, the row of one that is like it, or its own."""
    copy_of, kept = np.arange(len(clips)), clips[clips["reason"] == ""]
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
    rows, prints, seconds = kept.index.to_numpy(), prints[kept["number"]], (kept["end"] - kept["start"]).to_numpy()
    groups = find_groups(prints, seconds, settings.duplicate_distance)
    copy_of[rows] = rows[groups]

    # A chain of likenesses may end far from where it began, so a clip gives way only to one that it is like itself.
    texts = pd.factorize(kept["text"])[0] * (settings.drop_duplicates == "same_caption")
    originals: dict[tuple[int, int], list[int]] = {}
    shown, dropped = rows[groups], np.zeros(len(rows), bool)
    for place in np.flatnonzero(groups != np.arange(len(rows))).tolist() if settings.drop_duplicates != "none" else ():
        group = groups[place]
        others = originals.setdefault((group, texts[place]), [group] * int(texts[group] == texts[place]))
        tried = np.array(others[-_ORIGINALS_TRIED:], np.int64)
        if len(
            alike := tried[are_alike(prints, seconds, tried, np.full_like(tried, place), settings.duplicate_distance)]
        ):
            shown[place], dropped[place] = rows[alike[0]], True
        else:
            others.append(place)
    copies = shown != rows
    clips.loc[rows[copies], "duplicate_of"] = clips["path"].array[shown[copies]]
    clips.loc[rows[dropped], "reason"] = _DUPLICATE
    return clips, copy_of


def _with_split(clips: pd.DataFrame, ids: np.ndarray, share: float, seed: int) -> pd.DataFrame:
    kept = clips["kept"].to_numpy()
    held, borrowed = held_out(ids[kept], share, seed)
    say(f"{np.sum(~held):,} to train on, {np.sum(held):,} held out")
    if borrowed.any() and held.any():
        side, names = "held-out" if held[borrowed][0] else "training", clips["path"][kept][borrowed].tolist()
        reason = "it goes back once a file is added that belongs there"
        say(f"With so few files, none fell to the {side} split, so it borrows:{listing(names[:1], [reason], '')}")
    return clips.assign(split=np.where(np.isin(ids, ids[kept][held]), "holdout", "train"))


def _announce(clips: pd.DataFrame, files: pd.DataFrame, settings: Curate) -> None:
    dropped = clips[["path", "start", "end", "reason", "duplicate_of"]][~clips["kept"]]
    distinct = len(files[["source", "path"]].drop_duplicates())
    line = f"{pluralize(distinct, 'file')} → {pluralize(len(clips) - len(dropped), 'clip')}"
    if len(dropped):
        causes = Counter(reason.partition(": ")[0] for reason in dropped["reason"])
        line += f"; {len(dropped):,} dropped: " + ", ".join(
            f"{number:,} {cause}" for cause, number in causes.most_common()
        )
        line += listing(*described(dropped), "data/clips.parquet")
    if len(dropped) == len(clips):
        raise ReelmillError(f"no clip is left. {line}\nChange the keys that are named, or set curate.enabled: false.")
    say(line)
    kept = clips[["duplicate_of", *CROP_COLUMNS]][clips["kept"]]
    if cropped := int(kept[list(CROP_COLUMNS)].any(axis=1).sum()):
        say(f"Black bars are cropped from {pluralize(cropped, 'clip')} (curate.crop_bars)")
    if copies := int((kept["duplicate_of"] != "").sum()):
        say(f"Duplicates that are kept (curate.drop_duplicates is {settings.drop_duplicates}): {copies:,}")


def described(dropped: pd.DataFrame) -> tuple[list[str], list[str]]:
    """Each dropped clip's name, with its times, and its reason."""
    rows = list(dropped.itertuples())
    names = [row.path + f" ({row.start:.2f} to {row.end:.2f} s)" * (row.end > 0) for row in rows]
    return names, [row.reason + f" of {row.duplicate_of}" * bool(row.duplicate_of) for row in rows]
