"""Lanes fill a window with slices from all over the data, and read each row only once."""

import itertools
import os
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from gpuloader import DataError, Dataset, Loader, mix
from gpuloader._plan.lanes import Lanes
from gpuloader._sources.parquet.decoder.slices import SliceDecoder
from tests.helpers import check_ranks_and_resume, column_of, write
from tests.loader.sorted_rows import ROWS, SMALL_SHUFFLE, sorted_table, write_sorted
from tests.oracle import FILL, assert_same, expected_columns, loaded_columns
from tests.parquet_files import random_table, write_in_any_way
from tests.servers import Server, files_in

pytestmark = pytest.mark.filterwarnings("error:the shuffle's mix is weak")


@pytest.mark.parametrize("seed", range(30))
def test_lanes_give_each_row_once(seed):
    rng = np.random.default_rng(seed)
    partition_rows = rng.choice([0, 1, 7, 300], rng.integers(1, 9)).tolist()
    first_rows = np.cumsum([0, *partition_rows])
    total = first_rows[-1]
    lane_count = seed + 1
    lanes = Lanes(partition_rows, lane_count, seed)
    window_borders = [0, *sorted(rng.integers(0, total + 1, 5)), total]

    found = []
    for window_start, window_stop in itertools.pairwise(window_borders):
        for partition, start, stop in lanes.slices(range(window_start, window_stop)):
            assert 0 <= start < stop <= partition_rows[partition]
            found += [first_rows[partition] + row for row in range(start, stop)]
        assert len(found) == window_stop
    assert sorted(found) == list(range(total))


def test_the_order_of_lanes_is_pinned():
    """States of format 2 depend on it."""
    assert Lanes([100, 0, 50, 200], 3, 7, 1, "lanes").slices(range(40, 100)) == [
        (0, 51, 71),
        (3, 28, 48),
        (3, 84, 86),
        (3, 182, 200),
    ]


def test_a_remote_row_group_is_downloaded_about_once(large_groups, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with Server(files_in(large_groups.parent)) as server:
        dataset = Dataset(f"{server.url}/{large_groups.name}")
        server.reset()
        batches = list(Loader(dataset, 2048, **SMALL_SHUFFLE))
        assert server.sent < 1.1 * large_groups.stat().st_size
        assert [method for method, _ in server.requests] == ["GET"] * 4  # one for each row group
    assert column_of(batches) == column_of(Loader(large_groups, 2048, **SMALL_SHUFFLE))


def test_a_remote_file_that_changes_between_slices_is_refused(large_groups, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    path = tmp_path / "x.parquet"
    contents = large_groups.read_bytes()
    path.write_bytes(contents)
    with Server(files_in(tmp_path)) as server:
        dataset = Dataset(f"{server.url}/x.parquet")
        path.write_bytes(contents.replace(b"parquet-cpp", b"parquet-xyz"))  # of the same size
        with pytest.raises(DataError, match=r"x\.parquet has changed"):
            list(Loader(dataset, 2048, **SMALL_SHUFFLE))


def test_a_full_temporary_disk_is_explained(large_groups, monkeypatch):
    def write_to_full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(os, "pwrite", write_to_full_disk)
    with Server(files_in(large_groups.parent)) as server, pytest.raises(OSError, match="TMPDIR"):
        list(Loader(f"{server.url}/{large_groups.name}", 2048, **SMALL_SHUFFLE))


@pytest.mark.parametrize("seed", range(12))
def test_columns_of_any_type_come_through_lanes_intact(tmp_path, device, keep_little, seed):
    rng = np.random.default_rng(seed)
    table = random_table(rng, 1500, columns=4).append_column("id", pa.array(range(1500)))
    path = write_in_any_way(rng, table, tmp_path / "x.parquet", row_group_size=900)
    row_filter = None
    kept_rows = table
    if seed % 2:
        row_filter = pc.bit_wise_and(pc.field("id"), 5) != 1
        kept_rows = table.filter(row_filter)
    dataset = Dataset(path, fill_null=FILL, filter=row_filter, row_index="row")
    # With twice the data's size, all of it would be shuffled as one window.
    buffer_bytes = int(1.9 * dataset._reader._held_total)
    loader = Loader(dataset, 50, shuffle=True, buffer_bytes=buffer_bytes)
    found = loaded_columns(loader)

    loader.skip(1)  # a state has a cut only in mid-epoch
    _, _, lane_count = loader.state_dict()["cut"]
    assert lane_count > 0

    ids = found["id"]
    assert found.pop("row") == ids
    assert ids != sorted(ids)
    assert sorted(ids) == kept_rows["id"].to_pylist()
    assert_same(found, expected_columns(table.take(ids)))


def test_columns_that_arrow_decodes_stay_in_step(tmp_path, keep_little, monkeypatch):
    prices = pa.array([Decimal(number) for number in range(9000)], pa.decimal128(9, 0))
    path = write(tmp_path / "x.parquet", {"id": range(9000), "price": prices}, data_page_size=999)
    dataset = Dataset(path, dtypes={"price": "float64"})
    loader = Loader(dataset, 100, shuffle=True, buffer_bytes=100_000)
    found = loaded_columns(loader)
    assert found["price"] == found["id"]
    assert list(loader.stats.fallbacks) == ["price"]
    monkeypatch.setenv("GPULOADER_DECODER", "arrow")
    assert loaded_columns(Loader(dataset, 100, shuffle=True, buffer_bytes=100_000)) == found


def test_damage_in_a_slice_is_reported(tmp_path, keep_little):
    path = write_sorted(tmp_path / "x.parquet", write_page_checksum=True)
    page_offset = pq.read_metadata(path).row_group(2).column(0).data_page_offset
    contents = bytearray(path.read_bytes())
    contents[page_offset + 5000] ^= 1
    path.write_bytes(contents)
    with pytest.raises(DataError, match=r"x\.parquet: column 'id' of row group 2"):
        list(Loader(path, 2048, **SMALL_SHUFFLE))


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, {"bucket_by": "items"}, {"threads": 3, "seed": 4}], ids=str
)
def test_lanes_are_sharded_and_resumed(tmp_path, keep_little, is_mixed, settings):
    small_pages = {"data_page_size": 500, "write_batch_size": 50}
    dataset = Dataset(write(tmp_path / "x.parquet", sorted_table(3000), **small_pages))
    if is_mixed:
        dataset = mix([dataset, dataset.subset([5, 2])])
    expected = dataset.column("id").tolist()
    check_ranks_and_resume(dataset, expected, shuffle=True, buffer_bytes=100_000, **settings)


def test_a_random_map_sees_each_row_once_and_resumes_exactly(large_groups):
    rows_mapped = []

    def add_noise(table, rng):
        rows_mapped.append(table.num_rows)
        return {"id": table["id"] + rng.random(table.num_rows)}

    dataset = Dataset(large_groups, columns="id").map(add_noise)
    rows_mapped.clear()  # `map` has tried the function on a sample
    whole_epoch = column_of(Loader(dataset, 1000, **SMALL_SHUFFLE))
    assert sum(rows_mapped) == ROWS

    resumed = Loader(dataset, 1000, **SMALL_SHUFFLE)
    resumed.skip(177)
    assert column_of(resumed) == whole_epoch[177_000:]


def test_resuming_decodes_no_more_than_starting(large_groups, monkeypatch):
    rows_decoded = []
    real_decode_slices = SliceDecoder.decode_slices

    def counting_decode_slices(decoder, table, starts, stops, dictionaries):
        rows_decoded.append(sum(stops) - sum(starts))
        return real_decode_slices(decoder, table, starts, stops, dictionaries)

    monkeypatch.setattr(SliceDecoder, "decode_slices", counting_decode_slices)
    batch_size = 100
    loader = Loader(large_groups, batch_size, **SMALL_SHUFFLE)
    loader.peek()
    rows_to_start = sum(rows_decoded)

    rows_decoded.clear()
    loader.skip(3000)
    loader.peek()
    rows_to_resume = sum(rows_decoded)
    assert 0 < rows_to_resume <= rows_to_start + batch_size < ROWS / 10
