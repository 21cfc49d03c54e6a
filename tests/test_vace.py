"""Wan VACE, through extraction, training and export, against its stock pipeline."""

import re

import diffusers
import numpy as np
import pytest
import torch
from diffusers.video_processor import VideoProcessor
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close

from pipeline_lib.cli.main import main
from pipeline_lib.conditioning import MaskGenerator
from pipeline_lib.conditioning.cached_inputs import EncodedWindow
from pipeline_lib.export import probe_inputs
from pipeline_lib.fileio import read_json
from pipeline_lib.inference import generate
from pipeline_lib.inference.denoise import draws_for
from pipeline_lib.media.read import read_all, read_window
from pipeline_lib.models.lora.load import read_adapters
from pipeline_lib.models.optimizations.policy import CheckpointPolicy
from pipeline_lib.models.precision import CPU
from pipeline_lib.models.registry import open_family
from pipeline_lib.randomness import Draws
from pipeline_lib.training.data import BatchReader, SampleRef
from pipeline_lib.training.loss import add_noise, mse_loss
from pipeline_lib.window import Window
from tests.support.stock import fed_to, pictures, run_card, stock_sample
from tests.support.training import LORA, assert_same_run, on

CONTROLS = {"file": 0.4, "edges": 0.1, "grey": 0.1, "blur": 0.1, "holes": 0.1}
TASKS = {f"train.control.{kind}": share for kind, share in CONTROLS.items()} | {"train.control.references": 2}
TASKS |= {"train.masks.image_head": 0.3, "train.control.variants": 1, "train.loss_mask.enabled": True}
EAGER = {"train.optimizer.lr": 0.02}


@pytest.fixture(scope="module")
def vace(benches):
    return benches("vace", TASKS)


@pytest.fixture(autouse=True)
def sizes_of_float_frames(monkeypatch):
    """The pipeline can measure a frame only as a picture or as a batch."""
    measure = VideoProcessor.get_default_height_width

    def of_any(self, image, *size):
        return measure(self, image[None] if getattr(image, "ndim", 0) == 3 else image, *size)

    monkeypatch.setattr(VideoProcessor, "get_default_height_width", of_any)


def stock_pipeline(bench):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(bench.model)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def given(bench, path, window, control):
    """The stock pipeline's arguments. Its frames are floats, since grey lies between two levels of a picture."""
    raw, stem = bench.root / "data/raw", path.rpartition(".")[0]
    files = [raw / "control" / path, raw / f"{stem}_mask.png"]
    video, mask = control.pixels(
        read_window(raw / path, window), *(read_window(each, window) if each.exists() else None for each in files)
    )
    references = [Image.open(each) for each in sorted(raw.glob(f"{stem}_ref*"))]
    return {
        "video": list(video.astype(np.float32) / 255),
        "mask": pictures(255 * mask.astype(np.uint8)[..., None].repeat(3, -1)),
        "reference_images": references or None,
    }


@pytest.mark.parametrize(
    "task",
    [*(("identity", kind) for kind in (*CONTROLS, "none")), ("image_head", "none"), ("image_head", "file")],
    ids="-".join,
)
@torch.no_grad()
def test_the_transformer_is_fed_what_the_stock_pipeline_feeds_it(vace, task):
    project, pipeline, cache = vace.project(LORA), stock_pipeline(vace), vace.cache(LORA)
    family, masks, kind = open_family(project.model), MaskGenerator({task[0]: 1}), task[1]
    denoiser = family.denoiser(CPU, torch.float32, project.params.train.lora, seed=0)
    reader, seen = BatchReader(vace.latents, cache, masks), set()
    for number, row in enumerate(vace.latents.itertuples()):
        window, draws = EncodedWindow.of(row), Draws(0, 0, number)
        sort = row.frames, row.height, len(window.inputs.references)
        if sort in seen or sort[2] > sort[0]:  # The pipeline takes no more images than the video has latent frames.
            continue
        seen.add(sort)
        batch = reader.read([SampleRef(number, draws, 0.9, reader.text_key(number), kind)])
        noised = add_noise(batch, family.noise_schedule, CPU)
        with fed_to(denoiser.transformer) as ours:
            mse_loss(denoiser, noised)
        options = given(vace, row.path, Window.of(row), cache.control(window, kind, masks, draws))
        options |= {"num_frames": row.frames, "height": row.height, "width": row.width, "guidance_scale": 1}
        with fed_to(pipeline.transformer) as theirs:
            pipeline(
                row.captions[0], latents=noised.inputs.latents, num_inference_steps=1, output_type="latent", **options
            )
        assert (theirs[0].pop("control_hidden_states_scale") == 1).all()
        del ours[0]["timestep"], theirs[0]["timestep"]
        assert_close(ours[0], theirs[0], atol=2e-4, rtol=0)
    assert {sort[2] for sort in seen} == {0, 2}
    assert {sort[0] for sort in seen} >= {9, 17}


@pytest.mark.parametrize("method", [LORA, {}], ids=["lora", "full"])
def test_the_stock_pipeline_with_our_export_gives_the_trainers_sample(vace, method, monkeypatch, tmp_path):
    trained, project = vace.train(method | EAGER), vace.project(method)
    samples = vace.samples(method, trained)
    monkeypatch.chdir(tmp_path)
    names = run_card(vace.export(method, trained))
    assert len(names["frames"]) in (9, 17)

    assert {each.control for each in samples} >= set(CONTROLS)
    assert {each.mask for each in samples} == {"identity", "image_head"}
    for request, ours in samples.items():
        clip, draws = request.clip, draws_for(request.prompt, request.take)
        control = vace.cache(method).control(clip.encoded, request.control, MaskGenerator({request.mask: 1}), draws)
        options = given(vace, clip.path, clip.window, control)
        references = len(options["reference_images"] or ())
        tuned, base = (
            stock_sample(project, each, request, references, **options)["video"][:, :, references:]
            for each in (names["pipeline"], stock_pipeline(vace))
        )
        assert_close(ours, tuned, atol=2e-4, rtol=0)
        assert (ours - base).abs().max() > 5e-3


def test_the_comfyui_file_has_wans_own_names_for_every_layer(vace):
    settings = LORA | EAGER | {"train.lora.targets": ["vace_blocks.*"], "export.merged": True}
    folder, project = vace.export(settings, vace.train(settings)), vace.project(settings)
    family, spec, file = open_family(project.model), project.model.spec, folder / "comfyui/lora.safetensors"
    layers = [f"{attention}_attn.{each}" for attention in ("self", "cross") for each in "qkvo"]
    expected = {f"{block}.{layer}" for block in (0, 1) for layer in (*layers, "ffn.0", "ffn.2", "after_proj")}
    found = {re.fullmatch(r"diffusion_model\.vace_blocks\.(.+)\.lora_.\.weight", key)[1] for key in load_file(file)}
    assert found == expected | {"0.before_proj"}

    own, comfyui = load_file(own_file := folder / "pytorch_lora_weights.safetensors"), load_file(file)
    theirs = read_adapters(file, spec)
    for layer, ours in read_adapters(own_file, spec).items():
        assert_close((own[ours.down], own[ours.up]), (comfyui[theirs[layer].down], comfyui[theirs[layer].up]))
    inputs = probe_inputs(spec, family)
    merged = family.load_export(folder / "merged", is_lora=False)(inputs)
    assert_close(merged, family.load_export(folder, is_lora=True)(inputs), atol=1e-5, rtol=0)


def test_reference_images_are_denoised_before_the_video_with_wans_target(vace):
    family, pipeline = open_family(vace.project({}).model), stock_pipeline(vace)
    reader = BatchReader(vace.latents, vace.cache({}), MaskGenerator({}))
    row = np.flatnonzero(vace.latents.extra_inputs.str.contains("reference") & (vace.latents.frames == 9))[0]
    batch = reader.read([SampleRef(row, Draws(0, 0, 0), 1.0, reader.text_key(row), "edges")])
    assert_close(batch.clean[:, :, :2], batch.conditioning.control[:, :16, :2])
    noised = add_noise(batch, family.noise_schedule, CPU)
    latents, scheduler = noised.inputs.latents, pipeline.scheduler
    scheduler.set_timesteps(4)
    for timestep in scheduler.timesteps:
        latents = scheduler.step(noised.target["video"], timestep, latents).prev_sample
    assert_close(latents, batch.clean, atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("layout", "method"),
    [(("ddp", 2), LORA), (("zero1", 2), {}), (("zero2-seq", 3, 3), LORA), (("fsdp2", 2), {}), (("fsdp2", 2, 2), LORA)],
    ids=lambda each: "lora" if each == LORA else str(each or "full"),
)
def test_each_plugin_trains_the_model_that_one_process_does(vace, layout, method):
    assert_same_run(vace.train(method), vace.train(method | on(*layout)), 1e-4)


@pytest.mark.parametrize("targets", [["to_q"], ["vace_blocks.*.to_q"]], ids=["all blocks", "VACE's"])
def test_compiling_checkpointing_and_offloading_change_no_gradient(vace, targets, traced, capsys):
    project = vace.project(LORA | {"train.lora.targets": targets})
    family = open_family(project.model)
    denoiser = family.denoiser(CPU, torch.float32, project.params.train.lora, seed=0)
    reader = BatchReader(vace.latents, vace.cache(LORA), MaskGenerator({}))
    for row in range(0, len(vace.latents), 3):
        batch = reader.read([SampleRef(row, Draws(0, 0, 0), 0.6, reader.text_key(row), "file")])
        gradients = []
        for compiled in (False, True):
            denoiser.optimize(compiled=compiled, checkpointed=False)
            if compiled:
                denoiser.checkpointing = CheckpointPolicy(offloaded=5)
            loss = mse_loss(denoiser, add_noise(batch, family.noise_schedule, CPU)).sum()
            gradients.append(torch.autograd.grad(loss, list(denoiser.trainable().values())))
        assert_close(*gradients, atol=1e-6, rtol=0)
    assert traced() <= 3  # the first VACE block, the others, and the main blocks
    assert "failed" not in capsys.readouterr().out


def test_generate_gives_the_model_what_training_does(vace, tmp_path, monkeypatch):
    raw, seen, condition = vace.root / "data/raw", [], generate.condition
    monkeypatch.setattr(generate, "condition", lambda *given: seen.append(condition(*given)) or seen[-1])
    folder = vace.export(LORA, vace.train(LORA))
    row = next(each for each in vace.latents.itertuples() if each.frames == 17 and "reference" in each.extra_inputs)
    stem, window, cache = row.path[:-4], EncodedWindow.of(row), vace.cache(LORA)
    options = ["generate", "a cat", f"--model={folder}", "--steps=1", "--frames=17", f"--output={tmp_path / 'a.mp4'}"]
    options += [f"--reference={raw / stem}_ref{number}.png" for number in (0, 1)]
    main([*options, f"--control={raw / row.path}", "--derive=edges"])
    expected = cache.conditioning(window, cache.moments(row.latent_key), MaskGenerator({}), Draws(0, 0, 0), "edges")
    assert_close((seen[0].control, seen[0].references), (expected.control, expected.references), atol=1e-4, rtol=0)
    assert len(read_all(tmp_path / "a.mp4")) == 17

    options[5] = f"--output={tmp_path / 'b.mp4'}"
    main([*options, f"--control={raw / row.path}", f"--mask={raw / stem}_mask.png"])
    assert seen[1].control[0, 32:, 2:].mean((0, 1, 2)).tolist() == [1] * 3 + [0] * 3
    options[5] = f"--output={tmp_path / 'c.mp4'}"
    with pytest.raises(SystemExit, match=r"tall-0.mp4 \(--control\) has 9 frames .* Lower --frames"):
        main([*options, f"--control={raw / 'tall-0.mp4'}"])
    for size, message in {(8, 32): "the same aspect ratio", (48, 32): "marks nothing to generate"}.items():
        Image.new("L", size).save(tmp_path / "mask.png")
        with pytest.raises(SystemExit, match=message):
            main([*options, f"--control={raw / row.path}", f"--mask={tmp_path / 'mask.png'}"])


def test_evaluate_compares_controls_and_shows_each_beside_its_clip(vace):
    latents = vace.latents.assign(split=np.where(vace.latents.path.str.contains("wide-[01]"), "holdout", "train"))
    folder = vace.evaluate(LORA, vace.train(LORA, latents), latents)
    summary = read_json(folder / "summary.json")
    assert (summary["control"]["kind"], summary["control"]["samples"]) == ("file", 2)
    assert summary["val_loss"] == pytest.approx(summary["control"]["own_loss"])
    assert summary["control"]["own_loss"] != summary["control"]["other_loss"]
    assert all(read_all(folder / each["given"]).shape[2] >= 2 * 48 for each in summary["samples"])


def test_checking_finds_it_equal_to_stock(zoo, traced, capsys):
    main(["check", str(zoo.folder("vace"))])
    assert "All are within 0.002" in capsys.readouterr().out
