"""Tables in memory and a user's own `Source` load as they are, or are refused with a reason."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpuloader import DataError, Dataset, Loader, Ragged, Source, TensorTable
from tests.helpers import column_of, rows_of, write

COLUMNS = {"id": [0, 1, 2], "items": [[1, 2], [], [3]], "flag": [True, False, True]}


def test_a_dataset_survives_pickling_and_a_change_of_directory(tmp_path, monkeypatch):
    write(tmp_path / "a" / "0.parquet", {"id": [0, 1]})
    monkeypatch.chdir(tmp_path)
    dataset = pickle.loads(pickle.dumps(Dataset("a", dtypes={"id": "int8"})))
    monkeypatch.chdir("/")
    assert column_of(Loader(dataset, 3)) == [0, 1]


@pytest.mark.parametrize(
    "make_table",
    [
        dict,
        pa.table,
        pa.record_batch,
        pl.DataFrame,
        lambda columns: pd.DataFrame(columns, index=[7, 5, 6]),
        lambda columns: TensorTable({**columns, "items": Ragged([1, 2, 3], [0, 2, 2, 3])}),
    ],
)
def test_every_kind_of_table_loads(make_table):
    dataset = pickle.loads(pickle.dumps(Dataset(make_table(COLUMNS))))
    assert rows_of(Loader(dataset, 2)) == pa.table(COLUMNS).to_pylist()


@pytest.mark.parametrize("shuffle", [False, True])
def test_arrays_of_any_layout_load(shuffle):
    grid = np.arange(24).reshape(4, 3, 2)
    columns = {
        "id": grid[:, 0, 0],
        "grid": grid,
        "transposed": grid.T[0].T,
        "empty": grid[:, :0, 0],
        "big_endian": grid[::-1, 1, 1].astype(">i4"),
        "repeated": np.broadcast_to(1.5, 4),
    }
    rows = sorted(rows_of(Loader(columns, 3, shuffle=shuffle)), key=lambda row: row["id"])
    assert rows == [{name: array[i].tolist() for name, array in columns.items()} for i in range(4)]


def test_unwanted_columns_of_a_frame_are_not_converted():
    frame = pd.DataFrame({"id": [1, 2], "mess": [object(), "x"]})
    assert column_of(Loader(Dataset(frame, columns=["id"]), 2)) == [1, 2]
    with pytest.raises(DataError, match=r"'mess'.*columns="):
        Dataset(frame)


def test_a_frame_changed_later_leaves_the_dataset_alone():
    frame = pd.DataFrame({"id": [1, 2]})
    dataset = Dataset(frame)
    frame["id"] = [8, 9]
    assert column_of(Loader(dataset, 2)) == [1, 2]


def test_a_name_with_a_dot_is_not_taken_for_a_field_of_a_struct(tmp_path):
    columns = {"a": [{"b": 1, "c": [2]}] * 2, "a.b": [7, 8], "items": [[1] * 100, [2] * 100]}
    dataset = Dataset(write(tmp_path / "x.parquet", columns), columns=["a.b", "items"])
    assert column_of(Loader(dataset, 2), "a.b") == [7, 8]
    # Only the two numbers, the two offsets and the 200 items are weighed.
    assert dataset._reader.partition_bytes.tolist() == [2 * 8 + 2 * 8 + 200 * 8]


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        (42, "cannot load from a int"),
        ([], "empty"),
        ({}, "no columns"),
        ({"a": [1], "b": [1, 2]}, "equally long"),
        ({"a": 3}, "'a' cannot be read as an array"),
        (
            {"a": pa.array([(1, 2, 3)], pa.month_day_nano_interval())},
            "'a' has type month.*columns=",
        ),
        (pa.table([[1], [2]], ["a", "a"]), "2 columns are called 'a'"),
    ],
)
def test_a_bad_source_is_refused_with_the_reason(source, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        Dataset(source)


@pytest.mark.parametrize("actual_rows", [3, 41])
@pytest.mark.parametrize("buffer_bytes", [1000, 10**6])
def test_a_source_that_miscounts_is_caught(actual_rows, buffer_bytes):
    class Miscounting(Source):
        schema = pa.schema({"id": pa.int64()})
        partition_rows = (40,)

        def read(self, partition, columns):
            return pa.table({"id": range(actual_rows)})

    with pytest.raises(DataError, match=r"partition 0 of Miscounting.* 40 rows"):
        list(Loader(Miscounting(), 10, buffer_bytes=buffer_bytes))


def test_a_source_whose_tables_are_not_of_its_schema_is_caught():
    class Misshapen(Source):
        schema = pa.schema({"x": pa.list_(pa.int64(), 9)})
        partition_rows = (1,)

        def read(self, partition, columns):
            return pa.table({"x": pa.array([[1, 2]], pa.list_(pa.int64(), 2))})

    with pytest.raises(DataError, match=r"Misshapen.*'x'"):
        list(Loader(Misshapen(), 1, shuffle=True))


@pytest.mark.parametrize("name", ["criteo-spark"])
def test_public_data_is_shuffled_with_its_columns_aligned(shared_data, name):
    files = sorted((shared_data / name).glob("*.parquet"))
    expected = pa.concat_tables(pq.read_table(file) for file in files)
    dataset = Dataset(shared_data / name, row_index="row")
    batches = list(Loader(dataset, 1000, shuffle=True, buffer_bytes=1 << 25))
    order = column_of(batches, "row")
    assert sorted(order) == list(range(len(expected)))
    assert order != sorted(order)
    for column in expected.column_names:
        values = expected[column].to_pylist()
        if pa.types.is_list(expected[column].type):
            values = [items or [] for items in values]
        assert column_of(batches, column) == [values[row] for row in order]


def test_nulls_in_pandas_are_filled_exactly_and_left_in_the_frame():
    frame = pd.DataFrame({"big": pd.Series([2**53 + 1, None], dtype="Int64"), "nan": [1, np.nan]})
    rows = rows_of(Loader(Dataset(frame, dtypes={"nan": "int8"}, fill_null=0), 2))
    assert rows == [{"big": 2**53 + 1, "nan": 1}, {"big": 0, "nan": 0}]
    assert frame.isna().sum().tolist() == [1, 1]
