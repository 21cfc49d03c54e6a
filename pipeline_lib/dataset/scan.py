"""One row for every file under the sources. Only new and changed files are read."""

import time
from collections.abc import Collection, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import pandas as pd

from pipeline_lib.console import count, listing, progress, say
from pipeline_lib.dataset.discover import Found, decode_caption, discover
from pipeline_lib.dataset.examine import Facts, examine_all
from pipeline_lib.errors import ReelmillError
from pipeline_lib.hashing import signature
from pipeline_lib.store import Store
from pipeline_lib.store.file_cache import FileCache
from pipeline_lib.tables import FILES

SCAN_CACHE = "media-1"  # Raise the number when probing would give other answers.
_SAVE_EVERY_S = 60
_MAX_CAPTION_BYTES = 2**20
_UNKNOWN = {"sha256": "", "is_image": False, "width": 0, "height": 0, "frames": 0, "duration": 0.0}


def scan(
    folders: Mapping[str, Path],
    store: Store,
    default_caption: str | None,
    workers: int,
    skip: Collection[Path],
) -> pd.DataFrame:
    """The files table. `folders` maps each source, as the user wrote it, to its place on this machine."""
    store.create()
    rows, read = [], 0
    for source, folder in folders.items():
        found = discover(folder, skip)
        facts, fresh = _facts(found, store.file_cache(SCAN_CACHE, folder), workers)
        rows += [_row(source, each, facts[each.name], default_caption) for each in found]
        read += fresh
    files = pd.DataFrame(rows, columns=FILES.names)
    rejected = files[files["status"] != "ok"]
    paths, reasons = rejected["path"].tolist(), rejected["reason"].tolist()
    if len(rejected) == len(files):
        places = ", ".join(str(folder) for folder in folders.values())
        what = f"all of {count(len(files), 'file')} were rejected:" if rows else "there is no media there."
        raise ReelmillError(
            f"no usable video or image in {places} (data.source): {what}{listing(paths, reasons, '')}\n"
            "Point data.source at a folder of videos or images, each with a .txt caption of the same name."
        )
    say(
        f"{count(len(files), 'file')}: {len(files) - len(rejected):,} usable, {len(rejected):,} rejected "
        f"({read:,} read, the rest unchanged){listing(paths, reasons, 'data/files.parquet')}"
    )
    return files


def _facts(found: list[Found], cache: FileCache, workers: int) -> tuple[dict[str, Facts], int]:
    facts: dict[str, Facts] = {}
    for each in found:
        if each.problem:
            facts[each.name] = {"reason": each.problem}
        elif _as_text(each.name) != each.name:
            facts[each.name] = {"reason": "its name is not valid UTF-8; rename it"}
        else:
            with suppress(OSError):  # The worker meets the same error, and reports it.
                if known := cache.get(each.name, signature(each.path)):
                    facts[each.name] = known
    todo = [each for each in found if each.name not in facts]
    saved_at = time.monotonic()
    try:
        with (
            progress("scan", len(todo)) as bar,
            closing(examine_all([f.path for f in todo], workers)) as results,
        ):
            for index, learned, stamp in results:
                facts[todo[index].name] = learned
                if stamp:
                    cache.put(todo[index].name, stamp, learned)
                if time.monotonic() - saved_at > _SAVE_EVERY_S:
                    cache.save()
                    saved_at = time.monotonic()
                bar.update()
    finally:
        cache.save(only=facts)
    return facts, len(todo)


def _row(source: str, found: Found, facts: Facts, default_caption: str | None) -> dict[str, Any]:
    captions, problem = _captions(found, default_caption)
    reason = _as_text(facts["reason"] or problem)
    verdict = {"status": "rejected" if reason else "ok", "reason": reason}
    return _UNKNOWN | facts | verdict | {"source": source, "path": _as_text(found.name), "captions": captions}


def _captions(found: Found, default: str | None) -> tuple[list[str], str]:
    """The captions, or the reason why there are none."""
    name = (found.sidecar.name if found.sidecar else None) or f"{found.path.stem}.txt"
    if found.sidecar is not None and found.sidecar.is_file():
        try:
            with found.sidecar.open("rb") as file:
                raw = file.read(_MAX_CAPTION_BYTES + 1)
        except OSError as error:
            return [], f"its caption {name} cannot be read ({error.strerror})"
        if len(raw) > _MAX_CAPTION_BYTES:
            return [], f"its caption {name} is over 1 MiB; shorten it"
        caption = decode_caption(raw)
        if "\0" in caption:
            return [], f"its caption {name} is not plain text; save it as UTF-8"
        if caption:
            return [caption], ""
    if default is not None:
        return [default], ""
    return [], f"it has no caption; write one in {name} or set data.default_caption"


def _as_text(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()
