"""The choice among torch's attention back ends."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from pipeline_lib.bench.cases import Size, case_for
from pipeline_lib.bench.step import dummy_inputs, optimized_denoiser
from pipeline_lib.bench.timing import Setting
from pipeline_lib.models.optimizations import attention_backends
from pipeline_lib.models.optimizations.attention_backends import BACKENDS, fastest_backend, time_backends
from pipeline_lib.models.optimizations.policy import CheckpointPolicy
from tests.simulated_gpu import native

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def nothing_chosen_yet(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    attention_backends._chosen.cache_clear()
    yield
    attention_backends._chosen.cache_clear()


@pytest.fixture
def timed(monkeypatch):
    """The back ends that have been timed, where cuDNN's takes half as long as flash attention."""
    seconds = {SDPBackend.FLASH_ATTENTION: 2, SDPBackend.CUDNN_ATTENTION: 1, SDPBackend.EFFICIENT_ATTENTION: 3}
    calls = []
    monkeypatch.setattr(attention_backends, "_seconds", lambda backend, *_: calls.append(backend) or seconds[backend])
    return calls


def test_some_fused_back_end_gives_the_right_numbers():
    assert time_backends(GPU, torch.float16, head_dim=64, tokens=250)


@pytest.mark.simulated
def test_the_fastest_is_timed_once_for_a_class_of_shapes_and_later_runs_take_it(timed, tmp_path):
    assert fastest_backend(GPU, torch.bfloat16, 16, tokens=20) == "cudnn"
    first = len(timed)
    attention_backends._chosen.cache_clear()  # as in a new process
    assert fastest_backend(GPU, torch.bfloat16, 16, tokens=55) == "cudnn"
    assert len(timed) == first

    [kept] = tmp_path.rglob("*.json")
    kept.write_text("[damaged")
    attention_backends._chosen.cache_clear()
    assert fastest_backend(GPU, torch.bfloat16, 16, tokens=55) == "cudnn"
    assert fastest_backend(GPU, torch.bfloat16, 16, tokens=100) == "cudnn"
    assert len(timed) == 3 * first


@pytest.mark.simulated
@pytest.mark.parametrize("result", range(4), ids=["output", "query", "key", "value"])
@pytest.mark.parametrize("factor", [torch.nan, 1.1, None], ids=["not finite", "wrong", "no kernel"])
def test_a_faster_one_that_is_wrong_is_not_taken(timed, monkeypatch, result, factor):
    attend = attention_backends._attend

    def faulty(backend, *tensors):
        found = list(attend(backend, *tensors))
        if backend == SDPBackend.CUDNN_ATTENTION:
            if factor is None:
                raise RuntimeError("No available kernel.")
            found[result] = found[result] * factor
        return found

    monkeypatch.setattr(attention_backends, "_attend", faulty)
    assert fastest_backend(GPU, torch.bfloat16, 16, tokens=20) == "flash"


@pytest.mark.simulated
@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("compiled", [False, True])
def test_the_choice_holds_in_the_backward_pass_and_when_a_block_is_computed_again(name, compiled, graphs, monkeypatch):
    monkeypatch.setattr("pipeline_lib.models.denoiser.fastest_backend", lambda *arguments: name)
    case = case_for("step", Size.TINY)
    denoiser = optimized_denoiser(case, Setting(GPU, torch.bfloat16, 1), compiled)
    denoiser.checkpointing = CheckpointPolicy()
    inputs = dummy_inputs(case.spec, case.shapes[0], GPU)[0]
    denoiser(inputs)["video"].sum().backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        denoiser(inputs)["video"].sum().backward()
    kernels = {event.name for event in profile.events() if event.name.startswith("aten::_scaled_dot_product")}
    assert {each for each in kernels if "for_cpu" not in each} == {
        f"aten::_scaled_dot_product_{name}_attention",
        f"aten::_scaled_dot_product_{name}_attention_backward",
    }
    assert graphs() == compiled


@pytest.mark.simulated
def test_a_choice_from_the_cache_holds_in_a_process_whose_first_attention_puts_cudnn_first(monkeypatch):
    monkeypatch.setattr(attention_backends, "time_backends", lambda *arguments: {"flash": 1.0})
    case = case_for("step", Size.TINY)
    denoiser = optimized_denoiser(case, Setting(GPU, torch.bfloat16, 1), compiled=False)
    denoiser.checkpointing = CheckpointPolicy()
    inputs = dummy_inputs(case.spec, case.shapes[0], GPU)[0]
    native.library().put_cudnn_first_at_next_attention()
    with sdpa_kernel([*BACKENDS.values(), SDPBackend.MATH], set_priority=True):  # which puts the order back
        denoiser(inputs)["video"].sum().backward()  # Its checkpoints refuse a second pass with other kernels.
    assert all(each.grad.isfinite().all() for each in denoiser.trainable().values())
