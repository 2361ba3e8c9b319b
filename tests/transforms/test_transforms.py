"""Each transform against plain Python, in `map` and among a loader's `transforms`."""

import json
import math
import pickle
import statistics

import numpy as np
import pyarrow as pa
import pytest

from gpuloader import DataError, Dataset, Loader, Ragged
from gpuloader.transforms import Embeddings, Hash, Normalize, Pad, Shift, Stack, Tokenize, Truncate
from tests.helpers import check_ranks_and_resume, column_of, run_script, write
from tests.oracle import loaded_columns
from tests.transforms.data import COLUMNS, LISTS, by_id


@pytest.mark.parametrize(
    "options",
    [
        {"length": 3, "keep": "last", "side": "left"},
        {"length": 12, "value": -1},
        {"max_length": 7, "side": "left", "value": 9},
        {},
    ],
)
def test_pad(load, options):
    cap = options.get("length") or options.get("max_length") or 99
    for batch in load([Pad(["x", "w"], lengths=True, mask=True, **options)]):
        whole = [LISTS[i] for i in batch["id"].tolist()]
        kept = [row[-cap:] if options.get("keep") else row[:cap] for row in whole]
        width = options.get("length") or max(map(len, kept))

        def padded(row, value, width=width):
            padding = [value] * (width - len(row))
            return padding + row if options.get("side") else row + padding

        value = options.get("value", 0)
        assert batch["x"].tolist() == [padded(row, value) for row in kept]
        assert batch["w"].tolist() == [padded([v / 2 for v in row], value) for row in kept]
        assert batch["x__mask"].tolist() == [padded([True] * len(row), False) for row in kept]
        assert batch["x__lengths"].tolist() == list(map(len, kept))


def test_truncate_and_shift(load):
    rows = by_id(load([Truncate(["x", "w"], 5, keep="last"), Shift(["x", "w"])]))
    assert [row["x"] for row in rows] == [items[-5:][:-1] for items in LISTS]
    assert [row["x__next"] for row in rows] == [items[-5:][1:] for items in LISTS]
    assert [row["w"] for row in rows] == [items[-5:][:-1] for items in COLUMNS["w"]]


def test_truncate_takes_any_list():
    columns = {"t": [["a", "b", None], []], "n": [[[1], [], [2, 3]], [[4]]]}
    found = Dataset(columns).map(Truncate(["t", "n"], 2, keep="last"))[:]
    assert loaded_columns([found]) == {"t": [["b", None], []], "n": [[[], [2, 3]], [[4]]]}


@pytest.mark.parametrize("framework", ["torch", "tensorflow", "jax"])
def test_frameworks_get_made_targets_and_padding(framework):
    loader_class = pytest.importorskip(f"gpuloader.{framework}").Loader
    dataset = Dataset({"x": [[1, 2, 3], [4, 5]], "a": [1, 2], "b": [3, 4]}, targets="x__next")
    steps = [Stack(["a", "b"], "ab"), Shift("x"), Pad(["x", "x__next"], side="left")]
    features, target = loader_class(dataset, 2, transforms=steps).peek()
    assert np.asarray(features["x"]).tolist() == [[1, 2], [0, 4]]
    assert np.asarray(features["ab"]).tolist() == [[1, 3], [2, 4]]
    assert np.asarray(target).tolist() == [[2, 3], [0, 5]]
    with pytest.raises(ValueError, match="x__next"):
        loader_class(dataset, 2)


def test_hash_is_the_same_on_every_device(load):
    columns = {**COLUMNS, "t": [f"w{i % 50}" for i in range(200)]}
    transform = Hash(["x", "t"], 1000, first_id=1)
    rows = by_id(load([transform], columns))
    known = transform({"x": np.arange(50, dtype="i1"), "t": columns["t"][:50]})
    assert [row["x"] for row in rows] == [[known["x"][v] for v in items] for items in LISTS]
    assert [row["t"] for row in rows] == known["t"].tolist() * 4


def test_hash_is_even_and_pinned():
    counts = np.bincount(Hash("x", 64)({"x": np.arange(64_000) * 64})["x"])
    assert len(counts) == 64 and 880 < counts.min() < counts.max() < 1120
    code = """
        from gpuloader.transforms import Hash
        ids = Hash(["i", "t"], 1000)({"i": [0, -1], "t": ["", "é"]})
        print(ids["i"].tolist(), ids["t"].tolist())
    """
    assert run_script(code, PYTHONHASHSEED="5").stdout == "[183, 239] [69, 397]\n"


@pytest.mark.parametrize("log1p", [False, True])
def test_normalize(load, log1p):
    columns = {**COLUMNS, "n": [None if i % 9 == 0 else 1e9 + i * i for i in range(200)]}
    columns["same"] = [3] * 200
    fitted = Normalize.fit(columns, ["n", "x", "same"], log1p=log1p)
    stored = json.loads(json.dumps(fitted.statistics))
    rows, scale = (
        by_id(load([Normalize(stored, log1p=log1p)], columns)),
        math.log1p if log1p else float,
    )
    for found, given in [
        ([row["n"] for row in rows], columns["n"]),
        ([v for row in rows for v in row["x"]], [v for row in LISTS for v in row]),
    ]:
        numbers = [scale(v) for v in given if v is not None]
        mean, deviation = statistics.fmean(numbers), statistics.pstdev(numbers)
        expected = [math.nan if v is None else (scale(v) - mean) / deviation for v in given]
        assert found == pytest.approx(expected, abs=1e-5, nan_ok=True)
    assert max(abs(row["same"]) for row in rows) < 1e-12


def test_statistics_merge_across_row_groups(tmp_path):
    values = np.random.default_rng(0).normal(1e9, 2, (500, 2)) + np.arange(500)[:, None]
    vectors = pa.FixedSizeListArray.from_arrays(values.ravel(), 2)
    path = write(tmp_path / "x.parquet", {"v": vectors}, row_group_size=41)
    mean, deviation = Normalize.fit(path, "v").statistics["v"]
    assert mean == pytest.approx(values.mean(0), rel=1e-12)
    assert deviation == pytest.approx(values.std(0), rel=1e-7)


@pytest.mark.parametrize("count", [1, 3, 13, 70])
def test_stack(load, count):
    ints = {f"c{k}": np.arange(200, dtype="i4") * k for k in range(count)}
    steps = [Stack(ints, "ids"), Stack(["f", "g"], "dense", dtype="float32")]
    rows = by_id(load(steps, {"id": COLUMNS["id"], **ints, "f": [0.5] * 200, "g": range(200)}))
    assert rows == [
        {"id": i, "ids": [i * k for k in range(count)], "dense": [0.5, i]} for i in range(200)
    ]


@pytest.mark.parametrize("unknown", ["zeros", 3])
def test_embeddings(load, tmp_path, unknown):
    table, ids = np.arange(80, dtype="f4").reshape(40, 2) + 1, list(range(45, 5, -1))
    np.save(tmp_path / "table.npy", table)
    lookup = Embeddings("x", tmp_path / "table.npy", ids=ids, unknown=unknown)
    assert len(pickle.dumps(lookup)) < 1500
    known, other = dict(zip(ids, table.tolist(), strict=True)), [7, 8] if unknown == 3 else [0, 0]
    found = [row["x__embedding"] for row in by_id(load([lookup]))]
    assert found == [[known.get(v, other) for v in items] for items in LISTS]


def test_embeddings_follow_padding():
    steps = [Pad("x", 2, side="left"), Embeddings("x", [[5.0], [6.0]])]
    batch = Loader({"x": [[0], [1, 0]]}, 2, transforms=steps).peek()
    assert batch["x__embedding"].tolist() == [[[0], [5]], [[6], [5]]]


def test_tokenize(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    settings = {
        "version": "1.0",
        "added_tokens": [],
        "model": {
            "type": "WordLevel",
            "vocab": {"?": 0, "<s>": 1, "a": 2, "b": 3},
            "unk_token": "?",
        },
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "cls": ["<s>", 1], "sep": ["<s>", 1]},
        "padding": {
            "strategy": {"Fixed": 9},
            "direction": "Right",
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "?",
        },
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(settings))
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(settings))
    compiled = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    dataset = Dataset({"t": ["a b z a", None, "b"]})
    for step, expected in [
        (Tokenize("t", tokenizer), [[1, 2, 3, 0, 2, 1], [1, 1], [1, 3, 1]]),
        (Tokenize("t", compiled, special_tokens=False), [[2, 3, 0, 2], [], [3]]),
        (Tokenize("t", tmp_path / "tokenizer.json", max_length=3), [[1, 2, 1], [1, 1], [1, 3, 1]]),
    ]:
        cached = dataset.map(pickle.loads(pickle.dumps(step))).cache(tmp_path)
        assert column_of(Loader(cached, 2), "t") == expected
    assert cached.schema["t"].cardinality == 4 and tokenizer.padding is not None


def test_a_function_sees_many_batches_and_may_write_to_them(load):
    sizes = []

    def double(table):
        sizes.append(table.num_rows)
        table["x"].values[:] *= 2
        return {**table, "alias": table["id"]}

    batches = load([double])
    assert [row["x"] for row in by_id(batches)] == [[2 * v for v in row] for row in LISTS]
    assert len(sizes) < len(batches)
    batches[0]["alias"][:] = -1
    assert min(batches[0]["id"].tolist()) >= 0


def with_negatives(table, rng):
    return {**table, "negatives": rng.integers(1 << 40, size=(table.num_rows, 2))}


@pytest.mark.parametrize("shuffle", [False, True, "global"])
@pytest.mark.parametrize("in_map", [False, True])
def test_random_transforms_resume_exactly(device, shuffle, in_map):
    dataset, settings = Dataset(COLUMNS), {"shuffle": shuffle, "buffer_bytes": 200_000}
    if in_map:
        dataset = dataset.map(with_negatives)
    else:
        settings["transforms"] = with_negatives
    check_ranks_and_resume(dataset, COLUMNS["id"], batch_size=3, **settings)

    def draws(**more):
        loader = Loader(dataset, 7, **settings, **more)
        return [v for _ in range(2) for pair in column_of(loader, "negatives") for v in pair]

    assert draws(threads=1) == draws(threads=3, device="cpu")
    every = draws(seed=1) + draws(rank=0, world_size=2) + draws(rank=1, world_size=2)
    assert len(set(every)) == len(every) == 1600


def halve(table):
    return {"id": table["id"][::2]}


def fail_late(table):
    return {"id": table["id"] + 1 // (150 not in table["id"].tolist())}


def change_type(table):
    return {"id": table["id"] * (0.5 if 150 in table["id"].tolist() else 1)}


@pytest.mark.parametrize("in_map", [False, True])
@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: halve, ValueError, "halve.*must keep their count"),
        (lambda: fail_late, ZeroDivisionError, "fail_late"),
        (lambda: change_type, ValueError, "change_type.*'id' was int64 at first"),
        (lambda: lambda table: None, TypeError, "<lambda>.*must return"),
        (lambda: Pad, TypeError, "a transform is a function"),
        (lambda: Pad("id"), ValueError, "'id' is int64, not a list"),
        (lambda: Pad("y"), ValueError, "'y'"),
        (lambda: Pad("x", value=0.5), ValueError, "can hold 0.5"),
        (lambda: Pad("x", 3, max_length=4), ValueError, "not both"),
        (lambda: Pad("x", side="top"), ValueError, "'right' or 'left'"),
        (lambda: Shift(["x", "ones"]), DataError, "'ones' is not as long as 'x'"),
        (lambda: Hash("w", 5), ValueError, "integers or text"),
        (lambda: Stack(["id", "f"], "s"), ValueError, "pass dtype="),
        (lambda: Stack(["id"], "s", dtype="int8"), DataError, "'id'"),
        (lambda: Stack(["id"], "x"), ValueError, "would make 'x'"),
        (lambda: Embeddings("id", np.ones((150, 2))), DataError, "'id' holds 150"),
        (lambda: Embeddings("id", np.ones((2, 2)), ids=[1, 1]), DataError, "more than once"),
        (lambda: Normalize({"f": (0, 1)}, log1p=True), DataError, "no log1p"),
    ],
)
def test_errors_name_the_transform_or_the_column(make, error, message, in_map):
    dataset = Dataset({**COLUMNS, "ones": Ragged([1] * 200, range(201)), "f": [-1.0] * 200})
    with pytest.raises(error, match=message):
        list(Loader(dataset.map(make()), 9) if in_map else Loader(dataset, 9, transforms=make()))
