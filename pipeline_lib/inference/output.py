"""Where a generated video goes, and in which form."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image

from pipeline_lib.audio import Audio
from pipeline_lib.console import say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import atomic, partial_path, safe_name
from pipeline_lib.media.write import write_gif, write_mp4

_FOLDER = Path("outputs/generated")


@dataclass(frozen=True)
class Output:
    path: Path
    form: str  # mp4, gif, or png: a folder of frames
    shrink: int = 1
    every: int = 1

    @classmethod
    def choose(cls, path: Path | None, form: str | None, prompt: str, shrink: int, every: int) -> "Output":
        """Choose the path and format, and check them before any work is done. Nothing is ever overwritten."""
        suffix = path.suffix.lower().removeprefix(".") if path and not path.is_dir() else ""
        if suffix not in ("", "png", "mp4", "gif") or (form and suffix not in ("", form)):
            raise ReelmillError(f"--output {path} should end in .{form or 'mp4 or .gif'}, or name a folder for PNGs.")
        form = form or suffix or ("png" if path or shrink > 1 or every > 1 else "mp4")
        if form != "png" and (shrink > 1 or every > 1):
            raise ReelmillError("--shrink and --every are for PNG frames. Give --format png, or leave them out.")
        ending = "" if form == "png" else f".{form}"
        if path is None or (form != "png" and not suffix):
            names = ((path or _FOLDER) / f"{safe_name(prompt)}-{number}{ending}" for number in count(1))
            path = next(name for name in names if not name.exists())
        elif suffix == "png":
            path = path.with_suffix("")
        if path.exists() and (form != "png" or not path.is_dir() or any(path.iterdir()) or path.samefile(".")):
            raise ReelmillError(f"{path} exists. Delete it, or give another --output.")
        trial = partial_path(path.resolve())
        trial.touch()
        trial.unlink()
        return cls(path.resolve() if form == "png" else path, form, shrink, every)

    def write(self, frames: np.ndarray, fps: float, audio: Audio | None = None) -> None:
        if audio and self.form != "mp4":
            say("The sound is left out: only an .mp4 holds it.")
        with atomic(self.path) as partial:
            if self.form == "mp4":
                return write_mp4(partial, frames, fps, audio=audio)
            if self.form == "gif":
                return write_gif(partial, frames, fps)
            partial.mkdir()
            for number, frame in enumerate(frames[:: self.every]):
                Image.fromarray(frame).reduce(self.shrink).save(partial / f"{number:05}.png")
