"""What training will see in its first epoch, and how long ranks would wait for each other."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from pipeline_lib.config.phases import Phase
from pipeline_lib.sampling.steps import CostOfShape, Position, Step, StepStream
from pipeline_lib.tables import Rows

_WORLD_SIZES = (1, 2, 4, 8, 16, 64)
_SIMULATED_BATCHES = 20_000
_SIMULATED_STEPS = 200


def bucket_statistics(
    rows: Rows,
    tokens: Callable[[int, int, int], int],
    cost: CostOfShape,
    batches_per_step: int,
    seed: int,
    phases: Sequence[Phase] = (),
) -> dict[str, Any]:
    """The content of outputs/buckets.json: the first epoch's samples, batches and tokens in each bucket.

    Of several phases, that is the first one's epoch, and `phases` has that of each.
    """
    stream = StepStream(rows, cost, seed)
    if not phases:
        return _of_an_epoch(stream, rows, tokens, batches_per_step)
    epochs = [_of_an_epoch(stream.of(phase), rows, tokens, batches_per_step) for phase in phases]
    named = [{"name": phase.name} | epoch for phase, epoch in zip(phases, epochs, strict=True)]
    return epochs[0] | ({"phases": named} if len(phases) > 1 else {})


def _of_an_epoch(
    stream: StepStream, rows: Rows, tokens: Callable[[int, int, int], int], batches_per_step: int
) -> dict[str, Any]:
    batches = stream.epochs.batches(0)
    table = stream.buckets
    assigned = stream.epochs.buckets[batches.rows]
    table = table.assign(
        bucket=[f"{row.resolution}px × {row.frames}f, {row.aspect}" for row in table.itertuples()],
        shape=[f"{row.height}×{row.width}×{row.frames}" for row in table.itertuples()],
        tokens_per_sample=[tokens(row.frames, row.height, row.width) for row in table.itertuples()],
        samples=np.bincount(assigned, minlength=len(table)),
        batches=np.bincount(batches.buckets, minlength=len(table)),
        cropped=np.bincount(assigned, rows["crop_loss"].to_numpy()[batches.rows], len(table)),
    )
    table["tokens"] = table["tokens_per_sample"] * table["samples"]

    def summed(by: list[str]) -> list[dict[str, Any]]:
        sums = table.groupby(by, sort=False)[["samples", "batches", "tokens", "cropped"]].sum().reset_index()
        sums["crop_loss"] = (sums.pop("cropped") / sums["samples"].clip(lower=1)).round(4)
        return list(sums.to_dict("records"))

    return {
        "samples": len(batches.rows),
        "batches": len(batches),
        "steps_per_epoch": round(len(batches) / batches_per_step, 2),
        "tokens": int(table["tokens"].sum()),
        "crop_loss": round(float(table["cropped"].sum()) / len(batches.rows), 4),
        "by_bucket": summed(["bucket", "shape", "batch_size", "tokens_per_sample"]),
        "by_shape": summed(["shape"]),
        "by_aspect": summed(["aspect"]),
        "by_source": stream.count_by_source(batches.rows),
        "waiting": [_waiting(stream, world_size, batches_per_step) for world_size in _WORLD_SIZES],
    }


def _waiting(stream: StepStream, world_size: int, batches_per_step: int) -> dict[str, Any]:
    per_step = max(batches_per_step, world_size)  # Fewer would be refused.
    wanted = max(_SIMULATED_STEPS // world_size, min(_SIMULATED_BATCHES, len(stream.epochs.ids)) // per_step)
    steps = islice(stream.steps(per_step, Position()), max(wanted, 8))
    share = waiting_share(passes_of(steps, world_size))
    return {"world_size": world_size, "batches_per_step": per_step, "share": round(share, 4)}


def passes_of(steps: Iterable[Step], ranks: int) -> np.ndarray:
    """[passes, ranks]: the cost of what each rank runs at the same time, and 0 where it has nothing."""
    passes = []
    for step in steps:
        shares = step.shares(ranks)
        for turn in range(max(map(len, shares))):
            passes.append([share[turn].cost if turn < len(share) else 0.0 for share in shares])
    return np.array(passes)


def waiting_share(passes: np.ndarray) -> float:
    """The idle share of GPU time if ranks synchronise after every pass, as in ZeRO-2 and FSDP2. Others idle no more."""
    return float(1 - passes.mean(1).sum() / passes.max(1).sum())
