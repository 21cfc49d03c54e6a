"""Each tuned VAE encoder against stock diffusers."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from pipeline_lib.bench.cases import PUBLISHED
from pipeline_lib.extraction.encode import Batcher
from pipeline_lib.memory.encoding import batch_size, vae_bytes
from pipeline_lib.models.cogvideox.spec import cogvideox_latents
from pipeline_lib.models.precision import CPU
from pipeline_lib.models.vae import tiled
from pipeline_lib.models.wan.spec import wan_latents
from pipeline_lib.parallel.device_stats import rise_bytes
from tests.support.cases import narrow_case

PARTS = ["vae", "vae-wan22", "vae-cogvideox", "vae-image"]


def codec_of(part, setting, dtype=torch.float32):
    case = narrow_case(part)
    case = replace(case, config=case.config | ({"base_dim": 8} if "base_dim" in case.config else {}))
    codec = case.vae_class(case.model(CPU, dtype))
    return codec, codec.optimize(setting, flops=1e12)


def pixels_of(*shape):
    return torch.randint(256, (*shape, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def stock_moments(part, pixels):
    vae, video = codec_of(part, False)[0]._vae, pixels.permute(0, 4, 1, 2, 3) / 127.5 - 1
    if part != "vae-image":
        return vae.encode(video).latent_dist.parameters
    return torch.stack([vae.encode(frames).latent_dist.parameters for frames in video.unbind(2)], dim=2)


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize(("setting", "path"), [("auto", "tuned"), (False, "stock")])
def test_it_gives_what_stock_diffusers_does(part, setting, path):
    codec, name = codec_of(part, setting)
    assert name == path
    for shape in [(1, 1, 16, 16), (2, 9, 32, 16), (1, 25, 16, 48)] + [(1, 13, 16, 16)] * (part != "vae-cogvideox"):
        assert_close(codec.encode(pixels_of(*shape)), stock_moments(part, pixels_of(*shape)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(1, 1, 32, 32), (2, 9, 64, 32), (1, 33, 32, 96), (1, 73, 32, 64)], ids=str)
def test_ltx_2s_gives_in_chunks_what_stock_diffusers_does_at_once(shape, monkeypatch):
    monkeypatch.setattr("pipeline_lib.models.optimizations.channels_last._CHANNELS_WORTH_PACKING", 64)
    codec, name = codec_of("vae-ltx", "auto")
    assert name == "tuned"
    assert_close(
        codec.encode(pixels_of(*shape)), codec_of("vae-ltx", False)[0].encode(pixels_of(*shape)), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("part", [*PARTS, "vae-ltx"])
def test_in_bf16_it_is_no_further_from_fp32_than_stock(part):
    pixels = pixels_of(1, 9, 64, 64)
    exact = codec_of(part, False)[0].encode(pixels)
    stock, tuned = ((codec_of(part, each, torch.bfloat16)[0].encode(pixels) - exact).norm() for each in (False, "auto"))
    assert 0 < tuned <= stock


def assert_new_shapes_compile_nothing(part, graphs, capsys):
    codec, name = codec_of(part, True)
    first = pixels_of(1, 17, 32, 48)
    assert_close(codec.encode(first), stock_moments(part, first), atol=1e-4, rtol=0)
    compiled, eager = graphs(), codec_of(part, "auto")[0]
    for shape in [(1, frames, 32, 32 + 16 * wider) for frames in (9, 17, 25) for wider in range(10)]:
        assert_close(codec.encode(pixels_of(*shape)), eager.encode(pixels_of(*shape)), atol=1e-4, rtol=0)
    assert (name, graphs()) == ("tuned, compiled", compiled)
    assert compiled
    assert "failed" not in capsys.readouterr().out


@pytest.mark.slow
def test_with_real_kernels_thirty_shapes_compile_no_more_than_one(graphs, capsys):
    assert_new_shapes_compile_nothing("vae", graphs, capsys)


@pytest.mark.slow
def test_nor_do_they_with_group_norms(traced, capsys):
    assert_new_shapes_compile_nothing("vae-cogvideox", traced, capsys)


@pytest.mark.parametrize("size", [(64, 64), (64, 160), (104, 200)])
def test_tiles_cover_a_frame_exactly_where_an_encoder_sees_no_neighbours(size):
    def encode(pixels):
        seen.append(pixels.shape[2:4])
        return torch.nn.functional.avg_pool3d(pixels.permute(0, 4, 1, 2, 3).float(), (1, 8, 8))

    seen, pixels = [], pixels_of(2, 3, *size)
    in_tiles = tiled(encode, 64, 8)(pixels)
    assert set(seen) == {(64, 64)}
    assert_close(in_tiles, encode(pixels))


def test_large_frames_in_smaller_chunks_give_the_same(monkeypatch):
    monkeypatch.setattr("pipeline_lib.models.wan.vae.causal_chunk_frames", lambda height, width: 4)
    for part in PARTS[:2]:
        pixels = pixels_of(1, 13, 32, 32)
        assert_close(codec_of(part, "auto")[0].encode(pixels), stock_moments(part, pixels), atol=1e-4, rtol=0)


@pytest.mark.parametrize("part", ["vae", "vae-cogvideox"])
@pytest.mark.parametrize("frames", [1, 25])
def test_a_batch_takes_about_what_was_reckoned_and_a_still_keeps_no_history(part, frames):
    case, shape = narrow_case(part), (frames, 96, 96)
    codec, pixels = case.vae_class(vae := case.model(CPU, torch.float32)), pixels_of(batch_size(shape, "cpu"), *shape)
    codec.optimize("auto", flops=0)
    codec.encode(pixels)
    spec = replace((wan_latents if part == "vae" else cogvideox_latents)(vae.config), vae_weights=0)
    assert vae_bytes(spec, shape, 4, "cpu", None) == pytest.approx(
        rise_bytes(lambda: codec.encode(pixels), CPU), rel=0.25
    )


def test_the_stock_cogvideox_vae_takes_a_gpus_batch_of_stills():
    meta, shape = torch.device("meta"), (1, 480, 720)
    codec = PUBLISHED["vae-cogvideox"].vae_class(PUBLISHED["vae-cogvideox"].model(meta, torch.bfloat16))
    pixels = torch.empty(batch_size(shape, "cuda"), *shape, 3, dtype=torch.uint8, device=meta)
    assert codec.encode(pixels).shape == (4, 32, 1, 60, 90)


def test_stills_are_batched_and_each_gets_its_own_latent():
    codec, sizes, found = codec_of("vae", "auto")[0], [], {}
    batcher = Batcher(lambda pixels: sizes.append(len(pixels)) or codec.encode(pixels), CPU)
    stills = pixels_of(6, 1, 16, 16)
    for number, still in enumerate(stills):
        batcher.add([still], lambda moments, number=number: found.update({number: moments}))
    batcher.finish()
    assert sizes == [4, 4]
    assert_close(torch.stack([found[number] for number in range(6)]), stock_moments("vae", stills), atol=1e-4, rtol=0)
