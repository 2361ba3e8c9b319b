"""`dense=`: Spark ML vectors, Hugging Face's arrays and equally long lists."""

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
ARRAY_2D = "datasets.features.features.Array2DExtensionType"


def dense(values):
    return {"type": 1, "size": None, "indices": None, "values": values}


def sparse(size, indices, values):
    return {"type": 0, "size": size, "indices": indices, "values": values}


def as_spark_writes(row):
    indices = [index for index, value in enumerate(row) if value]
    if 2 * len(indices) > len(row):
        return dense(row)
    return sparse(len(row), indices, [row[index] for index in indices])


def example(rows=60, seed=0):
    """A table, and the rows that it stands for."""
    rng = np.random.default_rng(seed)
    matrix = rng.integers(1, 9, (rows, 5)) * (rng.random((rows, 5)) < rng.random((rows, 1)))
    plain = {
        "id": list(range(rows)),
        "vector": (matrix / 2).tolist(),
        "flat": rng.integers(0, 99, (rows, 3)).tolist(),
        "grid": (rng.integers(0, 99, (rows, 2, 4)) / 4).tolist(),
    }
    vectors = pa.array(map(as_spark_writes, plain["vector"]), VECTOR)
    return pa.table(plain | {"vector": vectors}), pa.table(plain).to_pylist()


DENSE = ["vector", "flat", "grid"]


class Halves(Source):
    def __init__(self, table):
        self.table, self.schema, self.partition_rows = table, table.schema, [len(table) // 2] * 2

    def read(self, partition, columns):
        return self.table.slice(partition * self.partition_rows[0], self.partition_rows[0])


def as_arrow_file(table, folder):
    with pa.ipc.new_file(folder / "a.arrow", table.schema) as writer:
        writer.write_table(table, 7)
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
    table, expected = example()
    data = Dataset(SOURCES[kind](table, tmp_path), dense=DENSE)
    types = [field.type for field in data.schema.values()]
    assert types == ["int64", "float64[5]", "int64[3]", "float64[2, 4]"]
    assert rows_of(Loader(data, 8)) == expected
    assert sorted(rows_of(Loader(data, 8, shuffle=True)), key=lambda row: row["id"]) == expected
    assert rows_of([data[[41, 3, 41]]]) == [expected[41], expected[3], expected[41]]


def test_our_decoder_takes_them_all(tmp_path):
    table, expected = example()
    loader = Loader(Dataset(write(tmp_path / "a.parquet", table), dense=DENSE, fill_null=0), 8)
    assert rows_of(loader) == expected
    assert not loader.stats.fallbacks


def test_with_the_other_arguments(tmp_path, device):
    table, expected = example()
    data = Dataset(
        write(tmp_path / "a.parquet", table, row_group_size=16),
        columns=["flat", "x"],
        targets="grid",
        rename={"vector": "x"},
        dense=["x", "flat", "grid"],
        dtypes={"x": "float32", "flat": "int8"},
        filter=pc.field("id") > 20,
        row_index="row",
    )
    assert repr(data.schema) == (
        "Schema(flat: int8[3], x: float32[5], grid: float64[2, 4], row: int64)"
    )
    assert data.targets == ("grid",)
    assert rows_of(Loader(data, 8)) == [
        {"flat": row["flat"], "x": row["vector"], "grid": row["grid"], "row": row["id"]}
        for row in expected[21:]
    ]
    assert Dataset(table, columns="id", targets="vector", dense=DENSE).targets == ("vector",)


def test_views_shuffles_and_resumes(tmp_path):
    table, expected = example(300)
    data = Dataset(write(tmp_path / "a.parquet", table, row_group_size=150), dense=DENSE)
    vectors = [row["vector"] for row in expected]
    check_ranks_and_resume(data, vectors, "vector", shuffle=True, buffer_bytes=30_000)
    assert data.column("vector").tolist() == vectors
    assert data.column("id").tolist() == list(range(300))
    assert column_of(Loader(data.subset(slice(None, None, 7)), 8), "vector") == vectors[::7]
    assert list(Dataset(data, columns=["vector", "id"]).schema) == ["vector", "id"]
    assert rows_of(Loader(pickle.loads(pickle.dumps(data)), 50)) == expected


@pytest.mark.parametrize("kind", ["parquet", "generator"])
def test_it_is_in_the_key_of_a_cache(kind, tmp_path):
    table, expected = example()

    path = write(tmp_path / "a.parquet", table)

    def cached(dense):
        source = path if kind == "parquet" else iter([table])
        return Dataset(source, dense=dense).cache(tmp_path / "cache", version="1")

    assert cached("vector").schema["flat"].is_list
    assert cached(DENSE).schema["flat"].shape == (3,)
    assert rows_of(Loader(cached(DENSE), 8)) == expected
    assert len(list((tmp_path / "cache").iterdir())) == 2


def test_ids_of_a_dense_column(tmp_path):
    path, step = write(tmp_path / "a.parquet", example()[0]), transforms.Hash("flat", 50)
    expected = Dataset(path, columns="flat").map(step).column("flat").tolist()
    for columns in (["flat"], ["flat", "vector"]):
        data = Dataset(path, columns=columns, dense=DENSE).map(step)
        assert column_of(Loader(data, 8), "flat") == expected


def test_sparse_vectors_are_weighed_as_arrays(tmp_path):
    size, rows, buffer_bytes = 20_000, 1000, 8 << 20
    vectors = pa.array([sparse(size, [row], [1.0]) for row in range(rows)], VECTOR)
    data = Dataset(write(tmp_path / "a.parquet", {"x": vectors}), dense="x")
    before, most, ones = pa.total_allocated_bytes(), 0, []
    for batch in Loader(data, 4, shuffle=True, buffer_bytes=buffer_bytes, device="cpu"):
        most = max(most, pa.total_allocated_bytes() - before)
        ones += batch["x"].argmax(axis=1).tolist()
    assert sorted(ones) == list(range(rows))
    assert 4 * 8 * size < most < 2 * buffer_bytes  # all the rows take 160 MB


def test_a_vector_too_large_for_a_row_is_refused():
    with pytest.raises(DataError, match=r"a row takes .* column 'x'"):
        Dataset({"x": pa.array([sparse(2**30, [1], [1.0])], VECTOR)}, dense="x")


GOOD = dense([1.0, 2.0, 3.0])
BAD_ROWS = [
    (GOOD, dense([1.0, 2.0]), "vector of size 2 where the first has 3.*filter="),
    (GOOD, sparse(4, [0], [1.0]), "vector of size 4 where the first has 3"),
    (GOOD, sparse(3, [3], [1.0]), "with the index 3.*rewrite"),
    (GOOD, sparse(3, [-1], [1.0]), "with the index -1"),
    (GOOD, sparse(3, [1, 0, 1], [1.0, 2.0, 3.0]), "same index twice"),
    (GOOD, sparse(3, [0, 1], [1.0]), "differ in number"),
    (GOOD, sparse(None, [0], [1.0]), "neither dense nor sparse"),
    (GOOD, GOOD | {"type": 2}, "neither dense nor sparse"),
    (GOOD, None, "is null.*fill_null="),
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
    kind = VECTOR if good is GOOD else None
    write(tmp_path / "a.parquet", {"x": pa.array([good] * 3, kind)})
    write(tmp_path / "b.parquet", {"x": pa.array([good, bad, good], kind)})
    for read in (lambda data: list(Loader(data, 2)), lambda data: data[4]):
        with pytest.raises(DataError, match=rf"b\.parquet: .*column 'x' .*{message}"):
            read(Dataset(tmp_path, dense="x"))


def test_lengths_that_add_up_are_not_reshaped(tmp_path, device):
    data = Dataset(write(tmp_path / "a.parquet", {"x": [[1, 2], [3], [4, 5, 6]]}), dense="x")
    with pytest.raises(DataError, match="length 1"):
        list(Loader(data, 3))


def test_counts_in_footers_show_another_length_at_once(tmp_path):
    write(tmp_path / "a.parquet", {"x": [[1, 2]]})
    write(tmp_path / "b.parquet", {"x": [[1, 2], [3]]})
    with pytest.raises(DataError, match=r"b\.parquet: column 'x' has a list of length 1"):
        Dataset(tmp_path, dense="x")


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize(
    "column",
    [
        pa.array([None, sparse(2, [1], [5.0]), None, dense([6.0, 7.0])], VECTOR),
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


def test_a_file_without_the_column(tmp_path, device):
    write(tmp_path / "a.parquet", {"id": [0]})
    write(tmp_path / "b.parquet", {"id": [1], "x": pa.array([GOOD], VECTOR), "y": [[1.0]]})
    with pytest.raises(DataError, match=r"a\.parquet: column 'y' is null or absent"):
        list(Loader(Dataset(tmp_path, dense=["x", "y"], fill_null={"x": 0}), 2))
    assert rows_of(Loader(Dataset(tmp_path, dense=["x", "y"], fill_null=0), 2)) == [
        {"id": 0, "x": [0, 0, 0], "y": [0]},
        {"id": 1, "x": [1, 2, 3], "y": [1]},
    ]


def test_vectors_in_structs_and_lists(tmp_path, device):
    kind = pa.struct({"n": pa.int64(), "v": VECTOR, "pair": pa.list_(pa.int64())})
    columns = {
        "s": pa.array([{"n": n, "v": sparse(2, [n], [9.0]), "pair": [n, 5]} for n in (0, 1)], kind),
        "steps": pa.array([None, [GOOD, None, sparse(3, [], [])]], pa.list_(VECTOR)),
    }
    path = write(tmp_path / "a.parquet", columns)
    data = Dataset(path, dense=["s", "steps"], fill_null=7, null_masks="steps")
    (batch,) = Loader(data, 2)
    assert {name: column.tolist() for name, column in batch.items()} == {
        "s.n": [0, 1],
        "s.v": [[9, 0], [0, 9]],
        "s.pair": [[0, 5], [1, 5]],
        "steps": [[], [[1, 2, 3], [7, 7, 7], [0, 0, 0]]],
        "steps__is_null": [True, False],
        "steps__is_null_1": [[], [[False] * 3, [True] * 3, [False] * 3]],
    }


def test_vectors_without_dense_get_a_warning():
    table = example()[0]
    for options in [{}, {"columns": "vector.values"}, {"dense": "flat"}]:
        with pytest.warns(UserWarning, match=r"'vector.values' lacks its zeros.*dense=\['vector'"):
            assert Dataset(table, **options).schema["vector.values"].is_list
    # This module makes an error of the warning.
    Dataset(table, columns="id")
    Dataset(table, columns=["vector.indices", "vector.values"])
    Dataset({"other": [{"type": "a", "size": 1, "indices": [0], "values": [1.0]}]})


def test_mistakes():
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
    """As `datasets` registers it."""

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
def array_2d(request):
    """Makes a table whose `a` has a declared shape."""

    def table_of(shape, rows):
        arguments = json.dumps([shape, "float32"])
        note = {"ARROW:extension:name": ARRAY_2D, "ARROW:extension:metadata": arguments}
        field = pa.field("a", pa.list_(pa.list_(pa.float32())), metadata=note)
        return pa.table({"a": rows}, pa.schema([field]))

    if request.param == "registered":
        pa.register_extension_type(Array2D(b""))
        request.addfinalizer(lambda: pa.unregister_extension_type(ARRAY_2D))
    return table_of


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_hugging_face_arrays(array_2d, suffix, tmp_path):
    def opened(shape, rows):
        if suffix == "arrow":
            return Dataset(as_arrow_file(array_2d(shape, rows), tmp_path), dense="a")
        pq.write_table(array_2d(shape, rows), tmp_path / "a.parquet")
        return Dataset(tmp_path / "a.parquet", dense="a")

    rows = np.arange(24).reshape(4, 2, 3).tolist()
    for shape in ([2, 3], [None, 3]):
        data = opened(shape, rows)
        assert data.schema["a"].type == "float32[2, 3]"
        assert column_of(Loader(data, 3), "a") == rows
    assert opened([2, 3], []).schema["a"].shape == (2, 3)
    with pytest.raises(DataError, match=r"length 2 where its shape \[3, 2\] needs 3"):
        list(Loader(opened([3, 2], rows), 3))


def test_lists_on_a_gpu(gpu):
    def lists(offsets):
        return {"x": Ragged(gpu.arange(6), gpu.asarray(offsets))}

    data = Dataset(lists([0, 2, 4, 6]), dense="x", dtypes={"x": "float32"})
    assert data.schema["x"].type == "float32[2]"
    assert column_of(Loader(data, 2), "x") == [[0, 1], [2, 3], [4, 5]]
    with pytest.raises(DataError, match="length 1"):
        list(Loader(Dataset(lists([0, 2, 3, 6]), dense="x"), 2))
