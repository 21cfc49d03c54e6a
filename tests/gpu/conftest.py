import multiprocessing
from types import SimpleNamespace

import pytest

from pipeline_lib.models.optimizations import attention_backends
from tests import simulated_gpu


@pytest.fixture(autouse=True)
def findings():
    """On the simulated GPU, every test also shows that no streams race."""
    if not simulated_gpu.is_wanted():
        yield None
        return
    from tests.simulated_gpu.streams import Findings

    found = Findings()
    yield found
    assert found.races == []


@pytest.fixture(autouse=True)
def small_attention_trials(monkeypatch):
    """A batch that keeps a real GPU busy takes the simulated one half a minute."""
    if simulated_gpu.is_wanted():
        monkeypatch.setattr(attention_backends, "_CLASSES", dict.fromkeys(attention_backends._CLASSES, 1))


@pytest.fixture
def tolerance():
    """Between two runs that do the same. A real GPU's attention gives other bits each time."""
    return 0.0 if simulated_gpu.is_wanted() else 5e-3


@pytest.fixture
def quick_launches(monkeypatch):
    """Ranks on GPUs are spawned, and each then imports for seconds. Those of the simulated GPU can be forked."""
    if simulated_gpu.is_wanted():
        forking = SimpleNamespace(**vars(multiprocessing))
        forking.get_context = lambda method: multiprocessing.get_context("forkserver")
        monkeypatch.setattr("pipeline_lib.parallel.launcher.multiprocessing", forking)
