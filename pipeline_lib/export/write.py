"""Write an export's folder. It appears only if the check passes."""

import gc
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline_lib.checkpoint.shard import FlatShard
from pipeline_lib.checkpoint.weights import OfExpert, SavedTensors, WeightsFolder, check_fit, chosen_weights
from pipeline_lib.console import say
from pipeline_lib.export.model_card import model_card
from pipeline_lib.export.verification import FROM_DISK, joined, probe_inputs, relative_error, verify
from pipeline_lib.fileio import atomic, write_json, write_text
from pipeline_lib.inference.manifest import ExportManifest
from pipeline_lib.models.denoiser import Denoiser
from pipeline_lib.models.family import Family
from pipeline_lib.models.identity import ModelIdentity, check_identity
from pipeline_lib.models.inputs import ModelInputs
from pipeline_lib.models.lora.save import COMFY_FILE
from pipeline_lib.models.optimizations.policy import ON_DEVICE, WeightPlacement
from pipeline_lib.models.precision import CPU
from pipeline_lib.models.registry import open_family
from pipeline_lib.project import Project
from pipeline_lib.tables import Rows, data_summary


@dataclass(frozen=True)
class Trained:
    tensors: SavedTensors
    folder: Path  # that they are read from
    kind: str  # raw or ema
    step: int
    data: dict[str, Any] | None  # a summary of what they were trained on, if it is known


def export(project: Project, identity: ModelIdentity, weights: Path, folder: Path, latents: Rows | None = None) -> None:
    """Without `latents`, the model card lacks its summary of the data."""
    weights = chosen_weights(weights, project.params.export)
    data = None if latents is None else data_summary(latents)
    check_identity(project.model, project.store, identity)
    trained = Trained(WeightsFolder(weights), weights, weights.name, project.params.train.steps, data)
    write_export(project, identity, trained, folder)


def write_export(project: Project, identity: ModelIdentity, trained: Trained, folder: Path) -> None:
    """Two experts each get a folder within, which is an export by itself."""
    experts = project.model.experts
    with atomic(folder) as partial:
        found = []
        for name, model in experts.items():
            own = replace(trained, tensors=OfExpert(trained.tensors, name))
            found.append(
                _write_transformer(replace(project, model=model), identity.of_expert(name), own, partial / name)
            )
            gc.collect()
        errors = {name: max(each[name] for each in found) for name in found[0]}
        if len(experts) > 1:
            _describe(project, identity, trained, errors, partial)
    if project.params.train.fp8:
        say(f"A base in fp8, as it was trained on (train.fp8), changes its prediction by {errors['fp8_error']:.1e}")
    loader = open_family(project.model).loader_name
    say(f"Exported the {trained.kind} weights to {folder}; {loader} reproduces the trainer to {errors['error']:.1e}")
    if project.params.train.adapter:
        say(f"For ComfyUI, take {' and '.join(str(folder / name / COMFY_FILE) for name in experts)}")


@torch.no_grad()
def _write_transformer(project: Project, identity: ModelIdentity, trained: Trained, folder: Path) -> dict[str, float]:
    """Returns the errors of its check."""
    family = open_family(project.model)
    is_lora = project.params.train.adapter is not None
    inputs = probe_inputs(project.model.spec, family)
    folder.mkdir(parents=True)
    expected = _write(project, family, trained, folder, inputs)
    gc.collect()  # A denoiser refers to itself, and the next model needs its room.
    error = verify(family, folder, is_lora, inputs, expected)
    if is_lora and project.params.export.merged:
        gc.collect()
        family.merge_lora(folder, folder / "merged")
        error = max(error, verify(family, folder / "merged", False, inputs, expected))
    errors = {"error": error}
    if project.params.train.fp8:
        rounded = joined(_trained(project, family, trained, replace(FROM_DISK, fp8=True))(inputs))
        errors["fp8_error"] = relative_error(rounded, expected)
    _describe(project, identity, trained, errors, folder)
    return errors


def _describe(
    project: Project, identity: ModelIdentity, trained: Trained, errors: dict[str, float], folder: Path
) -> None:
    """Write the manifest, the model card and the result of the check."""
    model = project.model
    manifest = ExportManifest.of(project.params, model, identity, trained.data)
    manifest.write(folder)
    classes = open_family(model).stock_classes
    card = model_card(project.params, model, manifest, classes, trained.step, trained.kind, trained.data)
    write_text(folder / "README.md", card)
    rounded = {name: float(f"{each:.2g}") for name, each in errors.items()}
    write_json(folder / "verified.json", {"weights": trained.kind} | rounded)


def _write(project: Project, family: Family, trained: Trained, folder: Path, inputs: ModelInputs) -> Tensor:
    """Returns the trainer's prediction; in fp32, since bf16's rounding would hide a wrong LoRA."""
    denoiser = _trained(project, family, trained, FROM_DISK)
    family.export(denoiser, project.params.train.adapter, folder)
    return joined(denoiser(inputs))


def _trained(project: Project, family: Family, trained: Trained, placement: WeightPlacement) -> Denoiser:
    lora = project.params.train.adapter
    denoiser = family.denoiser(CPU, torch.float32, lora, project.params.seed, placement if lora else ON_DEVICE)
    shards = {name: FlatShard.whole(each) for name, each in denoiser.trainable().items()}
    check_fit(trained.tensors.shapes, shards, trained.folder, "Run `dvc repro`.")
    trained.tensors.fill(shards)
    return denoiser.eval()
