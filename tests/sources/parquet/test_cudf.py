"""What is asked of cuDF, and when, on the simulated GPU.

The keys of `simulated.counts` and `simulated.bytes` are an event, and whether it took place on one
of the loader's threads.
"""

import contextlib
import gc
import itertools
import os
import threading

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from gpuloader import DataError, Dataset, Loader
from gpuloader._sources.parquet import footer_cache
from tests.helpers import column_of, rows_of, write
from tests.sources.parquet.cudf_files import IDS, make_columns, write_four_files
from tests.stand_ins import cudf, pylibcudf, queues, rmm

with contextlib.suppress(ModuleNotFoundError):  # these tests are then deselected
    import cupy

    from gpuloader._dataset.readers import parquet_cudf
    from gpuloader._sources.parquet.cudf import streams

pytestmark = pytest.mark.filterwarnings("error:cuDF could not read")


@pytest.fixture(autouse=True)
def always_cudf(simulated, monkeypatch):
    """Have cuDF decode all that it can, starting with no footer in the cache."""
    monkeypatch.setenv("GPULOADER_CUDF", "always")
    footer_cache.FOOTER_CACHE.clear()


def assert_as_on_the_host(dataset, **settings):
    found = rows_of(Loader(dataset, 64, **settings))
    assert found
    assert found == rows_of(Loader(dataset, 64, device="cpu", **settings))


def row_groups_in_each_call(simulated):
    return [
        sum(len(row_groups) for _, row_groups in sources) for _, sources in simulated.cudf_reads
    ]


# Calls


@pytest.mark.parametrize("shuffle", [False, True, "local"])
def test_one_call_has_all_the_row_groups_that_fit(simulated, tmp_path, shuffle):
    dataset = Dataset(write_four_files(tmp_path), fill_null=-1, null_masks=True, row_index="row")
    assert_as_on_the_host(dataset, shuffle=shuffle)
    assert row_groups_in_each_call(simulated) == [60]
    _, sources = simulated.cudf_reads[0]
    if shuffle is True:
        assert len(sources) > 4  # a file is named again for each run of its row groups
    else:
        assert len(sources) == 4


@pytest.mark.parametrize("dtype", ["int64", "int16"])
def test_a_call_is_a_sixteenth_of_the_buffer_before_any_cast(simulated, tmp_path, dtype):
    dataset = Dataset(write_four_files(tmp_path), columns="id", dtypes={"id": dtype})
    call_bytes = 10 * 100 * 8  # ten row groups of int64
    assert column_of(Loader(dataset, 64, buffer_bytes=16 * call_bytes)) == IDS.tolist()
    assert row_groups_in_each_call(simulated) == [10] * 6


@pytest.mark.parametrize(("shuffle", "ranks"), [(False, 7), ("local", 7), (True, 1)])
@pytest.mark.parametrize(
    "view",
    [
        lambda dataset: dataset,
        lambda dataset: dataset.subset(slice(150, 5555, 3)),
        lambda dataset: dataset.subset(np.arange(0, 6000, 40).repeat(90)),
    ],
)
def test_ranks_and_views_take_parts_of_row_groups(simulated, tmp_path, view, shuffle, ranks):
    dataset = view(Dataset(write_four_files(tmp_path), fill_null=-1, row_index="row"))
    assert_as_on_the_host(dataset, shuffle=shuffle, rank=ranks // 2, world_size=ranks)
    assert max(row_groups_in_each_call(simulated)) > 1


@pytest.mark.parametrize("buffer_bytes", [30_000, 1 << 30])
def test_the_host_adds_its_columns_and_filtered_row_groups(simulated, tmp_path, buffer_bytes):
    def make_more_columns(ids):
        return {**make_columns(ids), "half": ids.astype(np.float16), "word": ids.astype(str)}

    for key in "ab":
        write_four_files(tmp_path / f"key={key}", make_more_columns)
    wanted = (pc.field("id") >= 250) & (pc.field("id") != 3333)
    dataset = Dataset(tmp_path, filter=wanted, fill_null=-1, row_index="row")
    assert_as_on_the_host(dataset, buffer_bytes=buffer_bytes)
    calls = row_groups_in_each_call(simulated)
    # Of each key's 60 row groups, the filter drops two and keeps a part of two more.
    whole_row_groups = 2 * 56
    assert sum(calls) == whole_row_groups
    assert len(calls) == (4 if buffer_bytes == 1 << 30 else whole_row_groups)


@pytest.mark.parametrize("shuffle", [False, True])
def test_files_that_differ_have_calls_of_their_own(simulated, tmp_path, shuffle):
    parts = np.split(IDS, 5)

    def write_part(name, columns, **options):
        write(tmp_path / f"{name}.parquet", columns, row_group_size=400, **options)

    write_part("a", {"id": parts[0], "x": parts[0]})
    write_part("b", {"id": parts[1].astype("int32"), "x": parts[1]})
    write_part("c", {"id": parts[2]})
    write_part("d", {"id": parts[3], "x": parts[3]}, compression="lz4")
    write_part("e", {"id": parts[4], "x": parts[4]}, write_page_checksum=True)
    assert_as_on_the_host(Dataset(tmp_path, fill_null=-1), shuffle=shuffle)
    paths = [path for _, sources in simulated.cudf_reads for path, _ in sources]
    assert {os.path.basename(path)[0] for path in paths} == set("abc")
    if not shuffle:
        assert row_groups_in_each_call(simulated) == [3, 3, 3]


@pytest.mark.parametrize("buffer_bytes", [20_000, 1 << 30])
def test_cudf_decodes_what_it_can_and_the_host_the_rest(
    simulated, tmp_path, monkeypatch, buffer_bytes
):
    halves = IDS.astype(np.float16)
    path = write(tmp_path / "x.parquet", {"id": IDS, "l": [[1], []] * 3000, "half": halves})
    expected = pq.read_table(path)

    def bytes_uploaded(columns, route):
        monkeypatch.setenv("GPULOADER_CUDF", route)
        simulated.reset()
        rows = rows_of(Loader(Dataset(path, columns=columns), 100, buffer_bytes=buffer_bytes))
        assert rows == expected.select(columns).to_pylist()
        assert simulated.counts["cuDF read", True] == (1 if route == "always" else 0)
        return simulated.bytes["copy to device", True]

    # Both routes upload the kernels' parameters, so it is the difference that tells.
    for columns, decoded_bytes in [(["id", "l"], 2 * IDS.nbytes), (["half", "id"], IDS.nbytes)]:
        assert bytes_uploaded(columns, "0") - bytes_uploaded(columns, "always") >= decoded_bytes


@pytest.mark.parametrize(("setting", "reads"), [("always", 0), ("unchecked", 1)])
def test_pages_with_checksums_go_to_cudf_only_on_request(
    simulated, tmp_path, monkeypatch, setting, reads
):
    monkeypatch.setenv("GPULOADER_CUDF", setting)
    path = write(tmp_path / "x.parquet", {"id": range(999)}, write_page_checksum=True)
    assert column_of(Loader(path, 100)) == list(range(999))
    assert simulated.counts["cuDF read", True] == reads


# Footers


@pytest.mark.parametrize("buffer_bytes", [8000, 1 << 17])  # in parts of row groups, and in several
def test_each_footer_is_parsed_once(simulated, tmp_path, buffer_bytes):
    dataset = Dataset(write_four_files(tmp_path), columns="id")
    loader = Loader(dataset, 50, buffer_bytes=buffer_bytes, threads=3)
    assert column_of(loader) == column_of(loader) == IDS.tolist()
    assert simulated.counts["cuDF read", True] >= 12
    assert simulated.counts["cuDF footer", True] == 4


def test_parsed_footers_are_dropped_beyond_the_bound(simulated, tmp_path, monkeypatch):
    monkeypatch.setattr(footer_cache, "MAX_BYTES", 1)
    loader = Loader(Dataset(write_four_files(tmp_path), columns="id"), 50)
    assert column_of(loader) == column_of(loader) == IDS.tolist()
    assert simulated.counts["cuDF footer", True] == 2 * 4


def test_a_call_copies_only_so_many_footers(simulated, tmp_path, monkeypatch):
    footer_bytes = footer_cache.estimate_parsed_bytes(row_groups=15, columns=3)
    monkeypatch.setattr(parquet_cudf, "_MAX_FOOTER_BYTES", 5 * footer_bytes)
    assert_as_on_the_host(Dataset(write_four_files(tmp_path), fill_null=-1), shuffle=True)
    assert {len(sources) for _, sources in simulated.cudf_reads[:-1]} == {5}


# Failures


def test_the_host_takes_over_a_call_that_fails(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise ZeroDivisionError("any error will do")

    monkeypatch.setattr(pylibcudf.io.parquet, "read_parquet", fail)
    with pytest.warns(UserWarning, match="cuDF could not read.*ZeroDivisionError"):
        assert_as_on_the_host(Dataset(write_four_files(tmp_path), fill_null=-1), shuffle=True)


def test_the_host_takes_over_in_the_middle_of_a_row_group(tmp_path, monkeypatch):
    reader_class = pylibcudf.io.parquet.ChunkedParquetReader
    has_next = reader_class.has_next
    call_numbers = itertools.count(1)

    def fail_after_five_calls(reader):
        if next(call_numbers) > 5 or not has_next(reader):
            raise ZeroDivisionError("any error will do")
        return True

    monkeypatch.setattr(reader_class, "has_next", fail_after_five_calls)
    path = write(tmp_path / "x.parquet", {"id": IDS})
    with pytest.warns(UserWarning, match="cuDF could not read.*ZeroDivisionError"):
        assert column_of(Loader(path, 100, buffer_bytes=40_000)) == IDS.tolist()


@pytest.mark.parametrize("fault", ["value", "page", "rewritten", "removed"])
def test_an_error_names_its_file_among_many(tmp_path, fault):
    path = write_four_files(tmp_path, lambda ids: {"id": ids}) / "2.parquet"
    if fault == "value":
        write(path, {"id": [1, 1 << 40]})
    elif fault == "page":
        content = path.read_bytes()
        path.write_bytes(content[:4] + b"\xff" * 40 + content[44:])
    dataset = Dataset(tmp_path, dtypes={"id": "int32"})
    if fault == "rewritten":
        write(path, {"id": [1]})
    elif fault == "removed":
        path.unlink()
    with pytest.raises(DataError, match=r"2\.parquet") as caught:
        list(Loader(dataset, 100))
    assert "0.parquet" not in str(caught.value)


# Streams and memory


def test_calls_at_the_same_time_have_their_own_streams(simulated, tmp_path, monkeypatch):
    read_parquet = pylibcudf.io.parquet.read_parquet
    barrier = threading.Barrier(3, timeout=60)
    loader_streams = set()

    def read_together(options, stream, **keywords):
        loader_streams.add(cupy.cuda.get_current_stream().ptr)
        barrier.wait()
        return read_parquet(options, stream, **keywords)

    monkeypatch.setattr(pylibcudf.io.parquet, "read_parquet", read_together)
    dataset = Dataset(write_four_files(tmp_path), columns="id")
    loader = Loader(dataset, 50, shuffle="local", buffer_bytes=16 * 16_000, threads=3)
    for _ in range(2):
        assert sorted(column_of(loader)) == IDS.tolist()
    gc.collect()
    cudf_streams = [handle for handle, _ in simulated.cudf_reads]
    first_epoch_streams = set(cudf_streams[:3])
    assert len(first_epoch_streams) == 3
    assert set(cudf_streams[3:]) == first_epoch_streams
    for handle in cudf_streams:
        assert handle in queues.by_handle
        assert handle not in loader_streams


@pytest.mark.parametrize("buffer_bytes", [16_000, 1 << 20])
def test_it_never_waits_for_the_device_or_touches_another_gpu(simulated, tmp_path, buffer_bytes):
    dataset = Dataset(write_four_files(tmp_path), columns="id")
    loader = Loader(dataset, 50, device="cuda:1", buffer_bytes=buffer_bytes)
    loader.peek()  # a device's first use has waits of its own
    simulated.reset()
    assert sum(batch.num_rows for batch in loader) == len(IDS)
    assert simulated.counts["cuDF read", True]
    assert not simulated.counts["device sync", True]
    assert "gpuloader" not in simulated.contexts[0]


def test_a_users_memory_resource_stays(monkeypatch):
    monkeypatch.setattr(streams, "_idle_streams", {})
    pool = object()
    monkeypatch.setitem(rmm._resources, 0, pool)
    with streams.exclusive_stream():
        assert rmm.mr.get_current_device_resource() is pool


def test_whole_row_groups_need_no_copy_to_the_host(simulated, tmp_path, monkeypatch):
    """Each would spin until the stream that all reading threads share has caught up."""
    dataset = Dataset(write_four_files(tmp_path), fill_null=-1)
    Loader(dataset, 6000).peek()
    copies = {}
    for route in ("0", "always"):
        monkeypatch.setenv("GPULOADER_CUDF", route)
        simulated.reset()
        list(Loader(dataset, 6000))
        copies[route] = simulated.counts["copy to host", True]
    assert copies["always"] == copies["0"] > 0


def test_no_piece_keeps_cudfs_memory(simulated, tmp_path):
    before = pylibcudf._resource().used_bytes()
    batches = iter(Loader(Dataset(write_four_files(tmp_path), fill_null=-1), 10, shuffle=True))
    next(batches)
    assert pylibcudf._resource().used_bytes() == before < simulated.peak_cudf_bytes


def test_a_sparse_view_of_a_large_row_group_holds_few_pieces(simulated, tmp_path):
    path = write(tmp_path / "x.parquet", {"id": np.arange(400_000)})
    loader = Loader(Dataset(path).subset(slice(0, None, 1000)), 50, buffer_bytes=1 << 18)
    assert column_of(loader) == list(range(0, 400_000, 1000))
    assert simulated.cudf_reads
    assert simulated.bytes["malloc", True] < 1 << 20  # of 3 MiB


@pytest.mark.parametrize("buffer_bytes", [8000, 1 << 20])
def test_the_waits_around_the_copy_are_needed(simulated, tmp_path, buffer_bytes):
    loader = Loader(
        Dataset(write_four_files(tmp_path), columns="id"), 50, buffer_bytes=buffer_bytes
    )
    assert column_of(loader) == IDS.tolist()
    simulated.ignored_waits = {"_copy_from_cudf"}
    assert column_of(loader) != IDS.tolist()


# Dataframes


def test_a_cudf_frame_makes_no_trip_through_the_host(simulated):
    frame = cudf.DataFrame.from_arrow(pa.table({"id": IDS, "l": [[1, None]] * 6000}))
    batches = list(Loader(Dataset(frame, fill_null=0), 500))
    assert not simulated.threads["cuDF to Arrow"]
    # Only sizes come back: far less than a byte for each row.
    copied_bytes = simulated.bytes["copy to host", False] + simulated.bytes["copy to host", True]
    assert copied_bytes < len(IDS) // 4
    assert column_of(batches, "l") == [[1, 0]] * 6000


def test_items_under_a_null_list_are_never_handed_out():
    lists = pa.ListArray.from_arrays([0, 1, 2], [5, 6], mask=pa.array([False, True]))
    with pytest.raises(DataError, match=r"'l'.*null lists that hold items"):
        Dataset(cudf.DataFrame.from_arrow(pa.table({"l": lists})))
