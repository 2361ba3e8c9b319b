"""One error names all the columns that need a fill."""

import ast

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import gpuloader
from gpuloader import DataError, Dataset, Loader
from tests.helpers import rows_of, write

COLUMNS = {
    "id": [0, 1, 2, 3],
    "count": [None, 1, 2, 3],
    "price": [None, 1.5, 2.5, 3.5],
    "flag": [True, False, True, None],
    "items": [[1], [None], [], None],
    "word": [None, "a", "b", "c"],
}


def suggested_fills(load):
    """Return the `fill_null` that the error from calling `load` suggests."""
    with pytest.raises(DataError) as caught:
        load()
    _, _, suggestion = str(caught.value).rpartition("fill_null=")
    return ast.literal_eval(suggestion)


def test_each_column_is_named_with_its_file(tmp_path):
    write(tmp_path / "0.parquet", {"a": [None, 1], "b": [1, 2], "c": [None, 1], "d": [1, 2]})
    write(tmp_path / "1.parquet", {"a": [1], "b": pa.array([None], pa.int64()), "c": [1]})
    expected = r"0.parquet: column 'a' .*'b' \(in \S*1.parquet\), 'c', 'd' \(in \S*1.parquet\);"
    with pytest.raises(DataError, match=expected):
        Loader(tmp_path, 1).peek()
    partly_filled = Dataset(tmp_path, fill_null={"a": 0}, dtypes={"c": float})
    assert suggested_fills(Loader(partly_filled, 1).peek).keys() == {"b", "d"}


@pytest.mark.parametrize("kind", ["memory", "no statistics", "filtered"])
def test_nulls_that_only_reading_shows_are_all_named(device, tmp_path, kind):
    options = {}
    if kind == "memory":
        source = pa.table(COLUMNS)
    elif kind == "no statistics":
        source = write(tmp_path / "x.parquet", COLUMNS, write_statistics=False)
    else:
        source = write(tmp_path / "x.parquet", COLUMNS)
        options = {"filter": pc.field("id") != 2}
    fills = suggested_fills(lambda: list(Loader(Dataset(source, **options), 4)))
    assert fills.keys() == {"count", "flag", "items"}
    assert rows_of(Loader(Dataset(source, fill_null=fills, **options), 4))[0]["count"] == 0


def test_a_table_in_memory_is_searched_beyond_the_rows_that_failed():
    dataset = Dataset({"a": [None, *range(999)], "b": [*range(999), None]})
    assert suggested_fills(lambda: dataset[0]).keys() == {"a", "b"}


def test_each_column_of_a_text_file_is_named(tmp_path):
    (tmp_path / "x.csv").write_text("a,b,c\n1,,3\n,2,3\n")
    assert suggested_fills(Loader(tmp_path / "x.csv", 1).peek).keys() == {"a", "b"}
    (tmp_path / "x.jsonl").write_text('{"a": 1, "b": [1, null]}\n{"a": null, "b": []}\n')
    assert suggested_fills(Loader(tmp_path / "x.jsonl", 1).peek).keys() == {"a", "b"}


def test_each_dataset_of_a_mix_is_named(tmp_path):
    first = write(tmp_path / "0.parquet", {"a": [None, 1], "b": [1, 2]})
    second = write(tmp_path / "1.parquet", {"a": [1, 2], "b": [None, 1]})
    with pytest.raises(DataError, match=r"0.parquet: column 'a'.*\n.*1.parquet: column 'b'"):
        Loader(gpuloader.mix([Dataset(first), Dataset(second)]), 1).peek()
