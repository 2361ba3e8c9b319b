"""`state_dict`, `load_state_dict` and `skip`."""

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


def state_after(loader, steps):
    batches = iter(loader)
    taken = list(itertools.islice(batches, steps))
    return taken, json.loads(json.dumps(loader.state_dict()))


def resumed(state, *arguments, **settings):
    loader = Loader(*arguments, **settings)
    loader.load_state_dict(state)
    return loader


@pytest.mark.parametrize("shuffle", [False, True, "local"])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("in_memory", [False, True])
def test_the_rest_is_the_unbroken_run_from_every_batch(tmp_path, shuffle, drop_last, in_memory):
    source = IDS if in_memory else write(tmp_path / "x.parquet", IDS, row_group_size=13)
    settings = {
        "shuffle": shuffle,
        "drop_last": drop_last,
        "buffer_bytes": 700,
        "rank": 1,
        "world_size": 2,
    }
    unbroken, states, epochs = Loader(source, 7, **settings), [], [[], [], []]
    for number, epoch in enumerate(epochs):
        states.append((number, 0, unbroken.state_dict()))
        for batch in unbroken:
            epoch.append(batch["id"].tolist())
            states.append((number, len(epoch), unbroken.state_dict()))

    for number, steps, state in (each for each in states if each[0] < 2):
        loader = resumed(state, source, 7, **settings)
        assert loader.state_dict() == state
        assert loader.peek()["id"].tolist() == [*epochs[number][steps:], epochs[number + 1][0]][0]
        if steps % 2:
            loader.set_epoch(number)
        assert [batch["id"].tolist() for batch in loader] == epochs[number][steps:]
        assert [batch["id"].tolist() for batch in loader] == epochs[number + 1]


@pytest.mark.parametrize("seed", range(12))
def test_world_and_batch_size_change_again_and_again(device, tmp_path, seed):
    pick, table = random.Random(seed).choice, table_of_any_types(seed, 230, columns=3)
    source = write_randomly(np.random.default_rng(seed), table, tmp_path) if seed % 3 else table
    dataset = Dataset(source, fill_null=FILL)
    settings = {
        "shuffle": [True, True, "local", False][seed % 4],
        "buffer_bytes": pick([20_000, 1 << 30]),
    }
    state, batches = Loader(dataset, 1, **settings).state_dict(), []
    for steps in (2, 0, 1, 3, None):
        size, world = pick([2, 5, 9]), pick([1, 2, 3])
        loaders = [
            resumed(state, dataset, size, rank=n, world_size=world, **settings)
            for n in range(world)
        ]
        taken, (state, *others) = zip(*(state_after(each, steps) for each in loaders), strict=True)
        assert len({len(each) for each in taken}) == 1
        assert all(other == state for other in others) and len(json.dumps(state)) < 300
        batches += [batch for each in taken for batch in each]

    found = loaded_columns(batches)
    assert sorted(found["id"]) == list(range(230))
    assert_same(
        found, {n: [rows[i] for i in found["id"]] for n, rows in expected_columns(table).items()}
    )
    fresh = Loader(dataset, size, rank=0, world_size=world, **settings)
    fresh.set_epoch(1)
    assert column_of(loaders[0]) == column_of(fresh)


def test_a_rest_that_cannot_be_shared_out_is_refused():
    _, state = state_after(Loader(IDS, 7), 14)
    loader = resumed(state, IDS, 7, rank=0, world_size=3)
    with pytest.raises(ValueError, match=r"rest of epoch 0 .*2 rows .*3 ranks.*set_epoch\(1\)"):
        list(loader)
    loader.set_epoch(1)
    assert len(list(loader)) == 5


def test_a_batch_that_fails_is_still_owed():
    from gpuloader.torch import Loader

    loader = Loader(IDS, 10).map(lambda x, _: 1 / (x["id"][0].item() - 30))
    with pytest.raises(ZeroDivisionError):
        list(loader)
    assert column_of(resumed(loader.state_dict(), IDS, 10)) == list(range(30, 100))


class Recording(Source):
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
    unbroken, source = Loader(Recording(), 50, **settings), Recording()
    epochs = column_of(unbroken), column_of(unbroken)
    loader = Loader(source, 50, **settings)
    loader.skip(700)
    loader.skip(60)
    assert column_of(resumed(loader.state_dict(), source, 50, **settings)) == epochs[0][38_000:]
    assert len(source.reads) == 20
    loader.skip(40)
    assert loader.state_dict()["epoch"] == 1
    loader.set_epoch(0)
    loader.skip(800 + 3)
    assert column_of(loader) == epochs[1][150:]


def test_each_rank_reads_its_own_share():
    for rank in range(7):
        source = Recording()
        list(Loader(source, 50, shuffle=True, buffer_bytes=32_000, rank=rank, world_size=7))
        assert len(source.reads) <= 400 / 7 + 2


@pytest.fixture
def folder(tmp_path):
    for day in (1, 2):
        write(tmp_path / "a" / f"day={day}" / "0.parquet", {"id": range(50 * day, 50 * day + 50)})
    return tmp_path / "a"


@pytest.mark.parametrize(
    ("options", "settings", "complaint"),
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
def test_other_settings_are_refused_by_name(folder, options, settings, complaint):
    _, state = state_after(Loader(folder, 7, shuffle=True), 3)
    with pytest.raises(ValueError, match=complaint):
        resumed(state, Dataset(folder, **options), 7, **{"shuffle": True, **settings})


def test_moved_files_are_accepted_and_changed_ones_refused(folder):
    taken, state = state_after(Loader(folder, 7, shuffle=True), 3)
    moved = shutil.copytree(folder, folder.with_name("b"), copy_function=shutil.copy)
    rest = list(resumed(state, moved, 7, shuffle=True, threads=1))
    assert rows_of(taken + rest) == rows_of(Loader(folder, 7, shuffle=True))
    (moved / "day=2").rename(moved / "day=3")
    write(folder / "day=1" / "0.parquet", {"id": range(51, 101)})
    for other in (moved, folder):
        with pytest.raises(ValueError, match="the data or the filter differs"):
            resumed(state, other, 7, shuffle=True)


def test_other_rows_of_the_same_number_are_refused(folder):
    pairs = [
        ({"id": np.arange(9999)}, {"id": np.arange(9999)[::-1]}),
        ({"s": ["a", None]}, {"s": ["b", None]}),
        [Dataset(folder, filter=pc.field("id") != each) for each in (60, 61)],
    ]
    for first, second in pairs:
        state = Loader(first, 1).state_dict()
        resumed(state, first, 1, buffer_bytes=999)
        with pytest.raises(ValueError, match="the data or the filter differs"):
            resumed(state, second, 1)


@pytest.mark.parametrize(
    ("change", "complaint"),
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
def test_bad_states(change, complaint):
    _, state = state_after(Loader(IDS, 7), 3)
    with pytest.raises(ValueError, match=complaint):
        resumed(state | change, IDS, 7)
    with pytest.raises(ValueError, match="not a loader's state"):
        resumed({"model": state}, IDS, 7)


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
    loader = resumed(state, data, 4, shuffle=True, seed=5, buffer_bytes=9000, rank=2, world_size=3)
    assert column_of(loader) == [30, 22, 28, 27, 31, 21, 24, 20, 17]


SMALL_WINDOWS = {"shuffle": True, "buffer_bytes": 200}


def test_another_batch_size_cuts_the_same_order_anew():
    """A batch of 31 spans several of the first leg's windows."""
    _, state = state_after(Loader(IDS, 2, **SMALL_WINDOWS), 3)
    assert state["cut"][0] * 2 < 31 / 3
    batches = list(resumed(state, IDS, 31, **SMALL_WINDOWS))
    assert [batch.num_rows for batch in batches] == [31, 31, 31, 1]
    assert column_of(batches) == column_of(Loader(IDS, 2, **SMALL_WINDOWS))[6:]


def test_a_skip_may_pass_whole_epochs():
    skipping, unbroken = (Loader(IDS, 30, shuffle=True) for _ in range(2))
    skipping.skip(3 * 4 + 1)
    assert column_of(skipping) == [column_of(unbroken) for _ in range(4)][3][30:]


def test_a_leg_of_no_steps_fixes_nothing():
    loader = Loader(IDS, 7, shuffle=True)
    fresh = loader.state_dict()
    loader.skip(0)
    assert loader.state_dict() == fresh


def test_a_local_shuffle_needs_the_same_buffer_too():
    _, state = state_after(Loader(IDS, 7, shuffle="local"), 3)
    with pytest.raises(ValueError, match="buffer_bytes was"):
        resumed(state, IDS, 7, shuffle="local", buffer_bytes=999)


def test_the_end_of_an_older_pass_leaves_the_state_of_a_newer_one():
    loader = Loader(IDS, 10)
    next(older := iter(loader)), next(newer := iter(loader))
    list(older)
    assert column_of(resumed(loader.state_dict(), IDS, 10)) == column_of(newer) == [*range(10, 100)]


def test_a_new_leg_does_not_repeat_the_draws_of_the_last():
    def noisy(table, rng):
        return {**table, "noise": rng.random(table.num_rows)}

    taken, state = state_after(Loader(IDS, 7, transforms=noisy), 3)
    draws = column_of([*taken, *resumed(state, IDS, 5, transforms=noisy)], "noise")
    assert len(set(draws)) == 100


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_state_from_between_epochs_is_accepted_on_grown_data(tmp_path, shuffle, drop_last):
    settings = {"shuffle": shuffle, "drop_last": drop_last}
    write(tmp_path / "day-1.parquet", {"id": range(95)})
    (loader := Loader(tmp_path, 10, **settings)).set_epoch(3)
    states = [loader.state_dict() for _ in loader]
    after_the_loop = loader.state_dict()
    write(tmp_path / "day-2.parquet", {"id": range(95, 200)})
    (unbroken := Loader(tmp_path, 10, **settings)).set_epoch(4)
    expected = column_of(unbroken)

    for state, passes in [(after_the_loop, [expected]), (states[-1], [[], expected])]:
        loader = Loader(tmp_path, 10, **settings)
        with pytest.warns(UserWarning, match="grown from 95 to 200 rows.*epoch 4"):
            loader.load_state_dict(state)
        loader.load_state_dict(loader.state_dict())
        assert [column_of(loader) for _ in passes] == passes

    with pytest.raises(ValueError, match=r"set_epoch\(3\).*index="):
        loader.load_state_dict(states[4])
    for state in (after_the_loop, states[-1]):
        with pytest.raises(ValueError, match=r"seed was 0 and is 1.*set_epoch\(4\)"):
            Loader(tmp_path, 10, seed=1, **settings).load_state_dict(state)
    with pytest.raises(ValueError, match="rows was 200 and is 95"):
        Loader(tmp_path / "day-1.parquet", 10, **settings).load_state_dict(loader.state_dict())
