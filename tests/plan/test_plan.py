"""A plan gives each row to one rank once, in an order that is random but reproducible."""

import itertools
import math
import random
from collections import Counter
from functools import partial

import numpy as np
import pytest

from gpuloader._plan import Leg, Permutation, Plan
from gpuloader._plan.random import derive_keys, stratified_order


def batches_of(
    partition_rows,
    batch_size,
    rank=0,
    world_size=1,
    *,
    shuffle=False,
    drop_last=False,
    seed=0,
    epoch=0,
    window_steps=4,
    block_steps=2,
    earlier_legs=(),
    steps_taken=0,
):
    """Follow a rank's plan in plain Python, and return each batch as a list of (partition, row)."""
    legs = (*earlier_legs, Leg(world_size, batch_size, steps_taken))
    plan = Plan(
        partition_rows, shuffle, seed, epoch, drop_last, legs, rank, window_steps, block_steps
    )
    rows_read = [
        (partition, row) for partition, start, stop in plan.slices() for row in range(start, stop)
    ]
    # An epoch's first leg fixes the windows of a shuffle.
    window_batch_size = legs[0].batch_size if shuffle else batch_size
    max_window_rows = (max(window_steps, block_steps) + 1) * window_batch_size

    batches = []
    pending = []  # rows that are not in a batch yet
    for window in plan.windows():
        rows = rows_read[window.start : window.stop]
        assert len(rows) <= max_window_rows
        if window.order:
            assert window.order.size == len(rows)
            rows = [rows[index] for index in window.order.whole()]
        for block in window.blocks:
            assert block.rows > 0
            assert len(block.sizes) <= block_steps
            pending += rows[block.start : block.start + block.rows]
            if block.sizes:  # otherwise the rows are only a fragment of a batch
                assert sum(block.sizes) == len(pending)
                borders = itertools.accumulate(block.sizes, initial=0)
                batches += [pending[start:stop] for start, stop in itertools.pairwise(borders)]
                pending = []
    assert len(batches) == plan.steps_left
    assert pending == []
    return batches


def flatten(lists):
    return [item for items in lists for item in items]


@pytest.mark.parametrize("seed", range(8))
def test_each_row_comes_once_and_all_ranks_take_equal_steps(seed):
    rng = random.Random(seed)
    for _ in range(60):
        partition_rows = [rng.choice([0, 1, rng.randrange(90)]) for _ in range(rng.randrange(9))]
        batch_size = rng.choice([1, 2, 3, 7, 16, 500])
        world_size = rng.randint(1, 5)
        settings = {
            "shuffle": rng.choice([False, True, "local"]),
            "drop_last": rng.random() < 0.3,
            "epoch": rng.randrange(3),
            "window_steps": rng.choice([1, 3, 1000]),
            "block_steps": rng.choice([1, 2, 1000]),
        }
        check_epoch(partition_rows, batch_size, world_size, settings)


def check_epoch(partition_rows, batch_size, world_size, settings):
    """Check the batches of all ranks, or the error if they cannot take equal steps."""
    all_rows = [
        (partition, row) for partition, rows in enumerate(partition_rows) for row in range(rows)
    ]
    total = len(all_rows)
    batches_of_rank = partial(
        batches_of, partition_rows, batch_size, world_size=world_size, **settings
    )

    has_too_few_rows = 0 < total < world_size
    has_uneven_single_rows = batch_size == 1 and total % world_size != 0
    if not settings["drop_last"] and (has_too_few_rows or has_uneven_single_rows):
        for rank in range(world_size):
            with pytest.raises(ValueError, match="drop_last"):
                batches_of_rank(rank)
        return

    batches_by_rank = [batches_of_rank(rank) for rank in range(world_size)]
    all_batches = flatten(batches_by_rank)
    seen = flatten(all_batches)
    steps = len(batches_by_rank[0])
    rows_per_step = world_size * batch_size
    assert all(len(batches) == steps for batches in batches_by_rank)
    assert all(0 < len(batch) <= batch_size for batch in all_batches)
    if settings["drop_last"]:
        assert steps == total // rows_per_step
        assert len(seen) == len(set(seen)) == steps * rows_per_step
    else:
        assert steps == math.ceil(total / rows_per_step)
        assert sorted(seen) == all_rows
        for batches in batches_by_rank:
            assert all(len(batch) == batch_size for batch in batches[:-2])
        rows_by_rank = [len(flatten(batches)) for batches in batches_by_rank]
        assert max(rows_by_rank) - min(rows_by_rank) <= 1
    if not settings["shuffle"]:
        assert seen == all_rows[: len(seen)]


@pytest.mark.parametrize("seed", range(8))
def test_legs_of_any_sizes_make_one_whole_epoch(seed):
    rng = random.Random(seed)
    for _ in range(25):
        partition_rows = [
            rng.choice([0, 1, rng.randrange(120)]) for _ in range(rng.randrange(1, 9))
        ]
        settings = {
            "shuffle": rng.choice([False, True, "local"]),
            "drop_last": rng.random() < 0.3,
            "window_steps": rng.choice([1, 3, 1000]),
            "block_steps": rng.choice([1, 2, 1000]),
        }
        check_epoch_of_random_legs(rng, partition_rows, settings)


def check_epoch_of_random_legs(rng, partition_rows, settings):
    """Stop an epoch up to four times, and resume it with another batch size and world size."""
    total = sum(partition_rows)
    interruptions = rng.randrange(5)
    legs = []
    seen = []
    for leg_number in range(interruptions + 1):
        batch_size = rng.choice([2, 3, 7, 40])
        world_size = rng.randint(1, 4)
        rows_left = total - len(seen)
        if rows_left < world_size:
            world_size = 1

        batches_of_rank = partial(
            batches_of,
            partition_rows,
            batch_size,
            world_size=world_size,
            earlier_legs=tuple(legs),
            **settings,
        )
        batches_by_rank = [batches_of_rank(rank) for rank in range(world_size)]
        steps = len(batches_by_rank[0])
        assert all(len(batches) == steps for batches in batches_by_rank)
        assert all(0 < len(batch) <= batch_size for batch in flatten(batches_by_rank))

        is_last_leg = leg_number == interruptions
        steps_taken = steps if is_last_leg else rng.randint(0, steps)
        for rank, batches in enumerate(batches_by_rank):
            assert batches_of_rank(rank, steps_taken=steps_taken) == batches[steps_taken:]
            seen += flatten(batches[:steps_taken])
        if steps_taken:
            legs.append(Leg(world_size, batch_size, steps_taken))

    dropped = rows_left % (world_size * batch_size) if settings["drop_last"] else 0
    assert len(seen) == len(set(seen)) == total - dropped


@pytest.mark.parametrize(
    ("rows", "sizes_by_rank"),
    [
        (16, [[4, 4], [4, 4]]),
        (17, [[4, 3, 2], [4, 2, 2]]),
        (18, [[4, 4, 1], [4, 4, 1]]),
        (23, [[4, 4, 4], [4, 4, 3]]),
        (2, [[1], [1]]),
    ],
)
def test_the_last_two_batches_are_evened_only_if_a_rank_would_run_out(rows, sizes_by_rank):
    for rank, sizes in enumerate(sizes_by_rank):
        batches = batches_of([rows], 4, rank, world_size=2)
        assert [len(batch) for batch in batches] == sizes


def test_order_is_pinned():
    """A change here changes every user's batches."""
    small = Permutation(10, derive_keys(0))
    assert small.at(np.arange(10)).tolist() == [8, 0, 3, 1, 6, 2, 4, 7, 5, 9]
    large = Permutation(10**9, derive_keys(1, "a"))
    assert large.at(np.arange(3)).tolist() == [189032961, 842550244, 787263609]
    assert stratified_order(10, 0).tolist() == [0, 7, 4, 8, 2, 6, 3, 5, 9, 1]
    rows = flatten(batches_of([3, 2, 3], 2, shuffle=True, window_steps=2))
    assert [10 * partition + row for partition, row in rows] == [0, 2, 20, 1, 10, 11, 21, 22]


def test_seeds_and_epochs_share_no_order():
    orders = [
        tuple(flatten(batches_of([20] * 5, 5, shuffle=True, seed=seed, epoch=epoch)))
        for seed in (-1, 0, 1, 2**70)
        for epoch in range(3)
    ]
    assert len(set(orders)) == len(orders)


def test_blocks_and_empty_partitions_change_no_order():
    def shuffled_rows(partition_rows, block_steps):
        """Name each partition by its size, since empty ones shift the indices."""
        batches = batches_of(partition_rows, 3, shuffle=True, block_steps=block_steps)
        return [(partition_rows[partition], row) for partition, row in flatten(batches)]

    expected = shuffled_rows([11, 12, 13], block_steps=1)
    assert shuffled_rows([0, 11, 12, 0, 0, 13], block_steps=3) == expected


def test_a_local_shuffle_keeps_rows_in_their_window():
    rows = flatten(batches_of([20] * 3, 5, shuffle="local", window_steps=4))
    assert [partition for partition, _ in rows] == [0] * 20 + [1] * 20 + [2] * 20
    assert rows != sorted(rows)


@pytest.mark.parametrize("shuffle", [True, "local"])
def test_drop_last_drops_other_rows_each_epoch(shuffle):
    seen = set()
    for epoch in range(5):
        seen.update(flatten(batches_of([23], 5, shuffle=shuffle, drop_last=True, epoch=epoch)))
    assert len(seen) == 23


@pytest.mark.parametrize("size", [1, 2, 63, 64, 65, 1000, 4097, 70_001])
def test_a_permutation_has_each_item_once(size):
    items = Permutation(size, derive_keys(size)).at(np.arange(size))
    assert sorted(items) == list(range(size))


def test_a_whole_permutation_is_the_same_as_its_items_by_position():
    """This covers every size of window that `batches_of` meets, which uses the quicker `whole`."""
    for size in range(1, 1000):
        permutation = Permutation(size, derive_keys(size))
        assert np.array_equal(permutation.whole(), permutation.at(np.arange(size)))


def chi_square_score(counts):
    """Return how far the counts are from those of equally likely cells, in standard deviations."""
    counts = np.ravel(counts)
    expected = counts.mean()
    chi_square = ((counts - expected) ** 2 / expected).sum()
    degrees_of_freedom = len(counts) - 1
    return (chi_square - degrees_of_freedom) / math.sqrt(2 * degrees_of_freedom)


def test_small_permutations_are_equally_likely():
    permutations = [Permutation(3, derive_keys(seed)) for seed in range(600)]
    counts = Counter(tuple(permutation.at(np.arange(3))) for permutation in permutations)
    assert len(counts) == 6
    assert chi_square_score(list(counts.values())) < 4


@pytest.mark.parametrize("lag", [1, 2, 512, 1024])
def test_a_large_permutation_shows_no_pattern(lag):
    """An item is independent of its position, and of the item `lag` positions before it."""
    size = 1_000_000
    positions = np.arange(size)
    items = Permutation(size, derive_keys(lag)).at(positions)
    for first, second in [(items[:-lag], items[lag:]), (positions, items)]:
        # The pairs are counted in a grid: by which fiftieth each is in, and by their low 6 bits.
        coarse_cells = (first * 50 // size) * 50 + second * 50 // size
        assert abs(chi_square_score(np.bincount(coarse_cells))) < 4
        fine_cells = (first % 64) * 64 + second % 64
        assert abs(chi_square_score(np.bincount(fine_cells))) < 4


@pytest.mark.parametrize("count", [0, 1, 2, 3, 7, 100, 129])
def test_a_stratified_order_is_a_permutation(count):
    assert sorted(stratified_order(count, 0)) == list(range(count))


@pytest.mark.parametrize("count", [100, 129, 1000])
def test_any_run_of_partitions_comes_evenly_from_the_four_quarters_of_the_data(count):
    run_length = 24
    for seed in range(10):
        quarters = stratified_order(count, seed) * 4 // count
        for start in range(count - run_length):
            per_quarter = np.bincount(quarters[start : start + run_length], minlength=4)
            # A plain shuffle strays by up to 8 or so.
            assert abs(per_quarter - run_length // 4).max() <= 3


def test_any_partition_can_come_first():
    assert {stratified_order(11, seed)[0] for seed in range(150)} == set(range(11))
