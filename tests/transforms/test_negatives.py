"""These tests check what `SampleNegatives` draws, how often, and in which form."""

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
    """Return a vocabulary that has seen each value `i` `counts[i]` times. Its id is `i + 2`."""
    seen = np.repeat(np.arange(len(counts)), counts)
    return Vocabulary.fit({"x": seen}, "x", values=range(len(counts)))


def assert_frequencies(drawn, chances):
    """Assert that each id's count is within five standard deviations of what its chance gives."""
    counts = Counter(drawn.reshape(-1).tolist())
    total = drawn.size
    assert set(counts) <= {key for key, chance in chances.items() if chance}
    for key, chance in chances.items():
        deviation = math.sqrt(total * chance * max(1 - chance, 0))
        assert abs(counts[key] - total * chance) <= 5 * deviation + 1


@pytest.mark.parametrize("seed", range(12))
def test_ids_come_as_often_as_their_counts_say(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.choice([1, 2, 7, 49, 300]))
    power = float(rng.choice([0.75, 1, -0.5]))
    skewed = rng.zipf(1.5, size) % 999
    uniform = np.full(size, 3)
    with_zeros = rng.integers(0, 3, size)
    counts = [skewed, uniform, with_zeros][seed % 3]
    counts[0] = max(counts[0], 1)  # so that there is something to draw
    weights = [count**power if count else 0 for count in counts.tolist()]
    chances = {key: weight / sum(weights) for key, weight in enumerate(weights, start=2)}

    sample = SampleNegatives("x", vocabulary_with(counts), 200, power=power, log_probs=True)
    positives = np.arange(1000) % (size + 4)  # with two ids on each side of the known ones
    found = sample({"x": positives}, rng)
    assert_frequencies(found["x__negatives"], chances)
    for name in ("x", "x__negatives"):
        ids = found[name].reshape(-1)[:2000].tolist()
        # An id that cannot be drawn gets 0.
        expected = [math.log(chances[key]) if chances.get(key) else 0 for key in ids]
        assert found[f"{name}__log_prob"].reshape(-1)[:2000] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("ids", "first_id"), [(5, 0), (range(3, 8), 3), (Vocabulary("x", [9, 8, 7, 6, 5]), 2)]
)
def test_without_counts_all_ids_are_equally_likely(ids, first_id):
    sample = SampleNegatives("x", ids, 50, log_probs=True)
    found = sample({"x": np.arange(1000)}, np.random.default_rng(0))
    chances = dict.fromkeys(range(first_id, first_id + 5), 0.2)
    assert_frequencies(found["x__negatives"], chances)
    assert np.allclose(found["x__negatives__log_prob"], math.log(0.2))


@pytest.mark.parametrize("popular", [5, 1_000_000])
def test_the_ids_that_are_not_excluded_keep_their_proportions(popular):
    sample = SampleNegatives("x", vocabulary_with([popular, 1, 3]), 2000, power=1, exclude="x")
    drawn = sample({"x": [2, 4]}, np.random.default_rng(0))["x__negatives"]
    assert_frequencies(drawn[0], {3: 0.25, 4: 0.75})
    assert_frequencies(drawn[1], {2: popular / (popular + 1), 3: 1 / (popular + 1)})


@pytest.mark.parametrize("per", ["row", "item"])
def test_no_positive_of_a_row_is_drawn(device, per):
    columns = COLUMNS | {"held": [row % 50 for row in COLUMNS["id"]]}
    sample = SampleNegatives("x", 50, 20, per=per, exclude=["x", "held"], log_probs=True)
    drawn = set()
    for row in rows_of(Loader(columns, 16, shuffle=True, transforms=sample)):
        if per == "item":
            groups = row["x__negatives"]
            assert len(groups) == len(row["x"])
        else:
            groups = [row["x__negatives"]]
        assert all(len(group) == 20 for group in groups)
        assert {*row["x"], row["held"]}.isdisjoint(itertools.chain(*groups))
        assert row["x__log_prob"] == pytest.approx([math.log(1 / 50)] * len(row["x"]))
        drawn.update(*groups)
    assert drawn == set(range(50))


def test_negatives_of_padded_lists_are_padded_alike(device):
    steps = [Pad("x", 9, side="left"), SampleNegatives("x", range(1, 50), 2, per="item")]
    for row in rows_of(Loader(COLUMNS, 16, transforms=steps)):
        has_negatives = [0 not in pair for pair in row["x__negatives"]]
        assert has_negatives == [item != 0 for item in row["x"]]


def test_a_row_with_every_id_is_an_error():
    with pytest.raises(DataError, match="there is no negative"):
        SampleNegatives("x", 1, 1, exclude="x")({"x": [0]}, np.random.default_rng(0))


POOL = SampleNegatives("x", 60, 30, per="batch", exclude="x", log_probs=True)


def pools_of(batches):
    return [batch["x__negatives"].tolist() for batch in batches]


def test_each_batch_has_its_own_pool_also_after_a_resume(device):
    def make_loader(background=False, **options):
        return Loader(COLUMNS, 8, shuffle=True, **options).map(POOL, background=background)

    batches = list(make_loader())
    for batch in batches:
        assert set(batch["x__negatives"].tolist()).isdisjoint(batch["x"].values.tolist())
        assert type(batch["x__negatives"]) is type(batch["x__log_prob"]) is type(batch["id"])
    distinct_pools = {tuple(pool) for pool in pools_of(batches)}
    assert len(distinct_pools) == len(batches)

    first = make_loader()
    resumed = make_loader(background=True, threads=1)
    list(itertools.islice(first, 7))
    resumed.load_state_dict(first.state_dict())
    assert pools_of(resumed) == pools_of(batches)[7:]


@pytest.mark.parametrize("lists", ["flat", "padded", "ragged"])
@pytest.mark.parametrize("targets", [None, "x", ["x", "id"]])
@pytest.mark.parametrize("framework", ["torch", "tensorflow", "jax"])
def test_a_pool_comes_as_the_frameworks_tensor(framework, targets, lists):
    pytest.importorskip(framework)
    dataset = Dataset(COLUMNS | {"other": COLUMNS["id"]}, targets=targets)
    loader_class = importlib.import_module(f"gpuloader.{framework}").Loader
    loader = loader_class(dataset, 8, lists=lists)
    features, _ = loader.map(POOL).peek()
    assert type(features["x__negatives"]) is type(features["other"])
    pool = np.asarray(features["x__negatives"]).tolist()
    assert len(pool) == 30
    assert set(pool).isdisjoint(itertools.chain(*LISTS[:8]))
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
def test_a_mistake_is_refused_with_the_reason(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Loader(COLUMNS, 8, transforms=make())
