"""The presets at their published sizes, with nothing computed: the bytes that the simulated GPU is asked for."""

import gc
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch

from pipeline_lib.bench.cases import PUBLISHED
from pipeline_lib.cli.presets import PRESETS
from pipeline_lib.memory.encoding import batch_size, vae_bytes
from pipeline_lib.memory.plan import GIB, TENSORS_SHARE, inference_placement
from pipeline_lib.models.cogvideox.spec import cogvideox_latents
from pipeline_lib.models.cost import BatchShape
from pipeline_lib.models.ltx2.spec import ltx_latents
from pipeline_lib.models.optimizations import channels_last
from pipeline_lib.models.optimizations.compile import Compiler, vary
from pipeline_lib.models.registry import open_family
from pipeline_lib.models.wan.spec import wan_latents
from pipeline_lib.parallel.device_stats import rise_bytes
from pipeline_lib.training.data import dummy_batch
from pipeline_lib.training.loss import add_noise
from tests.simulated_gpu.allocator import CachingAllocator, OutOfMemory, in_any_order
from tests.simulated_gpu.dry_run import card_of, dry_run, real_inductor
from tests.support.published import preset_project
from tests.support.real_sizes import GPU, dry_training, without_values
from tests.support.tiny_ltx import tokenizer

pytestmark = pytest.mark.simulated

ATTENTION = {"train.lora.targets": ["to_q", "to_k", "to_v", "to_out.0"]}
ONE_BUCKET = {"buckets.table": [{"resolution": 632, "frames": 1}]}
# A preset, its card's GiB, and more settings.
CASES = {name: (name, 80 if name == "multi-node" else 24, {}) for name in PRESETS if name != "demo"} | {
    "wan-1.3b on attention alone": ("wan-1.3b", 24, ATTENTION | ONE_BUCKET),
    "wan-14b in fp8": ("wan-14b", 24, {"train.fp8": True} | ONE_BUCKET),
    "wan-14b on 80 GB": ("wan-14b", 80, {}),
}
# Those with the same blocks share a test, and so their compiled graphs, which take most of the time.
SHARING = [("wan-14b", "wan-14b on 80 GB"), ("cogvideox-5b", "cogvideox-i2v"), ("wan-2.2-a14b", "wan-14b in fp8")]
GROUPS = SHARING + [(name,) for name in CASES if not any(name in group for group in SHARING)]
COMPILED_IN_CI = [("wan-1.3b",)]  # Each takes a minute or two.
LEFT_OUT_OF_CI = ("ltx-2", "ltx-2-control", "wan-i2v", "wan-vace-14b")


def run_case(name, folder, compiled):
    preset, gib, settings = CASES[name]
    (folder / name).mkdir()
    project = preset_project(folder / name, preset, settings | {"runtime.tuned": compiled})
    return dry_training(project, gib, processes=16 if preset == "multi-node" else 1)


def replay_mixed_steps(run, gib, expandable):
    """A hundred of them, where CUDA itself and the display take a GiB of the card."""
    start, *steps, _ = in_any_order([run.start, *(each.trace for each in run.buckets), run.end])
    allocator = CachingAllocator((gib - 1) * GIB, expandable)
    allocator.replay(start)
    allocator.replay_in_turn(steps, np.random.default_rng(0).integers(len(steps), size=100))


def each_group_eager_and_compiled():
    for group in GROUPS:
        marks = [] if group == ("wan-1.3b",) else [pytest.mark.slow]
        marks += [pytest.mark.exhaustive] * (group[0] in LEFT_OUT_OF_CI)
        yield pytest.param(group, False, id=f"{', '.join(group)}-eager", marks=marks)
        marks = [pytest.mark.slow] if group in COMPILED_IN_CI else [pytest.mark.slow, pytest.mark.exhaustive]
        yield pytest.param(group, True, id=f"{', '.join(group)}-compiled", marks=marks)


@pytest.mark.parametrize(("group", "compiled"), list(each_group_eager_and_compiled()))
def test_each_bucket_peaks_within_its_plan_and_mixed_steps_fit(group, compiled, tmp_path):
    """What it prints is the table in docs/memory.md."""
    with real_inductor() if compiled else nullcontext():
        runs = {name: run_case(name, tmp_path, compiled) for name in group}
    for name, run in runs.items():
        print(name, *run.buckets, sep="\n")
    for name, run in runs.items():
        assert run.is_compiled == compiled
        excess = 0.4 if "vace" in name else 0.1  # The plan counts adapters in every block, and VACE's are in a few.
        for bucket in run.buckets:
            assert bucket.peak_bytes <= bucket.planned_bytes <= run.room_bytes, f"{name}: {bucket}"
            assert bucket.forecast_bytes == pytest.approx(bucket.peak_bytes, rel=excess), f"{name}: {bucket}"
        if name == "wan-2.2-a14b":  # Each step leaves the other expert's weights behind, so they keep their order.
            trace = [each for part in (run.start, *(bucket.trace for bucket in run.buckets)) for each in part]
            CachingAllocator(23 * GIB, expandable=True).replay(trace)
        else:
            replay_mixed_steps(run, CASES[name][1], expandable=True)


def test_with_half_a_gib_to_spare_they_fit_in_expandable_segments_and_not_in_fixed_ones(tmp_path):
    run = run_case("wan-1.3b", tmp_path, compiled=False)
    gib = 1.5 + max(bucket.peak_bytes for bucket in run.buckets) / GIB
    replay_mixed_steps(run, gib, expandable=True)
    with pytest.raises(OutOfMemory):
        replay_mixed_steps(run, gib, expandable=False)


def test_the_other_expert_of_a14b_is_swapped_under_fsdp2_too(tmp_path):
    settings = {"runtime.plugin": "fsdp2", "runtime.processes": 2, "train.batches_per_step": 2}
    settings |= {"model.expert": "high_noise", "train.fp8": False}
    project, shape = preset_project(tmp_path, "wan-2.2-a14b", settings), BatchShape(1, 33, 480, 832)
    placement = inference_placement(project.params, project.model.spec, 2, "cuda", 23 * GIB, [shape])
    with card_of(24), dry_run(), torch.no_grad():
        torch.cuda.reset_peak_memory_stats()
        with without_values():
            family = open_family(project.model).with_random_weights(layers=1000)
            denoiser = family.denoiser(GPU, torch.bfloat16, project.params.train.adapter, 0, placement)
            denoiser(add_noise(dummy_batch(project.model.spec, shape), family.noise_schedule, GPU).inputs)
        del denoiser
        gc.collect()
    assert placement.swapped > 0
    assert torch.cuda.max_memory_allocated() <= TENSORS_SHARE * 23 * GIB


def test_the_text_encoder_of_ltx_2_fits_24_gb_and_a_caption_takes_megabytes(tmp_path):
    project = preset_project(tmp_path, "ltx-2", {})
    tokenizer().save_pretrained(tmp_path / project.params.model.name / "tokenizer")
    weights = project.model.spec.text_encoder_weights(project.model.components)
    with card_of(24), dry_run(), patch("transformers.masking_utils.find_packed_sequence_indices", return_value=None):
        torch.cuda.reset_peak_memory_stats()
        encoder = open_family(project.model).with_random_weights(layers=1000).text_encoder(GPU, torch.bfloat16)
        counted = sum(each.numel() for part in (encoder._gemma, encoder._connectors) for each in part.parameters())
        stored = sum(each.nbytes for each in encoder.encode("a cat " * 200).values())
        del encoder
        gc.collect()
    print(f"{counted / 1e9:.1f}B weights, peak {torch.cuda.max_memory_allocated() / GIB:.1f} GiB, {stored / 1e6} MB")
    assert weights == pytest.approx(counted, rel=0.02)
    assert 2 * weights > 24 * GIB
    assert torch.cuda.max_memory_allocated() <= TENSORS_SHARE * 23 * GIB
    assert stored == 1024 * (4096 + 2048) * 2


def encoding_peak(part, shape):
    """The most bytes that a batch takes beside the weights, and the forecast of that."""
    case = PUBLISHED[part]
    with card_of(80), dry_run():
        codec = case.vae_class(vae := case.model(GPU, torch.bfloat16))
        codec.optimize("auto", flops=0)
        spec = {"vae": wan_latents, "vae-cogvideox": cogvideox_latents, "vae-ltx": ltx_latents}[part](vae.config)
        pixels = torch.empty(batch_size(shape, "cuda"), *shape, 3, dtype=torch.uint8, device=GPU)
        codec.encode(pixels)
        peak = rise_bytes(partial(codec.encode, pixels), GPU)
        del codec, vae, pixels
        gc.collect()
    return peak, vae_bytes(replace(spec, vae_weights=0), shape, 2, "cuda", None)


@pytest.mark.parametrize(
    ("part", "shape"),
    [
        ("vae", (81, 480, 832)),
        ("vae", (33, 1088, 1920)),
        ("vae-cogvideox", (49, 480, 720)),
        ("vae-cogvideox", (33, 768, 1360)),
        ("vae-ltx", (73, 480, 832)),
        ("vae-ltx", (121, 1088, 1920)),
    ],
)
def test_encoding_takes_about_what_the_forecast_says(part, shape):
    peak, forecast = encoding_peak(part, shape)
    assert forecast == pytest.approx(peak, rel=0.15)


@pytest.mark.parametrize("norm", ["rms", "group"])
def test_the_compiled_vae_writes_no_temporary_of_full_size(norm):
    """Of 8 frames of 480p after 2 earlier ones, it must write the 10 activated frames and the sum of the 8."""
    with card_of(80), dry_run(), real_inductor(), torch.no_grad():
        product, residual, before = (
            torch.empty(1, frames * 480 * 832, 96, dtype=torch.bfloat16, device=GPU) for frames in (8, 8, 2)
        )
        for each in (product, residual, before):
            vary(each, 1)
        vector = product.new_empty(96)
        settings = {"rms": (vector,), "group": (vector, vector, 32, 1e-6)}[norm]
        activate = Compiler("the VAE", channels_last._INDUCTOR_OPTIONS)(channels_last._activate)
        arguments = getattr(channels_last, f"_{norm}_norm"), settings, (product, vector, residual), before, True
        rise = rise_bytes(partial(activate, *arguments), GPU)
    assert rise / product.nbytes == pytest.approx((10 + 8) / 8, rel=0.05)


@pytest.mark.slow
def test_full_training_of_cogvideox_compiles_for_a_batch(tmp_path):
    settings = {"train.method": "full", "runtime.tuned": True}
    settings["buckets.table"] = [{"resolution": 588, "frames": 9, "batch_size": 2}]
    with real_inductor():
        run = dry_training(preset_project(tmp_path, "cogvideox-2b", settings), gib=80)
    assert run.is_compiled
    assert all(bucket.peak_bytes <= bucket.planned_bytes for bucket in run.buckets)
