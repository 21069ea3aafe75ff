"""The permutation, the division among ranks, and balance."""

import itertools
import math
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.numbered import flat, samplers
from torch.utils.data import BatchSampler

from shardload import RankBatchSampler, UsageError
from shardload._order.division import Division, deal
from shardload._order.permutation import Permutation, derive


def chi_square_is_plausible(counts):
    """Within five deviations of what equal chances give, on either side."""
    counts = np.asarray(counts, float).ravel()
    statistic, freedom = ((counts - counts.mean()) ** 2).sum() / counts.mean(), len(counts) - 1
    return abs(statistic - freedom) < 5 * math.sqrt(2 * freedom)


@pytest.mark.parametrize("size", [1, 4096, 4097, 4160, 8192, 8193, 50_000, 335_000])
def test_the_permutation_is_the_same_in_tensors(size):
    for key in range(300 if size < 10_000 else 10):
        order = Permutation(size, derive(key))
        found = order.elsewhere(torch.arange(size), torch.from_numpy)
        assert np.array_equal(found, order(np.arange(size)))


def epoch(size, seed, number=0, **options):
    sampler = RankBatchSampler(range(size), size, seed=seed, **{"shuffle": True, **options})
    sampler.set_epoch(number)
    return np.array(flat(sampler))


@pytest.mark.parametrize("size", [0, 1, 2, 7, 4096, 4097, 8191, 8192, 65_537, 1_000_003])
def test_a_permutation_has_each_number_once(size):
    assert np.array_equal(np.sort(Permutation(size, 5)(np.arange(size))), np.arange(size))


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_all_orders_of_a_few_samples_are_equally_likely(size):
    orders = Counter(tuple(epoch(size, seed)) for seed in range(2400))
    assert len(orders) == math.factorial(size)
    assert chi_square_is_plausible(list(orders.values()))


@pytest.mark.parametrize("size", [4097, 10_000, 10**10, 10**13])
def test_neighbouring_positions_land_independently(size):
    keys = range(1500 if size < 10**10 else 40)
    starts = np.arange(0, 16 if size < 10**10 else 1024, 2)
    pairs = np.concatenate(
        [Permutation(size, derive(k))(np.c_[starts, starts + 1].ravel()) for k in keys]
    )
    first, second = pairs[0::2], pairs[1::2]
    assert chi_square_is_plausible(np.bincount(first * 16 // size * 16 + second * 16 // size))
    assert chi_square_is_plausible(np.bincount(first % 16 * 16 + second % 16))


@pytest.mark.parametrize("size", [3000, 50_000])
def test_neighbouring_seeds_and_epochs_are_unrelated(size):
    orders = [np.arange(size), *(epoch(size, s, e) for s in range(3) for e in range(3))]
    for a, b in itertools.combinations(orders, 2):
        assert abs(np.corrcoef(a, b)[0, 1]) < 5 / math.sqrt(size)
        assert (a == b).sum() < 9
        assert len(np.intersect1d(a[:-1] * size + a[1:], b[:-1] * size + b[1:])) < 9


def test_the_first_batch_of_ten_billion_needs_little_memory():
    tracemalloc.start()
    batch = next(iter(RankBatchSampler(range(10**10), 1000, shuffle=True, rank=3, world_size=8)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 25e6
    assert len(set(batch)) == 1000 and 9 * 10**9 < max(batch) < 10**10


@pytest.mark.parametrize(
    ("size", "batch_size", "sizes"),
    [
        (16, 4, [[4, 4], [4, 4]]),
        (21, 4, [[4, 3, 4], [4, 3, 3]]),
        (9, 4, [[2, 3], [2, 2]]),
        (5, 2, [[1, 2], [1, 1]]),
        (3, 1, [[1, 1], [1, 1]]),
        (1, 8, [[1], [1]]),
        (0, 8, [[], []]),
    ],
)
def test_batch_sizes_on_two_ranks(size, batch_size, sizes):
    assert [[len(b) for b in s] for s in samplers(range(size), batch_size, 2)] == sizes


@settings(max_examples=400)
@given(
    st.integers(0, 300),
    st.integers(1, 20),
    st.integers(1, 16),
    st.sampled_from([False, True, "blocks"]),
    st.booleans(),
)
def test_each_sample_once_and_equal_steps(size, batch_size, ranks, shuffle, balanced):
    costs = np.random.default_rng(size).random(size) if balanced else None
    group = samplers(range(size), batch_size, ranks, shuffle=shuffle, balance=costs)
    passes = [list(sampler) for sampler in group]
    steps = math.ceil(size / (batch_size * ranks))
    assert [len(s) for s in group] == [len(p) for p in passes] == [steps] * ranks
    assert [len(s.sampler) for s in group] == [len(flat(p)) for p in passes]
    sizes, seen = [len(batch) for batch in flat(passes)], flat(flat(passes))
    assert all(1 <= count <= batch_size for count in sizes)
    assert set(seen) == set(range(size))
    assert len(seen) == (steps * ranks if batch_size == 1 or size < ranks else size)
    if ranks > 1 and batch_size >= 4 and size >= 2 * ranks:
        assert min(sizes) >= 2


@given(st.integers(0, 200), st.integers(1, 9), st.integers(1, 16))
def test_drop_last_leaves_out_the_partial_global_batch(size, batch_size, ranks):
    batches = flat(samplers(range(size), batch_size, ranks, drop_last=True))
    assert all(len(batch) == batch_size for batch in batches)
    assert sorted(flat(batches)) == list(range(size - size % (batch_size * ranks)))


@given(st.integers(0, 100), st.integers(1, 30), st.booleans())
def test_one_process_gets_torchs_batches(size, batch_size, drop_last):
    ours = RankBatchSampler(range(size), batch_size, drop_last=drop_last)
    assert list(ours) == list(BatchSampler(range(size), batch_size, drop_last))


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": "blocks"},
        {"weights": np.arange(5003)},
        {"balance": np.arange(5003)},
    ],
)
def test_a_step_has_the_same_samples_on_any_number_of_ranks(options):
    def steps(ranks):
        group = samplers(range(5003), 96 // ranks, ranks, seed=7, **options)
        return [sorted(flat(step)) for step in zip(*group, strict=True)][:-2]

    assert steps(1) == steps(2) == steps(3) == steps(16)


def test_weights_are_followed_and_zero_is_never_drawn():
    drawn = np.bincount(epoch(6, 0, weights=[0, 1, 2, 0, 5, 0], num_samples=40_000), minlength=6)
    assert drawn[[0, 3, 5]].sum() == 0
    assert np.allclose(drawn[[1, 2, 4]] / 40_000, [1 / 8, 2 / 8, 5 / 8], atol=0.01)


def test_weights_reach_beyond_two_to_the_24():
    weights = np.ones(2**24 + 2**20, np.float32)
    sampler = RankBatchSampler(weights, 50_000, weights=weights, num_samples=50_000, seed=0)
    drawn = np.array(flat(sampler))
    assert (drawn >= 2**24).mean() == pytest.approx(1 / 17, abs=0.005)
    assert (drawn[drawn >= 2**24] % 2).mean() == pytest.approx(0.5, abs=0.04)


def test_a_long_epoch_is_one_shuffle_after_another():
    laps = epoch(50, 0, num_samples=120)
    assert sorted(laps[:50]) == sorted(laps[50:100]) == list(range(50))
    assert len(set(laps[100:])) == 20 and not np.array_equal(laps[:50], laps[50:100])


def test_balance_evens_out_the_ranks():
    costs = np.random.default_rng(0).lognormal(size=3200)

    def heaviest(balance):
        group = samplers(range(3200), 8, 4, shuffle=True, balance=balance)
        loads = np.array([[costs[batch].sum() for batch in sampler] for sampler in group])
        return loads.max(axis=0).sum() / loads.mean(axis=0).sum()

    assert heaviest(costs) < 1.1 < 1.3 < heaviest(None)


def test_dealing_with_padding_comes_close_to_the_best_possible():
    def heaviest(costs, part_of):
        parts = [costs[np.asarray(part_of) == part] for part in range(3)]
        return max(len(p) * p[:, 0].max() * p[:, 1].max() + p[:, 2].sum() for p in parts)

    random, ratios = np.random.default_rng(0), []
    every_deal = set(itertools.permutations([0, 0, 0, 1, 1, 2, 2]))
    for _ in range(30):
        long, tall = random.integers(800, 1333, 7), random.random(7) < 0.3
        costs = np.c_[
            np.where(tall, long, 800), np.where(tall, 800, long), random.integers(0, 300_000, 7)
        ]
        part_of = deal(costs, np.array([3, 2, 2]))
        assert np.bincount(part_of).tolist() == [3, 2, 2]
        ratios.append(heaviest(costs, part_of) / min(heaviest(costs, d) for d in every_deal))
    assert np.mean(ratios) < 1.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size is 0"),
        ({"batch_size": 2.0}, "whole number"),
        ({"shuffle": "yes"}, "shuffle is 'yes'"),
        ({"weights": [1, 2]}, "each of 3 samples"),
        ({"weights": [1, -2, 1]}, r"weights\[1\] is -2"),
        ({"weights": [0, 0, 0]}, "all 0"),
        ({"balance": [1, math.nan, 1]}, r"balance\[1\] is nan"),
        ({"rank": 2, "world_size": 2}, "rank 2 in a world of size 2"),
    ],
)
def test_wrong_arguments_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        RankBatchSampler(range(3), **{"batch_size": 1, **options})


def test_ranks_are_read_late_from_the_environment(monkeypatch):
    sampler = RankBatchSampler(range(6), 3)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match="has no rank"):
        len(sampler)
    monkeypatch.setenv("RANK", "1")
    assert list(sampler) == [[1, 3, 5]]


@given(st.integers(1, 60), st.integers(1, 5), st.integers(1, 5), st.booleans(), st.integers(0, 9))
def test_blocks_have_each_step_in_its_order(length, batch_size, ranks, drop_last, start):
    division = Division(start + length, batch_size, ranks, drop_last, True, start)
    for step in range(division.steps):
        blocks = [division.blocks(rank, step, step + 1) for rank in range(ranks)]
        assert np.array_equal(np.concatenate(blocks), division.positions(None, step, step + 1))
        assert [*map(len, blocks)] == [division.sizes(r, step, step + 1)[0] for r in range(ranks)]
