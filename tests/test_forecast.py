"""The forecast, against what the stages then do. Its hours are not judged here."""

import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from hypothesis import given
from hypothesis import strategies as st

from pipeline_lib.cli.main import main
from pipeline_lib.extraction.extract import extract
from pipeline_lib.fileio import read_json
from pipeline_lib.forecast.summary import announce_forecast
from pipeline_lib.forecast.workload import token_counts
from pipeline_lib.models.precision import CPU
from pipeline_lib.models.registry import open_family
from pipeline_lib.models.wan.spec import clean_prompt
from tests.support.footage import add_clip
from tests.support.hub import local_hub
from tests.support.projects import load_project, planned_samples
from tests.support.published import one_sample_a_row, preset_project
from tests.support.training import CAPTIONS, EVERY_MASK, LORA


def forecast(root, monkeypatch, *options):
    monkeypatch.chdir(root)
    main(["forecast", "--json", "forecast.json", *options])
    return read_json(root / "forecast.json")


def size_of(folder):
    return sum(each.stat().st_size for each in folder.rglob("*") if each.is_file())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wan2.1-i2v", "cog-1.5-i2v", "scratch-cog-clip"])
def test_it_needs_no_weights_and_foretells_the_store_and_the_cut_captions(
    benches, zoo, name, tmp_path, monkeypatch, capsys
):
    bench, settings = benches(name, EVERY_MASK).copy(tmp_path / "project"), {}
    for key, folder in zoo.settings(name).items():
        settings[key] = shutil.copytree(folder, tmp_path / key)
        for weights in settings[key].rglob("*.safetensors"):
            weights.write_bytes(b"")
    shutil.rmtree(bench.root / "data/store")
    bench.project(settings)
    found = forecast(bench.root, monkeypatch)
    assert all(hours > 0 for hours in found["hours"].values())
    assert [each["caption"] for each in found["captions"]["those_cut"]][:1] == [CAPTIONS[1].strip()]

    capsys.readouterr()
    latents = extract(project := bench.project({}), planned_samples(project))[0]
    assert f"(model.text_length): {found['captions']['cut']} caption" in capsys.readouterr().out
    for shelf in ("latents", "text"):
        assert found["store_bytes"][shelf] == pytest.approx(size_of(project.store.folder / shelf), rel=0.2)
    assert sum(each["samples"] for each in found["buckets"]) == latents[latents.split == "train"].sample_id.nunique()


@pytest.mark.parametrize("name", ["wan2.1", "cog-2b", "scratch-image-t5", "scratch-cog-clip", "scratch"])
def test_tokens_are_counted_as_the_text_encoder_counts_them(zoo, name, tmp_path):
    model = load_project(tmp_path, {"buckets.table": [{"resolution": 32, "frames": 9}]} | zoo.settings(name)).model
    encoder, limit = open_family(model).text_encoder(CPU, torch.float32), model.spec.text_length
    captions = [*CAPTIONS, *("a " * words for words in range(limit // 2 - 3, limit + 3))]
    cut = (token_counts(model, captions) > limit).tolist()
    assert cut == [encoder.truncates(caption) for caption in captions]
    assert set(cut) == {False, True}


def test_for_another_card_it_warns_of_what_will_not_fit(bench, tmp_path, monkeypatch, capsys):
    bench = bench.copy(tmp_path / "project")
    bench.project(LORA | {"buckets.table": [{"resolution": 48, "frames": 9, "batch_size": 10**5}]})
    found = forecast(bench.root, monkeypatch, "--gpu-gib", "8", "--gpus", "2")
    assert (found["device"], found["processes"], "hours" in found) == ("GPU", 2, False)
    assert "may not fit" in (said := capsys.readouterr().out)
    assert "Try runtime.max_batch: 1" in said


@pytest.mark.parametrize(("resolution", "warns"), [(632, False), (1440, True)], ids=["480p", "1080p"])
def test_plan_warns_of_frames_too_large_for_24_gb_and_names_a_tile(resolution, warns, tiny_wan, tmp_path, capsys):
    def said_with(settings):
        table = [{"resolution": resolution, "frames": 81}]
        project = preset_project(tmp_path, "wan-1.3b", {"buckets.table": table} | settings)
        shutil.copytree(tiny_wan / "tokenizer", tmp_path / project.params.model.name / "tokenizer", dirs_exist_ok=True)
        announce_forecast(project, one_sample_a_row(project).assign(captions=[["a cat"]], sha256="0" * 64, start=0.0))
        said = capsys.readouterr().out
        assert said.startswith("Forecast:")
        return said

    tile = re.search(r"may not fit a GPU of 24 GB\. Set extract\.tile: (\d+)", said_with({}))
    assert bool(tile) == warns
    if warns:
        assert "extract.tile" not in said_with({"extract.tile": int(tile[1])})


@given(
    st.text()
    | st.lists(st.sampled_from(["a", " ", "\x1c", "\x1b[0m", "\n", "&amp;", "Ã©", "\x7f", "\xa0"])).map("".join)
)
def test_a_prompt_is_cleaned_as_wans_pipeline_cleans_it(caption):
    assert clean_prompt(caption) == prompt_clean(caption)


def test_it_gives_the_downloads_size_and_warns_of_a_small_disk(tiny_wan, tmp_path, monkeypatch, capsys):
    add_clip(tmp_path / "data/raw", "a.mp4", 0).with_suffix(".txt").unlink()
    (tmp_path / "captioner").mkdir()
    for name, size in {"config.json": 10, "model.safetensors": 3000, "model.onnx": 500}.items():
        (tmp_path / "captioner" / name).write_bytes(bytes(size))
    with local_hub(
        {"org/wan": tiny_wan, "org/vlm": tmp_path / "captioner"}, tmp_path / "cache", monkeypatch
    ) as fetched:
        model = load_project(tmp_path, {"model.name": "org/wan", "caption.model": "org/vlm"}).model
        found = forecast(tmp_path, monkeypatch, "--gpu-gib", "24")
        assert "too small" not in capsys.readouterr().out and not any("safetensors" in name for name in fetched)
        fetched.clear()
        with monkeypatch.context() as patch:
            patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
            forecast(tmp_path, monkeypatch, "--gpu-gib", "24")
        assert "Warning: the disk is too small" in capsys.readouterr().out
        model.download()
    weights = sum((tiny_wan / name).stat().st_size for name in fetched)
    assert found["download_bytes"] == {"model.name": weights, "caption.model": 3010}
