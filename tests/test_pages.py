"""Our own Parquet decoder, against what was written and against Arrow on damaged files."""

import random

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from gpuloader import DataError, Dataset, Loader
from gpuloader._base.workers import never
from gpuloader._kernels.parquet.snappy import inflate
from gpuloader._plan import Slice
from gpuloader._sources.parquet.pages import SLACK, reader
from gpuloader._sources.parquet.pages.shapes import UnusualError
from gpuloader._sources.parquet.row_group import RowGroup
from tests.helpers import random_numbers, run_python, write
from tests.oracle import FILL, assert_same, expected_columns, loaded_columns


def random_table(rng, rows):
    fields, arrays = [], []
    for index in range(8):
        dtype = str(rng.choice(["int32", "int64", "uint32", "uint64", "float32", "float64"]))
        (item_nulls, row_nulls), form = rng.choice([-1, 0, 0.02, 0.6, 1], 2), index % 4
        lengths = rng.integers(rng.integers(2), rng.choice([2, 4, 90]), rows)
        lengths = np.full(rows, 3) if form == 3 else lengths * (rng.random(rows) >= row_nulls)
        count = int(lengths.sum()) if form else rows
        pool = random_numbers(rng, dtype, 1 << rng.integers(15))
        values = rng.choice(pool, count).repeat(rng.choice([1, 1, 30]))[:count]
        array = pa.array(values, mask=rng.random(count) < item_nulls)
        field = pa.field("element", array.type, item_nulls >= 0)
        if form == 3:
            array = pa.FixedSizeListArray.from_arrays(array, type=pa.list_(field, 3))
        elif form:
            mask = pa.array((lengths == 0) & (rng.random(rows) < row_nulls))
            offsets = pa.array(np.cumsum([0, *lengths]), pa.int32())
            array = pa.ListArray.from_arrays(offsets, array, pa.list_(field), mask=mask)
        arrays.append(array)
        fields.append(pa.field(f"c{index}", array.type, (row_nulls if form else item_nulls) >= 0))
    return pa.table(arrays, schema=pa.schema(fields))


def random_options(rng):
    pick = random.Random(int(rng.integers(1 << 30))).choice
    return {
        "compression": pick(["none", "snappy", "snappy", "zstd"]),
        "use_dictionary": pick([True, True, False]),
        "data_page_version": pick(["1.0", "2.0"]),
        "data_page_size": pick([64, 2000, 1 << 20]),
        "dictionary_pagesize_limit": pick([500, 1 << 20]),
        "write_batch_size": pick([7, 1024]),
        "write_page_checksum": pick([True, False]),
    }


def read(path, rows):
    source = Dataset(path)._reader.source
    tables = list(source.stream(0, source.schema.names, rows))
    assert {table.num_rows for table in tables[:-1]} <= {rows}
    for table in tables:
        table.validate(full=True)
    return {n: [v for t in tables for v in t[n].to_pylist()] for n in source.schema.names}


@pytest.fixture
def without_arrow(monkeypatch):
    monkeypatch.setattr(RowGroup, "_decoded", lambda *_: pytest.fail("it was left to Arrow"))


@pytest.mark.parametrize("seed", range(60))
def test_it_reads_what_was_written(tmp_path, monkeypatch, without_arrow, seed):
    monkeypatch.setattr(reader, "_BYTES_AT_ONCE", 20_000)
    rng = np.random.default_rng(seed)
    table = random_table(rng, int(rng.choice([1, 9, 700, 3000])))
    pq.write_table(table, tmp_path / "x.parquet", **random_options(rng))
    for rows in (len(table), len(table) // 7 + 1):
        assert read(tmp_path / "x.parquet", rows) == table.to_pydict()


@pytest.mark.parametrize("writer", ["polars", "duckdb"])
def test_it_takes_other_writers_files(tmp_path, without_arrow, writer):
    library, path = pytest.importorskip(writer), str(tmp_path / "x.parquet")
    ids = np.random.default_rng(0).integers(0, 300, 50_000).tolist()
    table = pa.table({"a": [i or None for i in ids], "b": [[i / 2] * (i % 4) for i in ids]})
    library.from_arrow(table).write_parquet(path)
    assert read(path, 50_000) == read(path, 999) == table.to_pydict()


def test_pages_that_outgrow_the_guess(tmp_path, without_arrow):
    values = np.r_[np.random.default_rng(0).integers(1 << 62, size=100_000), np.zeros(200_000, int)]
    assert read(write(tmp_path / "x.parquet", {"a": values}), 5000) == {"a": values.tolist()}


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "gzip"},
        {"use_dictionary": False, "column_encoding": {"a": "DELTA_BINARY_PACKED"}},
        {"compression": {"a": "lz4", "b": "snappy", "t": "zstd"}},
    ],
)
@pytest.mark.parametrize("buffer_bytes", [5000, 1 << 30])
def test_the_rest_is_left_to_arrow(tmp_path, options, buffer_bytes):
    table = pa.table({"a": range(999), "t": ["x", None, "yz"] * 333, "b": [[1], None, []] * 333})
    path = write(tmp_path / "x.parquet", table, **options)
    loader = Loader(Dataset(path, fill_null={"a": FILL}), 10, buffer_bytes=buffer_bytes)
    assert_same(loaded_columns(loader), expected_columns(table))


def test_arrow_takes_over_in_the_middle_of_a_row_group(tmp_path, monkeypatch):
    def two_pieces(*arguments, pieces=reader.pieces):
        own = pieces(*arguments)
        yield from (next(own), next(own))
        raise UnusualError

    monkeypatch.setattr(reader, "pieces", two_pieces)
    columns = {"a": list(range(100)), "t": list(map(str, range(100))), "x": [[1], []] * 50}
    path = write(tmp_path / "x.parquet", columns)
    assert read(path, 9) == columns
    loader = Loader(Dataset(path, filter=pc.field("t") != "0"), 9, buffer_bytes=1000)
    assert loaded_columns(loader) == {name: rows[1:] for name, rows in columns.items()}


def test_a_page_that_dwarfs_a_piece_is_not_decoded_whole(tmp_path):
    lists = pa.ListArray.from_arrays(np.arange(0, 8_000_001, 500), np.zeros(8_000_000))
    source = Dataset(write(tmp_path / "x.parquet", {"x": lists}))._reader.source
    before = pa.total_allocated_bytes()
    pieces = source.stream(0, ["x"], 100)
    assert next(pieces)["x"].to_pylist() == [[0] * 500] * 100
    assert pa.total_allocated_bytes() - before < 8e6


def test_convert_keeps_the_types(tmp_path):
    table = random_table(np.random.default_rng(1), 20_000)
    pq.write_table(table, tmp_path / "x.parquet")
    run_python("-m", "gpuloader", "convert", tmp_path / "x.parquet", tmp_path / "y.parquet")
    assert pq.read_table(tmp_path / "y.parquet").cast(table.schema).equals(table)
    assert pq.read_schema(tmp_path / "y.parquet").types == table.schema.types


def outcome(path, rows):
    try:
        reader = Dataset(path, fill_null=FILL, null_masks=True)._reader
        return repr(loaded_columns(reader.read(Slice(0, 0, 40), rows, never)))
    except DataError as error:
        assert str(path) in str(error)
        print(error)
        return None


@pytest.mark.parametrize("seed", range(16))
def test_damage_gives_what_arrow_gives(tmp_path, monkeypatch, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "x.parquet"
    table = random_table(rng, 40).select([seed % 4, 4 + seed // 3 % 4])
    pq.write_table(table, path, **random_options(rng) | {"write_page_checksum": seed == 0})
    sound, undamaged = path.read_bytes(), outcome(path, 40)
    pages = len(sound) - 8 - int.from_bytes(sound[-8:-4], "little")
    for at in rng.integers(4, pages, 120).tolist():
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 1 << rng.integers(8)]) + sound[at + 1 :])
        rows = int(rng.choice([40, 40, 7]))
        monkeypatch.setenv("GPULOADER_DECODER", "arrow")
        theirs = outcome(path, rows)
        monkeypatch.delenv("GPULOADER_DECODER")
        # Arrow also refuses damage that changes no value, as to a page's statistics.
        assert outcome(path, rows) in ([theirs] if theirs else [None, undamaged]), at


@pytest.mark.parametrize("seed", range(8))
def test_snappy_stays_within_its_buffer(seed):
    rng = np.random.default_rng(seed)
    runs = (
        rng.bytes(rng.choice([1, 2, 3, 5, 17, 300])) * rng.choice([1, 2, 40]) for _ in range(99)
    )
    text = b"".join(runs) + rng.bytes(70_000 * (seed == 0))
    sound = np.frombuffer(pa.compress(text, "snappy", asbytes=True), np.uint8)
    for attempt in range(200):
        data, out = np.r_[sound, np.zeros(SLACK, np.uint8)], np.zeros(len(text) + 999, np.uint8)
        data[rng.integers(len(sound))] ^= rng.integers(1, 256, dtype=np.uint8) * bool(attempt)
        try:
            expected = pa.decompress(data[: len(sound)], len(text), "snappy", asbytes=True)
        except (OSError, pa.ArrowInvalid):
            expected = None
        start = data.ctypes.data
        is_sound = inflate(start, start + len(sound), out.ctypes.data + 99, len(text))
        assert (out[99 : 99 + len(text)].tobytes() if is_sound else None) == expected
        assert not out[:99].any() and not out[99 + len(text) + SLACK :].any()
