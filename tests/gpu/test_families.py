"""Every family on a GPU, from its footage to a generated video."""

import pytest

from pipeline_lib.cli.main import main
from pipeline_lib.fileio import read_json
from pipeline_lib.media.read import read_all
from pipeline_lib.store.pack import read_index
from tests.releases import FOLDER, PINS, run_case, unpack
from tests.support.training import LORA, assert_same_run
from tests.support.variants import PRETRAINED, SCRATCH

ONE_GPU = {"runtime.processes": 1}
CASES = read_json(FOLDER / "1" / PINS)["cases"]


@pytest.mark.parametrize("name", [*PRETRAINED, *SCRATCH, "scratch"])
def test_it_extracts_trains_resumes_evaluates_exports_and_generates(benches, name, tolerance, tmp_path, capsys):
    bench = benches(name, ONE_GPU | {"train.masks": {"image_head": 0.3, "v2v_tail": 0.2}})
    paths = {read_index(pack)[1]["path"] for pack in bench.root.glob("data/store/latents/*.pack")}
    assert paths == {"stock" if name == "scratch" else "tuned"}

    is_lora = name in PRETRAINED and name not in ("wan2.2-high", "cog-5b")
    settings = (LORA if is_lora else {}) | {"train.steps": 4, "runtime.checkpoint_every": 2}
    unbroken = bench.train(settings)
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


@pytest.mark.parametrize("case", CASES)
def test_in_fp32_it_has_the_losses_that_release_1_had_on_a_cpu(case, tolerance, tmp_path):
    exact = ONE_GPU | {"extract.precision": "fp32", "train.precision": "fp32"}
    found = run_case(unpack("1", tmp_path) / "case", CASES[case]["settings"] | exact)
    assert found.losses == pytest.approx(CASES[case]["losses"], rel=max(1e-4, tolerance))
