"""The parts of the recipe for training from scratch, and that the benchmark of learning measures the real trainer."""

from contextlib import closing
from itertools import product

import numpy as np
import pytest
import torch
from diffusers import WanTransformer3DModel
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from pipeline_lib.bench.learn.tasks import REPORT, Footage
from pipeline_lib.bench.learn.training import Cost, Run
from pipeline_lib.cli.presets import PRESETS
from pipeline_lib.dataset import demo
from pipeline_lib.extraction.extract import extract
from pipeline_lib.fileio import read_json
from pipeline_lib.models.attention import rotate
from pipeline_lib.models.precision import CPU
from pipeline_lib.models.registry import open_family
from pipeline_lib.models.scratch.vae import DctVAE, LumaDctVAE
from pipeline_lib.models.spec import shift_for_tokens
from pipeline_lib.preview import psnr_db
from tests.support.footage import add_mixed_footage
from tests.support.projects import load_project, planned_samples
from tests.support.training import Bench, weights_of

RECIPE = PRESETS["demo"] | {"train.steps": 6, "train.schedule.warmup_steps": 2}


@given(st.floats(0.1, 20), st.integers(1, 10**6), st.integers(1, 10**6))
def test_the_shift_doubles_with_four_times_the_tokens_and_few_do_not_take_it_below_1(shift, tokens, reference):
    assert shift_for_tokens(shift, 4 * reference, reference) == pytest.approx(2 * shift)
    assert min(shift, 1) <= shift_for_tokens(shift, tokens, reference) <= shift_for_tokens(shift, tokens + 1, reference)


def test_each_bucket_gets_its_own_shift_of_the_same_draws(bench):
    def odds(settings):
        with closing(bench.steps({"train.timesteps.shift": 4} | settings, 4)) as steps:
            return [(each.shape, each.sigma.double().logit().exp()) for step in steps for each in step.batches]

    spec = bench.project({}).model.spec
    factors = set()
    for (shape, plain), (_, shifted) in zip(odds({}), odds({"train.timesteps.shift_tokens": 8}), strict=True):
        factors.add(factor := (spec.tokens(*shape[1:]) / 8) ** 0.5)
        assert_close(shifted, factor * plain, rtol=1e-3, atol=0)
    assert min(factors) < 1 < max(factors)


def test_the_demo_s_shift_is_warned_of_in_a_large_bucket(tmp_path):
    assert load_project(tmp_path, RECIPE).warnings() == []
    [warning] = load_project(tmp_path, RECIPE | {"buckets.table": [{"resolution": 632, "frames": 81}]}).warnings()
    assert "a shift of 91" in warning


@pytest.mark.parametrize("head_dim", [6, 12, 64, 128])
def test_at_first_each_block_is_the_identity_and_each_head_looks_at_its_neighbour(head_dim, tmp_path):
    sizes = {"layers": 1, "heads": 6, "head_dim": head_dim, "ffn_dim": 8, "init": "local"}
    torch.manual_seed(0)
    model = open_family(load_project(tmp_path, {"model.scratch": sizes}).model).transformer()
    [block] = model.blocks
    rotary = model.rope(torch.empty(1, 1, 3, 6, 6))
    hidden = torch.randn(1, 27, 6 * head_dim)
    assert torch.equal(block(hidden, hidden, torch.randn(1, 6, 6 * head_dim), rotary), hidden)

    query, key = (
        rotate(layer.bias.view(6, -1).expand(1, 27, 6, -1), *rotary)[0]
        for layer in (block.attn1.to_q, block.attn1.to_k)
    )
    from_centre = torch.einsum("hd,khd->hk", query[13], key).argmax(1) - 13
    assert from_centre.tolist() == [1, -1, 3, -3, 9, -9]


def test_the_judge_tells_circles_from_squares_of_any_size_and_takes_no_blob_for_either():
    rng = np.random.default_rng(0)
    for colour, shape, direction in product(demo.COLOURS, demo.SHAPES, ("left", "up")):
        frames = demo.draw(colour, shape, direction, (64, 64), rng)
        assert demo.judge_shape(frames) == demo.judge_shape(frames.repeat(2, 1).repeat(2, 2)) == shape
        assert demo.judge_shape(frames.repeat(2, 1)) is None
    assert demo.judge_shape(0 * frames) is None


def test_the_vae_of_16_channels_is_causal_and_sharper():
    frames = demo.draw("blue", "square", "left", (64, 64), np.random.default_rng(0))
    pixels = torch.from_numpy(frames)[None]
    first, second = (vae.decode(vae.encode(pixels).chunk(2, 1)[0])[0].numpy() for vae in (DctVAE(CPU), LumaDctVAE(CPU)))
    assert psnr_db(frames, second) > psnr_db(frames, first) + 1.5
    assert_close(LumaDctVAE(CPU).encode(pixels[:, :5]), LumaDctVAE(CPU).encode(pixels)[:, :, :2])


def test_the_benchmark_trains_what_train_does_and_stock_diffusers_loads_it(tmp_path):
    add_mixed_footage(tmp_path / "project/data/raw")
    project = load_project(tmp_path / "project", RECIPE)
    bench = Bench(project.root, "scratch", *extract(project, planned_samples(project)), RECIPE)
    trained = bench.train({})
    stock = WanTransformer3DModel.from_pretrained(bench.export({}, trained), subfolder="transformer")
    assert_close(stock.state_dict(), weights_of(trained)["ema"])
    summary = read_json(bench.evaluate({}, trained) / "summary.json")

    footage = Footage(project, bench.latents.replace({"split": {"holdout": REPORT}}), bench.identity)
    with closing(Run(footage, bench.project({}).params, CPU)) as run:
        run.train_to(6)
        assert_close(run.weights(), weights_of(trained)["ema"], atol=0, rtol=0)
        assert [loss for _, loss in run.curve] == pytest.approx([summary["base_loss"], summary["val_loss"]])

    run.curve = [(Cost(), 2.0), (Cost(20, 200, 2), 1.0), (Cost(40, 400, 6), 0.5), (Cost(60, 600, 8), 0.9)]
    assert (run.cost_of(0.75), run.cost_of(0.4)) == (Cost(30, 300, 4), None)
