"""Frame masks, for every number of frames."""

import re
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from pipeline_lib.conditioning import Degrader, MaskGenerator, mask_latents, mask_timesteps, masked_loss
from pipeline_lib.conditioning.masks import gives_images, is_degraded, may_end_alone


def allowed(name, size):
    """Every pattern that the documented table allows, with x for a conditioning frame; None for any."""
    quarter, half = range(1, max(1, size // 4) + 1), size // 2

    def at(start, length):
        return ("." * start + "x" * length).ljust(size, ".")

    def ends(length):
        return "x." if size == 2 else "x" * length + "." * (size - 2 * length) + "x" * length

    return {
        "identity": {at(0, 0)},
        "image_head": {at(0, 1)},
        "image_tail": {at(size - 1, 1)},
        "image_head_tail": {ends(1)},
        "image_random": {at(start, 1) for start in range(size)},
        "quarter_head": {at(0, length) for length in quarter},
        "quarter_tail": {at(size - length, length) for length in quarter},
        "quarter_head_tail": {ends(length) for length in quarter},
        "quarter_random": {at(start, length) for length in quarter for start in range(size - length + 1)},
        "v2v_head": {at(0, half)},
        "v2v_tail": {at(size - half, half)},
        "other": {at(start, length) for length in range(1, size) for start in (0, size - length)},
        "interpolate": {("x." * size)[:size], (".x" * size)[:size]},
    }.get(name.removesuffix("_noisy"))


NAMES = [
    *("identity", "image_head", "image_tail", "image_head_tail", "image_random", "quarter_head", "quarter_tail"),
    *("quarter_head_tail", "quarter_random", "v2v_head", "v2v_tail", "other", "interpolate", "random"),
    *("v2v_head_noisy", "other_noisy"),
]
ALIASES = {
    "none": "identity",
    "i2v": "image_head",
    "i2v_head": "image_head",
    "i2v_tail": "image_tail",
    "i2v_loop": "image_head_tail",
    "intepolate": "interpolate",
}


def pattern(mask):
    return "".join(".x"[each] for each in mask.given.tolist())


@pytest.mark.parametrize("name", [*NAMES, *ALIASES])
@given(size=st.integers(1, 4) | st.integers(1, 70), seed=st.integers(0, 2**32))
def test_every_mask_fits_every_length_and_leaves_a_frame_to_generate(name, size, seed):
    mask, again = (MaskGenerator({name: 1})(size, np.random.default_rng(seed)) for _ in range(2))
    assert mask.name == ALIASES.get(name, name)
    assert (mask.generated.shape, mask.generated.any()) == ((size,), True)
    assert pattern(mask) == pattern(again)
    if size > 1 and name != "random":
        assert pattern(mask) in allowed(mask.name, size)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "random"])
def test_every_allowed_pattern_occurs(name):
    generator, rng = MaskGenerator({name: 1}), np.random.default_rng(0)
    assert {pattern(generator(9, rng)) for _ in range(400)} == allowed(name, 9)


def test_random_gives_each_frame_with_one_probability_from_a_tenth_to_nine_tenths():
    generator, rng = MaskGenerator({"random": 1}), np.random.default_rng(0)
    shares = [generator(4000, rng).given.mean() for _ in range(500)]
    assert np.quantile(shares, [0, 0.25, 0.75, 1]) == pytest.approx([0.1, 0.3, 0.7, 0.9], abs=0.04)


def test_aliases_add_up_and_identity_takes_what_is_left():
    generator = MaskGenerator({"identity": 1, "i2v": 0.1, "image_head": 0.2, "other": 0.4})
    rng = np.random.default_rng(0)
    seen = Counter(generator(5, rng).name for _ in range(4000))
    expected = {"image_head": 0.3, "other": 0.4, "identity": 0.3}
    assert {name: number / 4000 for name, number in seen.items()} == pytest.approx(expected, abs=0.025)
    assert "identity" not in MaskGenerator(dict.fromkeys(NAMES[1:11], 0.1)).probabilities


@pytest.mark.parametrize(
    ("probabilities", "message"),
    [({"i2v": 0.6, "other": 0.5}, "add up to 1.1"), ({"imagehead": 1}, "valid: image_head"), ({"i2v": -1}, "0 to 1")],
)
def test_bad_probabilities_are_refused(probabilities, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        MaskGenerator(probabilities)


GENERATORS = [np.random.default_rng, lambda seed: torch.Generator().manual_seed(seed)]
OFF = {
    name: {"probability": 0}
    for name in ("downsample_spatial", "downsample_temporal", "gaussian_pixel", "gaussian_feature")
}


@pytest.mark.parametrize("name", NAMES)
def test_each_mask_has_the_traits_that_release_1s_cache_keys_rest_on(name):
    assert gives_images(name) == name.startswith("image_")
    assert is_degraded(name) == name.endswith("_noisy")
    assert may_end_alone(name) == ("tail" in name or name in ("image_random", "quarter_random", "other"))


@pytest.mark.parametrize("seeded", GENERATORS)
def test_a_batch_is_one_draw_for_each_sample_from_that_generator_alone(seeded):
    masks = MaskGenerator({"image_head": 0.3, "other_noisy": 0.5})
    global_state = torch.get_rng_state()
    generator = seeded(0)
    mask, names = masks.batch(600, 7, generator, return_names=True)
    assert (mask.dtype, mask.shape) == (torch.bool, (600, 7))
    shares = {name: number / 600 for name, number in Counter(names).items()}
    assert shares == pytest.approx({"image_head": 0.3, "other_noisy": 0.5, "identity": 0.2}, abs=0.06)
    again = seeded(0)
    singles = [masks(7, again) for _ in range(600)]
    assert [(each.name, each.given.tolist()) for each in singles] == list(zip(names, mask.tolist(), strict=True))
    assert not torch.equal(masks.batch(600, 7, generator), mask)
    assert torch.equal(torch.get_rng_state(), global_state)


@given(st.integers(1, 4), st.integers(1, 6), st.integers(0, 99))
def test_conditioning_frames_are_clean_at_timestep_0_and_outside_the_loss(batch_size, frames, seed):
    generator = torch.Generator().manual_seed(seed)
    mask = MaskGenerator({"random": 0.8}).batch(batch_size, frames, generator)
    noisy, clean, errors = torch.randn(3, batch_size, 2, frames, 3, 2, generator=generator)
    timesteps = torch.arange(1, batch_size + 1)
    latents = mask_latents(noisy, clean, mask)
    per_frame = mask_timesteps(timesteps, mask)
    losses = masked_loss(mask_latents(errors, torch.full_like(errors, torch.nan), mask), mask)
    for sample, row in enumerate(mask):
        assert torch.equal(latents[sample][:, row], clean[sample][:, row])
        assert torch.equal(latents[sample][:, ~row], noisy[sample][:, ~row])
        assert per_frame[sample].tolist() == [0 if each else sample + 1 for each in row]
        assert_close(losses[sample], errors[sample][:, ~row].mean())
    assert_close(masked_loss(errors, None), masked_loss(errors, torch.zeros_like(mask)))


def test_masking_never_reads_a_tensors_values():
    latents = torch.empty(2, 3, 5, 4, 4, device="meta")  # It has none, so a host sync would raise.
    mask = torch.empty(2, 5, dtype=torch.bool, device="meta")
    assert masked_loss(mask_latents(latents, latents, mask), mask).shape == (2,)
    assert mask_timesteps(torch.empty(2, device="meta"), mask).shape == (2, 5)


@pytest.mark.parametrize("seeded", GENERATORS)
def test_the_degrader_applies_each_pixel_degradation_that_is_switched_on(seeded):
    frames = np.random.default_rng(0).integers(256, size=(5, 8, 8, 3), dtype=np.uint8)

    def with_only(name, strength):
        return Degrader(OFF | {name: {"probability": 1, "strength": strength}}).frames(frames, seeded(0)).numpy()

    assert np.array_equal(with_only("gaussian_feature", 1), frames)
    assert np.array_equal(with_only("downsample_temporal", 2), frames[[0, 0, 2, 2, 4]])
    assert np.abs(with_only("downsample_spatial", 8) - frames.mean((1, 2), keepdims=True)).max() <= 0.5
    assert (with_only("gaussian_pixel", 0.1) - 0.9 * frames).std() == pytest.approx(12.75, rel=0.1)
    assert np.array_equal(with_only("gaussian_pixel", 0.1), with_only("gaussian_pixel", 0.1))


@pytest.mark.parametrize("seeded", GENERATORS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_latent_noise_is_drawn_for_each_sample(seeded, dtype):
    latents = torch.ones(200, 4, 2, 8, 8, dtype=dtype)
    degraded = Degrader({"gaussian_feature": {"probability": 0.3, "strength": 0.25}}).latents(latents, seeded(0))
    changed = degraded[(degraded != latents).flatten(1).any(1)].float()
    assert degraded.dtype == dtype
    assert len(changed) / 200 == pytest.approx(0.3, abs=0.1)
    assert [changed.mean().item(), changed.std(0).mean().item()] == pytest.approx([0.75, 0.25], abs=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rng: MaskGenerator({}).batch(0, 5, rng), "batch_size is 0"),
        (lambda rng: MaskGenerator({}).batch(2, 0, rng), "frames is 0"),
        (lambda rng: MaskGenerator({}).batch(2, 5, 0), "Generator, not int"),
        (lambda rng: mask_timesteps(torch.ones(2), torch.ones(2, 5, dtype=torch.int64)), "must be a bool tensor"),
        (lambda rng: Degrader({"blur": {}}), "blur"),
        (lambda rng: Degrader().frames(torch.zeros(2, 8, 8, 3), rng), "must be uint8"),
        (lambda rng: Degrader().frames(torch.zeros(2, 3, 8, 8, dtype=torch.uint8), rng), "T, H, W, C"),
        (lambda rng: Degrader().latents(torch.zeros(2, 8, 8), rng), "latents must be"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(np.random.default_rng(0))


def test_importing_and_drawing_with_numpy_needs_no_torch_and_prints_nothing():
    script = """
import sys, numpy
import pipeline_lib.conditioning.cached, pipeline_lib.sampling
pipeline_lib.conditioning.MaskGenerator({"other": 1})(5, numpy.random.default_rng(0))
assert not hasattr(pipeline_lib.conditioning, "nothing")
assert "torch" not in sys.modules
"""
    assert subprocess.check_output([sys.executable, "-c", script], stderr=subprocess.STDOUT) == b""
