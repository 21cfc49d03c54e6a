"""Captions and manifests, from bytes to text."""

import codecs
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

import ftfy

from pipeline_lib.utils import input_limits

_BLOCK_BYTES = 2**22
_PASSING_FOR_UTF8 = ("utf-16-", "utf-32", "iso2022")  # Their bytes are often valid UTF-8 too.


class Undecodable(Exception):
    """A file that is not text in its encoding. The message, a cause and a fix, ends a sentence about the file."""


@dataclass
class Decoder:
    encoding: str | None = None  # data.encoding
    assumed: dict[str, str] = field(default_factory=dict)  # each file that is not Unicode -> what it was read as

    def decode(self, raw: bytes, name: str) -> str:
        return self._read(raw, name)[0]

    def open(self, path: Path) -> TextIO:
        """Open a text file with its line ends as they are. It may be huge, so its encoding is guessed in blocks."""
        if self.encoding and _passes_for_utf8(self.encoding):
            return path.open(encoding=self.encoding, newline="")
        with path.open("rb") as file:
            start = file.read(3)
            file.seek(0)
            encoding = "utf-16" if ftfy.guess_bytes(start[:2])[1] == "utf-16" else "utf-8"
            while encoding.startswith("utf-8") and (block := file.read(_BLOCK_BYTES)):
                _, encoding = self._read(block + file.readline(input_limits.ROW_CHARACTERS), str(path))
        text = path.open(encoding="utf-8" if encoding.startswith("utf-8") else encoding, newline="")
        text.seek(len(start) if start == codecs.BOM_UTF8 else 0)
        return text

    def _read(self, raw: bytes, name: str) -> tuple[str, str]:
        raw = raw.removeprefix(codecs.BOM_UTF8)
        try:
            text, guessed = ftfy.guess_bytes(raw)
            if guessed.startswith("utf") and not (self.encoding and _passes_for_utf8(self.encoding)):
                return text, guessed
            if self.encoding:
                return raw.decode(self.encoding), self.encoding
        except UnicodeDecodeError as error:
            cause = f"is not valid {error.encoding}"
            raise Undecodable(f"{cause}; save it as UTF-8, or correct data.encoding") from error
        self.assumed[name] = codecs.lookup(guessed.removeprefix("sloppy-")).name
        return text, guessed


def _passes_for_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name.startswith(_PASSING_FOR_UTF8)


def clean_caption(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()
