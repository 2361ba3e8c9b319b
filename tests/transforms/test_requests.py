"""These tests check how a pipeline reads the columns of a request."""

import numpy as np
import pyarrow as pa
import pytest

from gpuloader import DataError, Dataset, Loader, TensorTable
from gpuloader.transforms import Hash, Pipeline
from tests.helpers import rows_of
from tests.random_types import table_of_any_types
from tests.transforms.data import assert_same_rows, save_and_load


@pytest.mark.parametrize("seed", range(25))
def test_columns_of_any_type_are_served_as_they_are_loaded(seed, tmp_path):
    table = table_of_any_types(seed, 12)
    dataset = Dataset(table, fill_null=0, null_masks=seed % 2 == 0)
    pipeline = save_and_load(Pipeline([], dataset=dataset), tmp_path)
    has_nanoseconds = "[ns" in str(table.schema.types)
    for row, batch in enumerate(Loader(dataset, 1)):
        request = table[row : row + 1]
        expected = rows_of([batch])
        assert_same_rows(rows_of([pipeline(request)]), expected)
        if not has_nanoseconds:  # Python's times stop at microseconds
            assert_same_rows(rows_of([pipeline(request.to_pydict())]), expected)


def test_a_map_may_be_a_dict():
    dataset = Dataset({"m": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8()))})
    served = Pipeline([], dataset=dataset)({"m": [{"b": 2, "c": 3}, {}]})
    assert rows_of([served]) == [
        {"m.key": ["b", "c"], "m.value": [2, 3]},
        {"m.key": [], "m.value": []},
    ]


def test_a_dict_for_a_map_may_have_the_keys_key_and_value():
    dataset = Dataset({"m": pa.array([[("a", "b")]], pa.map_(pa.string(), pa.string()))})
    served = Pipeline([], dataset=dataset)({"m": [{"key": "u", "b": "v"}, {"value": "w"}]})
    assert rows_of([served]) == [
        {"m.key": ["key", "b"], "m.value": ["u", "v"]},
        {"m.key": ["value"], "m.value": ["w"]},
    ]


def test_a_struct_that_lacks_its_field_called_value_is_not_taken_for_a_map():
    dataset = Dataset({"tag": [{"name": "colour", "value": ["red"]}]})
    request = {"tag": [{"name": "size"}, {"name": "shape", "value": ["round"]}]}
    served = Pipeline([], dataset=dataset)(request)
    assert served["tag.value"].tolist() == [[], ["round"]]


def test_maps_and_structs_with_the_same_keys_are_told_apart():
    lists = pa.list_(pa.int8())
    types = {"map": pa.map_(pa.string(), lists), "struct": pa.struct({"value": lists})}
    dataset = Dataset({name: pa.array([None], arrow_type) for name, arrow_type in types.items()})
    request = {"map": [{"value": [1], "key": None}], "struct": [{"other": [2]}]}
    assert rows_of([Pipeline([], dataset=dataset)(request)]) == [
        {"map.key": ["value", "key"], "map.value": [[1], []], "struct.value": []}
    ]


@pytest.mark.parametrize(
    ("bad_request", "message"),
    [
        ({"years": [70_000]}, "holds 70000, which int16 cannot"),
        ({"years": [1.5]}, "holds 1.5"),
        ({"price": [1e300]}, "which float32 cannot"),
        ({"id": [None]}, "has nulls"),
        ({"city": [3]}, "has int64 where the schema has string"),
        ({"city": "Oslo"}, "it is a str"),
        ({"city": ["\ud800"]}, "column 'city' cannot be read"),
        ({"user": [3]}, "not a dict with the key"),
        ({"id": 3}, "cannot be read as an array"),
        ({"seen": [1, 2]}, "where the schema has list<int64>"),
        ({"vector": [[1.0]]}, "list of length 1"),
        ({"id": [1], "city": []}, "equally long"),
        ({"ID": [1]}, "none of its columns"),
    ],
)
def test_a_bad_request_is_refused_with_the_reason(event_dataset, bad_request, message):
    with pytest.raises(ValueError, match=message):
        Pipeline([], dataset=event_dataset)(bad_request)


def test_a_result_is_writable_and_shares_no_memory_with_the_request(event_dataset):
    given = {"id": np.arange(3), "seen": [[1], [], [2]]}
    served = Pipeline([], dataset=event_dataset)(given)
    for array in served.to_dict().values():
        array[:] = 7
    assert given["id"].tolist() == [0, 1, 2]


def test_without_a_dataset_types_are_inferred():
    pipeline = Pipeline([Hash("x", 1000)])
    assert pipeline({"x": ["Oslo"]})["x"].tolist() == [680]
    assert pipeline(TensorTable({"x": ["Oslo"]}))["x"].tolist() == [680]
    with pytest.raises(DataError, match="make the pipeline with dataset="):
        pipeline({"x": [[]]})
