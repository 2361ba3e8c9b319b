"""What must hold on any GPU, simulated or real."""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from gpuloader import DataError, Dataset, Loader, Ragged, TensorTable
from gpuloader._devices.base import Grids, Workload
from gpuloader._devices.reference import ReferenceBackend
from gpuloader._plan import Permutation
from gpuloader._plan.random import derive_keys
from gpuloader.transforms import Normalize
from tests.helpers import column_of, random_table, rows_of, write, write_randomly

pytestmark = pytest.mark.filterwarnings("error:cuDF could not read")


@pytest.fixture
def cudf(gpu):
    return pytest.importorskip("cudf")


def as_bytes(batches):
    return [
        {name: (a.dtype, a.shape, a.tobytes()) for name, a in batch.to("cpu").to_dict().items()}
        for batch in batches
    ]


@pytest.mark.parametrize("seed", range(20))
def test_kernels_match_the_reference(gpu, seed, monkeypatch):
    from gpuloader._devices.cuda import backend
    from gpuloader._devices.cuda.device import CudaDevice

    if seed % 2:
        monkeypatch.setattr(backend, "_MAX_BLOCKS", 1)  # threads must then loop
    rng = np.random.default_rng(seed)
    rows = int(rng.choice([1, 2, 255, 257, 900]))
    table = random_table(rng, rows, columns=10)
    lengths = {"empty": [0] * rows, "one giant": [0] * (rows - 1) + [5000], "giants": [600] * rows}
    for name, each in lengths.items():
        table = table.append_column(name, pa.array([range(n) for n in each], pa.list_(pa.int16())))
    cuts = sorted({0, rows, *rng.integers(0, rows, 6).tolist()})
    pieces = [TensorTable.from_arrow(table[cuts[i] : cuts[i + 1]]) for i in range(len(cuts) - 1)]
    skip = int(rng.integers(pieces[0].num_rows))
    order = Permutation(rows - skip, derive_keys(seed))
    start = int(rng.integers(order.size))
    count = order.size - start
    borders = np.array(sorted({0, count, *rng.integers(0, count, 5).tolist()}))

    def outputs(backend, pieces):
        window = backend.join(list(map(backend.stage, pieces)), skip)
        gathered = backend.gather(window, order, start, count)
        lists = [column for column in gathered.values() if isinstance(column, Ragged)]
        restarted = backend.restart_offsets([column.offsets for column in lists], borders)
        grids = [
            Grids(
                column, np.array(own.longest), np.cumsum([0, *(np.diff(borders) * own.longest + 3)])
            )
            for column, own in zip(lists, restarted, strict=True)
        ]
        arrays = [*(own.offsets for own in restarted), *backend.pad(grids, borders)]
        arrays.append(backend.concatenate_arrays([lists[-1].values[skip:], lists[-2].values[1:]]))
        tables = [gathered, backend.concatenate(pieces, skip + start, count)]
        tables += [TensorTable({"array": array}) for array in arrays]
        return as_bytes(tables), [own[1:] for own in restarted]

    device = CudaDevice(0, pieces[0].schema, Workload(1 << 30, table.nbytes))
    with device.reading():
        uploaded = [device.upload(piece) for piece in pieces]
    with device.filling():
        assert outputs(device.backend, uploaded) == outputs(ReferenceBackend(np), pieces)


@pytest.mark.parametrize("seed", range(8))
def test_batches_are_bit_for_bit_those_of_the_cpu(device, tmp_path, seed):
    rng = np.random.default_rng(seed)
    odd_floats = rng.integers(0, 2**32, 400, np.uint32).view(np.float32)  # NaNs among them
    table = random_table(rng, 400, columns=9).append_column("bits", pa.array(odd_floats))
    dataset = Dataset(write_randomly(rng, table, tmp_path), row_index="row")
    settings = {"shuffle": seed % 4 > 0, "buffer_bytes": 40_000 if seed % 2 else 1 << 30}
    batches = list(Loader(dataset, 17, rank=1, world_size=2, **settings))
    assert {batch.device for batch in batches} == {device}
    on_cpu = Loader(dataset, 17, rank=1, world_size=2, device="cpu", threads=1, **settings)
    assert as_bytes(batches) == as_bytes(on_cpu)


@pytest.mark.parametrize("buffer_bytes", [30_000, 1 << 30])
@pytest.mark.parametrize("kind", ["cupy", "cudf"])
def test_data_on_the_gpu_is_batched_there_as_on_the_cpu(gpu, kind, buffer_bytes, request):
    table = random_table(np.random.default_rng(1), 300, columns=12)
    if kind == "cudf":
        plain = [field.name for field in table.schema if "half" not in str(field.type)]
        table = table.select([name for name in plain if "fixed" not in str(table[name].type)])
        source = request.getfixturevalue("cudf").DataFrame.from_arrow(table)[40:290]
        table = table[40:290]
    else:
        source = {**TensorTable.from_arrow(table).to("cuda"), "id": table["id"]}
    for shuffle in (False, True):
        loader = Loader(source, 16, shuffle=shuffle, buffer_bytes=buffer_bytes)
        on_cpu = Loader(table, 16, shuffle=shuffle, buffer_bytes=buffer_bytes, device="cpu")
        assert loader.device == "cuda:0"
        assert as_bytes(loader) == as_bytes(on_cpu)


@pytest.mark.parametrize("shuffle", [False, True])
def test_strided_cupy_arrays_are_read_right_and_never_written(gpu, shuffle):
    grid = gpu.asarray(np.arange(12).reshape(6, 2))
    batch = Loader({"id": grid[:, 1], "grid": grid}, 6, shuffle=shuffle).peek()
    assert sorted(batch["id"].tolist()) == [1, 3, 5, 7, 9, 11]
    batch["grid"][...] = 0
    assert grid.tolist()[5] == [10, 11]


def test_nulls_in_a_cudf_frame(cudf):
    columns = {
        "x": [None, 2**53 + 1, None, 3],
        "l": [[None], [1, None], None, []],
        "s": list("abcd"),
    }
    frame = cudf.DataFrame.from_arrow(pa.table(columns))[1:4]
    assert rows_of(Loader(Dataset(frame, columns=["x", "l"], fill_null=-1), 2)) == [
        {"x": 2**53 + 1, "l": [1, -1]},
        {"x": -1, "l": []},
        {"x": 3, "l": []},
    ]
    assert column_of(Loader(Dataset(frame[1:3], columns="l"), 2), "l") == [[], []]
    assert TensorTable.from_df(frame[2:3][["x", "l"]]).to_arrow().to_pylist() == [{"x": 3, "l": []}]
    with pytest.raises(DataError, match=r"'x' has nulls.*fill_null="):
        list(Loader(Dataset(frame, columns="x"), 2))
    masked = Loader(Dataset(frame, fill_null=-1, null_masks=True), 3).peek()
    assert {name: column.tolist() for name, column in masked.items() if name not in "xl"} == {
        "x__is_null": [False, True, False],
        "l__is_null": [False, True, False],
        "l__is_null_1": [[False, True], [], []],
        "s": ["b", "c", "d"],
        "s__is_null": [False] * 3,
    }
    with pytest.raises(ValueError, match="filter it there first"):
        Dataset(frame, filter=pc.field("x") > 0)


def test_tables_move_between_devices(gpu):
    table = TensorTable({"x": [1.5, 2.5], "l": Ragged([1, 2, 3], [0, 1, 3])})
    moved = table.to("cuda")
    assert (moved.device, moved.to("cuda:0") is moved) == ("cuda:0", True)
    assert isinstance(moved["l"].offsets, gpu.ndarray)
    assert moved.to_arrow() == table.to_arrow()
    assert Ragged(moved["l"].values, np.int32([0, 3])).offsets.dtype == np.int64
    with pytest.raises(ValueError, match="never decrease"):
        Ragged(moved["l"].values, gpu.asarray([0, 4, 3]))
    with pytest.raises(ValueError, match="'x' is on cpu and 'y' is on cuda:0"):
        TensorTable({"x": table["x"], "y": moved["x"]})


def test_a_device_that_cannot_be_had_is_an_error(gpu):
    with pytest.raises(ValueError, match=r"'cuda:99': CuPy finds only"):
        Loader({"x": [1]}, 1, device="cuda:99").peek()
    with pytest.raises(ValueError, match="the data is on cuda:0"):
        Loader({"x": gpu.asarray([1])}, 1, device="cpu")


def test_cuda_without_cupy_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert Loader({"x": [1]}, 1).device == "cpu"
    with pytest.raises(ValueError, match=r"gpuloader\[cuda12\] or gpuloader\[cuda13\]"):
        Loader({"x": [1]}, 1, device="cuda")


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "zstd", "lz4", "brotli"])
def test_every_codec(device, tmp_path, codec):
    columns = {"id": list(range(99)), "a.b": [[0.5]] * 99}
    path = write(tmp_path / "x.parquet", columns, compression=codec)
    assert rows_of(Loader(path, 10)) == pq.read_table(path).to_pylist()


SUBNORMALS = np.array([1, 2**22 + 1, 2**23 - 1, 2**23, 2**31, 2**31 + 7], np.uint32).view("f4")


@pytest.mark.parametrize("is_resident", [False, True])
def test_float32_subnormals_are_kept(gpu, is_resident):
    halfway = np.array([0.5, 1.5, -2.5, 2**23 - 0.25, 0.51, -0.1]) * 2.0**-149
    table = TensorTable({"widened": SUBNORMALS, "narrowed": halfway, "normalized": SUBNORMALS})
    dtypes = {"widened": "float64", "narrowed": "float32"}
    dataset = Dataset(table.to("cuda") if is_resident else table, dtypes=dtypes)
    batch = Loader(dataset, 6, transforms=Normalize({"normalized": (0, 0.5)})).peek()
    assert batch["widened"].get().tobytes() == SUBNORMALS.astype("f8").tobytes()
    assert batch["narrowed"].get().tobytes() == halfway.astype("f4").tobytes()
    assert batch["normalized"].get().tobytes() == (SUBNORMALS * 2).tobytes()


def test_a_subnormal_is_no_whole_number(gpu):
    with pytest.raises(DataError, match=r"'x' holds .*e-45"):
        Loader(Dataset({"x": gpu.asarray(SUBNORMALS)}, dtypes={"x": "int32"}), 6).peek()


@pytest.mark.parametrize("shuffle", [False, True, "local"])
def test_a_table_on_the_gpu_is_shared_out_and_resumed_as_on_the_cpu(gpu, shuffle):
    table = TensorTable.from_arrow(random_table(np.random.default_rng(2), 900, columns=7))

    def rest(source, **device):
        settings = {"shuffle": shuffle, "buffer_bytes": 60_000, "rank": 1, **device}
        first = Loader(source, 16, world_size=2, **settings)
        first.skip(5)
        resumed = Loader(source, 23, world_size=3, **settings)
        resumed.load_state_dict(first.state_dict())
        return as_bytes(resumed)

    assert Dataset(table.to("cuda"))._reader.gpu_table is not None
    assert rest(table.to("cuda")) == rest(table, device="cpu")
