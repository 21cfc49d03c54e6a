"""The demo, with the params that ship."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import av
import numpy as np
import pytest

from pipeline_lib.dataset import demo
from pipeline_lib.evaluation.demo_scores import continues_image
from pipeline_lib.inference.prompts import ConditioningClip, VideoRequest
from pipeline_lib.media.write import write_mp4
from pipeline_lib.utils.hashing import file_sha256
from pipeline_lib.window import Window
from tests.support.projects import REPOSITORY, Workspace


@pytest.fixture
def installed(tmp_path):
    """The wheel in an environment of its own. Its dependencies are this one's, since installing them takes minutes."""
    python, wheels = tmp_path / "env/bin/python", tmp_path / "wheels"
    venv.create(tmp_path / "env", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", wheels, REPOSITORY], check=True)
    subprocess.run([*pip, "--python", python, "install", "--no-deps", "--no-index", *wheels.glob("*.whl")], check=True)
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(f"{sysconfig.get_path('purelib')}\nimport bare\n")
    shutil.copyfile(REPOSITORY / "tests/support/bare.py", packages / "bare.py")
    return python.parent


def test_the_demo_learns_colour_direction_and_shape_from_the_wheel_with_nothing_that_only_linux_has(
    installed, tmp_path
):
    def run(*command, cwd):
        path = os.pathsep.join([str(installed), os.environ["PATH"]])
        own = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"PATH": path}
        done = subprocess.run(command, cwd=cwd, env=own, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert done.returncode == 0, done.stdout
        return done.stdout

    assert run("python", "-c", "import pipeline_lib; print(pipeline_lib.__file__)", cwd=tmp_path).startswith(
        str(tmp_path)
    )
    run("reelmill", "init", "project", cwd=tmp_path)
    workspace = Workspace.at(tmp_path / "project")
    assert (workspace.root / "params.yaml").read_bytes() == (REPOSITORY / "params.yaml").read_bytes()
    said = run("python", "-m", "dvc", "repro", cwd=workspace.root)
    assert "outputs/report.html" in said
    assert "warn" not in said.lower()

    right = []
    for entry in workspace.json("outputs/eval/summary.json")["samples"]:
        with av.open(str(workspace.root / "outputs/eval" / entry["mp4"])) as container:
            frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
        right.append([seen in entry["prompt"].split() for seen in (*demo.judge(frames), demo.judge_shape(frames))])
    assert len(right) == 32
    assert (np.mean(right, axis=0) >= 0.9).all()
    metrics = workspace.json("outputs/metrics.json")
    assert metrics["val_loss"] < metrics["base_loss"] / 4
    assert (metrics["clips"], metrics["dropped"]) == (304, 0)
    assert metrics["psnr"] > 25
    assert "likeness" not in metrics and not (workspace.root / "models.lock").exists()


def test_the_footage_has_the_same_bytes_whatever_was_in_memory(tmp_path):
    script = "import sys, pathlib, pipeline_lib.dataset.demo as d; d.ensure_demo(*map(pathlib.Path, sys.argv[1:]))"
    written = []
    for filling in ("1", "77"):
        command = [sys.executable, "-c", script, tmp_path / filling, tmp_path / "lock"]
        subprocess.run(command, env=os.environ | {"MALLOC_PERTURB_": filling}, check=True)
        written.append({(path.name, file_sha256(path)) for path in (tmp_path / filling).iterdir()})
    assert len(written[0]) == len(written[0] & written[1]) == 608


def test_a_continuation_is_judged_by_its_place_and_colour_against_the_real_clip(tmp_path):
    real = demo.draw("red", "circle", "left", (64, 64), np.random.default_rng(0))
    write_mp4(tmp_path / "real.mp4", real, 8)
    clip = ConditioningClip("demo", "real.mp4", Window("seconds", 0, 1 / 8, 9, 64, 64), "", "", 1, held_out=True)
    requests = []
    for number, later in enumerate([real, real[..., ::-1], real[::-1], real[[0] * 9], 0 * real]):
        requests.append(VideoRequest.on(clip, "", 0, str(number), "image_head", "none"))
        write_mp4(tmp_path / requests[-1].files["mp4"], np.concatenate([real[:1], later[1:]]), 8)
    assert continues_image(requests, tmp_path, tmp_path) == {"clips": 5, "place": 0.4, "colour": 0.6}
