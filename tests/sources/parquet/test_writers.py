"""Files from other writers equal pyarrow's reading of them, value by value."""

import datetime
import itertools
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest

from gpuloader import DataError, Dataset, Loader
from tests.helpers import SHARED_DATA, column_of, skip_unless_arrow_takes_null_fixed_lists, write
from tests.oracle import FILL, assert_same, expected_columns, loaded_columns
from tests.random_types import table_of_any_types

# The public files that must be refused, with a pattern for the error.
REFUSED = {
    "datapage_v1-corrupt-checksum.parquet": "column 'a' .*checksum",
    "rle-dict-uncompressed-corrupt-checksum.parquet": "column 'long_field' .*checksum",
    "uniform_encryption.parquet.encrypted": "it is encrypted",
    "int96_from_spark.parquet": r"datetime64\[us\]",
}


def assert_loads_as(source, table):
    """Check that a source gives a table's rows, both in order with little memory and shuffled."""
    expected = expected_columns(table)
    dataset = Dataset(source, fill_null=FILL, row_index="#")
    assert list(dataset.schema) == [*expected, "#"]
    if len(table) == 0:
        return
    batch_size = len(table) // 7 + 1
    # This buffer is small enough that a row group is read in pieces.
    small_buffer_bytes = 3 * int(dataset._reader.partition_bytes.sum()) + 1
    for shuffle, buffer_bytes in [(False, small_buffer_bytes), (True, 1 << 30)]:
        loader = Loader(dataset, batch_size, shuffle=shuffle, buffer_bytes=buffer_bytes)
        found = loaded_columns(loader)
        order = found.pop("#")
        assert sorted(order) == list(range(len(table)))
        assert_same(found, {name: [rows[i] for i in order] for name, rows in expected.items()})


# The REES46 files are all alike, and slow to compare in Python, so one of them is enough.
PUBLIC_FILES = sorted(
    set(SHARED_DATA.rglob("*.parquet*")) - set(SHARED_DATA.glob("rees46-sessions/*-valid.parquet"))
)


@pytest.mark.parametrize("path", PUBLIC_FILES, ids=lambda path: path.name)
def test_public_files_load_as_in_pyarrow_or_are_refused(path):
    if path.name in REFUSED:
        with pytest.raises(DataError, match=f"{path.name}.*{REFUSED[path.name]}"):
            list(Loader(Dataset(path, fill_null=FILL), 100))
    else:
        assert_loads_as(path, pq.ParquetFile(path, arrow_extensions_enabled=False).read())


def test_spark_times_beyond_nanoseconds_load_as_microseconds(shared_data):
    path = shared_data / "parquet-testing" / "int96_from_spark.parquet"
    dataset = Dataset(path, dtypes={"a": "datetime64[us]"}, fill_null=FILL)
    table = pq.read_table(path, coerce_int96_timestamp_unit="us")
    assert_same(loaded_columns(Loader(dataset, 4)), expected_columns(table))
    assert column_of(Loader(dataset, 4), "a")[2] == 253_402_225_200_000_000  # in the year 9999


def test_a_folder_from_nvtabular_loads_as_in_pyarrow(shared_data):
    folder = shared_data / "nvtabular-sessions"
    assert_loads_as(folder, pq.read_table(folder, ignore_prefixes=["_", "LICENSE"]))


def test_files_from_duckdb_load_as_in_pyarrow(tmp_path):
    duckdb = pytest.importorskip("duckdb")
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.sql("""
        create table t as select
            i, i::utinyint tiny, i::hugeint huge, (i / 8)::decimal(4, 1) small_money,
            (i / 7)::decimal(30, 9) money, case when i % 3 = 0 then null else 's' || i end word,
            ('b' || i)::blob raw, uuid() uid, (['x', 'y'][i % 2 + 1])::enum('x', 'y') choice,
            date '2020-01-01' + i::int as day, timestamp '2020-01-01' + to_seconds(i) stamp,
            timestamptz '2020-01-01 00:00:00+00' zoned, time '01:02:03' clock,
            to_days(i::int) span, '{"a": 1}'::json js, null as nothing, range(i % 4) items,
            [[i, null], null, []] deep, [i, 1]::float[2] pair, map {'k': i, 'l': null} lookup,
            {'a': i, 'b': [{'c': 'x'}]} record, i % 2 part
        from range(200) r(i)
    """)
    for version in ("v1", "v2"):
        path = tmp_path / f"{version}.parquet"
        connection.sql(f"copy t to '{path}' (parquet_version {version}, compression zstd)")
        assert_loads_as(path, pq.ParquetFile(path, arrow_extensions_enabled=False).read())
    connection.sql(
        f"copy (select i, part from t) to '{tmp_path}/t' (format parquet, partition_by part)"
    )
    assert_loads_as(tmp_path / "t", pq.read_table(tmp_path / "t"))


def test_files_and_frames_from_polars_load_as_in_pyarrow(tmp_path):
    skip_unless_arrow_takes_null_fixed_lists()
    frame = pl.DataFrame(
        {
            "n": pl.Series([1, None, 3], dtype=pl.UInt32),
            "word": ["a", None, "a long word, longer than twelve bytes"],
            "raw": [b"\0", b"", None],
            "category": pl.Series(["x", "y", None], dtype=pl.Categorical),
            "choice": pl.Series(["x", "y", "x"], dtype=pl.Enum(["y", "x"])),
            "pair": pl.Series([[1, 2], None, [3, None]], dtype=pl.Array(pl.Float32, 2)),
            "deep": [[[1], None], [], None],
            "words": [["a"], [], [None, "b"]],
            "events": [[{"item": 1, "tag": "t"}], None, [None]],
            "at": [datetime.datetime(2020, 1, 1), None, datetime.datetime(1, 1, 1)],
            "day": [datetime.date(2020, 1, 1)] * 3,
            "took": [datetime.timedelta(1)] * 3,
            "money": [Decimal("1.10"), None, Decimal("-0.07")],
            "nothing": [None] * 3,
            "part": [1, 1, 2],
        }
    )
    frame.write_parquet(tmp_path / "x.parquet", row_group_size=2)
    table = pq.read_table(tmp_path / "x.parquet")
    assert_loads_as(tmp_path / "x.parquet", table)
    assert_loads_as(frame, table)
    frame.write_parquet(tmp_path / "parts", partition_by="part")
    assert_loads_as(tmp_path / "parts", table)


@pytest.mark.parametrize("engine", ["fastparquet", "pyarrow"])
def test_files_from_pandas_load_as_in_pyarrow(tmp_path, engine):
    pytest.importorskip(engine)
    frame = pd.DataFrame(
        {
            "n": pd.array([2**53 + 1, None, 3], "Int64"),
            "tiny": np.uint8([1, 2, 255]),
            "x": [0.5, np.nan, 1.5],
            "flag": [True, False, True],
            "word": ["a", None, "é"],
            "category": pd.Categorical(["x", "y", None]),
            "at": pd.to_datetime(["2020-01-01", None, "2021-01-01"], utc=True),
            "part": [1, 1, 2],
        },
        index=[7, 3, 5],
    )
    frame.to_parquet(tmp_path / "x.parquet", engine=engine)
    table = pq.read_table(tmp_path / "x.parquet", columns=list(frame))
    assert_loads_as(tmp_path / "x.parquet", table)
    frame.to_parquet(tmp_path / "parts", engine=engine, partition_cols=["part"])
    assert_loads_as(tmp_path / "parts", table)

    index_name = {"fastparquet": "index", "pyarrow": "__index_level_0__"}[engine]
    index_only = Dataset(tmp_path / "x.parquet", columns=index_name)
    assert column_of(Loader(index_only, 3), index_name) == [7, 3, 5]
    frame.rename_axis("user").to_parquet(tmp_path / "named.parquet", engine=engine)
    assert "user" in Dataset(tmp_path / "named.parquet").schema


@pytest.mark.parametrize("seed", range(6))
def test_we_read_a_footer_as_pyarrow_does(tmp_path, seed):
    table = table_of_any_types(seed, 60, columns=20)
    table = table.append_column("text", [["abc", None] * 30])
    table = table.append_column("lists", [[[1, None, None], None, []] * 20])
    path = write(tmp_path / "x.parquet", table, row_group_size=3, write_page_index=seed % 2 == 1)
    (file,) = Dataset(path)._reader.source.files
    assert file.rows == [3] * 20

    ours = file.chunks
    footer = pq.read_metadata(path)
    for row_group, column in itertools.product(range(20), range(footer.num_columns)):
        chunk = footer.row_group(row_group).column(column)
        start = chunk.dictionary_page_offset or chunk.data_page_offset
        assert ours.start[row_group, column] == start
        assert ours.stop[row_group, column] == start + chunk.total_compressed_size
        assert ours.values[row_group, column] == chunk.num_values
        if chunk.is_stats_set:
            assert ours.nulls[row_group, column] == chunk.statistics.null_count
    text_column = -2
    lists_column = -1
    assert ours.text_bytes[:, text_column].tolist() == [6, 3] * 10
    assert ours.null_items[:, lists_column].tolist() == [2] * 20
