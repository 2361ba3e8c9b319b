"""Data frames of Dask and dask-cudf can be sources, and are computed a partition at a time."""

import itertools
import os
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from gpuloader import DataError, Dataset, Loader
from gpuloader._dataset.readers.source import SourceReader
from tests.helpers import column_of, local_cluster, rows_of, write
from tests.stand_ins import cudf, queues

# A GPU host may lack these.
dask = pytest.importorskip("dask")
dd = pytest.importorskip("dask.dataframe")
pd = pytest.importorskip("pandas")

SIZES = [30, 0, 1, 45, 24]
EXPECTED = [{"id": i, "items": list(range(i % 3))} for i in range(100)]


@pytest.fixture(autouse=True)
def lists_stay_lists():
    with dask.config.set({"dataframe.convert-string": False}):
        yield


def make_partition(index):
    """Return one partition of `EXPECTED`, with a column `mess` that Arrow cannot convert."""
    start = sum(SIZES[:index])
    frame = pd.DataFrame(EXPECTED[start : start + SIZES[index]], columns=["id", "items"])
    return frame.assign(mess=[object()] * len(frame))


def make_collection(make_partition=make_partition):
    meta = {"id": "int64", "items": "object", "mess": "object"}
    return dd.from_map(make_partition, range(len(SIZES)), meta=meta, enforce_metadata=False)


def check_epochs(dataset):
    """Assert that an epoch has the rows of `EXPECTED`, both in order and shuffled over ranks."""
    assert rows_of(Loader(dataset, 7)) == EXPECTED
    settings = {"shuffle": True, "world_size": 3, "buffer_bytes": 3000}
    loaders = [Loader(dataset, 7, rank=rank, **settings) for rank in range(3)]
    rows = [row for loader in loaders for row in rows_of(loader)]
    assert rows != EXPECTED
    assert sorted(rows, key=lambda row: row["id"]) == EXPECTED


def test_an_epoch_has_every_row_once(device):
    dataset = Dataset(make_collection(), columns=["id", "items"])
    check_epochs(pickle.loads(pickle.dumps(dataset)))


def test_partitions_are_computed_on_the_cluster_if_there_is_one():
    with local_cluster():
        check_epochs(Dataset(make_collection().persist(), columns=["id", "items"]))
        with_process_ids = make_collection(
            lambda index: make_partition(index).assign(id=os.getpid())
        )
        processes = set(column_of(Loader(Dataset(with_process_ids, columns="id"), 50)))
    assert processes
    assert os.getpid() not in processes


def test_partitions_are_computed_as_they_are_needed():
    computed = []

    def compute(index):
        computed.append(index)
        return pd.DataFrame({"id": np.arange(100) + 100 * index})

    lazy = dd.from_map(compute, range(50), meta={"id": "int64"})
    loader = Loader(lazy, 100, buffer_bytes=16_000)
    assert sorted(computed) == list(range(50))  # once, to count the rows
    computed.clear()
    for step, batch in enumerate(loader):
        assert batch["id"][0] == 100 * step
        assert len(computed) < step + 16
    assert sorted(computed) == list(range(50))


def test_filtered_parquet_loads_although_dask_may_merge_its_partitions(tmp_path):
    for index in range(8):
        ids = range(10 * index, 10 * index + 10)
        write(tmp_path / f"{index}.parquet", {"id": ids, "x": [0.5] * 10})
    frame = dd.read_parquet(tmp_path)
    assert column_of(Loader(frame[frame.id % 3 == 0][["id"]], 4)) == list(range(0, 80, 3))


def test_errors_name_the_partition_or_column():
    with pytest.raises(DataError, match=r"'mess'.*columns="):
        Dataset(make_collection())
    with pytest.raises(ValueError, match="did you mean 'items'"):
        Dataset(make_collection(), columns=["item"])

    mixed_types = make_collection(
        lambda index: make_partition(index).assign(id="a" if index == 2 else 1)
    )
    with pytest.raises(DataError, match=r"differ in type.*id"):
        Dataset(mixed_types, columns="id")

    calls = itertools.count()

    def shrink_once_counted(index):
        is_being_counted = next(calls) < len(SIZES)
        return make_partition(index) if is_being_counted else make_partition(index)[:3]

    unstable = make_collection(shrink_once_counted)
    with pytest.raises(DataError, match=r"partition 0 of the dask collection.* 30 rows"):
        list(Loader(Dataset(unstable, columns="id"), 7))


class DaskCudf(dd.DataFrame):
    """This stands in for what gpuloader uses of dask-cudf's frame, also a subclass of dask's."""

    _meta = cudf.DataFrame({})
    columns = ("id", "items")

    def __init__(self):
        pass

    def __getitem__(self, names):
        assert names == ["id", "items"]
        return self

    def to_delayed(self):
        def compute(index):
            rows = pa.Table.from_pylist(EXPECTED).slice(sum(SIZES[:index]), SIZES[index])
            return cudf.DataFrame.from_arrow(rows)

        return [dask.delayed(compute)(index) for index in range(len(SIZES))]


def test_dask_cudf_stays_on_the_simulated_gpu(simulated):
    check_epochs(Dataset(DaskCudf()))
    assert not simulated.threads["cuDF to Arrow"]


def test_a_partition_outlives_the_work_that_is_queued_on_it(simulated, monkeypatch):
    convert = SourceReader._converted

    def while_cudf_reuses_memory(*arguments):
        for piece in convert(*arguments):
            queues.defaults[0].run()
            yield piece

    monkeypatch.setattr(SourceReader, "_converted", while_cudf_reuses_memory)
    check_epochs(Dataset(DaskCudf()))


def test_rows_can_be_taken_on_a_side_stream(gpu, simulated):
    """No pass holds the partitions then, and each is dropped before the next is computed."""
    dataset = Dataset(DaskCudf())
    rows = [3, 4, 30, 40, 99]
    with gpu.cuda.Stream(non_blocking=True):
        assert dataset.take(rows)["id"].tolist() == rows
        assert dataset.column("id").tolist() == list(range(100))


def test_the_real_dask_cudf_loads(gpu, request, tmp_path):
    if not request.config.getoption("gpu"):
        pytest.skip("needs a real GPU")
    dask_cudf = pytest.importorskip("dask_cudf")
    for index in range(4):
        write(tmp_path / f"{index}.parquet", pa.Table.from_pylist(EXPECTED).slice(25 * index, 25))
    check_epochs(Dataset(dask_cudf.read_parquet(str(tmp_path))))


def test_text_with_nulls_loads_through_a_filter():
    frame = pd.DataFrame({"id": range(30), "word": [f"w{i}" if i % 7 else None for i in range(30)]})
    dataset = Dataset(dd.from_pandas(frame, npartitions=3), filter=pc.field("id") > 12)
    assert rows_of(Loader(dataset, 4)) == pa.table(frame).to_pylist()[13:]
