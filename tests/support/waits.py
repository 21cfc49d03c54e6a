"""Where the host may wait for the simulated GPU during training."""

STEP_WAIT = "parallel/readback.py:Readback.wait"
WARM_UP_WAIT = "parallel/worker.py:Worker._warm_up"
CHECKPOINT_WAITS = {
    "parallel/readback.py:HostCopies.wait",  # in the thread that writes it
    "training/optimizers/prodigy.py:Prodigy.scalars",
}


def assert_one_wait_a_step(findings, ranks, steps):
    """From the end of the first step, which sets things up, to the end of the last."""
    if findings is None:
        return
    by_rank = [[place for place, _ in waits] for waits in findings.waits]
    by_rank = [places for places in by_rank if STEP_WAIT in places]
    assert len(by_rank) == ranks
    for places in by_rank:
        ends = [number for number, place in enumerate(places) if place == STEP_WAIT]
        in_loop = places[ends[0] : ends[-1] + 1]
        assert [place for place in in_loop if place not in CHECKPOINT_WAITS] == [STEP_WAIT] * steps
