"""The footers that are kept for Arrow have one bound, and are not read for each row group."""

import os
from collections import Counter

import numpy as np
import pytest

from gpuloader import DataError, Dataset, Loader
from gpuloader._sources.parquet import footer_cache
from gpuloader._sources.parquet.footers import ParquetFile
from tests.helpers import column_of, run_script, write


@pytest.fixture
def no_room(monkeypatch):
    """Have Arrow decode, with a cache that is too small for any footer."""
    monkeypatch.setenv("GPULOADER_DECODER", "arrow")
    monkeypatch.setattr(footer_cache, "MAX_BYTES", 1)
    footer_cache.FOOTER_CACHE.clear()


def test_a_footer_beyond_the_bound_is_read_once_for_its_file(tmp_path, no_room, monkeypatch):
    for number in range(3):
        write(tmp_path / f"{number}.parquet", {"id": np.arange(40) + 40 * number}, row_group_size=1)
    dataset = Dataset(tmp_path)
    read_tail = ParquetFile.read_tail
    reads = Counter()

    def count_and_read(file):
        reads[file.name] += 1
        return read_tail(file)

    monkeypatch.setattr(ParquetFile, "read_tail", count_and_read)
    assert dataset.column("id").tolist() == list(range(120))
    assert list(reads.values()) == [1, 1, 1]
    assert sorted(column_of(Loader(dataset, 7, shuffle=True, threads=4))) == list(range(120))


def test_a_footer_that_is_read_again_must_be_the_same(tmp_path, no_room):
    path = write(tmp_path / "a.parquet", {"id": [1, 2]}, compression="none")
    dataset = Dataset(path)
    before = path.stat()
    write(path, {"id": [3, 4]}, compression="none")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    with pytest.raises(DataError, match=r"a\.parquet has changed"):
        dataset.column("id")


def test_memory_does_not_grow_with_the_footers(tmp_path):
    """Parsed, these 200 footers would take about 300 MiB."""
    columns = {f"c{number}": np.arange(17) for number in range(100)}
    path = write(tmp_path / "0.parquet", columns, row_group_size=1)
    content = path.read_bytes()
    assert content.count(b"parquet-cpp-arrow") == 1
    for number in range(200):  # another writer's name makes each footer distinct
        distinct = content.replace(b"parquet-cpp-arrow", b"writer-%010d" % number)
        (tmp_path / f"{number}.parquet").write_bytes(distinct)
    script = """
        import sys, psutil, gpuloader
        from gpuloader._sources.parquet import footer_cache
        footer_cache.MAX_BYTES = 16 << 20
        dataset = gpuloader.Dataset(sys.argv[1], columns="c0")
        dataset[0]  # so that what any first read needs is not counted
        before = psutil.Process().memory_info().rss
        last_row_of_each_file = range(16, len(dataset), 17)
        total = sum(dataset[row]["c0"] for row in last_row_of_each_file)
        print(total, (psutil.Process().memory_info().rss - before) >> 20)
    """
    result = run_script(script, tmp_path, GPULOADER_DECODER="arrow")
    total, growth_mib = map(int, result.stdout.split())
    assert total == 200 * 16
    assert growth_mib < 64
