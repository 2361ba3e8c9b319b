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
    """Return lists of one item, but for `long_rows` in the middle that have `length` items."""
    lengths = np.ones(rows, int)
    lengths[rows // 2 : rows // 2 + long_rows] = length
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    ids = np.arange(rows)
    return {"id": ids, "x": pa.LargeListArray.from_arrays(offsets, np.repeat(ids, lengths))}


def write_repeated_text(path, rows, length):
    """Write a file in which most rows have the same long text.

    DuckDB stores each text once, and does not count how large the column is.
    """
    duckdb = pytest.importorskip("duckdb")
    text = f"CASE range % 50 WHEN 0 THEN 'a' WHEN 1 THEN 'z' ELSE repeat('m', {length}) END"
    duckdb.sql(f"COPY (SELECT range AS id, {text} AS x FROM range({rows})) TO '{path}'")
    return path


@pytest.fixture(scope="module", params=["lists", "text"])
def small_file(request, tmp_path_factory):
    """Write a file of heavy rows that decodes to less than 1 MB."""
    path = tmp_path_factory.mktemp("heavy") / "x.parquet"
    if request.param == "text":
        return write_repeated_text(path, rows=240, length=4000)
    return write(path, skewed_lists(rows=3000, long_rows=40, length=1500), data_page_size=2000)


@pytest.fixture(scope="module", params=["lists", "text"])
def large_file(request, tmp_path_factory):
    """Write a file of heavy rows that decodes to 400 MB."""
    path = tmp_path_factory.mktemp("heavy") / "x.parquet"
    if request.param == "text":
        return write_repeated_text(path, rows=100_000, length=4000)
    return write(path, skewed_lists(rows=1_000_000, long_rows=2500, length=20_000))


@pytest.fixture
def heavy_plans(monkeypatch):
    """Record each plan that is handed to `HeavyWindows`."""
    plans = []
    real_blocks = HeavyWindows.blocks

    def recording_blocks(heavy_windows, plan):
        plans.append(plan)
        return real_blocks(heavy_windows, plan)

    monkeypatch.setattr(HeavyWindows, "blocks", recording_blocks)
    return plans


def allow_no_free_excess(monkeypatch):
    """Make even a small file count as heavy."""
    monkeypatch.setattr(budget, "_FREE_EXCESS_BYTES", 0)


def add_noise(table, rng):
    return {**table, "noise": rng.random(table.num_rows)}


SETTINGS = {
    "in order": {},
    "shuffle": {"shuffle": True},
    "local shuffle": {"shuffle": "local", "drop_last": True},
    "buckets": {"shuffle": True, "bucket_by": "x"},
    "random transform": {"shuffle": True, "transforms": add_noise},
    "transform": {"transforms": lambda table: dict(table)},
}


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_heavy_windows_give_the_usual_batches(
    small_file, device, monkeypatch, heavy_plans, settings
):
    def batches_and_row_count():
        loader = Loader(small_file, 20, buffer_bytes=400_000, **settings)
        loader.skip(3)
        batches = [rows_of([batch]) for batch in loader]
        return batches, loader.stats.rows

    expected = batches_and_row_count()
    assert not heavy_plans
    allow_no_free_excess(monkeypatch)
    assert batches_and_row_count() == expected
    assert heavy_plans


@pytest.mark.parametrize("shuffle", [False, True])
def test_heavy_rows_are_sharded_and_resumed(tmp_path, monkeypatch, heavy_plans, shuffle):
    allow_no_free_excess(monkeypatch)
    dataset = Dataset(write_repeated_text(tmp_path / "x.parquet", rows=450, length=2000))
    check_ranks_and_resume(dataset, list(range(450)), shuffle=shuffle, buffer_bytes=40_000)
    assert heavy_plans


def test_heavy_rows_can_be_peeked_at_and_repeated_decoding_is_warned_of(tmp_path, monkeypatch):
    allow_no_free_excess(monkeypatch)
    path = write(tmp_path / "x.parquet", skewed_lists(rows=3000, long_rows=40, length=9000))
    loader = Loader(path, 20, shuffle=True, buffer_bytes=400_000, transforms=Pad("x", 2))
    assert rows_of([loader.peek()]) == rows_of([next(iter(loader))])
    with pytest.warns(UserWarning, match=r"a window is decoded \d+ times.*convert"):
        list(loader)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_memory_bound_holds(large_file, shuffle):
    script = """
        import pathlib, re, sys
        from gpuloader import Loader
        from gpuloader._kernels import load_all_kernels

        def status_mib(name):
            status = pathlib.Path("/proc/self/status").read_text()
            kib = int(re.search(name + r":\\s*(\\d+)", status)[1])
            return kib // 1024

        load_all_kernels()
        mib_before = status_mib("VmRSS")
        shuffle = sys.argv[2] == "True"
        loader = Loader(sys.argv[1], 64, shuffle=shuffle, buffer_bytes=32 << 20, threads=2)
        sum_of_ids = sum(int(batch["id"].sum()) for batch in loader)
        peak_mib = status_mib("VmHWM")
        print(sum_of_ids, peak_mib - mib_before)
    """
    result = run_script(script, large_file, shuffle)
    assert result.stdout, result.stderr
    sum_of_ids, growth_mib = map(int, result.stdout.split())
    assert sum_of_ids == sum(range(len(Dataset(large_file))))
    bound_mib = 32 + 128 + 2 * 64  # the buffer, a constant, and a share for each thread
    assert growth_mib < bound_mib


@pytest.mark.parametrize(("page_bytes", "goes_to_arrow"), [(64 << 10, False), (1 << 30, True)])
def test_pages_that_dwarf_the_pieces_go_to_arrow(tmp_path, page_bytes, goes_to_arrow):
    ids = np.arange(1_000_000)
    path = write(
        tmp_path / "x.parquet",
        {"id": ids},
        row_group_size=len(ids),
        max_rows_per_page=len(ids),
        data_page_size=page_bytes,
        use_dictionary=False,
    )
    loader = Loader(path, 1000, buffer_bytes=1 << 20)
    assert np.array_equal(np.concatenate([batch["id"] for batch in loader]), ids)
    reason = loader.stats.fallbacks.get("id", "")
    assert ("pages are far larger" in reason) == goes_to_arrow
