import cProfile
import pstats
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from pipeline_lib.dataset.probe import Scanned
from pipeline_lib.errors import ReelmillError
from pipeline_lib.extraction.extract import extract
from pipeline_lib.extraction.jobs import ClipJob, ExtractionWork, divide
from pipeline_lib.models.identity import identify
from pipeline_lib.store import Store
from pipeline_lib.store.pack import read_index
from pipeline_lib.utils.prefetch import prefetch
from pipeline_lib.window import Window
from tests.support.footage import add_clip, add_mixed_footage, damage_middle
from tests.support.projects import load_project, planned_samples


def extracted(root, settings=None):
    project = load_project(root, settings)
    return extract(project, planned_samples(project))[0]


def contents(shelf):
    return [(key, shelf.read(key)) for key in shelf.keys()]  # noqa: SIM118


def test_two_and_three_processes_fill_the_same_store_as_one_with_each_item_once(tmp_path, tiny_wan):
    add_mixed_footage(tmp_path / "data/raw")
    for suffix in (".mp4", ".txt"):
        shutil.copy(tmp_path / f"data/raw/short-0{suffix}", tmp_path / f"data/raw/copy{suffix}")
    for processes in (1, 2, 3):
        rows = extracted(tmp_path, {"model.name": tiny_wan, "runtime.processes": processes, "runtime.store": processes})
        one, store = Store(tmp_path / "1"), Store(tmp_path / str(processes))
        assert store.latents.keys() == sorted(set(rows.latent_key))
        assert len(rows) == len(store.latents.keys()) + 1
        assert contents(one.latents) == contents(store.latents)
        assert contents(one.text) == contents(store.text)
        packs = [read_index(pack)[1] for pack in store.latents.folder.glob("*.pack")]
        assert packs == [{"dtype": "fp32", "path": "tuned"}] * processes


def test_a_decoding_failure_costs_one_clip_and_is_retried_only_when_asked(tmp_path, capsys):
    add_clip(tmp_path / "data/raw", "good.mp4", 0)
    damage_middle(add_clip(tmp_path / "data/raw", "bad.mp4", 1, frames=7))
    tries = []
    for retry in (False, False, True):
        rows = extracted(tmp_path, {"curate.holdout": 0, "runtime.retry_failed": retry}).set_index("path")
        assert rows.status.to_dict() == {"good.mp4": "ok", "bad.mp4": "failed"}
        assert f"bad.mp4: {rows.reason['bad.mp4']}" in capsys.readouterr().out
        tries.append(Store(tmp_path / "data/store").latents.keys().count(rows.latent_key["bad.mp4"]))
    assert tries == [1, 1, 2]


def test_a_file_that_changes_after_the_scan_is_not_stored_under_its_old_hash(tmp_path):
    add_clip(tmp_path / "data/raw", "a.mp4", 0)
    project = load_project(tmp_path)
    samples = planned_samples(project)
    add_clip(tmp_path / "data/raw", "a.mp4", 1)
    with pytest.raises(ReelmillError, match=r"a\.mp4 changed"):
        extract(project, samples)
    assert Store(tmp_path / "data/store").latents.keys() == []


@pytest.mark.parametrize("processes", [1, 2])
def test_a_non_finite_latent_is_an_error_that_names_the_clip(tmp_path, tiny_wan, processes):
    [file] = (shutil.copytree(tiny_wan, tmp_path / "wan") / "vae").glob("*.safetensors")
    weights = {name: each.clone() for name, each in load_file(file).items()}
    weights["quant_conv.bias"][0] = torch.nan
    save_file(weights, file)
    for seed in range(2):
        add_clip(tmp_path / "data/raw", f"culprit-{seed}.mp4", seed)
    with pytest.raises(ReelmillError, match=r"culprit-\d\.mp4 is not finite"):
        extracted(tmp_path, {"model.name": "wan", "runtime.processes": processes})
    assert Store(tmp_path / "data/store").latents.keys() == []


@pytest.mark.parametrize(("edit", "loaded"), [({"seed": 0, "caption": "new"}, "text_encoder"), ({"seed": 1}, "vae")])
def test_a_model_is_loaded_only_if_it_has_something_to_encode(tmp_path, edit, loaded):
    add_clip(tmp_path / "data/raw", "a.png", 0, caption="old")
    extracted(tmp_path)
    add_clip(tmp_path / "data/raw", "a.png", **{"caption": "old"} | edit)
    with cProfile.Profile() as profile:
        extracted(tmp_path)
    assert {name for file, _, name in pstats.Stats(profile).stats if file.endswith("scratch/model.py")} & {
        "vae",
        "text_encoder",
    } == {loaded}


def test_a_hub_model_is_read_from_the_cache_and_is_the_same_model_as_its_folder(tmp_path, tiny_wan, monkeypatch):
    repository, commit = tmp_path / "hub/models--someone--wan", "0" * 40
    shutil.copytree(tiny_wan, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    add_clip(tmp_path / "data/raw", "a.mp4", 0)
    hub, local = (load_project(tmp_path, {"model.name": name}) for name in ("someone/wan", tiny_wan))
    assert extract(hub, planned_samples(hub))[1] == identify(local.model, local.store)


@given(st.lists(st.integers(1, 81), max_size=30), st.integers(1, 5))
def test_work_is_divided_whole_and_balanced_by_cost(lengths, processes):
    clips = [
        ClipJob(str(n), Scanned(Path(), "", None), Window("seconds", 0, 1, frames, 1, 1))
        for n, frames in enumerate(lengths)
    ]
    shares = divide(ExtractionWork(clips, {clip.key: "text" for clip in clips}), processes)
    assert sorted(clip.key for share in shares for clip in share.clips) == sorted(clip.key for clip in clips)
    assert sorted(key for share in shares for key in share.texts) == sorted(clip.key for clip in clips)
    loads = [sum(clip.pixels for clip in share.clips) for share in shares]
    assert max(loads) - min(loads) <= max(lengths, default=0)


def test_decoding_runs_ahead_of_its_reader_but_not_far():
    offered = []
    results = prefetch(str, (offered.append(number) or number for number in range(20)), threads=2)
    assert next(results) == "0"
    assert 1 < len(offered) <= 4
    assert list(results) == [str(number) for number in range(1, 20)]
