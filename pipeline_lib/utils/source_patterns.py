"""Globs and brace ranges in a source, such as `clips/*/*.mp4` or `shards/{000..099}.tar`, on disk or in a URL."""

import re
from itertools import islice
from pathlib import Path

from pipeline_lib.errors import ReelmillError

_SPECIAL = re.compile(r"[*?\[{]")
_MOST_NAMES = 1_000_000


def split_pattern(source: Path) -> tuple[Path, str]:
    """The folder in which a source's pattern begins, and the pattern. A name that exists is no pattern."""
    if _SPECIAL.search(str(source)):
        for place in (*reversed(source.parents), source):
            if _SPECIAL.search(place.name) and not place.exists():
                return place.parent, "/".join(source.parts[len(place.parts) - 1 :])
    return source, ""


def folder_of(source: Path) -> Path:
    """What the paths of a source's files are relative to: itself, or the folder of its manifest, tar or pattern."""
    folder, pattern = split_pattern(source)
    return source.parent if not pattern and source.is_file() else folder


class SourcePattern:
    """Names are relative to the pattern's folder."""

    def __init__(self, text: str) -> None:
        from braceexpand import braceexpand
        from fsspec.utils import glob_translate  # Slow to import, and most sources have no pattern.

        try:
            expanded = list(islice(braceexpand(text, escape=False), _MOST_NAMES + 1))
            globs = [each for each in expanded if _SPECIAL.search(each)]
            self._globs = [re.compile(glob_translate(each)) for each in globs]
            self._folder_globs = [re.compile(glob_translate(each)) for glob in globs for each in _parents(glob)]
        except (ValueError, re.error) as error:
            raise ReelmillError(f"{text} (data.source) is not a valid pattern: {error}. Correct it.") from error
        if len(expanded) > _MOST_NAMES:
            raise ReelmillError(f"{text} (data.source) stands for over {_MOST_NAMES:,} names. Write it with *.")
        self.names = set(expanded) - set(globs)  # those that it spells out, each of which should exist
        self._folders = {parent for name in self.names for parent in _parents(name)}

    def takes(self, name: str) -> bool:
        """Whether it matches this name, or a folder above it."""
        names = (*_parents(name), name)
        return any(each in self.names or any(glob.match(each) for glob in self._globs) for each in names)

    def reaches_into(self, folder: str) -> bool:
        return folder in self._folders or self.takes(folder) or any(glob.match(folder) for glob in self._folder_globs)


def _parents(name: str) -> list[str]:
    return [name[:place] for place, letter in enumerate(name) if letter == "/"]
