"""These tests check how a `TensorTable` and a `Ragged` are made, validated and converted."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from gpuloader import Ragged, TensorTable
from tests.helpers import random_table, rows_of


@pytest.mark.parametrize("seed", range(10))
def test_sliced_and_chunked_tables_survive_a_round_trip(seed):
    table = random_table(np.random.default_rng(seed), 50, columns=12)
    chunked = pa.concat_tables([table[30:], table[3:9]])
    for part in (table, table[11:42], table[50:], chunked):
        expected = part.to_pylist()
        converted = TensorTable.from_arrow(part)
        assert rows_of([converted]) == expected
        assert converted.to_arrow().to_pylist() == expected
        assert rows_of([pickle.loads(pickle.dumps(converted))]) == expected


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_a_table_converts_from_and_to_dataframes(frame):
    table = TensorTable.from_df(frame({"x": [1.5, 2.5], "items": [[1, 2], []]}))
    assert rows_of([table]) == [{"x": 1.5, "items": [1, 2]}, {"x": 2.5, "items": []}]
    assert [list(items) for items in table.to_df()["items"]] == [[1, 2], []]


def test_a_table_has_flat_names_a_schema_and_a_repr():
    table = TensorTable({"v": np.zeros((2, 3), "f4"), "l": Ragged([1, 2, 3], np.int32([0, 1, 3]))})
    flat = table.to_dict()
    assert list(flat) == ["v", "l__values", "l__offsets"]
    assert flat["l__offsets"].dtype == np.int64
    assert table.schema["v"].shape == (3,)
    assert table.schema["l"].is_list is True
    assert repr(table) == "TensorTable(2 rows, v: float32[3], l: list<int64>)"
    assert table.to("cpu") is table
    with pytest.raises(ValueError, match="cuda"):
        table.to("cuda")


@pytest.mark.parametrize(
    ("values", "offsets", "complaint"),
    [
        ([1, 2], [1, 2], "from 0"),
        ([1, 2], [0, 1], "number of values"),
        ([1, 2], [0, 3, 2], "never decrease"),
        ([1, 2], np.uint8([0, 3, 2]), "never decrease"),
        ([1, 2], [0.0, 2.0], "integers"),
        ([], [], "one more than the rows"),
        ([1j], [0, 1], "numbers, bools"),
    ],
)
def test_a_ragged_refuses_bad_values_and_offsets(values, offsets, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        Ragged(values, offsets)


@pytest.mark.parametrize(
    ("columns", "complaint"),
    [
        ({"a": [1, 2], "b": [1]}, "'b' has 1 rows but 'a' has 2"),
        ({"a": 1}, "one entry per row"),
        ({"a": [[1], [1, 2]]}, "Ragged"),
        ({"a": [1, None]}, "strings or bytes, not int"),
        ({"a": ["x", b"y"]}, "not bytes and str"),
        ({"a": ["x", 1]}, "not int and str"),
        ({"a": np.ma.array([1, 2], mask=[0, 1])}, "masked"),
        ({0: [1]}, "strings"),
        ({"a": Ragged([1], [0, 1]), "a__values": [1]}, "a__values"),
    ],
)
def test_a_table_refuses_bad_columns(columns, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        TensorTable(columns)
