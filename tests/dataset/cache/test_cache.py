"""A cache gives back the rows that went in, and is used for as long as they are the same."""

import json
import os
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from click.testing import CliRunner

from gpuloader import CacheStore, DataError, Dataset, Loader
from gpuloader._cli.cache import cache as cache_command
from gpuloader._cli.inspect import inspect as inspect_command
from gpuloader._dataset.cache import building
from gpuloader.transforms import Hash, Pad
from tests.helpers import (
    Counting,
    check_ranks_and_resume,
    column_of,
    local_cluster,
    run_python,
    run_script,
    write,
    write_randomly,
)
from tests.oracle import FILL, assert_same, expected_columns, loaded_columns
from tests.random_types import table_of_any_types
from tests.servers import Server, files_in

DEFAULT_PART_BYTES = building._PART_BYTES


class DictStore(CacheStore):
    """A user's own store, which keeps its entries in a dict."""

    def __init__(self):
        self.entries = {}

    def get(self, name):
        return self.entries.get(name)

    def put(self, name, data):
        self.entries[name] = data


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    """Give even a small cache several parts."""
    monkeypatch.setattr(building, "_PART_BYTES", 3000)


@pytest.fixture
def default_parts(small_parts, monkeypatch):
    """Undo `small_parts`."""
    monkeypatch.setattr(building, "_PART_BYTES", DEFAULT_PART_BYTES)


def parts_in(folder):
    return sorted(folder.glob("*/rows-*.arrow"))


@pytest.mark.parametrize("seed", range(20))
def test_columns_of_any_type_come_back_from_any_store(device, tmp_path, seed):
    table = table_of_any_types(seed, 200)
    dataset = Dataset(write_randomly(np.random.default_rng(seed), table, tmp_path), fill_null=FILL)
    # Only a cache that is sure to hold all rows can be shuffled globally.
    options_and_shuffles = [
        ({"path": tmp_path}, [True, False, "global"]),
        ({"device": device}, [True, False, "global"]),
        ({"max_bytes": 9000}, [True, False]),
        ({"path": DictStore()}, [True, False]),
    ]
    options, shuffles = options_and_shuffles[seed % 4]
    cached = dataset.cache(**options)
    assert cached.schema == dataset.schema

    columns = expected_columns(table)
    for shuffle in shuffles:
        found = loaded_columns(Loader(cached, 32, shuffle=shuffle, buffer_bytes=100_000))
        ids = found["id"]
        assert sorted(ids) == columns["id"]
        if not shuffle:
            assert ids == columns["id"]
        assert_same(found, {name: [rows[i] for i in ids] for name, rows in columns.items()})


@pytest.mark.parametrize("max_bytes", [None, 6000])
def test_a_cache_is_sharded_resumed_and_ordered_alike_whether_warm_or_cold(max_bytes):
    settings = {"shuffle": True, "buffer_bytes": 20_000}
    warm = Dataset(Counting()).cache(max_bytes=max_bytes)
    check_ranks_and_resume(warm, list(range(1000)), **settings)  # this warms it
    cold = Dataset(Counting()).cache(max_bytes=max_bytes)
    assert column_of(Loader(warm, 9, **settings)) == column_of(Loader(cold, 9, **settings))


@pytest.mark.parametrize(("max_bytes", "partitions_reread"), [(None, 0), (0, 40), (32_500, 20)])
@pytest.mark.parametrize("shuffle", [False, True])
def test_what_fits_is_not_read_again(max_bytes, partitions_reread, shuffle):
    source = Counting(40)  # of 1,600 bytes each
    loader = Loader(Dataset(source).cache(max_bytes=max_bytes), 50, shuffle=shuffle)
    for _epoch in range(3):
        source.reads.clear()
        assert sorted(column_of(loader)) == list(range(4000))
    assert len(source.reads) == partitions_reread


def test_a_cache_on_a_gpu_keeps_its_rows_there(gpu):
    source = Counting()
    cached = Dataset(source).cache(device="cuda")
    loader = Loader(cached, 64, shuffle=True)
    for _epoch in range(2):
        assert sorted(column_of(loader)) == list(range(1000))
    assert len(source.reads) == 10
    assert cached[[5, 900]].device == "cuda:0"
    assert cached[900]["twice"] == 1800


@pytest.mark.parametrize("shuffle", [False, True, "global"])
def test_tensorflow_can_compute_with_batches_from_a_cache(tmp_path, shuffle):
    tf = pytest.importorskip("tensorflow")
    from gpuloader.tensorflow import Loader

    ids = np.arange(300, dtype="f4")
    columns = {"a": ids, "b": ids, "c": ids, "x": [[i] * 3 for i in range(300)]}
    Dataset(columns).cache(tmp_path)
    loader = Loader(Dataset(tmp_path, columns=["a", "c", "x"]), 7, shuffle=shuffle)
    totals = {"a": 0, "x__values": 0}
    for features, _ in loader:
        for name in totals:
            totals[name] += tf.reduce_sum(features[name] + features[name]).numpy()
    assert totals == {"a": 2 * ids.sum(), "x__values": 6 * ids.sum()}


def test_only_transforms_before_the_cache_are_cached():
    rows_seen = []

    def count_rows(table):
        rows_seen.append(table.num_rows)
        return table

    def rows_transformed_in_second_epoch(dataset, transforms=None):
        loader = Loader(dataset, 50, transforms=transforms)
        list(loader)
        rows_seen.clear()
        list(loader)
        return sum(rows_seen)

    dataset = Dataset(Counting())
    assert rows_transformed_in_second_epoch(dataset.map(count_rows).cache()) == 0
    assert rows_transformed_in_second_epoch(dataset.cache().map(count_rows)) == 1000
    assert rows_transformed_in_second_epoch(dataset.cache(), transforms=count_rows) == 1000
    with pytest.raises(ValueError, match="random transform comes before"):
        dataset.map(lambda table, rng: table).subset([1]).cache()


def test_python_objects_come_back_unchanged(tmp_path):
    values = [{"a": [1, 2.5, None], "b": {}}, None, "x", 2**70, [True, "☃"], 1.0]
    dataset = Dataset({"id": range(6), "meta": values}, dtypes={"meta": object})
    dataset.cache(tmp_path)
    assert repr(column_of(Loader(tmp_path, 4), "meta")) == repr(values)
    with pytest.raises(DataError, match=r"'meta' holds \(1, 2\)"):
        Dataset({"meta": [(1, 2)]}, dtypes={"meta": object})


def test_a_cache_folder_opens_without_its_source(tmp_path):
    path = write(tmp_path / "x.parquet", {"a": [1, 2], "b": [3, 4], "y": [[5], []]})
    built = Dataset(path, targets="a").map(Pad("y", 2)).cache(tmp_path / "cache")
    state = Loader(built, 1).state_dict()
    path.unlink()
    moved = (tmp_path / "cache").rename(tmp_path / "moved")
    dataset = pickle.loads(pickle.dumps(Dataset(moved)))
    Loader(dataset, 1).load_state_dict(state)
    assert dataset.targets == ("a",)
    assert column_of(Loader(dataset, 2), "y") == [[5, 0], [0, 0]]

    found = loaded_columns(Loader(Dataset(moved, columns="b", targets=()), 2, shuffle="local"))
    assert list(found) == ["b"]
    assert sorted(found["b"]) == [3, 4]
    with pytest.raises(ValueError, match=r"fill_null: the rows of the cache .* are settled"):
        Dataset(moved, fill_null=0)


@pytest.mark.defaults
def test_a_part_is_an_arrow_file_hardly_larger_than_its_arrays(tmp_path, default_parts):
    ids = np.arange(100_000)
    pairs = pa.LargeListArray.from_arrays(np.arange(len(ids) + 1) * 2, np.repeat(ids, 2))
    Dataset({"a": ids, "b": -ids, "c": ids * 0.5, "d": pairs}).cache(tmp_path)
    (part,) = parts_in(tmp_path)
    table = pa.ipc.open_file(part).read_all()
    assert table.slice(7, 1).to_pylist() == [{"a,b": [7, -7], "c": 3.5, "d": [7, 7]}]
    array_bytes = 6 * ids.nbytes  # a row has three scalars, two items and an offset
    assert 1 < part.stat().st_size / array_bytes < 1.002


def scale_by(factor):
    """Return a transform that has `factor` in its closure."""
    return lambda table: {**table, "a": table["a"] * factor}


def test_whatever_changes_the_rows_changes_the_key(tmp_path):
    path = write(tmp_path / "x.parquet", {"a": [1, None, 3], "b": [4, 5, 6]})
    base = Dataset(path, fill_null=0)
    datasets = [
        base,
        Dataset(path, fill_null=9),
        Dataset(path, fill_null=0, columns="a"),
        Dataset(path, fill_null=0, row_index="row"),
        Dataset(path, fill_null=0, rename={"a": "b", "b": "a"}),
        Dataset(path, fill_null=0, dtypes={"a": "float32"}),
        Dataset(path, fill_null=0, null_masks=True),
        Dataset(path, fill_null=0, targets="b"),
        *(Dataset(path, fill_null=0, filter=pc.field("b") != value) for value in (4, 5)),
        *(base.subset(rows) for rows in ([0], [1], [1, 0], [2, 0])),
        *(base.map(scale_by(factor)) for factor in (2, 3, np.array([4]), np.array([5]))),
        base.map(lambda table: {**table, "a": table["a"] + 1}),
        base.map(lambda table: {**table, "a": table["a"] - 1}),
        base.map(lambda table: {**table, "a": np.maximum(table["a"], 1)}),
        base.map(lambda table: {**table, "a": np.minimum(table["a"], 1)}),
        *(base.map(Hash("a", 1000, seed=seed)) for seed in (0, 1)),
        *(Dataset({"a": [0] * 500 + [last]}) for last in (1, 2)),
    ]
    # Two datasets with one key would get each other's rows. The second round adds no cache.
    for dataset in datasets * 2:
        cached = dataset.cache(tmp_path / "cache")
        assert cached.targets == dataset.targets
        assert_same(loaded_columns([cached[:]]), loaded_columns([dataset[:]]))
    assert len(list((tmp_path / "cache").iterdir())) <= len(datasets)
    with pytest.raises(ValueError, match="several caches"):
        Dataset(tmp_path / "cache")


def test_a_rewritten_file_is_seen_even_with_the_same_footer(tmp_path):
    for values, modified_ns in [([1, 2, 3, 9], 2), ([1, 3, 2, 9], 3)]:
        path = write(tmp_path / "x.parquet", {"id": values}, compression="none")
        os.utime(path, ns=(modified_ns, modified_ns))
        assert Dataset(path).cache(tmp_path)[:]["id"].tolist() == values


def test_a_hive_column_is_in_the_key_even_if_only_a_filter_uses_it(tmp_path):
    for day in (1, 2):
        write(tmp_path / "data" / f"day={day}" / "0.parquet", {"id": [day]})
    for day in (1, 2):
        dataset = Dataset(tmp_path / "data", columns="id", filter=pc.field("day") == day)
        assert dataset.cache(tmp_path / "cache")[:]["id"].tolist() == [day]


class Opaque:
    """A transform of a class that a key cannot look into."""

    def __call__(self, table):
        return table


def reads_a_file(table):
    with open(__file__):
        return table


@pytest.mark.parametrize(
    ("make_dataset", "culprit"),
    [
        (lambda: Dataset(Counting()), "Counting"),
        (lambda: Dataset({"a": [1]}).map(Opaque()), "a Opaque"),
        (lambda: Dataset({"a": [1]}).map(reads_a_file), "open, which reads_a_file uses"),
        (lambda: Dataset({"a": [1]}).map(lambda table: {"a": [len(os.environ)]}), "os, which"),
    ],
)
def test_what_a_key_cannot_see_needs_a_version(tmp_path, make_dataset, culprit):
    with pytest.raises(ValueError, match=f"{culprit}.*pass version="):
        make_dataset().cache(tmp_path)
    for version in ("1", "1", "2"):
        make_dataset().cache(tmp_path, version=version)
    assert len(list(tmp_path.iterdir())) == 2


def test_another_process_finds_the_same_key(tmp_path):
    script = """
        import sys, numpy as np, gpuloader

        names = {"a", "b", "c", "d"}  # a set's order depends on the hash seed

        def double(table):
            return {name: np.multiply(table[name], 2) for name in table if name in names}

        gpuloader.Dataset({"a": [1]}).map(double).cache(sys.argv[1])
    """
    for hash_seed in ("1", "2"):
        assert not run_script(script, tmp_path, PYTHONHASHSEED=hash_seed).stderr
    assert Dataset(tmp_path)[0] == {"a": 2}  # a folder of two caches would be refused


def test_parts_that_a_custom_store_loses_or_damages_are_read_again():
    store = DictStore()
    source = Counting()
    dataset = Dataset(source).cache(store, version="1")
    assert column_of(Loader(dataset, 64)) == list(range(1000))

    source.reads.clear()
    lost, truncated, *_ = store.entries
    del store.entries[lost]
    store.entries[truncated] = store.entries[truncated][:-20]
    with pytest.warns(UserWarning, match="in DictStore is damaged"):
        assert column_of(Loader(Dataset(source).cache(store, version="1"), 64)) == list(range(1000))
    assert len(source.reads) == 2


def test_a_raw_cache_fetches_remote_bytes_once(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    ids = np.arange(50_000)
    path = write(tmp_path / "x.parquet", {"id": ids}, row_group_size=9000)
    folder = tmp_path / "raw"
    with Server(files_in(tmp_path)) as server:
        url = f"{server.url}/x.parquet"
        for expects_requests in (True, False):
            dataset = Dataset(url).cache(folder, raw=True)
            server.reset()
            assert column_of(Loader(dataset, 999)) == ids.tolist()
            assert bool(server.requests) == expects_requests

        # Damaged bytes are fetched again, and so are those of a file that has changed.
        for cached_file in folder.glob("*/*"):
            cached_file.write_bytes(b"\1" + cached_file.read_bytes()[1:])
        assert column_of(Loader(dataset, 999)) == ids.tolist()
        write(path, {"id": -ids}, row_group_size=9000)
        assert Dataset(url).cache(folder, raw=True)[9]["id"] == -9
    with pytest.raises(ValueError, match="raw=True is for remote"):
        Dataset(path).cache(folder, raw=True)


def test_a_dask_cluster_can_build_a_cache(tmp_path):
    def add_process_id(table):
        return {**table, "pid": np.full(table.num_rows, os.getpid())}

    path = write(tmp_path / "x.parquet", {"id": np.arange(2000)}, row_group_size=200)
    dataset = Dataset(path).map(add_process_id)
    command_folder = tmp_path / "_from_the_command"
    with local_cluster() as client:
        found = dataset.cache(tmp_path, version="1", client=client)[:]
        flags = ["--to", command_folder, "--scheduler", client.scheduler.address]
        result = run_python("-m", "gpuloader", "cache", "build", path, *flags)
        assert result.returncode == 0, result.stderr
    assert found["id"].tolist() == list(range(2000))
    assert os.getpid() not in found["pid"]
    assert Dataset(command_folder).column("id").tolist() == list(range(2000))


def run_command(command, *arguments):
    """Run one of gpuloader's commands in this process."""
    words = [str(argument) for argument in arguments]
    return CliRunner().invoke(command, words, catch_exceptions=False)


@pytest.mark.defaults
def test_the_command_builds_describes_verifies_and_mends_a_cache(tmp_path, default_parts):
    path = write(tmp_path / "x.parquet", {"id": [None, *range(1, 900)]})
    folder = tmp_path / "cache"
    build_arguments = ["build", path, "--to", folder, "--fill-null=0"]
    assert "900" in run_command(cache_command, *build_arguments).stdout
    (report,) = json.loads(run_command(cache_command, "describe", folder, "--json").stdout)
    assert report["rows"] == 900
    assert report["version"] == 1
    assert report["columns"] == {"id": "int64"}

    (part,) = parts_in(folder)
    part.write_bytes(part.read_bytes().replace(np.int64(777).tobytes(), bytes(8)))
    result = run_command(cache_command, "verify", folder, "--remove")
    assert result.exit_code != 0
    assert f"{part}: a checksum does not match" in result.stdout

    run_command(cache_command, *build_arguments)
    assert run_command(cache_command, "verify", folder).stdout == "sound\n"
    assert json.loads(run_command(inspect_command, folder, "--json").stdout)["rows"] == 900


def test_lists_of_one_length_are_shuffled_correctly_from_the_middle_of_a_part():
    ids = np.arange(500)
    dataset = Dataset({"id": ids, "pair": [[i, -i] for i in ids]}).cache()
    batches = list(Loader(dataset, 7, shuffle=True, buffer_bytes=8000))
    assert column_of(batches, "pair") == [[i, -i] for i in column_of(batches)]
