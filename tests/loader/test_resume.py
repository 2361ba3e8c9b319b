"""A loader goes on exactly from a state or a skip, and refuses a state that does not fit it."""

import itertools
import json
import random
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from gpuloader import Dataset, Loader, Source
from tests.helpers import column_of, rows_of, write, write_randomly
from tests.oracle import FILL, assert_same, expected_columns, loaded_columns
from tests.random_types import table_of_any_types

IDS = {"id": np.arange(100)}


def take_steps(loader, steps):
    """Take `steps` batches, or all if that is None, and return them with the state after them."""
    batches = iter(loader)
    taken = list(itertools.islice(batches, steps))
    return taken, json.loads(json.dumps(loader.state_dict()))


def resume(state, *arguments, **settings):
    """Return a new loader that has loaded the state."""
    loader = Loader(*arguments, **settings)
    loader.load_state_dict(state)
    return loader


@pytest.mark.parametrize("shuffle", [False, True, "local"])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("in_memory", [False, True])
def test_resuming_at_any_batch_continues_the_unbroken_run(tmp_path, shuffle, drop_last, in_memory):
    source = IDS if in_memory else write(tmp_path / "x.parquet", IDS, row_group_size=13)
    settings = {
        "shuffle": shuffle,
        "drop_last": drop_last,
        "buffer_bytes": 700,
        "rank": 1,
        "world_size": 2,
    }
    unbroken = Loader(source, 7, **settings)
    batches_by_epoch = []
    states_by_epoch = []
    for _epoch in range(3):
        batches = []
        states = [unbroken.state_dict()]
        for batch in unbroken:
            batches.append(batch["id"].tolist())
            states.append(unbroken.state_dict())
        batches_by_epoch.append(batches)
        states_by_epoch.append(states)

    for epoch in range(2):
        next_epoch = batches_by_epoch[epoch + 1]
        for steps_taken, state in enumerate(states_by_epoch[epoch]):
            rest_of_epoch = batches_by_epoch[epoch][steps_taken:]
            loader = resume(state, source, 7, **settings)
            assert loader.state_dict() == state
            assert loader.peek()["id"].tolist() == (rest_of_epoch + next_epoch)[0]
            if steps_taken % 2:  # setting the epoch that it is in must not restart that epoch
                loader.set_epoch(epoch)
            assert [batch["id"].tolist() for batch in loader] == rest_of_epoch
            assert [batch["id"].tolist() for batch in loader] == next_epoch


@pytest.mark.parametrize("seed", range(12))
def test_world_size_and_batch_size_may_change_many_times_in_an_epoch(device, tmp_path, seed):
    choose = random.Random(seed).choice
    table = table_of_any_types(seed, 230, columns=3)
    is_in_memory = seed % 3 == 0
    source = table if is_in_memory else write_randomly(np.random.default_rng(seed), table, tmp_path)
    dataset = Dataset(source, fill_null=FILL)
    settings = {
        "shuffle": [True, True, "local", False][seed % 4],
        "buffer_bytes": choose([20_000, 1 << 30]),
    }
    state = Loader(dataset, 1, **settings).state_dict()
    batches = []
    for steps in (2, 0, 1, 3, None):
        batch_size = choose([2, 5, 9])
        world_size = choose([1, 2, 3])
        loaders = [
            resume(state, dataset, batch_size, rank=rank, world_size=world_size, **settings)
            for rank in range(world_size)
        ]
        results = [take_steps(loader, steps) for loader in loaders]
        batches_of_rank_0, state = results[0]
        assert len(json.dumps(state)) < 300
        for rank_batches, rank_state in results:
            assert len(rank_batches) == len(batches_of_rank_0)
            assert rank_state == state
            batches += rank_batches

    found = loaded_columns(batches)
    assert sorted(found["id"]) == list(range(230))
    in_file_order = expected_columns(table)
    expected = {name: [rows[i] for i in found["id"]] for name, rows in in_file_order.items()}
    assert_same(found, expected)

    # The changes leave no trace in the next epoch.
    fresh = Loader(dataset, batch_size, rank=0, world_size=world_size, **settings)
    fresh.set_epoch(1)
    assert column_of(loaders[0]) == column_of(fresh)


def test_resuming_with_fewer_rows_left_than_ranks_is_refused():
    _, state = take_steps(Loader(IDS, 7), 14)
    loader = resume(state, IDS, 7, rank=0, world_size=3)
    with pytest.raises(ValueError, match=r"rest of epoch 0 .*2 rows .*3 ranks.*set_epoch\(1\)"):
        list(loader)
    loader.set_epoch(1)
    assert len(list(loader)) == 5


def test_a_batch_whose_map_failed_comes_again_after_a_resume():
    from gpuloader.torch import Loader

    def fail_at_row_30(features, _target):
        if features["id"][0] == 30:
            raise ZeroDivisionError
        return features

    loader = Loader(IDS, 10).map(fail_at_row_30)
    with pytest.raises(ZeroDivisionError):
        list(loader)
    assert column_of(resume(loader.state_dict(), IDS, 10)) == list(range(30, 100))


class RecordingSource(Source):
    """A source whose `id` counts its 40,000 rows. It lists the partitions that are read."""

    schema = pa.schema({"id": pa.int64()})
    partition_rows = (100,) * 400

    def __init__(self):
        self.reads = []

    def read(self, partition, columns):
        self.reads.append(partition)
        return pa.table({"id": np.arange(100) + 100 * partition})


@pytest.mark.parametrize("shuffle", [False, True])
def test_skipping_and_resuming_read_nothing_of_what_is_passed_over(shuffle):
    settings = {"shuffle": shuffle, "buffer_bytes": 32_000}
    batch_size = 50
    epoch_steps = 800
    unbroken = Loader(RecordingSource(), batch_size, **settings)
    first_epoch = column_of(unbroken)
    second_epoch = column_of(unbroken)

    source = RecordingSource()
    loader = Loader(source, batch_size, **settings)
    loader.skip(700)
    loader.skip(60)
    resumed = resume(loader.state_dict(), source, batch_size, **settings)
    assert column_of(resumed) == first_epoch[760 * batch_size :]
    assert len(source.reads) == 20  # the partitions of the last 40 batches

    loader.skip(40)
    assert loader.state_dict()["epoch"] == 1
    loader.set_epoch(0)
    loader.skip(epoch_steps + 3)
    assert column_of(loader) == second_epoch[3 * batch_size :]


def test_each_rank_reads_only_its_share():
    for rank in range(7):
        source = RecordingSource()
        list(Loader(source, 50, shuffle=True, buffer_bytes=32_000, rank=rank, world_size=7))
        assert len(source.reads) <= 400 / 7 + 2  # it shares a partition at each end


@pytest.fixture
def folder(tmp_path):
    """Write a folder that is partitioned by day, with 50 rows for each of two days."""
    for day in (1, 2):
        write(tmp_path / "a" / f"day={day}" / "0.parquet", {"id": range(50 * day, 50 * day + 50)})
    return tmp_path / "a"


@pytest.mark.parametrize(
    ("dataset_options", "settings", "message"),
    [
        (
            {},
            {"seed": 1, "drop_last": True},
            "seed was 0 and is 1; drop_last was False and is True",
        ),
        ({}, {"shuffle": "local"}, "shuffle was True and is 'local'"),
        ({}, {"buffer_bytes": 999}, "buffer_bytes was 1073741824 and is 999"),
        ({"columns": ["day"]}, {}, "columns, types or fills differ"),
        ({"dtypes": {"id": "int32"}}, {}, "columns, types or fills differ"),
        ({"fill_null": 0}, {}, "columns, types or fills differ"),
        ({"filter": pc.field("day") == 1}, {}, "rows was 100 and is 50"),
    ],
)
def test_other_settings_are_refused_by_name(folder, dataset_options, settings, message):
    _, state = take_steps(Loader(folder, 7, shuffle=True), 3)
    with pytest.raises(ValueError, match=message):
        resume(state, Dataset(folder, **dataset_options), 7, **{"shuffle": True, **settings})


def test_moved_files_are_accepted_and_changed_ones_refused(folder):
    taken, state = take_steps(Loader(folder, 7, shuffle=True), 3)
    moved = shutil.copytree(folder, folder.with_name("b"), copy_function=shutil.copy)
    rest = list(resume(state, moved, 7, shuffle=True, threads=1))
    assert rows_of(taken + rest) == rows_of(Loader(folder, 7, shuffle=True))

    (moved / "day=2").rename(moved / "day=3")
    write(folder / "day=1" / "0.parquet", {"id": range(51, 101)})
    for changed in (moved, folder):
        with pytest.raises(ValueError, match="the data or the filter differs"):
            resume(state, changed, 7, shuffle=True)


def test_other_rows_of_the_same_number_are_refused(folder):
    without_60 = Dataset(folder, filter=pc.field("id") != 60)
    without_61 = Dataset(folder, filter=pc.field("id") != 61)
    pairs = [
        ({"id": np.arange(9999)}, {"id": np.arange(9999)[::-1]}),
        ({"s": ["a", None]}, {"s": ["b", None]}),
        (without_60, without_61),
    ]
    for original, other in pairs:
        state = Loader(original, 1).state_dict()
        resume(state, original, 1, buffer_bytes=999)  # without a shuffle, the buffer may change
        with pytest.raises(ValueError, match="the data or the filter differs"):
            resume(state, other, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "upgrade gpuloader"),
        ({"epoch": -1}, "damaged"),
        ({"legs": [[1, 7]]}, "damaged"),
        ({"legs": [[1, 7, 16]]}, "damaged .16 steps"),
        ({"legs": [[1, 7, -1]]}, "damaged"),
        ({"legs": [[1, 7.5, 3]]}, "damaged"),
        ({"cut": None}, "damaged"),
        ({"cut": [0, 16, 0]}, "damaged"),
        ({"cut": [1, 16]}, "damaged"),
        ({"cut": [1, 16, 10**9]}, "damaged"),
        ({"rows": None}, "damaged"),
    ],
)
def test_a_damaged_or_newer_state_is_refused(change, message):
    _, state = take_steps(Loader(IDS, 7), 3)
    with pytest.raises(ValueError, match=message):
        resume(state | change, IDS, 7)
    with pytest.raises(ValueError, match="not a loader's state"):
        resume({"model": state}, IDS, 7)


def test_a_state_of_format_1_still_resumes():
    """Never edit this: users have such states."""
    state = {
        "version": 1,
        "epoch": 3,
        "legs": [[2, 5, 2], [3, 4, 1]],
        "cut": [4, 16],
        "seed": 5,
        "shuffle": True,
        "drop_last": False,
        "buffer_bytes": 9000,
        "rows": 60,
        "data": "cd11b23286af64ba",
        "columns": "67abbbe61281771c",
    }
    data = {"id": np.arange(60), "words": [["a", "b"][: i % 3] for i in range(60)]}
    loader = resume(state, data, 4, shuffle=True, seed=5, buffer_bytes=9000, rank=2, world_size=3)
    assert column_of(loader) == [30, 22, 28, 27, 31, 21, 24, 20, 17]


SMALL_WINDOWS = {"shuffle": True, "buffer_bytes": 200}


def test_another_batch_size_cuts_the_same_order_into_other_batches():
    """A batch of 31 spans several of the first leg's windows."""
    _, state = take_steps(Loader(IDS, 2, **SMALL_WINDOWS), 3)
    window_steps, _, _ = state["cut"]
    window_rows = 2 * window_steps
    assert 3 * window_rows < 31
    batches = list(resume(state, IDS, 31, **SMALL_WINDOWS))
    assert [batch.num_rows for batch in batches] == [31, 31, 31, 1]
    assert column_of(batches) == column_of(Loader(IDS, 2, **SMALL_WINDOWS))[6:]


def test_a_skip_may_pass_whole_epochs():
    unbroken = Loader(IDS, 30, shuffle=True)
    epochs = [column_of(unbroken) for _ in range(4)]
    epoch_steps = 4
    loader = Loader(IDS, 30, shuffle=True)
    loader.skip(3 * epoch_steps + 1)
    assert column_of(loader) == epochs[3][30:]


def test_skipping_no_steps_leaves_the_state_as_it_was():
    loader = Loader(IDS, 7, shuffle=True)
    fresh = loader.state_dict()
    loader.skip(0)
    assert loader.state_dict() == fresh


def test_a_local_shuffle_needs_the_same_buffer_too():
    _, state = take_steps(Loader(IDS, 7, shuffle="local"), 3)
    with pytest.raises(ValueError, match="buffer_bytes was"):
        resume(state, IDS, 7, shuffle="local", buffer_bytes=999)


def test_the_end_of_an_older_pass_leaves_the_state_of_a_newer_one():
    loader = Loader(IDS, 10)
    older = iter(loader)
    next(older)
    newer = iter(loader)
    next(newer)
    list(older)
    assert column_of(resume(loader.state_dict(), IDS, 10)) == list(range(10, 100))
    assert column_of(newer) == list(range(10, 100))


def test_a_new_leg_does_not_repeat_the_draws_of_the_last():
    def add_noise(table, rng):
        return {**table, "noise": rng.random(table.num_rows)}

    taken, state = take_steps(Loader(IDS, 7, transforms=add_noise), 3)
    rest = list(resume(state, IDS, 5, transforms=add_noise))
    draws = column_of(taken + rest, "noise")
    assert len(set(draws)) == 100


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_state_from_between_epochs_is_accepted_on_grown_data(tmp_path, shuffle, drop_last):
    settings = {"shuffle": shuffle, "drop_last": drop_last}
    write(tmp_path / "day-1.parquet", {"id": range(95)})
    loader = Loader(tmp_path, 10, **settings)
    loader.set_epoch(3)
    states = [loader.state_dict() for _batch in loader]
    in_mid_epoch = states[4]
    at_the_last_batch = states[-1]
    after_the_loop = loader.state_dict()

    write(tmp_path / "day-2.parquet", {"id": range(95, 200)})
    unbroken = Loader(tmp_path, 10, **settings)
    unbroken.set_epoch(4)
    epoch_4 = column_of(unbroken)

    # A state from the last batch first finishes its pass, which has nothing left.
    for state, passes in [(after_the_loop, [epoch_4]), (at_the_last_batch, [[], epoch_4])]:
        loader = Loader(tmp_path, 10, **settings)
        with pytest.warns(UserWarning, match="grown from 95 to 200 rows.*epoch 4"):
            loader.load_state_dict(state)
        loader.load_state_dict(loader.state_dict())
        for expected in passes:
            assert column_of(loader) == expected

    # Still refused are a state from mid-epoch, other settings, and data that has shrunk.
    with pytest.raises(ValueError, match=r"set_epoch\(3\).*index="):
        loader.load_state_dict(in_mid_epoch)
    for state in (after_the_loop, at_the_last_batch):
        with pytest.raises(ValueError, match=r"seed was 0 and is 1.*set_epoch\(4\)"):
            resume(state, tmp_path, 10, seed=1, **settings)
    with pytest.raises(ValueError, match="rows was 200 and is 95"):
        resume(loader.state_dict(), tmp_path / "day-1.parquet", 10, **settings)
