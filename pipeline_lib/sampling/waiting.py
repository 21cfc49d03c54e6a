"""How long ranks would wait for each other, if time follows cost."""

from collections.abc import Iterable

import numpy as np

from pipeline_lib.sampling.steps import Step


def passes_of(steps: Iterable[Step], ranks: int) -> np.ndarray:
    """[passes, ranks]: the cost of what each rank runs at the same time, and 0 where it has nothing."""
    passes = []
    for step in steps:
        shares = step.shares(ranks)
        for turn in range(max(map(len, shares))):
            passes.append([share[turn].cost if turn < len(share) else 0.0 for share in shares])
    return np.array(passes)


def waiting_share(passes: np.ndarray) -> float:
    """Of all device time, if ranks meet after every pass, as under ZeRO-2 and FSDP2. Other plugins wait no longer."""
    return float(1 - passes.mean(1).sum() / passes.max(1).sum())
