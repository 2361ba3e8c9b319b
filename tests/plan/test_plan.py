import itertools
import random
from collections import Counter

import numpy as np
import pytest

from gpuloader._plan import Leg, Permutation, Plan
from gpuloader._plan.random import derive_keys, stratified_order


def batches_of(partitions, batch, rank=0, world=1, shuffle=False, drop_last=False, **plan):
    """Each batch as a list of (partition, row), worked out in plain Python from the plan."""
    settings = {"seed": 0, "epoch": 0, "window_steps": 4, "block_steps": 2, **plan}
    settings["legs"] = (*settings.get("legs", ()), Leg(world, batch, settings.pop("done", 0)))
    plan = Plan(partitions, shuffle, drop_last=drop_last, rank=rank, **settings)
    line = [(part, row) for part, start, stop in plan.slices() for row in range(start, stop)]
    batches, held = [], []
    for window in plan.windows():
        rows = line[window.start : window.stop]
        most = max(plan.window_steps, plan.block_steps) + 1
        assert len(rows) <= most * (plan.legs[0].batch_size if shuffle else batch)
        if window.order:
            rows = [rows[index] for index in window.order.at(np.arange(len(rows)))]
        for start, count, sizes, _ in window.blocks:
            assert count > 0 and len(sizes) <= plan.block_steps
            held += rows[start : start + count]
            if sizes:
                assert sum(sizes) == len(held)
                borders = itertools.accumulate(sizes, initial=0)
                batches, held = batches + [held[a:b] for a, b in itertools.pairwise(borders)], []
    assert (len(batches), held) == (plan.steps_left, [])
    return batches


def flat(lists):
    return [item for items in lists for item in items]


@pytest.mark.parametrize("seed", range(8))
def test_every_row_once_and_equal_steps(seed):
    rng = random.Random(seed)
    for _ in range(60):
        partitions = [rng.choice([0, 1, rng.randrange(90)]) for _ in range(rng.randrange(9))]
        everything = [(part, row) for part, rows in enumerate(partitions) for row in range(rows)]
        batch, world, total = rng.choice([1, 2, 3, 7, 16, 500]), rng.randint(1, 5), len(everything)
        settings = {
            "shuffle": rng.choice([False, True, "local"]),
            "drop_last": rng.random() < 0.3,
            "epoch": rng.randrange(3),
            "window_steps": rng.choice([1, 3, 1000]),
            "block_steps": rng.choice([1, 2, 1000]),
        }
        if not settings["drop_last"] and (0 < total < world or (batch == 1 and total % world)):
            for rank in range(world):
                with pytest.raises(ValueError, match="drop_last"):
                    batches_of(partitions, batch, rank, world, **settings)
            continue
        ranks = [batches_of(partitions, batch, rank, world, **settings) for rank in range(world)]
        seen = flat(flat(ranks))
        assert len({len(batches) for batches in ranks}) == 1
        assert all(0 < len(rows) <= batch for rows in flat(ranks))
        if settings["drop_last"]:
            assert len(ranks[0]) == total // (world * batch)
            assert len(seen) == len(set(seen)) == len(ranks[0]) * world * batch
        else:
            assert len(ranks[0]) == -(-total // (world * batch))
            assert sorted(seen) == everything
            assert all(len(rows) == batch for batches in ranks for rows in batches[:-2])
            assert np.ptp([len(flat(batches)) for batches in ranks]) <= 1
        if not settings["shuffle"]:
            assert seen == everything[: len(seen)]


@pytest.mark.parametrize("seed", range(8))
def test_legs_of_any_sizes_make_one_whole_epoch(seed):
    rng = random.Random(seed)
    for _ in range(25):
        partitions = [rng.choice([0, 1, rng.randrange(120)]) for _ in range(rng.randrange(1, 9))]
        settings = {
            "shuffle": rng.choice([False, True, "local"]),
            "drop_last": rng.random() < 0.3,
            "window_steps": rng.choice([1, 3, 1000]),
            "block_steps": rng.choice([1, 2, 1000]),
        }
        legs, seen = (), []
        for is_last in [False] * rng.randrange(5) + [True]:
            batch, world = rng.choice([2, 3, 7, 40]), rng.randint(1, 4)
            owed = sum(partitions) - len(seen)
            world = 1 if owed < world else world

            def rest(rank, done=0):
                return batches_of(partitions, batch, rank, world, legs=legs, done=done, **settings)  # noqa: B023

            ranks = [rest(rank) for rank in range(world)]
            (steps,) = {len(batches) for batches in ranks}
            assert all(0 < len(rows) <= batch for rows in flat(ranks))
            taken = steps if is_last else rng.randint(0, steps)
            assert [rest(rank, taken) for rank in range(world)] == [each[taken:] for each in ranks]
            seen += flat(flat(batches[:taken] for batches in ranks))
            legs += (Leg(world, batch, taken),) * bool(taken)
        dropped = owed % (world * batch) if settings["drop_last"] else 0
        assert len(seen) == len(set(seen)) == sum(partitions) - dropped


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (16, [[4, 4], [4, 4]]),
        (17, [[4, 3, 2], [4, 2, 2]]),
        (18, [[4, 4, 1], [4, 4, 1]]),
        (23, [[4, 4, 4], [4, 4, 3]]),
        (2, [[1], [1]]),
    ],
)
def test_tail_is_evened_only_when_a_rank_would_run_dry(rows, expected):
    assert [[len(b) for b in batches_of([rows], 4, rank, 2)] for rank in range(2)] == expected


def test_order_is_pinned():
    """A change here changes every user's batches."""
    assert Permutation(10, derive_keys(0)).at(np.arange(10)).tolist() == [
        8,
        0,
        3,
        1,
        6,
        2,
        4,
        7,
        5,
        9,
    ]
    assert Permutation(10**9, derive_keys(1, "a")).at(np.arange(3)).tolist() == [
        189032961,
        842550244,
        787263609,
    ]
    assert stratified_order(10, 0).tolist() == [0, 7, 4, 8, 2, 6, 3, 5, 9, 1]
    rows = flat(batches_of([3, 2, 3], 2, shuffle=True, window_steps=2))
    assert [10 * partition + row for partition, row in rows] == [0, 2, 20, 1, 10, 11, 21, 22]


def test_seeds_and_epochs_share_no_order():
    orders = [
        tuple(flat(batches_of([20] * 5, 5, shuffle=True, seed=seed, epoch=epoch)))
        for seed in (-1, 0, 1, 2**70)
        for epoch in range(3)
    ]
    assert len(set(orders)) == len(orders)


def test_blocks_and_empty_partitions_change_no_order():
    def rows(partitions, block_steps):
        batches = batches_of(partitions, 3, shuffle=True, block_steps=block_steps)
        return [(partitions[part], row) for part, row in flat(batches)]

    assert rows([11, 12, 13], 1) == rows([0, 11, 12, 0, 0, 13], 3)


def test_local_shuffle_keeps_rows_in_their_window():
    rows = flat(batches_of([20] * 3, 5, shuffle="local", window_steps=4))
    assert [part for part, _ in rows] == [0] * 20 + [1] * 20 + [2] * 20
    assert rows != sorted(rows)


@pytest.mark.parametrize("shuffle", [True, "local"])
def test_drop_last_drops_other_rows_each_epoch(shuffle):
    epochs = [batches_of([23], 5, shuffle=shuffle, drop_last=True, epoch=n) for n in range(5)]
    assert len(set(flat(flat(epochs)))) == 23


@pytest.mark.parametrize("size", [1, 2, 63, 64, 65, 1000, 4097, 70_001])
def test_permutation_is_one(size):
    assert sorted(Permutation(size, derive_keys(size)).at(np.arange(size))) == list(range(size))


def chi_square_score(counts):
    """Standard deviations from what equally likely cells would give."""
    counts = np.ravel(counts)
    freedom = len(counts) - 1
    return (((counts - counts.mean()) ** 2 / counts.mean()).sum() - freedom) / (2 * freedom) ** 0.5


def test_small_permutations_are_equally_likely():
    counts = Counter(tuple(Permutation(3, derive_keys(n)).at(np.arange(3))) for n in range(600))
    assert len(counts) == 6
    assert chi_square_score(list(counts.values())) < 4


@pytest.mark.parametrize("lag", [1, 2, 512, 1024])
def test_large_permutation_shows_no_pattern(lag):
    size = 1_000_000
    order = Permutation(size, derive_keys(lag)).at(np.arange(size))
    for a, b in [(order[:-lag], order[lag:]), (np.arange(size), order)]:
        assert abs(chi_square_score(np.bincount(a * 50 // size * 50 + b * 50 // size))) < 4
        assert abs(chi_square_score(np.bincount(a % 64 * 64 + b % 64))) < 4


@pytest.mark.parametrize("count", [0, 1, 2, 3, 7, 100, 129])
def test_stratified_order_is_a_permutation(count):
    assert sorted(stratified_order(count, 0)) == list(range(count))


@pytest.mark.parametrize("count", [100, 129, 1000])
def test_any_run_of_partitions_covers_the_file_order(count):
    for seed in range(10):
        quarters = stratified_order(count, seed) * 4 // count
        for start in range(count - 24):
            # A plain shuffle strays from 6 by up to 8 or so.
            assert abs(np.bincount(quarters[start : start + 24], minlength=4) - 6).max() <= 3


def test_any_partition_can_come_first():
    assert {stratified_order(11, seed)[0] for seed in range(150)} == set(range(11))
