"""What earlier releases stored still opens. The files in `stored/` are never rewritten."""

import hashlib
import itertools
import json
import os
import shutil

import fsspec
import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from gpuloader import DataError, Dataset, Loader, mix
from gpuloader.transforms import (
    Embeddings,
    Hash,
    Normalize,
    Pad,
    Shift,
    Stack,
    Truncate,
    Vocabulary,
)
from tests.helpers import ROOT, Counting, column_of
from tests.oracle import loaded_columns

STORED = ROOT / "tests" / "stored"
ROWS = STORED / "rows.parquet"  # 60 rows in 10 row groups: `id`, `items`, `word` and `score`
SHUFFLED = {"shuffle": True, "seed": 5, "buffer_bytes": 9000}

# Each function returns a dataset, and the settings of its loader.
RUNS = {
    "in order": lambda: (Dataset(ROWS), {}),
    "shuffled": lambda: (Dataset(ROWS), SHUFFLED),
    "local": lambda: (Dataset(ROWS), SHUFFLED | {"shuffle": "local"}),
    "bucketed": lambda: (Dataset(ROWS), SHUFFLED | {"bucket_by": "items", "bucket_batches": 2}),
    "options": lambda: (
        Dataset(ROWS, fill_null=0, null_masks="score", dtypes={"id": "i2"}, row_index="row"),
        SHUFFLED,
    ),
    "filtered": lambda: (Dataset(ROWS, filter=pc.field("word") != "b"), SHUFFLED),
    "table": lambda: (Dataset(pq.read_table(ROWS)), SHUFFLED),
    "csv": lambda: (Dataset(STORED / "rows.csv"), SHUFFLED),
    "json lines": lambda: (Dataset(STORED / "rows.jsonl"), SHUFFLED),
    "source": lambda: (Dataset(Counting(6, 10)), SHUFFLED | {"buffer_bytes": 2000}),
    "container": lambda: (Dataset([{"id": row} for row in range(60)]), SHUFFLED),
    "reordered": lambda: (Dataset(ROWS).subset(range(59, 5, -1)), SHUFFLED),
    "split": lambda: (Dataset(ROWS).split([0.8, 0.2], seed=1)[0], SHUFFLED),
    "split by": lambda: (Dataset(ROWS).split([0.8, 0.2], by="id")[0], SHUFFLED),
    "stratified": lambda: (Dataset(ROWS).split([0.8, 0.2], stratify="word")[0], SHUFFLED),
    "balanced": lambda: (Dataset(ROWS).resample(90, balance="word"), SHUFFLED),
    "mixed": lambda: (mix([ROWS, Dataset(ROWS).subset(range(7))], [3, 1]), SHUFFLED),
    "mapped": lambda: (Dataset(ROWS).map(Hash("word", 9)).map(Pad("items", 2)), SHUFFLED),
    "packed": lambda: (
        Dataset(ROWS, columns="items", rename={"items": "id"}).pack("id", 2, end=-1),
        SHUFFLED,
    ),
    "cached": lambda: (Dataset(ROWS).cache(), SHUFFLED),
    "global": lambda: (Dataset(ROWS).cache(), SHUFFLED | {"shuffle": "global"}),
}

LARGE = STORED / "large-groups.parquet"  # 600 rows in 2 row groups, each several windows long


def _mixed_with_a_permutation():
    return mix([LARGE, Dataset(LARGE).subset(np.arange(90) * 37 % 600)], [3, 1], num_rows=500)


# These are cut into slices today, which a state of format 1 knows nothing of.
LARGE_RUNS = {
    "in order": lambda: (Dataset(LARGE), {}),
    "shuffled": lambda: (Dataset(LARGE), SHUFFLED),
    "one window": lambda: (Dataset(LARGE), SHUFFLED | {"buffer_bytes": 1 << 30}),
    "local": lambda: (Dataset(LARGE), SHUFFLED | {"shuffle": "local"}),
    "bucketed": lambda: (Dataset(LARGE), SHUFFLED | {"bucket_by": "items", "bucket_batches": 2}),
    "filtered": lambda: (Dataset(LARGE, filter=pc.field("word") != "b"), SHUFFLED),
    "source": lambda: (Dataset(Counting(2, 300)), SHUFFLED | {"buffer_bytes": 2000}),
    "slice": lambda: (Dataset(LARGE).subset(slice(7, 500, 2)), SHUFFLED),
    "split": lambda: (Dataset(LARGE).split([0.2, 0.7, 0.1], seed=1)[1], SHUFFLED),
    "fold": lambda: (next(Dataset(LARGE).folds(3))[0], SHUFFLED),
    "resampled": lambda: (Dataset(LARGE).resample(700, seed=2), SHUFFLED),
    "mixed": lambda: (_mixed_with_a_permutation(), SHUFFLED),
    "packed": lambda: (
        Dataset(LARGE, columns="items", rename={"items": "id"}).pack("id", 4, end=-1),
        SHUFFLED,
    ),
}

# Draws from 210,077 rows, which is several of the stretches that are drawn one at a time.
DRAWS = {
    "split": lambda data: data.split([0.2, 0.7, 0.1], seed=1)[1],
    "last part": lambda data: data.split([0.2, 0.7, 0.1], seed=1)[2],
    "fold": lambda data: list(data.folds(3))[1][0],
    "fewer": lambda data: data.resample(1234, seed=2),
    "more": lambda data: data.resample(500_000),
    "slice": lambda data: data.subset(slice(5, 200_000, 3)),
    "mix": lambda data: mix([data, data.subset(slice(70_000))], [1, 2], num_rows=300_000, seed=3),
}

# What is made of a dataset before it is cached. A function's key changes with Python.
CACHED = {
    "plain": lambda data: data,
    "split": lambda data: data.split([0.8, 0.2])[0],
    "mixed": lambda data: mix([data, data.subset([3, 1])]),
    "packed": lambda data: data.pack("items", 4),
    "chosen": lambda data: Dataset(data.map(Hash("word", 9)), columns="word"),
    "Embeddings": lambda data: data.map(Embeddings("id", np.ones((60, 2), "f4"))),
    "Hash": lambda data: data.map(Hash("word", 9)),
    "Normalize": lambda data: data.map(Normalize({"score": (1.0, 2.0)})),
    "Pad": lambda data: data.map(Pad("items", 2)),
    "Shift": lambda data: data.map(Shift("items")),
    "Stack": lambda data: data.map(Stack(["id", "score"], "both", dtype="f4")),
    "Truncate": lambda data: data.map(Truncate("items", 1)),
    "Vocabulary": lambda data: data.map(Vocabulary("word", ["a", "b"])),
}


def stored_json(name):
    return json.loads((STORED / name).read_text())


@pytest.mark.parametrize("name", RUNS)
def test_a_state_of_format_1_resumes(name):
    """It was saved after a leg on two ranks and a leg on one, which between them took `done`."""
    saved = stored_json("states-1.json")[name]
    dataset, settings = RUNS[name]()
    loader = Loader(dataset, 4, **settings)
    loader.load_state_dict(saved["state"])
    rest = column_of(loader)
    assert rest == saved["rest"]
    assert sorted(saved["done"] + rest) == sorted(dataset.column("id").tolist())


@pytest.mark.parametrize("name", LARGE_RUNS)
def test_a_state_of_format_1_resumes_in_large_row_groups(name):
    """It was saved after 20 steps of 3 rows on two ranks, which between them took `done`."""
    saved = stored_json("states-1-large.json")[name]
    dataset, settings = LARGE_RUNS[name]()
    same_sizes = Loader(dataset, 3, rank=1, world_size=2, **settings)
    same_sizes.load_state_dict(saved["state"])
    assert column_of(same_sizes) == saved["rest_of_rank_1"]

    # A state that is saved on the way must keep the epoch's order too.
    resumed = Loader(dataset, 4, **settings)
    resumed.load_state_dict(saved["state"])
    first_rows = column_of(itertools.islice(resumed, 5))
    resumed_again = Loader(dataset, 4, **settings)
    resumed_again.load_state_dict(json.loads(json.dumps(resumed.state_dict())))
    assert first_rows + column_of(resumed_again) == saved["rest"]
    assert sorted(saved["done"] + saved["rest"]) == sorted(dataset.column("id").tolist())


def digest_of(numbers):
    """Return a short hash of integers in their order."""
    return hashlib.sha256(np.asarray(numbers, "<i8").tobytes()).hexdigest()[:16]


@pytest.mark.parametrize("name", DRAWS)
def test_a_seed_picks_the_rows_that_it_always_has(name):
    saved = stored_json("draws-1.json")[name]
    dataset = DRAWS[name](Dataset(Counting(7, 30011)))
    loader = Loader(dataset, 8)
    loader.load_state_dict(saved["state"])  # it is refused if the dataset's fingerprint has changed
    assert digest_of(dataset.column("id")) == saved["rows"]


@pytest.mark.parametrize(
    ("window_partitions", "digest"), [(8, "3b6d0ba742e639c8"), (40, "ebbd468521cb15a8")]
)
def test_an_order_that_mixed_well_stays(window_partitions, digest):
    partition_bytes = 800  # 50 rows of two int64
    buffer_bytes = 4 * window_partitions * partition_bytes + 640  # this gives a window of that size
    settings = {"seed": 3, "buffer_bytes": buffer_bytes, "rank": 1, "world_size": 2}
    loader = Loader(Counting(200, 50), 10, shuffle=True, **settings)
    assert digest_of(column_of(loader)) == digest


def build_and_list_cache(name, folder):
    """Cache a dataset, and return the names in the cache's folder, which hold its key."""
    if name == "generator":
        dataset = Dataset(({"x": row} for row in range(3)), targets="x", fill_null=0)
        dataset.cache(folder / "cache", version="1")
    else:
        path = shutil.copy(ROWS, folder)
        os.utime(path, (10**9, 10**9))  # a file's time is part of the key
        CACHED[name](Dataset(path)).cache(folder / "cache")
    return os.listdir(folder / "cache")


@pytest.mark.parametrize("name", [*CACHED, "generator"])
def test_a_cache_of_format_1_is_found_by_its_key(name, tmp_path):
    assert build_and_list_cache(name, tmp_path) == stored_json("cache-keys-1.json")[name]


def test_raw_bytes_of_format_1_are_used(tmp_path):
    """The remote file has nothing but its footer, so the rows can come only from the cache."""
    data = ROWS.read_bytes()
    # A Parquet file ends in its footer, the footer's length in 4 bytes, and the 4 bytes "PAR1".
    footer_length = int.from_bytes(data[-8:-4], "little")
    footer_start = len(data) - 8 - footer_length
    with fsspec.open("memory://stored/rows.parquet", "wb") as file:
        file.write(b"PAR1" + bytes(footer_start - 4) + data[footer_start:])
    cache = shutil.copytree(STORED / "raw-1", tmp_path / "cache")
    dataset = Dataset("memory://stored/rows.parquet", columns="id")
    assert column_of(Loader(dataset.cache(cache, raw=True), 7)) == list(range(60))
    with pytest.raises(DataError, match="cannot be decoded"):
        list(Loader(dataset, 7))


@pytest.mark.parametrize(
    ("name", "suffix"),
    [("parquet", "parquet"), ("filtered", "parquet"), ("csv", "csv"), ("jsonl", "jsonl")],
)
def test_an_index_of_format_1_opens(name, suffix, tmp_path):
    """The folder has gained a file since, which only the index keeps out."""
    url = f"memory://indexed/{suffix}"
    row_filter = pc.field("word") != "b" if name == "filtered" else None
    for day in (1, 2):
        with fsspec.open(f"{url}/day={day}/rows.{suffix}", "wb") as file:
            file.write((STORED / f"rows.{suffix}").read_bytes())
    index = shutil.copy(STORED / "index-1" / f"{name}.index", tmp_path)
    dataset = Dataset(url, filter=row_filter, index=index)
    table = pq.read_table(ROWS, filters=row_filter)
    assert column_of(Loader(dataset, 7)) == table["id"].to_pylist()
    assert set(dataset.column("day").tolist()) == {1}


def test_a_cache_of_format_1_opens(tmp_path):
    folder = shutil.copytree(STORED / "cache-1", tmp_path / "cache")
    dataset = Dataset(folder)
    assert dataset.targets == ("label",)
    assert dataset.schema["time"].unit == "ms"
    assert loaded_columns(Loader(dataset, 2)) == {
        "a": [1, 2, 3],
        "b": [-4, 5, 2**62],
        "flag": [True, False, True],
        "time": [0, 1000, 2000],
        "vector": [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]],
        "nested": [[[1], []], [], [[2, 3]]],
        "padded": [[-1, 7], [-1, -1], [8, 9]],
        "text": ["☃", None, ""],
        "words": [["a", "bc"], [], ["d"]],
        "bytes": [b"\0\xff", b"", b"x"],
        "meta": [{"k": [1, None]}, None, 2.5],
        "label": [0.5, 1.5, 2.5],
    }
    manifest = folder / "_manifest.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 99'))
    with pytest.raises(DataError, match=r"version 99.*upgrade"):
        Dataset(folder)


def test_a_vocabulary_of_format_1_opens(tmp_path):
    path = STORED / "vocabulary-1.parquet"
    vocabulary = Vocabulary.load(path)
    assert column_of(Loader({"w": ["b", "☃", "z"]}, 3, transforms=vocabulary), "w") == [4, 3, 2]
    table = pq.read_table(path)
    assert table.to_pydict() == {"value": ["☃", "b"], "id": [3, 4], "count": [2, 1]}
    newer = table.replace_schema_metadata({"gpuloader.vocabulary": '{"version": 2}'})
    pq.write_table(newer, tmp_path / "newer")
    with pytest.raises(DataError, match=r"version 2.*upgrade"):
        Vocabulary.load(tmp_path / "newer")


def test_a_state_of_format_2_resumes_a_loader_with_steps():
    stored = stored_json("state-2-steps.json")
    loader = Loader(ROWS, 7, steps=6, **SHUFFLED)
    loader.load_state_dict(stored["state"])
    assert [column_of(loader), column_of(loader)] == stored["passes"]
