"""Every family on a GPU, from its footage to a generated video."""

import pytest

from pipeline_lib.cli.main import main
from pipeline_lib.fileio import read_json
from pipeline_lib.media.read import read_all
from pipeline_lib.models.optimizations.offload import BlockSwapper
from pipeline_lib.preview import psnr_db
from pipeline_lib.store.pack import read_index
from tests.releases import FOLDER, PINS, run_case, unpack
from tests.support.training import LORA, assert_same_run, on
from tests.support.variants import PRETRAINED, SCRATCH, VARIANTS
from tests.support.waits import assert_one_wait_a_step

ONE_GPU = {"runtime.processes": 1}
CASES = read_json(FOLDER / "1" / PINS)["cases"]


# CI runs a close relative of each of these here, and all of them on the CPU.
LEFT_OUT_OF_CI = ("wan2.2-i2v-low", "cog-1.5", "cog-5b", "cog-5b-i2v")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.exhaustive if name in LEFT_OUT_OF_CI else [])
        for name in (*PRETRAINED, "ltx-2.3", "vace", *SCRATCH, "scratch")
    ],
)
def test_it_extracts_trains_resumes_evaluates_exports_and_generates(
    benches, name, findings, tolerance, tmp_path, capsys
):
    control = {"train.control.edges": 0.5, "train.loss_mask.enabled": True} if name in ("ltx-2.3", "vace") else {}
    bench = benches(name, ONE_GPU | {"train.masks": {"image_head": 0.3, "v2v_tail": 0.2}} | control)
    paths = {read_index(pack)[1]["path"] for pack in bench.root.glob("data/store/latents/*.pack")}
    assert paths == {"built-in" if name == "scratch" else "tuned"}

    is_lora = name in VARIANTS and name not in ("wan2.2-high", "cog-5b")
    settings = (LORA if is_lora else {}) | {"train.steps": 4, "runtime.checkpoint_every": 2}
    if findings:
        findings.clear()
    unbroken = bench.train(settings)
    assert_one_wait_a_step(findings, ranks=1, steps=4)
    bench.lose_last_checkpoint()
    resumed = bench.train(settings, fresh=False)
    assert_same_run(unbroken, resumed, tolerance)

    evaluated = bench.evaluate(settings, resumed)
    summary = read_json(evaluated / "summary.json")
    assert summary["val_loss"] > 0
    assert all(read_all(evaluated / sample["mp4"]).std() > 0 for sample in summary["samples"])

    image = ["--first-image", str(bench.root / "data/raw/still.png")]
    options = ["--model", str(bench.export(settings, resumed)), "--steps", "2", "--frames", "9", *image]
    main(["generate", "a cat", *options, "--output", str(tmp_path / "cat.mp4")])
    assert len(read_all(tmp_path / "cat.mp4")) == 9

    said = capsys.readouterr().out
    assert "Resuming from step 2" in said
    assert "Evaluating on 1 of" in said
    assert "uncompiled" not in said


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_in_fp32_it_has_the_losses_that_release_1_had_on_a_cpu(case, tolerance, tmp_path):
    exact = ONE_GPU | {"extract.precision": "fp32", "train.precision": "fp32"}
    found = run_case(unpack("1", tmp_path) / "case", CASES[case]["settings"] | exact)
    assert found.losses == pytest.approx(CASES[case]["losses"], rel=max(1e-4, tolerance))


@pytest.mark.two_gpus
def test_under_fsdp2_the_other_expert_can_be_swapped_and_the_samples_stay_the_same(benches, quick_launches):
    bench = benches("wan2.2-high", ONE_GPU | {"train.masks": {"image_head": 0.3, "v2v_tail": 0.2}})
    settings = LORA | {"train.precision": "fp32"}
    trained = bench.train(settings)
    small = settings | on("fsdp2", 2) | {"runtime.memory_gib": 1e-6}
    one, two = bench.evaluate(settings, trained), bench.evaluate(small, trained)
    for sample in read_json(one / "summary.json")["samples"]:
        assert psnr_db(read_all(one / sample["mp4"]), read_all(two / sample["mp4"])) > 30


def test_generate_swaps_the_blocks_of_a_full_export_that_does_not_fit(bench, monkeypatch, tmp_path):
    export = bench.export(ONE_GPU, bench.train(ONE_GPU))
    options = ["generate", "a cat", "--model", str(export), "--steps", "2", "--frames", "5", "--output"]
    main([*options, str(tmp_path / "whole.mp4")])

    swapped, offload = set(), BlockSwapper.offload
    monkeypatch.setattr(BlockSwapper, "offload", lambda self, *given: swapped.add(given[0]) or offload(self, *given))
    monkeypatch.setattr("pipeline_lib.inference.generate.usable_bytes", lambda device: 1)
    main([*options, str(tmp_path / "swapped.mp4")])
    assert swapped == {0, 1}
    assert psnr_db(read_all(tmp_path / "whole.mp4"), read_all(tmp_path / "swapped.mp4")) > 30
