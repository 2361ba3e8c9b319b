"""What is asked of cuDF, and when, on the simulated GPU."""

import contextlib
import gc
import os
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from gpuloader import DataError, Dataset, Loader
from gpuloader._cli.doctor import doctor
from gpuloader._loader import cudf_rule
from gpuloader._sources.parquet import footer_cache
from gpuloader.transforms import Stack
from tests.helpers import column_of, rows_of, write
from tests.stand_ins import cudf, pylibcudf, queues, rmm

with contextlib.suppress(ModuleNotFoundError):  # these tests are then deselected
    import cupy

    from gpuloader._dataset.readers import parquet_cudf
    from gpuloader._sources.parquet.cudf import streams

pytestmark = pytest.mark.filterwarnings("error:cuDF could not read")

IDS = np.arange(6000)
MIB = 1 << 20


@pytest.fixture(autouse=True)
def forced(simulated, monkeypatch):
    monkeypatch.setenv("GPULOADER_CUDF", "always")
    footer_cache.FOOTER_CACHE.clear()


def columns_of(ids):
    return {
        "id": ids,
        "gaps": [None if i % 7 == 0 else i / 2 for i in ids.tolist()],
        "items": [None if i % 11 == 0 else [i, None][: i % 3] for i in ids.tolist()],
    }


def four_files(folder, columns=columns_of, **options):
    """Each has 15 row groups of 100 rows."""
    for number, ids in enumerate(np.split(IDS, 4)):
        write(folder / f"{number}.parquet", columns(ids), row_group_size=100, **options)
    return folder


def assert_as_on_the_host(dataset, **settings):
    found = rows_of(Loader(dataset, 64, **settings))
    assert found and found == rows_of(Loader(dataset, 64, device="cpu", **settings))


def row_groups_in_each_call(simulated):
    return [sum(len(each) for _, each in sources) for _, sources in simulated.cudf_reads]


# Calls


@pytest.mark.parametrize("shuffle", [False, True, "local"])
def test_one_call_has_all_the_row_groups_that_fit(simulated, tmp_path, shuffle):
    dataset = Dataset(four_files(tmp_path), fill_null=-1, null_masks=True, row_index="row")
    assert_as_on_the_host(dataset, shuffle=shuffle)
    assert row_groups_in_each_call(simulated) == [60]
    sources = simulated.cudf_reads[0][1]
    assert len(sources) > 4 if shuffle is True else len(sources) == 4


@pytest.mark.parametrize("dtype", ["int64", "int16"])
def test_a_call_is_a_sixteenth_of_the_buffer_before_any_cast(simulated, tmp_path, dtype):
    dataset = Dataset(four_files(tmp_path), columns="id", dtypes={"id": dtype})
    assert column_of(Loader(dataset, 64, buffer_bytes=16 * 8000)) == IDS.tolist()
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
    dataset = view(Dataset(four_files(tmp_path), fill_null=-1, row_index="row"))
    assert_as_on_the_host(dataset, shuffle=shuffle, rank=ranks // 2, world_size=ranks)
    assert max(row_groups_in_each_call(simulated)) > 1


@pytest.mark.parametrize("buffer_bytes", [30_000, 1 << 30])
def test_the_host_adds_its_columns_and_filtered_row_groups(simulated, tmp_path, buffer_bytes):
    def columns(ids):
        return {**columns_of(ids), "half": ids.astype(np.float16), "word": ids.astype(str)}

    for key in "ab":
        four_files(tmp_path / f"key={key}", columns)
    wanted = (pc.field("id") >= 250) & (pc.field("id") != 3333)
    dataset = Dataset(tmp_path, filter=wanted, fill_null=-1, row_index="row")
    assert_as_on_the_host(dataset, buffer_bytes=buffer_bytes)
    calls = row_groups_in_each_call(simulated)
    assert sum(calls) == 2 * 56
    assert len(calls) == (4 if buffer_bytes == 1 << 30 else 2 * 56)


@pytest.mark.parametrize("shuffle", [False, True])
def test_files_that_differ_have_calls_of_their_own(simulated, tmp_path, shuffle):
    a, b, c, d, e = np.split(IDS, 5)
    write(tmp_path / "a.parquet", {"id": a, "x": a}, row_group_size=400)
    write(tmp_path / "b.parquet", {"id": b.astype("int32"), "x": b}, row_group_size=400)
    write(tmp_path / "c.parquet", {"id": c}, row_group_size=400)
    write(tmp_path / "d.parquet", {"id": d, "x": d}, row_group_size=400, compression="lz4")
    write(tmp_path / "e.parquet", {"id": e, "x": e}, row_group_size=400, write_page_checksum=True)
    assert_as_on_the_host(Dataset(tmp_path, fill_null=-1), shuffle=shuffle)
    paths = [path for _, sources in simulated.cudf_reads for path, _ in sources]
    assert {os.path.basename(path)[0] for path in paths} == set("abc")
    assert shuffle or row_groups_in_each_call(simulated) == [3, 3, 3]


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
        assert simulated.counts["cuDF read", True] == (route == "always")
        return simulated.bytes["copy to device", True]

    # Both routes upload the kernels' parameters, so it is the difference that tells.
    for columns, decoded in [(["id", "l"], 2 * IDS.nbytes), (["half", "id"], IDS.nbytes)]:
        assert bytes_uploaded(columns, "0") - bytes_uploaded(columns, "always") >= decoded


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
    dataset = Dataset(four_files(tmp_path), columns="id")
    loader = Loader(dataset, 50, buffer_bytes=buffer_bytes, threads=3)
    assert column_of(loader) == column_of(loader) == IDS.tolist()
    assert simulated.counts["cuDF read", True] >= 12
    assert simulated.counts["cuDF footer", True] == 4


def test_parsed_footers_are_dropped_beyond_the_bound(simulated, tmp_path, monkeypatch):
    monkeypatch.setattr(footer_cache, "MAX_BYTES", 1)
    loader = Loader(Dataset(four_files(tmp_path), columns="id"), 50)
    assert column_of(loader) == column_of(loader) == IDS.tolist()
    assert simulated.counts["cuDF footer", True] == 2 * 4


def test_a_call_copies_only_so_many_footers(simulated, tmp_path, monkeypatch):
    monkeypatch.setattr(
        parquet_cudf, "_MAX_FOOTER_BYTES", 5 * footer_cache.estimate_parsed_bytes(15, 3)
    )
    assert_as_on_the_host(Dataset(four_files(tmp_path), fill_null=-1), shuffle=True)
    assert {len(sources) for _, sources in simulated.cudf_reads[:-1]} == {5}


# Failures


def test_the_host_takes_over_a_call_that_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(pylibcudf.io.parquet, "read_parquet", lambda *_, **__: 1 / 0)
    with pytest.warns(UserWarning, match="cuDF could not read.*ZeroDivisionError"):
        assert_as_on_the_host(Dataset(four_files(tmp_path), fill_null=-1), shuffle=True)


def test_the_host_takes_over_in_the_middle_of_a_row_group(tmp_path, monkeypatch):
    reader, calls = pylibcudf.io.parquet.ChunkedParquetReader, iter([True] * 5)
    has_next = reader.has_next
    monkeypatch.setattr(
        reader, "has_next", lambda self: (next(calls, False) and has_next(self)) or 1 / 0
    )
    path = write(tmp_path / "x.parquet", {"id": IDS})
    with pytest.warns(UserWarning, match="cuDF could not read.*ZeroDivisionError"):
        assert column_of(Loader(path, 100, buffer_bytes=40_000)) == IDS.tolist()


@pytest.mark.parametrize("fault", ["value", "page", "rewritten", "removed"])
def test_an_error_names_its_file_among_many(tmp_path, fault):
    path = four_files(tmp_path, lambda ids: {"id": ids}) / "2.parquet"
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
    read, together = pylibcudf.io.parquet.read_parquet, threading.Barrier(3, timeout=60)
    ours = set()

    def read_together(options, stream, **keywords):
        ours.add(cupy.cuda.get_current_stream().ptr)
        together.wait()
        return read(options, stream, **keywords)

    monkeypatch.setattr(pylibcudf.io.parquet, "read_parquet", read_together)
    dataset = Dataset(four_files(tmp_path), columns="id")
    loader = Loader(dataset, 50, shuffle="local", buffer_bytes=16 * 16_000, threads=3)
    for _ in range(2):
        assert sorted(column_of(loader)) == IDS.tolist()
    gc.collect()
    used = [handle for handle, _ in simulated.cudf_reads]
    assert len(set(used[:3])) == 3 and set(used[3:]) == set(used[:3])
    assert all(handle in queues.by_handle and handle not in ours for handle in used)


@pytest.mark.parametrize("buffer_bytes", [16_000, 1 << 20])
def test_no_wait_for_the_device_and_no_other_gpu(simulated, tmp_path, buffer_bytes):
    dataset = Dataset(four_files(tmp_path), columns="id")
    loader = Loader(dataset, 50, device="cuda:1", buffer_bytes=buffer_bytes)
    loader.peek()  # a device's first use has waits of its own
    simulated.reset()
    assert sum(batch.num_rows for batch in loader) == len(IDS)
    assert simulated.counts["cuDF read", True] and not simulated.counts["device sync", True]
    assert "gpuloader" not in simulated.contexts[0]


def test_a_users_memory_resource_stays(simulated, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_idle_streams", {})
    monkeypatch.setitem(rmm._resources, 0, pool := object())
    with streams.exclusive_stream():
        assert rmm.mr.get_current_device_resource() is pool


def test_whole_row_groups_need_no_copy_to_the_host(simulated, tmp_path, monkeypatch):
    """Each would spin until the stream that all reading threads share has caught up."""
    dataset, copies = Dataset(four_files(tmp_path), fill_null=-1), {}
    Loader(dataset, 6000).peek()
    for route in ("0", "always"):
        monkeypatch.setenv("GPULOADER_CUDF", route)
        simulated.reset()
        list(Loader(dataset, 6000))
        copies[route] = simulated.counts["copy to host", True]
    assert copies["always"] == copies["0"] > 0


def test_no_piece_keeps_cudfs_memory(simulated, tmp_path):
    before = pylibcudf._resource().used_bytes()
    batches = iter(Loader(Dataset(four_files(tmp_path), fill_null=-1), 10, shuffle=True))
    next(batches)
    assert pylibcudf._resource().used_bytes() == before < simulated.peak_cudf_bytes


def test_a_sparse_view_of_a_large_row_group_holds_few_pieces(simulated, tmp_path):
    path = write(tmp_path / "x.parquet", {"id": np.arange(400_000)})
    loader = Loader(Dataset(path).subset(slice(0, None, 1000)), 50, buffer_bytes=1 << 18)
    assert column_of(loader) == list(range(0, 400_000, 1000))
    assert simulated.cudf_reads and simulated.bytes["malloc", True] < 1 << 20  # of 3 MiB


@pytest.mark.parametrize("buffer_bytes", [8000, 1 << 20])
def test_the_waits_around_the_copy_are_needed(simulated, tmp_path, buffer_bytes):
    loader = Loader(Dataset(four_files(tmp_path), columns="id"), 50, buffer_bytes=buffer_bytes)
    assert column_of(loader) == IDS.tolist()
    simulated.ignored_waits = {"_copy_from_cudf"}
    assert column_of(loader) != IDS.tolist()


# Dataframes


def test_a_cudf_frame_makes_no_trip_through_the_host(simulated):
    frame = cudf.DataFrame.from_arrow(pa.table({"id": IDS, "l": [[1, None]] * 6000}))
    batches = list(Loader(Dataset(frame, fill_null=0), 500))
    assert not simulated.threads["cuDF to Arrow"]
    # Only sizes come back: far less than a byte for each row.
    assert sum(simulated.bytes["copy to host", each] for each in (False, True)) < len(IDS) // 4
    assert column_of(batches, "l") == [[1, 0]] * 6000


def test_items_under_a_null_list_are_never_handed_out():
    lists = pa.ListArray.from_arrays([0, 1, 2], [5, 6], mask=pa.array([False, True]))
    with pytest.raises(DataError, match=r"'l'.*null lists that hold items"):
        Dataset(cudf.DataFrame.from_arrow(pa.table({"l": lists})))


# The rule


@pytest.fixture
def by_default(monkeypatch):
    monkeypatch.delenv("GPULOADER_CUDF")


def large(folder, more=None, copies=130, row_group_size=MIB // 2, **options):
    """Over 1 GiB once decoded, in row groups of 4 MiB, but one small file on the disk."""
    columns = {"x": np.arange(MIB) % 100, **(more or {})}
    path = write(folder / "0.parquet", columns, row_group_size=row_group_size, **options)
    for number in range(1, copies):
        os.link(path, folder / f"{number}.parquet")
    return Dataset(folder)


def drifted(folder):
    write(folder / "other.parquet", {"x": np.arange(MIB, dtype=np.int32)})
    return large(folder)


def filtered(folder):
    large(folder)
    return Dataset(folder, filter=pc.field("x") > 0)


ONE_PAGE = {"use_dictionary": False, "data_page_size": 64 * MIB, "max_rows_per_page": MIB}


@pytest.mark.parametrize(
    ("make", "settings", "reason"),
    [
        (large, {}, None),
        (large, {"shuffle": True}, None),
        (lambda folder: large(folder, compression="none"), {"threads": 1}, None),
        (large, {"threads": 5}, "5 threads"),
        (large, {"buffer_bytes": 512 * MIB}, "no room for large calls"),
        (large, {"rank": 0, "world_size": 2}, "too little data"),
        (lambda folder: large(folder, copies=100), {}, "too little data"),
        (lambda folder: large(folder, compression="zstd"), {}, "codec"),
        (lambda folder: large(folder, write_page_checksum=True), {}, "checksums"),
        (lambda folder: large(folder, **ONE_PAGE), {}, "pages are large"),
        (lambda folder: large(folder, row_group_size=8192), {}, "beside their footers"),
        (lambda folder: large(folder, {"h": np.zeros(MIB, np.float16)}), {}, "every column"),
        (drifted, {}, "differ in schema"),
        (filtered, {}, "rows are picked"),
        (lambda folder: large(folder).subset(slice(5, None)), {}, "rows are picked"),
        (lambda folder: large(folder).map(lambda rows: rows), {}, "straight from Parquet"),
        (large, {"shuffle": True, "buffer_bytes": 64 * MIB}, "in slices"),
    ],
)
def test_the_rule(by_default, tmp_path, monkeypatch, make, settings, reason):
    planned, threads = (
        Loader(make(tmp_path), 1024, **settings)._plan_next_epoch(),
        settings.get("threads", 4),
    )
    found = cudf_rule.why_host_decodes(planned, threads)
    assert found is None if reason is None else reason in found

    for setting in ("always", "unchecked"):
        monkeypatch.setenv("GPULOADER_CUDF", setting)
        is_possible = reason not in ("straight from Parquet", "in slices")
        assert (cudf_rule.why_host_decodes(planned, threads) is None) == is_possible
    monkeypatch.setenv("GPULOADER_CUDF", "0")
    assert cudf_rule.why_host_decodes(planned, threads) == "GPULOADER_CUDF is 0"


def test_no_order_depends_on_the_rule(by_default, simulated, tmp_path, monkeypatch):
    for limit in ("_MIN_CALL_BYTES", "_MIN_RANK_BYTES", "_MIN_BYTES_PER_FOOTER_BYTE"):
        monkeypatch.setattr(cudf_rule, limit, 0)
    dataset, settings = Dataset(four_files(tmp_path), fill_null=-1), {"buffer_bytes": 600_000}
    on_host = rows_of(Loader(dataset, 64, shuffle=True, threads=5, **settings))
    assert not simulated.cudf_reads
    assert rows_of(Loader(dataset, 64, shuffle=True, threads=4, **settings)) == on_host
    assert len(simulated.cudf_reads) > 1


def test_where_the_rule_says_no_cudf_is_not_imported(by_default, tmp_path, monkeypatch):
    asked = []
    spy = SimpleNamespace(find_spec=lambda name, *_: asked.append(name))
    monkeypatch.delitem(sys.modules, "pylibcudf")
    monkeypatch.setattr(sys, "meta_path", [spy, *sys.meta_path])
    path = write(tmp_path / "x.parquet", {"a": IDS, "b": IDS})
    loader = Loader(path, 100, transforms=Stack(["a", "b"], "both"))
    assert column_of(loader, "both") == [[i, i] for i in IDS.tolist()]
    assert "pylibcudf" not in asked


@pytest.mark.parametrize(
    ("setting", "cores", "told"),
    [
        ("1", 4, "cuDF decodes large local Parquet where it should be faster"),
        ("1", 12, "the host decodes (12 threads should be faster than cuDF;"),
        ("always", 12, "cuDF decodes all the Parquet that it can"),
        ("0", 4, "the host decodes (GPULOADER_CUDF is 0)"),
    ],
)
def test_doctor_tells_the_rule_and_tries_cudf(simulated, monkeypatch, setting, cores, told):
    monkeypatch.setenv("GPULOADER_CUDF", setting)
    monkeypatch.setattr(sys.modules["gpuloader._cli.doctor"], "cores_for_rank", lambda: cores)
    monkeypatch.setattr(
        sys.modules["gpuloader._cli.doctor"], "_import_loaders", lambda: {"plain": Loader}
    )
    report = CliRunner().invoke(doctor, standalone_mode=False, catch_exceptions=False)
    assert f"(it is the current GPU); {told}" in report.output
    assert (
        ("cuDF on cuda:1: ok\n" in report.output) == bool(simulated.cudf_reads) == (setting != "0")
    )
    assert os.environ["GPULOADER_CUDF"] == setting
