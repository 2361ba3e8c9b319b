"""Indexing, subsets, splits, resamples and mixes give the rows that they promise."""

import pickle
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from gpuloader import DataError, Dataset, Loader, mix
from tests.helpers import Counting, check_ranks_and_resume, column_of, write, write_randomly
from tests.oracle import FILL, assert_same, expected_columns, loaded_columns
from tests.random_types import table_of_any_types

RANDOM_ACCESS_KINDS = ["memory", "cache in memory", "cache on disk"]
KINDS = ["parquet", *RANDOM_ACCESS_KINDS]


def dataset_of(table, kind, folder, seed=0):
    """Return a dataset of the table, stored in the way that `kind` names."""
    if kind == "memory":
        return Dataset(table, fill_null=FILL)
    dataset = Dataset(write_randomly(np.random.default_rng(seed), table, folder), fill_null=FILL)
    if kind == "cache in memory":
        return dataset.cache()
    if kind == "cache on disk":
        return dataset.cache(folder)
    return dataset


def ids_of(dataset):
    return dataset.column("id").tolist()


def take_rows(columns, row_numbers):
    """Take these rows from columns that are Python lists."""
    return {name: [values[row] for row in row_numbers] for name, values in columns.items()}


@pytest.mark.parametrize("seed", range(20))
def test_rows_of_any_type_come_in_the_order_asked(tmp_path, seed):
    table = table_of_any_types(seed, 150)
    dataset = dataset_of(table, KINDS[seed % 4], tmp_path, seed)
    columns = expected_columns(table)
    rng = np.random.default_rng(seed)
    mask = rng.random(150) < 0.3
    selections = [
        rng.integers(-150, 150, 200),
        [149, 0],
        [7],
        [],
        slice(None),
        slice(140, 3, -7),
        slice(-5, 900),
        mask,
        range(3, 90, 2),
    ]
    for selection in selections:
        row_numbers = np.arange(150)[selection].tolist()
        expected = take_rows(columns, row_numbers)
        assert_same(loaded_columns([dataset[selection]]), expected)
        assert_same(loaded_columns([dataset.subset(selection)[:]]), expected)
        if row_numbers:
            assert_same(loaded_columns(Loader(dataset.subset(selection), 16)), expected)

    one_row = dataset[-3]
    for name, values in columns.items():
        assert repr(dataset.column(name).tolist()) == repr(values)
        value = one_row[name]
        if hasattr(value, "tolist"):
            value = value.tolist()
        assert repr(value) == repr(values[-3])
    assert [row["id"] for row in dataset] == list(range(150))


def test_only_the_partitions_and_columns_that_are_needed_are_read():
    source = Counting()
    dataset = Dataset(source)
    parts = dataset.split([0.5, 0.5])
    subset = dataset.subset(slice(250, 350))
    assert len(mix(parts).resample(10)) == 10
    assert not source.reads

    assert dataset[[905, 3, 4]]["twice"].tolist() == [1810, 6, 8]
    assert column_of(Loader(subset, 30)) == list(range(250, 350))
    assert sorted(partition for partition, _ in source.reads) == [0, 2, 3, 9]

    source.reads.clear()
    assert dataset.column("twice").tolist() == list(range(0, 2000, 2))
    assert {tuple(columns) for _, columns in source.reads} == {("twice",)}


@pytest.mark.parametrize("kind", KINDS)
def test_writing_to_rows_that_were_taken_does_not_change_the_dataset(tmp_path, kind):
    dataset = dataset_of(pa.table({"id": [1, 2], "b": [3, 4], "x": [[1], [2]]}), kind, tmp_path)
    for table in (dataset[:], Loader(dataset, 2).peek(), dataset.map(lambda table: table)[:]):
        table["id"][:] = 0
        table["x"].values[:] = 0
    dataset.column("b")[:] = 0
    assert loaded_columns([dataset[:]]) == {"id": [1, 2], "b": [3, 4], "x": [[1], [2]]}


def test_row_index_survives_filters_and_subsets(tmp_path):
    path = write(tmp_path / "x.parquet", {"id": range(100)}, row_group_size=9)
    dataset = Dataset(path, filter=pc.field("id") >= 40, row_index="row").subset([30, 2, 2])
    assert loaded_columns([dataset[:]]) == {"id": [70, 42, 42], "row": [70, 42, 42]}
    assert ids_of(dataset.subset([1, 0]).subset(slice(1))) == [42]


def test_a_dataset_works_as_a_map_style_torch_dataset(tmp_path):
    from torch.utils.data import DataLoader

    dataset = Dataset(write(tmp_path / "x.parquet", {"id": range(50), "t": ["a"] * 50}))
    batches = list(DataLoader(dataset.cache(tmp_path), 16, shuffle=True, num_workers=2))
    assert sorted(column_of(batches)) == list(range(50))
    assert batches[-1]["t"] == ["a", "a"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda data: data[4], IndexError, "no row 4 in a dataset of 4"),
        (lambda data: data[[0, -5]], IndexError, "no row -5"),
        (lambda data: data[[True]], IndexError, "mask has 1 entries"),
        (lambda data: data[[0.5]], TypeError, "integers or bools"),
        (lambda data: data["id"], TypeError, r"column\('id'\)"),
        (lambda data: data.column("di"), ValueError, "'di'"),
        (lambda data: data.split([0.5, 0.4]), ValueError, "add up to 1"),
        (lambda data: data.split([1.5, -0.5]), ValueError, "none below 0"),
        (lambda data: data.split([1], stratify="id", by="id"), ValueError, "not both"),
        (lambda data: data.split([1], by="x"), ValueError, "not one value a row"),
        (lambda data: data.folds(1), ValueError, "count"),
        (lambda data: data.resample(weights=[1, 2]), ValueError, "4 numbers"),
        (lambda data: data.resample(weights=[1, 2, -1, 0]), DataError, "one is -1"),
        (lambda data: data.resample(weights=[0] * 4), DataError, "add up to 0"),
        (lambda data: mix([data, {"id": [0.5]}]), ValueError, "'id' is int64 in dataset 0"),
        (lambda data: mix([data, data], [1]), ValueError, "2 datasets and 1 weights"),
        (lambda data: mix([data, data.subset([])], [1, 1]), ValueError, "dataset 1 is empty"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(Dataset({"id": range(4), "x": [[1]] * 4}))


def test_a_split_has_each_row_once_whatever_the_row_groups(tmp_path):
    rows = 200_003
    columns = {"id": np.arange(rows)}
    fractions = [0.7, 0.2, 0, 0.1]
    parts = [ids_of(part) for part in Dataset(columns).split(fractions, seed=3)]
    assert [len(ids) for ids in parts] == [140_002, 40_001, 0, 20_000]
    assert sorted(row for ids in parts for row in ids) == list(range(rows))

    # A part keeps the order of the rows, and takes them from all over with no fixed stride.
    last_part = parts[3]
    assert last_part == sorted(last_part)
    assert 0.49 < np.mean(last_part) / rows < 0.51
    assert len(set(np.diff(last_part))) > 30

    from_file = Dataset(write(tmp_path / "x.parquet", columns, row_group_size=7001))
    second_part = from_file.split(fractions, seed=3)[1]
    assert ids_of(pickle.loads(pickle.dumps(second_part))) == parts[1]
    assert ids_of(from_file.split(fractions, seed=4)[1]) != parts[1]


def test_draws_are_pinned():
    """A change here moves users' test rows into their training sets."""
    dataset = Dataset({"id": range(20), "k": [f"u{i % 7}" for i in range(20)]})
    assert ids_of(dataset.split([0.75, 0.25])[1]) == [0, 5, 6, 7, 13]
    assert ids_of(dataset.split([0.75, 0.25], stratify="k")[1]) == [0, 3, 4, 8, 12, 16]
    assert ids_of(dataset.split([0.75, 0.25], by="k")[1]) == [6, 13]
    assert ids_of(dataset.resample(4)) == [0, 2, 4, 17]
    assert ids_of(dataset.resample(4, weights="id")) == [5, 16, 17, 19]
    assert ids_of(mix([dataset], num_rows=4)) == [0, 4, 13, 19]


@pytest.mark.parametrize("as_text", [False, True])
def test_a_stratified_split_divides_each_class_to_within_a_row(as_text):
    labels = np.random.default_rng(0).choice(4, 150_000, p=[0.9, 0.09, 0.0099, 0.0001])
    if as_text:
        labels = labels.astype(str)
    _, test = Dataset({"y": labels}).split([0.8, 0.2], stratify="y")
    test_counts = Counter(test.column("y").tolist())
    for label, count in Counter(labels.tolist()).items():
        assert abs(test_counts[label] - count / 5) < 1

    # Classes of a single row must not all be rounded to the same side.
    _, test = Dataset({"y": range(1000)}).split([0.8, 0.2], stratify="y")
    assert 150 < len(test) < 250


def test_a_split_by_key_puts_a_key_on_the_same_side_in_any_dataset():
    def users_in(dataset):
        return set(dataset.column("user").tolist())

    users = np.random.default_rng(0).integers(0, 2000, 20_000)
    train, test = Dataset({"user": users}).split([0.8, 0.2], by="user")
    test_users = users_in(test)
    assert users_in(train).isdisjoint(test_users)
    assert len(train) + len(test) == 20_000
    assert 340 < len(test_users) < 460  # about a fifth of the 2000

    fewer_users = users[:999].astype("int32")
    _, other_test = Dataset({"user": fewer_users}).split([0.8, 0.2], by="user")
    assert users_in(other_test) == test_users & set(fewer_users.tolist())


def test_stratified_folds_test_each_row_once():
    ids = np.arange(70_001)
    dataset = Dataset({"id": ids, "y": ids < 50})
    tested_ids = []
    for train, test in dataset.folds(5, stratify="y"):
        assert sorted(ids_of(train) + ids_of(test)) == ids.tolist()
        assert test.column("y").sum() == 10
        tested_ids += ids_of(test)
    assert sorted(tested_ids) == ids.tolist()


@pytest.mark.parametrize("rows", [0, 1000, 70_000, 300_001])
def test_a_row_is_drawn_its_expected_number_of_times(rows):
    ids = np.arange(70_000)
    weights = np.random.default_rng(0).exponential(size=len(ids))
    weights[::5] = 0
    is_rare = ids % 100 == 0
    dataset = Dataset({"id": ids, "w": weights, "y": is_rare})
    options_and_shares = [
        ({"weights": "w"}, weights),
        ({"weights": weights}, weights),
        ({"balance": "y"}, np.where(is_rare, 99, 1)),
        ({}, np.ones(len(ids))),
    ]
    for options, shares in options_and_shares:
        counts = np.bincount(dataset.resample(rows, **options).column("id"), minlength=len(ids))
        assert counts.sum() == rows
        assert not counts[shares == 0].any()
        expected_counts = shares / shares.sum() * rows
        assert abs(counts - expected_counts).max() < 1.001


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_small_dataset_in_a_mix_is_spread_over_the_epoch(tmp_path, shuffle):
    large = Dataset(write(tmp_path / "x.parquet", {"id": np.arange(20_000)}, row_group_size=100))
    small = {"id": [-1, -2, -3]}
    mixed = mix([large, small], [9, 1], num_rows=30_000)
    ids = np.array(column_of(Loader(mixed, 100, shuffle=shuffle, buffer_bytes=64_000)))
    is_from_small = ids < 0
    assert Counter(ids[is_from_small].tolist()) == {-1: 1000, -2: 1000, -3: 1000}

    # The large dataset's 27,000 draws take each of its rows once or twice.
    times_drawn = Counter(ids[~is_from_small].tolist())
    assert Counter(times_drawn.values()) == {1: 13_000, 2: 7000}

    share_in_each_tenth = is_from_small.reshape(10, -1).mean(axis=1)
    assert abs(share_in_each_tenth - 0.1).max() < 0.02


def test_repeats_of_a_rare_class_are_spread_by_a_shuffle(tmp_path):
    path = write(tmp_path / "x.parquet", {"y": np.arange(20_000) < 50}, row_group_size=100)
    loader = Loader(Dataset(path).resample(balance="y"), 100, shuffle=True, buffer_bytes=16_000)
    share_in_each_fifth = np.reshape(column_of(loader, "y"), (5, -1)).mean(axis=1)
    assert abs(share_in_each_fifth - 0.5).max() < 0.15


def uneven_mix(data):
    return mix([data.subset(slice(280)), data.subset([299, 290])], [3, 1], num_rows=333)


def stack_of_views(data):
    """Return a reversed slice of a mix of the halves of a mapped dataset."""
    halves = data.map(lambda table: table).split([0.5, 0.5])
    return mix(halves, [1, 3]).subset(slice(None, 9, -1))


# Each function makes a view of a dataset of 300 rows.
VIEWS = {
    "split": lambda data: data.split([0.7, 0.3])[0],
    "reordered": lambda data: data.subset(np.random.default_rng(0).integers(0, 300, 250)),
    "resample": lambda data: data.resample(400, weights=np.arange(300.0) ** 4),
    "mix": uneven_mix,
    "stacked": stack_of_views,
}


@pytest.fixture(scope="module")
def narrow_table():
    return table_of_any_types(3, 300, columns=2)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shuffle", [False, True])
def test_views_are_sharded_and_resumed(tmp_path, narrow_table, view, kind, shuffle):
    dataset = VIEWS[view](dataset_of(narrow_table, kind, tmp_path))
    check_ranks_and_resume(dataset, ids_of(dataset), shuffle=shuffle, buffer_bytes=60_000)


@pytest.mark.parametrize("view", VIEWS)
def test_views_give_the_right_rows_on_each_device(device, tmp_path, view):
    table = table_of_any_types(5, 300, columns=4)
    dataset = VIEWS[view](dataset_of(table, "parquet", tmp_path))
    found = loaded_columns(Loader(dataset, 32, shuffle=True))
    assert sorted(found["id"]) == sorted(ids_of(dataset))
    assert_same(found, take_rows(expected_columns(table), found["id"]))


def test_the_state_of_another_split_is_refused():
    first, second = Dataset({"id": range(100)}).split([0.5, 0.5])
    with pytest.raises(ValueError, match="data"):
        Loader(second, 5).load_state_dict(Loader(first, 5).state_dict())


@pytest.mark.parametrize("kind", RANDOM_ACCESS_KINDS)
def test_a_global_shuffle_is_a_true_permutation(tmp_path, kind):
    table = pa.table({"id": np.arange(5000), "b": np.arange(5000), "x": [[i] for i in range(5000)]})
    dataset = dataset_of(table, kind, tmp_path)
    loader = Loader(dataset, 100, shuffle="global", buffer_bytes=20_000)
    first_epoch = loaded_columns(loader)
    first_ids = first_epoch["id"]
    assert first_epoch["b"] == first_ids
    assert first_epoch["x"] == [[i] for i in first_ids]

    second_ids = column_of(loader)
    assert second_ids != first_ids
    assert abs(np.corrcoef(second_ids[1:], second_ids[:-1])[0, 1]) < 0.05
    hundreds_in_first_batch = {row // 100 for row in second_ids[:100]}
    assert len(hundreds_in_first_batch) > 38  # chance gives 43 of the 50

    # The order depends on neither the batch size nor the buffer.
    assert column_of(Loader(dataset, 64, shuffle="global")) == first_ids
    subset = dataset.subset(slice(300))
    check_ranks_and_resume(subset, list(range(300)), shuffle="global", buffer_bytes=20_000)


def test_a_global_shuffle_needs_random_access():
    with pytest.raises(ValueError, match=r"call cache\(\)"):
        Loader(Counting(), 5, shuffle="global")
