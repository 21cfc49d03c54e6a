import json
import math
import os
import subprocess
import sys
from collections import Counter
from functools import partial
from itertools import islice, pairwise, product

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from pipeline_lib.bench.schedule import bench_waiting, made_up_stream
from pipeline_lib.randomness import Draws, Purpose
from pipeline_lib.sampling import BucketBatchSampler
from pipeline_lib.sampling.statistics import bucket_statistics, passes_of, waiting_share
from pipeline_lib.sampling.steps import MicroBatch, Position, Step, StepStream, assign_to_ranks

SIZES, KEEP = [1, 2, 3, 5], [0.5, 0.0, 0.8, 0.3]
samples = st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=3, unique=True), max_size=30)


def items_of(samples):
    return [bucket for each in samples for bucket in each], [7 * n for n, each in enumerate(samples) for _ in each]


def sampler_of(samples, **options):
    buckets, ids = items_of(samples)
    return BucketBatchSampler(buckets, SIZES, sample_ids=ids, keep_probs=KEEP, **options)


@given(samples, st.integers(0, 9), st.booleans(), st.booleans())
def test_an_epoch_has_each_sample_once_in_pure_batches_and_an_exact_length(samples, seed, shuffle, drop_last):
    buckets, ids = items_of(samples)
    sampler = sampler_of(samples, seed=seed, shuffle=shuffle, drop_last=drop_last)
    for _ in range(3):
        length = len(sampler)
        batches = [batch for batch in sampler]  # noqa: C416
        assert len(batches) == length
        assert all(len({buckets[item] for item in batch}) == 1 for batch in batches)
        short = Counter(buckets[batch[0]] for batch in batches if len(batch) != SIZES[buckets[batch[0]]])
        seen = [ids[item] for batch in batches for item in batch]
        assert len(seen) == len(set(seen))
        assert max(short.values(), default=0) <= (not drop_last)
        assert len(samples) - len(seen) <= (sum(SIZES) - len(SIZES) if drop_last else 0)


@given(samples, st.integers(0, 40))
def test_a_resume_goes_on_with_the_next_batch(samples, taken):
    whole, stopped, resumed = (sampler_of(samples) for _ in range(3))
    whole.set_epoch(2)
    stopped.set_epoch(2)
    first, second = list(whole), list(whole)
    taken = min(taken, len(first))
    assert list(islice(stopped, taken)) == first[:taken]
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    expected = first[taken:] or second
    assert len(resumed) == len(expected)
    assert list(resumed) == expected


def test_shuffling_follows_the_seed_and_epoch_and_can_be_turned_off():
    buckets = [0, 1] * 20
    sampler = BucketBatchSampler(buckets, 3)
    first = list(sampler)
    assert first == list(BucketBatchSampler(buckets, 3))
    assert sorted(map(sorted, first)) != sorted(map(sorted, sampler))
    assert first != list(BucketBatchSampler(buckets, 3, seed=1))
    assert list(BucketBatchSampler([0, 1, 0, 0, 1], 2, shuffle=False)) == [[0, 2], [1, 4], [3]]


def test_samples_fall_through_as_often_as_keep_prob_says():
    sampler = sampler_of([[0, 2, 3]] * 4000)
    landed = [sorted(item for batch in sampler for item in batch) for _ in range(2)]
    assert np.bincount(np.array(landed[0]) % 3) / 4000 == pytest.approx([0.5, 0.4, 0.1], abs=0.025)
    assert landed[0] != landed[1]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_it_resumes_in_a_data_loader_that_reads_ahead(workers):
    def loader():
        return DataLoader(range(20), batch_sampler=BucketBatchSampler([0, 1] * 10, [2, 4]), num_workers=workers)

    whole = [batch.tolist() for batch in loader()]
    assert len(whole) == len(loader()) == 8
    stopped, resumed = loader(), loader()
    head = [batch.tolist() for batch in islice(stopped, 6)]
    resumed.batch_sampler.load_state_dict(stopped.batch_sampler.state_dict(consumed=6))
    resumed.batch_sampler.set_epoch(0)
    assert head + [batch.tolist() for batch in resumed] == whole


def test_bad_arguments_and_a_foreign_state_are_refused():
    for arguments, options in [
        (([0, 2], [1, 1]), {}),
        (([0], 0), {}),
        (([0.5], [1]), {}),
        (([0], 1), {"keep_probs": [2]}),
    ]:
        with pytest.raises(ValueError, match="must"):
            BucketBatchSampler(*arguments, **options)
    with pytest.raises(ValueError, match="other data"):
        BucketBatchSampler([0, 0], 1).load_state_dict(BucketBatchSampler([0], 1).state_dict())


def rows_of(samples):
    buckets, ids = map(np.array, items_of(samples))
    columns = {"frames": 1 + 4 * buckets, "batch_size": np.take(SIZES, buckets), "keep_prob": np.take(KEEP, buckets)}
    return pd.DataFrame(columns).assign(sample_id=ids, resolution=32, height=32, width=32, aspect="1:1", crop_loss=0.25)


def volume(frames, height, width):
    return frames * height * width


def plain(steps):
    return [([(batch.epoch, batch.rows.tolist()) for batch in step.batches], step.after) for step in steps]


@given(samples.filter(len), st.integers(1, 6), st.integers(1, 20))
def test_the_stream_covers_each_epoch_and_resumes_from_a_position_alone(samples, per_step, stop):
    rows = rows_of(samples)
    steps = plain(islice(StepStream(rows, volume, 3).steps(per_step, Position()), 40))
    assert all(len(batches) == per_step for batches, _ in steps)
    for epoch in range(steps[-1][1].epoch):
        seen = [row for batches, _ in steps for number, batch in batches for row in batch if number == epoch]
        assert sorted(rows.sample_id.to_numpy()[seen]) == sorted(rows.sample_id.unique())
    assert plain(islice(StepStream(rows, volume, 3).steps(per_step, steps[stop - 1][1]), 40 - stop)) == steps[stop:]


def test_a_steps_batches_are_of_like_cost_and_steps_come_in_no_order_of_cost():
    steps = list(islice(StepStream(rows_of([[0], [3]] * 300), volume, 0).steps(4, Position()), 200))
    costs = [{batch.cost for batch in step.batches} for step in steps]
    assert sum(len(each) > 1 for each in costs) <= 3
    assert np.count_nonzero(np.diff([max(each) for each in costs])) > 20


@given(st.lists(st.floats(1, 100), min_size=1, max_size=12), st.integers(1, 12))
def test_dealing_is_even_to_within_one_batch(costs, world_size):
    [owners] = assign_to_ranks(np.array([costs]), world_size)
    assert np.ptp(np.bincount(owners, minlength=world_size)) <= 1
    assert np.ptp(np.bincount(owners, costs, world_size)) <= max(costs) + 1e-9


def test_waiting_is_counted_at_every_pass():
    step = Step([MicroBatch(0, np.arange(1), cost) for cost in (1, 4, 2, 3)], Position())
    passes = passes_of([step], ranks=2)
    assert passes.tolist() == [[4, 3], [1, 2]]  # Each rank has 5 to do, and yet they wait for each other.
    assert waiting_share(passes) == pytest.approx(1 / 6)


def test_the_simulated_schedule_waits_far_less_than_random_dealing():
    rows = list(bench_waiting(made_up_stream(clips=60_000)))
    assert [(row.ranks, row.batches_each) for row in rows] == list(product((8, 64, 512), (1, 4)))
    assert all(0 < row.scheduled < row.at_random / 3 for row in rows)


def test_statistics_add_up_and_show_the_waiting():
    statistics = bucket_statistics(rows_of([[0]] * 6 + [[2]] * 7), volume, volume, batches_per_step=3, seed=0)
    assert [(row["shape"], row["samples"], row["batches"]) for row in statistics["by_shape"]] == [
        ("32×32×1", 6, 6),
        ("32×32×9", 7, 3),
    ]
    assert statistics["by_aspect"] == [
        {"aspect": "1:1", "samples": 13, "batches": 9, "tokens": 69 * 1024, "crop_loss": 0.25}
    ]
    # Three equal batches on two ranks: one of them waits for half the time.
    even = bucket_statistics(rows_of([[0]] * 6), volume, volume, batches_per_step=3, seed=0)
    assert [row["share"] for row in even["waiting"][:3]] == [0, 0.25, 0]


def test_every_part_of_a_draws_key_matters():
    keys = [
        (0, 0, 0, 0),
        (1, 0, 0, 0),
        (2**32, 0, 0, 0),
        (0, 1, 0, 0),
        (0, 0, 2**63, 0),
        (0, 0, 2**63 + 1, 0),
        (0, 0, 0, 1),
    ]
    values = [Draws(*key).rng(purpose).random(50) for key in keys for purpose in Purpose]
    assert len(np.unique(values)) == np.size(values)


SHAPES = [(1, 8, 8), (5, 8, 8), (9, 4, 6), (17, 8, 12)]


def on_ranks(world_size, make, state=None):
    samplers = [make(num_replicas=world_size, rank=rank) for rank in range(world_size)]
    for sampler in samplers if state else []:
        sampler.load_state_dict(json.loads(json.dumps(state)))
    return samplers


def steps_of(samplers):
    lengths = {len(sampler) for sampler in samplers}
    steps = list(zip(*samplers, strict=True))
    assert lengths == {len(steps)}
    return steps


def items_in(steps):
    return [item for step in steps for batch in step for item in batch]


def test_release_1s_batches_and_state_are_unchanged():
    options = {"sample_ids": [5, 5, 1, 2, 3, 4, 6, 7], "keep_probs": [0.5, 1], "seed": 3}
    sampler = BucketBatchSampler([0, 1, 1, 0, 1, 1, 0, 0], [2, 3], **options)
    state = {"epoch": 2, "offset": 1, "identity": "ed31ef86f6867dfb"}
    sampler.load_state_dict(state)
    assert sampler.state_dict() == state
    assert [list(sampler), list(sampler)] == [[[1], [3, 7], [2, 5, 4]], [[2, 5, 1], [6], [4], [7, 3]]]


@settings(max_examples=200)
@given(samples, st.lists(st.tuples(st.integers(1, 5), st.integers(0, 3)), max_size=3), st.integers(1, 6), st.booleans())
def test_an_epoch_on_changing_ranks_sees_each_sample_and_repeats_only_what_it_must(samples, stops, last, shuffle):
    buckets, ids = items_of(samples)
    make = partial(sampler_of, samples, shuffle=shuffle)
    unseen = set(items_in(steps_of([make()])))
    state = None
    for world_size, taken in [*stops, (last, 0)]:
        steps = steps_of(on_ranks(world_size, make, state))
        for batch in (batch for step in steps for batch in step):
            [bucket] = {buckets[item] for item in batch}
            assert len(batch) <= SIZES[bucket]
        fewest = sum(math.ceil(count / SIZES[each]) for each, count in Counter(buckets[i] for i in unseen).items())
        if not state or state.get("num_replicas", 1) != world_size:
            assert len(steps) == math.ceil(fewest / world_size)
        assert set(items_in(steps)) == unseen
        assert len(items_in(steps)) == max(len(unseen), len(steps) * world_size)

        taken = max(0, min(taken, len(steps) - 1))
        samplers = on_ranks(world_size, make, state)
        head = list(islice(zip(*samplers, strict=True), taken))
        assert len({ids[item] for item in items_in(head)}) == len(items_in(head))
        unseen -= set(items_in(head))
        state = samplers[0].state_dict()
        assert all(sampler.state_dict() == state for sampler in samplers)
        resumed = on_ranks(world_size, make, state)
        assert head + steps_of(resumed) == steps

    unbroken = on_ranks(last, make)
    steps_of(unbroken)
    assert steps_of(resumed) == steps_of(unbroken)  # The next epoch bears no trace of the stops.


@given(st.lists(st.sampled_from(SHAPES), min_size=20, max_size=60), st.integers(1, 4), st.integers(1, 4))
def test_drop_last_gives_full_batches_and_drops_less_than_a_step_of_them(buckets, before, after):
    make = partial(BucketBatchSampler, buckets, 2, drop_last=True)
    samplers = on_ranks(before, make)
    steps = [next(zip(*samplers, strict=True))]
    steps += steps_of(on_ranks(after, make, samplers[0].state_dict()))
    assert {len(batch) for step in steps for batch in step} == {2}
    assert len(set(items_in(steps))) == len(items_in(steps))
    assert 0 <= len(make()) - sum(map(len, steps)) < after


def test_drop_last_starves_no_bucket():
    samplers = on_ranks(2, partial(BucketBatchSampler, [(1,), (9,), (9,)], 1, drop_last=True))
    assert {item for _ in range(10) for item in items_in(steps_of(samplers))} == {0, 1, 2}


@given(st.lists(st.sampled_from(SHAPES), min_size=30, max_size=80), st.integers(2, 4), st.booleans(), st.booleans())
def test_no_two_steps_overlap_in_cost(buckets, world_size, own_costs, shuffle):
    costs = dict(zip(SHAPES, [7, 1, 30, 2], strict=True)) if own_costs else None
    make = partial(BucketBatchSampler, buckets, dict(zip(SHAPES, SIZES, strict=True)), costs=costs, shuffle=shuffle)
    cost = costs.get if costs else math.prod
    steps = steps_of(on_ranks(world_size, make))
    assume(len(items_in(steps)) == len(buckets))
    by_step = sorted(sorted(cost(buckets[batch[0]]) * len(batch) for batch in step) for step in steps)
    assert np.diff(np.ravel(by_step)).min() >= 0


def test_without_costs_a_step_keeps_to_one_bucket_and_steps_are_shuffled():
    buckets = ["wide", "tall", 3, None] * 48
    steps = steps_of(on_ranks(3, partial(BucketBatchSampler, buckets, 2)))
    kinds = [{buckets[item] for item in items_in([step])} for step in steps]
    assert {len(each) for each in kinds} == {1}
    assert sum(one != other for one, other in pairwise(kinds)) > 12
    in_order = steps_of(on_ranks(2, partial(BucketBatchSampler, [0, 1] * 4, 1, shuffle=False)))
    assert in_order == [([0], [2]), ([1], [3]), ([4], [6]), ([5], [7])]


@pytest.mark.parametrize("labels", [SHAPES, ["a", (1, 2), None, 0.5], [-1, 2**70, 3, 0], [3, 2, 1, 0]])
def test_any_hashable_buckets_give_the_batches_of_numbered_ones(labels):
    samples = [[0, 2, 3], [1, 0], [3], [2, 1]] * 9
    buckets, ids = items_of(samples)
    sizes, chances = (dict(zip(labels, values, strict=True)) for values in (SIZES, KEEP))
    sampler = BucketBatchSampler([labels[each] for each in buckets], sizes, sample_ids=ids, keep_probs=chances)
    assert list(sampler) == list(sampler_of(samples))


@pytest.mark.parametrize("form", [np.array, torch.tensor, pd.Series, lambda rows: list(torch.tensor(rows))])
@pytest.mark.parametrize("buckets", [SHAPES * 5, [0, 1, 2] * 5])
def test_buckets_may_come_as_arrays(form, buckets):
    found, expected = (BucketBatchSampler(each, 2, num_replicas=2, rank=1) for each in (form(buckets), buckets))
    assert (found.state_dict(), list(found)) == (expected.state_dict(), list(expected))


def test_the_order_and_state_do_not_depend_on_the_hash_seed():
    script = """
from pipeline_lib.sampling import BucketBatchSampler
sampler = BucketBatchSampler(["a", "b", frozenset("xyz"), ("c", 1), object()] * 9, 2, num_replicas=3, rank=1)
print(sampler.state_dict(), list(sampler))
"""
    outputs = [
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    ]
    assert outputs[0] == outputs[1] != b""


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_data_loaders_that_read_ahead_resume_on_other_numbers_of_ranks():
    make = partial(BucketBatchSampler, SHAPES * 15, 3)
    seen, state = [], None
    for world_size, taken in [(2, 3), (3, 2), (1, None)]:
        for sampler in on_ranks(world_size, make, state):
            sampler.set_epoch(0)
            loader = DataLoader(range(60), batch_sampler=sampler, num_workers=1)
            seen += [item for batch in islice(loader, taken) for item in batch.tolist()]
        state = sampler.state_dict(consumed=taken)
    assert sorted(seen) == list(range(60))
    assert (state["epoch"], state["offset"]) == (1, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_replicas": 0}, "num_replicas is 0"),
        ({"num_replicas": 2.0, "rank": 0}, "num_replicas is 2.0"),
        ({"num_replicas": 2}, "rank is None"),
        ({"num_replicas": 2, "rank": 2}, "from 0 to 1"),
        ({"rank": 1}, "from 0 to 0"),
        ({"batch_sizes": {"a": 1}}, "batch_sizes .* none for 'b'"),
        ({"batch_sizes": [1, 2]}, "batch_sizes .* none for 'a'"),
        ({"batch_sizes": {"a": 1, "b": 1.5}}, "batch_sizes must be .* whole numbers"),
        ({"keep_probs": {"b": 1}}, "keep_probs .* none for 'a'"),
        ({"costs": {"a": 1, "b": 0}}, "costs must have one positive"),
        ({"buckets": [0, 1], "costs": [1]}, "each of the 2 buckets"),
        ({"buckets": [{}, {}]}, "hashable"),
        ({"buckets": {"a", "b"}}, "must be a sequence"),
        ({"sample_ids": ["x", "y"]}, "sample_ids must be whole"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        BucketBatchSampler(**{"buckets": ["a", "b"], "batch_sizes": 1} | options)


def test_a_state_is_refused_under_other_costs():
    state = BucketBatchSampler([0, 1], 1, costs=[1, 2]).state_dict()
    with pytest.raises(ValueError, match="other data"):
        BucketBatchSampler([0, 1], 1, costs=[2, 1]).load_state_dict(state)
