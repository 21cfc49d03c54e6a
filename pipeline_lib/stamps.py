"""One stamp (a fingerprint) per stage: the params that it uses and a hash of the code that it runs.

A stage cannot rely on `params:` in dvc.yaml alone, because DVC records params when a stage ends, and
would take an edit made meanwhile for the value that was used.
"""

import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pipeline_lib
from pipeline_lib.config.schema import CARD_SECTIONS
from pipeline_lib.console import warn
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import read_json, write_json
from pipeline_lib.models.loading.commits import lock_commits
from pipeline_lib.models.loading.hub import HubOutOfReach
from pipeline_lib.project import CAPTIONER, ENCODER, UPGRADE_STAGES, Project
from pipeline_lib.utils.hashing import digest, file_sha256

_LIBRARY = Path(pipeline_lib.__file__).parent
_IMPORT = re.compile(r"\b(?:from\s+([\w.]+)\s+)?import\s+(\([^)]*\)|(?:\\\r?\n|.)+)")
_MIX = ("train.phases", "data.weights", "data.source")
_CONDITIONING = ("train.masks", "train.phases", "train.degradations", "train.control", "train.loss_mask", "data.seed")
_INFERENCE = ("evaluate.guidance", "evaluate.guidance_2", "evaluate.shift", "evaluate.negative_prompt")
DERIVED_KEYS = {
    "origin": "what train.init_from names",
    "loss_code": "the code of train.loss",
    "spec": "the model's configs",
    "edits": "edits.csv",
    "captioner": "the files of caption.model",
    "encoder": "the files of evaluate.encoder",
}
"""What a stamp holds beside params, and how to name each to the user."""
_CAPTION_KEYS = ("model", "url", "prompt", "replace_shared", "fps", "max_images", "resolution", "max_tokens")
_LATER_FEATURES = {
    ("curate.py", "curate_files|curate_project"): (
        "it heeds no key of `curate` but holdout, nor data.repeats, data.columns or data.require_captions"
    ),
    ("plan.py", "captioned"): ("it has no stage `caption`, and heeds no edits.csv"),
    ("buckets.py", "phases_of"): "the buckets' statistics take no account of data.weights and train.phases",
    ("train.py", "progress"): "the report has no thumbnails, and nothing of the course of training",
    ("evaluate.py", "progress"): "the videos generated during training get no likeness",
    ("scan.py", "announce_changes"): (
        "`dvc status` misses edits outside `train`, `scan` does not say how the footage differs from dvc.lock's, "
        "and an experiment that stops early has no metrics of its own"
    ),
}

# The model's weights count through data/model.json, so that moving them reruns nothing.
STAGE_KEYS = {
    "scan": (
        "data.source",
        "data.repeats",
        "data.filters",
        "data.columns",
        "data.folders",
        "train.control.file",
        "train.control.references",
        "train.loss_mask.enabled",
        "data.encoding",
        "data.default_caption",
        "data.require_captions",
        "caption.model",
        "edits",
    ),
    "curate": ("curate", "data.seed", "data.regularization", "data.encoding", "edits"),
    "caption": (*(f"caption.{key}" for key in _CAPTION_KEYS), "captioner", "spec"),
    "plan": ("buckets", "train.phases", "spec"),
    "extract": (
        "model",
        "extract",
        "data.trigger",
        "data.regularization",
        "data.caption_per_line",
        "spec",
        *_CONDITIONING,
    ),
    "preview": ("preview", "extract", "buckets.fps", "train.control", "data.seed"),
    "buckets": ("seed", "train.batches_per_step", *_MIX, "spec"),
    "train": ("seed", "train", "origin", "custom", "loss_code", "data.seed", *_MIX, "spec"),
    "evaluate": (
        "evaluate",
        "encoder",
        "extract",
        "buckets.fps",
        "train.precision",
        "train.tf32",
        "train.fp8",
        "train.method",
        "train.lora",
        "export.weights",
        "spec",
        *_CONDITIONING,
    ),
    "export": (*CARD_SECTIONS, *_INFERENCE, "spec"),
    "report": ("model.name", "train.method", "train.phases"),
}


def outdated_stages(scripts: Path) -> str | None:
    """What a project's own copies of the scripts lack."""
    lacking = [what for (script, word), what in _LATER_FEATURES.items() if _lacks(scripts / script, word)]
    if not lacking:
        return None
    fix = "For those, replace stages/ and dvc.yaml with what `reelmill init` writes."
    return f"stages/ is from an earlier Reelmill. It works as it did, so {'; and '.join(lacking)}. {fix}"


def _lacks(script: Path, word: str) -> bool:
    return script.is_file() and not re.search(word, script.read_text("utf-8", "replace"))


def write_stamps(project: Project, folder: Path, scripts: Path) -> None:
    if warning := outdated_stages(scripts):
        warn(warning)
    if any(phase.bucket_weights for phase in project.params.train.phases) and _lacks(scripts / "plan.py", "phases_of"):
        raise ReelmillError(f"train.phases has bucket_weights, which this project's `plan` ignores. {UPGRADE_STAGES}")
    lock_commits(project.root, project.model.lock_entries)  # Here, since the `prepare` of every release calls this.
    if encoder := project.side_models.get(ENCODER):  # A wrong name must not come to light only after training.
        try:
            encoder.check_takes_images()
        except HubOutOfReach as error:
            warn(f"{error}. Until then, the generated videos get no scores.")
    for stage in STAGE_KEYS:
        write_json(folder / f"{stage}.json", stamp_of(project, scripts, stage))


def stamp_of(project: Project, scripts: Path, stage: str) -> dict[str, Any]:
    return {"params": _params(project, stage), "code": code_hash(scripts / f"{stage}.py")}


def check_stamp(project: Project, folder: Path, scripts: Path, stage: str) -> None:
    """Refuse to run under a stamp that would misdescribe the result."""
    path = folder / f"{stage}.json"
    if not path.is_file():
        raise ReelmillError(f"{path} is missing. Run `dvc repro {stage}`, without -s.")
    stamp = read_json(path)
    changed = [key for key, value in _params(project, stage).items() if stamp["params"].get(key) != value]
    changed = [DERIVED_KEYS.get(key, key) for key in changed]
    if stamp["code"] != code_hash(scripts / f"{stage}.py"):
        changed.append("the code")
    if changed:
        raise ReelmillError(f"{', '.join(changed)} changed after `prepare` ran. Run `dvc repro` again, without -s.")


def _params(project: Project, stage: str) -> dict[str, Any]:
    values = project.params.model_dump() | {"spec": asdict(project.model.spec) | {"code": project.model.code_digest}}
    if "origin" in STAGE_KEYS[stage]:  # What train.init_from names may change under the same name.
        values["origin"] = project.init_from and project.init_from.digest(project.store)
    if "loss_code" in STAGE_KEYS[stage]:
        values["loss_code"] = project.loss_code and project.loss_code.digest
    if "edits" in STAGE_KEYS[stage]:
        has_edits = project.has_caption_stage and project.edits_path.exists()
        values["edits"] = file_sha256(project.edits_path) if has_edits else None
    if "captioner" in STAGE_KEYS[stage]:
        captioner = project.side_models.get(CAPTIONER)
        values["captioner"] = captioner and captioner.folder_digest(project.store)
    if "encoder" in STAGE_KEYS[stage]:
        encoder = project.side_models.get(ENCODER)
        values["encoder"] = encoder and encoder.identity(project.store)
    chosen = {key: functools.reduce(dict.__getitem__, key.split("."), values) for key in STAGE_KEYS[stage]}
    return dict(json.loads(json.dumps(chosen)))


def code_hash(script: Path) -> str:
    """The hash of a script and all that it imports, at any depth, from its own package and this library."""
    roots = ((script.parent.name, str(script.parent)), (_LIBRARY.name, str(_LIBRARY)))
    hashes: dict[str, str] = {}
    waiting = [f"{script.parent.name}.{script.stem}"]
    seen = set()
    while waiting:
        if (name := waiting.pop()) not in seen and (module := _read_module(name, roots)):
            hashes[name], imports = module
            waiting += [name.rpartition(".")[0], *imports]
        seen.add(name)
    return digest(hashes)


@functools.cache
def _read_module(name: str, roots: tuple[tuple[str, str], ...]) -> tuple[str, list[str]] | None:
    """A module's hash, with that of the template named after it, and the names that it imports."""
    package, *inner = name.split(".")
    if not (root := dict(roots).get(package)):
        return None
    base = "/".join([root, *inner])
    if not (stem := next((each for each in (f"{base}/__init__", base) if os.access(f"{each}.py", os.F_OK)), None)):
        return None
    source = Path(f"{stem}.py").read_bytes()
    template = Path(f"{stem}.html")
    content = source + (template.read_bytes() if template.is_file() else b"")
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest(), list(_imports(source.decode(errors="replace")))


def _imports(source: str) -> Iterator[str]:
    """The modules that `source` imports, and a few words that are none.

    Parsing every file properly would add half a second to a run with nothing to do.
    """
    for module, names in _IMPORT.findall(source):
        yield module
        yield from (f"{module}.{name}".lstrip(".") for name in re.findall(r"[\w.]+", names))
