import pickle
from collections import Counter

import numpy as np
import pytest

from gpuloader import DataError, Dataset, Loader, Ragged
from gpuloader._transforms import counting
from gpuloader.transforms import Normalize, Vocabulary
from tests.helpers import local_cluster, write

SPELLINGS = {
    "small": int,
    "wide": lambda n: (int(n) - 9) << 50,
    "text": lambda n: "é" * (n % 11) + str(n),
    "bytes": lambda n: bytes(int(n) % 9) + b"%d" % n,
}


def sessions(folder, spell=int):
    rng = np.random.default_rng(0)
    history = [list(map(spell, rng.zipf(1.5, n) % 500)) for n in rng.integers(0, 6, 600)]
    columns = {"item": list(map(spell, rng.zipf(1.5, 600) % 500)), "history": history}
    return columns, Dataset(write(folder / "x.parquet", columns, row_group_size=53))


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("limits", [{}, {"min_count": 3}, {"max_size": 20}])
def test_it_agrees_with_counter_and_a_dict(device, tmp_path, monkeypatch, spelling, limits):
    monkeypatch.setattr(counting, "_MIN_ROWS_TO_MERGE", 50)
    columns, dataset = sessions(tmp_path, SPELLINGS[spelling])
    counts = Counter(columns["item"] + [v for row in columns["history"] for v in row])
    kept = [v for v in counts if counts[v] >= limits.get("min_count", 1)]
    kept = sorted(kept, key=lambda v: (-counts[v], v))[: limits.get("max_size", 999) - 2]
    ids = {value: number for number, value in enumerate(kept, 2)}

    Vocabulary.fit(dataset, ["item", "history"], **limits).save(tmp_path / "_vocabulary")
    vocabulary = pickle.loads(pickle.dumps(Vocabulary.load(tmp_path / "_vocabulary")))
    assert vocabulary.values.tolist() == kept and len(vocabulary) == len(kept) + 2
    assert vocabulary.counts.tolist() == [counts[v] for v in kept]
    loader = Loader(dataset, 600, transforms=vocabulary)
    (batch,) = loader
    assert loader.schema["history"].cardinality == len(vocabulary)
    assert batch["item"].tolist() == [ids.get(v, 1) for v in columns["item"]]
    assert vocabulary.decode(batch["history"]).tolist() == [
        [v if v in ids else None for v in row] for row in columns["history"]
    ]


def test_given_values_keep_their_ids():
    fitted = Vocabulary.fit({"w": ["c", "c", "a", None]}, "w", values=["z", "a"], min_count=2)
    assert (fitted.values.tolist(), fitted.counts.tolist()) == (["z", "a", "c"], [0, 1, 2])
    assert fitted.on("v")({"v": ["a", None, ""]})["v"].tolist() == [3, 1, 1]
    labels = Vocabulary("y", np.array([2**64 - 1, 5], "u8"), first_id=0, unknown_id=None)
    assert labels({"y": np.array([5, 2**64 - 1], "u8")})["y"].tolist() == [1, 0]
    with pytest.raises(DataError, match="'y' holds 7, which the vocabulary lacks"):
        labels({"y": Ragged(np.array([5, 7], "u8"), [0, 2])})


def test_nothing_to_count():
    empty = Vocabulary.fit(Dataset({"w": ["a"]}).subset([]), "w")
    assert len(empty) == 2 and empty({"w": ["a"]})["w"].tolist() == [1]


def test_a_cluster_gives_the_same(tmp_path):
    pytest.importorskip("distributed")
    _, dataset = sessions(tmp_path)
    with local_cluster() as client:
        theirs = Vocabulary.fit(dataset, "history", client=client)
        spread = Normalize.fit(dataset, "history", client=client).statistics
    ours = Vocabulary.fit(dataset, "history")
    assert (ours.values.tolist(), ours.counts.tolist()) == (
        theirs.values.tolist(),
        theirs.counts.tolist(),
    )
    assert spread == Normalize.fit(dataset, "history").statistics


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
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
