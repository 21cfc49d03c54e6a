"""Each kind of checkpoint, through extraction, training and export, against its stock pipeline."""

import diffusers
import pytest
import torch
from torch.testing import assert_close

from pipeline_lib.conditioning import MaskGenerator
from pipeline_lib.conditioning.visual import VisualConditioning
from pipeline_lib.export import probe_inputs
from pipeline_lib.fileio import read_json
from pipeline_lib.inference.denoise import Conditions, Denoising, draws_for
from pipeline_lib.models.lora.load import read_adapters
from pipeline_lib.models.precision import CPU
from pipeline_lib.models.registry import open_family
from pipeline_lib.randomness import Draws, Purpose
from pipeline_lib.training.data import BatchReader, SampleRef
from pipeline_lib.training.loss import add_noise, mse_loss
from tests.support.stock import Stock, fed_to, run_card
from tests.support.training import LORA, text_of
from tests.support.variants import PRETRAINED

EAGER = {"train.optimizer.lr": 0.02}
every_variant = pytest.mark.parametrize("name", PRETRAINED)


def bench_of(benches, name):
    """Wan 2.2 5B takes a first image too, in the place of its first latent frame."""
    return benches(name, {"train.masks.image_head": 0.5} if name == "wan2.2-5b" else None)


@every_variant
@torch.no_grad()
def test_the_transformer_is_fed_what_the_stock_pipeline_feeds_it(benches, name):
    bench = bench_of(benches, name)
    project = bench.project(LORA)
    spec, family = project.model.spec, open_family(project.model)
    denoiser = family.denoiser(CPU, torch.float32, project.params.train.lora, seed=0)
    assert denoiser.blocks == list(getattr(denoiser.transformer, spec.blocks_name))  # and no list within a layer
    shapes = set()
    for mask in project.masks.probabilities:
        reader = BatchReader(bench.latents, bench.cache(LORA), MaskGenerator({mask: 1}))
        stock = Stock(project, with_image=bool(spec.image) or mask == "image_head")
        for number, row in enumerate(bench.latents.itertuples()):
            if (row.path[:4] == "tall" and row.path != "tall-0.mp4") or (mask == "image_head" and row.frames == 1):
                continue
            shapes.add((row.frames, row.height, row.width))
            draws, frames = Draws(0, 0, number), bench.frames(row)
            batch = reader.read([SampleRef(number, draws, 0.9, reader.text_key(number))])
            with fed_to(denoiser.transformer) as ours:
                mse_loss(denoiser, add_noise(batch, family.noise_schedule, CPU))
            noisy = family.noise_schedule.noisy(batch.clean, batch.noise, batch.sigma)
            theirs, decoded = stock.one_step(row.captions[0], frames, noisy, ending_at=batch.clean)

            own, their = ours[0].pop("timestep"), theirs.pop("timestep")
            assert_close(ours[0], theirs, atol=2e-4, rtol=0)
            if mask == "image_head":
                assert_close(own == 0, their == 0)
                assert (own == 0).any()
                continue
            # What the pipeline would hand its VAE at the end is the draw that the VAE itself gives.
            posterior = stock.posterior(frames)
            noise = torch.from_numpy(draws.normal(Purpose.POSTERIOR, posterior.mean.shape[1:]))
            assert_close(decoded, posterior.mean + posterior.std * noise, atol=2e-4, rtol=0)
    assert len({shape[1:] for shape in shapes}) == (1 if name == "cog-5b-i2v" else 2)
    assert {shape[0] for shape in shapes} == ({9, 17} if spec.image else {1, 9, 17})


@every_variant
@pytest.mark.parametrize("method", [LORA, {}], ids=["lora", "full"])
def test_the_stock_pipeline_with_our_export_gives_the_trainers_sample(benches, name, method, monkeypatch, tmp_path):
    bench = bench_of(benches, name)
    trained = bench.train(method | EAGER)
    samples, folder = bench.samples(method, trained), bench.export(method, trained)
    project = bench.project(method)

    monkeypatch.chdir(tmp_path)
    names = run_card(folder)
    assert len(names["frames"]) in (9, 17)

    assert len(samples) == (2 if name == "wan2.2-5b" else 1)
    for request, ours in samples.items():
        image = request.clip and bench.frames(request.clip)[0]
        tuned, base = Stock(project, bool(request.clip), names["pipeline"]), Stock(project, bool(request.clip))
        assert_close(ours, tuned.sample(request, image), atol=2e-4, rtol=0)
        assert (ours - base.sample(request, image)).abs().max() > 5e-3


@every_variant
def test_the_comfyui_file_and_the_merged_weights_predict_as_the_lora_does(benches, name):
    bench = bench_of(benches, name)
    extra = ["add_k_proj", "add_v_proj"] * (name == "wan2.1-i2v")
    targets = ["to_q", "to_k", "to_v", "to_out.0", "proj", "net.2", *extra]
    settings = LORA | EAGER | {"train.lora.targets": targets, "export.merged": True}
    folder, project = bench.export(settings, bench.train(settings)), bench.project(settings)
    family, spec = open_family(project.model), project.model.spec
    inputs = probe_inputs(spec, family)
    expected = family.load_export(folder, is_lora=True)(inputs)["video"]
    assert read_json(folder / "verified.json")["error"] < 1e-5
    assert_close(family.load_export(folder / "merged", is_lora=False)(inputs)["video"], expected, atol=1e-5, rtol=0)

    stock, file = Stock(project, with_image=bool(spec.image)), folder / "comfyui/lora.safetensors"
    predict = family.denoiser_class(stock.expert, torch.float32)
    assert (predict(inputs)["video"] - expected).abs().max() > 1e-2
    assert read_adapters(file, spec).keys() == spec.lora_layers.keys()
    stock.load_comfyui_lora(file)
    assert_close(predict(inputs)["video"], expected, atol=1e-5, rtol=0)


@every_variant
def test_given_the_training_target_the_stock_scheduler_recovers_the_clean_latent(benches, name):
    project = bench_of(benches, name).project({})
    family, scheduler = open_family(project.model), Stock(project, with_image=False).pipeline.scheduler
    clean, noise = torch.randn(2, 1, 4, 2, 4, 4, generator=torch.Generator().manual_seed(0))
    noise_schedule, visited = family.noise_schedule, []

    def oracle(inputs):
        """The target of the noise that would have made these latents."""
        latents, timestep = inputs.latents, inputs.timestep
        flows = name.startswith("wan")
        sigma = sampler.sigmas[len(visited) :][:1] if flows else (timestep + 0.5) / 1000
        assert abs(noise_schedule.timestep(sigma) - timestep) <= flows
        zero, one = torch.zeros_like(clean), torch.ones_like(clean)
        implied = (latents - noise_schedule.noisy(clean, zero, sigma)) / noise_schedule.noisy(zero, one, sigma)
        visited.append(implied)
        if not flows:
            assert_close(noise_schedule.noisy(clean, implied, sigma), scheduler.add_noise(clean, implied, timestep))
            assert_close(noise_schedule.target(clean, implied, sigma), scheduler.get_velocity(clean, implied, timestep))
        return {"video": noise_schedule.target(clean, implied, sigma)}

    sampler = family.scheduler(5, noise.shape[1:], CPU)
    denoising = Denoising(sampler, noise, [torch.Generator().manual_seed(0)])
    denoising.run(oracle, Conditions({}, {}, VisualConditioning(), guidance=1), down_to=0)
    assert len(visited) == 5
    assert_close(denoising.latents, clean, atol=1e-4, rtol=0)
    if not isinstance(scheduler, diffusers.CogVideoXDPMScheduler):  # which adds noise of its own
        assert_close(visited, [visited[0]] * 5, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("name", "sigmas"), [("wan2.2-high", (0.875, 1)), ("wan2.2-i2v-low", (0, 0.875))])
@pytest.mark.parametrize("distribution", ["uniform", "logit_normal"])
def test_an_expert_trains_on_its_own_timesteps(benches, name, sigmas, distribution):
    steps = benches(name).steps({"train.timesteps.distribution": distribution}, 40)
    drawn = torch.cat([batch.sigma for step in steps for batch in step.batches])
    assert sigmas[0] <= drawn.min() and drawn.max() < sigmas[1]
    assert drawn.max() - drawn.min() > 0.6 * (sigmas[1] - sigmas[0])


def test_a_text_length_is_the_stock_pipelines_max_sequence_length(benches):
    for name in ("wan2.1", "cog-5b"):
        bench = benches(name, {"model.text_length": 12})
        project = bench.project({})
        reader, stock = BatchReader(bench.latents, bench.cache({}), MaskGenerator({})), Stock(project, False).pipeline
        for number, row in enumerate(bench.latents.itertuples()):
            text = text_of(reader.read([SampleRef(number, draws_for("", 0), 0.5, reader.text_key(number))]))
            assert_close(text, stock.encode_prompt(row.captions[0], max_sequence_length=12)[0], atol=1e-5, rtol=0)
