"""What a run is reckoned to need, what it chooses for that, and that no choice changes its result."""

import re
from dataclasses import replace

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from pipeline_lib.bench.step import dummy_inputs, optimized_denoiser
from pipeline_lib.bench.timing import Setting, held_bytes
from pipeline_lib.config import Params
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import read_json
from pipeline_lib.memory.activations import Activations
from pipeline_lib.memory.plan import GIB, plan_memory
from pipeline_lib.models.cost import BatchShape, ComputeMode
from pipeline_lib.models.optimizations.fp8 import from_fp8, to_fp8
from pipeline_lib.models.optimizations.policy import CheckpointPolicy, WeightPlacement
from pipeline_lib.models.precision import CPU
from pipeline_lib.parallel.device_stats import rise_bytes
from pipeline_lib.parallel.worker import Worker
from pipeline_lib.training.data import Batch
from tests.support.cases import narrow_case
from tests.support.tiny_wan import real_spec
from tests.support.training import LORA, assert_same_run, log_of, on, parallel_model

FRUGAL = {"runtime.offload_activations": True, "runtime.swap_blocks": 2}
FP8 = LORA | {"train.fp8": True}


def one_pass(part, shape, checkpointing, placement=None, compiled=False, layers=6):
    """The gradients, and the bytes that are held before it and that it takes on top."""
    case = narrow_case(part)
    case = replace(case, config=case.config | {"num_layers": layers})
    denoiser = optimized_denoiser(case, Setting(CPU, torch.float32, 1), compiled, placement or WeightPlacement())
    denoiser.checkpointing, inputs, found = checkpointing, dummy_inputs(case.spec, shape, CPU)[0], []

    def run():
        found[:] = torch.autograd.grad(denoiser(inputs)["video"].square().mean(), list(denoiser.trainable().values()))

    run()
    held, rise = held_bytes(denoiser), rise_bytes(run, CPU)
    return (
        found,
        held,
        rise,
        Activations(case.spec, ComputeMode(4, on_gpu=False)).in_training(BatchShape(1, *shape), checkpointing),
    )


@pytest.mark.parametrize("part", ["step", "step-cogvideox"])
@pytest.mark.parametrize(
    "checkpointing",
    [CheckpointPolicy(), CheckpointPolicy(keep_all=3), CheckpointPolicy(keep_all=6), CheckpointPolicy(offloaded=6)],
    ids=str,
)
def test_a_pass_takes_at_most_what_was_reckoned(part, checkpointing):
    *_, rise, reckoned = one_pass(part, (13, 256, 256), checkpointing)
    assert rise <= reckoned <= 1.35 * rise  # The counts are a GPU's, whose attention takes more room.


@pytest.mark.parametrize("part", ["step", "step-cogvideox"])
def test_offloading_and_swapping_free_the_device_and_change_no_gradient(part):
    shape = 5, 128, 128
    expected, held, rise, _ = one_pass(part, shape, CheckpointPolicy())
    offloaded, _, less_rise, _ = one_pass(part, shape, CheckpointPolicy(offloaded=6))
    swapped, less_held, *_ = one_pass(part, shape, CheckpointPolicy(offloaded=6), WeightPlacement(swapped=6))
    assert_close(offloaded, expected, atol=0, rtol=0)
    assert_close(swapped, expected, atol=0, rtol=0)
    assert less_rise < rise
    assert held - less_held == 4 * (4 * {"step": 8 * 128**2 + 2 * 128 * 512, "step-cogvideox": 12 * 128**2}[part])


@pytest.mark.slow
def test_compiled_blocks_can_be_in_fp8_swapped_and_offloaded(traced, capsys):
    expected = one_pass("step", (5, 32, 32), CheckpointPolicy(), WeightPlacement(fp8=True))[0]
    found = one_pass(
        "step", (5, 32, 32), CheckpointPolicy(offloaded=6), WeightPlacement(fp8=True, swapped=5), compiled=True
    )[0]
    assert_close(found, expected, atol=1e-7, rtol=1e-3)
    assert (traced(), capsys.readouterr().out) == (1, "")


def test_every_fp8_value_is_read_as_torch_reads_it():
    bits = torch.arange(-128, 128).to(torch.int8)[None]
    values = bits.view(torch.float8_e4m3fn).float()
    assert torch.equal(from_fp8(bits, torch.ones(1, 1), torch.float32)[values.isfinite()], values[values.isfinite()])


@given(st.integers(0, 2**16), st.floats(-8, 4))
def test_fp8_keeps_each_weight_to_a_sixteenth_and_a_second_rounding_loses_nothing(seed, exponent):
    weight = torch.randn(4, 64, generator=torch.Generator().manual_seed(seed)) * 10**exponent
    weight[0] = 0
    once = from_fp8(*to_fp8(weight, None), torch.float32)
    assert ((once - weight).abs() <= weight.abs() / 16 + weight.abs().amax(1, keepdim=True) / 2**17).all()
    assert torch.equal(from_fp8(*to_fp8(once, None), torch.float32), once)


@pytest.fixture(scope="module")
def in_fp8(bench):
    return bench.train(FP8)


def test_fp8_is_a_run_of_its_own_close_to_the_exact_one_and_its_export_says_how_close(bench, in_fp8):
    exact = bench.train(LORA)
    assert 0 < (log_of(in_fp8).loss / log_of(exact).loss - 1).abs().max() < 0.01
    bench.train(FP8, fresh=False)
    assert len({each.parent for each in bench.checkpoints()}) == 2
    assert 0 < read_json(bench.export(FP8, in_fp8) / "verified.json")["fp8_error"] < 0.05


@pytest.mark.parametrize("layout", [("ddp", 2, 1), ("fsdp2", 2, 1), ("zero2", 2, 1), ("zero1-seq", 2, 2)], ids=str)
def test_every_plugin_trains_the_same_with_fp8_swapping_and_offloading(bench, in_fp8, layout):
    frugal = FRUGAL | ({"runtime.swap_blocks": "auto"} if layout[0] == "fsdp2" else {})
    assert_same_run(in_fp8, bench.train(FP8 | frugal | on(*layout)), 1e-4)


def test_evaluation_with_swapped_blocks_gives_the_same(bench, in_fp8):
    plain, frugal = (read_json(bench.evaluate(FP8 | each, in_fp8) / "summary.json") for each in ({}, FRUGAL))
    assert plain == frugal


def plan_of(spec, gib, **train):
    params = Params.model_validate({"train": {"method": "lora", "batches_per_step": 1} | train})
    return plan_memory(params, spec, 2, "cuda", gib * GIB, processes=1, flops=1e20)


def test_each_bucket_keeps_as_much_as_fits():
    plan = plan_of(real_spec(), 24)
    still, short, long = (plan.checkpointing(BatchShape(1, frames, 480, 832), 0) for frames in (1, 33, 81))
    assert 30 == still.keep_all > short.keep_all > long.keep_all
    for checkpointing, frames in ((short, 33), (long, 81)):
        more = replace(
            checkpointing, keep_all=checkpointing.keep_all + 1, keep_attention=checkpointing.keep_attention - 1
        )
        fitting, too_much = (
            plan.footprint.in_training(BatchShape(1, frames, 480, 832), each) for each in (checkpointing, more)
        )
        assert fitting <= plan.room < too_much


def test_a_limit_above_what_is_free_plans_for_what_is_free():
    plan = plan_of(real_spec(), 24)
    params = Params.model_validate({"runtime": {"memory_gib": 24_000}})
    assert replace(plan, footprint=replace(plan.footprint, params=params)).room == plan.room


def test_no_plugin_runs_the_model_to_start_since_that_pass_would_have_no_memory_plan(bench):
    calls = []
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: calls.append(module)):
        for plugin in ("ddp", "fsdp2"):
            with parallel_model(bench.project(FP8), Worker(0, 1, CPU), plugin, WeightPlacement(True)) as parallel:
                assert parallel.model not in calls
    assert calls


def test_14b_is_planned_into_24_gib_with_swapping_only_for_a_long_clip():
    plan, swapped = plan_of(real_spec(40, 40, 13824), 23, fp8=True), {}
    for frames in (17, 33, 81):
        shape = BatchShape(1, frames, 480, 832)
        swapped[frames] = plan.placement([shape]).swapped
        checkpointing = plan.checkpointing(shape, swapped[frames])
        assert plan.footprint.in_training(shape, checkpointing, swapped[frames]) <= plan.room
        assert plan.footprint.on_host(shape, checkpointing, swapped[frames]) < 24e9
    assert 0 == swapped[17] <= swapped[33] < swapped[81]


def test_a_run_under_a_small_limit_says_what_it_chose_and_trains_the_same(bench, capsys):
    expected = bench.train(LORA)
    assert "checkpointing" not in capsys.readouterr().out
    assert_same_run(expected, bench.train(LORA | {"runtime.memory_gib": 1e-6}))
    assert re.search(r"2 of 2 blocks swapped, gradient checkpointing in (\d+) of \1 ", capsys.readouterr().out)


def test_running_out_of_memory_names_the_bucket_and_the_keys(bench, monkeypatch):
    monkeypatch.setattr(Batch, "to", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(ReelmillError, match=r"ran out of memory in the bucket \d+×\d+×\d+.*train\.fp8: true \("):
        bench.train(LORA)


def test_tiles_encode_again_only_the_frames_that_are_larger(bench, tmp_path):
    latents = bench.copy(tmp_path / "project").extract({"extract.tile": 32})
    larger = latents[["height", "width"]].max(axis=1) > 32
    assert 0 < larger.sum() < len(larger)
    assert (latents["latent_key"] != bench.latents["latent_key"]).tolist() == larger.tolist()


def test_each_step_s_speed_is_logged(bench, capsys):
    log = log_of(bench.train(LORA))
    [speeds] = map(pd.read_csv, bench.root.glob("data/store/runs/*/logs/speed-0.csv"))
    assert speeds["step"].tolist() == log["step"].tolist()
    assert (speeds["samples_per_s"] * speeds["seconds"]).round().tolist() == log["samples"].tolist()
    assert (speeds[["tokens_per_s", "mfu", "peak_gib"]] > 0).all(axis=None)
    assert (speeds["data_wait_s"] < speeds["seconds"]).all()
    assert re.search(
        r"Speed: .* samples/s, .* tokens/s, MFU .*, peak memory .* waiting for data", capsys.readouterr().out
    )
