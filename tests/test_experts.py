"""`model.expert: both`: the two experts of Wan 2.2 A14B in one run."""

import re
from itertools import groupby

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from pipeline_lib.cli.main import main
from pipeline_lib.config.load import ParamsError
from pipeline_lib.fileio import read_json
from pipeline_lib.forecast.machine import Machine
from pipeline_lib.forecast.resources import Resources
from pipeline_lib.forecast.summary import figures, summary
from pipeline_lib.forecast.workload import Workload
from pipeline_lib.media.read import read_all
from pipeline_lib.memory.plan import GIB
from pipeline_lib.preview import psnr_db
from pipeline_lib.sampling.turns import expert_at, turns_in
from pipeline_lib.training.run import train
from tests.support.published import one_sample_a_row, preset_project
from tests.support.stock import Stock
from tests.support.training import LORA, METHODS, assert_same_run, on, weights_of

BOTH = {"model.expert": "both", "train.optimizer.lr": 0.02, "train.steps": 6}
EXPERTS = ("high_noise", "low_noise")


@pytest.fixture
def bench(benches):
    return benches("wan2.2-high")


def of_expert(folder, expert, kind="raw"):
    return {name: each for name, each in weights_of(folder)[kind].items() if name.startswith(expert)}


def test_the_experts_take_turns_that_come_out_even():
    turns = [expert_at(step) for step in range(1, 501)]
    assert turns[:6] == [0, 1, 0, 0, 1, 1]
    assert all(2 * sum(turns[:steps]) == steps for steps in range(50, 501, 50))
    assert all(turns_in(steps) == len(list(groupby(turns[:steps]))) for steps in range(1, 501))


def test_a_step_trains_one_expert_on_its_own_noise_levels_and_leaves_the_other_alone(bench):
    for number, step in enumerate(bench.steps(BOTH, 14), 1):
        sigmas = torch.cat([batch.sigma for batch in step.batches])
        assert step.expert == EXPERTS[expert_at(number)]
        assert ((sigmas >= 0.875) == (step.expert == "high_noise")).all()

    # Steps 3 and 4 are the high-noise expert's. The other's momentum and EMA must wait too.
    two, four = (bench.train(LORA | BOTH | {"train.steps": steps}) for steps in (2, 4))
    for kind in ("raw", "ema"):
        assert_close(of_expert(two, "low_noise", kind), of_expert(four, "low_noise", kind), atol=0, rtol=0)
        before, after = (of_expert(each, "high_noise", kind) for each in (two, four))
        assert all((before[name] != after[name]).any() for name in before)

    alone = bench.train(LORA | BOTH | {"model.expert": "high_noise", "train.steps": 1})
    first = {name.removeprefix("high_noise."): each for name, each in of_expert(two, "high_noise").items()}
    assert_close(first, weights_of(alone)["raw"], atol=0, rtol=0)


def test_it_resumes_exactly_with_a_loss_for_each_and_videos_on_the_way(bench, capsys):
    settings = LORA | BOTH | {"runtime.evaluate_every": 3, "runtime.sample_every": 3, "runtime.export_every": 3}
    unbroken = bench.train(settings)
    bench.lose_last_checkpoint()
    train(
        bench.project(settings), bench.latents, bench.identity, resumed := bench.folder(), progress=resumed / "progress"
    )
    assert "Resuming from step 3" in capsys.readouterr().out
    assert_same_run(unbroken, resumed)

    evaluated = bench.evaluate(settings, resumed)
    found = read_json(evaluated / "summary.json")
    curve = pd.read_csv(resumed / "progress/held_out.csv")
    assert curve["step"].tolist() == [3, 6]
    assert curve[list(EXPERTS)].iloc[-1].to_dict() == pytest.approx(found["val_parts"], rel=1e-5)
    assert found["val_loss"] == pytest.approx(sum(found["val_parts"].values()) / 2)
    [last] = resumed.glob("progress/000000006-*.mp4")
    assert (read_all(last) == read_all(evaluated / found["samples"][0]["mp4"])).all()
    for expert in EXPERTS:
        [snapshots] = bench.root.glob(f"data/store/runs/*/*/{expert}")
        assert read_json(snapshots / "reelmill.json")["model"]["expert"] == expert
        assert len(list(snapshots.glob("step-*.safetensors"))) == 4

    for expert in EXPERTS:  # Each is measured as in a run of its own, so the two kinds of run compare.
        alone = LORA | {"model.expert": expert}
        identity, bench.identity = bench.identity, bench.identity.of_expert(expert)
        try:
            own = read_json(bench.evaluate(alone, bench.train(alone)) / "summary.json")
        finally:
            bench.identity = identity
        assert own["base_loss"] == pytest.approx(found["base_parts"][expert], rel=1e-6)


@pytest.mark.parametrize(**METHODS)
def test_the_stock_pipeline_with_both_exports_gives_the_trainers_sample(bench, method, tmp_path):
    settings = method | BOTH | {"evaluate.steps": 6}
    trained = bench.train(settings)
    [(request, ours)] = bench.samples(settings, trained).items()
    folder, project = bench.export(settings, trained), bench.project(settings)

    def stock_sample(export):
        snippet = re.search(r"```python\n(.*?)\noutput = ", (export / "README.md").read_text(), re.DOTALL)[1]
        exec(snippet.replace("THIS_FOLDER", str(export)), names := {})
        return Stock(project, False, names["pipeline"]).sample(request, None)

    assert_close(ours, stock_sample(folder), atol=2e-4, rtol=0)
    for expert in EXPERTS:  # Each folder is an export by itself, and half of the result.
        assert (ours - stock_sample(folder / expert)).abs().max() > 2e-3
        assert (folder / expert / "comfyui/lora.safetensors").is_file() == bool(method)

    height, width = map(str, request.shape[1:])
    options = ["--steps", "6", "--frames", str(request.shape[0]), "--height", height, "--width", width]
    main(["generate", request.prompt, "--model", str(folder), *options, "-o", str(tmp_path / "a.mp4")])
    [evaluated] = bench.evaluate(settings, trained).glob("samples/*.mp4")
    assert psnr_db(read_all(tmp_path / "a.mp4"), read_all(evaluated)) > 40


def test_a_run_of_both_goes_on_from_one_of_both_and_not_from_one_experts(bench):
    bench.train(LORA | BOTH)
    source = {"train.init_from": bench.checkpoints()[-1], "train.init_optimizer": True, "train.init_step": True}
    bench.train(LORA | BOTH | source | {"train.steps": 8}, fresh=False)
    [last] = [each for each in bench.checkpoints() if each.name.endswith("8")]
    assert {name: each["updates"] for name, each in bench.meta(last)["optimizer"].items()} == {
        "high_noise": 5,
        "low_noise": 3,
    }
    with pytest.raises(ParamsError, match=r"model\.expert: .*trained both experts.*Nearest valid: both"):
        bench.project(LORA | source | {"train.steps": 8})


def test_it_starts_from_a_lora_file_for_each_and_not_from_one_for_both(bench):
    earlier = bench.export(LORA | BOTH, bench.train(LORA | BOTH))
    settings = LORA | BOTH | {"train.init_from": earlier, "train.optimizer.lr": 1e-30}
    again = bench.export(settings, bench.train(settings))
    for expert in EXPERTS:
        assert_close(*(load_file(each / expert / "comfyui/lora.safetensors") for each in (earlier, again)))
    with pytest.raises(ParamsError, match=r"it is one LoRA file, and model\.expert is both"):
        bench.project(settings | {"train.init_from": earlier / "high_noise"})
    with pytest.raises(ParamsError, match="Give its folder high_noise or low_noise"):
        bench.project(settings | {"model.expert": "low_noise"})


@pytest.mark.slow
@pytest.mark.parametrize(("plugin", "method"), [("ddp", LORA), ("zero2", {}), ("fsdp2", LORA)])
def test_each_plugin_trains_and_evaluates_both_as_one_process_does(bench, plugin, method):
    settings = method | BOTH | {"train.optimizer.lr": 1e-3, "runtime.evaluate_every": 3}
    alone, shared = bench.train(settings), bench.train(settings | on(plugin, 2))
    assert_same_run(alone, shared, 1e-4)
    if plugin == "fsdp2":
        one, two = (bench.evaluate(settings | each, alone) / "summary.json" for each in ({}, on(plugin, 2)))
        assert read_json(two)["val_parts"] == pytest.approx(read_json(one)["val_parts"], rel=1e-4)


@pytest.mark.parametrize("gib", [24, 80])
def test_by_the_forecast_switching_costs_the_preset_under_a_twentieth(gib, tmp_path, monkeypatch):
    project = preset_project(tmp_path, "wan-2.2-a14b", {})
    monkeypatch.setattr("pipeline_lib.forecast.workload.token_counts", lambda model, texts: pd.Series([9]).to_numpy())
    rows = one_sample_a_row(project).assign(captions=lambda rows: [["a"]] * len(rows), sha256="", start=0)
    found = figures(Resources(Workload(project.params, project.model, rows), Machine.of_cards(1, gib * GIB)))
    print(text := summary(found))
    assert 0 < found["switching_s"] < 0.05 * found["rough_training_s"]
    assert all(bucket["fits"] for bucket in found["buckets"])
    assert "Switching between the two experts" in text
