"""Compare an export, loaded by upstream diffusers, with the trainer's own model."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from pipeline_lib.conditioning.visual import VisualConditioning, dummy_conditioning
from pipeline_lib.errors import ReelmillError
from pipeline_lib.models.family import Family
from pipeline_lib.models.inputs import ModelInputs, Prediction, pad_text
from pipeline_lib.models.optimizations.policy import WeightPlacement
from pipeline_lib.models.spec import ModelSpec
from pipeline_lib.randomness import Draws

TOLERANCE = 1e-4
FROM_DISK = WeightPlacement(on_disk=True)  # In fp32, a LoRA's base of 14 billion weights would take 53 GiB.


def probe_inputs(spec: ModelSpec, family: Family) -> ModelInputs:
    """Every weight acts on any input, so a small one will do, and a CPU can check any model."""
    generator = torch.Generator().manual_seed(0)
    if spec.fixed_size:
        shape = spec.latent_shape(1, *spec.fixed_size)
    else:
        shape = spec.latent_shape(spec.frame_multiple + 1, 3 * spec.size_multiple, 4 * spec.size_multiple)
    captions = [
        {
            name: torch.randn(min(8, length), width, generator=generator)
            for name, (length, width) in spec.text_shapes().items()
        }
        for _ in range(2)
    ]
    text = pad_text(captions, spec)
    conditioning = VisualConditioning.join(
        [dummy_conditioning(spec, shape, Draws(0, 0, number)) for number in range(2)]
    )
    timestep = family.noise_schedule.timestep(torch.tensor([0.3, 0.9]))
    latents = torch.randn(2, shape[0], conditioning.reference_frames + shape[1], *shape[2:], generator=generator)
    inputs = conditioning.inputs(latents, timestep, text)
    if spec.audio:
        audio = torch.randn(2, *spec.audio_shape(spec.frame_multiple + 1), generator=generator)
        inputs = replace(inputs, audio=audio, fps=spec.fps)
    return inputs


def joined(prediction: Prediction) -> Tensor:
    """All that is predicted for each sample, [B, values]."""
    return torch.cat([prediction[name].flatten(1) for name in ("video", "audio") if name in prediction], dim=1)


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).abs().max() / expected.abs().max().clamp(min=1e-12))


@torch.no_grad()
def verify(family: Family, folder: Path, is_lora: bool, inputs: ModelInputs, expected: Tensor) -> float:
    """The largest difference from the trainer's prediction, relative to its largest value."""
    found = joined(family.load_export(folder, is_lora, placement=FROM_DISK)(inputs))
    error = relative_error(found, expected.flatten(1))
    if not expected.isfinite().all():
        raise ReelmillError("the trained model's predictions are not finite. Lower train.optimizer.lr.")
    if not error <= TOLERANCE:
        raise ReelmillError(
            f"{family.loader_name} predicts otherwise with the export than the trainer does (by {error:.1e}; the limit "
            f"is {TOLERANCE:g}), so it was not kept. The trained weights are safe. Install the versions of diffusers "
            "and peft that Reelmill asks for, and run again."
        )
    return error
