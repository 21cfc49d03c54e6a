"""Find each clip's extra inputs among the files and folders beside it, and check that they fit the clip."""

import posixpath
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from pipeline_lib.config.schema import Folders
from pipeline_lib.console import pluralize
from pipeline_lib.dataset.discover import Found
from pipeline_lib.dataset.extra_inputs import ExtraInput, ExtraInputs, Role, WantedInputs, has_other_aspect
from pipeline_lib.dataset.reasons import NO_CONTROL, ReasonCode
from pipeline_lib.utils.archives import PICTURE_SUFFIXES

_FOLDERS = {
    Role.CONTROL: ("control", "controls", "control_videos", "control_images", "reference_videos"),
    Role.MASK: ("mask", "masks"),
    Role.REFERENCE: ("reference", "references", "reference_images"),
    Role.LOSS_MASK: ("loss_mask", "loss_masks"),
}
# What follows a clip's name. `_reference` is a video from LTX's trainer, and `-masklabel` a picture from OneTrainer.
_ENDINGS = {
    "control": Role.CONTROL,
    "mask": Role.MASK,
    "seg": Role.MASK,
    "reference": Role.REFERENCE,
    "ref": Role.REFERENCE,
    "loss_mask": Role.LOSS_MASK,
    "masklabel": Role.LOSS_MASK,
}
_WITH_ENDING = re.compile(rf"(.+?)[-_.]({'|'.join(_ENDINGS)})([-_]?\d+)?", re.IGNORECASE)
_NUMBERED = re.compile(r"(.+)[-_]\d+")


class ExtraFinder:
    """Names are relative to the source's folder."""

    def __init__(self, wanted: WantedInputs, folders: Folders, listing: Callable[[str], Collection[str]]) -> None:
        """`listing` gives the names within a folder, and none if there is no such folder."""
        self._wanted = wanted
        self._listing = listing
        self._folders = {role: [name] if (name := getattr(folders, role)) else _FOLDERS[role] for role in Role}
        names = {role: {posixpath.basename(name.rstrip("/")) for name in each} for role, each in self._folders.items()}
        self._any_folders = set().union(*names.values())
        self._own_folders = set().union(*(names[role] for role in wanted.most))
        self._captioned: set[str] = set()
        self._owners: dict[str, str] = {}  # the first clip that each file of a folder was found for
        self._by_stem: dict[str, dict[str, list[str]]] = {}
        self._beside: dict[str, dict[tuple[Role, str], list[str]]] = {}
        self._places: dict[tuple[Role, str], list[str]] = {}
        self._named: dict[str, dict[Role, list[ExtraInput]]] = {}
        self.problems: dict[str, str] = {}  # by clip, of the inputs that are missing or ambiguous

    def add_named(self, clip: str, inputs: Sequence[tuple[ExtraInput, str]]) -> bool:
        """Those that a manifest's row names, each with why it is missing. False if an earlier row named others."""
        by_role: dict[Role, list[ExtraInput]] = {}
        for extra, problem in inputs:
            by_role.setdefault(extra.role, []).append(extra)
            if problem:
                self.problems.setdefault(clip, _reason(extra, f"is missing: {problem}"))
        return self._named.setdefault(clip, by_role) == by_role

    def of(self, clip: str) -> list[ExtraInput]:
        """A manifest goes before the files beside the clip, and those go before the folders."""
        named = self._named.get(clip, {})
        if not named and self._own_folders.intersection(clip.split("/")[:-1]):
            return []
        found = []
        for role, most in self._wanted.most.items():
            inputs = named.get(role) or [ExtraInput(role, path) for path in self._search(role, clip)]
            # For inpainting, DiffSynth's manifests name the clip itself. It is used anyway, without what is masked.
            found += [each for each in inputs if each.path != clip or role is Role.REFERENCE][:most]
        return found

    def is_named_as_one(self, file: str) -> bool:
        """Whether a file lies in a folder of inputs, or has the name of a file beside it and an input's ending."""
        folder, name = posixpath.split(file)
        match = _WITH_ENDING.fullmatch(_stem(name))
        is_beside = False
        if match and (_ENDINGS[match[2].lower()] is Role.REFERENCE or not match[3]):
            is_beside = match[1] in self._files_by_stem(folder)
        return is_beside or not self._any_folders.isdisjoint(folder.split("/"))

    def _search(self, role: Role, clip: str) -> list[str]:
        folder, name = posixpath.split(clip)
        stem = _stem(name)
        if beside := self._files_with_endings(folder).get((role, stem)):
            return beside
        for place in self._places_of(role, folder):
            by_stem = self._files_by_stem(place)
            names = by_stem.get(stem, [])
            if role in (Role.REFERENCE, Role.CONTROL):  # a_1.png is a's, unless there is a clip a_1.
                clips = self._files_by_stem(folder)
                numbered = [each for each in by_stem.get(f"{stem}/", []) if _stem(each) not in clips]
                names = names + [each for each in numbered if each.lower().endswith(PICTURE_SUFFIXES)]
            if paths := [posixpath.join(place, each) for each in names]:
                if role is not Role.REFERENCE:
                    self._claim(ExtraInput(role, paths[0]), clip)
                return paths
        return []

    def _claim(self, extra: ExtraInput, clip: str) -> None:
        """Clips of one name in two folders cannot both have this file, and nothing tells which does."""
        first = self._owners.setdefault(extra.path, clip)
        if posixpath.dirname(first) != posixpath.dirname(clip):
            cause = f"has the name of both {first} and {clip}; put it in a subfolder that is named like its clip's"
            self.problems |= dict.fromkeys((first, clip), _reason(extra, cause))

    def _places_of(self, role: Role, folder: str) -> list[str]:
        """Folders within the clip's own and beside it, and those that mirror the source's tree."""
        if (role, folder) not in self._places:
            below_top = folder.partition("/")[2]
            places = (
                posixpath.normpath(posixpath.join(*parts))
                for name in self._folders[role]
                for parts in (
                    (folder, name),
                    (folder, "..", name),
                    (name, folder),
                    (name, below_top),
                    ("..", name, folder),
                )
            )
            self._places[role, folder] = [each for each in dict.fromkeys(places) if self._listing(each)]
        return self._places[role, folder]

    def _files_by_stem(self, folder: str) -> dict[str, list[str]]:
        """A numbered file is also listed under its stem without the number, and with a slash."""
        if folder not in self._by_stem:
            found = Found()
            found.add_folder("", (name for name in self._listing(folder) if not name.startswith(".")))
            by_stem = self._by_stem[folder] = {}
            captioned = (name for name, sidecar in found.sidecars.items() if not sidecar.lower().endswith(".json"))
            self._captioned.update(posixpath.join(folder, name) for name in captioned)
            for name in found.media:
                by_stem.setdefault(_stem(name), []).append(name)
                if numbered := _NUMBERED.fullmatch(_stem(name)):
                    by_stem.setdefault(f"{numbered[1]}/", []).append(name)
        return self._by_stem[folder]

    def _files_with_endings(self, folder: str) -> dict[tuple[Role, str], list[str]]:
        if folder not in self._beside:
            beside = self._beside[folder] = {}
            for stem, names in self._files_by_stem(folder).items():
                if match := _WITH_ENDING.fullmatch(stem):
                    for path in (posixpath.join(folder, name) for name in names):
                        role = _ENDINGS[match[2].lower()]
                        if role is Role.REFERENCE and not path.lower().endswith(PICTURE_SUFFIXES):
                            role = Role.CONTROL
                        # Only references are numbered: a_seg_1.mp4 is a part of a film. So is any file with a caption.
                        if path not in self._captioned and (role is Role.REFERENCE or not match[3]):
                            beside.setdefault((role, match[1]), []).append(path)
        return self._beside[folder]


def with_extra_inputs(
    rows: pa.Table, found: Mapping[str, list[ExtraInput]], facts: Mapping[str, Mapping[str, Any]], wanted: WantedInputs
) -> pa.Table:
    """Rows of the files table with their inputs, and rejected where one does not fit. `facts` are by input's path."""
    texts = []
    reasons = []
    for row in rows.select(["path", "reason", "is_image", "frames", "height", "width"]).to_pylist():
        inputs = found.get(row["path"], [])
        misfits = (_reason(each, cause) for each in inputs if (cause := _misfit(each, facts[each.path], row)))
        reason = row["reason"] or next(misfits, "")
        probed = ExtraInputs(
            tuple(
                each._replace(sha256=facts[each.path]["sha256"], corrections=facts[each.path]["corrections"])
                for each in inputs
            )
        )
        if wanted.needs_control and not (probed.control or probed.mask):
            reason = reason or NO_CONTROL
        texts.append(probed.as_text())
        reasons.append(reason)
    reason_column = pa.array(reasons, pa.string())
    columns = {
        "extra_inputs": pa.array(texts, pa.string()),
        "reason": reason_column,
        "status": pc.if_else(pc.equal(reason_column, ""), "ok", "rejected"),
    }
    for name, values in columns.items():
        rows = rows.set_column(rows.schema.get_field_index(name), name, values)
    return rows


def _misfit(extra: ExtraInput, own: Mapping[str, Any], clip: Mapping[str, Any]) -> str:
    """Why it cannot go with this clip frame for frame, or nothing. A mask may be one picture for all frames."""
    if own["reason"]:
        return f"cannot be used: {own['reason']}"
    if extra.role is Role.REFERENCE:
        return ""
    if own["frames"] != clip["frames"] and (extra.role is Role.CONTROL or not own["is_image"]):
        return f"has {pluralize(own['frames'], 'frame')}, and the clip {clip['frames']:,}; give both the same frames"
    if has_other_aspect((own["height"], own["width"]), (clip["height"], clip["width"])):
        sizes = f"is {own['width']}×{own['height']}, and the clip {clip['width']}×{clip['height']}"
        return f"{sizes}; give both the same aspect ratio"
    return ""


def _reason(extra: ExtraInput, cause: str) -> str:
    return ReasonCode.BAD_INPUT.reason(f": its {extra.role.noun} {extra.path} {cause}")


def _stem(name: str) -> str:
    return name.rpartition(".")[0] or name
