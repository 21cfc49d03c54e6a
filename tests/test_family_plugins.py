"""Each architecture, with frames given, under every plugin and in every way of running its blocks."""

import functools

import pytest
import torch
from torch.testing import assert_close

from pipeline_lib.fileio import read_json
from pipeline_lib.media.read import read_all
from pipeline_lib.models.precision import CPU
from pipeline_lib.models.registry import open_family
from pipeline_lib.training.loss import add_noise, mse_loss
from tests.support.training import EVERY_MASK, LORA, assert_same_run, log_of, on

LAYOUTS = [("ddp", 2, 1), ("fsdp2", 2, 1), ("zero1", 2, 1), ("zero2", 2, 1), ("zero2-seq", 2, 2)]
# Between them: timesteps per token, image channels and features, each kind of CogVideoX's positions, and a lead-in.
CASES = [
    *((name, layout) for name in ("wan2.1-i2v", "cog-1.5-i2v") for layout in LAYOUTS),
    *((name, layout) for name in ("cog-2b", "cog-5b-i2v") for layout in (("fsdp2", 2, 2), ("zero1-seq", 3, 3))),
]


@pytest.fixture(scope="module")
def alone(benches):
    cached = functools.cache(lambda name, items: benches(name, EVERY_MASK).train(dict(items)))
    return lambda name, settings: cached(name, tuple(settings.items()))


# The methods take turns, so that each plugin has both.
@pytest.mark.parametrize(
    ("name", "layout", "method"),
    [(*case, [{}, LORA][number % 2]) for number, case in enumerate(CASES)],
    ids=lambda each: "lora" if each == LORA else str(each or "full"),
)
def test_each_plugin_trains_the_model_that_one_process_does(benches, alone, method, name, layout):
    frugal = {"runtime.max_batch": 1, "runtime.activation_checkpointing": True}
    assert_same_run(alone(name, method), benches(name, EVERY_MASK).train(method | frugal | on(*layout)), 1e-4)


@pytest.mark.parametrize("name", ["wan2.1-i2v", "cog-2b", "cog-1.5-i2v"])
@pytest.mark.parametrize(
    ("method", "runtime"), [(LORA, {}), ({}, {}), ({}, on("zero2-seq", 2, 2))], ids=["lora", "full", "full-zero2-seq"]
)
def test_bf16_follows_fp32(benches, alone, name, method, runtime):
    mixed = benches(name, EVERY_MASK).train(method | runtime | {"train.precision": "bf16"})
    assert 0 < (log_of(mixed).loss / log_of(alone(name, method)).loss - 1).abs().max(skipna=False) < 2e-2


@pytest.mark.parametrize("name", ["wan2.1-i2v", "cog-1.5-i2v"])
def test_compiled_blocks_give_the_same_gradients_with_one_graph_for_all_shapes(benches, traced, name, capsys):
    bench, settings = benches(name, EVERY_MASK), {"runtime.max_batch": 1, "train.masks": {"v2v_tail": 1}}
    family = open_family(bench.project(settings).model)
    denoiser = family.denoiser(CPU, torch.float32, bench.project(LORA).params.train.lora, seed=0)
    batches = {batch.clean.shape: batch for step in bench.steps(settings, 2) for batch in step.batches}
    assert len(batches) > 1
    for batch in batches.values():
        gradients = []
        for compiled in (True, False):
            denoiser.optimize(compiled=compiled, checkpointed=True)
            loss = mse_loss(denoiser, add_noise(batch, family.noise_schedule, CPU)).sum()
            gradients.append(torch.autograd.grad(loss, list(denoiser.trainable().values())))
        assert_close(*gradients, atol=1e-6, rtol=1e-3)
    assert traced() == 1
    assert "failed" not in capsys.readouterr().out


def test_two_experts_sample_alike_when_the_trained_one_is_sharded(benches):
    bench, settings = benches("wan2.2-i2v-low"), LORA | {"evaluate.samples_per_prompt": 5}
    trained = bench.train(settings)
    one, several = (bench.evaluate(settings | runtime, trained) for runtime in ({}, on("fsdp2", 2)))
    for sample in read_json(one / "summary.json")["samples"]:
        assert abs(read_all(one / sample["mp4"]).astype(int) - read_all(several / sample["mp4"])).mean() < 1
