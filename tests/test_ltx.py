"""LTX-2.0, 2.3 and 2.5, through extraction, training and export, against their stock pipelines."""

import copy
import inspect
import sys
from dataclasses import replace
from unittest.mock import patch

import diffusers
import numpy as np
import pytest
import torch
from diffusers.pipelines.ltx2 import utils
from safetensors.torch import load_file
from torch.testing import assert_close

from pipeline_lib.cli.main import main
from pipeline_lib.conditioning import MaskGenerator
from pipeline_lib.conditioning.control import Control
from pipeline_lib.conditioning.visual import VisualConditioning
from pipeline_lib.export import probe_inputs
from pipeline_lib.extraction.extract import extract
from pipeline_lib.fileio import read_json
from pipeline_lib.inference.denoise import AudioNoise, Conditions, Denoising
from pipeline_lib.media.audio import read_whole_audio
from pipeline_lib.media.read import read_all
from pipeline_lib.models.locate import BUILT_IN_FAMILIES
from pipeline_lib.models.lora.load import read_adapters
from pipeline_lib.models.ltx2.audio import LTX2AudioVAE
from pipeline_lib.models.precision import CPU
from pipeline_lib.models.registry import open_family
from pipeline_lib.randomness import Draws, Purpose
from pipeline_lib.training.data import BatchReader, SampleRef
from pipeline_lib.training.loss import add_noise, mse_loss
from tests.support.projects import REPOSITORY, planned_samples
from tests.support.stock import fed_to, pictures, run_card, stock_sample
from tests.support.training import LORA, assert_same_run, on, weights_of
from tests.support.variants import LTX

TASKS = {"train.masks.image_head": 0.4, "train.control.edges": 0.4, "curate.holdout": 0.3}
EAGER = {"train.optimizer.lr": 0.02}
every_version = pytest.mark.parametrize("name", LTX)


def stock_pipeline(bench):
    return diffusers.DiffusionPipeline.from_pretrained(bench.model)


def given(frames, mask, control):
    """The stock pipelines' arguments for a task. Training takes a clip's first frame as it is."""
    options = {"image": pictures(frames)[0], "image_crf": 0} if mask == "image_head" else {}
    if control == "edges":
        options["video"] = pictures(Control("edges").pixels(frames)[0].astype(np.uint8))
    return options


def as_the_blocks_see_it(transformer):
    """A list that gets the first block's arguments. They hold all that the transformer makes of its own."""
    return fed_to(transformer.transformer_blocks[0])


def spread(arguments):
    """One timestep for all tokens is the same as one for each, and a mask of all ones the same as none."""
    tokens = arguments["hidden_states"].shape[1]
    arguments["temb"] = arguments["temb"].expand(-1, tokens, -1)
    masks = {name: each for name, each in arguments.items() if name.endswith("attention_mask")}
    assert all((each == 0).all() for each in masks.values())
    return {name: each for name, each in arguments.items() if name not in masks}


@every_version
@pytest.mark.parametrize("task", [("identity", "none"), ("image_head", "none"), ("identity", "edges")], ids="-".join)
@torch.no_grad()
def test_the_transformer_is_fed_what_the_stock_pipeline_feeds_it(benches, name, task):
    bench, (mask, control) = benches(name, TASKS), task
    project, pipeline = bench.project({}), stock_pipeline(bench)
    family = open_family(project.model)
    denoiser = family.denoiser_class(copy.deepcopy(pipeline.transformer), torch.float32)
    reader = BatchReader(bench.latents, bench.cache({}), MaskGenerator({mask: 1}))
    shapes = set()
    for number, row in enumerate(bench.latents.itertuples()):
        if row.path in ("tall-1.mp4", "tall-2.mp4") or (mask == "image_head" and row.frames == 1):
            continue
        shapes.add((row.frames, row.height, row.width))
        batch = reader.read([SampleRef(number, Draws(0, 0, number), 1.0, reader.text_key(number), control)])
        inputs = replace(add_noise(batch, family.noise_schedule, CPU).inputs, has_audio=None)
        with as_the_blocks_see_it(denoiser.transformer) as ours:
            denoiser(inputs)
        options = {"prompt": row.captions[0], "num_inference_steps": 2, "guidance_scale": 1}
        options |= {"num_frames": row.frames, "height": row.height, "width": row.width}
        with as_the_blocks_see_it(pipeline.transformer) as theirs:
            noise = {"video": inputs.latents, "audio": batch.audio.noise}
            family.stock_sample(pipeline, noise, options | given(bench.frames(row), mask, control))
        assert_close(spread(ours[0]), spread(theirs[0]), atol=2e-4, rtol=0)

        video = pipeline.video_processor.preprocess_video(pictures(bench.frames(row)))
        posterior, vae = pipeline.vae.encode(video).latent_dist, pipeline.vae
        draw = torch.from_numpy(Draws(0, 0, number).normal(Purpose.POSTERIOR, posterior.mean.shape[1:]))
        statistics = vae.latents_mean, vae.latents_std, vae.config.scaling_factor
        expected = pipeline._normalize_latents(posterior.mean + posterior.std * draw, *statistics)
        assert_close(batch.clean, expected, atol=2e-4, rtol=0)
        if mask == "image_head":
            first = pipeline._normalize_latents(vae.encode(video[:, :, :1]).latent_dist.mean, *statistics)
            assert_close(inputs.latents[:, :, :1], first, atol=2e-4, rtol=0)
    assert len(shapes) == (2 if mask == "image_head" else 3)


@pytest.mark.parametrize(
    ("name", "method"), [*((name, LORA) for name in LTX), ("ltx-2.3", {})], ids=[*LTX, "ltx-2.3-full"]
)
def test_the_stock_pipeline_with_our_export_gives_the_trainers_sample(benches, name, method, monkeypatch, tmp_path):
    bench, sounds, decode = benches(name, TASKS), [], LTX2AudioVAE.decode
    controlled = "none" if name == "ltx-2.0" else "edges"
    method = method | ({"train.control.edges": 0} if controlled == "none" else {})
    trained = bench.train(method | EAGER)
    with patch.object(LTX2AudioVAE, "decode", lambda self, latents: sounds.append(latents) or decode(self, latents)):
        samples = bench.samples(method, trained)
    folder, project = bench.export(method, trained), bench.project(method)
    monkeypatch.chdir(tmp_path)
    names = run_card(folder)
    assert len(names["frames"]) in (9, 17)
    assert len(names["audio"]) == 2
    assert "[LTX-2 Community License Agreement](" in (folder / "README.md").read_text()

    tasks = {("identity", "none"), ("image_head", controlled), ("identity", controlled)}
    assert {(each.mask, each.control) for each in samples} == tasks
    for (request, video), sound in zip(samples.items(), sounds, strict=True):
        options = given(bench.frames(request.clip), request.mask, request.control) if request.clip else {}
        expected = stock_sample(project, names["pipeline"], request, **options)
        assert_close({"video": video, "audio": sound[None]}, expected, atol=5e-4, rtol=0)
        base = stock_sample(project, stock_pipeline(bench), request, **options)
        assert all((base[stream] - expected[stream]).abs().max() > 5e-3 for stream in base)


@every_version
def test_the_comfyui_file_is_whole_and_predicts_as_the_lora_does(benches, name):
    bench = benches(name, TASKS)
    targets = ["to_q", "to_k", "to_v", "to_out.0", "proj", "net.2"] + ["to_gate_logits"] * (name != "ltx-2.0")
    settings = LORA | EAGER | {"train.lora.targets": targets, "export.merged": True}
    folder, project = bench.export(settings, bench.train(settings)), bench.project(settings)
    family, spec, pipeline = open_family(project.model), project.model.spec, stock_pipeline(bench)
    inputs, file = probe_inputs(spec, family), folder / "comfyui/lora.safetensors"
    expected = family.load_export(folder, is_lora=True)(inputs)
    assert_close(family.load_export(folder / "merged", is_lora=False)(inputs), expected, atol=1e-4, rtol=0)

    layers = pipeline.transformer.transformer_blocks.named_modules(prefix="diffusion_model.transformer_blocks")
    linears = {layer for layer, each in layers if isinstance(each, torch.nn.Linear)}
    assert {key.partition(".lora_")[0] for key in load_file(file) if ".lora_" in key} == linears
    assert read_adapters(file, spec).keys() == spec.lora_layers.keys()
    predict = family.denoiser_class(pipeline.transformer, torch.float32)
    assert (predict(inputs)["video"] - expected["video"]).abs().max() > 1e-2
    pipeline.load_lora_weights(file.parent, weight_name=file.name)
    assert_close(predict(inputs), expected, atol=1e-4, rtol=0)


def test_given_the_training_target_the_stock_scheduler_recovers_the_video_and_the_sound(benches):
    bench = benches("ltx-2.3", TASKS)
    family = open_family(bench.project({}).model)
    reader = BatchReader(bench.latents, bench.cache({}), MaskGenerator({}))
    row = list(bench.latents.audio).index("ok")
    batch = reader.read([SampleRef(row, Draws(0, 0, 0), 1.0, reader.text_key(row))])

    def oracle(inputs):
        noised = add_noise(replace(batch, sigma=inputs.timestep / 1000), family.noise_schedule, CPU)
        assert_close((inputs.latents, inputs.audio), (noised.inputs.latents, noised.inputs.audio), atol=1e-4, rtol=0)
        return noised.target

    sampler = family.scheduler(5, batch.clean.shape[1:], CPU)
    denoising = Denoising(
        sampler, batch.noise, [torch.Generator()], AudioNoise(batch.audio.noise, copy.deepcopy(sampler), 8, 1)
    )
    denoising.run(oracle, Conditions({}, {}, VisualConditioning(), guidance=1), down_to=0)
    assert_close((denoising.video, denoising.audio), (batch.clean, batch.audio.clean), atol=1e-4, rtol=0)


@torch.no_grad()
def test_the_sounds_latents_are_those_that_the_stock_pipeline_packs_and_decodes(benches):
    bench = benches("ltx-2.3", TASKS)
    pipeline, audio_vae = stock_pipeline(bench), open_family(bench.project({}).model).audio_vae(CPU)
    stock = pipeline.audio_vae
    with patch.object(audio_vae._vae, "encode", wraps=audio_vae._vae.encode) as encode:
        mean = audio_vae.encode(0.1 * torch.randn(2, 25 * 640))[:4]
    latents = stock.encode(*encode.call_args.args).latent_dist.mean
    packed = pipeline._normalize_audio_latents(
        pipeline._pack_audio_latents(latents), stock.latents_mean, stock.latents_std
    )
    assert_close(mean, packed[0].T)
    assert mean.shape == (4, 25)
    heard = audio_vae.decode(mean)
    assert_close(torch.from_numpy(heard.samples), pipeline.vocoder(stock.decode(latents).sample)[0], atol=1e-4, rtol=0)
    assert heard.samples.shape[1] / heard.rate == pytest.approx(1, abs=0.04)


def is_of_the_sound(name):
    return "audio" in name or "av_cross" in name


@pytest.mark.parametrize("method", [LORA, {}], ids=["lora", "full"])
def test_clips_without_sound_train_no_sound_weights(benches, method):
    bench = benches("ltx-2.3", TASKS)
    assert set(bench.latents.audio) == {"ok", "no audio track", ""}
    silent = bench.latents[bench.latents.audio != "ok"].assign(split="train")
    start = weights_of(bench.train(method | {"train.optimizer.lr": 1e-30}, silent))["raw"]

    def moved(latents):
        trained = weights_of(bench.train(method | EAGER, latents))["raw"]
        return {name for name, each in trained.items() if (each - start[name]).abs().max() > 1e-20}

    assert {is_of_the_sound(name) for name in moved(silent)} == {False}
    assert len([name for name in moved(bench.latents) if is_of_the_sound(name)]) > 30


def test_a_clip_without_sound_is_predicted_as_diffusers_does_with_isolated_modalities(benches):
    bench = benches("ltx-2.3", TASKS)
    family, transformer = open_family(bench.project({}).model), stock_pipeline(bench).transformer
    denoiser = family.denoiser(CPU, torch.float32, None, seed=0)
    inputs = replace(probe_inputs(family.spec, family), has_audio=torch.tensor([True, False]), conditions={})
    with fed_to(denoiser.transformer) as calls:
        ours = denoiser(inputs)["video"].flatten(2).mT
    del calls[0]["rope"]
    hearing, deaf = (transformer(**calls[0], isolate_modalities=each).sample for each in (False, True))
    assert_close(ours, torch.stack([hearing[0], deaf[1]]))
    assert (hearing - deaf).abs().max() > 1e-3


def test_diffusers_block_takes_its_arguments_in_the_places_that_we_count_on(benches):
    block = stock_pipeline(benches("ltx-2.3", TASKS)).transformer.transformer_blocks[0]
    names = list(inspect.signature(block.forward).parameters)
    assert names[4] == "temb"
    assert all(name.endswith("rotary_emb") for name in names[12:16])
    assert [names[place][:4] for place in (18, 20, 21)] == ["self", "a2v_", "v2a_"]


@pytest.mark.parametrize(
    ("layout", "method"),
    [(("ddp", 2), {}), (("zero1", 2), LORA), (("zero2-seq", 3, 3), {}), (("fsdp2", 2), LORA), (("fsdp2", 2, 2), {})],
    ids=lambda each: "lora" if each == LORA else str(each or "full"),
)
def test_each_plugin_trains_the_model_that_one_process_does(benches, layout, method):
    bench = benches("ltx-2.3", TASKS)
    assert_same_run(bench.train(method), bench.train(method | on(*layout)), 1e-4)


def test_compiled_blocks_give_the_same_gradients_and_new_shapes_compile_nothing(benches, traced, capsys):
    bench = benches("ltx-2.3", TASKS)
    project = bench.project(LORA)
    family = open_family(project.model)
    denoiser = family.denoiser(CPU, torch.float32, project.params.train.lora, seed=0)
    reader = BatchReader(bench.latents, bench.cache(LORA), MaskGenerator({"image_head": 1}))
    for row in np.flatnonzero(bench.latents.frames > 1)[::2]:
        sample = SampleRef(row, Draws(0, 0, 0), 0.6, reader.text_key(row), ["none", "edges"][row % 4 // 2])
        batch, gradients = add_noise(reader.read([sample]), family.noise_schedule, CPU), []
        for compiled in (False, True):
            denoiser.optimize(compiled=compiled, checkpointed=True)
            gradients.append(torch.autograd.grad(mse_loss(denoiser, batch).sum(), list(denoiser.trainable().values())))
        assert_close(*gradients, atol=1e-5, rtol=0)
    assert traced() == 1
    assert "failed" not in capsys.readouterr().out


@pytest.mark.parametrize("name", ["ltx-2.0", "ltx-2.5"])
def test_generate_gives_sound_and_treats_an_image_as_the_stock_pipeline_does(benches, name, tmp_path):
    bench = benches(name, TASKS)
    folder = bench.export(LORA, bench.train(LORA))
    options = ["generate", "a cat", "--model", str(folder), "--steps", "2", "--frames", "17", "--output"]
    with patch.object(utils, "apply_image_conditioning_crf", wraps=utils.apply_image_conditioning_crf) as compress:
        main([*options, str(tmp_path / "a.mp4"), "--first-image", str(bench.root / "data/raw/still.png")])
    assert compress.call_args.args[1] == utils.resolve_default_image_crf(stock_pipeline(bench).text_encoder)
    clip = bench.root / "data/raw/wide-0.mp4"
    main([*options, str(tmp_path / "b.mp4"), "--extend", str(clip), "--context", "9"])
    main([*options, str(tmp_path / "c.mp4"), "--control", str(clip), "--derive", "edges"])
    assert [len(read_all(tmp_path / f"{each}.mp4")) for each in "abc"] == [17, 25, 17]
    for each in "abc":
        assert read_whole_audio(tmp_path / f"{each}.mp4", 8000).samples[:, -2000:].std() > 1e-4
    own, extended = (read_whole_audio(each, 8000).samples[0, :16000] for each in (clip, tmp_path / "b.mp4"))
    assert np.corrcoef(own, extended)[0, 1] > 0.95


def test_the_sound_has_a_validation_loss_of_its_own_and_the_samples_have_sound(benches):
    bench = benches("ltx-2.3", TASKS)
    latents = bench.latents.assign(split=np.where(bench.latents.path.str.contains("-[12]"), "holdout", "train"))
    folder = bench.evaluate(EAGER, bench.train(EAGER, latents), latents)
    summary = read_json(folder / "summary.json")
    assert 0 < summary["val_parts"]["audio"] != summary["base_parts"]["audio"]
    assert all(read_whole_audio(folder / each["mp4"], 8000).samples.std() > 1e-4 for each in summary["samples"])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "ltx-2.3" else pytest.mark.exhaustive) for name in LTX]
)
def test_checking_finds_it_equal_to_stock(zoo, name, traced, capsys):
    main(["check", str(zoo.folder(name))])
    said = capsys.readouterr().out
    assert "audio" in said
    assert "All are within 0.002" in said


def test_its_folder_does_the_same_as_another_package_under_another_name(benches, tmp_path, monkeypatch):
    """So nothing outside the folder knows the family by its name, classes or modules."""
    bench = benches("ltx-2.3", TASKS)
    settings = LORA | EAGER | {"train.steps": 2, "evaluate.steps": 2}

    def results(bench):
        trained = bench.train(settings)
        [samples, card] = bench.samples(settings, trained), bench.export(settings, trained) / "README.md"
        return weights_of(trained), list(samples.values()), "Community License" in card.read_text("utf-8")

    expected = results(bench)
    (package := tmp_path / "renamed").mkdir()
    for path in (REPOSITORY / "pipeline_lib/models/ltx2").glob("*.py"):
        source = path.read_text("utf-8").replace("pipeline_lib.models.ltx2", "renamed").replace('"ltx2"', '"renamed"')
        (package / path.name).write_text(source, "utf-8")
        monkeypatch.setitem(sys.modules, f"pipeline_lib.models.ltx2.{path.stem}", None)
    (metadata := tmp_path / "renamed-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: renamed\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[reelmill.families]\nrenamed = renamed.spec:LTX2Spec\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(BUILT_IN_FAMILIES, "ltx2")

    outside = bench.copy(tmp_path / "project")
    project = outside.project(settings)
    assert project.model.spec.family == "renamed"
    outside.latents, outside.identity = extract(project, planned_samples(project))
    assert not set(outside.latents["latent_key"]) & set(bench.latents["latent_key"])
    assert_close(results(outside), expected)
    assert expected[1] and expected[2]
