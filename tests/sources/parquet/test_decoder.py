"""Our own Parquet decoder, against what was written, and against Arrow on damaged files."""

import ast
import contextlib
import datetime
import decimal
import itertools
import signal
import struct

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from gpuloader import DataError, Dataset, Loader
from gpuloader._base.workers import no_background
from gpuloader._dataset.readers import LaneDemand, PassSettings, parquet_slices
from gpuloader._kernels.parquet.records import DICTIONARY_PAGE
from gpuloader._plan import Slice
from gpuloader._sources.parquet.decoder import base, chunks, memory, slices
from gpuloader._sources.parquet.row_group import ArrowRowGroupReader
from gpuloader._table.rows import with_python_text
from tests.helpers import ARROW_VERSION, NUMBERS, column_of, run_python, run_script, write
from tests.oracle import FILL, assert_same, expected_columns, loaded_columns
from tests.parquet_files import NESTINGS, random_table, write_in_any_way


def read(dataset, start, stop, piece_rows):
    pieces = dataset._reader.read(Slice(0, start, stop), piece_rows, no_background)
    return loaded_columns(with_python_text(piece, dataset.schema) for piece in pieces)


def reader_by_pages(dataset, keep_bytes=0):
    return dataset._reader.for_pass(PassSettings(0, 0, demand=LaneDemand(1, 1e9, keep_bytes)))


def read_by_pages(dataset, ends, reader=None):
    reader = reader or reader_by_pages(dataset)
    pieces = reader.read_many([Slice(0, start, stop) for start, stop in ends], no_background)
    return loaded_columns(with_python_text(piece, dataset.schema) for piece in pieces)


@pytest.fixture
def without_arrow(monkeypatch):
    monkeypatch.setattr(
        ArrowRowGroupReader, "_decode_pieces", lambda *_: pytest.fail("it was left to Arrow")
    )


@pytest.mark.parametrize("seed", range(100))
def test_it_reads_any_slice_of_what_was_written(tmp_path, monkeypatch, without_arrow, seed):
    monkeypatch.setattr(base, "ROUND_BYTES", 20_000)
    monkeypatch.setattr(chunks, "SPARE_BYTES", 100)
    rng = np.random.default_rng(seed)
    table = random_table(rng, rows := int(rng.choice([1, 9, 700, 2000])))
    dataset = Dataset(write_in_any_way(rng, table, tmp_path / "x.parquet"), fill_null=FILL)
    expected, start = expected_columns(table), int(rng.integers(rows))
    assert_same(read(dataset, 0, rows, rows), expected)
    for stop, piece_rows in [(rows, rows // 7 + 1), (int(rng.integers(start, rows)) + 1, rows)]:
        assert_same(
            read(dataset, start, stop, piece_rows),
            {name: values[start:stop] for name, values in expected.items()},
        )


@pytest.mark.parametrize("seed", range(60))
def test_slices_from_anywhere_come_from_their_own_pages(tmp_path, monkeypatch, without_arrow, seed):
    monkeypatch.setattr(base, "ROUND_BYTES", 20_000)
    monkeypatch.setattr(slices, "ROUND_BYTES", 3000)
    monkeypatch.setattr(parquet_slices, "_MIN_DICTIONARY_BYTES", 0)
    rng = np.random.default_rng(seed)
    table = random_table(rng, rows := int(rng.choice([9, 700, 2000])))
    dataset = Dataset(write_in_any_way(rng, table, tmp_path / "x.parquet"), fill_null=FILL)
    expected, reader = expected_columns(table), reader_by_pages(dataset, (seed % 3) << 30)
    for count in (1, 4, 2):
        ends = np.sort(rng.choice(rows, 2 * count, replace=False)).reshape(-1, 2).tolist()
        wanted = [row for start, stop in ends for row in range(start, stop)]
        assert_same(
            read_by_pages(dataset, ends, reader),
            {name: [values[row] for row in wanted] for name, values in expected.items()},
        )


@pytest.mark.parametrize("codec", ["snappy", "zstd", "gzip"])
@pytest.mark.parametrize(("keep_bytes", "expected_reads"), [(1 << 20, 1), (1000, 3)])
def test_a_dictionary_is_read_once_if_there_is_room_for_it(
    tmp_path, monkeypatch, without_arrow, codec, keep_bytes, expected_reads
):
    load, types = slices.SliceDecoder._load_pages, []

    def noting(decoder, indices, locations):
        types.extend(locations["type"].tolist())
        return load(decoder, indices, locations)

    monkeypatch.setattr(slices.SliceDecoder, "_load_pages", noting)
    ids = np.random.default_rng(0).integers(0, 50_000, 90_000).tolist()
    dataset = Dataset(write(tmp_path / "x.parquet", {"id": ids}, compression=codec))
    reader = reader_by_pages(dataset, keep_bytes)
    for start in (40_000, 0, 89_000):
        found = read_by_pages(dataset, [(start, start + 1000)], reader)
        assert found["id"] == ids[start : start + 1000]
    assert types.count(DICTIONARY_PAGE) == expected_reads


@pytest.mark.parametrize("codec", ["snappy", "none", "zstd"])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_a_list_s_rows_are_counted_from_the_start_of_each_page(
    tmp_path, monkeypatch, without_arrow, codec, version
):
    rng, read_whole = np.random.default_rng(0), []
    count = slices.SliceDecoder._count_rows_from_whole_pages

    def counted(decoder, table, uncounted, statuses):
        read_whole.extend(uncounted)
        count(decoder, table, uncounted, statuses)

    monkeypatch.setattr(slices.SliceDecoder, "_count_rows_from_whole_pages", counted)
    lists = [rng.integers(0, 1 << 40, length).tolist() for length in rng.integers(0, 9, 30_000)]
    options = {"compression": codec, "data_page_version": version, "data_page_size": 50_000}
    dataset = Dataset(write(tmp_path / "x.parquet", {"x": lists}, use_dictionary=False, **options))
    found = read_by_pages(dataset, [(9000, 9100), (25_000, 30_000)])
    assert found["x"] == lists[9000:9100] + lists[25_000:]
    assert bool(read_whole) == ((codec, version) == ("zstd", "1.0"))


@pytest.mark.parametrize("seed", range(25))
def test_many_row_groups_and_their_null_masks_are_as_arrow_has_them(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    table = random_table(rng, 400)
    for number in range(5):
        part, path = table.slice(80 * number, 80), tmp_path / f"{number}.parquet"
        write_in_any_way(rng, part.select(rng.permutation(8).tolist()), path, row_group_size=30)
    dataset = Dataset(tmp_path, fill_null=FILL, null_masks=True, row_index="row")
    ours = loaded_columns(loader := Loader(dataset, 33, shuffle=True))
    assert loader.stats.fallbacks == {}
    monkeypatch.setenv("GPULOADER_KERNELS", "never")
    assert_same(ours, loaded_columns(Loader(dataset, 33, shuffle=True)))


@pytest.mark.parametrize("stored", [name for name in NUMBERS if name != "float16"])
@pytest.mark.parametrize("use_dictionary", [True, False])
def test_casts_and_fills_are_done_as_it_decodes(tmp_path, without_arrow, stored, use_dictionary):
    targets = [name for name in NUMBERS if name != "float16"]
    values = {
        name: [0, 1, None, 1] if "bool" in (name, stored) else [0, 127, None, 5] for name in targets
    }
    columns = {name: pa.array(listed).cast(stored) for name, listed in values.items()}
    path = write(tmp_path / "x.parquet", columns, use_dictionary=use_dictionary)
    (batch,) = Loader(Dataset(path, dtypes={name: name for name in targets}, fill_null=1), 4)
    for name, listed in values.items():
        assert (batch[name].dtype, batch[name].tolist()) == (name, [*listed[:2], 1, listed[3]])


@pytest.mark.parametrize(
    ("value", "stored", "target"),
    [
        (128, "int32", "int8"), (-1, "int8", "uint64"), (2**32 - 1, "uint32", "int32"),
        (2**63, "uint64", "int64"), (2, "int64", "bool"), (0.5, "float32", "int64"),
        (2.0**63, "float64", "int64"), (np.nan, "float64", "int32"), (1e39, "float64", "float32"),
    ],
)  # fmt: skip
def test_a_value_that_does_not_fit_is_refused(tmp_path, value, stored, target):
    path = write(tmp_path / "x.parquet", {"ok": [1, 2], "x": pa.array([0, value], stored)})
    with pytest.raises(DataError, match=f"x.parquet: column 'x' holds .* which {target} cannot"):
        list(Loader(Dataset(path, dtypes={"x": target}), 2))


def test_large_integers_round_to_floats_once(tmp_path):
    numbers = {"signed": np.int64([2**60 + 2**36 + 1, -3]), "unsigned": np.uint64([2**64 - 1, 3])}
    dataset = Dataset(write(tmp_path / "x.parquet", numbers), dtypes=dict.fromkeys(numbers, "f4"))
    assert loaded_columns(Loader(dataset, 2)) == {
        "signed": [2**60 + 2**37, -3],
        "unsigned": [2**64, 3],
    }


def test_spark_s_timestamps(tmp_path, without_arrow):
    times = pa.array([-(10**18) - 1, None, 1_700_000_000 * 10**9 + 7], pa.timestamp("ns"))
    path = write(tmp_path / "x.parquet", {"at": times}, use_deprecated_int96_timestamps=True)
    assert column_of(Loader(Dataset(path, fill_null=0), 3), "at") == [
        -(10**18) - 1,
        0,
        1_700_000_000 * 10**9 + 7,
    ]


@pytest.mark.parametrize("writer", ["polars", "duckdb", "duckdb V2"])
def test_it_takes_other_writers_files(tmp_path, without_arrow, writer):
    library, path = pytest.importorskip(writer.split()[0]), str(tmp_path / "x.parquet")
    ids = np.random.default_rng(0).integers(0, 300, 20_000).tolist()
    table = pa.table(
        {
            "a": [i or None for i in ids],
            "b": [[i / 2] * (i % 4) for i in ids],
            "c": [{"flag": i % 3 == 0, "word": f"w{i}" if i % 5 else None} for i in ids],
            "d": [[{"row": row, "text": f"t{row}"}] * (row % 3) for row in range(len(ids))],
            "e": pa.array(ids, pa.int16()),
            "f": [row / 7 for row in range(len(ids))],
        }
    )
    if writer == "duckdb V2":
        library.from_arrow(table).query("t", f"COPY t TO '{path}' (PARQUET_VERSION V2)")
    else:
        library.from_arrow(table).write_parquet(path)
    for piece_rows in (len(ids), 2999):
        assert_same(
            read(Dataset(path, fill_null=FILL), 0, len(ids), piece_rows), expected_columns(table)
        )


@pytest.mark.parametrize("name", ["rees46-sessions", "criteo-spark", "nvtabular-sessions"])
def test_it_takes_all_of_real_files(shared_data, without_arrow, monkeypatch, name):
    monkeypatch.setattr(
        ArrowRowGroupReader, "_decode_pieces", lambda *_: iter(())
    )  # folders' keys need no decoding
    loader = Loader(Dataset(shared_data / name, fill_null=0), 1024, shuffle=True)
    assert sum(batch.num_rows for batch in loader) == len(loader.dataset) > 4000
    assert loader.stats.fallbacks == {}


def test_pages_that_outgrow_the_guess(tmp_path, without_arrow):
    values = np.r_[np.random.default_rng(0).integers(1 << 62, size=100_000), np.zeros(200_000, int)]
    lists = pa.ListArray.from_arrays(
        np.r_[np.arange(1000) * 300, np.full(299_001, 300_000)], values
    )
    dataset = Dataset(write(tmp_path / "x.parquet", {"a": values, "b": lists}))
    assert read(dataset, 0, 300_000, 100_000) == {"a": values.tolist(), "b": lists.to_pylist()}
    assert read(dataset, 0, 900, 450) == {"a": values[:900].tolist(), "b": lists[:900].to_pylist()}


def test_text_that_is_far_larger_than_its_pages(tmp_path, without_arrow):
    words = ["x" * 3000 + str(row) for row in range(500)]
    options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    assert (
        column_of(Loader(write(tmp_path / "x.parquet", {"w": words}, **options), 99), "w") == words
    )


@pytest.mark.parametrize("buffer_bytes", [5000, 1 << 30])
@pytest.mark.parametrize("kept", [None, pc.field("t") != "x"], ids=["all", "filtered"])
def test_the_rest_is_left_to_arrow_with_a_reason(tmp_path, buffer_bytes, kept):
    columns = {
        "a": list(range(999)),
        "t": ["x", "y", "yz"] * 333,
        "b": [[1], [2, 3], []] * 333,
        "price": [decimal.Decimal("1.5")] * 999,
        "day": [datetime.date(1970, 1, 2)] * 999,
    }
    path = write(
        tmp_path / "x.parquet", columns, compression={"a": "lz4", "t": "zstd"}, row_group_size=400
    )
    dataset = Dataset(path, dtypes={"day": "datetime64[s]"}, filter=kept, row_index="row")
    expected = columns | {"price": [1.5] * 999, "day": [86_400] * 999, "row": columns["a"]}
    rows = [row for row in range(999) if kept is None or row % 3]
    loader = Loader(dataset, 10, buffer_bytes=buffer_bytes)
    assert loaded_columns(loader) == {
        name: [values[row] for row in rows] for name, values in expected.items()
    }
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
    assert loaded_columns(loader) == {name: rows[:60] + rows[61:] for name, rows in columns.items()}
    assert list(loader.stats.fallbacks) == ["a"]


def test_a_page_that_dwarfs_a_piece_is_not_decoded_whole(tmp_path):
    lists = pa.ListArray.from_arrays(np.arange(0, 8_000_001, 500), np.zeros(8_000_000))
    reader = Dataset(write(tmp_path / "x.parquet", {"x": lists}))._reader
    before = pa.total_allocated_bytes()
    pieces = reader.read(Slice(0, 0, 16_000), 100, no_background)
    assert next(pieces)["x"].tolist() == [[0] * 500] * 100
    assert pa.total_allocated_bytes() - before < 8e6


def test_a_list_may_go_on_in_the_next_page(tmp_path, without_arrow):
    """Old writers cut version-1 pages anywhere. One of pyarrow's pages is edited to do so."""
    items = pa.field("element", pa.int32(), False)
    schema = pa.schema([pa.field("x", pa.list_(items), False)])
    table = pa.table([[list(range(8 * row, 8 * row + 8)) for row in range(4)]], schema=schema)
    options = {
        "compression": "none",
        "use_dictionary": False,
        "data_page_size": 1,
        "write_batch_size": 16,
    }
    pq.write_table(table, path := tmp_path / "x.parquet", data_page_version="1.0", **options)
    # The repetition levels of the first two pages, each a length and one packed run.
    first, second = struct.pack("<I", 3) + b"\x05\xfe", struct.pack("<I", 2) + b"\x03"
    data = path.read_bytes().replace(first + b"\xfe", first + b"\xee", 1)
    path.write_bytes(data.replace(second + b"\xfe", second + b"\xff", 1))
    expected = [list(range(*ends)) for ends in [(0, 8), (8, 12), (12, 24), (24, 32)]]
    for start in range(4):
        for piece_rows in (1, 2, 3, 4):
            assert read(Dataset(path), start, 4, piece_rows) == {"x": expected[start:]}


def test_each_byte_of_a_large_row_group_is_decompressed_once(tmp_path, monkeypatch):
    def counting(codec, buffer, start, stop, size, decompress=memory.decompress):
        sizes.append(size)
        return decompress(codec, buffer, start, stop, size)

    values, sizes = np.random.default_rng(0).integers(0, 30_000, 200_000), []
    path = write(
        tmp_path / "x.parquet", {"id": values}, compression="zstd", data_page_version="1.0"
    )
    monkeypatch.setattr(memory, "decompress", counting)
    assert read(Dataset(path), 0, 200_000, 7000) == {"id": values.tolist()}
    assert (
        len(sizes) > 20
        and 0.99 < sum(sizes) / pq.read_metadata(path).row_group(0).total_byte_size <= 1
    )


@pytest.mark.parametrize("size", [0, 5400, 5470, 5480, 6500, 13_003, 14_400, 100_001])
def test_checksums_of_pages_of_any_size(tmp_path, size):
    value = b"start" + np.random.default_rng(size).bytes(size)
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    path = write(tmp_path / "x.parquet", {"x": [value]}, write_page_checksum=True, **options)
    assert column_of(loader := Loader(path, 1), "x") == [value] and not loader.stats.fallbacks
    sound = path.read_bytes()
    for at in np.linspace(0, len(value) - 1, 5, dtype=int) + sound.index(value):
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        with pytest.raises(DataError, match="checksum"):
            list(Loader(path, 1))


def test_convert_keeps_the_types(tmp_path):
    table = pa.table(
        {"a": pa.array([[1, 2]] * 9, pa.list_(pa.uint32(), 2)), "b": [[0.5], None, []] * 3}
    )
    pq.write_table(table, tmp_path / "x.parquet")
    run_python("-m", "gpuloader", "convert", tmp_path / "x.parquet", tmp_path / "y.parquet")
    assert pq.read_table(tmp_path / "y.parquet").equals(pq.read_table(tmp_path / "x.parquet"))


def outcome(path, piece_rows):
    try:
        return repr(read(Dataset(path, fill_null=FILL, null_masks=True), 0, 40, piece_rows))
    except DataError as error:
        assert str(path) in str(error)
        return None


@pytest.mark.skipif(ARROW_VERSION < 27, reason="earlier versions refuse other kinds of damage")
@pytest.mark.parametrize("seed", range(30))
def test_damage_gives_what_arrow_gives(tmp_path, monkeypatch, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "x.parquet"
    # Arrow takes a struct's nulls from its first field, and we from each, so damage may part them.
    nestings = [nesting for nesting in NESTINGS if not {"struct", "map"} & set(nesting)]
    write_in_any_way(rng, random_table(rng, 40, 2, nestings), path, write_page_checksum=seed == 0)
    sound, undamaged = path.read_bytes(), outcome(path, 40)
    pages = len(sound) - 8 - int.from_bytes(sound[-8:-4], "little")
    for at in rng.integers(4, pages, 60).tolist():
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 1 << rng.integers(8)]) + sound[at + 1 :])
        piece_rows = int(rng.choice([40, 40, 7]))
        monkeypatch.setenv("GPULOADER_DECODER", "arrow")
        theirs = outcome(path, piece_rows)
        monkeypatch.delenv("GPULOADER_DECODER")
        # Arrow also refuses damage that changes no value, as to a page's statistics.
        assert outcome(path, piece_rows) in ([theirs] if theirs else [None, undamaged]), at


def test_damage_cannot_put_the_fields_of_a_list_out_of_step(tmp_path):
    rows = [[{"a": row, "b": row}] * (row % 4) for row in range(40)]
    path = write(tmp_path / "x.parquet", {"x": rows}, compression="none", use_dictionary=False)
    sound, chunk, loaded = path.read_bytes(), pq.read_metadata(path).row_group(0).column(1), 0
    for at, bit in itertools.product(
        range(chunk.data_page_offset, chunk.data_page_offset + 110), (1, 6)
    ):
        path.write_bytes(sound[:at] + bytes([sound[at] ^ bit]) + sound[at + 1 :])
        with contextlib.suppress(DataError):
            (batch,) = Loader(Dataset(path, fill_null=0), 40)
            assert batch["x.a"].offsets.tolist() == batch["x.b"].offsets.tolist(), at
            loaded += 1
    assert loaded > 20


def test_no_damage_makes_a_kernel_leave_its_buffers():
    result = run_python("-m", "tests.guard_pages", 8000, 0)
    assert result.returncode == 0, result.stderr
    counts = ast.literal_eval(result.stdout)
    assert sum(counts.values()) == 8000 and len(counts) == 5 and min(counts.values()) > 5, counts


def test_the_guard_pages_catch_an_overrun():
    script = """
        import tempfile
        from tests import guard_pages
        write = guard_pages.write_in_any_way
        guard_pages.write_in_any_way = lambda *given, **_: write(*given, compression="none")
        guard_pages.SLACK_BYTES = 0
        with tempfile.TemporaryDirectory() as folder:
            guard_pages.run(8000, 0, folder)
    """
    assert run_script(script).returncode in (-signal.SIGSEGV, -signal.SIGBUS)
