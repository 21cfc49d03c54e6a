"""Write the trained model for stock tools, and prove that they load the model that was trained."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from pipeline_lib.console import say
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import atomic, write_json
from pipeline_lib.models.identity import ModelIdentity
from pipeline_lib.models.protocols import Family
from pipeline_lib.models.registry import open_family
from pipeline_lib.models.spec import ModelSpec
from pipeline_lib.models.tensors import pad_text
from pipeline_lib.parallel.pieces import Piece
from pipeline_lib.project import Project
from pipeline_lib.training.weights import chosen_weights, load_into

TOLERANCE = 1e-4

Inputs = tuple[Tensor, Tensor, Tensor]


@torch.no_grad()
def export(project: Project, identity: ModelIdentity, weights: Path, folder: Path) -> None:
    """`folder` appears only if the check passes."""
    params, family = project.params, open_family(project.model)
    weights = chosen_weights(weights, params.export)
    project.check_identity(identity)
    inputs = probe_inputs(project.model.spec, family)
    with atomic(folder) as partial:
        partial.mkdir()
        expected = _write(project, family, weights, partial, inputs)
        error = verify(family, partial, params.train.adapter is not None, inputs, expected)
        write_json(partial / "verified.json", {"weights": weights.name, "error": float(f"{error:.2g}")})
    say(f"Exported the {weights.name} weights to {folder}; stock diffusers reproduces the trainer to {error:.1e}")


def probe_inputs(spec: ModelSpec, family: Family) -> Inputs:
    """Every weight acts on any input, so a small one will do, and a CPU can check any model."""
    generator = torch.Generator().manual_seed(0)
    shape = spec.latent_shape(spec.frame_stride + 1, 3 * spec.size_multiple, 4 * spec.size_multiple)
    text = pad_text(list(torch.randn(2, 8, spec.text_dim, generator=generator)), spec)
    return (
        torch.randn(2, *shape, generator=generator),
        family.objective.timestep(torch.tensor([0.3, 0.9])),
        text,
    )


def _write(project: Project, family: Family, weights: Path, folder: Path, inputs: Inputs) -> Tensor:
    """Returns the trainer's prediction; in fp32, since bf16's rounding would hide a wrong LoRA."""
    lora = project.params.train.adapter
    denoiser = family.denoiser(torch.device("cpu"), torch.float32, lora, project.params.seed)
    load_into({name: Piece.whole(each) for name, each in denoiser.trainable().items()}, weights)
    try:
        family.export(denoiser, lora, folder)
    except SafetensorError as error:
        raise ReelmillError(f"{folder.parent} cannot be written ({error}). Free some space and run again.") from error
    return denoiser.module(*inputs)


@torch.no_grad()
def verify(family: Family, folder: Path, is_lora: bool, inputs: Inputs, expected: Tensor) -> float:
    """The largest difference from the trainer's prediction, relative to its largest value."""
    difference = family.load_export(folder, is_lora)(*inputs) - expected
    error = float(difference.abs().max() / expected.abs().max().clamp(min=1e-12))
    if not expected.isfinite().all():
        raise ReelmillError("the trained model's predictions are not finite. Lower train.optimizer.lr.")
    if not error <= TOLERANCE:
        raise ReelmillError(
            f"stock diffusers predicts otherwise with the export than the trainer does (by {error:.1e}; the limit "
            f"is {TOLERANCE:g}), so it was not kept. The trained weights are safe. Install the versions of diffusers "
            "and peft that Reelmill asks for, and run again."
        )
    return error
