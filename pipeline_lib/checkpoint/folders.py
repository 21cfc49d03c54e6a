"""A run's checkpoints and its history of validation losses.

A checkpoint is a folder that appears atomically, with the hashes of its files. See docs/store.md.
"""

import csv
import math
import re
import shutil
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline_lib.config.schema import Params
from pipeline_lib.console import say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import PARTIAL_SUFFIX, check_format, partial_path, publish, read_json, remove, write_json
from pipeline_lib.utils.hashing import digest, file_sha256

FORMAT_VERSION = 2
META = "checkpoint.json"
LOG = "log.csv"
EXTRA = "extra.pt"  # what a user's own script saves with the model
# These are in a run's folder.
SAMPLED_FOLDER = "sampled"  # the weights of each step that has validation videos, named as checkpoints are
LORA_FOLDER = "loras"
RECORD = "run.json"
VALIDATION_FILE = "held_out.json"
_AUTOMATIC_SAMPLED_BYTES = 32 * 2**30
_CHECKPOINT_FILE = re.compile(r"checkpoint\.json|extra\.pt|\.metadata|__\d+_\d+\.distcp")
_PART = r"\.?\w[\w.-]*"
_OWN_FILE = re.compile(f"({_PART}/)?{_PART}", re.ASCII)  # Format 1 has a folder for each kind of tensor.


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    meta: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint | None":
        """None if its description is missing or damaged. Its other files are not looked at."""
        try:
            meta = dict(read_json(folder / META))
            version = meta["format_version"]
            checksum = meta.pop("checksum", None)
            if not all(map(_OWN_FILE.fullmatch, meta.get("files", ()))):  # It may be a stranger's.
                return None
            if version == 1 and checksum is None:
                return cls(folder, _from_version_1(meta, folder))
        except (FileNotFoundError, ReelmillError, KeyError, TypeError, ValueError):
            return None
        # A later format may have another kind of checksum, but the number itself may be what is damaged.
        is_ours = version in (1, FORMAT_VERSION) or checksum == digest(meta | {"format_version": FORMAT_VERSION})
        if is_ours and checksum != digest(meta):
            return None
        check_format(folder, version, FORMAT_VERSION)
        return cls(folder, meta)

    @property
    def step(self) -> int:
        return int(self.meta["step"])

    @property
    def weights_only(self) -> str | None:
        """For a step's sampled weights: which they are, raw or ema. None for a whole checkpoint."""
        return next((kind for kind in ("raw", "ema") if self.meta.get("weights_only") == kind), None)

    def is_sound(self) -> bool:
        files = self.meta["files"]
        with ThreadPoolExecutor(8) as pool, suppress(FileNotFoundError):
            return list(pool.map(file_sha256, (self.folder / name for name in files))) == list(files.values())
        return False


class Checkpoints:
    """The checkpoints in a run's folder. Only the holder of the run's lock may change them."""

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder

    def latest(self, at_most: int) -> Checkpoint | None:
        """The newest sound checkpoint that is not past the step `at_most`. Damaged ones are set aside."""
        for leftover in self._folder.glob(f".*{PARTIAL_SUFFIX}"):
            remove(leftover)
        for step in self.steps(at_most):
            folder = self.folder_of(step)
            if (checkpoint := Checkpoint.read(folder)) and checkpoint.is_sound():
                return checkpoint
            # Under its own name it would count as one of those to keep, in the place of a sound one.
            aside = folder.with_suffix(".damaged")
            remove(aside)
            folder.rename(aside)
            say(f"{folder} is damaged, so the run goes on from before it. You can delete {aside.name}.")
        return None

    def steps(self, at_most: float = math.inf) -> list[int]:
        """The steps that have a checkpoint, the newest first."""
        found = (int(folder.name[5:]) for folder in self._folder.glob("step-" + "[0-9]" * 9))
        return sorted((step for step in found if step <= at_most), reverse=True)

    def folder_of(self, step: int) -> Path:
        return self._folder / f"step-{step:09}"

    def begin(self, step: int) -> Path:
        """A hidden folder for all ranks to fill."""
        partial = partial_path(self.folder_of(step))
        partial.mkdir()
        return partial

    def prune(self, newest: int, keep: int, spared: Collection[int]) -> None:
        """Of those up to `newest`, leave the last `keep`, the `spared`, and the ends of finished runs."""
        for step in self.steps(newest)[keep:]:
            old = self.folder_of(step)
            if step not in spared and not ((checkpoint := Checkpoint.read(old)) and checkpoint.meta["final"]):
                # Renamed first, so that a kill cannot leave half of it under its name.
                shutil.rmtree(old.rename(partial_path(old)), ignore_errors=True)


def commit_checkpoint(partial: Path, folder: Path, meta: dict[str, Any]) -> None:
    """Describe a finished checkpoint and give it its name. `meta` has `step`, `final`, `files` and `shapes`."""
    meta = {"format_version": FORMAT_VERSION} | meta
    write_json(partial / META, meta | {"checksum": digest(meta)})
    publish(partial, folder)


def sampled_weights_bytes(params: Params, weights: float) -> float:
    """What a run with this many trained weights keeps in SAMPLED_FOLDER, if it generates validation videos."""
    runtime = params.runtime
    size = 4 * weights * (params.train.steps // runtime.sample_every if runtime.sample_every else 0)
    is_kept = (
        size <= _AUTOMATIC_SAMPLED_BYTES if runtime.keep_sampled_weights == "auto" else runtime.keep_sampled_weights
    )
    return size if is_kept else 0


def check_replaceable(folder: Path) -> None:
    """Raise if writing a checkpoint there would delete anything but an earlier one."""
    if not folder.exists():
        return
    if not folder.is_dir() or any(not _CHECKPOINT_FILE.fullmatch(path.name) for path in folder.iterdir()):
        raise ReelmillError(f"{folder} holds something other than a checkpoint. Save to a folder of its own.")


def _from_version_1(meta: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A format 1 description in the current form. Its tensors are in safetensors files, under the same names."""
    with (folder / LOG).open(newline="") as log:
        updates = sum(math.isfinite(float(row["grad_norm"])) for row in csv.DictReader(log))
    old = meta["loss_scale"]
    scale = {"value": old["scale"], "calm_steps": old["_growth_tracker"]} if old else None
    optimizer = {"updates": updates, "loss_scale": scale, "scalars": {}, "ema_age": meta["step"]}
    return meta | {"optimizer": optimizer, "settings": {"train.optimizer.name": "adamw"}}


_HISTORY_VERSION = 1


@dataclass(frozen=True)
class ValidationHistory:
    """A run's validation losses. They lie beside the checkpoints, so that a step is saved before it is measured."""

    run_folder: Path
    key: str  # of what they are measured on; losses under other keys do not compare

    @classmethod
    def latest(cls, run_folder: Path) -> "ValidationHistory":
        """Under the key that the run's last validation loss was measured with."""
        by_key = cls(run_folder, "")._by_key()
        return cls(run_folder, max(reversed(by_key), key=lambda key: max(by_key[key], default=0), default=""))

    @property
    def losses(self) -> dict[int, float]:
        """The validation losses, by step."""
        return self._by_key().get(self.key, {})

    @property
    def parts(self) -> dict[int, dict[str, float]]:
        """The losses that were measured beside those, such as each expert's, by step and by name."""
        return self._by_key("parts").get(self.key, {})

    def add(self, step: int, loss: float, parts: dict[str, float] | None = None) -> None:
        if not all(map(math.isfinite, (loss, *(parts or {}).values()))):
            return
        all_parts = self._by_key("parts")
        if parts:
            all_parts[self.key] = self.parts | {step: parts}
        self._write(self._by_key() | {self.key: self.losses | {step: loss}}, all_parts)

    def inherit(self, earlier_run: Path, step: int) -> None:
        """Begin with the losses that an earlier run had up to this step."""

        def up_to_step(section: str) -> dict[str, dict[int, Any]]:
            return {
                key: kept
                for key, each in ValidationHistory(earlier_run, "")._by_key(section).items()
                if (kept := {at: loss for at, loss in each.items() if at <= step})
            }

        self._write(up_to_step("losses"), up_to_step("parts"))

    def on_other_sets(self, step: int) -> list[dict[int, float]]:
        """The curves up to this step that were measured under other keys."""
        others = (losses for key, losses in self._by_key().items() if key != self.key)
        return [kept for each in others if (kept := {at: loss for at, loss in each.items() if at <= step})]

    def best_of(self, steps: Collection[int]) -> int | None:
        return _best(self.losses, steps)

    def worth_keeping(self, steps: Collection[int]) -> set[int]:
        """The best under every key, so that an edit to `evaluate` deletes nothing."""
        return {step for losses in self._by_key().values() if (step := _best(losses, steps))}

    @property
    def _file(self) -> Path:
        return self.run_folder / VALIDATION_FILE

    def _write(self, losses: dict[str, dict[int, float]], parts: dict[str, dict[int, Any]]) -> None:
        write_json(self._file, {"format_version": _HISTORY_VERSION, "losses": losses, "parts": parts})

    def _by_key(self, section: str = "losses") -> dict[str, dict[int, Any]]:
        with suppress(FileNotFoundError, ReelmillError, KeyError, ValueError):  # Training can do without them.
            saved = read_json(self._file)[section]
            return {key: {int(step): loss for step, loss in losses.items()} for key, losses in saved.items()}
        return {}


def _best(losses: dict[int, float], steps: Collection[int]) -> int | None:
    return min(sorted(losses.keys() & set(steps)), key=losses.__getitem__, default=None)
