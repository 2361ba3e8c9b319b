"""These tests compare transforms with plain Python, in `map` and among a loader's `transforms`."""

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
def test_pad_gives_padded_lists_with_their_masks_and_lengths(load, options):
    fixed_length = options.get("length")
    max_length = fixed_length or options.get("max_length")
    value = options.get("value", 0)

    def truncate(row):
        if max_length is None:
            return row
        return row[-max_length:] if options.get("keep") == "last" else row[:max_length]

    def pad(row, width, value):
        padding = [value] * (width - len(row))
        return padding + row if options.get("side") == "left" else row + padding

    for batch in load([Pad(["x", "w"], lengths=True, mask=True, **options)]):
        kept = [truncate(LISTS[i]) for i in batch["id"].tolist()]
        kept_halves = [truncate(COLUMNS["w"][i]) for i in batch["id"].tolist()]
        lengths = [len(row) for row in kept]
        width = fixed_length or max(lengths)
        masks = [pad([True] * length, width, False) for length in lengths]
        assert batch["x"].tolist() == [pad(row, width, value) for row in kept]
        assert batch["w"].tolist() == [pad(row, width, value) for row in kept_halves]
        assert batch["x__mask"].tolist() == masks
        assert batch["x__lengths"].tolist() == lengths


def test_truncate_and_shift_give_inputs_and_next_items(load):
    rows = by_id(load([Truncate(["x", "w"], 5, keep="last"), Shift(["x", "w"])]))
    assert [row["x"] for row in rows] == [items[-5:][:-1] for items in LISTS]
    assert [row["x__next"] for row in rows] == [items[-5:][1:] for items in LISTS]
    assert [row["w"] for row in rows] == [items[-5:][:-1] for items in COLUMNS["w"]]


def test_truncate_takes_any_list():
    columns = {"t": [["a", "b", None], []], "n": [[[1], [], [2, 3]], [[4]]]}
    found = Dataset(columns).map(Truncate(["t", "n"], 2, keep="last"))[:]
    assert loaded_columns([found]) == {"t": [["b", None], []], "n": [[[], [2, 3]], [[4]]]}


@pytest.mark.parametrize("framework", ["torch", "tensorflow", "jax"])
def test_frameworks_get_the_targets_and_padding_that_transforms_make(framework):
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
    assert [row["x"] for row in rows] == [[known["x"][item] for item in items] for items in LISTS]
    assert [row["t"] for row in rows] == known["t"].tolist() * 4


def test_hash_is_even_and_pinned():
    counts = np.bincount(Hash("x", 64)({"x": np.arange(64_000) * 64})["x"])
    assert len(counts) == 64
    assert 880 < counts.min() < counts.max() < 1120
    code = """
        from gpuloader.transforms import Hash
        ids = Hash(["i", "t"], 1000)({"i": [0, -1], "t": ["", "é"]})
        print(ids["i"].tolist(), ids["t"].tolist())
    """
    assert run_script(code, PYTHONHASHSEED="5").stdout == "[183, 239] [69, 397]\n"


@pytest.mark.parametrize("log1p", [False, True])
def test_normalize_gives_standard_scores(load, log1p):
    columns = {
        **COLUMNS,
        "n": [None if i % 9 == 0 else 1e9 + i * i for i in range(200)],
        "same": [3] * 200,
    }
    fitted = Normalize.fit(columns, ["n", "x", "same"], log1p=log1p)
    stored = json.loads(json.dumps(fitted.statistics))
    rows = by_id(load([Normalize(stored, log1p=log1p)], columns))
    scale = math.log1p if log1p else float

    def assert_standard_scores(found, given):
        numbers = [scale(x) for x in given if x is not None]
        mean = statistics.fmean(numbers)
        deviation = statistics.pstdev(numbers)
        expected = [math.nan if x is None else (scale(x) - mean) / deviation for x in given]
        assert found == pytest.approx(expected, abs=1e-5, nan_ok=True)

    assert_standard_scores([row["n"] for row in rows], columns["n"])
    found_items = [item for row in rows for item in row["x"]]
    assert_standard_scores(found_items, [item for items in LISTS for item in items])
    assert max(abs(row["same"]) for row in rows) < 1e-12


def test_statistics_merge_across_row_groups(tmp_path):
    values = np.random.default_rng(0).normal(1e9, 2, (500, 2)) + np.arange(500)[:, None]
    vectors = pa.FixedSizeListArray.from_arrays(values.ravel(), 2)
    path = write(tmp_path / "x.parquet", {"v": vectors}, row_group_size=41)
    mean, deviation = Normalize.fit(path, "v").statistics["v"]
    assert mean == pytest.approx(values.mean(0), rel=1e-12)
    assert deviation == pytest.approx(values.std(0), rel=1e-7)


@pytest.mark.parametrize("count", [1, 3, 13, 70])
def test_stack_makes_a_vector_of_scalar_columns(load, count):
    integers = {f"c{factor}": np.arange(200, dtype="i4") * factor for factor in range(count)}
    columns = {"id": COLUMNS["id"], **integers, "f": [0.5] * 200, "g": range(200)}
    steps = [Stack(integers, "ids"), Stack(["f", "g"], "dense", dtype="float32")]
    expected = [
        {"id": i, "ids": [i * factor for factor in range(count)], "dense": [0.5, i]}
        for i in range(200)
    ]
    assert by_id(load(steps, columns)) == expected


@pytest.mark.parametrize(("unknown", "unknown_vector"), [("zeros", [0, 0]), (3, [7, 8])])
def test_embeddings_are_looked_up_by_id(load, tmp_path, unknown, unknown_vector):
    table = np.arange(80, dtype="f4").reshape(40, 2) + 1
    ids = list(range(45, 5, -1))
    np.save(tmp_path / "table.npy", table)
    lookup = Embeddings("x", tmp_path / "table.npy", ids=ids, unknown=unknown)
    assert len(pickle.dumps(lookup)) < 1500
    vectors = dict(zip(ids, table.tolist(), strict=True))
    found = [row["x__embedding"] for row in by_id(load([lookup]))]
    assert found == [[vectors.get(item, unknown_vector) for item in items] for items in LISTS]


def test_embeddings_follow_padding():
    steps = [Pad("x", 2, side="left"), Embeddings("x", [[5.0], [6.0]])]
    batch = Loader({"x": [[0], [1, 0]]}, 2, transforms=steps).peek()
    assert batch["x__embedding"].tolist() == [[[0], [5]], [[6], [5]]]


def test_tokenize_takes_a_tokenizer_or_its_file(tmp_path):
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
        unpickled = pickle.loads(pickle.dumps(step))
        cached = dataset.map(unpickled).cache(tmp_path)
        assert column_of(Loader(cached, 2), "t") == expected
    assert cached.schema["t"].cardinality == 4
    assert tokenizer.padding is not None  # the user's tokenizer was not changed


def test_a_function_sees_many_batches_and_may_write_to_them(load):
    sizes = []

    def double(table):
        sizes.append(table.num_rows)
        table["x"].values[:] *= 2
        return {**table, "alias": table["id"]}

    batches = load([double])
    assert [row["x"] for row in by_id(batches)] == [[2 * x for x in items] for items in LISTS]
    assert len(sizes) < len(batches)
    # Two columns that the function made of one array do not share memory.
    batches[0]["alias"][:] = -1
    assert min(batches[0]["id"].tolist()) >= 0


def with_negatives(table, rng):
    return {**table, "negatives": rng.integers(1 << 40, size=(table.num_rows, 2))}


@pytest.mark.parametrize("shuffle", [False, True, "global"])
@pytest.mark.parametrize("in_map", [False, True])
def test_random_transforms_resume_exactly(device, shuffle, in_map):
    dataset = Dataset(COLUMNS)
    settings = {"shuffle": shuffle, "buffer_bytes": 200_000}
    if in_map:
        dataset = dataset.map(with_negatives)
    else:
        settings["transforms"] = with_negatives
    check_ranks_and_resume(dataset, COLUMNS["id"], batch_size=3, **settings)

    def draws(**options):
        """Return every number that is drawn in two epochs."""
        loader = Loader(dataset, 7, **settings, **options)
        pairs = column_of(loader, "negatives") + column_of(loader, "negatives")
        return [number for pair in pairs for number in pair]

    assert draws(threads=1) == draws(threads=3, device="cpu")
    # No number comes twice, in any epoch, seed or rank.
    all_draws = draws(seed=1) + draws(rank=0, world_size=2) + draws(rank=1, world_size=2)
    assert len(set(all_draws)) == len(all_draws) == 1600


def halve(table):
    return {"id": table["id"][::2]}


def fail_late(table):
    """Raise an error at a row that is not among the first, on which a function is tried out."""
    if 150 in table["id"].tolist():
        raise ZeroDivisionError("division by zero")
    return {"id": table["id"] + 1}


def change_type(table):
    """Return integers at first, and floats for a later row."""
    factor = 0.5 if 150 in table["id"].tolist() else 1
    return {"id": table["id"] * factor}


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
        if in_map:
            list(Loader(dataset.map(make()), 9))
        else:
            list(Loader(dataset, 9, transforms=make()))
