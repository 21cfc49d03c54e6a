"""`reelmill bench --proof` at toy sizes. Its figures are not judged here."""

import subprocess
import sys

import pytest

from pipeline_lib.cli.bench import PROOF_PARTS
from pipeline_lib.fileio import read_json
from tests import simulated_gpu

# As on a machine that has only what the proof needs.
WITHOUT_DVC = "import sys; sys.modules['dvc'] = None; from pipeline_lib.cli.main import main; main()"
# A process with a simulated GPU can be forked, which saves each part its imports.
FORKING = """
import multiprocessing
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["pipeline_lib.bench.proof.parts", "pipeline_lib.parallel.preload"])
multiprocessing.get_context = lambda method: context
"""
ONE_OF_EACH_KIND = ("checks", "wan-1.3b", "step", "vae", "loop", "extract")


def prove(folder, *options):
    script = FORKING + WITHOUT_DVC if simulated_gpu.is_wanted() else WITHOUT_DVC
    command = [sys.executable, "-c", script, "bench", "--proof", folder, *options]
    done = subprocess.run(command, capture_output=True, text=True)
    logs = "\n".join(log.read_text() for log in folder.glob("*.log"))
    assert done.returncode == 0, done.stdout + done.stderr + logs
    return read_json(folder / "proof.json")["parts"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "chosen",
    [
        pytest.param(ONE_OF_EACH_KIND, id="one of each kind"),
        pytest.param((), id="all", marks=pytest.mark.exhaustive),
    ],
)
def test_the_parts_are_rehearsed_and_no_figure_is_passed_off_as_measured(tmp_path, chosen):
    parts = prove(tmp_path, "--small", *(f"--part={name}" for name in chosen))
    assert {name: part["outcome"] for name, part in parts.items()} == dict.fromkeys(chosen or PROOF_PARTS, "done")
    assert len(parts["checks"]["checks"]) == 12
    for preset in parts.keys() & {"wan-1.3b", "wan-14b"}:
        extract, train = parts[preset]["stages"]
        assert min(extract["peak_gib"], train["peak_gib"]) > 0
        assert not train["compiling_failed"]
    assert [each["path"] for each in parts["vae"]["timings"]] == ["stock", "tuned", "tuned, compiled"]
    assert all(each["error"] < 0.1 for part in parts.values() for each in part.get("timings", ()))
    assert (tmp_path / "results.md").read_text().count("| not yet |") == 13


@pytest.mark.real_gpu
def test_the_checks_pass_with_attention_at_its_real_length(tmp_path):
    checks = prove(tmp_path, "--part", "checks")["checks"]
    assert not checks["is_rehearsal"]
    assert [each["name"] for each in checks["checks"] if each["fault"]] == []
