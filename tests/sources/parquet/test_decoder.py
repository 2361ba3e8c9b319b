"""Our own Parquet decoder returns what was written, or leaves a column to Arrow and says why."""

import datetime
import decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from gpuloader import DataError, Dataset, Loader
from gpuloader._dataset.readers import parquet_slices
from gpuloader._sources.parquet.decoder import base, chunks, slices
from gpuloader._sources.parquet.row_group import ArrowRowGroupReader
from tests.helpers import NUMBERS, column_of, run_python, write
from tests.oracle import FILL, assert_same, expected_columns, loaded_columns
from tests.parquet_files import ENCODINGS, encodings_that_we_decode, random_table, write_in_any_way
from tests.sources.parquet.reading import make_page_reader, read_by_pages, read_rows, select_ranges

CASTABLE_NUMBERS = [name for name in NUMBERS if name != "float16"]


@pytest.mark.parametrize("seed", range(100))
def test_it_reads_any_slice_of_what_was_written(tmp_path, monkeypatch, without_arrow, seed):
    monkeypatch.setattr(base, "ROUND_BYTES", 20_000)
    monkeypatch.setattr(chunks, "SPARE_BYTES", 100)
    rng = np.random.default_rng(seed)
    num_rows = int(rng.choice([1, 9, 700, 2000]))
    table = random_table(rng, num_rows)
    dataset = Dataset(write_in_any_way(rng, table, tmp_path / "x.parquet"), fill_null=FILL)
    expected = expected_columns(table)
    assert_same(read_rows(dataset, 0, num_rows, piece_rows=num_rows), expected)

    start = int(rng.integers(num_rows))
    in_pieces = read_rows(dataset, start, num_rows, piece_rows=num_rows // 7 + 1)
    assert_same(in_pieces, select_ranges(expected, [(start, num_rows)]))

    stop = int(rng.integers(start, num_rows)) + 1
    in_one_piece = read_rows(dataset, start, stop, piece_rows=num_rows)
    assert_same(in_one_piece, select_ranges(expected, [(start, stop)]))


@pytest.mark.parametrize("seed", range(60))
def test_slices_from_anywhere_come_from_their_own_pages(tmp_path, monkeypatch, without_arrow, seed):
    monkeypatch.setattr(base, "ROUND_BYTES", 20_000)
    monkeypatch.setattr(slices, "ROUND_BYTES", 3000)
    monkeypatch.setattr(parquet_slices, "_MIN_DICTIONARY_BYTES", 0)
    rng = np.random.default_rng(seed)
    num_rows = int(rng.choice([9, 700, 2000]))
    table = random_table(rng, num_rows)
    dataset = Dataset(write_in_any_way(rng, table, tmp_path / "x.parquet"), fill_null=FILL)
    expected = expected_columns(table)
    # One time in three, there is no room to keep dictionaries.
    reader = make_page_reader(dataset, keep_bytes=(seed % 3) << 30)
    for num_ranges in (1, 4, 2):
        bounds = np.sort(rng.choice(num_rows, 2 * num_ranges, replace=False))
        ranges = bounds.reshape(-1, 2).tolist()
        assert_same(read_by_pages(dataset, ranges, reader), select_ranges(expected, ranges))


@pytest.mark.parametrize("seed", range(25))
def test_many_row_groups_and_their_null_masks_are_as_arrow_has_them(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    table = random_table(rng, 400)
    for number in range(5):
        column_order = rng.permutation(table.num_columns).tolist()
        part = table.slice(80 * number, 80).select(column_order)
        write_in_any_way(rng, part, tmp_path / f"{number}.parquet", row_group_size=30)
    dataset = Dataset(tmp_path, fill_null=FILL, null_masks=True, row_index="row")
    loader = Loader(dataset, 33, shuffle=True)
    ours = loaded_columns(loader)
    assert loader.stats.fallbacks == {}
    monkeypatch.setenv("GPULOADER_KERNELS", "never")
    assert_same(ours, loaded_columns(Loader(dataset, 33, shuffle=True)))


@pytest.mark.parametrize("encoding", ENCODINGS["FIXED_LEN_BYTE_ARRAY"])
@pytest.mark.parametrize("arrow_type", [pa.float16(), *map(pa.binary, [1, 5, 16, 17])], ids=str)
def test_values_of_fixed_length_load_in_every_encoding(tmp_path, arrow_type, encoding):
    """This includes the encodings that are left to Arrow, which `write_in_any_way` avoids."""
    width = arrow_type.byte_width
    rng = np.random.default_rng(width)
    num_rows = 600
    # With only two different bytes, neighbours share prefixes of many lengths.
    data = rng.choice(np.uint8([0x3C, 0xC1]), num_rows * width)
    values = pa.Array.from_buffers(arrow_type, num_rows, [None, pa.py_buffer(data)])
    with_nulls = values.take(pa.array(np.arange(num_rows), mask=rng.random(num_rows) < 0.2))
    offsets = np.sort(rng.integers(0, num_rows, num_rows + 1))
    table = pa.table(
        {"full": values, "gaps": with_nulls, "lists": pa.ListArray.from_arrays(offsets, with_nulls)}
    )
    options = {"use_dictionary": False, "column_encoding": encoding}
    path = write_in_any_way(rng, table, tmp_path / "x.parquet", **options)
    dataset = Dataset(path, fill_null=FILL)
    expected = expected_columns(table)

    loader = Loader(dataset, 64)
    assert_same(loaded_columns(loader), expected)
    is_ours = encoding in encodings_that_we_decode(pq.ParquetFile(path).schema.column(0))
    assert set(loader.stats.fallbacks) == (set() if is_ours else set(expected))
    assert_same(read_rows(dataset, 33, 555, piece_rows=100), select_ranges(expected, [(33, 555)]))
    ranges = [(5, 40), (301, 302), (450, num_rows)]
    assert_same(read_by_pages(dataset, ranges), select_ranges(expected, ranges))


@pytest.mark.parametrize("stored", CASTABLE_NUMBERS)
@pytest.mark.parametrize("use_dictionary", [True, False])
def test_casts_and_fills_are_done_as_it_decodes(tmp_path, without_arrow, stored, use_dictionary):
    # Each column is named after the type that it is cast to.
    values_by_target = {
        target: [0, 1, None, 1] if "bool" in (target, stored) else [0, 127, None, 5]
        for target in CASTABLE_NUMBERS
    }
    columns = {target: pa.array(values).cast(stored) for target, values in values_by_target.items()}
    path = write(tmp_path / "x.parquet", columns, use_dictionary=use_dictionary)
    (batch,) = Loader(Dataset(path, dtypes={target: target for target in columns}, fill_null=1), 4)
    for target, values in values_by_target.items():
        assert batch[target].dtype == target
        assert batch[target].tolist() == [1 if value is None else value for value in values]


@pytest.mark.parametrize(
    ("value", "stored", "target"),
    [
        (128, "int32", "int8"),
        (-1, "int8", "uint64"),
        (2**32 - 1, "uint32", "int32"),
        (2**63, "uint64", "int64"),
        (2, "int64", "bool"),
        (0.5, "float32", "int64"),
        (2.0**63, "float64", "int64"),
        (np.nan, "float64", "int32"),
        (1e39, "float64", "float32"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(tmp_path, value, stored, target):
    path = write(tmp_path / "x.parquet", {"ok": [1, 2], "x": pa.array([0, value], stored)})
    with pytest.raises(DataError, match=f"x.parquet: column 'x' holds .* which {target} cannot"):
        list(Loader(Dataset(path, dtypes={"x": target}), 2))


def test_large_integers_round_to_floats_once(tmp_path):
    """By way of float64, the first signed value would be rounded twice, down to 2**60."""
    numbers = {"signed": np.int64([2**60 + 2**36 + 1, -3]), "unsigned": np.uint64([2**64 - 1, 3])}
    path = write(tmp_path / "x.parquet", numbers)
    dataset = Dataset(path, dtypes=dict.fromkeys(numbers, "f4"))
    expected = {"signed": [2**60 + 2**37, -3], "unsigned": [2**64, 3]}
    assert loaded_columns(Loader(dataset, 2)) == expected


def test_it_takes_the_int96_timestamps_of_spark(tmp_path, without_arrow):
    early = -(10**18) - 1
    late = 1_700_000_000 * 10**9 + 7
    times = pa.array([early, None, late], pa.timestamp("ns"))
    path = write(tmp_path / "x.parquet", {"at": times}, use_deprecated_int96_timestamps=True)
    assert column_of(Loader(Dataset(path, fill_null=0), 3), "at") == [early, 0, late]


@pytest.fixture(scope="module")
def nested_table():
    """A table of flat and nested columns that every writer can store."""
    ids = np.random.default_rng(0).integers(0, 300, 20_000).tolist()
    return pa.table(
        {
            "a": [i or None for i in ids],
            "b": [[i / 2] * (i % 4) for i in ids],
            "c": [{"flag": i % 3 == 0, "word": f"w{i}" if i % 5 else None} for i in ids],
            "d": [[{"row": row, "text": f"t{row}"}] * (row % 3) for row in range(len(ids))],
            "e": pa.array(ids, pa.int16()),
            "f": [row / 7 for row in range(len(ids))],
        }
    )


@pytest.mark.parametrize("writer", ["polars", "duckdb", "duckdb V2"])
def test_it_takes_other_writers_files(tmp_path, without_arrow, nested_table, writer):
    library = pytest.importorskip(writer.split()[0])
    frame = library.from_arrow(nested_table)
    path = str(tmp_path / "x.parquet")
    if writer == "duckdb V2":
        frame.query("t", f"COPY t TO '{path}' (PARQUET_VERSION V2)")
    else:
        frame.write_parquet(path)
    expected = expected_columns(nested_table)
    num_rows = len(nested_table)
    for piece_rows in (num_rows, 2999):
        assert_same(read_rows(Dataset(path, fill_null=FILL), 0, num_rows, piece_rows), expected)


@pytest.mark.parametrize("name", ["rees46-sessions", "criteo-spark", "nvtabular-sessions"])
def test_it_takes_all_of_real_files(shared_data, monkeypatch, name):
    # Arrow may add the keys of Hive folders, which need no decoding, but it gets nothing else.
    monkeypatch.setattr(ArrowRowGroupReader, "_decode_pieces", lambda *_: iter(()))
    loader = Loader(Dataset(shared_data / name, fill_null=0), 1024, shuffle=True)
    assert sum(batch.num_rows for batch in loader) == len(loader.dataset) > 4000
    assert loader.stats.fallbacks == {}


@pytest.mark.parametrize("buffer_bytes", [5000, 1 << 30])
@pytest.mark.parametrize("row_filter", [None, pc.field("t") != "x"], ids=["all", "filtered"])
def test_the_rest_is_left_to_arrow_with_a_reason(tmp_path, buffer_bytes, row_filter):
    columns = {
        "a": list(range(999)),
        "t": ["x", "y", "yz"] * 333,
        "b": [[1], [2, 3], []] * 333,
        "price": [decimal.Decimal("1.5")] * 999,
        "day": [datetime.date(1970, 1, 2)] * 999,
    }
    codecs = {"a": "lz4", "t": "zstd"}
    path = write(tmp_path / "x.parquet", columns, compression=codecs, row_group_size=400)
    dataset = Dataset(path, dtypes={"day": "datetime64[s]"}, filter=row_filter, row_index="row")
    loader = Loader(dataset, 10, buffer_bytes=buffer_bytes)

    unfiltered = columns | {"price": [1.5] * 999, "day": [86_400] * 999, "row": columns["a"]}
    kept_rows = [row for row in range(999) if row_filter is None or columns["t"][row] != "x"]
    expected = {name: [values[row] for row in kept_rows] for name, values in unfiltered.items()}
    assert loaded_columns(loader) == expected
    assert loader.stats.fallbacks == {
        "a": "it is compressed with LZ4",
        "price": "its type is decimal128(2, 1)",
        "day": "its times are converted from D to s",
    }


def test_arrow_takes_over_in_the_middle_of_a_row_group(tmp_path):
    """The value that does not fit is in a row that the filter leaves out."""
    columns = {
        "a": [*range(60), 999, *range(39)],
        "t": list(map(str, range(100))),
        "x": [[1], []] * 50,
    }
    path = write(tmp_path / "x.parquet", columns, use_dictionary=False)
    dataset = Dataset(path, filter=pc.field("t") != "60", dtypes={"a": "int8"})
    loader = Loader(dataset, 9, buffer_bytes=1000)
    assert loaded_columns(loader) == select_ranges(columns, [(0, 60), (61, 100)])
    assert list(loader.stats.fallbacks) == ["a"]


def test_convert_keeps_the_types(tmp_path):
    pairs = pa.array([[1, 2]] * 9, pa.list_(pa.uint32(), 2))
    source = write(tmp_path / "x.parquet", {"a": pairs, "b": [[0.5], None, []] * 3})
    output = tmp_path / "y.parquet"
    run_python("-m", "gpuloader", "convert", source, output)
    assert pq.read_table(output).equals(pq.read_table(source))
