"""What Reelmill says of a GPU, a driver or an install that cannot work. No GPU is needed."""

import os
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from pipeline_lib.cli.main import main
from pipeline_lib.errors import ReelmillError
from pipeline_lib.parallel.devices import OutOfGpuMemory, check_kernels, claim_devices, explaining_memory
from pipeline_lib.utils.environment import use_expandable_segments

CUDA_13_KERNELS = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def old_driver(monkeypatch):
    """As torch's build for CUDA 13 behaves on a driver for CUDA 12."""

    def is_available():
        warnings.warn("The NVIDIA driver on your system is too old (found version 12040). Please…", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.version, "cuda", "13.0")


def test_on_an_old_driver_a_stage_says_what_to_update(old_driver):
    with pytest.raises(ReelmillError, match=r"too old .* driver 580 or newer.* CUDA 12\.6"), claim_devices(1, most=1):
        pass


def test_so_does_the_doctor_and_it_does_not_advise_reinstalling(old_driver, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="fault"):
        main(["doctor"])
    said = capsys.readouterr().out
    assert "driver 580 or newer" in said
    assert "new environment" not in said


@pytest.mark.parametrize(
    ("capability", "kernels", "fix"),
    [
        ((8, 9), CUDA_13_KERNELS, None),
        ((13, 0), CUDA_13_KERNELS, None),
        ((7, 0), CUDA_13_KERNELS, "build for CUDA 12.6"),
        ((12, 0), ["sm_50", "sm_90a"], "a newer torch"),
    ],
)
def test_a_card_that_torch_has_no_kernels_for_is_named(capability, kernels, fix, monkeypatch):
    card = SimpleNamespace(name="a card", major=capability[0], minor=capability[1])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: kernels)
    if fix is None:
        assert check_kernels(0) is None
        return
    with pytest.raises(ReelmillError, match=f"no kernels for GPU 0, a card .*{fix}"):
        check_kernels(0)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, "expandable_segments:True"),
        ({"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64"}, "max_split_size_mb:64"),
        ({"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}, None),
    ],
)
def test_segments_are_expandable_unless_the_user_has_set_up_the_allocator(given, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(given))
    monkeypatch.setattr("platform.release", lambda: "6.8.0")
    use_expandable_segments()
    assert os.environ.get("PYTORCH_CUDA_ALLOC_CONF") == expected


def test_when_nccl_runs_out_of_memory_it_is_not_taken_for_another_ranks_failure():
    error = torch.distributed.DistBackendError("NCCL error: unhandled cuda error. Cuda failure 2 'out of memory'")
    with pytest.raises(OutOfGpuMemory, match="the GPU ran out of memory here"), explaining_memory(lambda: "here"):
        raise error


@pytest.mark.slow
@pytest.mark.parametrize(("package", "fix"), [("torchvision", "uninstall torchvision"), ("colossalai", "--no-deps")])
def test_the_doctor_finds_a_package_that_is_there_and_cannot_be_imported(package, fix, tmp_path):
    (tmp_path / package).mkdir()
    (tmp_path / package / "__init__.py").write_text("raise RuntimeError('built for another torch')")
    command = [sys.executable, "-m", "pipeline_lib.cli", "doctor"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "built for another torch" in done.stdout
    assert fix in done.stdout
    assert "Traceback" not in done.stderr
