"""From a path as a manifest spells it to the file that it means. No URL outside the source is looked at."""

import os
import posixpath
import re
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from pipeline_lib.dataset.discover import Found, folded
from pipeline_lib.dataset.reasons import ReasonCode
from pipeline_lib.utils.archives import PICTURE_SUFFIXES, read_archive, split_member
from pipeline_lib.utils.object_storage import as_path, is_url, list_folder

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/|~/")
_MISSING = ReasonCode.MISSING_FILE.value


class Resolver:
    """Names are relative to `folder`. Each folder is listed once, so a row costs no call to the file system."""

    def __init__(self, folder: Path, all_media: Callable[[], list[str]]) -> None:
        """`all_media` is asked only if a bare name is not found."""
        self._all_media = all_media
        self._is_remote = is_url(folder)
        self._folder = str(folder) if self._is_remote else os.path.abspath(folder).replace(os.sep, "/")  # noqa: PTH100
        self._listings: dict[str, frozenset[str]] = {}
        self._spellings: dict[str, dict[str, list[str]]] = {}
        self._sidecars: dict[str, dict[str, str]] = {}
        self._heads: dict[str, str] = {}  # what was written before the tail that led to each name
        self.ambiguous: set[str] = set()  # the names that different paths led to

    def resolve(self, written: str, base: str) -> tuple[str, str]:
        """The name of the file that a row means, and the reason if there is none. `base` is the manifest's folder."""
        path = written.replace("\\", "/").strip('"').removeprefix("file://")
        if self._is_remote and path.startswith(f"{self._folder}/"):
            path = self._relative(path)
            base = ""
        if _URL.match(path):
            return written, "it is a URL outside its source, so it is not opened; put the manifest beside its footage"
        path = posixpath.normpath(path)
        if not _ABSOLUTE.match(path):
            for start in (base, posixpath.join(base, "videos")):
                if found := self._find(posixpath.normpath(posixpath.join(start, path))):
                    return found, ""
        elif (found := self._find(self._relative(os.path.expanduser(path)))) and path[0] in "/~":  # noqa: PTH111
            return found, ""
        if found := self._by_tail(path.split("/"), base):
            return found, ""
        # As for annotations/a.csv, which lies beside videos/.
        if "/" in path and not _ABSOLUTE.match(path):
            found = self._find(posixpath.normpath(posixpath.join(base, "..", path)))
            if found:
                return found, ""
        # As in OpenVid, where each archive unpacks to a folder of its own.
        namesakes = self._by_file_name.get(path, []) if "/" not in path else []
        if len(namesakes) == 1:
            return namesakes[0], ""
        name = path if _ABSOLUTE.match(path) else posixpath.normpath(posixpath.join(base, path))
        if self._is_remote and _leads_outside(name):
            return name, "it lies outside its source, so it is not opened; name a folder that holds both in data.source"
        if namesakes:
            return name, f"{_MISSING} here, but {namesakes[0]} and {namesakes[1]} have its name; give its folder too"
        return name, f"{_MISSING}, though a manifest lists it; fetch it, or remove its row"

    def sidecar(self, name: str) -> str | None:
        folder = posixpath.dirname(name)
        if folder not in self._sidecars:
            found = Found()
            found.add_folder(posixpath.join(folder, ""), self.listing(folder))
            self._sidecars[folder] = found.sidecars
        return self._sidecars[folder].get(name)

    @cached_property
    def _by_file_name(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        folders = set()
        for name in self._all_media():
            folder, _, file = name.rpartition("/")
            found.setdefault(file, []).append(name)
            if file.lower().endswith(PICTURE_SUFFIXES):
                folders.add(folder)
        for folder in sorted(folders - {""}):  # It may be a video's frames.
            found.setdefault(folder.rpartition("/")[2], []).append(folder)
        return found

    def _by_tail(self, parts: list[str], base: str) -> str | None:
        """The file at a path's longest existing tail, if it is another machine's or starts with this folder's name."""
        here = posixpath.join(self._folder, base).rstrip("/")
        for first in range(1, len(parts)):
            head = "/".join(parts[:first])
            if not (_ABSOLUTE.match(f"{head}/") or here.endswith(f"/{head}")):
                continue
            if found := self._find(posixpath.normpath(posixpath.join(base, *parts[first:]))):
                # Of day1/a.mp4 and day2/a.mp4, only one can be the a.mp4 that is here, and nothing tells which.
                if self._heads.setdefault(found, sys.intern(head)) != head:
                    self.ambiguous.add(found)
                return found
        return None

    def _relative(self, path: str) -> str:
        return path.removeprefix(self._folder + "/")

    def _find(self, name: str) -> str | None:
        """The file of this name; or else the only one that has it in other letter case or with an extension."""
        folder, file = posixpath.split(name)
        if file in self.listing(folder):
            return name
        if not self.listing(folder) and folder not in ("", "/"):
            folder = self._find(folder) or folder
        if folder not in self._spellings:
            spellings = self._spellings.setdefault(folder, {})
            media = Found()
            media.add_folder("", self.listing(folder))
            for each in self.listing(folder):
                spellings.setdefault(folded(each), []).append(each)
            for each in media.media:
                spellings.setdefault(folded(each.rpartition(".")[0]), []).append(each)
        matches = self._spellings[folder].get(folded(file), [])
        if len(matches) > 1:
            matches = [each for each in matches if each in (file, f"{file}.mp4")]
        return posixpath.join(folder, matches[0]) if len(matches) == 1 else None

    def listing(self, folder: str) -> frozenset[str]:
        """The names within a folder, on disk or in a tar. Empty if there is no such folder."""
        if self._is_remote and _leads_outside(folder):
            return frozenset()
        if folder not in self._listings:
            path = posixpath.join(self._folder, folder)
            try:
                archive, inner = split_member(posixpath.join(path, ""))
                if self._is_remote and archive.endswith("/"):
                    names = list(list_folder(as_path(path)))
                elif archive.rstrip("/") == path.rstrip("/") and os.path.isdir(path):  # noqa: PTH112
                    names = os.listdir(path)  # noqa: PTH208
                else:
                    members = map(posixpath.split, read_archive(archive).members)
                    names = [file for holder, file in members if holder == inner.rstrip("/")]
            except (OSError, ValueError):
                names = []
            self._listings[folder] = frozenset(names)
        return self._listings[folder]


def _leads_outside(name: str) -> bool:
    """Whether a name leaves the folder that it is relative to. An HTTP client or server reads %2e%2e as `..`."""
    while (decoded := unquote(name)) != name:
        name = decoded
    return name.startswith("/") or ".." in name.replace("\\", "/").split("/")
