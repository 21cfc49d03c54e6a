"""What makes another run, and how one run starts from another."""

import shutil
from dataclasses import replace

import pytest
from torch.testing import assert_close

from pipeline_lib.config import ParamsError
from pipeline_lib.errors import ReelmillError
from pipeline_lib.extraction.extract import extract
from pipeline_lib.models.identity import identify
from pipeline_lib.tables import usable_rows
from pipeline_lib.training.run_key import RunKey
from tests.support.projects import planned_samples
from tests.support.tiny_wan import tiny_transformer
from tests.support.training import LORA, METHODS, assert_same_run, on, weights_of

STILL = {"train.steps": 1, "train.optimizer.lr": 1e-30}


def test_the_runs_key_follows_what_shapes_training_and_nothing_else(bench):
    rows = usable_rows(bench.latents, "train")

    def key(settings, rows=rows):
        return RunKey.of(bench.project(settings), rows, bench.identity).key

    same = [{"train.steps": 99}, on("zero2-seq", 4, 2), {"evaluate.steps": 9}, {"train.lora.rank": 2}]
    same += [{"train.optimizer.prodigy.d_coef": 2}, {"train.timesteps.shift": 3}]  # 3 is this checkpoint's own.
    assert {key(each) for each in same} == {key({}, rows.assign(path="moved"))} == {key({})}
    assert key({"train.precision": "bf16"}) == key({"train.precision": "bf16", "train.loss_scale": 8})
    cosine, prodigy = {"train.schedule.name": "cosine"}, {"train.optimizer.name": "prodigy"}
    others = [{}, {"seed": 1}, {"train.run_tag": "b"}, {"train.optimizer.lr": 0.1}, {"train.loss_scale": 8}, LORA]
    others += [cosine, cosine | {"train.steps": 9}, prodigy, prodigy | {"train.optimizer.prodigy.d_coef": 2}]
    tables = rows[1:], rows.assign(batch_size=9), rows.assign(text_keys=[["x"]] * len(rows))
    keys = [*map(key, others), *(key({}, each) for each in tables)]
    assert len(set(keys)) == len(keys)


def test_another_run_says_which_key_made_it_so_and_deletes_nothing(bench, capsys):
    def reason(settings, latents=None):
        bench.train(settings | {"train.steps": 1}, latents, fresh=False)
        return capsys.readouterr().out.partition("Starting afresh, because of ")[2].partition(". The run")[0]

    bench.forget()
    assert reason({}) == ""
    assert reason({"train.optimizer.lr": 0.5}) == "train.optimizer.lr (0.001 → 0.5)"
    assert reason({"seed": 3}) == "seed (0 → 3)"
    assert reason({}, bench.latents.query("frames > 1")).startswith("the footage")
    assert reason({}) == ""
    assert bench.saved_steps() == [1] * 4


@pytest.mark.parametrize(**METHODS)
def test_a_run_starts_from_anothers_weights_and_if_asked_its_average(bench, method, tmp_path):
    earlier = bench.train(method | on("zero2", 2))
    [checkpoint], before = bench.checkpoints(), weights_of(earlier)
    for name in (checkpoint.parent.name, checkpoint, shutil.copytree(earlier / "weights", tmp_path / "kept")):
        for ema in (False, True):
            settings = method | STILL | {"train.init_from": name, "train.init_ema": ema}
            after = weights_of(bench.train(settings, fresh=False))
            assert_close(after["raw"], before["raw"], atol=1e-20, rtol=0)
            # One step of the average: its first, or the seventh of the run that it came with.
            decay = 0 if not ema else 0.1 if name == tmp_path / "kept" else 7 / 16
            expected = {key: each.lerp(before["ema"][key], decay) for key, each in before["raw"].items()}
            assert_close(after["ema"], expected, atol=1e-7, rtol=0)


def test_pre_training_moves_on_to_other_buckets_with_its_optimizer(bench, tmp_path):
    bench = bench.copy(tmp_path / "project")
    bench.train(on("fsdp2", 2))
    [checkpoint] = bench.checkpoints()
    larger = {"buckets.table": [{"resolution": 48, "frames": 5}], "curate.holdout": 0, "train.steps": 2}
    larger |= {"train.init_from": checkpoint.parent.name, "train.init_optimizer": True, "train.init_ema": True}
    latents, _ = extract(project := bench.project(larger), planned_samples(project))
    taken = bench.train(larger, latents, fresh=False)
    [moved_on] = set(bench.checkpoints()) - {checkpoint}
    assert bench.meta(moved_on)["optimizer"]["updates"] == 8
    shutil.rmtree(moved_on)
    assert_same_run(taken, bench.train(larger | on("zero1", 3), latents, fresh=False), 1e-4)
    with pytest.raises(AssertionError):
        assert_same_run(taken, bench.train(larger | {"train.init_optimizer": False}, latents, fresh=False), 1e-4)


def test_a_lora_that_may_mean_something_else_here_draws_a_word(bench, capsys):
    def told(bench, origin):
        bench.train(LORA | STILL | {"train.init_from": origin}, fresh=False)
        return capsys.readouterr().out

    earlier = bench.train(LORA)
    [checkpoint] = bench.checkpoints()
    assert "check that it was trained at 6" in told(bench, earlier / "weights")
    assert "other weights" not in told(bench, checkpoint)
    other = shutil.copytree(bench.model, bench.folder())
    tiny_transformer(seed=1).save_pretrained(other / "transformer")
    project = bench.project({"model.name": other})
    elsewhere = replace(bench, model=other, identity=identify(project.model, project.store))
    assert "trained on other weights" in told(elsewhere, checkpoint)


def test_a_start_that_cannot_work_is_refused(bench):
    earlier = bench.train(LORA | {"train.ema.enabled": False})
    [checkpoint] = bench.checkpoints()
    for settings, message in [
        ({"train.init_from": "nowhere"}, "train.init_from: there is no folder or file"),
        ({"train.init_from": "outputs/train/weights"}, "train.init_from: .* DVC clears"),
        ({"train.init_from": "data/raw"}, "train.init_from: .* neither"),
        ({"train.lora.alpha": 4}, "train.lora.alpha: .* Nearest valid: 6"),
        ({"train.method": "full"}, "train.method: .* Nearest valid: .lora"),
        ({"train.init_ema": True}, "train.init_ema: .* no EMA"),
        ({"train.init_optimizer": True, "train.optimizer.name": "prodigy"}, "train.init_optimizer: prodigy cannot"),
        ({"train.init_optimizer": True, "train.init_from": earlier / "weights"}, "train.init_optimizer: .* alone"),
    ]:
        with pytest.raises(ParamsError, match=message):
            bench.project(LORA | {"train.init_from": checkpoint} | settings)
    with pytest.raises(ReelmillError, match="does not fit this model"):
        bench.train({"train.init_from": earlier / "weights"}, fresh=False)
    (checkpoint / "__0_0.distcp").write_bytes(b"")
    with pytest.raises(ReelmillError, match=r"train\.init_from\) is damaged"):
        bench.train(LORA | {"train.init_from": checkpoint}, fresh=False)
