import itertools
import pickle
import random
import threading
import time
import warnings
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from gpuloader import Dataset, Loader
from tests.helpers import column_of, random_table, rows_of, write, write_randomly

IDS = {"id": np.arange(100)}


@pytest.mark.parametrize("seed", range(80))
def test_every_row_once_with_its_columns_aligned(device, tmp_path, seed):
    rng, pick = np.random.default_rng(seed), random.Random(seed).choice
    table = random_table(rng, pick([0, 4, 37, 100, 601 if device == "cpu" else 130]))
    source = table if seed % 4 == 0 else write_randomly(rng, table, tmp_path)
    dataset = Dataset(source, row_index="row")
    batch_size, world_size = pick([1, 2, 7, 64, 1000]), pick([1, 1, 2, 3])
    settings = {
        "shuffle": pick([False, True, True, "local"]),
        "buffer_bytes": pick([1, 5_000, 50_000, 500_000, 1 << 30]),
        "threads": pick([1, 2, 5]),
        "drop_last": pick([False, False, True])
        or bool(batch_size == 1 and len(table) % world_size),
        "world_size": world_size,
    }
    loaders = [Loader(dataset, batch_size, rank=rank, **settings) for rank in range(world_size)]
    expected = [{**row, "row": row["id"]} for row in table.to_pylist()]
    dropped = len(table) % (batch_size * world_size) if settings["drop_last"] else 0

    for _epoch in range(2):
        ranks = [list(loader) for loader in loaders]
        assert {len(each) for each in (*ranks, *loaders)} == {len(loaders[0])}
        assert all(batch.schema == dataset.schema for batches in ranks for batch in batches[:1])
        rows = rows_of(batch for batches in ranks for batch in batches)
        ids = [row["id"] for row in rows]
        assert len(ids) == len(set(ids)) == len(table) - dropped
        assert rows == [expected[index] for index in ids]
        assert settings["shuffle"] or ids == list(range(len(ids)))


@pytest.mark.parametrize("buffer_bytes", [20_000, 1 << 30])
def test_threads_change_no_batch(device, tmp_path, buffer_bytes):
    rng = np.random.default_rng(0)
    folder = write_randomly(rng, random_table(rng, 500), tmp_path)
    runs = [
        [
            rows_of([b])
            for b in Loader(folder, 8, shuffle=True, threads=n, buffer_bytes=buffer_bytes)
        ]
        for n in (1, 2, 7)
    ]
    assert runs[0] == runs[1] == runs[2]


def test_global_generators_are_untouched():
    before = random.getstate(), pickle.dumps(np.random.get_state())
    list(Loader(IDS, 7, shuffle=True))
    assert before == (random.getstate(), pickle.dumps(np.random.get_state()))


def epoch_ids(epoch, **settings):
    loader = Loader(IDS, 10, shuffle=True, **settings)
    loader.set_epoch(epoch)
    return column_of(loader)


def test_each_pass_is_the_next_epoch():
    loader = Loader(IDS, 10, shuffle=True)
    never_started = iter(loader)
    assert column_of([loader.peek()]) == epoch_ids(0)[:10]
    assert column_of(loader) == epoch_ids(0) != epoch_ids(1) != epoch_ids(1, seed=1)
    next(iter(loader))
    assert column_of([loader.peek()]) == epoch_ids(2)[:10]
    assert column_of(never_started) == epoch_ids(2)
    assert column_of(pickle.loads(pickle.dumps(loader))) == column_of(loader) == epoch_ids(3)


def test_two_passes_at_once(device):
    loader = Loader(IDS, 10, shuffle=True)
    first, second = zip(*zip(loader, loader, strict=True), strict=True)
    assert (column_of(first), column_of(second)) == (epoch_ids(0), epoch_ids(1))


def test_ranks_are_warned_once_after_an_abandoned_pass():
    loader = Loader(IDS, 10, rank=0, world_size=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(loader)
        list(itertools.islice(loader, len(loader)))
        next(iter(loader))
        loader.set_epoch(5)
        next(iter(loader))
        assert not caught
        next(iter(loader))
        next(iter(loader))
    assert ["set_epoch" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("settings", [{"buffer_bytes": 80_000}, {"rank": 0, "world_size": 8}])
def test_sorted_data_in_memory_is_mixed_from_end_to_end(settings):
    batch = Loader({"id": np.arange(50_000)}, 500, shuffle=True, **settings).peek()
    assert np.bincount(batch["id"] // 10_000, minlength=5).min() > 60


def test_sorted_files_that_fit_a_window_mix_like_a_true_permutation(tmp_path):
    labels = {"y": np.arange(1_000_000) // 500_000}
    path = write(tmp_path / "x.parquet", labels, row_group_size=10_000)
    ones = [batch["y"].sum() for batch in Loader(path, 100, shuffle=True)]
    # Within about four standard errors of a binomial's variance, and of no memory.
    assert 0.94 < np.var(ones) / 25 < 1.06
    assert abs(np.corrcoef(ones[1:], ones[:-1])[0, 1]) < 0.04


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("batch_size", [7, 100])
def test_writing_to_a_batch_touches_nothing_else(device, shuffle, batch_size):
    table = random_table(np.random.default_rng(3), 100, columns=12)
    before = table.to_pylist()
    batches = list(Loader(table, batch_size, shuffle=shuffle))
    others = rows_of(batches[1:])
    for array in batches[0].to_dict().values():
        array[...] = True
    assert rows_of(batches[1:]) == others
    assert table.to_pylist() == before


def test_rows_of_uneven_weight_do_not_overfill_a_window(tmp_path):
    for index, length in enumerate([1, 1, 1, 1, 1, 1, 300, 300]):
        write(tmp_path / f"{index}.parquet", {"items": [[0] * length] * 500})
    loader = Loader(tmp_path, 10, shuffle=True, buffer_bytes=1 << 21)
    assert 0.9 < loader._plan_next_epoch().budget.window_rows * 301 * 8 / (1 << 19) <= 1


def test_stats_count_the_pass():
    loader = Loader(IDS, 7, shuffle=True)
    list(loader)
    stats = loader.stats
    assert (stats.rows, stats.bytes) == (100, 800)
    assert min(stats.decode, stats.gather, stats.wait) > 0


def test_each_stage_is_counted_once(device, tmp_path, monkeypatch):
    """By a clock that only the transforms move."""
    clock = threading.local()
    monkeypatch.setattr("gpuloader._base.stats.perf_counter", lambda: getattr(clock, "now", 0))

    def slow(table):
        clock.now = getattr(clock, "now", 0) + table.num_rows
        return table

    dataset = Dataset(write(tmp_path / "x.parquet", IDS, row_group_size=30)).map(slow)
    list(loader := Loader(dataset, 7, shuffle=True, transforms=slow))
    stats = loader.stats
    assert (stats.transform, stats.read, stats.decode, stats.gather, stats.transfer) == (
        200,
        0,
        0,
        0,
        0,
    )
    monkeypatch.setattr("gpuloader._base.stats.perf_counter", time.perf_counter)
    list(loader)
    assert loader.stats.read > 0 or device != "cpu" or loader.stats.fallbacks
    assert (loader.stats.transfer > 0) == (device != "cpu")


def test_stages_are_nvtx_ranges(simulated):
    list(Loader(IDS, 7, shuffle=True))
    counts = Counter(simulated.ranges)
    starts = [counts[f"gpuloader {stage}"] for stage in ("decode", "transfer", "gather", "wait")]
    assert all(starts) and sum(starts) == counts[None]


def test_nothing_to_peek_at():
    with pytest.raises(ValueError, match="empty"):
        Loader({"id": pa.array([], pa.int8())}, 1).peek()


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"batch_size": 0}, "batch_size must be at least 1, not 0"),
        ({"batch_size": 2.5}, "batch_size must be an integer"),
        ({"shuffle": "yes"}, "shuffle must be"),
        ({"seed": None}, "seed must be an integer"),
        ({"threads": 0}, "threads must be at least 1"),
        ({"buffer_bytes": -1}, "buffer_bytes must be at least 1"),
        ({"rank": 1}, "together"),
        ({"world_size": 2}, "together"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"rank": 0, "world_size": 101}, "drop_last"),
        ({"device": "cuda"}, "cannot use device 'cuda'"),
        ({"device": "tpu"}, "device must be"),
    ],
)
def test_bad_arguments(settings, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        Loader(IDS, **{"batch_size": 2, **settings})
