"""Every plugin, on real processes, against one process."""

import functools
import io
from contextlib import redirect_stdout
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from diffusers import WanTransformer3DModel
from torch._dynamo.utils import counters
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline_lib.checkpoint.folders import Checkpoint
from pipeline_lib.checkpoint.shard import FlatShard
from pipeline_lib.checkpoint.weights import SavedState
from pipeline_lib.config.plugins import choose_plugin, inference_plugin
from pipeline_lib.fileio import read_json
from pipeline_lib.media.read import read_all
from pipeline_lib.models import family
from pipeline_lib.models.wan.model import WanDenoiser
from pipeline_lib.parallel.launcher import launch
from pipeline_lib.parallel.ulysses import Ulysses
from pipeline_lib.training.trainer import run_steps
from tests.support.tiny_wan import real_spec, tiny_transformer
from tests.support.training import (
    LORA,
    assert_same_run,
    log_of,
    on,
    parallel_model,
    wan_inputs,
    weights_of,
    without_kernels,
)

CPU = torch.device("cpu")
LAYOUTS = [
    *((plugin, 2, 1) for plugin in ("ddp", "fsdp2", "zero1", "zero2")),
    ("zero1-seq", 2, 2),
    ("zero2-seq", 2, 2),
    ("fsdp2", 2, 2),
    ("ddp-seq", 2, 2),
]
# The buckets are so small that gradients are sent in many parts.
DEMANDING = {"train.optimizer.weight_decay": 0.1, "runtime.zero.reduce_bucket_size": 500}


@pytest.fixture(scope="module")
def alone(bench):
    cached = functools.cache(lambda items: bench.train(dict(items)))
    return lambda settings: cached(tuple(settings.items()))


def named(each):
    return "lora" if each == LORA else str(each or "full")


@pytest.mark.parametrize(
    ("layout", "method"),
    [
        *product(LAYOUTS, [{}, LORA]),
        (("zero2-seq", 4, 2), {}),
        (("fsdp2-seq", 4, 2), LORA),
        (("zero2-seq", 3, 3), {}),
        (("zero2-seq", 3, 3), LORA),
    ],
    ids=named,
)
def test_each_plugin_trains_the_model_that_one_process_does(bench, alone, method, layout):
    expected = alone(method | DEMANDING)
    assert log_of(expected).samples.nunique() > 1
    assert set(weights_of(expected)) == {"raw", "ema"}
    assert_same_run(expected, bench.train(method | DEMANDING | on(*layout)), 1e-4)
    logs = [path.read_text() for path in bench.root.glob("data/store/runs/*/logs/*.log")]
    assert [f"plugin {layout[0]}\n" in log for log in logs] == [True] * layout[1]


@pytest.mark.parametrize("plugin", ["ddp", "fsdp2", "zero1", "zero2"])
def test_ranks_with_unequal_numbers_of_passes_stay_in_step_and_clip_alike(bench, alone, plugin):
    clipped = DEMANDING | {"train.max_grad_norm": 0.3}
    split = on(plugin, 3) | {"runtime.max_batch": 1, "runtime.activation_checkpointing": True}
    assert log_of(alone(clipped)).grad_norm.min() > 0.3
    assert_same_run(alone(clipped), bench.train(clipped | split | {"runtime.evaluate_every": 2}), 1e-4)


def run_compiled_steps(worker, job):
    with redirect_stdout(io.StringIO()) as said, without_kernels():
        run_steps(worker, job)
    assert "uncompiled" not in said.getvalue(), said.getvalue()
    assert counters["stats"]["unique_graphs"] == 2  # the trial of the compiler, and the block


@pytest.mark.parametrize("layout", [("fsdp2", 2, 2), ("zero2-seq", 2, 2)], ids=str)
def test_compiled_blocks_can_be_sharded_and_can_share_tokens(bench, alone, layout, monkeypatch):
    expected = alone(LORA | DEMANDING)
    monkeypatch.setattr("pipeline_lib.training.run.run_steps", run_compiled_steps)
    tuned = {"runtime.tuned": True, "runtime.activation_checkpointing": True, "runtime.max_batch": 1}
    assert_same_run(expected, bench.train(LORA | DEMANDING | on(*layout) | tuned), 1e-4)


HALVES = [("bf16", 2e-2, 0.2), ("fp16", 3e-3, 0.06)]


@pytest.mark.parametrize(
    ("layout", "method", "precision", "bound", "drift"),
    [
        (layout, method, *HALVES[(row + column) % 2])
        for row, layout in enumerate([("single", 1, 1), *LAYOUTS[:4], ("zero2-seq", 2, 2)])
        for column, method in enumerate([{}, LORA])
    ],
    ids=named,
)
def test_mixed_precision_follows_fp32_and_keeps_fp32_weights(bench, alone, method, precision, bound, drift, layout):
    """The bounds are those of docs/scaling.md."""
    start = alone(method | {"train.steps": 1, "train.optimizer.lr": 1e-30})
    exact = alone(method)
    mixed = bench.train(method | on(*layout) | {"train.precision": precision, "train.loss_scale": 1024})
    for column in ("loss", "grad_norm"):
        assert 0 < (log_of(mixed)[column] / log_of(exact)[column] - 1).abs().max(skipna=False) < bound
    for kind in ("raw", "ema"):
        before, wanted, found = (
            torch.cat([each.flatten() for each in weights_of(run)[kind].values()]) for run in (start, exact, mixed)
        )
        assert found.dtype == torch.float32
        assert (found - wanted).norm() < drift * (wanted - before).norm()


@pytest.mark.parametrize("layout", [("zero2", 3), ("fsdp2", 3)], ids=str)
def test_fp16_overflows_at_the_steps_that_one_process_does_and_halves_the_scale(bench, alone, layout):
    settings = {"train.precision": "fp16", "train.loss_scale": 2**23, "train.steps": 8}
    expected, found = (
        ~np.isfinite(log_of(run).grad_norm) for run in (alone(settings), bench.train(settings | on(*layout)))
    )
    assert found.tolist() == expected.tolist()
    assert 0 < found.sum() < 8
    assert bench.meta()["optimizer"]["loss_scale"]["value"] == 2**23 / 2 ** found.sum()


@pytest.mark.parametrize("plugin", ["zero1", "zero2"])
def test_many_passes_in_bf16_are_summed_in_fp32(bench, plugin):
    def summed(runtime):
        """After one step, Adam's first moment is a multiple of the gradient."""
        bench.train({"train.precision": "bf16", "train.batches_per_step": 40, "train.steps": 1} | runtime)
        [folder], moment = bench.checkpoints(), FlatShard.whole(torch.empty(64, 24))
        SavedState.open(folder, Checkpoint.read(folder)).optimizer.fill({"proj_out.weight/exp_avg": moment})
        return moment.values

    found = summed(on(plugin, 1) | {"runtime.max_batch": 1})
    expected = summed({"runtime.max_batch": 1})
    assert (found - expected).norm() < 4e-3 * expected.norm()


def test_a_pass_in_bf16_keeps_no_rounded_copy_of_the_model():
    denoiser, live = WanDenoiser.for_training(tiny_transformer(), CPU, torch.bfloat16, None), []
    first_weight, copies = denoiser.blocks[0].attn1.to_q.weight, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            if function is torch.ops.aten._to_copy.default and arguments[0] is first_weight:
                copies.append(StorageWeakRef(result.untyped_storage()))
            return result

    denoiser.blocks[-1].register_forward_hook(lambda *_: live.extend(not each.expired() for each in copies))
    with torch.no_grad(), Watch():
        denoiser(wan_inputs(torch.randn(1, 16, 1, 4, 4), torch.ones(1), torch.randn(1, 5, 16)))
    assert live == [False]


def test_evaluation_shards_a_model_that_would_crowd_one_device(bench):
    params, spec = bench.project(on("zero2", 2)).params, real_spec()
    assert spec.block_weights == pytest.approx(1.4e9, rel=0.02)
    assert [inference_plugin(params, spec.block_weights, 2, gigabytes * 1e9) for gigabytes in (8, 24)] == [
        "fsdp2",
        "single",
    ]


def test_auto_takes_zero2_where_it_can(bench, monkeypatch):
    def choice(world_size, settings=None):
        return choose_plugin(bench.project(settings or {}).params, world_size)[0]

    assert [choice(1), choice(2), choice(2, {"runtime.sp_size": 2})] == ["single", "zero2", "zero2-seq"]
    monkeypatch.setattr("pipeline_lib.config.plugins.find_spec", lambda name: None)
    assert [choice(2), choice(2, {"runtime.sp_size": 2})] == ["ddp", "fsdp2-seq"]


def held_by_a_rank(worker, project):
    opened, load = [], family.open_component
    family.open_component = lambda *given: opened.append(1) or load(*given)
    with parallel_model(project, worker, project.params.runtime.plugin) as parallel:
        weights = list(parallel.model.parameters())
        local = sum((each.to_local() if isinstance(each, DTensor) else each).numel() for each in weights)
        average = parallel.ema.shards.values()
        return {
            "read": len(opened),
            "weights": local / sum(each.numel() for each in weights),
            "ema": sum(len(each.values) for each in average) / sum(each.whole_size for each in average),
        }


@pytest.mark.parametrize(("plugin", "readers", "weights"), [("fsdp2", [1, 0], 0.5), ("zero1", [1, 1], 1)])
def test_the_average_is_sharded_and_under_fsdp2_so_is_the_frozen_model(bench, plugin, readers, weights):
    job = bench.project(LORA | on(plugin, 2))
    held = pd.DataFrame(launch(held_by_a_rank, [job] * 2, [CPU] * 2))
    assert held.read.tolist() == readers
    assert held.weights.tolist() == pytest.approx([weights] * 2, abs=0.01)
    assert held.ema.tolist() == [0.5, 0.5]


def compare_with_whole_sequences(worker, cases):
    with worker.process_group():
        group = Ulysses(worker.world_size)
        for heads, shape in cases:
            results = []
            for shared in (False, True):
                torch.manual_seed(0)
                sizes = {"attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16, "num_layers": 2}
                model = WanTransformer3DModel(num_attention_heads=heads, **sizes)
                if shared:
                    WanDenoiser.for_training(model, CPU, torch.float32, None).enable_sequence_parallel(group)
                prediction = model(torch.randn(2, 16, *shape), torch.tensor([9.0, 700.0]), torch.randn(2, 5, 8)).sample
                gradients = torch.autograd.grad(prediction.square().mean(), list(model.parameters()))
                results.append(
                    [prediction, *(worker.all_reduce_sum(each.clone()) / worker.world_size for each in gradients)]
                )
            assert_close(*results, atol=1e-5, rtol=0)
    return len(cases)


def test_sequences_are_shared_for_any_number_of_heads_and_tokens():
    cases = [(heads, shape) for heads in (1, 3, 5) for shape in [(1, 2, 2), (2, 2, 2), (1, 6, 6), (5, 2, 10)]]
    assert launch(compare_with_whole_sequences, [cases] * 3, [CPU] * 3) == [12] * 3


@pytest.mark.parametrize("layout", [("ddp", 3, 1), ("fsdp2", 2, 1), ("zero2-seq", 2, 2)], ids=str)
def test_evaluation_is_shared_and_gives_what_one_process_does(bench, alone, layout, capsys):
    settings = LORA | {"evaluate.samples_per_prompt": 7, "evaluate.loss_timesteps": 7}
    one, several = (bench.evaluate(settings | runtime, alone(LORA)) for runtime in ({}, on(*layout)))
    assert f"Evaluating on {layout[1]} CPU processes" in capsys.readouterr().out
    first, second = (read_json(folder / "summary.json") for folder in (one, several))
    assert first["samples"] == second["samples"]
    assert [second[key] for key in ("base_loss", "val_loss")] == pytest.approx([first["base_loss"], first["val_loss"]])
    for sample in first["samples"]:
        assert abs(read_all(one / sample["mp4"]).astype(int) - read_all(several / sample["mp4"])).mean() < 1
