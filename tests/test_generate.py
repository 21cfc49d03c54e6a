"""`reelmill generate`, and the scratch family, whose exports it alone runs."""

import re
import shutil

import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.testing import assert_close

from pipeline_lib.cli.main import main
from pipeline_lib.fileio import read_json
from pipeline_lib.media import probe
from pipeline_lib.media.read import read_all
from pipeline_lib.models.latents import normalise, sample_posterior
from pipeline_lib.models.precision import CPU
from pipeline_lib.models.registry import open_family
from pipeline_lib.preview import psnr_db
from pipeline_lib.store.tensors import read_tensor
from tests.support.footage import clock_frames, frame_numbers, write_video
from tests.support.stock import Stock
from tests.support.training import LORA, Bench
from tests.support.variants import SCRATCH

IMAGES = {"train.masks": {"image_head": 0.3, "image_head_tail": 0.3}, "train.optimizer.lr": 0.02}


def run(*arguments):
    main(["generate", "--steps", "4", *map(str, arguments)])


def assert_generate_makes_the_evaluations_samples(bench, settings, trained, export, folder):
    evaluated = bench.evaluate(settings, trained)
    entries = read_json(evaluated / "summary.json")["samples"]
    for number, entry in enumerate(entries):
        expected, options = read_all(evaluated / entry["mp4"]), []
        if "clip" in entry:
            frames = bench.frames(next(bench.latents[bench.latents.path == entry["clip"]].itertuples()))
            for flag, frame in [("--first-image", frames[0]), ("--last-image", frames[-1])][: entry["mask"].count("_")]:
                Image.fromarray(frame).save(picture := folder / f"{number}{flag}.png")
                options += [flag, picture]
        size = (f"--{name}={each}" for name, each in zip(("frames", "height", "width"), expected.shape, strict=False))
        run(entry["prompt"], "--model", export, *options, *size, "-o", folder / f"{number}.mp4")
        assert psnr_db(read_all(folder / f"{number}.mp4"), expected) > 35
    return entries


@pytest.mark.parametrize("name", ["wan2.1-i2v", "wan2.2-5b", "wan2.2-high", "wan2.2-i2v-low", "cog-5b", "cog-1.5-i2v"])
def test_with_an_export_it_makes_the_trainers_own_samples(benches, name, tmp_path):
    bench, method = benches(name, IMAGES), {} if name in ("wan2.2-high", "cog-5b") else LORA
    trained = bench.train(method)
    entries = assert_generate_makes_the_evaluations_samples(
        bench, method, trained, bench.export(method, trained), tmp_path
    )
    assert {entry.get("mask") for entry in entries} >= {"image_head", "image_head_tail"}


def test_a_presets_sampling_settings_are_the_stock_pipelines_and_go_with_the_export(benches, tmp_path):
    bench = benches("wan2.2-high", IMAGES)
    chosen = {"guidance": 4, "guidance_2": 1.5, "shift": 12, "negative_prompt": "blurred"}
    settings = LORA | {f"evaluate.{key}": value for key, value in chosen.items()} | {"export.inference_defaults": True}
    trained = bench.train(settings)
    export = bench.export(settings, trained)
    assert_generate_makes_the_evaluations_samples(bench, settings, trained, export, tmp_path)

    snippet = re.search(r"```python\n(.*?)\noutput = (.*?)\n```", (export / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(snippet[1].replace("THIS_FOLDER", str(export)), names)
    assert "negative_prompt='blurred', guidance_scale=4.0, guidance_scale_2=1.5" in snippet[2]
    stock = Stock(bench.project(settings), False, names["pipeline"])
    request, ours = next(each for each in bench.samples(settings, trained).items() if not each[0].clip)
    options = {"guidance_scale": 4, "negative_prompt": "blurred"}
    assert names["pipeline"].scheduler.config.flow_shift == 12
    assert_close(ours, stock.sample(request, None, guidance_scale_2=1.5, **options), atol=2e-4, rtol=0)
    assert (ours - stock.sample(request, None, **options)).abs().max() > 5e-3


@pytest.mark.parametrize("name", SCRATCH)
def test_a_scratch_export_needs_nothing_else(zoo, name, tmp_path):
    copies = {key: shutil.copytree(path, tmp_path / "parts" / key) for key, path in zoo.settings(name).items()}
    bench = Bench.of_variant(tmp_path / "project", zoo, name, IMAGES | copies)
    trained = bench.train({})
    export = bench.export({}, trained).rename(tmp_path / "moved")
    assert len(assert_generate_makes_the_evaluations_samples(bench, {}, trained, export, tmp_path)) == 3

    run("a cat", "--model", export, "-o", tmp_path / "before.gif")
    for folder in ("parts", "project"):
        shutil.rmtree(tmp_path / folder)
    run("a cat", "--model", export, "-o", tmp_path / "after.gif")
    assert (tmp_path / "before.gif").read_bytes() == (tmp_path / "after.gif").read_bytes()


@pytest.mark.parametrize("name", SCRATCH)
@torch.no_grad()
def test_scratch_stores_what_the_stock_vae_and_text_model_give(benches, name):
    bench = benches(name)
    project = bench.project({})
    folders = {role: part.folder for role, part in project.model.components.items()}
    vae = diffusers.AutoModel.from_pretrained(str(folders["vae"]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folders["tokenizer"])
    whole = transformers.AutoModel.from_pretrained(folders["text_encoder"])
    text_model = whole.text_model if name.endswith("clip") else whole.get_encoder()
    assert set(bench.latents.frames) == {1, 9, 17}
    for row in bench.latents.drop_duplicates("frames").itertuples():
        video = torch.from_numpy(bench.frames(row)).permute(3, 0, 1, 2)[None] / 127.5 - 1
        if "image" in name:
            expected = vae.encode(video[0].transpose(0, 1)).latent_dist.mean.transpose(0, 1)[None] * 0.18215
        elif "cog" in name:
            expected = vae.encode(video).latent_dist.mean * vae.config.scaling_factor
        else:
            mean, std = (torch.tensor(vae.config[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
            expected = (vae.encode(video).latent_dist.mean - mean) / std
        moments = read_tensor(project.store.latents, row.latent_key)[None]
        assert_close(normalise(sample_posterior(moments), project.model.spec), expected, atol=1e-4, rtol=0)

    length, encoder = project.model.spec.text_length, open_family(project.model).text_encoder(CPU, torch.float32)
    for caption in ("a cat", "too long " * 99):
        tokens = tokenizer(caption, max_length=length, truncation=True, return_tensors="pt").input_ids
        assert_close(
            encoder.encode(caption)["prompt_embeds"], text_model(tokens).last_hidden_state[0], atol=1e-5, rtol=0
        )
        assert encoder.truncates(caption) == (caption != "a cat")


def test_over_wans_parts_the_stock_pipeline_runs_a_scratch_export(benches, zoo):
    bench = benches("scratch-wan-umt5")
    trained = bench.train({"train.optimizer.lr": 0.02})
    transformer = diffusers.WanTransformer3DModel.from_pretrained(bench.export({}, trained) / "transformer")
    parts = {"transformer": transformer, "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)}
    stock = Stock(bench.project({}), False, diffusers.WanPipeline.from_pretrained(zoo.folder("wan2.1"), **parts))
    [(request, ours)] = bench.samples({}, trained).items()
    assert_close(ours, stock.sample(request, None), atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def export(tmp_path_factory, zoo):
    """Over the built-in codec, which gives a picture back."""
    root = tmp_path_factory.mktemp("builtin")
    settings = {"train.masks.v2v_head": 0.5, "data.trigger": "tok"}
    bench = Bench.of_variant(root / "project", zoo, "scratch", settings)
    return bench.export({}, bench.train({}))


def test_given_pictures_begin_and_end_the_video(export, tmp_path, capsys):
    for name, colour in {"first.jpg": (200, 30, 30), "last.png": (30, 30, 200)}.items():
        Image.new("RGB", (200, 310), colour).save(tmp_path / name)
    pictures = "--first-image", tmp_path / "first.jpg", "--last-image", tmp_path / "last.png"
    run("a cat", "--model", export, *pictures, "-o", tmp_path / "a.mp4")
    frames = read_all(tmp_path / "a.mp4")
    assert frames.shape[1:3] == (48, 32)
    assert frames[[0, -1]].mean((1, 2)) == pytest.approx(np.array([[200, 30, 30], [30, 30, 200]]), abs=8)
    said = capsys.readouterr().out
    assert all(text in said for text in ("trigger, tok", "train.masks.image_head teaches", "image_tail teaches"))


@pytest.mark.parametrize(("context", "total"), [((), 12 + 12), (("--context", 10), 12 + 8)])
def test_an_extended_video_begins_with_the_original_at_the_models_rate(export, tmp_path, context, total, capsys):
    video = write_video(tmp_path / "in.mp4", clock_frames(24, 64, 96), fps=16)
    run("tok", "--model", export, "--extend", video, "--frames", 17, *context, "-o", tmp_path / "frames")
    frames = np.stack([Image.open(path) for path in sorted(tmp_path.glob("frames/*.png"))])
    assert (len(frames), frame_numbers(frames[:12])) == (total, list(range(0, 24, 2)))
    assert "teaches" not in capsys.readouterr().out


def test_it_writes_mp4_gif_and_smaller_or_fewer_pngs(export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for options in ([], [], ["--format=gif", "--fps=10"], ["-o", "all"], ["-o", "few", "--shrink=4", "--every=3"]):
        run("../A cat", "--model", export, "--frames=9", "--height=32", "--width=48", *options)
    written = {path.name: probe(path) for path in tmp_path.glob("outputs/generated/*")}
    assert {name: (each.frames, round(each.duration, 2)) for name, each in written.items()} == {
        "a-cat-1.mp4": (9, 1.12),
        "a-cat-2.mp4": (9, 1.12),
        "a-cat-1.gif": (9, 0.9),
    }
    whole, few = (
        np.stack([Image.open(path) for path in sorted(tmp_path.glob(f"{name}/*"))]) for name in ("all", "few")
    )
    assert few == pytest.approx(whole[::3].reshape(3, 8, 4, 12, 4, 3).mean((2, 4)), abs=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--frames 8 --height 40", r"--frames: .* 9 or 5\n--height: .* 32"),
        ("--first-image none.png", "none.png"),
        ("--first-image notes.txt", "notes.txt"),
        ("--first-image a.png --extend a.png", "Leave out one"),
        ("--first-image a.png --last-image a.png --frames 5", "nothing to generate. Raise --frames from 5 to 9"),
        ("--context 5", "--extend"),
        ("-o a.png --format gif", r"should end in \.gif"),
        ("-o a.avi", "should end in"),
        ("-o .", "exists"),
        ("-o notes.txt/a.mp4", "Check that path"),
        ("-o a.mp4 --shrink 2", "for PNG frames"),
        ("--model .", "no reelmill.json"),
        ("--base other", "no base model"),
    ],
)
def test_a_bad_request_is_refused_and_nothing_is_written(export, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (32, 32)).save("a.png")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SystemExit, match=message):
        run("a cat", "--model", export, *options.split())
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} == {"a.png", "notes.txt"}


def test_an_image_to_video_model_asks_for_an_image_and_a_moved_base_is_named_again(benches, tmp_path):
    shared = benches("cog-5b-i2v")
    bench = shared.copy(tmp_path / "project")
    settings = LORA | {"model.name": shutil.copytree(shared.model, tmp_path / "base")}
    options = "a cat", "--model", bench.export(settings, bench.train(settings)), "-o", tmp_path / "a.mp4"
    with pytest.raises(SystemExit, match="Give it a --first-image"):
        run(*options)
    (tmp_path / "base").rename(tmp_path / "moved")
    options += "--first-image", bench.root / "data/raw/tall-0.mp4"
    with pytest.raises(SystemExit, match=r"no folder .* Give --base"):
        run(*options)
    run(*options, "--base", tmp_path / "moved")
    assert (probe(tmp_path / "a.mp4").height, probe(tmp_path / "a.mp4").width) == (32, 48)


@pytest.mark.parametrize("name", ["wan2.1", "cog-2b"])
def test_a_video_that_does_not_fit_the_gpu_is_decoded_in_tiles(benches, name, capsys):
    project = benches(name).project({})
    codec = open_family(project.model).vae(CPU, torch.float32)

    def fail_unless_tiled(*_):
        if not codec._vae.use_tiling:
            raise torch.OutOfMemoryError

    codec._vae.decoder.register_forward_pre_hook(fail_unless_tiled)
    assert codec.decode(torch.randn(1, *project.model.spec.latent_shape(9, 32, 48))).shape == (1, 9, 32, 48, 3)
    assert "in tiles" in capsys.readouterr().out
    assert not codec._vae.use_tiling
