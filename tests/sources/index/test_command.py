"""`gpuloader index` builds an index ahead of time, alone or on a cluster."""

import json
import os

import pytest

from gpuloader import DataError, Dataset
from tests.helpers import (
    local_cluster,
    run_python,
    run_script,
)
from tests.sources.index.helpers import (
    DAY,
    ID,
    assert_alike,
    members_of,
    write_days_as,
)


def run_command(*arguments):
    return run_python("-m", "gpuloader", "index", *arguments)


def test_the_command_builds_an_index_and_reports_errors(days, index, tmp_path):
    flags = "--filter", '[["day", ">=", 2], ["id", "!=", 50]]', "--row-index", "--json"
    report = json.loads(run_command(days, "--to", index, *flags).stdout)
    assert report == {"index": str(index), "files": 4, "rows": 39}
    for options in [{}, {"columns": "word", "row_index": "row"}]:
        assert_alike(days, index, tmp_path / "caches", filter=(DAY >= 2) & (ID != 50), **options)
    refused = run_command(days, "--to", index)
    assert refused.returncode == 1
    assert "was made with the filter" in refused.stderr
    malformed = run_command(days, "--to", index, "--filter", '["id"]')
    assert "list of conditions" in malformed.stderr

    narrow = run_command(days, "--to", tmp_path / "narrow", "--columns", "id,late")
    assert "80" in narrow.stdout
    assert_alike(days, tmp_path / "narrow", tmp_path / "caches", columns=["late", "day"])
    with pytest.raises(DataError, match="without the column 'items'"):
        Dataset(days, index=tmp_path / "narrow")


@pytest.fixture(scope="module")
def cluster():
    pytest.importorskip("distributed")
    with local_cluster() as client:
        yield client


def count_executed_tasks(cluster):
    return sum(cluster.run(lambda dask_worker: dask_worker.state.executed_count).values())


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_the_command_builds_the_same_index_on_a_cluster(cluster, suffix, days, tmp_path):
    folder = days if suffix == "parquet" else write_days_as(tmp_path / "text", suffix)
    for number in range(150):
        os.link(folder / f"day=0/part.{suffix}", folder / f"day=0/{number}.{suffix}")
    # These are three jobs of up to 70 files, which is more than one task's 64 Parquet files.
    script = """
        from unittest.mock import patch
        from gpuloader._cli import main

        patch("gpuloader._sources.parquet.opening._FILES_PER_CLUSTER_JOB", 70).start()
        patch("gpuloader._sources.file_source._FILES_PER_JOB", 70).start()
        main()
    """
    flags = "--filter", '[["id", "in", [1, 45]]]', "--scheduler", cluster.scheduler.address
    tasks_before = count_executed_tasks(cluster)
    result = run_script(script, "index", folder, "--to", tmp_path / "there", *flags)
    assert result.returncode == 0, result.stderr
    assert count_executed_tasks(cluster) - tasks_before > 2

    dataset = Dataset(folder, filter=ID.isin([1, 45]), index=tmp_path / "here")
    assert dataset.column("id").tolist() == [1] * 151 + [45]
    assert members_of(tmp_path / "there") == members_of(tmp_path / "here")
