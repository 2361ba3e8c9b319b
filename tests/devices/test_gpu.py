"""These tests check what must hold on any GPU, simulated or real."""

import sys
from itertools import pairwise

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
    """Return the dtype, shape and bytes of each array, to compare batches bit for bit."""
    return [
        {
            name: (array.dtype, array.shape, array.tobytes())
            for name, array in batch.to("cpu").to_dict().items()
        }
        for batch in batches
    ]


def with_extreme_lists(table):
    """Add three list columns: all empty, all empty but for one very long list, and all long."""
    lengths_by_name = {
        "empty": [0] * len(table),
        "one giant": [0] * (len(table) - 1) + [5000],
        "giants": [600] * len(table),
    }
    for name, lengths in lengths_by_name.items():
        lists = pa.array([range(length) for length in lengths], pa.list_(pa.int16()))
        table = table.append_column(name, lists)
    return table


def random_borders(rng, row_count, cuts):
    """Return the borders that divide the rows at up to `cuts` random places."""
    return sorted({0, row_count, *rng.integers(0, row_count, cuts).tolist()})


@pytest.mark.parametrize("seed", range(20))
def test_kernels_match_the_reference(gpu, seed, monkeypatch):
    from gpuloader._devices.cuda import backend as cuda_backend
    from gpuloader._devices.cuda.device import CudaDevice

    if seed % 2:
        monkeypatch.setattr(cuda_backend, "_MAX_BLOCKS", 1)  # threads must then loop
    rng = np.random.default_rng(seed)
    row_count = int(rng.choice([1, 2, 255, 257, 900]))
    table = with_extreme_lists(random_table(rng, row_count, columns=10))
    piece_borders = random_borders(rng, row_count, cuts=6)
    pieces = [TensorTable.from_arrow(table[begin:end]) for begin, end in pairwise(piece_borders)]
    skip = int(rng.integers(pieces[0].num_rows))
    order = Permutation(row_count - skip, derive_keys(seed))
    start = int(rng.integers(order.size))
    count = order.size - start
    batch_borders = np.array(random_borders(rng, count, cuts=5))

    def grids_for(column, widths):
        grid_sizes = np.diff(batch_borders) * widths + 3  # with a gap after each
        return Grids(column, np.array(widths), np.cumsum([0, *grid_sizes]))

    def run_every_operation(backend, pieces):
        window = backend.join([backend.stage(piece) for piece in pieces], skip)
        gathered = backend.gather(window, order, start, count)
        lists = [column for column in gathered.values() if isinstance(column, Ragged)]
        restarted = backend.restart_offsets([column.offsets for column in lists], batch_borders)
        grids = [
            grids_for(column, result.longest)
            for column, result in zip(lists, restarted, strict=True)
        ]
        arrays = [result.offsets for result in restarted]
        arrays += backend.pad(grids, batch_borders)
        parts = [gathered["giants"].values[skip:], gathered["one giant"].values[1:]]
        arrays.append(backend.concatenate_arrays(parts))
        tables = [gathered, backend.concatenate(pieces, skip + start, count)]
        tables += [TensorTable({"array": array}) for array in arrays]
        sizes = [(result.items, result.shortest, result.longest) for result in restarted]
        return as_bytes(tables), sizes

    workload = Workload(buffer_bytes=1 << 30, data_bytes=table.nbytes)
    device = CudaDevice(0, pieces[0].schema, workload)
    with device.reading():
        uploaded = [device.upload(piece) for piece in pieces]
    with device.filling():
        found = run_every_operation(device.backend, uploaded)
        assert found == run_every_operation(ReferenceBackend(np), pieces)


@pytest.mark.parametrize("seed", range(8))
def test_batches_are_bit_for_bit_those_of_the_cpu(device, tmp_path, seed):
    rng = np.random.default_rng(seed)
    random_bits = rng.integers(0, 2**32, 400, np.uint32).view(np.float32)  # NaNs among them
    table = random_table(rng, 400, columns=9).append_column("bits", pa.array(random_bits))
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
        # cuDF has neither float16 nor fixed-size lists.
        supported = [
            field.name
            for field in table.schema
            if "half" not in str(field.type) and "fixed" not in str(field.type)
        ]
        table = table.select(supported)
        cudf = request.getfixturevalue("cudf")
        source = cudf.DataFrame.from_arrow(table)[40:290]
        table = table[40:290]
    else:
        on_gpu = TensorTable.from_arrow(table).to("cuda")
        source = {**on_gpu, "id": table["id"]}  # one column stays on the host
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


def test_nulls_in_a_cudf_frame_are_filled_masked_or_refused(cudf):
    columns = {
        "x": [None, 2**53 + 1, None, 3],
        "l": [[None], [1, None], None, []],
        "s": list("abcd"),
    }
    frame = cudf.DataFrame.from_arrow(pa.table(columns))[1:4]
    filled = Dataset(frame, columns=["x", "l"], fill_null=-1)
    assert rows_of(Loader(filled, 2)) == [
        {"x": 2**53 + 1, "l": [1, -1]},
        {"x": -1, "l": []},
        {"x": 3, "l": []},
    ]
    assert column_of(Loader(Dataset(frame[1:3], columns="l"), 2), "l") == [[], []]
    last_row = TensorTable.from_df(frame[2:3][["x", "l"]])
    assert last_row.to_arrow().to_pylist() == [{"x": 3, "l": []}]
    with pytest.raises(DataError, match=r"'x' has nulls.*fill_null="):
        list(Loader(Dataset(frame, columns="x"), 2))
    masked = Loader(Dataset(frame, fill_null=-1, null_masks=True), 3).peek()
    others = {name: column.tolist() for name, column in masked.items() if name not in ("x", "l")}
    assert others == {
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
    assert moved.device == "cuda:0"
    assert moved.to("cuda:0") is moved
    assert isinstance(moved["l"].offsets, gpu.ndarray)
    assert moved.to_arrow() == table.to_arrow()
    assert Ragged(moved["l"].values, np.int32([0, 3])).offsets.dtype == np.int64
    with pytest.raises(ValueError, match="never decrease"):
        Ragged(moved["l"].values, gpu.asarray([0, 4, 3]))
    with pytest.raises(ValueError, match="'x' is on cpu and 'y' is on cuda:0"):
        TensorTable({"x": table["x"], "y": moved["x"]})


def test_a_missing_device_or_one_without_the_data_is_an_error(gpu):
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
def test_every_codec_is_read(device, tmp_path, codec):
    columns = {"id": list(range(99)), "a.b": [[0.5]] * 99}
    path = write(tmp_path / "x.parquet", columns, compression=codec)
    assert rows_of(Loader(path, 10)) == pq.read_table(path).to_pylist()


# By their bits: three subnormals, the smallest normal number, -0.0, and a negative subnormal.
SUBNORMALS = np.array([1, 2**22 + 1, 2**23 - 1, 2**23, 2**31, 2**31 + 7], np.uint32).view("f4")
SMALLEST_SUBNORMAL = 2.0**-149


@pytest.mark.parametrize("is_resident", [False, True])
def test_float32_subnormals_are_kept(gpu, is_resident):
    # These lie between two float32 values, so a cast has to round them.
    in_between = np.array([0.5, 1.5, -2.5, 2**23 - 0.25, 0.51, -0.1]) * SMALLEST_SUBNORMAL
    table = TensorTable({"widened": SUBNORMALS, "narrowed": in_between, "normalized": SUBNORMALS})
    dtypes = {"widened": "float64", "narrowed": "float32"}
    dataset = Dataset(table.to("cuda") if is_resident else table, dtypes=dtypes)
    batch = Loader(dataset, 6, transforms=Normalize({"normalized": (0, 0.5)})).peek()
    assert batch["widened"].get().tobytes() == SUBNORMALS.astype("f8").tobytes()
    assert batch["narrowed"].get().tobytes() == in_between.astype("f4").tobytes()
    assert batch["normalized"].get().tobytes() == (SUBNORMALS * 2).tobytes()


def test_a_subnormal_cannot_be_cast_to_an_integer(gpu):
    with pytest.raises(DataError, match=r"'x' holds .*e-45"):
        Loader(Dataset({"x": gpu.asarray(SUBNORMALS)}, dtypes={"x": "int32"}), 6).peek()


@pytest.mark.parametrize("shuffle", [False, True, "local"])
def test_a_table_on_the_gpu_is_shared_out_and_resumed_as_on_the_cpu(gpu, shuffle):
    table = TensorTable.from_arrow(random_table(np.random.default_rng(2), 900, columns=7))

    def resumed_batches(source, **device):
        settings = {"shuffle": shuffle, "buffer_bytes": 60_000, "rank": 1, **device}
        first = Loader(source, 16, world_size=2, **settings)
        first.skip(5)
        resumed = Loader(source, 23, world_size=3, **settings)
        resumed.load_state_dict(first.state_dict())
        return as_bytes(resumed)

    assert Dataset(table.to("cuda"))._reader.gpu_table is not None
    assert resumed_batches(table.to("cuda")) == resumed_batches(table, device="cpu")
