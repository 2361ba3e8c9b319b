"""A dataset opened through an index is the one opened without it, on the files as they were."""

import datetime
import gzip
import itertools
import json
import os
import pickle
import shutil
import zipfile

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from gpuloader import DataError, Dataset, Loader
from gpuloader._sources.parquet.footer_cache import FOOTER_CACHE
from gpuloader._sources.text import chunks
from gpuloader.formats import ArrowIpc, Csv, ImageFolder, JsonLines, TextLines
from tests.helpers import (
    Counting,
    check_ranks_and_resume,
    column_of,
    local_cluster,
    rows_of,
    run_python,
    run_script,
    run_together,
    write,
)
from tests.oracle import FILL, assert_same, expected_columns, loaded_columns
from tests.random_types import table_of_any_types
from tests.servers import Server, files_in

ID, DAY = pc.field("id"), pc.field("day")


def traits(dataset):
    """All that an index must leave as it is."""
    loader, reader = Loader(dataset, 4, shuffle=True, seed=3, buffer_bytes=4000), dataset._reader
    return {
        "schema": [vars(field) for field in dataset.schema.values()],
        "targets": dataset.targets,
        "weights": reader.partition_bytes.tolist(),
        "state": loader.state_dict(),
        "rows": repr(rows_of(loader)),
    }


def assert_alike(source, index, caches, **options):
    plain, indexed = Dataset(source, **options), Dataset(source, index=index, **options)
    FOOTER_CACHE.clear()
    assert traits(pickle.loads(pickle.dumps(indexed))) == traits(plain)
    shutil.rmtree(caches, ignore_errors=True)
    plain.cache(caches), indexed.cache(caches)
    assert len(os.listdir(caches)) == 1
    return indexed


def write_day(folder, day):
    """20 rows. The types drift, and one column comes late."""
    ids = np.arange(20 * day, 20 * day + 20)
    columns = {
        "id": ids.astype("i4" if day % 2 else "i8"),
        "items": [[row, row] for row in ids.tolist()],
        "word": [None] * 20 if day == 1 else [f"w{row % 3}" for row in ids],
    }
    late = {"late": ids / 2} if day > 1 else {}
    return write(folder / f"day={day}" / "part.parquet", columns | late, row_group_size=6)


@pytest.fixture
def days(tmp_path):
    for day in range(4):
        write_day(tmp_path / "days", day)
    return tmp_path / "days"


@pytest.fixture
def index(tmp_path):
    return tmp_path / "indexes" / "data.index"


def test_columns_of_any_types(tmp_path, index, device):
    table = table_of_any_types(5, 90)
    for number in range(3):
        write(tmp_path / "data" / f"{number}.parquet", table[30 * number :][:30], row_group_size=13)
    dataset = Dataset(tmp_path / "data", fill_null=FILL, index=index)
    FOOTER_CACHE.clear()
    assert_same(loaded_columns(Loader(dataset, 7)), expected_columns(table))


def test_one_index_serves_any_options(days, index, tmp_path):
    empty = pq.read_table(days / "day=0" / "part.parquet", partitioning=None)[:0]
    pq.ParquetWriter(days / "day=0" / "no-row-groups.parquet", empty.schema).close()
    write(days / "day=2" / "no-rows.parquet", empty)
    (days / "README").write_text("not data")
    (days / "schema.pbtxt").write_text(
        'feature { name: "id" int_domain { max: 99 is_categorical: true } '
        'annotation { tag: "target" } } feature { name: "items" value_count { min: 2 max: 2 } }'
    )
    for options in [
        {"columns": "late"},
        {},
        {"columns": ["day", "word"], "targets": [], "row_index": "row"},
        {"dtypes": {"id": "f4"}, "rename": {"word": "w"}, "null_masks": True, "fill_null": 0},
    ]:
        assert_alike(days, index, tmp_path / "caches", **options)
    dataset = Dataset(days, index=index)
    assert dataset.targets == ("id",) and dataset.schema["items"].shape == (2,)
    check_ranks_and_resume(dataset, list(range(80)), shuffle=True)


def test_lists_globs_and_keys_above_the_root(days, tmp_path):
    sources = [days / "day=3", [days / "day=3"], [days / "day=2", days / "day=0" / "part.parquet"]]
    sources += [f"{days}/day=[12]/*.parquet", [days / "day=0"] * 2]
    for number, source in enumerate(sources):
        assert_alike(source, tmp_path / f"{number}.index", tmp_path / "caches")
    assert "day" in assert_alike([days / "day=3"], tmp_path / "0.index", tmp_path / "caches").schema


@pytest.mark.parametrize(
    ("expression", "keeps"),
    [
        (ID.isin([3, 4, 30, 79]), lambda row: row in (3, 4, 30, 79)),
        ((DAY >= 2) & (ID < 70), lambda row: 40 <= row < 70),
        (pc.field("word") == "w1", lambda row: row % 3 == 1 and row // 20 != 1),
        (DAY > 9, lambda row: False),
    ],
)
def test_filters(days, index, tmp_path, expression, keeps):
    for options in [{"row_index": "row"}, {}, {"columns": "id"}]:
        dataset = assert_alike(days, index, tmp_path / "caches", filter=expression, **options)
        assert dataset.column("id").tolist() == list(filter(keeps, range(80)))


def test_files_that_a_filter_rules_out_are_not_indexed(days, index, tmp_path):
    (days / "day=1" / "part.parquet").write_text("damaged")
    assert len(assert_alike(days, index, tmp_path / "caches", filter=DAY >= 2)) == 40
    with pytest.raises(DataError, match="built without row_index"):
        Dataset(days, filter=DAY >= 2, row_index="row", index=index)


def write_text(folder, suffix):
    for day, ids in enumerate([range(30), range(0), range(30, 50)]):
        path = folder / f"day={day}" / f"part.{suffix}"
        path.parent.mkdir(parents=True)
        rows = [{"id": i, "code": str(i % 4), **({"late": i / 2} if day else {})} for i in ids]
        lines = {
            "csv": [
                "id,code" + ",late" * bool(day),
                *(",".join(map(str, r.values())) for r in rows),
            ],
            "jsonl": [json.dumps(row | {"long": 2**63 + 1, "a": {"b": [1]}}) for row in rows],
            "txt": list(map(str, ids)),
        }
        if suffix == "arrow":
            table = pa.Table.from_pylist(rows) if rows else pa.table({"id": pa.array([], "i8")})
            pyarrow.feather.write_feather(table, path, chunksize=8)
            continue
        data = "".join(f"{line}\n" for line in lines[suffix]).encode()
        path.write_bytes(gzip.compress(data) if day == 2 else data)
    return folder


FORMATS = {"csv": Csv, "jsonl": JsonLines, "txt": TextLines, "arrow": ArrowIpc}


@pytest.mark.parametrize("suffix", FORMATS)
def test_files_without_footers(suffix, tmp_path, index, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 100)
    folder, caches = write_text(tmp_path / "data", suffix), tmp_path / "caches"
    name = "text" if suffix == "txt" else "id"
    choices = [{"columns": "day"}, {}, {"columns": name, "dtypes": {name: "f4"}}]
    choices += [{"dtypes": {"code": str}, "row_index": "row"}] * (suffix != "txt")
    for options in choices:
        assert_alike(folder, index, caches, **options)
    assert_alike(FORMATS[suffix](folder), index, caches)
    expression = pc.field(name).cast("int64").isin([1, 2, 44])
    filtered = assert_alike(folder, tmp_path / "filtered.index", caches, filter=expression)
    assert list(map(int, filtered.column(name).tolist())) == [1, 2, 44]

    expected = traits(Dataset(folder))
    folder.rename(tmp_path / "away")
    opened = [Dataset(folder, index=index), Dataset(FORMATS[suffix](folder, index=index))]
    (tmp_path / "away").rename(folder)
    assert list(map(traits, opened)) == [expected] * 2


def test_the_options_of_a_format(tmp_path, index):
    (path := tmp_path / "rents.dat").write_bytes(b"Rents\nst\xe4dt;rent\n01067;8,5\n")
    options = {"skip_rows": 1, "decimal": ",", "encoding": "latin-1"}
    assert rows_of([Dataset(Csv(path, index=index, **options))[:]]) == [
        {"städt": "01067", "rent": 8.5}
    ]
    assert_alike(Csv(path, **options), index, tmp_path / "caches")
    for other in [path, Csv(path, **options | {"decimal": "."}), TextLines(path)]:
        with pytest.raises(DataError, match=r"data\.index was made for .*csv with"):
            Dataset(other, index=index)
    with pytest.raises(ValueError, match="only once"):
        Dataset(Csv(path, index=index), index=index)
    with pytest.raises(FileNotFoundError, match="no such file"):
        Csv(tmp_path / "absent.csv")


def test_a_filter_on_text_holds_only_for_the_types_that_it_saw(tmp_path, index):
    (path := tmp_path / "a.csv").write_text("id,code\n0,1\n1,NA\n2,\n")
    options = {"filter": pc.field("code").is_null(), "columns": "id", "index": index}
    assert Dataset(path, dtypes={"id": "i2"}, **options).column("id").tolist() == [1, 2]
    with pytest.raises(DataError, match="filter read 'code' as int64"):
        Dataset(path, dtypes={"code": str}, **options | {"columns": None})


def test_a_column_that_cannot_be_indexed_is_left_out(tmp_path, index):
    (path := tmp_path / "a.jsonl").write_text('{"id": 0, "odd": 1}\n{"id": 1, "odd": "x"}\n')
    with pytest.raises(DataError, match="odd"):
        Dataset(path, index=index)
    assert os.listdir(index.parent) == []
    assert len(assert_alike(path, index, tmp_path / "caches", columns="id")) == 2
    with pytest.raises(DataError, match="built without the column 'odd'"):
        Dataset(path, index=index)


def test_a_rank_touches_only_its_own_files(days, index):
    Dataset(days, filter=ID != 5, index=index)
    script = """
        import os, sys, gpuloader, pyarrow.compute as pc
        def refuse_to_list(event, arguments):
            if event in ("os.scandir", "os.listdir") and sys.argv[1] in str(arguments[0]):
                raise AssertionError(arguments)
        sys.addaudithook(refuse_to_list)
        data = gpuloader.Dataset(sys.argv[1], filter=pc.field("id") != 5, index=sys.argv[2])
        loader = gpuloader.Loader(data, 5, rank=0, world_size=4)
        print(len(data), [row for batch in loader for row in batch["id"].tolist()])
    """
    shutil.rmtree(days / "day=2"), shutil.rmtree(days / "day=3")
    result = run_script(script, days, index)
    count, rows = result.stdout.split(" ", 1)
    assert count == "79", result.stderr
    assert json.loads(rows) in ([r for r in range(stop) if r != 5] for stop in (20, 21))


def test_a_folder_that_has_gained_a_day_still_resumes(days, index):
    loader = Loader(Dataset(days, index=index), 8, shuffle=True)
    seen = column_of(itertools.islice(loader, 3))
    write_day(days, 4)
    resumed = Loader(Dataset(days, index=index), 8, shuffle=True)
    resumed.load_state_dict(loader.state_dict())
    assert sorted(seen + column_of(resumed)) == list(range(80))
    assert len(Dataset(days)) == 100


@pytest.mark.parametrize("suffix", ["parquet", "csv", "arrow"])
def test_a_listed_file_that_has_changed_is_an_error(suffix, days, index, tmp_path, device):
    folder = days if suffix == "parquet" else write_text(tmp_path / "text", suffix)
    Dataset(folder, index=index)
    path = folder / "day=2" / f"part.{suffix}"
    shutil.copyfile(folder / "day=0" / f"part.{suffix}", path)
    with pytest.raises(DataError, match=r"day=2.*has changed since the index .*data\.index"):
        list(Loader(Dataset(folder, index=index), 7))
    path.unlink()
    with pytest.raises(FileNotFoundError, match=r"day=2.*was removed since the index"):
        list(Loader(Dataset(folder, index=index), 7))


def test_an_index_of_another_source_or_filter_is_refused(days, index):
    values = list(range(1000))
    Dataset(days, filter=ID.isin(values), index=index)
    assert len(Dataset(f"{days}/", filter=ID.isin(values), index=index)) == 80
    before = index.read_bytes()
    for source, expression, cause in [
        (days / "day=1", ID.isin(values), "another source"),
        ([days, days], ID.isin(values), "another source"),
        (days, None, "has no filter"),
        (days, ID > 3, r"has the filter \(id > 3\)"),
        (days, ID.isin([*values[:50], -1, *values[51:]]), "was made with the filter"),
    ]:
        with pytest.raises(DataError, match=cause):
            Dataset(source, filter=expression, index=index)
    assert index.read_bytes() == before


def test_sources_that_cannot_have_an_index(days, index, tmp_path):
    (tmp_path / "pets" / "dog").mkdir(parents=True)
    (tmp_path / "pets" / "dog" / "rex.png").touch()
    Dataset({"x": [1]}).cache(tmp_path / "cache")
    rows = ({"x": row} for row in range(3))
    for source in [
        *({"x": [1]}, [{"x": 1}], rows, Counting(), Dataset(days), tmp_path / "cache"),
        *(tmp_path / "pets", ImageFolder(tmp_path / "pets")),
    ]:
        with pytest.raises(ValueError, match=r"^index: "):
            Dataset(source, index=index)
    assert not index.exists() and len(list(rows)) == 3
    with pytest.raises(TypeError, match="path of a file"):
        Dataset(days, index=True)
    with pytest.raises(IsADirectoryError, match="is a folder"):
        Dataset(days, index=tmp_path)
    with pytest.raises(PermissionError, match="cannot be written"):
        Dataset(days, index=tmp_path / "pets" / "dog" / "rex.png" / "a.index")


def members_of(index):
    with zipfile.ZipFile(index) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_the_format_is_open_and_versioned(days, index):
    Dataset(days, index=index)
    members = members_of(index)
    manifest = json.loads(members["gpuloader-index.json"])
    assert (manifest["version"], manifest["sources"]) == (1, [str(days)])
    files = pa.ipc.open_file(members["files.arrow"]).read_all().to_pydict()
    assert files["path"] == sorted(map(os.fsencode, days.glob("*/*.parquet")))
    rows = pa.ipc.open_file(members["partitions.arrow"]).read_all()["rows"]
    assert rows.to_pylist() == [6, 6, 6, 2] * 4

    with zipfile.ZipFile(index, "w") as archive:
        archive.writestr("gpuloader-index.json", '{"version": 2}')
    with pytest.raises(DataError, match=r"data\.index has format version 2.*upgrade"):
        Dataset(days, index=index)


def test_a_foreign_or_damaged_file_is_refused_and_left_alone(days, index):
    expected = traits(Dataset(days, filter=ID != 5, index=index))
    sound = index.read_bytes()
    foreign = [b"", b"notes", (days / "day=0" / "part.parquet").read_bytes()]
    for content in [*foreign, sound[:60], sound[:-9]]:
        index.write_bytes(content)
        with pytest.raises(DataError, match=r"data\.index.* damaged"):
            Dataset(days, filter=ID != 5, index=index)
        assert index.read_bytes() == content
    refused = 0
    for at in (places := range(0, len(sound), 61)):
        index.write_bytes(sound[:at] + bytes([sound[at] ^ 0x41]) + sound[at + 1 :])
        try:
            dataset = Dataset(days, filter=ID != 5, index=index)
        except DataError as error:
            refused += "data.index" in str(error)
        else:  # such as a member's date
            assert traits(dataset) == expected
    assert refused > 0.8 * len(places)


@pytest.mark.parametrize("suffix", ["parquet", "csv", "arrow", "dat"])
def test_an_index_among_the_data_is_not_taken_for_data(suffix, days, tmp_path):
    folder = days if suffix == "parquet" else tmp_path / "text"
    if suffix != "parquet":
        write_text(folder, "csv" if suffix == "dat" else suffix)
    for path in folder.glob("*/*.csv"):
        path.rename(path.with_suffix(f".{suffix}"))

    def opened(**options):
        return Dataset(Csv(folder) if suffix == "dat" else folder, **options)

    expected = traits(opened())
    for name in ["data.index", "index", "_index.parquet", "day=0/index.zip"]:
        assert traits(opened(index=folder / name)) == traits(opened()) == expected
    for name in ["index.parquet", "day=0/index.arrow"]:
        with pytest.raises(ValueError, match="among the data and is named like it"):
            opened(index=folder / name)
    assert traits(opened(index=tmp_path / "index.parquet")) == expected


@pytest.mark.parametrize("has_locks", [True, False])
def test_racing_builders_use_one_index_while_the_folder_grows(days, index, has_locks):
    """Each adds a file before it looks. Without locks, each also waits for all to have built."""
    script = """
        import fcntl, os, pathlib, shutil, sys, time, gpuloader
        from gpuloader._sources.index import opening
        days, index, number = pathlib.Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
        def wait_for(name):
            while not (days / name).exists():
                time.sleep(0.01)
        def no_locks(*arguments):
            raise OSError(38, "Function not implemented")
        def built(*arguments, build=opening._build_in_memory):
            draft = build(*arguments)
            (days / f"_built-{number}").touch()
            wait_for("_built-2")
            return draft
        if sys.argv[4] == "False":
            fcntl.flock, opening._build_in_memory = no_locks, built
            if number:
                wait_for(f"_built-{number - 1}")
        os.link(days / "day=0/part.parquet", days / f"day=0/more-{number}.parquet")
        data = gpuloader.Dataset(days, index=index)
        print(len(data), gpuloader.Loader(data, 4).state_dict()["data"])
    """
    printed = run_together(script, [(days, index, number, has_locks) for number in range(3)])
    dataset = Dataset(days, index=index)
    assert set(printed) == {f"{len(dataset)} {Loader(dataset, 4).state_dict()['data']}\n"}
    assert len(dataset) in (100, 120, 140) and os.listdir(index.parent) == [index.name]


def test_a_builder_that_is_killed_leaves_no_index(days, index):
    script = """
        import os, sys, gpuloader
        os.fsync = lambda descriptor: os._exit(9)
        gpuloader.Dataset(sys.argv[1], index=sys.argv[2])
    """
    assert run_script(script, days, index).returncode == 9
    assert not index.exists() and len(Dataset(days, index=index)) == 80


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_remote_files(remote, suffix, tmp_path, tmp_path_factory):
    if suffix == "parquet":
        write_day(tmp_path, 0), write_day(tmp_path, 2)
    else:
        write_text(tmp_path, suffix)
    remote.publish()
    local = tmp_path_factory.mktemp("local")
    options = {"storage_options": remote.options, "filter": ID != 5}
    expected = traits(assert_alike(remote.url, local / "a.index", local / "caches", **options))
    assert not any(b"dummy" in data for data in members_of(local / "a.index").values())
    remote.server.reset()
    Loader(Dataset(remote.url, index=local / "a.index", **options), 4).state_dict()
    assert remote.server.requests == []

    with pytest.raises(FileNotFoundError, match="build it there and upload it"):
        Dataset(remote.url, index=f"{remote.url}/a.index", **options)
    shutil.copy(local / "a.index", tmp_path)
    remote.publish()
    dataset = Dataset(remote.url, index=f"{remote.url}/a.index", **options)
    assert traits(dataset) == expected
    shutil.copy(tmp_path / f"day=0/part.{suffix}", tmp_path / f"day=2/part.{suffix}")
    remote.publish()
    with pytest.raises(DataError, match="has changed since the index"):
        list(Loader(dataset, 4))


def test_secrets_in_urls_stay_out_and_may_change(days, index):
    with Server(files_in(days)) as server:

        def urls(secret):
            with_password = server.url.replace("://", f"://user:{secret}@")
            return [f"{server.url}/day=0/part.parquet?sig={secret}", f"{with_password}/day=1/"]

        Dataset(urls("hush1"), index=index)
        assert not any(b"hush1" in data for data in members_of(index).values())
        server.reset()
        dataset = Dataset(urls("hush2"), index=index)
        assert dataset.column("id").tolist() == list(range(40))
        assert {path for _, path in server.requests if "day=0" in path} == {
            "/day=0/part.parquet?sig=hush2"
        }
        assert "user:hush2@" in dataset._reader.source.files[1].path


def test_a_store_whose_versions_are_datetimes(days, index, tmp_path, monkeypatch):
    stamp, info = (
        {"mtime": datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)},
        MemoryFileSystem.info,
    )
    monkeypatch.setattr(MemoryFileSystem, "info", lambda *arguments: info(*arguments) | stamp)
    with fsspec.open(url := "memory://stamped/a.parquet", "wb") as file:
        file.write((days / "day=0" / "part.parquet").read_bytes())
    dataset = assert_alike(url, index, tmp_path / "caches")
    stamp["mtime"] += datetime.timedelta(seconds=1)
    with pytest.raises(DataError, match="has changed"):
        dataset.column("id")


def command(*arguments):
    return run_python("-m", "gpuloader", "index", *arguments)


def test_the_command(days, index, tmp_path):
    flags = "--filter", '[["day", ">=", 2], ["id", "!=", 50]]', "--row-index", "--json"
    report = json.loads(command(days, "--to", index, *flags).stdout)
    assert report == {"index": str(index), "files": 4, "rows": 39}
    for options in [{}, {"columns": "word", "row_index": "row"}]:
        assert_alike(days, index, tmp_path / "caches", filter=(DAY >= 2) & (ID != 50), **options)
    refused = command(days, "--to", index)
    assert refused.returncode == 1 and "was made with the filter" in refused.stderr
    assert "list of conditions" in command(days, "--to", index, "--filter", '["id"]').stderr

    assert "80" in command(days, "--to", tmp_path / "narrow", "--columns", "id,late").stdout
    assert_alike(days, tmp_path / "narrow", tmp_path / "caches", columns=["late", "day"])
    with pytest.raises(DataError, match="without the column 'items'"):
        Dataset(days, index=tmp_path / "narrow")


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_the_command_on_a_cluster(suffix, days, tmp_path):
    pytest.importorskip("distributed")
    folder = days if suffix == "parquet" else write_text(tmp_path / "text", suffix)
    for number in range(600):  # for several jobs
        os.link(folder / f"day=0/part.{suffix}", folder / f"day=0/{number}.{suffix}")
    flags = "--filter", '[["id", "in", [1, 45]]]'
    with local_cluster() as client:
        address = client.scheduler.address
        result = command(folder, "--to", tmp_path / "there", *flags, "--scheduler", address)
        assert result.returncode == 0, result.stderr
        executed = client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert sum(executed.values()) > 2
    dataset = Dataset(folder, filter=ID.isin([1, 45]), index=tmp_path / "here")
    assert dataset.column("id").tolist() == [1] * 601 + [45]
    assert members_of(tmp_path / "there") == members_of(tmp_path / "here")
