import gc
import os
import signal
import tempfile

from tests import simulated_gpu

# Before torch is imported, here and in every child: two test processes share two cores.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["DVC_NO_ANALYTICS"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["WANDB_MODE"] = "offline"
os.environ["SYMPY_CACHE_SIZE"] = "100000"  # Compiling for many shapes is mostly sympy's work.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each stage would compile the library again.
os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="reelmill-tests-")
# Shared by both test processes and their children, and kept for the next run.
os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{tempfile.gettempdir()}/reelmill-tests-compiled-{os.getuid()}"
if simulated_gpu.is_wanted():
    os.environ[simulated_gpu.LOG_VARIABLE] = f"{os.environ['XDG_CACHE_HOME']}/findings.jsonl"
    simulated_gpu.share_with_children()
    simulated_gpu.install()

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
gc.set_threshold(50_000)  # as in a stage
# A shell's background job ignores Ctrl-C, and so would the processes that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Whole files, by what follows `test_`. docs/testing.md describes the tiers.
_QUICK = {
    "audio",
    "bounds",
    "cadence",
    "config",
    "dataset",
    "gpus",
    "lazy_tables",
    "loading",
    "manifests",
    "masks",
    "media",
    "parallel",
    "plan",
    "sampler",
    "store",
    "transitions",
}
# These launch DVC or several ranks in most tests. The longest come first, so that both test processes end together.
_SLOW = (
    "dvc_experiments",
    "ray",
    "dvc_wan",
    "dvc_tasks",
    "demo",
    "plugins",
    "checkpoints",
    "tuned",
    "families",
    "ltx",
    "vace",
    "stopping",
    "cluster",
    "examples",
    "family_plugins",
    "generate",
    "conditioning",
    "users_files",
    "progress",
    "review",
    "bench",
)
_LONGEST = (
    "real_sizes",
    "proof",
    *_SLOW,
    "releases",
    "captions",
    "quality",
    "continue",
    "muon",
    "reuse",
    "optimizers",
    "upkeep",
    "memory",
    "training",
)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    places = {f"test_{name}": place for place, name in enumerate(_LONGEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))
    for item in items:
        name = item.path.stem.removeprefix("test_")
        if item.path.parent.name == "gpu":
            item.add_marker("gpu")
        elif name in _QUICK:
            item.add_marker("quick")
        elif name in _SLOW:
            item.add_marker("slow")


def pytest_runtest_setup(item):
    import torch

    gc.collect()
    gc.freeze()  # Or each collection would go through all that has been imported, for a third of a second.
    gpus, is_simulated = torch.cuda.device_count(), simulated_gpu.is_wanted()
    markers = {marker.name for marker in item.iter_markers()}
    if "gpu" not in markers and gpus:
        pytest.skip("it expects the CPU: set CUDA_VISIBLE_DEVICES to nothing, as `make test` does")
    if "real_gpu" in markers and (is_simulated or not gpus):
        pytest.skip("it needs a real GPU: `make test-gpu`")
    if "simulated" in markers and not is_simulated:
        pytest.skip("it needs the simulated GPU: `make test-simulated`")
    if "gpu" in markers and not gpus:
        pytest.skip("it needs a GPU: `make test-gpu` or `make test-simulated`")
    if "two_gpus" in markers and gpus < 2:
        pytest.skip("it needs two GPUs")


@pytest.fixture
def graphs():
    """How many have been compiled in this test."""
    import torch
    from torch._dynamo.utils import counters

    torch._dynamo.reset()
    counters.clear()
    return lambda: counters["stats"]["unique_graphs"]


@pytest.fixture
def traced(graphs):
    """The same, where graphs are traced and split for the backward pass but get no C++, which takes most time."""
    from tests.support.training import without_kernels

    with without_kernels():
        yield graphs


@pytest.fixture(scope="session")
def tiny_wan(tmp_path_factory):
    """Shared: a test that changes it takes a copy."""
    from tests.support.tiny_wan import save_tiny_wan

    return save_tiny_wan(tmp_path_factory.mktemp("models") / "wan")


@pytest.fixture(scope="session")
def bench(tmp_path_factory, tiny_wan):
    """Shared: a test that changes its latents or texts takes a copy."""
    from tests.support.training import Bench

    return Bench.make(tmp_path_factory.mktemp("training") / "project", tiny_wan)


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    from tests.support.variants import Zoo

    return Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="session")
def benches(tmp_path_factory, zoo):
    """A variant's name and more settings -> its own small bench. Shared, like `bench`."""
    from tests.support.training import Bench

    made = {}

    def bench_of(name, settings=None):
        if (key := repr((name, settings))) not in made:
            made[key] = Bench.of_variant(tmp_path_factory.mktemp(name) / "project", zoo, name, settings or {})
        return made[key]

    return bench_of
