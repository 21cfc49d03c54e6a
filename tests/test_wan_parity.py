"""What we feed the transformer, and what it predicts, against the stock pipeline."""

import shutil

import pytest
import torch
from diffusers import WanPipeline
from diffusers.video_processor import VideoProcessor
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from pipeline_lib.errors import ReelmillError
from pipeline_lib.evaluation.generation import denoise
from pipeline_lib.extraction.extract import extract
from pipeline_lib.extraction.items import read_tensor
from pipeline_lib.media.read import read_window
from pipeline_lib.models.registry import open_family
from pipeline_lib.models.tensors import denormalise, pad_text
from pipeline_lib.randomness import Draws, Purpose
from pipeline_lib.training.batches import BatchReader, Pick
from pipeline_lib.window import Window
from tests.support.footage import add_clip
from tests.support.projects import load_project, planned_samples

CPU = torch.device("cpu")
CAPTIONS = ["A  cafÃ©\n &amp; a cat ", "too long " * 99, "still"]


@pytest.fixture(scope="module")
def stock(tiny_wan):
    return WanPipeline.from_pretrained(tiny_wan)


@pytest.fixture(scope="module")
def project(tiny_wan, tmp_path_factory):
    root = tmp_path_factory.mktemp("parity")
    add_clip(root / "data/raw", "a.mp4", 0, frames=9, size=(48, 88), caption=CAPTIONS[0])
    add_clip(root / "data/raw", "b.mp4", 1, caption=CAPTIONS[1])
    add_clip(root / "data/raw", "c.png", 2, caption=CAPTIONS[2])
    return load_project(root, {"model.name": tiny_wan, "train.method": "lora"})


@pytest.fixture(scope="module")
def latents(project):
    return extract(project, planned_samples(project))[0]


@torch.no_grad()
def test_a_training_batch_holds_the_stock_embeddings_and_normalised_latents(project, latents, stock):
    reader, config = BatchReader(latents, project.store, project.model.spec), stock.vae.config
    assert set(latents.frames) == {1, 5, 9}
    for number, row in enumerate(latents.itertuples()):
        draws = Draws(0, 0, number)
        batch = reader.read([Pick(number, draws, 0.5, reader.text_key(number))])
        assert_close(batch.text, stock.encode_prompt(row.captions[0], max_sequence_length=512)[0], atol=1e-5, rtol=0)
        assert len(read_tensor(project.store.text, reader.text_key(number))) <= len(row.captions[0]) + 2

        frames = [Image.fromarray(each) for each in read_window(project.root / "data/raw" / row.path, Window.of(row))]
        posterior = stock.vae.encode(VideoProcessor().preprocess_video(frames)).latent_dist
        drawn = posterior.mean + posterior.std * torch.from_numpy(
            draws.normal(Purpose.POSTERIOR, batch.clean.shape[1:])
        )
        mean, std = (torch.tensor(each).view(1, -1, 1, 1, 1) for each in (config.latents_mean, config.latents_std))
        assert_close(batch.clean, (drawn - mean) / std, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("shape", "guidance"), [((9, 32, 48), 4.0), ((1, 48, 16), 1.0)])
def test_our_sample_is_the_stock_pipelines(project, stock, shape, guidance):
    family, spec = open_family(project.model), project.model.spec
    noise = torch.randn(1, *spec.latent_shape(*shape), generator=torch.Generator().manual_seed(0))
    encoder = family.text_encoder(CPU, torch.float32)
    text, negative = (pad_text([encoder.encode(each)], spec) for each in ("a cat", ""))
    denoiser = family.denoiser(CPU, torch.float32, project.params.train.lora, seed=0)
    ours = denoise(denoiser.module, family.scheduler(), noise, text, negative, 4, guidance)

    size = dict(zip(("num_frames", "height", "width"), shape, strict=True))
    call = {"prompt": "a cat", "latents": noise, "num_inference_steps": 4, "guidance_scale": guidance, **size}
    assert_close(ours, stock(**call, output_type="latent").frames, atol=1e-5, rtol=0)
    pixels = family.codec(CPU, torch.float32).decode(denormalise(ours, spec))
    assert_close(pixels.float(), 255 * torch.from_numpy(stock(**call).frames), atol=0.6, rtol=0)


def test_given_the_training_target_the_stock_scheduler_recovers_the_clean_latent(project):
    family = open_family(project.model)
    objective, scheduler = family.objective, family.scheduler()
    clean, noise = torch.randn(2, 1, 16, 2, 4, 4, generator=torch.Generator().manual_seed(0))
    scheduler.set_timesteps(5)
    latents = objective.noisy(clean, noise, scheduler.sigmas[:1])
    for sigma, timestep in zip(scheduler.sigmas, scheduler.timesteps, strict=False):
        assert_close(latents, objective.noisy(clean, noise, sigma), atol=1e-4, rtol=0)
        assert abs(objective.timestep(sigma) - timestep) <= 1
        latents = scheduler.step(objective.target(clean, noise, sigma), timestep, latents).prev_sample
    assert_close(latents, clean, atol=1e-4, rtol=0)


def test_in_bf16_the_adapters_and_the_time_embedding_stay_in_fp32(project):
    denoiser = open_family(project.model).denoiser(CPU, torch.bfloat16, project.params.train.lora, seed=0)
    exact = open_family(project.model).denoiser(CPU, torch.float32, project.params.train.lora, seed=0)
    assert_close(denoiser.trainable(), exact.trainable(), atol=0, rtol=0)
    seen = {}
    transformer = denoiser.transformer
    for name, layer in {
        "time": transformer.condition_embedder.time_embedder,
        "q": transformer.blocks[0].attn1.to_q,
    }.items():
        layer.register_forward_hook(lambda _, __, output, name=name: seen.update({name: output.dtype}))
    denoiser.module(torch.randn(1, 16, 1, 4, 4), torch.tensor([500.0]), torch.randn(1, 8, 16))
    assert seen == {"time": torch.float32, "q": torch.bfloat16}


@pytest.mark.parametrize("cut_short", [False, True])
def test_incomplete_weights_are_an_error_and_not_random_numbers(tmp_path, tiny_wan, cut_short):
    [file] = (shutil.copytree(tiny_wan, tmp_path / "wan") / "text_encoder").glob("*.safetensors")
    if cut_short:
        file.write_bytes(file.read_bytes()[:-100])
    else:
        kept = {name: each.clone() for name, each in load_file(file).items() if "final_layer_norm" not in name}
        save_file(kept, file, {"format": "pt"})
    with pytest.raises(ReelmillError, match=r"text_encoder (cannot be loaded|lacks 1)"):
        open_family(load_project(tmp_path, {"model.name": "wan"}).model).text_encoder(CPU, torch.float32)
