"""How `reelmill bench --proof` runs its parts and reports them. tests/gpu rehearses the parts themselves."""

import os
import time

import pytest

from pipeline_lib.bench.proof import run
from pipeline_lib.bench.proof.rows import results_page
from pipeline_lib.cli.main import main
from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import read_json
from tests.support.projects import REPOSITORY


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


def test_a_part_is_stopped_at_its_limit_and_those_left_over_can_be_added_later(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run, "ALL_SECONDS", 1)
    monkeypatch.setattr(run, "_LEAST_SECONDS", 0.1)
    for parts in (["wan-1.3b", "vae"], ["wan-14b"]):
        with pytest.raises(ReelmillError, match="1 part of the proof"):
            run.run_proof(tmp_path, parts, None, True, never_ready)
    outcomes = {name: part["outcome"] for name, part in read_json(tmp_path / "proof.json")["parts"].items()}
    assert outcomes == {"vae": "not run"} | dict.fromkeys(["wan-1.3b", "wan-14b"], "stopped at its time limit")
    assert "Add it with --part vae" in capsys.readouterr().out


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
    timings = [{"work": "a clip", "path": path, "speedup": each, "mfu": 0.4} for path, each in paths.items()]
    page = results_page({"vae": {"outcome": "done", "is_rehearsal": is_rehearsal, "timings": timings}}, details=False)
    assert f"| Wan 2.1 VAE | 2.5× | {cell} |" in page


def test_the_docs_have_its_rows():
    docs = (REPOSITORY / "docs/performance.md").read_text()
    for row in results_page({}, details=False).splitlines():
        assert row.removesuffix("not yet |") in docs
