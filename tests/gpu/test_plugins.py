"""Every plugin and optimizer on GPUs: the same result as one GPU, and one wait of the host in a step."""

import functools
from unittest.mock import patch

import numpy as np
import pytest
import torch
from diffusers.models.transformers.transformer_wan import WanAttention

from pipeline_lib.fileio import read_json
from pipeline_lib.parallel.launcher import launch
from pipeline_lib.training.model_setup import process_groups
from tests.support.training import LORA, assert_same_run, log_of, on
from tests.support.waits import STEP_WAIT, WARM_UP_WAIT, assert_one_wait_a_step
from tests.test_optimizers import SETTINGS as OPTIMIZERS

pytestmark = pytest.mark.usefixtures("quick_launches")

ALONE = ("single", 1, 1)
LAYOUTS = [
    *((plugin, 2, 1) for plugin in ("ddp", "fsdp2", "zero1", "zero2")),
    ("fsdp2-seq", 2, 2),
    ("zero2-seq", 2, 2),
]
FP32 = {"train.precision": "fp32", "runtime.zero.reduce_bucket_size": 500}
FRUGAL = LORA | {"train.fp8": True, "runtime.offload_activations": True, "runtime.swap_blocks": 2}


@pytest.fixture(scope="module")
def alone(bench):
    cached = functools.cache(lambda items: bench.train(dict(items) | on(*ALONE)))
    return lambda settings: cached(tuple(settings.items()))


@pytest.mark.two_gpus
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("method", [{}, LORA], ids=["full", "lora"])
def test_each_plugin_trains_the_model_that_one_gpu_does(bench, alone, method, layout, findings, tolerance):
    expected = alone(method | FP32)
    if findings:
        findings.clear()
    found = bench.train(method | FP32 | on(*layout) | {"runtime.checkpoint_every": 2})
    assert_same_run(expected, found, max(2e-4, tolerance))
    assert_one_wait_a_step(findings, ranks=2, steps=6)
    if findings:  # NCCL has taken its memory before the first step.
        places = [[place for place, _ in waits] for waits in findings.waits]
        assert sum(WARM_UP_WAIT in each[: each.index(STEP_WAIT)] for each in places if STEP_WAIT in each) == 2


def exchanges_before_the_plan(worker, sp_size):
    with (
        patch("torch.distributed.all_to_all_single", wraps=torch.distributed.all_to_all_single) as exchange,
        process_groups(worker, "zero2-seq", sp_size),
    ):
        return exchange.call_count


@pytest.mark.two_gpus
def test_ranks_that_share_a_sequence_use_their_group_before_memory_is_planned():
    gpus = [torch.device("cuda", index) for index in range(2)]
    assert launch(exchanges_before_the_plan, [2] * 2, gpus) == [1, 1]


@pytest.mark.two_gpus
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_each_plugin_resumes_and_evaluates_in_bf16(bench, alone, layout, tolerance):
    settings = on(*layout) | {"runtime.checkpoint_every": 3, "runtime.evaluate_every": 3}
    unbroken = bench.train(settings)
    bench.lose_last_checkpoint()
    assert_same_run(unbroken, bench.train(settings, fresh=False), tolerance)
    assert log_of(unbroken).loss.tolist() == pytest.approx(log_of(alone(FP32)).loss.tolist(), rel=2e-2)
    one, two = (read_json(bench.evaluate(each, unbroken) / "summary.json") for each in (on(*ALONE), settings))
    assert two["val_loss"] == pytest.approx(one["val_loss"], rel=2e-2)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("layout", [ALONE, pytest.param(("zero2", 2, 1), marks=pytest.mark.two_gpus)], ids=str)
def test_no_optimizer_adds_a_wait_and_each_resumes(bench, name, layout, findings, tolerance):
    settings = OPTIMIZERS[name] | on(*layout) | {"runtime.checkpoint_every": 3}
    unbroken = bench.train(settings)
    assert_one_wait_a_step(findings, ranks=layout[1], steps=6)
    bench.lose_last_checkpoint()
    assert_same_run(unbroken, bench.train(settings, fresh=False), tolerance)


@pytest.mark.parametrize("layout", [ALONE, pytest.param(("zero2", 2, 1), marks=pytest.mark.two_gpus)], ids=str)
def test_swapping_and_offloading_add_no_wait_and_change_nothing(bench, alone, layout, findings, tolerance):
    expected = alone(FP32 | LORA | {"train.fp8": True})
    if findings:
        findings.clear()
    assert_same_run(expected, bench.train(FP32 | FRUGAL | on(*layout)), max(2e-4, tolerance))
    assert_one_wait_a_step(findings, ranks=layout[1], steps=6)


def test_fsdp2_gathers_a_blocks_weights_in_the_dtype_of_its_products(bench):
    dtypes = set()

    def note(module, inputs):
        if isinstance(module, WanAttention):
            dtypes.add(module.to_q.weight.dtype)

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        bench.train(on("fsdp2", 1) | {"train.steps": 1, "runtime.evaluate_every": None})
    assert dtypes == {torch.bfloat16}


def test_in_fp16_a_step_that_overflows_is_skipped_without_a_wait(bench, findings):
    log = log_of(bench.train(on(*ALONE) | {"train.precision": "fp16", "train.loss_scale": 2**23, "train.steps": 8}))
    skipped = (~np.isfinite(log.grad_norm)).sum()
    assert 0 < skipped < 8
    assert np.isfinite(log.loss).all()
    assert bench.meta()["optimizer"]["loss_scale"]["value"] == 2**23 / 2**skipped
    assert_one_wait_a_step(findings, ranks=1, steps=8)
