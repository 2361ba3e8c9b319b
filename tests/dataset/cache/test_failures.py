"""A cache on disk is right or is rebuilt, whatever happens to it or to its builders."""

import os
import signal

import numpy as np
import pytest

from gpuloader import DataError, Dataset, Loader
from gpuloader._dataset.cache import building
from tests.helpers import Counting, column_of, run_script, run_together, write
from tests.oracle import loaded_columns

BUILD = """
    import os, resource, signal, sys, time
    from gpuloader import Dataset
    from gpuloader._dataset.cache import building
    from tests.helpers import Counting

    building._PART_BYTES, folder, trouble = 3000, sys.argv[1], sys.argv[2]

    class Troubled(Counting):
        def describe(self, partition=None):
            return "Counting"

        def read(self, partition, columns):
            time.sleep(0.2 * (trouble == "slow"))
            if partition == 6 and trouble == "full":
                resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
            return super().read(partition, columns)

    def die_before_renaming(event, arguments):
        if event == "os.rename" and "rows-000000000600" in str(arguments[0]):
            os.kill(os.getpid(), signal.SIGKILL)

    Dataset({"a": [1], "b": [2]}).cache()[:]  # loads the kernels while files can be written
    if trouble == "kill":
        sys.addaudithook(die_before_renaming)
    cached = Dataset(source := Troubled()).cache(folder, version="1")
    assert cached[:]["twice"].tolist() == list(range(0, 2000, 2))
    print(*(partition for partition, _ in source.reads))
"""


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(building, "_PART_BYTES", 3000)


def names_in(folder):
    return sorted(path.name for path in folder.glob("*/*"))


WHOLE = ["_manifest.json", *(f"rows-{a:012}-{a + 100:012}.arrow" for a in range(0, 1000, 100))]


@pytest.mark.parametrize("trouble", ["kill", "full"])
def test_a_build_goes_on_from_its_finished_parts(tmp_path, trouble):
    stopped = run_script(BUILD, tmp_path, trouble)
    if trouble == "kill":
        assert stopped.returncode == -signal.SIGKILL
    else:
        assert f"no room for the cache in {tmp_path}" in stopped.stderr
    finished = len(list(tmp_path.glob("*/rows-*")))
    with pytest.raises(DataError, match="unfinished"):
        Dataset(tmp_path)
    cached = Dataset(source := Counting()).cache(tmp_path, version="1")
    assert len(source.reads) == 10 - finished and 0 < finished < 10
    assert column_of(Loader(cached, 64)) == list(range(1000))
    assert names_in(tmp_path) == WHOLE


def test_four_processes_share_the_work(tmp_path):
    printed = run_together(BUILD, [(tmp_path, "slow")] * 4)
    assert sorted(map(int, " ".join(printed).split())) == list(range(10))
    assert names_in(tmp_path) == WHOLE


def test_no_damage_gives_wrong_rows(tmp_path):
    columns = {"a": [1, 2, 3], "b": [4, 5, 6], "x": [[7], [], [8, 9]], "t": ["hi", None, "yo"]}
    Dataset(columns).cache(tmp_path)
    refused = 0
    for path in tmp_path.glob("*/*"):
        sound = path.read_bytes()
        flipped = (
            sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :]
            for at in range(len(sound))
        )
        for damaged in [*flipped, b"", sound[:-1], sound[:500], sound]:
            path.unlink()
            path.write_bytes(damaged)
            try:
                assert loaded_columns([Dataset(tmp_path)[:]]) == columns
            except DataError as error:
                assert str(path.parent) in str(error)
                refused += 1
    assert refused > 1000


@pytest.mark.filterwarnings("ignore:.*it is made anew")
@pytest.mark.parametrize("harm", ["flip", "truncate", "remove", "swap", "manifest"])
@pytest.mark.parametrize("shuffle", [False, "global"])
def test_with_its_source_it_mends_itself(tmp_path, harm, shuffle):
    Dataset(source := Counting()).cache(tmp_path, version="1")
    manifest, first, second, *_ = sorted(tmp_path.glob("*/*"))
    sound = first.read_bytes()
    first.write_bytes(
        {
            "flip": sound.replace(np.int64(77).tobytes(), bytes(8)),
            "truncate": sound[:900],
            "swap": second.read_bytes(),
        }.get(harm, sound)
    )
    if harm in ("remove", "manifest"):
        first.unlink() if harm == "remove" else manifest.write_text("{")
    source.reads.clear()
    cached = Dataset(source).cache(tmp_path, version="1")
    assert sorted(column_of(Loader(cached, 30, shuffle=shuffle))) == list(range(1000))
    assert len(source.reads) == (harm != "manifest") and first.read_bytes() == sound


def test_files_of_others_are_left_alone(tmp_path):
    data = write(tmp_path / "x.parquet", {"id": range(5)})
    Dataset(data).cache(tmp_path)
    (folder,) = tmp_path.glob("_gpuloader-*")
    theirs = [tmp_path / "_manifest.json", tmp_path / "_notes", folder / "rows-mine.arrow"]
    for path in theirs:
        path.write_text("mine")
    (folder / "_manifest.json").unlink()
    assert len(Dataset(tmp_path).cache(tmp_path)) == 5
    assert [path.read_text() for path in theirs] == ["mine"] * 3
    with pytest.raises(NotADirectoryError, match="needs a folder"):
        Dataset(data).cache(data)


@pytest.mark.skipif(not os.environ.get("GPULOADER_BIG"), reason="set GPULOADER_BIG=1 to run it")
def test_ten_times_the_memory_allowed(tmp_path):
    """RLIMIT_DATA counts private memory, and not the page cache, which Linux can drop."""
    for part in range(80):
        ids = np.arange(part << 20, (part + 1) << 20)
        columns = {f"c{shift}": ids + shift for shift in range(16)}
        write(tmp_path / "data" / f"{part}.parquet", columns, row_group_size=1 << 16)
    code = """
        import resource, sys
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        from gpuloader import Dataset, Loader

        data = Dataset(sys.argv[1] + "/data")
        cached = data.cache(sys.argv[1] + "/cache")
        for dataset, shuffle in [(data, True), (cached, True), (cached, "global")]:
            loader = Loader(dataset, 8192, shuffle=shuffle, buffer_bytes=256 << 20, threads=2)
            print(sum(int(batch["c15"].sum()) for batch in loader), loader.stats.bytes >> 30)
    """
    done = run_script(code, tmp_path, ARROW_DEFAULT_MEMORY_POOL="system", LOCAL_WORLD_SIZE="1")
    assert done.stdout.splitlines() == [f"{sum(range(15, 15 + (80 << 20)))} 10"] * 3, done.stderr
