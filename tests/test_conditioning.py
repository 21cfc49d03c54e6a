"""What a sample is given in training, what that costs to store, and that a user can give the same."""

from collections import Counter
from dataclasses import astuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from pipeline_lib.conditioning import MaskGenerator
from pipeline_lib.conditioning.captions import has_trigger, training_captions
from pipeline_lib.conditioning.degradations import Degradation
from pipeline_lib.conditioning.encode import degrade
from pipeline_lib.conditioning.visual import VisualConditioning
from pipeline_lib.config.schema import Data, Degradations, Masks
from pipeline_lib.extraction.extract import extract
from pipeline_lib.fileio import read_json
from pipeline_lib.inference.generate import condition
from pipeline_lib.inference.request import Footage
from pipeline_lib.models.latents import normalise, sample_posterior
from pipeline_lib.models.precision import CPU
from pipeline_lib.models.registry import open_family
from pipeline_lib.randomness import Draws
from pipeline_lib.store.tensors import read_tensor
from pipeline_lib.tables import usable_rows
from pipeline_lib.training.data import BatchReader, SampleRef
from pipeline_lib.training.loss import add_noise, mse_loss
from pipeline_lib.training.run_key import RunKey
from tests.support.footage import add_clip
from tests.support.projects import load_project, planned_samples
from tests.support.stock import fed_to
from tests.support.training import EVERY_MASK, assert_same_run, text_of

ALWAYS = {f"train.degradations.{name}.probability": 1 for name in Degradations.model_fields if name != "variants"}
NEVER = dict.fromkeys(ALWAYS, 0)


def batch_of(bench, mask, settings=None, epoch=0, frames=17):
    number = int(np.flatnonzero(bench.latents.frames == frames)[0])
    reader = BatchReader(bench.latents, bench.cache(settings or {}), MaskGenerator({mask: 1}))
    batch = reader.read([SampleRef(number, Draws(0, epoch, 0), 0.5, reader.text_key(number))])
    return batch, next(bench.latents.iloc[[number]].itertuples())


def encoded(project, frames):
    moments = open_family(project.model).vae(CPU, torch.float32).encode(torch.from_numpy(frames)[None])
    return normalise(sample_posterior(moments), project.model.spec)


def test_params_list_every_mask_that_the_generator_knows():
    assert len({next(iter(MaskGenerator({name: 1}).probabilities)) for name in Masks.model_fields}) == 16
    assert len(Masks.model_fields) == 22


@pytest.mark.parametrize("name", ["wan2.1", "wan2.1-i2v", "cog-2b", "cog-1.5-i2v", "scratch-image-t5"])
@pytest.mark.parametrize("mask", ["image_head", "image_tail", "image_head_tail", "v2v_head"])
def test_training_gives_what_generate_makes_of_the_users_pictures(benches, name, mask):
    bench = benches(name, EVERY_MASK)
    project, (batch, row) = bench.project({}), batch_of(bench, mask)
    spec, frames = project.model.spec, bench.frames(row)
    run = spec.grid.frames_within((spec.latent_frames(17) // 2 - 1) * spec.temporal_compression + 1)
    head = frames[: run if mask == "v2v_head" else int("head" in mask or bool(spec.image))]
    footage = Footage(frames.shape[:3], frames[:0], head, frames[-1:] if "tail" in mask else frames[:0])
    theirs = condition(footage, open_family(project.model), spec, CPU, Draws(0, 0, 0))
    inputs = batch.noise, torch.tensor([500.0]), {}
    assert_close(vars(batch.conditioning.inputs(*inputs)), vars(theirs.inputs(*inputs)), atol=1e-5, rtol=0)
    conditioned = batch.conditioning.inputs(*inputs)
    assert conditioned.conditions or not torch.equal(conditioned.latents, batch.noise)


@pytest.mark.parametrize("name", ["wan2.1", "cog-2b"])
@pytest.mark.parametrize("mask", ["other", "other_noisy"])
def test_a_first_run_or_a_lone_last_frame_has_seen_nothing_that_is_to_be_generated(benches, name, mask):
    settings = ALWAYS | {"train.degradations.variants": 1, "train.degradations.gaussian_feature.probability": 0}
    bench, seen = benches(name, settings | {"train.masks": {"other": 0.5, "other_noisy": 0.5}}), set()
    project = bench.project({})
    for epoch in range(40):
        batch, row = batch_of(bench, mask, epoch=epoch)
        places = tuple(batch.conditioning.frame_mask[0].nonzero()[:, 0].tolist())
        if places not in seen and (places[0] == 0 or (places, mask) == ((4,), "other")):
            seen.add(places)
            frames, variant = bench.frames(row), bench.cache({}).keys.conditions.degraded_variant(row.latent_key, 0)
            frames = degrade(torch.from_numpy(frames), variant.degradation).numpy() if "noisy" in mask else frames
            expected = encoded(project, frames[4 * places[0] : 4 * places[-1] + 1])
            assert_close(batch.conditioning.latents[:, :, places], expected, atol=1e-5, rtol=0)
    assert {len(each) for each in seen} == ({1, 2, 3, 4} if name == "wan2.1" else {1, 3})
    assert ((4,) in seen) == (mask == "other")


@pytest.mark.parametrize("name", ["wan2.1", "cog-2b"])
def test_an_image_mask_gives_that_frame_encoded_alone_and_not_the_videos_latent(benches, name):
    bench = benches(name, EVERY_MASK)
    project, places = bench.project({}), set()
    for epoch in range(20):
        batch, row = batch_of(bench, "image_random", epoch=epoch)
        [place], frames = batch.conditioning.frame_mask[0].nonzero()[0].tolist(), bench.frames(row)
        if place not in places:
            places.add(place)
            alone, within = encoded(project, frames[4 * place :][:1])[:, :, 0], encoded(project, frames)[:, :, place]
            assert_close(batch.conditioning.latents[:, :, place], alone, atol=1e-5, rtol=0)
            assert torch.allclose(alone, within, atol=1e-5) == ((name, place) == ("wan2.1", 0))
    assert places == set(range(5))


@pytest.mark.parametrize("name", ["wan2.1", "cog-1.5"])
def test_given_frames_are_clean_and_carry_no_loss(benches, name):
    bench = benches(name, EVERY_MASK)
    (batch, _), noise_schedule = batch_of(bench, "v2v_head"), open_family(bench.project({}).model).noise_schedule
    half = 2  # Of CogVideoX 1.5, the first frame and its lead-in.
    noised = add_noise(batch, noise_schedule, CPU)
    latents = noised.inputs.latents
    denoiser = open_family(bench.project({}).model).denoiser(CPU, torch.float32, None, seed=0)
    with fed_to(denoiser.transformer) as calls:
        denoiser(noised.inputs)
    timestep = calls[0]["timestep"]
    if name == "wan2.1":  # It has one for each token.
        timestep = timestep[:, :: timestep.shape[1] // 5]
    assert_close(latents[:, :, :half], batch.conditioning.latents[:, :, :half], atol=0, rtol=0)
    assert_close(latents[:, :, half:], noise_schedule.noisy(batch.clean, batch.noise, batch.sigma)[:, :, half:])
    assert timestep.tolist() == ([[0, 0, 500, 500, 500]] if name == "wan2.1" else [500])

    prediction = noise_schedule.target(batch.clean, batch.noise, batch.sigma)
    prediction[:, :, :half] = torch.inf
    prediction[:, :, -1] += 3
    assert mse_loss(lambda _: {"video": prediction}, noised).item() == pytest.approx(9 / (3 if name == "wan2.1" else 4))


def test_a_batch_may_mix_samples_with_and_without_given_frames():
    one = VisualConditioning(torch.tensor([[True, False]]), torch.ones(1, 1, 2, 1, 1))
    inputs = VisualConditioning.join([VisualConditioning(), one]).inputs(
        torch.zeros(2, 1, 2, 1, 1), torch.ones(2), None
    )
    assert inputs.latents.flatten().tolist() == [0, 0, 1, 0]
    assert inputs.frame_mask.tolist() == [[False, False], [True, False]]


def test_each_degradation_does_what_it_says():
    frames = torch.randint(256, (9, 64, 64, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    assert torch.equal(degrade(frames, Degradation()), frames)
    assert torch.equal(degrade(frames, Degradation(temporal=4)), frames[[0, 0, 0, 0, 4, 4, 4, 4, 8]])
    blocks = frames.float().unflatten(1, (8, 8)).unflatten(3, (8, 8)).mean((2, 4))
    assert_close(degrade(frames, Degradation(spatial=8))[:, 0, 0].float(), blocks[:, 0, 0], atol=0.5, rtol=0)
    light = torch.full_like(frames, 191)
    noisy = degrade(light, Degradation(noise=0.2, noise_seed=1)) / 127.5 - 1
    assert [noisy.mean(), noisy.std()] == pytest.approx([0.8 * 0.498, 0.2], abs=0.005)
    stacked = degrade(degrade(frames, Degradation(spatial=2)), Degradation(temporal=2))
    assert torch.equal(degrade(frames, Degradation(spatial=2, temporal=2)), stacked)


def test_degradations_stack_each_with_its_probability_and_range():
    settings = Degradations(
        downsample_spatial={"probability": 0.25, "strength": [4, 8]},
        downsample_temporal={"probability": 0.5, "strength": 2},
        gaussian_pixel={"probability": 0.75, "strength": [0.1, 0.3]},
    )
    rng = np.random.default_rng(0)
    spatial, temporal, noise, _ = np.array([astuple(Degradation.draw(settings, rng)) for _ in range(4000)]).T
    applied = np.array([spatial > 1, temporal > 1, noise > 0])
    assert [*applied.mean(1), applied.all(0).mean()] == pytest.approx([0.25, 0.5, 0.75, 3 / 32], abs=0.025)
    assert (set(spatial), set(temporal)) == ({1, 4, 8}, {1, 2})
    assert [noise[noise > 0].min(), noise.max()] == pytest.approx([0.1, 0.3], abs=0.005)


def test_a_noisy_mask_gives_a_stored_variant_and_keeps_the_target_clean(benches):
    bench = benches("wan2.1", ALWAYS | {"train.masks.v2v_head_noisy": 1})
    in_pixels = {"train.degradations.gaussian_feature.probability": 0}
    project, (plain, row) = bench.project(in_pixels), batch_of(bench, "v2v_head")
    variants = [bench.cache({}).keys.conditions.degraded_variant(row.latent_key, number) for number in range(2)]
    pixels = [degrade(torch.from_numpy(bench.frames(row)), each.degradation).numpy() for each in variants]
    expected, seen = [encoded(project, each) for each in pixels], Counter()
    for epoch in range(12):
        batch, _ = batch_of(bench, "v2v_head_noisy", in_pixels, epoch)
        seen.update(
            number
            for number, each in enumerate(expected)
            if torch.allclose(batch.conditioning.latents, each, atol=1e-5)
        )
    assert (set(seen), seen.total()) == ({0, 1}, 12)

    in_latents = NEVER | {"train.degradations.gaussian_feature": {"probability": 1, "strength": 0.25}}
    batch, _ = batch_of(bench, "v2v_head_noisy", in_latents)
    noise = (batch.conditioning.latents - 0.75 * plain.conditioning.latents) / 0.25
    assert [noise.mean(), noise.std()] == pytest.approx([0, 1], abs=0.06)
    assert_close((batch.clean, batch.noise), (plain.clean, plain.noise), atol=0, rtol=0)


def test_only_what_the_masks_need_is_encoded_and_only_once(tmp_path, tiny_wan):
    add_clip(tmp_path / "data/raw", "a.mp4", 0)
    add_clip(tmp_path / "data/raw", "b.png", 1)

    def newly_stored(settings):
        project = load_project(tmp_path, {"model.name": tiny_wan, "curate.holdout": 0} | settings)
        before = len(project.store.latents.keys())
        extract(project, planned_samples(project))
        return len(project.store.latents.keys()) - before

    noisy = ALWAYS | {"train.masks.other_noisy": 1}
    assert newly_stored(ALWAYS) == 2
    assert newly_stored({"train.masks": {"i2v": 0.2, "v2v_head": 0.2, "random": 0.2}}) == 0
    assert [newly_stored({f"train.masks.{mask}": 1}) for mask in ("i2v_tail", "i2v_loop", "image_random")] == [1, 0, 1]
    assert [newly_stored(noisy | {"train.degradations.variants": number}) for number in (2, 3, 1)] == [2, 1, 0]
    assert newly_stored(noisy | {"train.degradations.gaussian_feature.strength": 0.9, "seed": 1}) == 0
    assert newly_stored(noisy | {"data.seed": 1}) == 2


def test_training_reads_no_vae_and_a_lost_extra_is_encoded_again(benches, tmp_path, monkeypatch):
    bench = benches("wan2.1-i2v", EVERY_MASK).copy(tmp_path / "project")
    settings = {"train.steps": 8, "runtime.evaluate_every": 4}
    with monkeypatch.context() as patched:
        for loader in ("vae", "image_encoder", "text_encoder"):
            patched.delattr(f"pipeline_lib.models.wan.model.WanFamily.{loader}")
        expected = bench.train(settings)

    shelf = bench.project({}).store.latents
    kept = {key: shelf.read(key) for key in bench.latents.latent_key}
    for pack in shelf.folder.glob("*.pack"):
        pack.unlink()
    with shelf.writer({}) as writer:
        for key, item in kept.items():
            writer.add(key, item)
    assert_same_run(expected, bench.train(settings))


def test_masks_and_degradations_count_in_a_runs_key_only_where_they_act(bench):
    def key(settings):
        return RunKey.of(bench.project(settings), usable_rows(bench.latents, "train"), bench.identity).key

    assert key({}) == key({"train.masks": {"identity": 0.3, "none": 1}}) == key(ALWAYS)
    assert key({"train.masks.i2v": 0.5}) == key({"train.masks.image_head": 0.5} | ALWAYS)
    noisy = {"train.masks.other_noisy": 0.5}
    others = [{}, {"train.masks.i2v": 0.5}, {"train.masks.i2v": 0.4}, noisy, noisy | ALWAYS, noisy | {"data.seed": 1}]
    assert len(set(map(key, others))) == len(others)


def test_evaluation_samples_each_trained_mask_and_measures_a_trained_task(benches):
    bench = benches("wan2.1", EVERY_MASK)
    trained = bench.train({})
    summary = read_json(bench.evaluate({"evaluate.steps": 1}, trained) / "summary.json")
    assert [entry.get("mask", "identity") for entry in summary["samples"]] == [
        "identity",
        *(name for name in bench.project({}).masks.probabilities if name != "identity"),
    ]
    assert len(summary["samples"]) == 16
    assert all(entry["held_out"] for entry in summary["samples"][1:])

    only = {"train.masks": {"i2v_tail": 1}, "evaluate.samples_per_prompt": 0}
    other = read_json(bench.evaluate(only, trained) / "summary.json")
    assert (summary["mask"], other["mask"]) == ("identity", "image_tail")
    assert summary["val_loss"] != other["val_loss"]


@given(st.lists(st.text("ab, \n", max_size=9), min_size=1, max_size=3), st.sampled_from(["ab", "a+b", "a b"]))
def test_every_caption_gets_the_trigger_once_and_keeps_its_text(captions, trigger):
    settings = Data(trigger=trigger)
    triggered = training_captions(captions, settings)
    assert all(has_trigger(new, trigger) and new.endswith(old) for old, new in zip(captions, triggered, strict=True))
    assert training_captions(triggered, settings) == triggered


def test_one_of_a_clips_captions_is_drawn_each_epoch(benches, tmp_path):
    bench = benches("wan2.1").copy(tmp_path / "project")
    for caption in bench.root.glob("data/raw/*.txt"):
        caption.write_text("a tok\r\n\r\n tokens \nthe third one")
    settings = {"data.trigger": "tok", "data.caption_per_line": True, "train.caption_dropout": 0.25}
    bench.latents, _ = extract(project := bench.project(settings), planned_samples(project))
    assert {tuple(each) for each in bench.latents.captions} == {("a tok", "tok, tokens", "tok, the third one")}

    lengths = [len(read_tensor(project.store.text, key)) for key in bench.latents.text_keys[0]]
    steps = bench.steps(settings, 100)
    seen = Counter(torch.cat([text_of(batch).any(-1).sum(1) for step in steps for batch in step.batches]).tolist())
    assert {length: number / seen.total() for length, number in seen.items()} == pytest.approx(
        dict.fromkeys([1, *lengths], 0.25), abs=0.07
    )
