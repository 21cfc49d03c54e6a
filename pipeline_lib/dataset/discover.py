"""Walk a folder, and the tars in it, for media, sidecar captions and what may be manifests.

Names are relative to the folder, with forward slashes. They are plain text, as a million `Path`s would be slow.
"""

import os
import posixpath
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pipeline_lib.dataset.reasons import ReasonCode
from pipeline_lib.tables import check_row_count
from pipeline_lib.utils.archives import PICTURE_SUFFIXES, SIDECAR_SUFFIXES, read_archive, sequence_problem
from pipeline_lib.utils.object_storage import REQUESTS_AT_ONCE, is_url, list_folder
from pipeline_lib.utils.source_patterns import SourcePattern

MANIFEST_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".xls", ".ods", ".numbers")
VIDEO_LIST = "videos.txt"
PROMPT_LISTS = ("prompts.txt", "prompt.txt")
# Anything else is probed, and gets a row even if it turns out not to be media.
_NOT_MEDIA = {
    *MANIFEST_SUFFIXES, *SIDECAR_SUFFIXES, ".md", ".yaml", ".yml", ".toml", ".xml", ".xmp", ".aae", ".srt", ".vtt",
    ".ini", ".db", ".log", ".py", ".dvc", ".lock", ".cls",
}  # fmt: skip
_PREFETCHED_AT_ONCE = 4096
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}


@dataclass
class Found:
    """What a walk has found, by kind."""

    media: list[str] = field(default_factory=list)
    sidecars: dict[str, str] = field(default_factory=dict)  # by the name of their media
    problems: dict[str, str] = field(default_factory=dict)  # by the name of what cannot be read
    manifests: list[str] = field(default_factory=list)  # by their names alone
    orphans: list[str] = field(default_factory=list)  # captions of no file
    packed_manifests: list[str] = field(default_factory=list)

    def add_folder(self, prefix: str, names: Iterable[str], on_disk: bool = True) -> None:
        """Sort the files of one folder, given by their `names`, into media, sidecars and the rest."""
        media = []
        others = {}
        for name in sorted(names):
            if _suffix(name) in _NOT_MEDIA:
                others[name] = folded(name)
            else:
                media.append(name)
        self.media += [prefix + name for name in media]
        if not others:
            return
        paired = _pairs(media, others)
        self.sidecars |= {prefix + name: prefix + sidecars[0] for name, sidecars in paired.items()}
        loose = others.keys() - {sidecar for sidecars in paired.values() for sidecar in sidecars}
        has_list = VIDEO_LIST in (others[name] for name in loose)
        for name in sorted(loose):
            if on_disk and (others[name].endswith(MANIFEST_SUFFIXES) or others[name] == VIDEO_LIST):
                if not name.startswith("~$"):  # Excel's lock files
                    self.manifests.append(prefix + name)
            elif others[name].endswith(MANIFEST_SUFFIXES) and not others[name].endswith(".json"):
                self.packed_manifests.append(prefix + name)
            elif others[name].endswith(SIDECAR_SUFFIXES[:2]) and not (has_list and others[name] in PROMPT_LISTS):
                self.orphans.append(prefix + name)

    def sequences(self) -> Iterator[tuple[str, str, list[str]]]:
        """Each folder of numbered, uncaptioned images that has a caption itself: its name, that file's, and theirs."""
        captions = {name.rpartition(".")[0]: name for name in reversed(self.orphans)}
        if not captions:
            return
        by_folder: dict[str, list[str]] = {}
        for name in self.media:
            folder = name.rpartition("/")[0]
            if folder in captions and ".tar/" not in name.lower():
                by_folder.setdefault(folder, []).append(name)
        for folder, names in by_folder.items():
            are_frames = len(names) > 1 and _suffix(names[0]) in PICTURE_SUFFIXES and not sequence_problem(names)
            if are_frames and not any(name in self.sidecars for name in names):
                yield folder, captions[folder], names

    def add_archive(self, folder: Path, name: str) -> None:
        try:
            archive = read_archive(folder / name)
        except OSError as error:
            self.problems[name] = f"it cannot be read ({error.strerror}); check its permissions and disk"
            return
        if archive.problem:
            self.problems[name] = archive.problem
        folders: dict[str, list[str]] = {}
        for member in archive.members:
            if not any(part.startswith(".") or part in _SYSTEM_FOLDERS for part in member.split("/")):
                inner, file = posixpath.split(member)
                folders.setdefault(inner, []).append(file)
        for inner, files in folders.items():
            self.add_folder(posixpath.join(name, inner, ""), files, on_disk=False)


class _Entry(NamedTuple):
    name: str
    is_folder: bool
    is_file: bool
    is_link: bool = False


def discover(folder: Path, skip: Collection[Path] = (), pattern: SourcePattern | None = None) -> Found:
    """Walk a folder. Links are followed, but no folder is entered twice, and those in `skip` never."""
    found = Found()
    seen = {path.resolve() for path in (folder, *skip)}
    waiting = [""]
    linked: list[str] = []  # Links come last, so that a folder goes by its own name.
    lacking = set(pattern.names if pattern else ())
    while waiting or linked:
        prefix = waiting.pop() if waiting else linked.pop(0)
        if prefix:
            real = (folder / prefix).resolve()
            if real in seen:
                continue
            seen.add(real)
        try:
            entries = [each for each in _entries(folder / prefix) if not each.name.startswith(".")]
        except OSError as error:
            found.problems[prefix or "."] = f"the folder cannot be listed ({error.strerror})"
            continue
        if pattern:
            lacking -= {prefix + each.name for each in entries}
            entries = _taken(entries, prefix, pattern)
        files = []
        archives = []
        for entry in sorted(entries):
            if entry.is_folder:
                if entry.name not in _SYSTEM_FOLDERS:
                    queue = linked if entry.is_link else waiting
                    queue.append(f"{prefix}{entry.name}/")
            elif entry.is_file and _suffix(entry.name) == ".tar":
                archives.append(prefix + entry.name)
            elif entry.is_file:
                files.append(entry.name)
            elif _suffix(entry.name) not in _NOT_MEDIA:
                found.problems[prefix + entry.name] = "it is a broken link or not a regular file"
        if is_url(folder):
            prefetch_objects(read_archive, [folder / name for name in archives])
        for name in archives:
            found.add_archive(folder, name)
        found.add_folder(prefix, files)
        check_row_count(len(found.media), f"the files in {folder} (data.source) are at least")
    cause = f"{ReasonCode.MISSING_FILE.value}, though data.source names it; fetch it, or change the range"
    found.problems |= dict.fromkeys(sorted(lacking), cause)
    return found


def prefetch_objects(read: Callable[[Path], object], paths: Sequence[Path]) -> None:
    """Fill the cache of objects with many requests at once. One at a time, each would wait for its round trip."""

    def fetch(path: Path) -> None:
        with suppress(OSError):  # It is listed when the file's turn comes.
            read(path)

    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        for first in range(0, len(paths), _PREFETCHED_AT_ONCE):
            list(pool.map(fetch, paths[first : first + _PREFETCHED_AT_ONCE]))


def _entries(folder: Path) -> list[_Entry]:
    if is_url(folder):
        return [_Entry(name, each.is_folder, not each.is_folder) for name, each in list_folder(folder).items()]
    with os.scandir(folder) as listing:
        return [_Entry(each.name, *_kind(each), each.is_symlink()) for each in listing]


def _taken(entries: list[_Entry], prefix: str, pattern: SourcePattern) -> list[_Entry]:
    """Those of a folder that the pattern takes or leads through, and their sidecars."""
    taken = {
        each.name
        for each in entries
        if (pattern.reaches_into(prefix + each.name) if each.is_folder else pattern.takes(prefix + each.name))
    }
    stems = {folded(stem) for name in taken for stem in (name, name.rpartition(".")[0])}
    return [
        each
        for each in entries
        if each.name in taken
        or (_suffix(each.name) in SIDECAR_SUFFIXES and folded(each.name.rpartition(".")[0]) in stems)
    ]


def folded(name: str) -> str:
    """A name in the form in which macOS and Windows compare names."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def _suffix(name: str) -> str:
    return name[name.rfind(".") :].lower() if "." in name else ""


def _kind(entry: os.DirEntry[str]) -> tuple[bool, bool]:
    try:
        return entry.is_dir(), entry.is_file()
    except OSError:
        return False, False


def _pairs(media: list[str], others: dict[str, str]) -> dict[str, list[str]]:
    """Each file's sidecars, the best first. One in other letter case counts only if it is no other file's."""
    by_stem: dict[str, list[str]] = {}
    for suffix in SIDECAR_SUFFIXES:
        for name, plain in others.items():
            if plain.endswith(suffix):
                by_stem.setdefault(name[: -len(suffix)], []).append(name)

    def stems(name: str) -> tuple[str, ...]:
        return name, name.rpartition(".")[0] or name

    paired = {}
    for name in media:
        if found := [each for stem in stems(name) for each in by_stem.get(stem, ())]:
            paired[name] = found
    if len(paired) < len(media):
        taken = {stem for name in paired for stem in stems(name)}
        spare = {folded(stem): names for stem, names in by_stem.items() if stem not in taken}
        for name in (name for name in media if spare and name not in paired):
            if found := [each for stem in stems(name) for each in spare.get(folded(stem), ())]:
                paired[name] = found
    return {name: sorted(found, key=lambda each: _suffix(each) == ".json") for name, found in paired.items()}
