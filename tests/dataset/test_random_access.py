"""Indexing, subsets, splits, resamples and mixes."""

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

KINDS = ["parquet", "memory", "kept", "disk"]


def dataset_of(table, kind, folder, seed=0):
    if kind == "memory":
        return Dataset(table, fill_null=FILL)
    dataset = Dataset(write_randomly(np.random.default_rng(seed), table, folder), fill_null=FILL)
    return dataset if kind == "parquet" else dataset.cache(folder if kind == "disk" else None)


def ids(dataset):
    return dataset.column("id").tolist()


@pytest.mark.parametrize("seed", range(20))
def test_rows_of_any_type_come_in_the_order_asked(tmp_path, seed):
    table, rng = table_of_any_types(seed, 150), np.random.default_rng(seed)
    dataset, whole = dataset_of(table, KINDS[seed % 4], tmp_path, seed), expected_columns(table)
    mask = rng.random(150) < 0.3
    choices = [rng.integers(-150, 150, 200), [149, 0], [7], [], slice(None), slice(140, 3, -7)]
    for rows in [*choices, slice(-5, 900), mask, range(3, 90, 2)]:
        numbers = np.arange(150)[rows].tolist()
        expected = {name: [values[row] for row in numbers] for name, values in whole.items()}
        assert_same(loaded_columns([dataset[rows]]), expected)
        assert_same(loaded_columns([dataset.subset(rows)[:]]), expected)
        if numbers:
            assert_same(loaded_columns(Loader(dataset.subset(rows), 16)), expected)
    for name, values in whole.items():
        assert repr(dataset.column(name).tolist()) == repr(values)
        one = dataset[-3][name]
        assert repr(one.tolist() if hasattr(one, "tolist") else one) == repr(values[-3])
    assert [row["id"] for row in dataset] == list(range(150))


def test_only_what_is_needed_is_read():
    dataset = Dataset(source := Counting())
    parts = dataset.split([0.5, 0.5])
    subset = dataset.subset(slice(250, 350))
    assert mix(parts).resample(10) and not source.reads
    assert dataset[[905, 3, 4]]["twice"].tolist() == [1810, 6, 8]
    assert column_of(Loader(subset, 30)) == list(range(250, 350))
    assert sorted(partition for partition, _ in source.reads) == [0, 2, 3, 9]
    source.reads.clear()
    assert dataset.column("twice").tolist() == list(range(0, 2000, 2))
    assert {tuple(columns) for _, columns in source.reads} == {("twice",)}


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_taken_is_the_callers_own(tmp_path, kind):
    dataset = dataset_of(pa.table({"id": [1, 2], "b": [3, 4], "x": [[1], [2]]}), kind, tmp_path)
    for table in (dataset[:], Loader(dataset, 2).peek(), dataset.map(lambda table: table)[:]):
        table["id"][:] = table["x"].values[:] = 0
    dataset.column("b")[:] = 0
    assert loaded_columns([dataset[:]]) == {"id": [1, 2], "b": [3, 4], "x": [[1], [2]]}


def test_row_index_survives_filters_and_subsets(tmp_path):
    path = write(tmp_path / "x.parquet", {"id": range(100)}, row_group_size=9)
    dataset = Dataset(path, filter=pc.field("id") >= 40, row_index="row").subset([30, 2, 2])
    assert loaded_columns([dataset[:]]) == {"id": [70, 42, 42], "row": [70, 42, 42]}
    assert ids(dataset.subset([1, 0]).subset(slice(1))) == [42]


def test_it_is_a_map_style_torch_dataset(tmp_path):
    from torch.utils.data import DataLoader

    dataset = Dataset(write(tmp_path / "x.parquet", {"id": range(50), "t": ["a"] * 50}))
    batches = list(DataLoader(dataset.cache(tmp_path), 16, shuffle=True, num_workers=2))
    assert sorted(column_of(batches)) == list(range(50)) and batches[-1]["t"] == ["a", "a"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda d: d[4], IndexError, "no row 4 in a dataset of 4"),
        (lambda d: d[[0, -5]], IndexError, "no row -5"),
        (lambda d: d[[True]], IndexError, "mask has 1 entries"),
        (lambda d: d[[0.5]], TypeError, "integers or bools"),
        (lambda d: d["id"], TypeError, r"column\('id'\)"),
        (lambda d: d.column("di"), ValueError, "'di'"),
        (lambda d: d.split([0.5, 0.4]), ValueError, "add up to 1"),
        (lambda d: d.split([1.5, -0.5]), ValueError, "none below 0"),
        (lambda d: d.split([1], stratify="id", by="id"), ValueError, "not both"),
        (lambda d: d.split([1], by="x"), ValueError, "not one value a row"),
        (lambda d: d.folds(1), ValueError, "count"),
        (lambda d: d.resample(weights=[1, 2]), ValueError, "4 numbers"),
        (lambda d: d.resample(weights=[1, 2, -1, 0]), DataError, "one is -1"),
        (lambda d: d.resample(weights=[0] * 4), DataError, "add up to 0"),
        (lambda d: mix([d, {"id": [0.5]}]), ValueError, "'id' is int64 in dataset 0"),
        (lambda d: mix([d, d], [1]), ValueError, "2 datasets and 1 weights"),
        (lambda d: mix([d, d.subset([])], [1, 1]), ValueError, "dataset 1 is empty"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(Dataset({"id": range(4), "x": [[1]] * 4}))


def test_a_split_has_each_row_once_whatever_the_row_groups(tmp_path):
    columns = {"id": np.arange(200_003)}
    parts = list(map(ids, Dataset(columns).split([0.7, 0.2, 0, 0.1], seed=3)))
    assert list(map(len, parts)) == [140_002, 40_001, 0, 20_000]
    assert sorted(row for part in parts for row in part) == list(range(200_003))
    assert parts[3] == sorted(parts[3]) and 0.49 < np.mean(parts[3]) / 200_003 < 0.51
    assert len(set(np.diff(parts[3]))) > 30
    files = Dataset(write(tmp_path / "x.parquet", columns, row_group_size=7001))
    assert ids(pickle.loads(pickle.dumps(files.split([0.7, 0.2, 0, 0.1], seed=3)[1]))) == parts[1]
    assert ids(files.split([0.7, 0.2, 0, 0.1], seed=4)[1]) != parts[1]


def test_draws_are_pinned():
    """A change here moves users' test rows into their training sets."""
    dataset = Dataset({"id": range(20), "k": [f"u{i % 7}" for i in range(20)]})
    draws = [dataset.split([0.75, 0.25], **how)[1] for how in ({}, {"stratify": "k"}, {"by": "k"})]
    draws += [dataset.resample(4), dataset.resample(4, weights="id"), mix([dataset], num_rows=4)]
    assert list(map(ids, draws)) == [
        [0, 5, 6, 7, 13],
        [0, 3, 4, 8, 12, 16],
        [6, 13],
        [0, 2, 4, 17],
        [5, 16, 17, 19],
        [0, 4, 13, 19],
    ]


@pytest.mark.parametrize("as_text", [False, True])
def test_stratified_split(as_text):
    labels = np.random.default_rng(0).choice(4, 150_000, p=[0.9, 0.09, 0.0099, 0.0001])
    labels = labels.astype(str) if as_text else labels
    _, test = Dataset({"y": labels}).split([0.8, 0.2], stratify="y")
    found = Counter(test.column("y").tolist())
    assert all(abs(found[y] - n / 5) < 1 for y, n in Counter(labels.tolist()).items())
    _, rare = Dataset({"y": range(1000)}).split([0.8, 0.2], stratify="y")
    assert 150 < len(rare) < 250


def test_a_key_stays_on_one_side_in_any_dataset():
    users = np.random.default_rng(0).integers(0, 2000, 20_000)
    parts = Dataset({"user": users}).split([0.8, 0.2], by="user")
    train, test = (set(part.column("user").tolist()) for part in parts)
    assert not train & test and sum(map(len, parts)) == 20_000 and 340 < len(test) < 460
    _, later = Dataset({"user": users[:999].astype("i4")}).split([0.8, 0.2], by="user")
    assert set(later.column("user").tolist()) == test & set(users[:999].tolist())


def test_folds():
    dataset, tests = Dataset({"id": np.arange(70_001), "y": np.arange(70_001) < 50}), []
    for train, test in dataset.folds(5, stratify="y"):
        assert sorted(ids(train) + ids(test)) == list(range(70_001))
        assert test.column("y").sum() == 10
        tests += ids(test)
    assert sorted(tests) == list(range(70_001))


@pytest.mark.parametrize("rows", [0, 1000, 70_000, 300_001])
def test_a_row_is_drawn_its_expected_number_of_times(rows):
    weights = np.random.default_rng(0).exponential(size=70_000) * (np.arange(70_000) % 5 > 0)
    dataset = Dataset({"id": np.arange(70_000), "w": weights, "y": np.arange(70_000) % 100 == 0})
    balanced = np.where(np.arange(70_000) % 100, 1, 99)
    cases = {"weights": "w"}, {"weights": weights}, {"balance": "y"}, {}
    for how, shares in zip(cases, [weights, weights, balanced, np.ones(70_000)], strict=True):
        counts = np.bincount(dataset.resample(rows, **how).column("id"), minlength=70_000)
        assert counts.sum() == rows and not counts[shares == 0].any()
        assert abs(counts - shares / shares.sum() * rows).max() < 1.001


@pytest.mark.parametrize("shuffle", [False, True])
def test_small_parts_are_spread_over_the_epoch(tmp_path, shuffle):
    large = Dataset(write(tmp_path / "x.parquet", {"id": np.arange(20_000)}, row_group_size=100))
    mixed = mix([large, {"id": [-1, -2, -3]}], [9, 1], num_rows=30_000)
    found = np.array(column_of(Loader(mixed, 100, shuffle=shuffle, buffer_bytes=64_000)))
    assert Counter(found[found < 0].tolist()) == {-1: 1000, -2: 1000, -3: 1000}
    assert set(Counter(Counter(found[found >= 0].tolist()).values()).items()) == {
        (1, 13_000),
        (2, 7000),
    }
    assert abs((found < 0).reshape(10, -1).mean(1) - 0.1).max() < 0.02


def test_repeats_of_a_rare_class_are_spread_by_a_shuffle(tmp_path):
    path = write(tmp_path / "x.parquet", {"y": np.arange(20_000) < 50}, row_group_size=100)
    loader = Loader(Dataset(path).resample(balance="y"), 100, shuffle=True, buffer_bytes=16_000)
    assert abs(np.reshape(column_of(loader, "y"), (5, -1)).mean(1) - 0.5).max() < 0.15


VIEWS = {
    "split": lambda d: d.split([0.7, 0.3])[0],
    "reordered": lambda d: d.subset(np.random.default_rng(0).integers(0, 300, 250)),
    "resample": lambda d: d.resample(400, weights=np.arange(300.0) ** 4),
    "mix": lambda d: mix([d.subset(slice(280)), d.subset([299, 290])], [3, 1], num_rows=333),
    "stacked": lambda d: mix(d.map(lambda table: table).split([0.5, 0.5]), [1, 3]).subset(
        slice(None, 9, -1)
    ),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shuffle", [False, True])
def test_views_keep_the_guarantees(tmp_path, view, kind, shuffle):
    dataset = VIEWS[view](dataset_of(table_of_any_types(3, 300, 2), kind, tmp_path))
    check_ranks_and_resume(dataset, ids(dataset), shuffle=shuffle, buffer_bytes=60_000)


@pytest.mark.parametrize("view", VIEWS)
def test_views_on_each_device(device, tmp_path, view):
    table = table_of_any_types(5, 300, 4)
    dataset, whole = VIEWS[view](dataset_of(table, "parquet", tmp_path)), expected_columns(table)
    found = loaded_columns(Loader(dataset, 32, shuffle=True))
    assert sorted(found["id"]) == sorted(ids(dataset))
    assert_same(found, {name: [rows[i] for i in found["id"]] for name, rows in whole.items()})


def test_the_state_of_another_split_is_refused():
    first, second = Dataset({"id": range(100)}).split([0.5, 0.5])
    with pytest.raises(ValueError, match="data"):
        Loader(second, 5).load_state_dict(Loader(first, 5).state_dict())


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_global_shuffle_is_a_true_permutation(tmp_path, kind):
    table = pa.table({"id": np.arange(5000), "b": np.arange(5000), "x": [[i] for i in range(5000)]})
    dataset = dataset_of(table, kind, tmp_path)
    loader = Loader(dataset, 100, shuffle="global", buffer_bytes=20_000)
    first, second = loaded_columns(loader), column_of(loader)
    assert first["x"] == [[i] for i in first["b"]] and first["id"] == first["b"] != second
    assert abs(np.corrcoef(second[1:], second[:-1])[0, 1]) < 0.05
    assert len({row // 100 for row in second[:100]}) > 38
    assert column_of(Loader(dataset, 64, shuffle="global")) == first["id"]
    part = dataset.subset(slice(300))
    check_ranks_and_resume(part, list(range(300)), shuffle="global", buffer_bytes=20_000)


def test_a_global_shuffle_needs_random_access():
    with pytest.raises(ValueError, match=r"call cache\(\)"):
        Loader(Counting(), 5, shuffle="global")
