"""`dense=` makes arrays of Spark ML vectors, Hugging Face's arrays and equally long lists."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from gpuloader import DataError, Dataset, Loader, Ragged, Source, transforms
from tests.helpers import check_ranks_and_resume, column_of, rows_of, write, write_randomly

pytestmark = pytest.mark.filterwarnings("error:.*Spark ML vectors")

VECTOR = pa.struct(
    [
        pa.field("type", pa.int8(), False),
        ("size", pa.int32()),
        ("indices", pa.list_(pa.field("element", pa.int32(), False))),
        ("values", pa.list_(pa.field("element", pa.float64(), False))),
    ]
)
DENSE = ["vector", "flat", "grid"]
ARRAY_2D = "datasets.features.features.Array2DExtensionType"


def dense_vector(values):
    return {"type": 1, "size": None, "indices": None, "values": values}


def sparse_vector(size, indices, values):
    return {"type": 0, "size": size, "indices": indices, "values": values}


def as_spark_vector(row):
    """Return a dense vector if most of the row is not zero, and else a sparse one."""
    indices = [index for index, value in enumerate(row) if value]
    if 2 * len(indices) > len(row):
        return dense_vector(row)
    return sparse_vector(len(row), indices, [row[index] for index in indices])


def make_example(rows=60, seed=0):
    """Return a table with the `DENSE` columns, and the rows that it stands for."""
    rng = np.random.default_rng(seed)
    matrix = rng.integers(1, 9, (rows, 5))
    is_zero = rng.random((rows, 5)) >= rng.random((rows, 1))  # each row has its own share
    matrix[is_zero] = 0
    plain = {
        "id": list(range(rows)),
        "vector": (matrix / 2).tolist(),
        "flat": rng.integers(0, 99, (rows, 3)).tolist(),
        "grid": (rng.integers(0, 99, (rows, 2, 4)) / 4).tolist(),
    }
    vectors = pa.array(map(as_spark_vector, plain["vector"]), VECTOR)
    return pa.table(plain | {"vector": vectors}), pa.table(plain).to_pylist()


class Halves(Source):
    """A custom source with a partition for each half of a table."""

    def __init__(self, table):
        self.table = table
        self.schema = table.schema
        self.partition_rows = [len(table) // 2] * 2

    def read(self, partition, columns):
        return self.table.slice(partition * self.partition_rows[0], self.partition_rows[0])


def as_arrow_file(table, folder):
    with pa.ipc.new_file(folder / "a.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=7)
    return folder / "a.arrow"


def as_json_lines(table, folder):
    (folder / "a.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in table.to_pylist()))
    return folder / "a.jsonl"


SOURCES = {
    "parquet": lambda table, folder: write_randomly(np.random.default_rng(1), table, folder),
    "arrow": as_arrow_file,
    "json": as_json_lines,
    "table": lambda table, _: table,
    "pandas": lambda table, _: table.to_pandas(),
    "rows": lambda table, _: table.to_pylist(),
    "generator": lambda table, _: iter(table.to_batches(9)),
    "custom": lambda table, _: Halves(table),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_gives_arrays(kind, tmp_path, device):
    table, expected = make_example()
    dataset = Dataset(SOURCES[kind](table, tmp_path), dense=DENSE)
    types = [field.type for field in dataset.schema.values()]
    assert types == ["int64", "float64[5]", "int64[3]", "float64[2, 4]"]
    assert rows_of(Loader(dataset, 8)) == expected
    assert sorted(rows_of(Loader(dataset, 8, shuffle=True)), key=lambda row: row["id"]) == expected
    assert rows_of([dataset[[41, 3, 41]]]) == [expected[41], expected[3], expected[41]]


def test_our_decoder_takes_every_kind_of_dense_column(tmp_path):
    table, expected = make_example()
    loader = Loader(Dataset(write(tmp_path / "a.parquet", table), dense=DENSE, fill_null=0), 8)
    assert rows_of(loader) == expected
    assert not loader.stats.fallbacks


def test_dense_combines_with_the_other_arguments(tmp_path, device):
    table, expected = make_example()
    dataset = Dataset(
        write(tmp_path / "a.parquet", table, row_group_size=16),
        columns=["flat", "x"],
        targets="grid",
        rename={"vector": "x"},
        dense=["x", "flat", "grid"],
        dtypes={"x": "float32", "flat": "int8"},
        filter=pc.field("id") > 20,
        row_index="row",
    )
    assert repr(dataset.schema) == (
        "Schema(flat: int8[3], x: float32[5], grid: float64[2, 4], row: int64)"
    )
    assert dataset.targets == ("grid",)
    assert rows_of(Loader(dataset, 8)) == [
        {"flat": row["flat"], "x": row["vector"], "grid": row["grid"], "row": row["id"]}
        for row in expected[21:]
    ]
    assert Dataset(table, columns="id", targets="vector", dense=DENSE).targets == ("vector",)


def test_dense_columns_survive_views_shuffles_and_resumes(tmp_path):
    table, expected = make_example(300)
    dataset = Dataset(write(tmp_path / "a.parquet", table, row_group_size=150), dense=DENSE)
    vectors = [row["vector"] for row in expected]
    check_ranks_and_resume(dataset, vectors, "vector", shuffle=True, buffer_bytes=30_000)
    assert dataset.column("vector").tolist() == vectors
    assert dataset.column("id").tolist() == list(range(300))
    assert column_of(Loader(dataset.subset(slice(None, None, 7)), 8), "vector") == vectors[::7]
    assert list(Dataset(dataset, columns=["vector", "id"]).schema) == ["vector", "id"]
    assert rows_of(Loader(pickle.loads(pickle.dumps(dataset)), 50)) == expected


@pytest.mark.parametrize("kind", ["parquet", "generator"])
def test_dense_is_in_the_key_of_a_cache(kind, tmp_path):
    table, expected = make_example()
    path = write(tmp_path / "a.parquet", table)

    def build_cache(dense):
        source = path if kind == "parquet" else iter([table])
        return Dataset(source, dense=dense).cache(tmp_path / "cache", version="1")

    assert build_cache("vector").schema["flat"].is_list
    assert build_cache(DENSE).schema["flat"].shape == (3,)
    assert rows_of(Loader(build_cache(DENSE), 8)) == expected
    assert len(list((tmp_path / "cache").iterdir())) == 2


def test_a_dense_column_is_hashed_as_its_lists_are(tmp_path):
    table, _ = make_example()
    path = write(tmp_path / "a.parquet", table)
    step = transforms.Hash("flat", 50)
    expected = Dataset(path, columns="flat").map(step).column("flat").tolist()
    for columns in (["flat"], ["flat", "vector"]):
        dataset = Dataset(path, columns=columns, dense=DENSE).map(step)
        assert column_of(Loader(dataset, 8), "flat") == expected


def test_sparse_vectors_are_weighed_as_arrays(tmp_path):
    size = 20_000
    rows = 1000
    buffer_bytes = 8 << 20
    vectors = pa.array([sparse_vector(size, [row], [1.0]) for row in range(rows)], VECTOR)
    dataset = Dataset(write(tmp_path / "a.parquet", {"x": vectors}), dense="x")
    bytes_before = pa.total_allocated_bytes()
    peak_bytes = 0
    nonzero_indices = []
    for batch in Loader(dataset, 4, shuffle=True, buffer_bytes=buffer_bytes, device="cpu"):
        peak_bytes = max(peak_bytes, pa.total_allocated_bytes() - bytes_before)
        nonzero_indices += batch["x"].argmax(axis=1).tolist()
    assert sorted(nonzero_indices) == list(range(rows))
    batch_bytes = 4 * size * 8
    assert batch_bytes < peak_bytes < 2 * buffer_bytes  # all the rows take 160 MB


def test_a_vector_too_large_for_a_row_is_refused():
    with pytest.raises(DataError, match=r"a row takes .* column 'x'"):
        Dataset({"x": pa.array([sparse_vector(2**30, [1], [1.0])], VECTOR)}, dense="x")


GOOD_VECTOR = dense_vector([1.0, 2.0, 3.0])
# A good row, a row that does not go with it, and a pattern for the error.
BAD_ROWS = [
    (GOOD_VECTOR, dense_vector([1.0, 2.0]), "vector of size 2 where the first has 3.*filter="),
    (GOOD_VECTOR, sparse_vector(4, [0], [1.0]), "vector of size 4 where the first has 3"),
    (GOOD_VECTOR, sparse_vector(3, [3], [1.0]), "with the index 3.*rewrite"),
    (GOOD_VECTOR, sparse_vector(3, [-1], [1.0]), "with the index -1"),
    (GOOD_VECTOR, sparse_vector(3, [1, 0, 1], [1.0, 2.0, 3.0]), "same index twice"),
    (GOOD_VECTOR, sparse_vector(3, [0, 1], [1.0]), "differ in number"),
    (GOOD_VECTOR, sparse_vector(None, [0], [1.0]), "neither dense nor sparse"),
    (GOOD_VECTOR, GOOD_VECTOR | {"type": 2}, "neither dense nor sparse"),
    (GOOD_VECTOR, None, "is null.*fill_null="),
    ([1.0, 2.0], None, "is null.*fill_null="),
    ([1.0], None, "is null.*fill_null="),
    ([1.0], [], r"length 0 where its shape \[1\] needs 1.*Pad"),
    ([1, 2], [1, 2, 3], r"length 3 where its shape \[2\] needs 2"),
    ([[1.0, 2.0], [3.0, 4.0]], [[1.0], [2.0, 3.0, 4.0]], "length 1 where"),
    ([[1.0, 2.0], [3.0, 4.0]], [[1.0, 2.0, 3.0, 4.0]], "length 1 where"),
    ([[1.0, 2.0], [3.0, 4.0]], [[1.0, 2.0], None], "is null"),
]


@pytest.mark.parametrize(("good", "bad", "message"), BAD_ROWS)
def test_a_bad_row_names_its_file_and_column(good, bad, message, tmp_path, device):
    arrow_type = VECTOR if good is GOOD_VECTOR else None
    write(tmp_path / "a.parquet", {"x": pa.array([good] * 3, arrow_type)})
    write(tmp_path / "b.parquet", {"x": pa.array([good, bad, good], arrow_type)})
    for read in (lambda dataset: list(Loader(dataset, 2)), lambda dataset: dataset[4]):
        with pytest.raises(DataError, match=rf"b\.parquet: .*column 'x' .*{message}"):
            read(Dataset(tmp_path, dense="x"))


def test_lengths_that_add_up_are_not_reshaped(tmp_path, device):
    dataset = Dataset(write(tmp_path / "a.parquet", {"x": [[1, 2], [3], [4, 5, 6]]}), dense="x")
    with pytest.raises(DataError, match="length 1"):
        list(Loader(dataset, 3))


def test_counts_in_footers_show_another_length_at_once(tmp_path):
    write(tmp_path / "a.parquet", {"x": [[1, 2]]})
    write(tmp_path / "b.parquet", {"x": [[1, 2], [3]]})
    with pytest.raises(DataError, match=r"b\.parquet: column 'x' has a list of length 1"):
        Dataset(tmp_path, dense="x")


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize(
    "column",
    [
        pa.array([None, sparse_vector(2, [1], [5.0]), None, dense_vector([6.0, 7.0])], VECTOR),
        pa.array([None, [0.0, 5.0], None, [6.0, 7.0]]),
        pa.array([None, [0.0, 5.0], None, [6.0, 7.0]], pa.list_(pa.float64(), 2)),
    ],
)
def test_null_rows_need_a_fill_or_a_filter(column, in_file, tmp_path, device):
    source = write(tmp_path / "a.parquet", {"x": column}) if in_file else {"x": column}
    with pytest.raises(DataError, match="is null"):
        list(Loader(Dataset(source, dense="x"), 4))
    (batch,) = Loader(Dataset(source, dense="x", fill_null={"x": -1}, null_masks=True), 4)
    assert batch["x"].tolist() == [[-1, -1], [0, 5], [-1, -1], [6, 7]]
    assert batch["x__is_null"].tolist() == [[True, True], [False, False]] * 2
    loader = Loader(Dataset(source, dense="x", filter=pc.field("x").is_valid()), 4)
    assert column_of(loader, "x") == [[0, 5], [6, 7]]


@pytest.mark.parametrize("in_file", [False, True])
def test_the_shape_is_that_of_the_rows_that_a_filter_keeps(in_file, tmp_path, device):
    table = pa.table({"x": [[1], [2, 3], [4, 5, 6], [7, 8]]})
    source = write(tmp_path / "a.parquet", table) if in_file else table
    lengths = pc.list_value_length(pc.field("x"))
    loader = Loader(Dataset(source, dense="x", filter=lengths == 2), 4)
    assert column_of(loader, "x") == [[2, 3], [7, 8]]
    assert loader.state_dict()["rows"] == 2
    assert len(Dataset(source, dense="x", filter=lengths == 9)) == 0


def test_a_file_without_the_column_needs_a_fill(tmp_path, device):
    write(tmp_path / "a.parquet", {"id": [0]})
    write(tmp_path / "b.parquet", {"id": [1], "x": pa.array([GOOD_VECTOR], VECTOR), "y": [[1.0]]})
    with pytest.raises(DataError, match=r"a\.parquet: column 'y' is null or absent"):
        list(Loader(Dataset(tmp_path, dense=["x", "y"], fill_null={"x": 0}), 2))
    assert rows_of(Loader(Dataset(tmp_path, dense=["x", "y"], fill_null=0), 2)) == [
        {"id": 0, "x": [0, 0, 0], "y": [0]},
        {"id": 1, "x": [1, 2, 3], "y": [1]},
    ]


def test_vectors_may_be_in_structs_and_lists(tmp_path, device):
    struct_type = pa.struct({"n": pa.int64(), "v": VECTOR, "pair": pa.list_(pa.int64())})
    structs = [{"n": i, "v": sparse_vector(2, [i], [9.0]), "pair": [i, 5]} for i in (0, 1)]
    columns = {
        "s": pa.array(structs, struct_type),
        "steps": pa.array([None, [GOOD_VECTOR, None, sparse_vector(3, [], [])]], pa.list_(VECTOR)),
    }
    path = write(tmp_path / "a.parquet", columns)
    dataset = Dataset(path, dense=["s", "steps"], fill_null=7, null_masks="steps")
    (batch,) = Loader(dataset, 2)
    assert {name: column.tolist() for name, column in batch.items()} == {
        "s.n": [0, 1],
        "s.v": [[9, 0], [0, 9]],
        "s.pair": [[0, 5], [1, 5]],
        "steps": [[], [[1, 2, 3], [7, 7, 7], [0, 0, 0]]],
        "steps__is_null": [True, False],
        "steps__is_null_1": [[], [[False] * 3, [True] * 3, [False] * 3]],
    }


def test_vectors_without_dense_get_a_warning():
    table, _ = make_example()
    for options in [{}, {"columns": "vector.values"}, {"dense": "flat"}]:
        with pytest.warns(UserWarning, match=r"'vector.values' lacks its zeros.*dense=\['vector'"):
            assert Dataset(table, **options).schema["vector.values"].is_list
    # This module makes an error of the warning.
    Dataset(table, columns="id")
    Dataset(table, columns=["vector.indices", "vector.values"])
    Dataset({"other": [{"type": "a", "size": 1, "indices": [0], "values": [1.0]}]})


def test_a_column_that_cannot_be_dense_is_refused():
    table = {"n": [1], "words": [["a"]], "nothing": pa.array([None], pa.list_(pa.int8()))}
    for name, error, message in [
        ("word", ValueError, "dense: no column 'word'.*did you mean 'words'"),
        ("n", ValueError, "'n' is int64, not a list of numbers"),
        ("words", ValueError, "'words' is list<string>, not a list of numbers"),
        ("nothing", DataError, "'nothing' has no row that shows its shape"),
        ([3], TypeError, "dense takes column names"),
    ]:
        with pytest.raises(error, match=message):
            Dataset(table, dense=name)


class Array2D(pa.ExtensionType):
    """The extension type that `datasets` registers."""

    def __init__(self, arguments):
        self.arguments = arguments
        super().__init__(pa.list_(pa.list_(pa.float32())), ARRAY_2D)

    def __hash__(self):
        return hash(self.arguments)

    def __arrow_ext_serialize__(self):
        return self.arguments

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type, serialized):
        return cls(serialized)


@pytest.fixture(params=["plain", "registered"])
def make_array_2d_table(request):
    """A function that makes a table whose column `a` has a declared shape."""

    def make_table(shape, rows):
        arguments = json.dumps([shape, "float32"])
        metadata = {"ARROW:extension:name": ARRAY_2D, "ARROW:extension:metadata": arguments}
        field = pa.field("a", pa.list_(pa.list_(pa.float32())), metadata=metadata)
        return pa.table({"a": rows}, pa.schema([field]))

    if request.param == "registered":
        pa.register_extension_type(Array2D(b""))
        request.addfinalizer(lambda: pa.unregister_extension_type(ARRAY_2D))
    return make_table


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_hugging_face_arrays_get_their_declared_shape(make_array_2d_table, suffix, tmp_path):
    def write_and_open(shape, rows):
        if suffix == "arrow":
            return Dataset(as_arrow_file(make_array_2d_table(shape, rows), tmp_path), dense="a")
        pq.write_table(make_array_2d_table(shape, rows), tmp_path / "a.parquet")
        return Dataset(tmp_path / "a.parquet", dense="a")

    rows = np.arange(24).reshape(4, 2, 3).tolist()
    for shape in ([2, 3], [None, 3]):
        dataset = write_and_open(shape, rows)
        assert dataset.schema["a"].type == "float32[2, 3]"
        assert column_of(Loader(dataset, 3), "a") == rows
    assert write_and_open([2, 3], []).schema["a"].shape == (2, 3)
    with pytest.raises(DataError, match=r"length 2 where its shape \[3, 2\] needs 3"):
        list(Loader(write_and_open([3, 2], rows), 3))


def test_lists_on_a_gpu_can_be_made_dense(gpu):
    def make_lists(offsets):
        return {"x": Ragged(gpu.arange(6), gpu.asarray(offsets))}

    dataset = Dataset(make_lists([0, 2, 4, 6]), dense="x", dtypes={"x": "float32"})
    assert dataset.schema["x"].type == "float32[2]"
    assert column_of(Loader(dataset, 2), "x") == [[0, 1], [2, 3], [4, 5]]
    with pytest.raises(DataError, match="length 1"):
        list(Loader(Dataset(make_lists([0, 2, 3, 6]), dense="x"), 2))
