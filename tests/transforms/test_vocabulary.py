"""These tests check how a `Vocabulary` counts values and turns them into ids."""

import pickle
from collections import Counter

import numpy as np
import pytest

from gpuloader import DataError, Dataset, Loader, Ragged
from gpuloader._transforms import counting
from gpuloader.transforms import Normalize, Vocabulary
from tests.helpers import local_cluster, write

# Each of these turns a number into a value of one kind, and no two numbers into the same value.
SPELLINGS = {
    "small": int,
    "wide": lambda number: (int(number) - 9) << 50,
    "text": lambda number: "é" * (number % 11) + str(number),
    "bytes": lambda number: bytes(int(number) % 9) + b"%d" % number,
}
FIRST_ID = 2
UNKNOWN_ID = 1


def write_sessions(folder, spell=int):
    """Write a scalar and a list column of skewed values. Return the columns and their dataset."""
    rng = np.random.default_rng(0)

    def draw(count):
        return [spell(number) for number in rng.zipf(1.5, count) % 500]

    history = [draw(length) for length in rng.integers(0, 6, 600)]
    columns = {"item": draw(600), "history": history}
    return columns, Dataset(write(folder / "x.parquet", columns, row_group_size=53))


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("limits", [{}, {"min_count": 3}, {"max_size": 20}])
def test_a_vocabulary_agrees_with_counter_and_a_dict(
    device, tmp_path, monkeypatch, spelling, limits
):
    monkeypatch.setattr(counting, "_MIN_ROWS_TO_MERGE", 50)
    columns, dataset = write_sessions(tmp_path, SPELLINGS[spelling])
    counts = Counter(columns["item"])
    for row in columns["history"]:
        counts.update(row)
    kept = [value for value, count in counts.items() if count >= limits.get("min_count", 1)]
    kept.sort(key=lambda value: (-counts[value], value))
    if "max_size" in limits:
        kept = kept[: limits["max_size"] - FIRST_ID]
    ids = {value: number for number, value in enumerate(kept, FIRST_ID)}

    Vocabulary.fit(dataset, ["item", "history"], **limits).save(tmp_path / "_vocabulary")
    vocabulary = pickle.loads(pickle.dumps(Vocabulary.load(tmp_path / "_vocabulary")))
    assert vocabulary.values.tolist() == kept
    assert len(vocabulary) == len(kept) + FIRST_ID
    assert vocabulary.counts.tolist() == [counts[value] for value in kept]
    loader = Loader(dataset, 600, transforms=vocabulary)
    (batch,) = loader
    assert loader.schema["history"].cardinality == len(vocabulary)
    assert batch["item"].tolist() == [ids.get(value, UNKNOWN_ID) for value in columns["item"]]
    assert vocabulary.decode(batch["history"]).tolist() == [
        [value if value in ids else None for value in row] for row in columns["history"]
    ]


def test_given_values_keep_their_ids():
    fitted = Vocabulary.fit({"w": ["c", "c", "a", None]}, "w", values=["z", "a"], min_count=2)
    assert fitted.values.tolist() == ["z", "a", "c"]
    assert fitted.counts.tolist() == [0, 1, 2]
    on_another_column = fitted.on("v")
    assert on_another_column({"v": ["a", None, ""]})["v"].tolist() == [3, UNKNOWN_ID, UNKNOWN_ID]
    labels = Vocabulary("y", np.array([2**64 - 1, 5], "u8"), first_id=0, unknown_id=None)
    assert labels({"y": np.array([5, 2**64 - 1], "u8")})["y"].tolist() == [1, 0]
    with pytest.raises(DataError, match="'y' holds 7, which the vocabulary lacks"):
        labels({"y": Ragged(np.array([5, 7], "u8"), [0, 2])})


def test_a_vocabulary_of_no_rows_has_only_the_reserved_ids():
    empty = Vocabulary.fit(Dataset({"w": ["a"]}).subset([]), "w")
    assert len(empty) == FIRST_ID
    assert empty({"w": ["a"]})["w"].tolist() == [UNKNOWN_ID]


def test_fitting_on_a_cluster_gives_the_same_result(tmp_path):
    pytest.importorskip("distributed")
    _, dataset = write_sessions(tmp_path)
    with local_cluster() as client:
        cluster_vocabulary = Vocabulary.fit(dataset, "history", client=client)
        cluster_statistics = Normalize.fit(dataset, "history", client=client).statistics
    local_vocabulary = Vocabulary.fit(dataset, "history")
    assert cluster_vocabulary.values.tolist() == local_vocabulary.values.tolist()
    assert cluster_vocabulary.counts.tolist() == local_vocabulary.counts.tolist()
    assert cluster_statistics == Normalize.fit(dataset, "history").statistics


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Vocabulary("x", [1, 1]), DataError, "1 more than once"),
        (lambda: Vocabulary("x", [0.5]), TypeError, "integers or strings"),
        (lambda: Vocabulary("x", "abc"), TypeError, "a list of"),
        (lambda: Vocabulary("x", [1], first_id=0), ValueError, "not reserved"),
        (lambda: Vocabulary("x", [1])({"x": ["a"]}), ValueError, "'x' is string"),
        (lambda: Vocabulary("x", [1]).decode([3]), ValueError, "from 0 to 2"),
        (lambda: Vocabulary.fit({"x": [1], "y": ["a"]}, ["x", "y"]), ValueError, "like 'x'"),
        (lambda: Vocabulary.fit({"x": [1]}, "x", max_size=1), ValueError, "max_size"),
        (lambda: Vocabulary.load(__file__), DataError, "not a saved vocabulary"),
    ],
)
def test_bad_arguments_are_refused_with_the_reason(call, error, message):
    with pytest.raises(error, match=message):
        call()
