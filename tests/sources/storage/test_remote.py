"""Files load from S3 and HTTP. The servers are moto and one of our own, both on loopback only."""

import json
import pickle
import re
import shutil
import threading
from collections import Counter

import fsspec
import numpy as np
import pyarrow.compute as pc
import pytest

from gpuloader import DataError, Dataset, Loader
from gpuloader._sources.storage import stores
from tests.helpers import column_of, loader_threads, rows_of, run_python, run_script, write
from tests.oracle import FILL, assert_same, expected_columns, loaded_columns
from tests.random_types import table_of_any_types
from tests.servers import Gate, Server, files_in

pytestmark = pytest.mark.usefixtures("quick_retries_and_no_aws")


def publish_and_open(remote, **options):
    remote.publish()
    return remote.open(**options)


@pytest.fixture
def table(tmp_path):
    """Write three Hive-partitioned files among clutter in `tmp_path`, and return their rows."""
    table = table_of_any_types(5, 120)
    for index, name in enumerate(["day=2/a [1] é.parquet", "day=10/part-2", "day=10/part-10.PQ"]):
        write(tmp_path / name, table.slice(40 * index, 40), row_group_size=25)
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "README").write_text("not data")
    (tmp_path / "schema.pbtxt").write_text('feature { name: "id" annotation { tag: "target" } }')
    return table.append_column("day", [[2] * 40 + [10] * 80])


@pytest.mark.parametrize("buffer_bytes", [50_000, 1 << 30])
def test_a_folder_loads_as_it_does_from_disk(remote, table, buffer_bytes):
    dataset = pickle.loads(pickle.dumps(publish_and_open(remote, fill_null=FILL)))
    assert dataset.targets == ("id",)
    loader = Loader(dataset, 7, buffer_bytes=buffer_bytes)
    assert_same(loaded_columns(loader), expected_columns(table))
    assert not loader_threads()


def test_files_globs_lists_and_filters_select_the_right_rows(device, remote, table):
    def ids(path, **options):
        return column_of(Loader(remote.open(path, columns="id", **options), 50))

    remote.publish()
    assert ids("/day=10/part-2") == ids("/*/*-2") == list(range(40, 80))
    assert ids("/day=10/") == list(range(40, 120))
    assert ids("/**/*.parquet") == list(range(40))
    assert ids("", filter=(pc.field("day") == 10) & (pc.field("id") < 43)) == [40, 41, 42]
    listed = [f"{remote.url}/day=10/part-10.PQ", f"{remote.url}/day=2"]
    assert len(Dataset(listed, storage_options=remote.options)) == 80
    for missing in ("/nothing", "/nothing/", "/*.pq"):
        with pytest.raises(FileNotFoundError, match=remote.url):
            ids(missing)


@pytest.mark.parametrize("fault", [503, 429, "cut"])
def test_transient_failures_cost_no_row(remote, table, fault):
    counts = Counter()

    def every_request_fails_at_first(method, path):
        counts[method, path] += 1
        return fault if counts[method, path] in (1, 3, 5) else None

    remote.server.fault = every_request_fails_at_first
    dataset = publish_and_open(remote, fill_null=FILL)
    assert dataset.targets == ("id",)
    counts.clear()
    assert_same(loaded_columns(Loader(dataset, 7)), expected_columns(table))


def test_a_folder_that_cannot_be_listed_is_not_taken_for_empty(remote, table):
    remote.server.fault = lambda _, path: 503 if re.search("day(=|%3D)10", path) else None
    with pytest.raises(DataError, match=r"day(=|%3D)10 could not be read"):
        publish_and_open(remote)


@pytest.mark.parametrize(("status", "attempts"), [(503, stores.ATTEMPTS), (403, 1)])
def test_retries_are_bounded(remote, tmp_path, status, attempts):
    write(tmp_path / "x.parquet", {"id": range(9)})
    loader = Loader(publish_and_open(remote), 3)
    remote.server.reset()
    remote.server.fault = lambda method, _: status if method == "GET" else None
    with pytest.raises(DataError, match=rf"x.parquet could not be read in {attempts} attempt"):
        list(loader)
    assert [method for method, _ in remote.server.requests].count("GET") == attempts
    remote.server.reset()
    assert column_of(loader) == list(range(9))


@pytest.mark.parametrize(
    ("row_group_size", "buffer_bytes", "max_bytes"),
    [(25_000, 1 << 30, 1_650_000), (200_000, 1 << 20, 2_700_000)],
)
def test_only_the_needed_bytes_are_fetched(
    remote, tmp_path, monkeypatch, row_group_size, buffer_bytes, max_bytes
):
    """Each of ten columns has 1.6 MB that do not compress. The rank needs half of two of them."""
    monkeypatch.setattr("gpuloader._sources.parquet.ranges._STREAMING_BYTES", 1)
    columns = {f"c{i}": np.random.default_rng(i).random(200_000) for i in range(10)}
    write(tmp_path / "x.parquet", columns, row_group_size=row_group_size, use_dictionary=False)
    dataset = publish_and_open(remote, columns=["c2", "c7"])
    assert remote.server.sent < 70_000  # a listing, and the file's last 64 KiB
    remote.server.reset()
    batches = Loader(dataset, 1000, buffer_bytes=buffer_bytes, rank=0, world_size=2)
    assert column_of(batches, "c7") == np.random.default_rng(7).random(100_000).tolist()
    assert 1_600_000 < remote.server.sent < max_bytes


def is_read_of_a_file(method, path):
    return method == "GET" and path.endswith(".parquet")


def test_footers_and_row_groups_are_fetched_side_by_side(remote, tmp_path):
    for index in range(100):
        write(tmp_path / f"{index}.parquet", {"id": range(100 * index, 100 * index + 100)})
    server = remote.server
    server.gate = Gate(6, is_read_of_a_file)
    dataset = publish_and_open(remote)
    assert server.gate.has_filled
    assert server.peak_open_requests <= 64  # the threads that fetch

    server.reset()
    server.gate = Gate(6, is_read_of_a_file)
    assert column_of(Loader(dataset, 100, threads=1, buffer_bytes=50_000)) == list(range(10_000))
    assert server.gate.has_filled
    assert server.peak_open_requests <= 17  # the buffer has no room for more files


@pytest.mark.parametrize("cause", ["has changed", "was removed"])
def test_an_object_changed_or_removed_mid_epoch_is_an_error(remote, tmp_path, cause):
    options = {"row_group_size": 100, "compression": "none"}
    path = write(tmp_path / "x.parquet", {"id": range(5000)}, **options)
    batches = iter(Loader(publish_and_open(remote), 100, buffer_bytes=10_000))
    seen = next(batches)["id"].tolist()
    if cause == "has changed":  # to the same size and layout
        shutil.move(write(tmp_path / "new", {"id": range(1, 5001)}, **options), path)
    else:
        path.unlink()
    remote.publish()
    with pytest.raises(DataError, match=f"x.parquet {cause}"):
        for batch in batches:
            seen += batch["id"].tolist()
    assert seen == list(range(len(seen)))


def test_a_damaged_object_is_named(remote, tmp_path):
    path = write(tmp_path / "x.parquet", {"id": range(5000)})
    data = path.read_bytes()
    path.write_bytes(data[:4] + b"\xff" * 50 + data[54:])  # over the first page's header
    with pytest.raises(DataError, match=f"{remote.url}/x.parquet: column 'id' of row group 0"):
        list(Loader(publish_and_open(remote), 100))
    path.write_bytes(data[:-9])
    with pytest.raises(DataError, match=f"{remote.url}/x.parquet .*truncated"):
        publish_and_open(remote)


def test_leaving_a_pass_does_not_wait_for_the_retries(remote, tmp_path, monkeypatch):
    for index in range(9):
        write(tmp_path / f"{index}.parquet", {"id": range(100)})
    loader = Loader(publish_and_open(remote), 100, buffer_bytes=10_000)
    monkeypatch.setattr(stores, "FIRST_PAUSE_SECONDS", 10_000)
    second_file_has_failed = threading.Event()

    def fail_after_the_first_file(method, path):
        if "1.parquet" in path:
            second_file_has_failed.set()
        return None if "0.parquet" in path else 503

    remote.server.fault = fail_after_the_first_file
    for _ in loader:
        assert second_file_has_failed.wait(200)
        break
    assert not loader_threads()


def test_a_forked_child_can_load_and_a_script_can_exit_mid_epoch(remote, table):
    remote.publish()
    script = """
        import json, os, sys, warnings, gpuloader
        warnings.filterwarnings("ignore", ".* is multi-threaded")  # fsspec has a thread
        data = gpuloader.Dataset(sys.argv[1], columns="id", storage_options=json.loads(sys.argv[2]))
        is_child = os.fork() == 0
        if is_child:
            print(sum(batch.num_rows for batch in gpuloader.Loader(data, 7)), flush=True)
            os._exit(0)
        os.wait()
        batches = iter(gpuloader.Loader(data, 1, buffer_bytes=2000))
        print(next(batches)["id"])
    """
    result = run_script(script, remote.url, json.dumps(remote.options))
    assert (result.returncode, result.stdout, result.stderr) == (0, "120\n[0]\n", "")


def test_the_command_line_takes_storage_options(remote, table):
    remote.publish()
    flags = ["--json", "--storage-options", json.dumps(remote.options)]
    result = run_python("-m", "gpuloader", "inspect", remote.url, *flags)
    assert json.loads(result.stdout)["rows"] == 120


def test_a_signed_url_loads_without_ranges_and_its_signature_stays_secret(tmp_path):
    path = write(tmp_path / "x.parquet", {"id": range(50_000)}, row_group_size=20_000)
    with Server(files_in(tmp_path, ranges=False)) as server:
        loader = Loader(f"{server.url}/x.parquet?signature=se*cret", 1000)
        with pytest.warns(UserWarning, match="ignores byte ranges"):
            assert column_of(loader) == list(range(50_000))
        assert {path.partition("?")[0] for _, path in server.requests} == {f"/{path.name}"}
        server.fault = lambda *_: 500
        with pytest.raises(DataError, match=r"x.parquet could not") as caught:
            list(loader)
    assert "cret" not in str(caught.value)


def test_other_file_systems_of_fsspec_load_too(tmp_path):
    data = write(tmp_path / "x" / "k=1" / "0.parquet", {"id": [1, 2]}).read_bytes()
    fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/k=1/0.parquet", data)
    archive = shutil.make_archive(tmp_path / "x", "zip", tmp_path, "x")
    for url in (f"memory://{tmp_path.name}", f"zip://x::{archive}"):
        assert rows_of(Loader(url, 2)) == [{"id": 1, "k": 1}, {"id": 2, "k": 1}]


def test_a_missing_file_system_names_its_extra(tmp_path):
    script = "import sys; sys.modules['s3fs'] = None; from gpuloader._cli import main; main()"
    with Server(files_in(tmp_path)) as server:
        options = json.dumps({"endpoint_url": server.url, "anon": True})
        result = run_script(script, "inspect", "s3://bucket/data", "--storage-options", options)
    assert result.stderr == "error: cannot read s3:// paths; install the extra gpuloader[s3]\n"
