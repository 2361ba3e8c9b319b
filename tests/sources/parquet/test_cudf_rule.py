"""The rule for when cuDF decodes and when the host does, on the simulated GPU."""

import os
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pyarrow.compute as pc
import pytest
from click.testing import CliRunner

from gpuloader import Dataset, Loader
from gpuloader._cli.doctor import doctor
from gpuloader._loader import cudf_rule
from gpuloader._sources.parquet.footer_cache import FOOTER_CACHE
from gpuloader.transforms import Stack
from tests.helpers import column_of, rows_of, write
from tests.sources.parquet.cudf_files import IDS, write_four_files

pytestmark = pytest.mark.filterwarnings("error:cuDF could not read")

MIB = 1 << 20
ROWS_PER_FILE = 1 << 20
ONE_PAGE = {"use_dictionary": False, "data_page_size": 64 * MIB, "max_rows_per_page": ROWS_PER_FILE}


@pytest.fixture(autouse=True)
def default_setting(simulated, monkeypatch):
    """Leave the choice to the rule, starting with no footer in the cache."""
    monkeypatch.delenv("GPULOADER_CUDF", raising=False)
    FOOTER_CACHE.clear()


def large_dataset(folder, more_columns=None, copies=130, row_group_size=MIB // 2, **options):
    """Return over 1 GiB once decoded, in row groups of 4 MiB, from links to one small file."""
    columns = {"x": np.arange(ROWS_PER_FILE) % 100, **(more_columns or {})}
    path = write(folder / "0.parquet", columns, row_group_size=row_group_size, **options)
    for number in range(1, copies):
        os.link(path, folder / f"{number}.parquet")
    return Dataset(folder)


def dataset_with_float16(folder):
    return large_dataset(folder, {"h": np.zeros(ROWS_PER_FILE, np.float16)})


def dataset_of_two_schemas(folder):
    write(folder / "other.parquet", {"x": np.arange(ROWS_PER_FILE, dtype=np.int32)})
    return large_dataset(folder)


def filtered_dataset(folder):
    large_dataset(folder)
    return Dataset(folder, filter=pc.field("x") > 0)


@pytest.mark.parametrize(
    ("make_dataset", "settings", "reason"),
    [
        (large_dataset, {}, None),
        (large_dataset, {"shuffle": True}, None),
        (partial(large_dataset, compression="none"), {"threads": 1}, None),
        (large_dataset, {"threads": 5}, "5 threads"),
        (large_dataset, {"buffer_bytes": 512 * MIB}, "no room for large calls"),
        (large_dataset, {"rank": 0, "world_size": 2}, "too little data"),
        (partial(large_dataset, copies=100), {}, "too little data"),
        (partial(large_dataset, compression="zstd"), {}, "codec"),
        (partial(large_dataset, write_page_checksum=True), {}, "checksums"),
        (partial(large_dataset, **ONE_PAGE), {}, "pages are large"),
        (partial(large_dataset, row_group_size=8192), {}, "beside their footers"),
        (dataset_with_float16, {}, "every column"),
        (dataset_of_two_schemas, {}, "differ in schema"),
        (filtered_dataset, {}, "rows are picked"),
        (lambda folder: large_dataset(folder).subset(slice(5, None)), {}, "rows are picked"),
        (lambda folder: large_dataset(folder).map(lambda rows: rows), {}, "straight from Parquet"),
        (large_dataset, {"shuffle": True, "buffer_bytes": 64 * MIB}, "in slices"),
    ],
)
def test_the_rule_gives_its_reason_unless_the_setting_overrides_it(
    tmp_path, monkeypatch, make_dataset, settings, reason
):
    plan = Loader(make_dataset(tmp_path), 1024, **settings)._plan_next_epoch()
    threads = settings.get("threads", 4)
    found = cudf_rule.why_host_decodes(plan, threads)
    if reason is None:
        assert found is None
    else:
        assert reason in found

    is_cudf_possible = reason not in ("straight from Parquet", "in slices")
    for setting in ("always", "unchecked"):
        monkeypatch.setenv("GPULOADER_CUDF", setting)
        uses_cudf = cudf_rule.why_host_decodes(plan, threads) is None
        assert uses_cudf == is_cudf_possible
    monkeypatch.setenv("GPULOADER_CUDF", "0")
    assert cudf_rule.why_host_decodes(plan, threads) == "GPULOADER_CUDF is 0"


def test_no_order_depends_on_the_rule(simulated, tmp_path, monkeypatch):
    for limit in ("_MIN_CALL_BYTES", "_MIN_RANK_BYTES", "_MIN_BYTES_PER_FOOTER_BYTE"):
        monkeypatch.setattr(cudf_rule, limit, 0)
    dataset = Dataset(write_four_files(tmp_path), fill_null=-1)
    settings = {"shuffle": True, "buffer_bytes": 600_000}
    on_host = rows_of(Loader(dataset, 64, threads=5, **settings))
    assert not simulated.cudf_reads
    assert rows_of(Loader(dataset, 64, threads=4, **settings)) == on_host
    assert len(simulated.cudf_reads) > 1


def test_where_the_rule_says_no_cudf_is_not_imported(tmp_path, monkeypatch):
    imported_names = []
    spy = SimpleNamespace(find_spec=lambda name, *_: imported_names.append(name))
    monkeypatch.delitem(sys.modules, "pylibcudf")
    monkeypatch.setattr(sys, "meta_path", [spy, *sys.meta_path])
    path = write(tmp_path / "x.parquet", {"a": IDS, "b": IDS})
    loader = Loader(path, 100, transforms=Stack(["a", "b"], "both"))
    assert column_of(loader, "both") == [[i, i] for i in IDS.tolist()]
    assert "pylibcudf" not in imported_names


@pytest.mark.parametrize(
    ("setting", "cores", "message"),
    [
        ("1", 4, "cuDF decodes large local Parquet where it should be faster"),
        ("1", 12, "the host decodes (12 threads should be faster than cuDF;"),
        ("always", 12, "cuDF decodes all the Parquet that it can"),
        ("0", 4, "the host decodes (GPULOADER_CUDF is 0)"),
    ],
)
def test_doctor_tells_the_rule_and_tries_cudf(simulated, monkeypatch, setting, cores, message):
    monkeypatch.setenv("GPULOADER_CUDF", setting)
    doctor_module = sys.modules["gpuloader._cli.doctor"]
    monkeypatch.setattr(doctor_module, "cores_for_rank", lambda: cores)
    monkeypatch.setattr(doctor_module, "_import_loaders", lambda: {"plain": Loader})
    report = CliRunner().invoke(doctor, standalone_mode=False, catch_exceptions=False)
    assert f"(it is the current GPU); {message}" in report.output
    should_try_cudf = setting != "0"
    assert ("cuDF on cuda:1: ok\n" in report.output) == should_try_cudf
    assert bool(simulated.cudf_reads) == should_try_cudf
    assert os.environ["GPULOADER_CUDF"] == setting
