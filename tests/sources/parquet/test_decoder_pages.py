"""Our decoder reads no more pages than it needs, and copes with pages of any size and cut."""

import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpuloader import Dataset, Loader
from gpuloader._base.workers import no_background
from gpuloader._kernels.parquet.records import DICTIONARY_PAGE
from gpuloader._plan import Slice
from gpuloader._sources.parquet.decoder import memory
from gpuloader._sources.parquet.decoder.slices import SliceDecoder
from tests.helpers import column_of, write
from tests.sources.parquet.reading import make_page_reader, read_by_pages, read_rows


@pytest.mark.parametrize("codec", ["snappy", "zstd", "gzip"])
@pytest.mark.parametrize(("keep_bytes", "expected_reads"), [(1 << 20, 1), (1000, 3)])
def test_a_dictionary_is_read_once_if_there_is_room_for_it(
    tmp_path, monkeypatch, without_arrow, codec, keep_bytes, expected_reads
):
    load_pages = SliceDecoder._load_pages
    page_types = []

    def record_and_load(decoder, indices, locations):
        page_types.extend(locations["type"].tolist())
        return load_pages(decoder, indices, locations)

    monkeypatch.setattr(SliceDecoder, "_load_pages", record_and_load)
    ids = np.random.default_rng(0).integers(0, 50_000, 90_000)
    dataset = Dataset(write(tmp_path / "x.parquet", {"id": ids}, compression=codec))
    reader = make_page_reader(dataset, keep_bytes)
    for start in (40_000, 0, 89_000):
        stop = start + 1000
        assert read_by_pages(dataset, [(start, stop)], reader)["id"] == ids[start:stop].tolist()
    assert page_types.count(DICTIONARY_PAGE) == expected_reads


@pytest.fixture(scope="module")
def random_lists():
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 9, 30_000)
    items = rng.integers(0, 1 << 40, lengths.sum())
    return pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), items)


@pytest.mark.parametrize("codec", ["snappy", "none", "zstd"])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_rows_of_lists_are_counted_from_the_start_of_each_page(
    tmp_path, monkeypatch, without_arrow, random_lists, codec, version
):
    count_rows = SliceDecoder._count_rows_from_whole_pages
    counted_from_whole_pages = []

    def record_and_count(decoder, table, uncounted, statuses):
        counted_from_whole_pages.extend(uncounted)
        count_rows(decoder, table, uncounted, statuses)

    monkeypatch.setattr(SliceDecoder, "_count_rows_from_whole_pages", record_and_count)
    options = {"compression": codec, "data_page_version": version, "data_page_size": 50_000}
    path = write(tmp_path / "x.parquet", {"x": random_lists}, use_dictionary=False, **options)
    found = read_by_pages(Dataset(path), [(9000, 9100), (25_000, 30_000)])
    assert found["x"] == random_lists[9000:9100].to_pylist() + random_lists[25_000:].to_pylist()
    needs_whole_pages = codec == "zstd" and version == "1.0"
    assert bool(counted_from_whole_pages) == needs_whole_pages


def test_pages_may_be_far_larger_than_the_average_suggests(tmp_path, without_arrow):
    """The first rows hold nearly all the bytes of each column."""
    num_rows = 300_000
    values = np.zeros(num_rows, np.int64)
    values[:100_000] = np.random.default_rng(0).integers(1 << 62, size=100_000)
    # The first 1000 lists have 300 items each, and the others are empty.
    offsets = np.minimum(300 * np.arange(num_rows + 1), len(values))
    lists = pa.ListArray.from_arrays(offsets, values)
    table = pa.table({"a": values, "b": lists})
    dataset = Dataset(write(tmp_path / "x.parquet", table))
    assert read_rows(dataset, 0, num_rows, piece_rows=100_000) == table.to_pydict()
    assert read_rows(dataset, 0, 900, piece_rows=450) == table[:900].to_pydict()


def test_text_may_be_far_larger_than_its_pages(tmp_path, without_arrow):
    words = ["x" * 3000 + str(row) for row in range(500)]
    options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    path = write(tmp_path / "x.parquet", {"w": words}, **options)
    assert column_of(Loader(path, 99), "w") == words


def test_a_page_that_dwarfs_a_piece_is_not_decoded_whole(tmp_path):
    lists = pa.ListArray.from_arrays(np.arange(0, 8_000_001, 500), np.zeros(8_000_000))  # 64 MB
    reader = Dataset(write(tmp_path / "x.parquet", {"x": lists}))._reader
    bytes_before = pa.total_allocated_bytes()
    pieces = reader.read(Slice(0, 0, len(lists)), 100, no_background)
    assert next(pieces)["x"].tolist() == [[0] * 500] * 100
    assert pa.total_allocated_bytes() - bytes_before < 8e6


def test_a_list_may_go_on_in_the_next_page(tmp_path, without_arrow):
    """Old writers cut version-1 pages anywhere. One of pyarrow's pages is edited to do so."""
    items = pa.field("element", pa.int32(), nullable=False)
    schema = pa.schema([pa.field("x", pa.list_(items), nullable=False)])
    rows = np.arange(32).reshape(4, 8).tolist()
    path = tmp_path / "x.parquet"
    pq.write_table(
        pa.table([rows], schema=schema),
        path,
        compression="none",
        use_dictionary=False,
        data_page_version="1.0",
        data_page_size=1,
        write_batch_size=16,
    )
    # A page's repetition levels are a length and one packed run, in which a 0 bit starts a row.
    # These are the bytes up to the levels of the second row, and of the third.
    first_page = struct.pack("<I", 3) + b"\x05\xfe"
    second_page = struct.pack("<I", 2) + b"\x03"
    data = path.read_bytes()
    data = data.replace(first_page + b"\xfe", first_page + b"\xee", 1)  # item 12 starts a row
    data = data.replace(second_page + b"\xfe", second_page + b"\xff", 1)  # and item 16 does not
    path.write_bytes(data)

    expected = [list(range(start, stop)) for start, stop in [(0, 8), (8, 12), (12, 24), (24, 32)]]
    for start in range(4):
        for piece_rows in (1, 2, 3, 4):
            assert read_rows(Dataset(path), start, 4, piece_rows) == {"x": expected[start:]}


def test_each_byte_of_a_large_row_group_is_decompressed_once(tmp_path, monkeypatch):
    decompress = memory.decompress
    sizes = []

    def record_and_decompress(codec, buffer, start, stop, size):
        sizes.append(size)
        return decompress(codec, buffer, start, stop, size)

    ids = np.random.default_rng(0).integers(0, 30_000, 200_000)
    path = write(tmp_path / "x.parquet", {"id": ids}, compression="zstd", data_page_version="1.0")
    monkeypatch.setattr(memory, "decompress", record_and_decompress)
    assert read_rows(Dataset(path), 0, len(ids), piece_rows=7000) == {"id": ids.tolist()}
    assert len(sizes) > 20
    row_group_bytes = pq.read_metadata(path).row_group(0).total_byte_size
    assert 0.99 < sum(sizes) / row_group_bytes <= 1
