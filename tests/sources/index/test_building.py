"""An index is built once and whole, in a documented format, wherever it is put."""

import json
import os
import zipfile

import pyarrow as pa
import pyarrow.feather
import pytest

from gpuloader import DataError, Dataset, Loader
from gpuloader.formats import Csv
from tests.helpers import (
    run_script,
    run_together,
)
from tests.sources.index.helpers import (
    members_of,
    traits_of,
    write_days_as,
)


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


@pytest.mark.parametrize("suffix", ["parquet", "csv", "arrow", "dat"])
def test_an_index_among_the_data_is_not_taken_for_data(suffix, days, tmp_path):
    if suffix == "parquet":
        folder = days
    elif suffix == "dat":  # CSV, under a suffix that does not tell its format
        folder = write_days_as(tmp_path / "text", "csv")
        for path in folder.glob("*/*.csv"):
            path.rename(path.with_suffix(".dat"))
    else:
        folder = write_days_as(tmp_path / "text", suffix)

    def open_dataset(**options):
        return Dataset(Csv(folder) if suffix == "dat" else folder, **options)

    expected = traits_of(open_dataset())
    for name in ["data.index", "index", "_index.parquet", "day=0/index.zip"]:
        assert traits_of(open_dataset(index=folder / name)) == expected
        assert traits_of(open_dataset()) == expected
    for name in ["index.parquet", "day=0/index.arrow"]:
        with pytest.raises(ValueError, match="among the data and is named like it"):
            open_dataset(index=folder / name)
    assert traits_of(open_dataset(index=tmp_path / "index.parquet")) == expected


@pytest.mark.parametrize("has_locks", [True, False])
def test_racing_builders_use_one_index_while_the_folder_grows(days, index, has_locks):
    """Each builder adds a file before it lists the folder.

    Without locks, they build one after another, and none writes its index until all have built.
    """
    script = """
        import errno, fcntl, os, pathlib, sys, time, gpuloader
        from gpuloader._sources.index import opening

        days = pathlib.Path(sys.argv[1])
        index = sys.argv[2]
        number = int(sys.argv[3])
        has_locks = sys.argv[4] == "True"
        build = opening._build_in_memory

        def wait_for(name):
            while not (days / name).exists():
                time.sleep(0.01)

        def refuse_to_lock(*arguments):
            raise OSError(errno.ENOSYS, "Function not implemented")

        def build_and_wait_for_the_last(*arguments):
            draft = build(*arguments)
            (days / f"_built-{number}").touch()
            wait_for("_built-2")
            return draft

        if not has_locks:
            fcntl.flock = refuse_to_lock
            opening._build_in_memory = build_and_wait_for_the_last
            if number > 0:
                wait_for(f"_built-{number - 1}")
        os.link(days / "day=0/part.parquet", days / f"day=0/more-{number}.parquet")
        data = gpuloader.Dataset(days, index=index)
        print(len(data), gpuloader.Loader(data, 4).state_dict()["data"])
    """
    printed = run_together(script, [(days, index, number, has_locks) for number in range(3)])
    dataset = Dataset(days, index=index)
    fingerprint = Loader(dataset, 4).state_dict()["data"]
    assert set(printed) == {f"{len(dataset)} {fingerprint}\n"}
    assert len(dataset) in (100, 120, 140)  # with one, two or three of the new files
    assert os.listdir(index.parent) == [index.name]


def test_a_builder_that_is_killed_leaves_no_index(days, index):
    script = """
        import os, sys, gpuloader
        os.fsync = lambda descriptor: os._exit(9)
        gpuloader.Dataset(sys.argv[1], index=sys.argv[2])
    """
    assert run_script(script, days, index).returncode == 9
    assert not index.exists()
    assert len(Dataset(days, index=index)) == 80
