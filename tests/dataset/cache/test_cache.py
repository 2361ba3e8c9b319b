"""What a cache gives back, and when it is used."""

import json
import os
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from gpuloader import CacheStore, DataError, Dataset, Loader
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


class Dictionary(CacheStore):
    def __init__(self):
        self.held = {}

    def get(self, name):
        return self.held.get(name)

    def put(self, name, data):
        self.held[name] = data


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(building, "_PART_BYTES", 3000)


def parts_in(folder):
    return sorted(folder.glob("*/rows-*.arrow"))


@pytest.mark.parametrize("seed", range(20))
def test_any_type_comes_back(device, tmp_path, seed):
    table = table_of_any_types(seed, 200)
    dataset = Dataset(write_randomly(np.random.default_rng(seed), table, tmp_path), fill_null=FILL)
    where = [{"path": tmp_path}, {}, {"max_bytes": 9000}, {"path": Dictionary()}][seed % 4]
    cached = dataset.cache(**(where or {"device": device}))
    whole = expected_columns(table)
    assert cached.schema == dataset.schema
    for shuffle in [True, False, "global"][: 2 if seed % 4 > 1 else 3]:
        found = loaded_columns(Loader(cached, 32, shuffle=shuffle, buffer_bytes=100_000))
        assert (sorted(found["id"]) if shuffle else found["id"]) == whole["id"]
        assert_same(found, {name: [rows[i] for i in found["id"]] for name, rows in whole.items()})


@pytest.mark.parametrize("max_bytes", [None, 6000])
def test_guarantees_hold_however_warm_it_is(max_bytes):
    def fresh():
        return Dataset(Counting()).cache(max_bytes=max_bytes)

    warm, settings = fresh(), {"shuffle": True, "buffer_bytes": 20_000}
    check_ranks_and_resume(warm, list(range(1000)), **settings)
    assert column_of(Loader(warm, 9, **settings)) == column_of(Loader(fresh(), 9, **settings))


@pytest.mark.parametrize(("max_bytes", "reread"), [(None, 0), (0, 40), (32_500, 20)])
@pytest.mark.parametrize("shuffle", [False, True])
def test_what_fits_is_not_read_again(max_bytes, reread, shuffle):
    loader = Loader(Dataset(source := Counting(40)).cache(max_bytes=max_bytes), 50, shuffle=shuffle)
    for _ in range(3):
        source.reads.clear()
        assert sorted(column_of(loader)) == list(range(4000))
    assert len(source.reads) == reread


def test_on_a_gpu_it_stays_there(gpu):
    cached = Dataset(source := Counting()).cache(device="cuda")
    loader = Loader(cached, 64, shuffle=True)
    assert sorted(column_of(loader)) == sorted(column_of(loader)) == list(range(1000))
    assert len(source.reads) == 10
    assert cached[[5, 900]].device == "cuda:0" and cached[900]["twice"] == 1800


@pytest.mark.parametrize("shuffle", [False, True, "global"])
def test_tensorflows_kernels_take_its_batches(tmp_path, shuffle):
    tf = pytest.importorskip("tensorflow")
    from gpuloader.tensorflow import Loader

    ids = np.arange(300, dtype="f4")
    columns = {"a": ids, "b": ids, "c": ids, "x": [[i] * 3 for i in range(300)]}
    Dataset(columns).cache(tmp_path)
    loader = Loader(Dataset(tmp_path, columns=["a", "c", "x"]), 7, shuffle=shuffle)
    sums = [[tf.reduce_sum(f[n] + f[n]).numpy() for n in ("a", "x__values")] for f, _ in loader]
    assert np.sum(sums, 0).tolist() == [2 * ids.sum(), 6 * ids.sum()]


def test_the_place_of_the_call_picks_the_level(tmp_path):
    seen = []

    def counted(table):
        seen.append(table.num_rows)
        return table

    data = Dataset(Counting())
    for dataset, transforms, rows in [
        (data.map(counted).cache(), None, 0),
        (data.cache().map(counted), None, 1000),
        (data.cache(), counted, 1000),
    ]:
        loader = Loader(dataset, 50, transforms=transforms)
        list(loader), seen.clear(), list(loader)
        assert sum(seen) == rows
    with pytest.raises(ValueError, match="random transform comes before"):
        data.map(lambda table, rng: table).subset([1]).cache()


def test_python_values_come_back_as_they_came(tmp_path):
    values = [{"a": [1, 2.5, None], "b": {}}, None, "x", 2**70, [True, "☃"], 1.0]
    dataset = Dataset({"id": range(6), "meta": values}, dtypes={"meta": object})
    dataset.cache(tmp_path)
    assert repr(column_of(Loader(tmp_path, 4), "meta")) == repr(values)
    with pytest.raises(DataError, match=r"'meta' holds \(1, 2\)"):
        Dataset({"meta": [(1, 2)]}, dtypes={"meta": object})


def test_a_folder_opens_without_its_source(tmp_path):
    path = write(tmp_path / "x.parquet", {"a": [1, 2], "b": [3, 4], "y": [[5], []]})
    built = Dataset(path, targets="a").map(Pad("y", 2)).cache(tmp_path / "cache")
    state = Loader(built, 1).state_dict()
    path.unlink()
    moved = (tmp_path / "cache").rename(tmp_path / "moved")
    dataset = pickle.loads(pickle.dumps(Dataset(moved)))
    Loader(dataset, 1).load_state_dict(state)
    assert dataset.targets == ("a",) and column_of(Loader(dataset, 2), "y") == [[5, 0], [0, 0]]
    found = loaded_columns(Loader(Dataset(moved, columns="b", targets=()), 2, shuffle="local"))
    assert list(found) == ["b"] and sorted(found["b"]) == [3, 4]
    with pytest.raises(ValueError, match=r"fill_null: the rows of the cache .* are settled"):
        Dataset(moved, fill_null=0)


def test_arrow_reads_the_parts_and_they_weigh_what_the_arrays_do(tmp_path, monkeypatch):
    monkeypatch.undo()
    ids = np.arange(100_000)
    lists = pa.LargeListArray.from_arrays(np.arange(100_001) * 2, np.repeat(ids, 2))
    Dataset({"a": ids, "b": -ids, "c": ids * 0.5, "d": lists}).cache(tmp_path)
    (part,) = parts_in(tmp_path)
    table = pa.ipc.open_file(part).read_all()
    assert table.slice(7, 1).to_pylist() == [{"a,b": [7, -7], "c": 3.5, "d": [7, 7]}]
    assert 1 < part.stat().st_size / (6 * ids.nbytes) < 1.002


def scaled_by(factor):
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
        *(Dataset(path, fill_null=0, filter=pc.field("b") != b) for b in (4, 5)),
        *(base.subset(rows) for rows in ([0], [1], [1, 0], [2, 0])),
        *(base.map(scaled_by(factor)) for factor in (2, 3, np.array([4]), np.array([5]))),
        base.map(lambda table: {**table, "a": table["a"] + 1}),
        base.map(lambda table: {**table, "a": table["a"] - 1}),
        base.map(lambda table: {**table, "a": np.maximum(table["a"], 1)}),
        base.map(lambda table: {**table, "a": np.minimum(table["a"], 1)}),
        *(base.map(Hash("a", 1000, seed=seed)) for seed in (0, 1)),
        *(Dataset({"a": [0] * 500 + [last]}) for last in (1, 2)),
    ]
    for dataset in datasets * 2:
        cached = dataset.cache(tmp_path / "cache")
        assert cached.targets == dataset.targets
        assert_same(loaded_columns([cached[:]]), loaded_columns([dataset[:]]))
    assert len(list((tmp_path / "cache").iterdir())) <= len(datasets)
    with pytest.raises(ValueError, match="several caches"):
        Dataset(tmp_path / "cache")


def test_a_rewritten_file_is_seen_even_with_the_same_footer(tmp_path):
    for values in ([1, 2, 3, 9], [1, 3, 2, 9]):
        path = write(tmp_path / "x.parquet", {"id": values}, compression="none")
        os.utime(path, ns=(values[1], values[1]))
        assert Dataset(path).cache(tmp_path)[:]["id"].tolist() == values


def test_a_folders_key_counts_when_only_a_filter_uses_it(tmp_path):
    for day in (1, 2):
        write(tmp_path / "data" / f"day={day}" / "0.parquet", {"id": [day]})
    for day in (1, 2):
        dataset = Dataset(tmp_path / "data", columns="id", filter=pc.field("day") == day)
        assert dataset.cache(tmp_path / "cache")[:]["id"].tolist() == [day]


class Opaque:
    def __call__(self, table):
        return table


def reads_a_file(table):
    with open(__file__):
        return table


@pytest.mark.parametrize(
    ("dataset", "named"),
    [
        (lambda: Dataset(Counting()), "Counting"),
        (lambda: Dataset({"a": [1]}).map(Opaque()), "a Opaque"),
        (lambda: Dataset({"a": [1]}).map(reads_a_file), "open, which reads_a_file uses"),
        (lambda: Dataset({"a": [1]}).map(lambda t: {"a": [len(os.environ)]}), "os, which"),
    ],
)
def test_what_cannot_be_seen_needs_a_version(tmp_path, dataset, named):
    with pytest.raises(ValueError, match=f"{named}.*pass version="):
        dataset().cache(tmp_path)
    for version in "112":
        dataset().cache(tmp_path, version=version)
    assert len(list(tmp_path.iterdir())) == 2


def test_another_process_finds_the_same_key(tmp_path):
    code = """
        import sys, numpy as np, gpuloader
        names = {"a", "b", "c", "d"}
        def double(table):
            return {name: np.multiply(table[name], 2) for name in table if name in names}
        gpuloader.Dataset({"a": [1]}).map(double).cache(sys.argv[1])
    """
    for seed in "12":
        assert not run_script(code, tmp_path, PYTHONHASHSEED=seed).stderr
    assert Dataset(tmp_path)[0] == {"a": 2}


def test_a_users_store_may_forget_or_garble():
    store, source = Dictionary(), Counting()
    dataset = Dataset(source).cache(store, version="1")
    assert column_of(Loader(dataset, 64)) == list(range(1000))
    source.reads.clear()
    first, second, *_ = store.held
    del store.held[first]
    store.held[second] = store.held[second][:-20]
    with pytest.warns(UserWarning, match="in Dictionary is damaged"):
        assert column_of(Loader(Dataset(source).cache(store, version="1"), 64)) == list(range(1000))
    assert len(source.reads) == 2


def test_remote_bytes_are_fetched_once(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    write(tmp_path / "x.parquet", {"id": np.arange(50_000)}, row_group_size=9000)
    with Server(files_in(tmp_path)) as server:
        for expects_requests in (True, False):
            dataset = Dataset(f"{server.url}/x.parquet").cache(tmp_path / "raw", raw=True)
            server.reset()
            assert column_of(Loader(dataset, 999)) == list(range(50_000))
            assert bool(server.requests) == expects_requests
        for kept in (tmp_path / "raw").glob("*/*"):
            kept.write_bytes(b"\1" + kept.read_bytes()[1:])
        assert column_of(Loader(dataset, 999)) == list(range(50_000))
        write(tmp_path / "x.parquet", {"id": -np.arange(50_000)}, row_group_size=9000)
        assert Dataset(f"{server.url}/x.parquet").cache(tmp_path / "raw", raw=True)[9]["id"] == -9
    with pytest.raises(ValueError, match="raw=True is for remote"):
        Dataset(tmp_path / "x.parquet").cache(tmp_path / "raw", raw=True)


def test_a_cluster_builds_it(tmp_path):
    path = write(tmp_path / "x.parquet", {"id": np.arange(2000)}, row_group_size=200)
    stamped = Dataset(path).map(lambda t: {**t, "pid": np.full(t.num_rows, os.getpid())})
    with local_cluster() as client:
        found = stamped.cache(tmp_path, version="1", client=client)[:]
        flags = "--to", tmp_path / "_more", "--scheduler", client.scheduler.address
        assert not run_python("-m", "gpuloader", "cache", "build", path, *flags).returncode
    assert Dataset(tmp_path / "_more").column("id").tolist() == list(range(2000))
    assert found["id"].tolist() == list(range(2000)) and os.getpid() not in found["pid"]


def test_the_command(tmp_path):
    def command(*arguments):
        return run_python("-m", "gpuloader", "cache", *arguments)

    path, to = write(tmp_path / "x.parquet", {"id": [None, *range(1, 900)]}), tmp_path / "cache"
    build = "build", path, "--to", to, "--fill-null=0"
    assert "900" in command(*build).stdout
    (report,) = json.loads(command("describe", to, "--json").stdout)
    assert (report["rows"], report["version"], report["columns"]) == (900, 1, {"id": "int64"})
    (part,) = parts_in(to)
    part.write_bytes(part.read_bytes().replace(np.int64(777).tobytes(), bytes(8)))
    failed = command("verify", to, "--remove")
    assert failed.returncode and f"{part}: a checksum does not match" in failed.stdout
    command(*build)
    assert command("verify", to).stdout == "sound\n"
    assert json.loads(run_python("-m", "gpuloader", "inspect", to, "--json").stdout)["rows"] == 900


def test_even_lists_are_shuffled_from_the_middle_of_a_part():
    rows = np.arange(500)
    dataset = Dataset({"id": rows, "pair": [[row, -row] for row in rows]}).cache()
    batches = list(Loader(dataset, 7, shuffle=True, buffer_bytes=8000))
    assert column_of(batches, "pair") == [[row, -row] for row in column_of(batches)]
