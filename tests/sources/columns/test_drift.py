"""The files of one dataset may differ in schema, as long as nothing is lost."""

import math

import numpy as np
import pyarrow as pa
import pytest

from gpuloader import DataError, Dataset, Loader
from tests.helpers import column_of, rows_of, write

ABSENT = object()  # stands for a column that a file of one row lacks
PAIR = pa.list_(pa.int64(), 2)


def write_files(folder, *columns):
    """Write a file for each version of the column `x`, with the file's number as `id`."""
    for number, column in enumerate(columns):
        if column is ABSENT:
            table = {"id": np.full(1, number)}
        else:
            table = {"id": np.full(len(column), number), "x": column}
        if number > 0:  # the order of the columns differs too
            table = dict(reversed(table.items()))
        write(folder / f"{number}.parquet", table)
    return folder


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("first", "second", "unified_type", "expected"),
    [
        (np.int32([1]), [2**60 + 1], "int64", [1, 2**60 + 1]),
        (np.uint8([255]), np.int8([-1]), "int16", [255, -1]),
        (np.float32([0.5]), np.int32([2**30 + 1]), "float64", [0.5, 2.0**30 + 1]),
        ([[1]], pa.array([[2]], pa.large_list(pa.int8())), "list<int64>", [[1], [2]]),
        ([[1]], pa.array([[2, 3]], PAIR), "list<int64>", [[1], [2, 3]]),
        (["a"], pa.array(["b"]).dictionary_encode(), "string", ["a", "b"]),
        (["a"], [b"\xff"], "binary", [b"a", b"\xff"]),
        (np.array([1], "M8[ms]"), np.array([1], "M8[us]"), "int64 timestamp(us)", [1000, 1]),
        (np.array([1], "M8[D]"), np.array([1], "M8[ms]"), "int64 timestamp(ms)", [86_400_000, 1]),
        ([5], [None], "int64", [5, 0]),
        ([5], pa.array([None], pa.float64()), "int64", [5, 0]),
        (["a"], pa.array([None], pa.int32()), "string", ["a", None]),
        ([[1]], pa.array([None], pa.int32()), "list<int64>", [[1], []]),
        ([[[1]]], [[]], "list<list<int64>>", [[[1]], []]),
        ([5], ABSENT, "int64", [5, 0]),
        ([["a"]], ABSENT, "list<string>", [["a"], []]),
        (pa.array([[2, 3]], PAIR), ABSENT, "int64[2]", [[2, 3], [0, 0]]),
        ([5], pa.array([], pa.string()), "int64", [5]),
    ],
)
def test_what_loses_nothing_is_unified(
    device, tmp_path, first, second, unified_type, expected, order
):
    columns = [first, second][::order]
    dataset = Dataset(write_files(tmp_path, *columns), fill_null=0)
    assert dataset.schema["x"].type == unified_type
    assert repr(column_of(Loader(dataset, 2), "x")) == repr(expected[::order])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([1], ["a"]),
        ([2**53 + 1], [0.5]),
        (np.uint64([1]), np.int8([1])),
        ([1], [[1]]),
        ([[1]], [[[1]]]),
        ([1], [[]]),
        (pa.array([[1, 2]], PAIR), pa.array([[1]], pa.list_(pa.int64(), 1))),
        ([1], np.array([1], "M8[ms]")),
        (np.array([1], "m8[ms]"), np.array([1], "M8[ms]")),
        ([1], [{"a": 1}]),
    ],
)
def test_a_conflict_names_both_files_and_the_column(tmp_path, first, second):
    write_files(tmp_path, first, first, [None], second)
    with pytest.raises(DataError, match=r"'x' is .*[03].parquet but .*[03].parquet.*columns="):
        Dataset(tmp_path)
    assert column_of(Loader(Dataset(tmp_path, columns="id"), 2)) == [0, 1, 2, 3]


def test_a_cast_settles_a_conflict(tmp_path):
    write_files(tmp_path, [2**53 + 1], [2.0, None], ["3"])
    dataset = Dataset(tmp_path, dtypes={"x": "int64"}, fill_null=-1)
    assert column_of(Loader(dataset, 3), "x") == [2**53 + 1, 2, -1, 3]


def test_times_cast_to_numbers_keep_one_unit(tmp_path):
    write_files(tmp_path, np.array([1], "M8[ms]"), np.array([1], "M8[us]"))
    assert column_of(Loader(Dataset(tmp_path, dtypes={"x": "float64"}), 2), "x") == [1000, 1]


def test_an_absent_integer_needs_a_fill_before_the_first_batch(tmp_path):
    loader = Loader(write_files(tmp_path, range(999), ABSENT), 1, buffer_bytes=999)
    with pytest.raises(DataError, match=r"1.parquet: column 'x' has nulls.*absent.*fill_null="):
        next(iter(loader))


def test_a_field_that_only_some_files_have_is_null_in_the_others(tmp_path):
    write_files(tmp_path, [[{"a": 1}, {"a": 2}]], [[{"b": 0.5, "a": 3}]], [None], ABSENT)
    rows = rows_of(Loader(Dataset(tmp_path, columns="x.b"), 3))
    assert repr([row["x.b"] for row in rows]) == repr([[math.nan] * 2, [0.5], [], []])
    assert column_of(Loader(tmp_path, 3), "x.a") == [[1, 2], [3], [], []]


def test_files_that_share_no_column_are_no_dataset(tmp_path):
    write(tmp_path / "ratings.parquet", {"score": [0.5]})
    write(tmp_path / "titles.parquet", {"title": ["a"]})
    with pytest.raises(DataError, match=r"titles.parquet shares no column with .*ratings.parquet"):
        Dataset(tmp_path)
