"""Rows that weigh far more than the footers say come in the same order, within the memory bound."""

import sys

import numpy as np
import pyarrow as pa
import pytest

from gpuloader import Dataset, Loader
from gpuloader._loader.heavy import HeavyWindows
from gpuloader._plan import budget
from gpuloader.transforms import Pad
from tests.helpers import check_ranks_and_resume, rows_of, run_script, write

pytestmark = pytest.mark.filterwarnings("ignore:some lists or text take far more memory")


def skewed_lists(rows, long_rows, length):
    lengths = np.ones(rows, int)
    lengths[rows // 2 : rows // 2 + long_rows] = length
    values = np.repeat(np.arange(rows), lengths)
    return {"id": range(rows), "x": pa.LargeListArray.from_arrays(np.cumsum([0, *lengths]), values)}


def write_repeated_text(path, rows, length):
    """DuckDB stores each text once, and does not count how large the column is."""
    duckdb = pytest.importorskip("duckdb")
    text = f"CASE range % 50 WHEN 0 THEN 'a' WHEN 1 THEN 'z' ELSE repeat('m', {length}) END"
    duckdb.sql(f"COPY (SELECT range AS id, {text} AS x FROM range({rows})) TO '{path}'")
    return path


@pytest.fixture
def heavy_windows(monkeypatch):
    """The plans that were begun in the careful way."""
    plans, blocks = [], HeavyWindows.blocks
    monkeypatch.setattr(
        HeavyWindows, "blocks", lambda *given: plans.append(given[1]) or blocks(*given)
    )
    return plans


def jitter(table, rng):
    return {**table, "noise": rng.random(table.num_rows)}


@pytest.mark.parametrize("kind", ["lists", "text"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"shuffle": True},
        {"shuffle": "local", "drop_last": True},
        {"shuffle": True, "bucket_by": "x"},
        {"shuffle": True, "transforms": jitter},
        {"transforms": lambda table: dict(table)},
    ],
    ids=range(6),
)
def test_the_batches_are_the_same(tmp_path, device, monkeypatch, heavy_windows, kind, settings):
    if kind == "text":
        path = write_repeated_text(tmp_path / "x.parquet", 240, 4000)
    else:
        path = write(tmp_path / "x.parquet", skewed_lists(3000, 40, 1500), data_page_size=2000)

    def epoch():
        loader = Loader(path, 20, buffer_bytes=400_000, **settings)
        loader.skip(3)
        return [rows_of([batch]) for batch in loader], loader.stats.rows

    expected = epoch()
    assert not heavy_windows
    monkeypatch.setattr(budget, "_FREE_EXCESS_BYTES", 0)
    assert epoch() == expected and heavy_windows


@pytest.mark.parametrize("shuffle", [False, True])
def test_ranks_and_resume(tmp_path, monkeypatch, heavy_windows, shuffle):
    monkeypatch.setattr(budget, "_FREE_EXCESS_BYTES", 0)
    dataset = Dataset(write_repeated_text(tmp_path / "x.parquet", 450, 2000))
    check_ranks_and_resume(dataset, list(range(450)), shuffle=shuffle, buffer_bytes=40_000)
    assert heavy_windows


def test_peeking_and_the_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "_FREE_EXCESS_BYTES", 0)
    path = write(tmp_path / "x.parquet", skewed_lists(3000, 40, 9000))
    loader = Loader(path, 20, shuffle=True, buffer_bytes=400_000, transforms=Pad("x", 2))
    assert rows_of([loader.peek()]) == rows_of([next(iter(loader))])
    with pytest.warns(UserWarning, match=r"a window is decoded \d+ times.*convert"):
        list(loader)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
@pytest.mark.parametrize("kind", ["lists", "text"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_memory_bound_holds(tmp_path, kind, shuffle):
    """Each file decodes to 400 MB, and the bound is 32 + 128 + 2 * 64 MiB."""
    if kind == "text":
        path = write_repeated_text(tmp_path / "x.parquet", 100_000, 4000)
    else:
        path = write(tmp_path / "x.parquet", skewed_lists(1_000_000, 2500, 20_000))
    script = """
        import re, sys, gpuloader
        from gpuloader._kernels import load_all_kernels

        def mib(name):
            return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10

        load_all_kernels()
        before, shuffle = mib("VmRSS"), sys.argv[2] == "True"
        settings = {"shuffle": shuffle, "buffer_bytes": 32 << 20, "threads": 2}
        loader = gpuloader.Loader(sys.argv[1], 64, **settings)
        print(sum(int(batch["id"].sum()) for batch in loader), mib("VmHWM") - before)
    """
    result = run_script(script, path, shuffle)
    total, grown = map(int, result.stdout.split())
    assert total == sum(range(len(Dataset(path)))) and grown < 288, result.stderr


@pytest.mark.parametrize("page_bytes", [1 << 16, 1 << 30])
def test_pages_that_dwarf_the_pieces_go_to_arrow(tmp_path, page_bytes):
    rows = 1_000_000
    pages = {"data_page_size": page_bytes, "max_rows_per_page": rows, "use_dictionary": False}
    path = write(tmp_path / "x.parquet", {"id": np.arange(rows)}, row_group_size=rows, **pages)
    loader = Loader(path, 1000, buffer_bytes=1 << 20)
    assert np.array_equal(np.concatenate([batch["id"] for batch in loader]), np.arange(rows))
    assert ("pages are far larger" in loader.stats.fallbacks.get("id", "")) == (page_bytes > rows)
