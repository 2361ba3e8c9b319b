"""A loader gives each row once in each epoch, counts its work, and checks its arguments."""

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
def test_each_row_comes_once_with_its_columns_aligned(device, tmp_path, seed):
    rng = np.random.default_rng(seed)
    choose = random.Random(seed).choice
    max_rows = 601 if device == "cpu" else 130
    table = random_table(rng, choose([0, 4, 37, 100, max_rows]))
    is_in_memory = seed % 4 == 0
    source = table if is_in_memory else write_randomly(rng, table, tmp_path)
    dataset = Dataset(source, row_index="row")

    batch_size = choose([1, 2, 7, 64, 1000])
    world_size = choose([1, 1, 2, 3])
    settings = {
        "shuffle": choose([False, True, True, "local"]),
        "buffer_bytes": choose([1, 5_000, 50_000, 500_000, 1 << 30]),
        "threads": choose([1, 2, 5]),
        "drop_last": choose([False, False, True]),
        "world_size": world_size,
    }
    if batch_size == 1 and len(table) % world_size != 0:
        settings["drop_last"] = True  # or the ranks could not take equal steps
    loaders = [Loader(dataset, batch_size, rank=rank, **settings) for rank in range(world_size)]
    expected = [{**row, "row": row["id"]} for row in table.to_pylist()]
    dropped = len(table) % (batch_size * world_size) if settings["drop_last"] else 0

    for _epoch in range(2):
        batches_by_rank = [list(loader) for loader in loaders]
        rows = []
        for loader, batches in zip(loaders, batches_by_rank, strict=True):
            assert len(batches) == len(loader) == len(loaders[0])
            if batches:
                assert batches[0].schema == dataset.schema
            rows += rows_of(batches)
        ids = [row["id"] for row in rows]
        assert len(ids) == len(set(ids)) == len(table) - dropped
        assert rows == [expected[index] for index in ids]
        if not settings["shuffle"]:
            assert ids == list(range(len(ids)))


@pytest.mark.parametrize("buffer_bytes", [20_000, 1 << 30])
def test_the_number_of_threads_changes_no_batch(device, tmp_path, buffer_bytes):
    rng = np.random.default_rng(0)
    folder = write_randomly(rng, random_table(rng, 500), tmp_path)

    def batches_with(threads):
        loader = Loader(folder, 8, shuffle=True, threads=threads, buffer_bytes=buffer_bytes)
        return [rows_of([batch]) for batch in loader]

    assert batches_with(threads=1) == batches_with(threads=2) == batches_with(threads=7)


def test_global_random_generators_are_untouched():
    python_state = random.getstate()
    numpy_state = pickle.dumps(np.random.get_state())
    list(Loader(IDS, 7, shuffle=True))
    assert random.getstate() == python_state
    assert pickle.dumps(np.random.get_state()) == numpy_state


def epoch_ids(epoch, **settings):
    """Return the shuffled ids that a new loader gives when it is set to this epoch."""
    loader = Loader(IDS, 10, shuffle=True, **settings)
    loader.set_epoch(epoch)
    return column_of(loader)


def test_each_pass_is_the_next_epoch():
    assert epoch_ids(0) != epoch_ids(1)
    assert epoch_ids(1) != epoch_ids(1, seed=1)

    # Neither making an iterator nor peeking starts a pass.
    loader = Loader(IDS, 10, shuffle=True)
    started_late = iter(loader)
    assert column_of([loader.peek()]) == epoch_ids(0)[:10]
    assert column_of(loader) == epoch_ids(0)

    next(iter(loader))  # an abandoned pass uses up epoch 1
    assert column_of([loader.peek()]) == epoch_ids(2)[:10]
    assert column_of(started_late) == epoch_ids(2)

    copy = pickle.loads(pickle.dumps(loader))
    assert column_of(copy) == epoch_ids(3)
    assert column_of(loader) == epoch_ids(3)


def test_two_passes_at_once_are_two_epochs(device):
    loader = Loader(IDS, 10, shuffle=True)
    pairs = list(zip(loader, loader, strict=True))
    assert column_of(first for first, _ in pairs) == epoch_ids(0)
    assert column_of(second for _, second in pairs) == epoch_ids(1)


def test_ranks_are_warned_once_after_an_abandoned_pass():
    loader = Loader(IDS, 10, rank=0, world_size=2)

    def abandon_a_pass():
        next(iter(loader))

    with warnings.catch_warnings(record=True, action="always") as caught:
        list(loader)
        list(itertools.islice(loader, len(loader)))  # taking every batch completes a pass
        abandon_a_pass()
        loader.set_epoch(5)  # now the ranks agree again
        abandon_a_pass()
        assert not caught
        abandon_a_pass()
        abandon_a_pass()
    (warning,) = caught
    assert "set_epoch" in str(warning.message)


@pytest.mark.parametrize("settings", [{"buffer_bytes": 80_000}, {"rank": 0, "world_size": 8}])
def test_sorted_data_in_memory_is_mixed_from_end_to_end(settings):
    batch = Loader({"id": np.arange(50_000)}, 500, shuffle=True, **settings).peek()
    rows_from_each_fifth = np.bincount(batch["id"] // 10_000, minlength=5)
    assert rows_from_each_fifth.min() > 60  # an even mix has 100


def test_sorted_files_that_fit_a_window_mix_like_a_true_permutation(tmp_path):
    zeros_then_ones = np.arange(1_000_000) // 500_000
    path = write(tmp_path / "x.parquet", {"y": zeros_then_ones}, row_group_size=10_000)
    ones_by_batch = [batch["y"].sum() for batch in Loader(path, 100, shuffle=True)]
    # Both bounds are about four standard errors.
    binomial_variance = 100 * 0.5 * 0.5
    assert 0.94 < np.var(ones_by_batch) / binomial_variance < 1.06
    correlation_with_last_batch = np.corrcoef(ones_by_batch[1:], ones_by_batch[:-1])[0, 1]
    assert abs(correlation_with_last_batch) < 0.04


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("batch_size", [7, 100])
def test_writing_to_a_batch_touches_nothing_else(device, shuffle, batch_size):
    table = random_table(np.random.default_rng(3), 100, columns=12)
    source_rows = table.to_pylist()
    first_batch, *other_batches = Loader(table, batch_size, shuffle=shuffle)
    other_rows = rows_of(other_batches)
    for array in first_batch.to_dict().values():
        array[...] = True  # a value that suits every dtype
    assert rows_of(other_batches) == other_rows
    assert table.to_pylist() == source_rows


def test_rows_of_uneven_weight_do_not_overfill_a_window(tmp_path):
    for index, length in enumerate([1, 1, 1, 1, 1, 1, 300, 300]):
        write(tmp_path / f"{index}.parquet", {"items": [[0] * length] * 500})
    buffer_bytes = 2 << 20
    loader = Loader(tmp_path, 10, shuffle=True, buffer_bytes=buffer_bytes)
    window_rows = loader._plan_next_epoch().budget.window_rows
    heaviest_row_bytes = (300 + 1) * 8  # its items and its offset
    window_bytes = buffer_bytes // 4
    assert 0.9 < window_rows * heaviest_row_bytes / window_bytes <= 1


def test_stats_count_the_rows_bytes_and_time_of_a_pass():
    loader = Loader(IDS, 7, shuffle=True)
    list(loader)
    stats = loader.stats
    assert stats.rows == 100
    assert stats.bytes == 800
    assert min(stats.decode, stats.gather, stats.wait) > 0


def test_the_time_of_each_stage_is_counted_once(device, tmp_path, monkeypatch):
    """Each thread has a fake clock, which moves only when a transform runs: a second for a row."""
    clock = threading.local()

    def fake_time():
        return getattr(clock, "now", 0)

    def slow_transform(table):
        clock.now = fake_time() + table.num_rows
        return table

    monkeypatch.setattr("gpuloader._base.stats.perf_counter", fake_time)
    dataset = Dataset(write(tmp_path / "x.parquet", IDS, row_group_size=30)).map(slow_transform)
    loader = Loader(dataset, 7, shuffle=True, transforms=slow_transform)
    list(loader)
    stats = loader.stats
    assert stats.transform == 200  # each row meets the dataset's transform and the loader's
    assert stats.read == stats.decode == stats.gather == stats.transfer == 0

    monkeypatch.setattr("gpuloader._base.stats.perf_counter", time.perf_counter)
    list(loader)
    stats = loader.stats
    if device == "cpu":
        assert stats.transfer == 0
        if not stats.fallbacks:  # only our own decoder reads apart from decoding
            assert stats.read > 0
    else:
        assert stats.transfer > 0


def test_stages_are_nvtx_ranges(simulated):
    list(Loader(IDS, 7, shuffle=True))
    counts = Counter(simulated.ranges)
    starts = [counts[f"gpuloader {stage}"] for stage in ("decode", "transfer", "gather", "wait")]
    ends = counts[None]
    assert all(starts)
    assert sum(starts) == ends


def test_peeking_at_an_empty_loader_is_an_error():
    with pytest.raises(ValueError, match="empty"):
        Loader({"id": pa.array([], pa.int8())}, 1).peek()


@pytest.mark.parametrize(
    ("settings", "message"),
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
def test_bad_arguments_are_refused(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Loader(IDS, **{"batch_size": 2, **settings})
