"""The tuned training step against stock diffusers."""

import copy
import os
import socket
import subprocess
import sys

import pytest
import torch
from functorch.compile import nop
from peft import LoraConfig
from torch._dynamo.backends.common import aot_autograd
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline_lib.bench.step import bench_step
from pipeline_lib.bench.timing import Setting
from pipeline_lib.config.schema import Lora
from pipeline_lib.memory.plan import MemoryPlan
from pipeline_lib.models.optimizations.compile import Compiler
from pipeline_lib.models.optimizations.policy import should_compile
from pipeline_lib.models.precision import CPU
from pipeline_lib.models.wan.model import WanDenoiser
from pipeline_lib.training.data import BatchReader
from pipeline_lib.training.trainer import Trainer
from tests.support.cases import narrow_case
from tests.support.tiny_wan import real_spec, tiny_transformer
from tests.support.training import EVERY_MASK, LORA, stock_arguments, wan_inputs


def model_pair(lora):
    stock = tiny_transformer()
    ours = WanDenoiser.for_training(copy.deepcopy(stock), CPU, torch.float32, lora)
    if lora:
        stock.add_adapter(LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.targets))
        for parameter in ours.trainable().values():
            torch.nn.init.normal_(parameter, std=0.1)
        stock.load_state_dict(ours.transformer.state_dict())
    return ours, stock


def inputs_of(batch, *shape):
    return wan_inputs(torch.randn(batch, 16, *shape), 1000 * torch.rand(batch), torch.randn(batch, 20, 16))


def assert_gradients_match(ours, stock, shape):
    inputs = inputs_of(*shape)
    mine = torch.autograd.grad(ours(inputs)["video"].square().mean(), list(ours.trainable().values()))
    trainable = [each for each in stock.parameters() if each.requires_grad]
    theirs = torch.autograd.grad(stock(*stock_arguments(inputs)).sample.square().mean(), trainable)
    largest = max(each.abs().max() for each in theirs)
    assert largest > 0
    assert_close(mine, theirs, atol=1e-4 * min(1, float(largest)), rtol=0)


def test_with_real_kernels_thirty_shapes_compile_twice_and_match_stock(graphs, capsys):
    ours, stock = model_pair(Lora(rank=4, alpha=6))
    ours.optimize(compiled=True, checkpointed=True)
    sizes = [(frames, *size) for frames in (3, 1, 2, 5, 9) for size in ((4, 6), (8, 8), (6, 10))]
    for shape in [(batch, *size) for number, size in enumerate(sizes) for batch in (1, 2 + number % 3)]:
        assert_gradients_match(ours, stock, shape)
    assert graphs() == 2
    assert "failed" not in capsys.readouterr().out


@pytest.mark.parametrize(("compiled", "checkpointed"), [(True, True), (True, False), (False, True)])
def test_full_gradients_match_stock(traced, capsys, compiled, checkpointed):
    ours, stock = model_pair(None)
    ours.optimize(compiled=compiled, checkpointed=checkpointed)
    assert_gradients_match(ours, stock, (2, 3, 4, 6))
    assert traced() == compiled
    assert "failed" not in capsys.readouterr().out


@pytest.mark.parametrize(("compiled", "recomputed"), [(True, 0), (False, 4)])
def test_the_tuned_step_never_computes_attention_twice(traced, compiled, recomputed):
    ours, _ = model_pair(Lora(rank=4, alpha=6))
    ours.optimize(compiled=compiled, checkpointed=True)
    loss = ours(inputs_of(1, 3, 4, 6))["video"].sum()
    with torch.profiler.profile() as profile:
        loss.backward()
    names = [event.name for event in profile.events()]
    assert names.count("aten::_scaled_dot_product_flash_attention_for_cpu_backward") == 4
    assert names.count("aten::_scaled_dot_product_flash_attention_for_cpu") == recomputed


def test_without_a_compiler_it_says_so_once_and_runs_eagerly(graphs, capsys):
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "fx_graph_cache": False}):
        function = Compiler("a test")(lambda x: x.sin() + 17)
        results = [function(torch.zeros(size)) for size in (3, 4)]
    assert [each.tolist() for each in results] == [[17] * 3, [17] * 4]
    said = capsys.readouterr().out
    assert said.count("Compiling a test failed") == 1
    assert "no-such-compiler" in said


def test_a_backward_graph_that_fails_to_compile_runs_eagerly_too(graphs, capsys):
    def fail(*arguments):
        raise RuntimeError("no kernel")

    x = torch.zeros(3, requires_grad=True)
    with torch.compiler.set_stance(force_backend=aot_autograd(fw_compiler=nop, bw_compiler=fail)):
        Compiler("a test")(lambda x: x.sin())(x).sum().backward()
    assert (x.grad.tolist(), capsys.readouterr().out.count("Compiling a test failed")) == ([1, 1, 1], 1)


@pytest.mark.parametrize("failing", ["every function", "the blocks"])
def test_a_run_whose_compiling_fails_plans_its_memory_for_eager_blocks(bench, graphs, failing, monkeypatch, capsys):
    def backend(graph, inputs):
        if failing == "every function" or len(inputs) > 1:
            raise RuntimeError("no kernel")
        return graph

    plans, checkpointing = [], MemoryPlan.checkpointing
    monkeypatch.setattr(
        MemoryPlan,
        "checkpointing",
        lambda self, *rest: plans.append(self.footprint.compiled) or checkpointing(self, *rest),
    )
    with torch.compiler.set_stance(force_backend=backend):
        bench.train(LORA | {"runtime.tuned": True})
    # A machine that can compile nothing is found before any pass is planned.
    assert (plans[0], plans[-1]) == (failing == "the blocks", False)
    assert capsys.readouterr().out.count("slower: no kernel") == 1


def test_each_host_has_a_triton_cache_of_its_own_unless_the_user_names_one(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if "TRITON" not in name})
    caches = []
    for host in ("head", "node"):  # The second has the first one's environment, as a node that it started does.
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        Compiler("a test")(torch.sin)
        caches.append(os.environ["TRITON_CACHE_DIR"])
    assert len(set(caches)) == 2
    os.environ["TRITON_CACHE_DIR"] = str(tmp_path)
    Compiler("a test")(torch.sin)
    assert os.environ["TRITON_CACHE_DIR"] == str(tmp_path)


def test_colossalai_leaves_torch_the_meta_kernels_that_compiling_traces_with():
    script = (
        "import torch, torch._dynamo; dump = lambda: torch._C._dispatch_dump('aten::convolution'); before = dump();"
        "import pipeline_lib.parallel.plugins.colossal; assert dump() == before"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_compiled_code_is_found_again_by_the_next_run(tmp_path):
    script = (
        "import torch; from pipeline_lib.models.optimizations.compile import Compiler;"
        "Compiler('a test')(lambda x: x @ x)(torch.eye(3));"
        "print(torch._dynamo.utils.counters['inductor']['fxgraph_cache_hit'])"
    )
    environment = {name: value for name, value in os.environ.items() if name != "TORCHINDUCTOR_CACHE_DIR"}
    hits = []
    for boot in ("first", "second"):
        (tmp_path / boot).mkdir()
        own = environment | {"XDG_CACHE_HOME": str(tmp_path), "TMPDIR": str(tmp_path / boot)}
        hits.append(int(subprocess.run([sys.executable, "-c", script], env=own, capture_output=True).stdout))
    assert hits == [0, 1]


def test_compiling_switches_on_for_a_real_job_and_not_for_a_small_one():
    step = real_spec().flops(17, 480, 832)
    assert should_compile("auto", 1000 * step, "cuda")
    assert not should_compile("auto", 20 * step, "cuda")


@pytest.mark.parametrize("part", ["step", "step-cogvideox", "step-ltx"])
def test_in_bf16_gradients_are_as_close_to_fp32_as_those_of_stock(part):
    stock, *ours = bench_step(narrow_case(part), Setting(CPU, torch.bfloat16, 1), compiled=False)
    # The margin is for the CPU's own bf16 kernels: on one without bf16 instructions, Wan's ratio is 1.023.
    assert all(0 < each.error_fp32 <= 1.05 * stock.error_fp32 for each in ours)


def test_the_loader_takes_one_thread_and_leaves_the_model_its_own(bench, monkeypatch):
    seen, read = set(), BatchReader.read
    monkeypatch.setattr(BatchReader, "read", lambda *given: seen.add(torch.get_num_threads()) or read(*given))
    torch.set_num_threads(2)
    try:
        list(bench.steps({}, 2))
        assert (seen, torch.get_num_threads()) == ({1}, 2)
    finally:
        torch.set_num_threads(1)


class Waits(TorchDispatchMode):
    """The operations for which a GPU's host would wait."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        by_mask = "index" in function.__name__ and any(
            getattr(each, "dtype", None) == torch.bool
            for index in arguments[1:2]
            if isinstance(index, list)
            for each in index
        )
        if by_mask or {torch.Tag.data_dependent_output} & set(function.tags) or "nonzero" in function.__name__:
            self.seen.append(function.__name__)
        return function(*arguments, **(options or {}))


@pytest.mark.parametrize("name", ["wan2.1-i2v", "cog-1.5-i2v", "ltx-2.3"])
def test_no_pass_and_no_update_reads_a_value_back(benches, name, monkeypatch):
    def watched(function):
        def run(*arguments, **options):
            with waits:
                calls.append(function.__name__)
                return function(*arguments, **options)

        return run

    waits, calls = Waits(), []
    monkeypatch.setattr(Trainer, "accumulate_gradients", watched(Trainer.accumulate_gradients))
    monkeypatch.setattr(Trainer, "update", watched(Trainer.update))
    benches(name, EVERY_MASK).train(LORA)
    assert (len(calls), waits.seen) == (6, [])
    with waits:
        float(torch.ones(2).sum())
    assert waits.seen
