import collections
import itertools
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ep_comm import ArgumentError, balance


def peak(load, table):
    copies = collections.Counter(itertools.chain(*table))
    return max(sum(load[expert] / copies[expert] for expert in row) for row in table)


def moved(before, after):
    return sum(len(set(new) - set(old)) for old, new in zip(before, after, strict=True))


def assert_valid(table, experts, ranks, slots):
    assert [(len(row), len(set(row))) for row in table] == [(slots, slots)] * ranks
    assert set(itertools.chain(*table)) == set(range(experts))
    assert {type(expert) for row in table for expert in row} == {int}


def skewed(experts, seed=0):
    return np.random.default_rng(seed).lognormal(0, 1, experts)


@st.composite
def problems(draw):
    experts, ranks = draw(st.integers(1, 12)), draw(st.integers(1, 6))
    slots = draw(st.integers(-(-experts // ranks), experts))
    load = draw(st.lists(st.sampled_from([0, 1, 2, 7, 50, 10**12]), min_size=experts, max_size=experts))
    current = draw(st.lists(st.lists(st.integers(0, experts - 1), unique=True), min_size=ranks, max_size=ranks))
    labels = draw(st.lists(st.integers(0, 2), min_size=ranks, max_size=ranks))
    islands = [[rank for rank in range(ranks) if labels[rank] == label] for label in set(labels)]
    return load, ranks, slots, current, draw(st.sampled_from([None, islands]))


@settings(max_examples=60)
@given(problems())
def test_any_problem_gets_a_valid_table_that_then_stays(problem):
    load, ranks, slots, current, islands = problem
    fresh, near = (balance(load, ranks, slots, start, islands=islands) for start in (None, current))
    for table in (fresh, near):
        assert_valid(table, len(load), ranks, slots)
    assert peak(load, near) <= 1.00501 * peak(load, fresh)
    assert balance(load, ranks, slots, near, islands=islands) == near
    for before, after in zip(current, near, strict=True):
        assert all(after[slot] == expert for slot, expert in enumerate(before[:slots]) if expert in after)


def test_no_load_gives_a_valid_table_and_moves_nothing():
    assert_valid(balance(torch.zeros(8, dtype=torch.int64), 4, 3), 8, 4, 3)
    current = [[0, 1, 2], [0, 3, 4], [0, 5, 6], [0, 7, 1]]
    assert balance([0] * 8, 4, 3, current) == current


def test_an_expert_with_nine_tenths_of_the_load_goes_to_every_rank():
    load = [1, 1, 1, 63, 1, 1, 1, 1]
    table = balance(load, ranks=4, slots=3)
    assert_valid(table, 8, 4, 3)
    assert all(3 in row for row in table) and peak(load, table) == 63 / 4 + 2


@pytest.mark.parametrize("seed", range(4))
def test_a_small_table_is_near_the_best_of_all(seed):
    load = skewed(6, seed).tolist()
    tables = itertools.combinations_with_replacement(itertools.combinations(range(6), 3), 3)
    best = min(peak(load, table) for table in tables if len(set(itertools.chain(*table))) == 6)
    assert peak(load, balance(load, 3, 3)) <= 1.01 * best


def test_a_drift_moves_few_experts_and_a_wider_tolerance_fewer():
    load = skewed(128)
    first = balance(load, 16, 9)
    load *= np.random.default_rng(1).normal(1, 0.1, 128)
    second, lazy = (balance(load, 16, 9, first, tolerance=tolerance) for tolerance in (0.005, 0.02))
    even = load.sum() / 16
    assert peak(load, first) > 1.04 * even and peak(load, second) < 1.01 * even and peak(load, lazy) < 1.021 * even
    assert 0 < moved(first, lazy) < moved(first, second) <= 24


def test_one_swap_is_made_where_one_is_enough():
    current = [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    table = balance([5, 3, 1, 4, 2, 1, 4, 3, 1], 3, 3, current)
    assert moved(current, table) == 2 and table[2] == current[2]


@pytest.mark.parametrize("islands", [[range(4), range(4, 8), range(8, 12)], [range(0, 12, 2), range(1, 12, 2)]])
def test_copies_go_to_different_islands(islands):
    for seed in range(3):
        load = skewed(40, seed)
        for current in (None, balance(load, 12, 4)):
            table = balance(load, 12, 4, current, islands=islands)
            counts = np.array([np.bincount(np.array(table)[island].ravel(), minlength=40) for island in islands])
            assert np.ptp(counts, axis=0).max() == 1
            assert peak(load, table) < 1.04 * load.sum() / 12


def test_the_table_depends_only_on_the_numbers():
    load = (1000 * skewed(32)).round()
    table = balance(load, 8, 5)
    assert table == balance(load.tolist(), 8, 5) == balance(torch.tensor(load).long(), 8, 5)
    assert balance(load, 8, 5, torch.tensor(table)) == table


@pytest.mark.parametrize(
    "change, message",
    [
        ({"slots": 1}, "2 ranks of 1 slots can't hold 4 experts"),
        ({"slots": 5}, "a rank holds an expert only once"),
        ({"ranks": 2.0}, "ranks must be a positive int"),
        ({"load": [1, -1, 0, 0]}, "expert 1's is -1"),
        ({"load": [1, 0, float("nan"), 0]}, "expert 2's is nan"),
        ({"load": torch.ones(2, 4)}, r"for one layer, not \[2, 4\]"),
        ({"load": "busy"}, "a number for each expert"),
        ({"current": [[0, 1]]}, "current lists 1 ranks"),
        ({"current": [[0, 1], [2, 4]]}, r"current\[1\] holds 4"),
        ({"current": [[0, 1], [2, 2]]}, "expert 2 twice"),
        ({"current": [0, 1]}, "list of lists"),
        ({"islands": [[0]]}, "rank 1 is in 0"),
        ({"islands": [[0, 1], [1]]}, "rank 1 is in 2"),
        ({"tolerance": -1}, "tolerance must be"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ArgumentError, match=message):
        balance(**{"load": [1, 2, 3, 4], "ranks": 2, "slots": 2} | change)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"ranks": 10**9}, "between 1 and 512"),
        ({"load": range(10**12)}, "at most 4096 experts"),
        ({"load": np.broadcast_to(1.0, 10**12)}, "at most 4096 experts"),
        ({"load": range(4096), "ranks": 512, "slots": 4096}, "512 ranks allow 1024"),
        ({"current": [range(10**12)] * 2}, "holds 4"),
        ({"islands": itertools.repeat([0])}, "more than 512"),
    ],
)
def test_a_size_that_no_placement_can_have_is_refused_before_it_takes_memory(change, message):
    with pytest.raises(ArgumentError, match=message):
        balance(**{"load": [1, 2, 3, 4], "ranks": 2, "slots": 2} | change)


@pytest.mark.parametrize("ranks, slots", [(128, 40), pytest.param(512, 1024, marks=pytest.mark.slow)])
def test_a_large_table_is_even_and_takes_seconds(ranks, slots):
    load, started = np.random.default_rng(0).lognormal(0, 1, 4096), time.process_time()
    current = [[(32 * rank + slot) % 4096 for slot in range(slots)] for rank in range(ranks)]
    table = np.array(balance(load, ranks, slots, current, islands=np.arange(ranks).reshape(-1, 8)))
    assert time.process_time() - started < 15
    copies = np.bincount(table.ravel(), minlength=4096)
    assert copies.all() and np.diff(np.sort(table)).all() and table.shape == (ranks, slots)
    assert (load / copies)[table].sum(axis=1).max() < 1.01 * load.sum() / ranks
