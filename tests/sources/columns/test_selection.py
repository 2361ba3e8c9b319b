"""`columns`, `targets`, `rename`, `row_index`, `dtypes` and `fill_null` shape what is loaded."""

import math

import numpy as np
import pyarrow as pa
import pytest

from gpuloader import DataError, Dataset, Loader
from tests.helpers import ARROW_TAKES_NULL_FIXED_LISTS, rows_of, write

COLUMNS = {"age": [30, 40], "items": [[1], [2, 3]], "label": [0, 1], "name": ["a", "b"]}


@pytest.fixture(params=["file", "memory"])
def source(request, tmp_path):
    return write(tmp_path / "x.parquet", COLUMNS) if request.param == "file" else COLUMNS


@pytest.fixture
def load_column(device, tmp_path):
    """A function that loads values as a column, which must be the same from memory and Parquet."""

    def load(values, **options):
        column = Loader(Dataset({"x": values}, **options), 100).peek()["x"]
        table = pa.table({"x": values})
        has_null_lists = pa.types.is_nested(table["x"].type) and table["x"].null_count > 0
        if ARROW_TAKES_NULL_FIXED_LISTS or not has_null_lists:
            path = write(tmp_path / "x.parquet", table)
            from_file = Loader(Dataset(path, **options), 100).peek()["x"]
            assert repr(from_file.tolist()) == repr(column.tolist())
        return column

    return load


def test_targets_are_loaded_without_being_listed(source):
    dataset = Dataset(source, columns=["items", "age"], targets="label")
    assert list(dataset.schema) == ["items", "age", "label"]
    assert dataset.targets == ("label",)


@pytest.mark.parametrize(("age", "label"), [("age", "label"), ("years", "y")])
def test_renamed_columns_go_by_either_name(source, age, label):
    rename = {"age": "years", "label": "y"}
    dataset = Dataset(source, columns=[age], targets=label, dtypes={age: "int8"}, rename=rename)
    assert repr(dataset) == "Dataset(2 rows, years: int8, y: int64, targets=['y'])"
    assert rows_of(Loader(dataset, 2)) == [{"years": 30, "y": 0}, {"years": 40, "y": 1}]


def test_two_columns_may_swap_names(source):
    swap = {"age": "label", "label": "age"}
    dataset = Dataset(source, columns=["label"], targets="label", rename=swap)
    assert rows_of(Loader(dataset, 2))[0] == {"age": 0, "label": 30}


def test_row_index_can_be_a_target(source):
    dataset = Dataset(source, columns=["age", "row"], targets="row", row_index="row")
    assert rows_of(Loader(dataset, 1)) == [{"age": 30, "row": 0}, {"age": 40, "row": 1}]


@pytest.mark.parametrize(
    "options",
    [
        {"columns": ["itmes"]},
        {"dtypes": {"item": "int8"}},
        {"fill_null": {"item": 0}},
        {"rename": {"item": "x"}},
    ],
)
def test_unknown_column_suggests_the_nearest(source, options):
    (option_name,) = options
    with pytest.raises(ValueError, match=rf"^{option_name}: .* did you mean 'items'\?$"):
        Dataset(source, **{"columns": ["age"], **options})


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"columns": []}, "no columns"),
        ({"columns": ["zzz"]}, "it has 'age', 'items'"),
        ({"columns": ["age", "age"]}, "twice"),
        ({"columns": [0]}, "strings"),
        ({"rename": {"age": "items"}}, "two columns would be called 'items'"),
        ({"rename": {"age": "items__offsets"}}, "items__offsets"),
        ({"row_index": "age"}, "two columns would be called 'age'"),
        ({"row_index": True}, "strings"),
        ({"dtypes": "int8"}, "dict by column"),
        ({"dtypes": {"age": "text"}}, "cannot cast 'age'"),
        ({"dtypes": {"age": None}}, "cannot cast 'age'"),
        ({"fill_null": [0]}, "must be a number"),
        ({"fill_null": {"age": "zero"}}, "cannot hold 'zero'"),
        ({"fill_null": {"age": 0.5}}, "'age' is int64, which cannot hold 0.5"),
        ({"fill_null": {"age": 2**63}}, "cannot hold"),
    ],
)
def test_a_bad_argument_is_refused_with_its_cause(source, options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        Dataset(source, **{"columns": ["age", "items"], **options})


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([-128, 127], np.int8, [-128, 127]),
        ([2.0, -0.0], "uint8", [2, 0]),
        ([-(2.0**63)], "int64", [-(2**63)]),
        ([0, 1], bool, [False, True]),
        ([True], pa.float32(), [1.0]),
        ([0.1, math.inf], "float32", [float(np.float32(0.1)), math.inf]),
        ([[1], [2, 3]], "float16", [[1.0], [2.0, 3.0]]),
    ],
)
def test_casts_keep_the_values(load_column, values, dtype, expected):
    column = load_column(values, dtypes={"x": dtype})
    assert repr(column.tolist()) == repr(expected)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([0, 128], "int8"),
        ([-1], "uint64"),
        (np.uint64([2**63]), "int64"),
        ([0.0, 1.5, 2.0], "int64"),
        ([2.0**63], "int64"),
        ([1.0, math.nan], "int32"),
        ([math.inf], "int32"),
        ([2], "bool"),
        ([70000], "float16"),
        ([math.nan, -1e300, -math.inf], "float32"),
        ([[1], [300]], "uint8"),
    ],
)
def test_casts_that_would_lose_are_refused(device, tmp_path, values, dtype):
    path = write(tmp_path / "bad.parquet", {"x": values})
    with pytest.raises(DataError, match=rf"bad.parquet: column 'x' holds .* {dtype} .*dtypes="):
        list(Loader(Dataset(path, dtypes={"x": dtype}), 9))


PAIRS = pa.list_(pa.int32(), 2)
NULL_LIST_WITH_ITEMS = pa.ListArray.from_arrays(
    [0, 1, 3, 4], [1, 2, 3, 4], mask=pa.array([False, True, False])
)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([2**53 + 1, None, 3], {"fill_null": -1}, [2**53 + 1, -1, 3]),
        (np.ma.array([1, 2], mask=[1, 0]), {"fill_null": 7}, [7, 2]),
        ([[1, 2], None, [], [3, None]], {"fill_null": 0}, [[1, 2], [], [], [3, 0]]),
        ([[1], None], {}, [[1], []]),
        ([1.5, None], {}, [1.5, math.nan]),
        ([math.nan, None], {"fill_null": 2}, [math.nan, 2.0]),
        ([True, None], {"fill_null": {"x": False}}, [True, False]),
        ([1, None], {"dtypes": {"x": "float32"}}, [1.0, math.nan]),
        ([1.0, None], {"dtypes": {"x": "int8"}, "fill_null": -1}, [1, -1]),
        (pa.array([[0, 0], [1, None], None], PAIRS)[1:], {"fill_null": 9}, [[1, 9], [9, 9]]),
        (pa.array([None, None], pa.int8()), {"fill_null": 1}, [1, 1]),
        (NULL_LIST_WITH_ITEMS, {}, [[1], [], [4]]),
    ],
)
def test_nulls_are_filled_and_null_lists_are_empty(load_column, values, options, expected):
    assert repr(load_column(values, **options).tolist()) == repr(expected)


@pytest.mark.parametrize(
    ("values", "fill"),
    [([1, None], None), ([True, None], -1), ([[None, 1]], 0.5), (pa.array([None], pa.uint8()), -1)],
)
def test_null_without_a_fitting_fill_names_file_column_and_remedy(device, tmp_path, values, fill):
    path = write(tmp_path / "holes.parquet", {"x": values})
    with pytest.raises(DataError, match=r"holes.parquet: column 'x' has nulls.*fill_null="):
        list(Loader(Dataset(path, fill_null=fill), 9))
