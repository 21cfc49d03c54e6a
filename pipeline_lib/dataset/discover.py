"""Walk a folder for media and pair each file with its sidecar caption."""

import codecs
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

# Anything else is probed, and gets a row even if it turns out not to be media.
_NOT_MEDIA = {
    ".txt", ".caption", ".csv", ".tsv", ".json", ".jsonl", ".parquet", ".md", ".yaml", ".yml", ".toml", ".xml",
    ".xmp", ".aae", ".srt", ".vtt", ".ini", ".db", ".log", ".py", ".dvc", ".lock",
}  # fmt: skip
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}


@dataclass(frozen=True)
class Found:
    name: str  # relative to the source's folder, with forward slashes
    path: Path
    sidecar: Path | None = None
    problem: str = ""


def discover(folder: Path, skip: Collection[Path] = ()) -> list[Found]:
    """Sorted by name. Links are followed, but no folder is entered twice, and those in `skip` never."""
    seen = {path.resolve() for path in (folder, *skip)}
    return sorted(_walk(folder, "", seen), key=lambda found: found.name)


def _walk(folder: Path, prefix: str, seen: set[Path]) -> Iterator[Found]:
    try:
        with os.scandir(folder) as listing:
            entries = sorted((each for each in listing if not each.name.startswith(".")), key=lambda e: e.name)
    except OSError as error:
        yield Found(prefix or ".", folder, problem=f"the folder cannot be listed ({error.strerror})")
        return
    # Only the extension may differ in case: Clip.txt does not caption clip.mp4.
    texts = {each.name[:-4]: each.path for each in entries if each.name.lower().endswith(".txt")}
    for entry in entries:
        path = Path(entry.path)
        try:
            is_folder, is_file = entry.is_dir(), entry.is_file()
        except OSError:
            is_folder = is_file = False
        if is_folder:
            if entry.name not in _SYSTEM_FOLDERS and path.resolve() not in seen:
                seen.add(path.resolve())
                yield from _walk(path, f"{prefix}{entry.name}/", seen)
        elif path.suffix.lower() not in _NOT_MEDIA:
            sidecar = texts.get(entry.name) or texts.get(path.stem)
            problem = "" if is_file else "it is a broken link or not a regular file"
            yield Found(prefix + entry.name, path, Path(sidecar) if sidecar else None, problem)


def decode_caption(raw: bytes) -> str:
    """UTF-16 if it has that mark, else UTF-8, else Windows' cp1252; with plain line ends."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = raw.decode("utf-16", errors="replace")
    else:
        try:
            text = raw.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = raw.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()
