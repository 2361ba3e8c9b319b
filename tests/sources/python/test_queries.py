"""Queries and Arrow streams load the rows that their engines give."""

import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pytest

from gpuloader import DataError, Dataset, Loader
from gpuloader._sources.python import canonical
from tests.helpers import check_ranks_and_resume, column_of, rows_of, run_script, write

duckdb = pytest.importorskip("duckdb")
polars = pytest.importorskip("polars")


class Stream:
    """An object that has nothing but Arrow's C stream protocol."""

    def __init__(self, table, batch_rows=17):
        self.reader = table.to_reader(batch_rows)

    def __arrow_c_stream__(self, requested_schema=None):
        return self.reader.__arrow_c_stream__(requested_schema)


SOURCES = {
    "duckdb": lambda table: duckdb.connect().from_arrow(table),
    "polars": lambda table: polars.from_arrow(table).lazy(),
    "dataset": ds.dataset,
    "scanner": lambda table: ds.dataset(table).scanner(),
    "reader": lambda table: table.to_reader(17),
    "stream": Stream,
}
for_every_source = pytest.mark.parametrize("source_of", SOURCES.values(), ids=SOURCES)


def sessions(rows=200):
    return pa.table(
        {
            "id": np.arange(rows),
            "items": pa.array([list(range(row % 5)) for row in range(rows)], pa.list_(pa.int32())),
            "city": [f"city {row % 7}" for row in range(rows)],
            "price": np.arange(rows) / 4,
        }
    )


@pytest.fixture(autouse=True)
def small_partitions(monkeypatch):
    monkeypatch.setattr(canonical, "PARTITION_BYTES", 1000)


@for_every_source
def test_every_epoch_has_the_rows(source_of):
    loader = Loader(source_of(sessions()), 16)
    for _ in range(2):
        assert rows_of(loader) == sessions().to_pylist()


@for_every_source
def test_ranks_share_the_rows_and_resume(source_of):
    check_ranks_and_resume(Dataset(source_of(sessions())), list(range(200)), shuffle=True)


@for_every_source
def test_columns_and_a_filter_apply_to_the_result(source_of):
    data = Dataset(source_of(sessions()), columns=["items", "id"], filter=pc.field("price") < 10)
    assert rows_of(Loader(data, 16)) == sessions(40).select(["items", "id"]).to_pylist()
    with pytest.raises((KeyError, ValueError), match="itmes"):
        len(Dataset(source_of(sessions()), columns="itmes"))


@for_every_source
@pytest.mark.filterwarnings("ignore:.*gave no rows")
def test_an_empty_result_keeps_its_types(source_of):
    data = Dataset(source_of(sessions()[:0]))
    assert (len(data), data.schema["items"].dtype) == (0, np.int32)


def test_a_state_does_not_depend_on_how_the_engine_cut_its_batches():
    first = Loader(Stream(sessions(), 3), 16, shuffle=True)
    expected = column_of(first)[16:]
    first.set_epoch(0)
    next(iter(first))
    resumed = Loader(Stream(sessions(), 150), 16, shuffle=True)
    resumed.load_state_dict(first.state_dict())
    assert column_of(resumed) == expected


def test_a_state_is_refused_for_rows_in_another_order():
    first = Loader(Stream(sessions()), 16)
    next(iter(first))
    with pytest.raises(ValueError, match="data"):
        Loader(Stream(sessions()[::-1]), 16).load_state_dict(first.state_dict())


@pytest.mark.parametrize("name", ["reader", "stream"])
def test_a_stream_that_was_read_is_no_empty_dataset(name):
    source = SOURCES[name](sessions())
    assert len(Dataset(source)) == 200
    with pytest.raises(DataError, match="has been read already"):
        len(Dataset(source))


def test_an_error_in_the_query_names_it():
    query = duckdb.sql("select cast('x' || range as integer) as id from range(5)")
    with pytest.raises(Exception, match="DuckDB relation"):
        len(Dataset(query))


def test_ranks_are_warned_of_a_query_with_no_fixed_order():
    grouped = "select range % 9 as id, count(*) as n from range(99) group by 1"
    frame = polars.LazyFrame({"id": [1, 2, 2, 3]}).group_by("id").len()
    for query in (duckdb.sql(grouped), frame):
        with pytest.warns(UserWarning, match="another order each time"):
            list(Loader(query, 2, rank=0, world_size=2))
    with warnings.catch_warnings(action="error"):
        for query in (duckdb.sql(f"{grouped} order by id"), frame.sort("id")):
            list(Loader(query, 2, rank=0, world_size=2))
        list(Loader(duckdb.sql(grouped), 2))


def test_a_finished_cache_spares_the_query(tmp_path):
    path = write(tmp_path / "a.parquet", sessions())
    query = duckdb.sql(f"select id from '{path}'")
    assert len(Dataset(query).cache(tmp_path / "cache", version="1")) == 200
    path.unlink()
    cached = Dataset(query).cache(tmp_path / "cache", version="1")
    assert column_of(Loader(cached, 16)) == list(range(200))


def test_two_queries_do_not_share_a_cache(tmp_path):
    for rows in (3, 5):
        query = duckdb.sql(f"select range as id from range({rows})")
        assert len(Dataset(query).cache(tmp_path, version="1")) == rows


def test_a_large_result_is_never_in_memory():
    script = """
        import duckdb, gpuloader, pyarrow as pa, re

        def peak_bytes():
            status = open("/proc/self/status").read()
            kibibytes = re.search(r"VmHWM:\\s*(\\d+)", status)[1]
            return 1024 * int(kibibytes)

        def query(rows):
            columns = ", ".join(f"range + {i} as c{i}" for i in range(10))
            return duckdb.sql(f"select {columns} from range({rows})")

        duckdb.sql("set enable_progress_bar = false")  # it would be printed on a slow machine
        len(gpuloader.Dataset(query(200_000)))  # so that what is loaded once is not counted
        before = peak_bytes()
        assert len(gpuloader.Dataset(query(5_000_000))) == 5_000_000
        print(peak_bytes() - before)
    """
    result = run_script(script)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) < 100 << 20  # of 400 MB
