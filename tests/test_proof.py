"""How `reelmill bench --proof` runs its parts and reports them. tests/gpu rehearses the parts themselves."""

import os
import time

import pytest

from pipeline_lib.bench.proof import run
from pipeline_lib.bench.proof.rows import results_page, wrong_paths
from pipeline_lib.cli.main import main
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import read_json, write_json
from tests.support.projects import REPOSITORY

TIMING = {"work": "a clip", "mfu": 0.4, "error": 0.02, "error_fp32": 0.01}


def no_template(preset, source):
    """In the place of a preset's files: one part fails, and the other dies."""
    if preset == "wan-14b":
        os._exit(3)
    raise ValueError("no template")


def never_ready(preset, source):
    time.sleep(600)


@pytest.mark.slow
def test_a_part_that_fails_or_dies_does_not_stop_the_rest(tmp_path):
    with pytest.raises(ReelmillError, match=r"2 parts of the proof did not end well.*wan-1\.3b\.log"):
        run.run_proof(tmp_path, ["wan-1.3b", "wan-14b", "vae-image"], None, True, no_template)
    outcomes = [part["outcome"] for part in read_json(tmp_path / "proof.json")["parts"].values()]
    assert outcomes == ["failed: no template", "failed: it ended with status 3", "done"]
    assert "ValueError: no template" in (tmp_path / "wan-1.3b.log").read_text()


def outcomes_in(folder):
    return {name: part["outcome"] for name, part in read_json(folder / "proof.json")["parts"].items()}


def test_a_part_is_stopped_at_its_limit_and_those_left_over_are_no_failure(tmp_path, monkeypatch, capsys):
    write_json(tmp_path / "proof.json", {"parts": {"wan-14b": {"outcome": "done", "is_rehearsal": True}}})
    monkeypatch.setattr(run, "_LEAST_SECONDS", 0.1)
    monkeypatch.setattr(run, "ALL_SECONDS", 1)
    run.run_proof(tmp_path, ["wan-14b", "vae"], None, True, never_ready)
    assert "run this again with --part wan-14b --part vae" in capsys.readouterr().out

    monkeypatch.setattr(run, "PART_SECONDS", 0.5)
    with pytest.raises(ReelmillError, match="1 part of the proof"):
        run.run_proof(tmp_path, ["wan-1.3b"], None, True, never_ready)
    assert outcomes_in(tmp_path) == {"wan-14b": "done", "vae": "not run", "wan-1.3b": "stopped at its time limit"}


def test_a_rehearsal_does_not_replace_measurements(tmp_path):
    write_json(tmp_path / "proof.json", {"parts": {"vae": {"outcome": "done", "is_rehearsal": False}}})
    with pytest.raises(SystemExit, match="holds measurements, and this is a rehearsal"):
        main(["bench", "--proof", str(tmp_path), "--small"])
    assert outcomes_in(tmp_path) == {"vae": "done"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--proof", "mine.txt"], "is a file"),
        (["--proof", "."], "holds other files"),
        (["--proof", "new", "--part", "scale"], "the proof has no --part scale"),
        (["--proof", "new", "--json", "a.json"], "Leave out --json"),
        (["--part", "checks"], "Add --proof DIR"),
    ],
)
def test_a_wrong_command_says_so_and_writes_nothing(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.txt").write_text("mine")
    with pytest.raises(SystemExit, match=message):
        main(["bench", *options])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("speedup", "is_rehearsal", "cell"),
    [(3, False, "3.00× (tuned), MFU 40%"), (2, False, "2.00× (tuned), MFU 40%: missed"), (3, True, "not yet")],
)
def test_a_row_has_the_best_path_says_when_it_misses_and_ignores_a_rehearsal(speedup, is_rehearsal, cell):
    paths = {"stock": 1, "tuned": speedup, "tuned, compiled": 1.5}
    timings = [TIMING | {"path": path, "speedup": each} for path, each in paths.items()]
    page = results_page({"vae": {"outcome": "done", "is_rehearsal": is_rehearsal, "timings": timings}}, details=False)
    assert f"| Wan 2.1 VAE | 2.5× | {cell} |" in page


@pytest.mark.parametrize(
    ("stock_error", "errors"),
    [(0.01, {"error_fp32": 0.05}), (0.01, {"error": None, "error_fp32": None}), (None, {"error": 37.0})],
    ids=["far from fp32", "not finite", "far from stock"],
)
def test_a_path_with_wrong_numbers_meets_no_target(stock_error, errors):
    wrong = TIMING | {"path": "tuned, compiled", "speedup": 5} | errors
    stock = TIMING | {"path": "stock", "speedup": 1, "error_fp32": stock_error}
    timings = [stock, TIMING | {"path": "tuned", "speedup": 2}, wrong]
    assert wrong_paths(timings) == [wrong]
    assert "2.00× (tuned), MFU 40%: missed" in results_page({"vae": {"timings": timings}}, details=False)


def test_the_docs_have_its_rows():
    docs = (REPOSITORY / "docs/performance.md").read_text()
    for row in results_page({}, details=False).splitlines():
        assert row.removesuffix("not yet |") in docs
