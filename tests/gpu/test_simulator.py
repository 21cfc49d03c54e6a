"""The simulated GPU finds what the other tests count on it to find."""

import pytest
import torch

from tests.simulated_gpu.allocator import MIB, CachingAllocator, OutOfMemory
from tests.simulated_gpu.dry_run import card_of

pytestmark = pytest.mark.simulated


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_it_refuses_tensors_on_two_devices(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device=other)


@pytest.mark.parametrize("waits", [False, True])
def test_it_finds_a_stream_that_reads_too_early(findings, waits):
    values, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.sum()
    torch.cuda.synchronize()
    assert bool(findings.races) != waits
    findings.clear()


@pytest.mark.parametrize("records", [False, True])
def test_it_finds_memory_that_is_used_again_while_a_stream_reads_it(findings, records):
    values, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.sum()
    if records:
        values.record_stream(side)
    del values
    torch.ones(4, device="cuda")
    torch.cuda.synchronize()
    assert bool(findings.races) != records
    findings.clear()


def test_a_copy_to_the_host_is_there_only_after_a_wait():
    copy = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    assert copy.isnan().all()
    torch.cuda.synchronize()
    assert copy.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("action", "waits"),
    [
        (lambda values: values.sum().item(), 1),
        (lambda values: values.cpu(), 1),
        (lambda values: values[values > 0], 1),
        (lambda values: torch.ones(4).to("cuda"), 1),
        (lambda values: torch.ones(4).pin_memory().to("cuda", non_blocking=True) + values, 0),
    ],
)
def test_it_counts_the_waits_of_the_host(findings, action, waits):
    action(torch.ones(4, device="cuda"))
    assert sum(map(len, findings.waits)) == waits


def test_it_runs_out_of_memory():
    with card_of(1), pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**30, dtype=torch.uint8, device="cuda")


def test_fixed_segments_fragment_where_expandable_ones_do_not():
    # A small block stays in a segment that was made for a large one.
    trace = [("a", 600 * MIB), ("a", -600 * MIB), ("b", 100 * MIB), ("c", 700 * MIB)]
    CachingAllocator(1000 * MIB, expandable=True).replay(trace)
    with pytest.raises(OutOfMemory):
        CachingAllocator(1000 * MIB, expandable=False).replay(trace)
    with pytest.raises(OutOfMemory):
        CachingAllocator(790 * MIB, expandable=True).replay(trace)
