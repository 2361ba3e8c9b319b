"""A cache on disk is right or is rebuilt, whatever happens to it or to its builders."""

import os
import signal

import numpy as np
import pytest

from gpuloader import DataError, Dataset, Loader
from gpuloader._dataset.cache import building
from tests.helpers import Counting, column_of, run_script, run_together, write
from tests.oracle import loaded_columns

# This script builds a cache of ten partitions in a folder, and prints those that it has read.
# Its second argument is the scenario.
BUILD_SCRIPT = """
    import os, pathlib, resource, signal, sys, time
    from gpuloader import Dataset
    from gpuloader._dataset.cache import building
    from gpuloader._dataset.readers import passes
    from tests.helpers import Counting

    folder = pathlib.Path(sys.argv[1])
    scenario = sys.argv[2]
    building._PART_BYTES = 3000
    # With two threads, some parts are finished before partition 6 is read, and three processes
    # cannot claim so many partitions that a fourth gets none.
    passes.cores_for_rank = lambda: 2

    def wait_until_four_processes_are_reading():
        (folder.parent / f"{os.getpid()}.reading").touch()
        while len(list(folder.parent.glob("*.reading"))) < 4:
            time.sleep(0.01)

    class ScenarioSource(Counting):
        def describe(self, partition=None):
            return "Counting"

        def read(self, partition, columns):
            if scenario == "four at once":
                wait_until_four_processes_are_reading()
            if scenario == "full disk" and partition == 6:
                resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
            return super().read(partition, columns)

    def die_before_renaming(event, arguments):
        if event == "os.rename" and "rows-000000000600" in str(arguments[0]):
            os.kill(os.getpid(), signal.SIGKILL)

    Dataset({"a": [1], "b": [2]}).cache()[:]  # loads the kernels while files can be written
    if scenario == "killed":
        sys.addaudithook(die_before_renaming)
    source = ScenarioSource()
    cached = Dataset(source).cache(folder, version="1")
    assert cached[:]["twice"].tolist() == list(range(0, 2000, 2))
    print(*(partition for partition, _ in source.reads))
"""

FILES_OF_FINISHED_CACHE = [
    "_manifest.json",
    *(f"rows-{start:012}-{start + 100:012}.arrow" for start in range(0, 1000, 100)),
]


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    """Make each partition of `Counting` a part of its own."""
    monkeypatch.setattr(building, "_PART_BYTES", 3000)


def cache_file_names(folder):
    return sorted(path.name for path in folder.glob("*/*"))


@pytest.mark.parametrize("scenario", ["killed", "full disk"])
def test_a_build_goes_on_from_its_finished_parts(tmp_path, scenario):
    first_build = run_script(BUILD_SCRIPT, tmp_path, scenario)
    if scenario == "killed":
        assert first_build.returncode == -signal.SIGKILL
    else:
        assert f"no room for the cache in {tmp_path}" in first_build.stderr
    finished_parts = len(list(tmp_path.glob("*/rows-*")))
    assert 0 < finished_parts < 10
    with pytest.raises(DataError, match="unfinished"):
        Dataset(tmp_path)

    source = Counting()
    cached = Dataset(source).cache(tmp_path, version="1")
    assert len(source.reads) == 10 - finished_parts
    assert column_of(Loader(cached, 64)) == list(range(1000))
    assert cache_file_names(tmp_path) == FILES_OF_FINISHED_CACHE


def test_four_processes_share_the_work(tmp_path):
    folder = tmp_path / "cache"
    outputs = run_together(BUILD_SCRIPT, [(folder, "four at once")] * 4)
    assert all(output.split() for output in outputs)
    partitions_read = [int(word) for output in outputs for word in output.split()]
    assert sorted(partitions_read) == list(range(10))
    assert cache_file_names(folder) == FILES_OF_FINISHED_CACHE


def damaged_copies(contents):
    """Yield a copy for each byte, with one bit of that byte flipped, and then some short copies."""
    for position in range(len(contents)):
        damaged = bytearray(contents)
        damaged[position] ^= 1 << (position % 8)
        yield damaged
    yield b""
    yield contents[:-1]
    yield contents[:500]


def test_a_damaged_cache_is_refused_or_gives_the_right_rows(tmp_path):
    columns = {"a": [1, 2, 3], "b": [4, 5, 6], "x": [[7], [], [8, 9]], "t": ["hi", None, "yo"]}
    Dataset(columns).cache(tmp_path)
    refusals = 0
    for path in tmp_path.glob("*/*"):
        original = path.read_bytes()
        # The original comes last, so that only one file is damaged at a time.
        for contents in [*damaged_copies(original), original]:
            path.unlink()  # the old file may still be mapped
            path.write_bytes(contents)
            try:
                assert loaded_columns([Dataset(tmp_path)[:]]) == columns
            except DataError as error:
                assert str(path.parent) in str(error)
                refusals += 1
    assert refusals > 1000


@pytest.mark.filterwarnings("ignore:.*it is made anew")
@pytest.mark.parametrize("damage", ["value", "truncate", "remove", "swap", "manifest"])
@pytest.mark.parametrize("shuffle", [False, "global"])
def test_a_cache_that_has_its_source_rebuilds_only_what_is_damaged(tmp_path, damage, shuffle):
    source = Counting()
    Dataset(source).cache(tmp_path, version="1")
    manifest, first_part, second_part, *_ = sorted(tmp_path.glob("*/*"))
    original = first_part.read_bytes()
    if damage == "value":
        first_part.write_bytes(original.replace(np.int64(77).tobytes(), bytes(8)))
    elif damage == "truncate":
        first_part.write_bytes(original[:900])
    elif damage == "remove":
        first_part.unlink()
    elif damage == "swap":
        first_part.write_bytes(second_part.read_bytes())
    else:
        manifest.write_text("{")

    source.reads.clear()
    cached = Dataset(source).cache(tmp_path, version="1")
    assert sorted(column_of(Loader(cached, 30, shuffle=shuffle))) == list(range(1000))
    expected_reads = 0 if damage == "manifest" else 1
    assert len(source.reads) == expected_reads
    assert first_part.read_bytes() == original


def test_files_that_are_not_part_of_the_cache_are_left_alone(tmp_path):
    data_file = write(tmp_path / "x.parquet", {"id": range(5)})
    Dataset(data_file).cache(tmp_path)
    (folder,) = tmp_path.glob("_gpuloader-*")
    user_files = [tmp_path / "_manifest.json", tmp_path / "_notes", folder / "rows-mine.arrow"]
    for path in user_files:
        path.write_text("mine")
    (folder / "_manifest.json").unlink()
    assert len(Dataset(tmp_path).cache(tmp_path)) == 5
    assert [path.read_text() for path in user_files] == ["mine"] * 3
    with pytest.raises(NotADirectoryError, match="needs a folder"):
        Dataset(data_file).cache(data_file)


@pytest.mark.skipif(not os.environ.get("GPULOADER_BIG"), reason="set GPULOADER_BIG=1 to run it")
def test_10_gib_are_cached_and_shuffled_in_1_gib_of_memory(tmp_path):
    """RLIMIT_DATA counts private memory, and not the page cache, which Linux can drop."""
    files = 80
    file_rows = 1 << 20
    for number in range(files):
        ids = np.arange(number * file_rows, (number + 1) * file_rows)
        columns = {f"c{shift}": ids + shift for shift in range(16)}
        write(tmp_path / "data" / f"{number}.parquet", columns, row_group_size=1 << 16)
    script = """
        import resource, sys
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        from gpuloader import Dataset, Loader

        data = Dataset(sys.argv[1] + "/data")
        cached = data.cache(sys.argv[1] + "/cache")
        for dataset, shuffle in [(data, True), (cached, True), (cached, "global")]:
            loader = Loader(dataset, 8192, shuffle=shuffle, buffer_bytes=256 << 20, threads=2)
            total = sum(int(batch["c15"].sum()) for batch in loader)
            print(total, loader.stats.bytes >> 30, "GiB")
    """
    result = run_script(script, tmp_path, ARROW_DEFAULT_MEMORY_POOL="system", LOCAL_WORLD_SIZE="1")
    expected_total = sum(range(15, 15 + files * file_rows))
    assert result.stdout.splitlines() == [f"{expected_total} 10 GiB"] * 3, result.stderr
