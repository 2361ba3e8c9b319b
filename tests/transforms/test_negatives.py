"""`SampleNegatives`: what it draws, how often, and in which form."""

import importlib
import itertools
import math
from collections import Counter

import numpy as np
import pytest

from gpuloader import DataError, Dataset, Loader
from gpuloader.transforms import Pad, SampleNegatives, Vocabulary
from tests.helpers import rows_of
from tests.transforms.data import COLUMNS, LISTS


def vocabulary_with(counts):
    """The id of value `i` is `i + 2`."""
    seen = np.repeat(np.arange(len(counts)), counts)
    return Vocabulary.fit({"x": seen}, "x", values=range(len(counts)))


def require_frequencies(drawn, chances):
    """Each id comes within five standard deviations of how often it should."""
    counts, total = Counter(drawn.reshape(-1).tolist()), drawn.size
    assert set(counts) <= {key for key, chance in chances.items() if chance}
    for key, chance in chances.items():
        spread = math.sqrt(total * chance * max(1 - chance, 0))
        assert abs(counts[key] - total * chance) <= 5 * spread + 1


@pytest.mark.parametrize("seed", range(12))
def test_ids_come_as_often_as_their_counts_say(seed):
    rng = np.random.default_rng(seed)
    size, power = int(rng.choice([1, 2, 7, 49, 300])), float(rng.choice([0.75, 1, -0.5]))
    counts = [rng.zipf(1.5, size) % 999, np.full(size, 3), rng.integers(0, 3, size)][seed % 3]
    counts[0] = max(counts[0], 1)
    weights = [count**power if count else 0 for count in counts.tolist()]
    chances = {place + 2: weight / sum(weights) for place, weight in enumerate(weights)}

    sample = SampleNegatives("x", vocabulary_with(counts), 200, power=power, log_probs=True)
    positives = np.arange(1000) % (size + 4)
    found = sample({"x": positives}, rng)
    require_frequencies(found["x__negatives"], chances)
    for name in ("x", "x__negatives"):
        ids = found[name].reshape(-1)[:2000].tolist()
        expected = [math.log(chances.get(key) or 1) for key in ids]
        assert found[f"{name}__log_prob"].reshape(-1)[:2000] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("ids", [5, range(3, 8), Vocabulary("x", [9, 8, 7, 6, 5])])
def test_uniform_draws(ids):
    first = {int: 0, range: 3, Vocabulary: 2}[type(ids)]
    sample = SampleNegatives("x", ids, 50, log_probs=True)
    found = sample({"x": np.arange(1000)}, np.random.default_rng(0))
    require_frequencies(found["x__negatives"], dict.fromkeys(range(first, first + 5), 0.2))
    assert np.allclose(found["x__negatives__log_prob"], math.log(0.2))


@pytest.mark.parametrize("popular", [5, 1_000_000])
def test_the_ids_that_are_not_excluded_keep_their_proportions(popular):
    sample = SampleNegatives("x", vocabulary_with([popular, 1, 3]), 2000, power=1, exclude="x")
    drawn = sample({"x": [2, 4]}, np.random.default_rng(0))["x__negatives"]
    require_frequencies(drawn[0], {3: 0.25, 4: 0.75})
    require_frequencies(drawn[1], {2: popular / (popular + 1), 3: 1 / (popular + 1)})


@pytest.mark.parametrize("per", ["row", "item"])
def test_no_positive_of_a_row_is_drawn(device, per):
    columns = COLUMNS | {"held": [row % 50 for row in COLUMNS["id"]]}
    sample = SampleNegatives("x", 50, 20, per=per, exclude=["x", "held"], log_probs=True)
    drawn = set()
    for row in rows_of(Loader(columns, 16, shuffle=True, transforms=sample)):
        groups = row["x__negatives"] if per == "item" else [row["x__negatives"]]
        assert list(map(len, groups)) == [20] * (len(row["x"]) if per == "item" else 1)
        assert {*row["x"], row["held"]}.isdisjoint(itertools.chain(*groups))
        assert row["x__log_prob"] == pytest.approx([math.log(1 / 50)] * len(row["x"]))
        drawn.update(*groups)
    assert drawn == set(range(50))


def test_negatives_of_padded_lists_are_padded_alike(device):
    steps = [Pad("x", 9, side="left"), SampleNegatives("x", range(1, 50), 2, per="item")]
    for row in rows_of(Loader(COLUMNS, 16, transforms=steps)):
        assert [all(pair) for pair in row["x__negatives"]] == list(map(bool, row["x"]))


def test_a_row_with_every_id_is_an_error():
    with pytest.raises(DataError, match="there is no negative"):
        SampleNegatives("x", 1, 1, exclude="x")({"x": [0]}, np.random.default_rng(0))


POOL = SampleNegatives("x", 60, 30, per="batch", exclude="x", log_probs=True)


def pools_of(batches):
    return [batch["x__negatives"].tolist() for batch in batches]


def test_each_batch_has_its_own_pool_also_after_a_resume(device):
    def loader(**options):
        return Loader(COLUMNS, 8, shuffle=True, **options).map(POOL, background=bool(options))

    batches = list(loader())
    for batch in batches:
        assert set(batch["x__negatives"].tolist()).isdisjoint(batch["x"].values.tolist())
        assert type(batch["x__negatives"]) is type(batch["x__log_prob"]) is type(batch["id"])
    assert len(set(map(tuple, pools_of(batches)))) == len(batches)

    first, resumed = loader(), loader(threads=1)
    list(itertools.islice(first, 7))
    resumed.load_state_dict(first.state_dict())
    assert pools_of(resumed) == pools_of(batches)[7:]


@pytest.mark.parametrize("lists", ["flat", "padded", "ragged"])
@pytest.mark.parametrize("targets", [None, "x", ["x", "id"]])
@pytest.mark.parametrize("framework", ["torch", "tensorflow", "jax"])
def test_a_pool_comes_as_the_frameworks_tensor(framework, targets, lists):
    pytest.importorskip(framework)
    data = Dataset(COLUMNS | {"other": COLUMNS["id"]}, targets=targets)
    loader = importlib.import_module(f"gpuloader.{framework}").Loader(data, 8, lists=lists)
    features, _ = loader.map(POOL).peek()
    assert type(features["x__negatives"]) is type(features["other"])
    pool = np.asarray(features["x__negatives"]).tolist()
    assert len(pool) == 30 and set(pool).isdisjoint(itertools.chain(*LISTS[:8]))
    assert np.allclose(features["x__log_prob"], math.log(1 / 60))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: POOL, "pass it to loader.map"),
        (lambda: SampleNegatives("w", 5, 1), "not integer ids"),
        (lambda: SampleNegatives("x", 5, 1, exclude="y"), "no column 'y'"),
        (lambda: SampleNegatives("x", 5, 1, power=1), "needs the items' counts"),
        (lambda: SampleNegatives("x", Vocabulary("x", [1]), 1, power=1), "Vocabulary.fit"),
        (lambda: SampleNegatives("x", 0, 1), "one or more consecutive ids"),
        (lambda: SampleNegatives("x", [1, 2], 1), "a Vocabulary, a range or a number"),
        (lambda: SampleNegatives("x", np.arange(3), 1), "a Vocabulary, a range or a number"),
        (lambda: POOL({"x": [1]}, 0), "a table and a NumPy generator"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Loader(COLUMNS, 8, transforms=make())
