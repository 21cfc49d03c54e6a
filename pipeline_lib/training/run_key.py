"""A run's key: the hash of all that shapes its training. Also how a run differs from those before it."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pipeline_lib.checkpoint.folders import RECORD, Checkpoints
from pipeline_lib.checkpoint.lineage import Lineage
from pipeline_lib.conditioning.masks import MaskGenerator, is_degraded
from pipeline_lib.config.load import flattened
from pipeline_lib.config.phases import phases_of
from pipeline_lib.config.schema import Params, Train
from pipeline_lib.dataset.extra_inputs import ExtraInputs
from pipeline_lib.errors import ReelmillError
from pipeline_lib.extraction.cache_keys import text_components
from pipeline_lib.fileio import read_json, write_json
from pipeline_lib.models.identity import FAMILY_CODE, ModelIdentity
from pipeline_lib.models.spec import ALL_SIGMAS, ControlInput
from pipeline_lib.project import Project
from pipeline_lib.tables import LazyTable, Rows, lazy
from pipeline_lib.training.trained_files import changed_files
from pipeline_lib.utils.hashing import digest

TRAINING_VERSION = 1  # Raise it when a change to the code would train another model from the same params.
FORMAT_VERSION = 1
_KEYED_COLUMNS = ("sample_id", "latent_key", "resolution", "aspect", "batch_size", "keep_prob")
# The key holds what these lead to, not the keys themselves, so they can only help to explain a difference.
_CAUSES = {
    "samples": (
        "the footage, its captions, its extra inputs or their encoders",
        (
            "data.",
            "curate.",
            "buckets.",
            "extract.",
            "model.text_length",
            "model.scratch.vae",
            "model.scratch.text_encoder",
            "model.files.vae",
            "model.files.text_encoder",
        ),
    ),
    "transformer": ("the transformer's files (model.name)", ("model.",)),
    "noise": ("the checkpoint's noise levels (model.name)", ("model.name", "model.expert")),
    "experts": (
        "the low-noise expert's files (model.name)",
        ("model.name", "model.expert", "model.files.transformer_2"),
    ),
    "image_encoder": ("the image encoder's files (model.name)", ("model.name", "model.files.image_encoder")),
    "audio": ("the audio VAE's files (model.name)", ("model.name", "buckets.fps")),
    "family_code": ("the code of the model's family (model.name)", ("model.name",)),
    "components": ("the model's other files (model.name)", ("model.name",)),
    "mix": ("the phases or the weights of the sources", ("train.phases", "data.weights")),
    "loss_code": ("the code of train.loss", ("train.loss",)),
    "custom": ("the section custom", ("custom.",)),
    "recipe": ("this version of Reelmill's training", ()),
}


@dataclass(frozen=True)
class EarlierRun:
    folder: Path
    step: int  # of its newest checkpoint
    changes: list[str]  # that set a new run apart from it
    has_other_samples: bool

    def explain_restart(self, rows: Rows) -> str:
        """Why a run on these rows does not resume this one. It ends a sentence."""
        text = f"because of {'; '.join(self.changes)}. The run {self.folder.name} is kept, at step {self.step:,}."
        if self.has_other_samples and (files := changed_files(self.folder, lazy(rows))):
            text += f"\nFiles that differ from that run's: {files}"
        furthest, step = self._furthest_continuation()
        where = "that step" if furthest == self.folder else f"step {step:,}, which it was continued to,"
        return f"{text}\nTo go on from {where} instead: reelmill continue {furthest.name[:8]}"

    def _furthest_continuation(self) -> tuple[Path, int]:
        found = {self.folder: self.step}
        for record in self.folder.parent.glob(f"*/{RECORD}"):
            if any(folder == self.folder for folder, _ in Lineage.of(record.parent).parts):
                found[record.parent] = max(Checkpoints(record.parent).steps(), default=0)
        return max(found.items(), key=lambda each: each[1])


@dataclass(frozen=True)
class RunKey:
    key: str
    keyed: dict[str, Any]  # all that the key covers, by dotted names
    settings: dict[str, Any]  # all params but `runtime`, by dotted names

    @classmethod
    def of(cls, project: Project, rows: Rows, identity: ModelIdentity) -> "RunKey":
        """The key covers all that shapes training, but no path, nothing in `runtime`, and the steps only if it must."""
        params = project.params
        spec = project.model.spec
        rows = lazy(rows)
        train = params.train.model_dump(mode="json", exclude=_unused(params.train))
        train["timesteps"]["shift"] = spec.timestep_shift(params.train.timesteps.shift)
        if project.masks.gives_frames:
            train["masks"] = project.masks.probabilities  # under their main names
        if any(map(is_degraded, project.masks.probabilities)):
            train["degradations"] = params.train.degradations.model_dump(mode="json") | {"seed": params.data.seed}
        if params.train.control.holes or (project.masks.gives_frames and spec.control is ControlInput.CHANNELS):
            train["control"] = params.train.control.model_dump(mode="json") | {"seed": params.data.seed}
        if project.init_from:
            train["init_from"] = project.init_from.digest(project.store)
        parts = {"recipe": TRAINING_VERSION, "samples": _samples_digest(rows), "transformer": identity["transformer"]}
        if spec.noise_schedule_digest or spec.sigmas != ALL_SIGMAS:
            parts["noise"] = digest(spec.noise_schedule_digest, spec.sigmas)
        if spec.boundary is not None:
            parts["experts"] = digest(spec.boundary, identity["other_expert"])
        if any(image_encoder := identity.of(spec.image_components)):
            parts["image_encoder"] = digest(*image_encoder)
        if spec.audio:
            parts["audio"] = digest(*identity.of(spec.audio_components), spec.fps)
        if identity[FAMILY_CODE]:
            parts["family_code"] = digest(identity.family, identity[FAMILY_CODE])
            covered = {FAMILY_CODE, "transformer", *spec.latent_components, *text_components(spec, identity)}
            parts["components"] = digest({name: identity[name] for name in sorted(identity.digests.keys() - covered)})
        if mix := _mix_digest(params, rows):
            parts["mix"] = mix
        if project.loss_code:
            parts["loss_code"] = project.loss_code.digest
        if params.custom:
            parts["custom"] = digest(params.custom)
        key = digest("run", *parts.values(), params.seed, train)
        settings = flattened(params.model_dump(mode="json", exclude={"runtime"}))
        return cls(key, flattened(parts | {"seed": params.seed, "train": train}), settings)

    def record(self, run_folder: Path, **more: Any) -> None:
        write_json(run_folder / RECORD, {"format_version": FORMAT_VERSION} | asdict(self) | more)

    def nearest_run(self, runs: Path) -> "EarlierRun | None":
        """The most similar run with a checkpoint. Of equals, the last used counts.

        A run that continues another is compared only with those that went on from the same checkpoint.
        """
        shared = ("train.init_from", "train.init_step") if self.keyed.get("train.init_step") else ()
        found = []
        for path in runs.glob(f"*/{RECORD}"):
            with suppress(OSError, ReelmillError, KeyError, TypeError):  # Another's run must not stop this one.
                record = read_json(path)
                is_comparable = all(record["keyed"].get(name) == self.keyed[name] for name in shared)
                if record["key"] != self.key and is_comparable and (steps := Checkpoints(path.parent).steps()):
                    changes = self._changes(record["keyed"], record["settings"])
                    has_other_samples = record["keyed"].get("samples") != self.keyed["samples"]
                    earlier = EarlierRun(path.parent, steps[0], changes, has_other_samples)
                    found.append((len(changes), -path.stat().st_mtime_ns, record["key"], earlier))
        return min(found, key=lambda each: each[:3])[3] if found else None

    def _changes(self, keyed: dict[str, Any], settings: dict[str, Any]) -> list[str]:
        def describe(name: str) -> str:
            before = json.dumps(settings.get(name), ensure_ascii=False)
            now = json.dumps(self.settings.get(name), ensure_ascii=False)
            return f"{name} ({before} → {now})" if len(before + now) < 80 else name

        edited = [name for name, value in self.settings.items() if settings.get(name, value) != value]
        changes = []
        for name in sorted(keyed.keys() | self.keyed.keys()):
            if keyed.get(name) == self.keyed.get(name):
                continue
            if name in _CAUSES:
                otherwise, sections = _CAUSES[name]
                changes += [describe(each) for each in edited if each.startswith(sections)] or [otherwise]
            elif name.startswith("train.masks."):  # An edit may be to an alias, and changes what identity gets.
                changes += [describe(each) for each in edited if each.startswith("train.masks.")] or ["train.masks"]
            elif name in edited:
                changes.append(describe(name))
            elif name in keyed and name in self.keyed:
                changes.append(f"what {name} stands for")
        return list(dict.fromkeys(changes))


def _samples_digest(rows: LazyTable) -> str:
    samples = hashlib.sha256()
    for batch in rows.arrow_batches([*_KEYED_COLUMNS, "text_keys"]):
        values = zip(*(column.to_pylist() for column in batch.columns), strict=True)
        samples.update("".join([repr((*fields, *text_keys)) for *fields, text_keys in values]).encode())
    for batch in rows.filter(~rows.has("extra_inputs", "")).arrow_batches(["sample_id", "extra_inputs"]):
        for sample_id, text in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            inputs = [(each.role, each.content) for each in ExtraInputs.parse(text).every]
            samples.update(digest(sample_id, inputs).encode())
    return samples.hexdigest()


def _mix_digest(params: Params, rows: LazyTable) -> str:
    """Of the phases and the sources' weights, if there are any. It holds no name, nor the run's length."""
    phases = phases_of(params)
    if not (params.train.phases or phases[0].source_weights):
        return ""
    described = []
    for phase in phases:
        of_rows = None
        if phase.source_weights:
            of_rows = hashlib.sha256(rows["source"].map(phase.source_weights).to_numpy(float).tobytes()).hexdigest()
        buckets = sorted((phase.bucket_weights or {}).items())
        described.append([phase.first_step, phase.lr, MaskGenerator(phase.masks).probabilities, buckets, of_rows])
    return digest(described)


def _unused(train: Train) -> dict[str, Any]:
    """The keys of `train` that the run's key leaves out, as pydantic's `exclude`.

    A key that is added later must be left out at the value that trains as before, or runs would restart.
    """
    unused: dict[str, Any] = {"masks": True, "degradations": True, "phases": True}  # It takes these where they act.
    if train.schedule.name == "constant":
        unused["steps"] = True
    if train.method != "lora":
        unused["lora"] = True
    if not train.fp8:
        unused["fp8"] = True
    if not train.init_step:
        unused["init_step"] = True
    if train.loss is None:
        unused["loss"] = True
    if train.loss_scale == Train().loss_scale or train.precision in ("fp32", "bf16"):
        unused["loss_scale"] = True
    if train.optimizer.name != "prodigy":
        unused["optimizer"] = {"prodigy"}
    unused["timesteps"] = {name for name in ("shift_tokens", "uniform_share") if not getattr(train.timesteps, name)}
    if train.control.references or any(train.control.probabilities.values()):
        unused["control"] = {"variants"}  # The key takes it where it acts.
    else:
        unused["control"] = True
    if not train.loss_mask.enabled:
        unused["loss_mask"] = True
    if train.init_from is None:
        unused |= {"init_from": True, "init_optimizer": True, "init_ema": True}
    return unused
