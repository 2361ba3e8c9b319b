"""These tests compare `HoldOut`, `RandomCrop`, `MaskItems` and `Stack` on lists with Python."""

import itertools
from collections import Counter

import numpy as np
import pytest

from gpuloader import DataError, Dataset, Loader, Ragged
from gpuloader.transforms import HoldOut, MaskItems, Pad, RandomCrop, SampleNegatives, Stack
from tests.helpers import check_ranks_and_resume, rows_of, write
from tests.transforms.data import COLUMNS, LISTS, by_id

WORDS = [[str(item) for item in row] for row in LISTS]


def load_rows(transforms, columns=COLUMNS):
    """Return the rows that a loader with these transforms gives, in the order of their ids."""
    return by_id(Loader(columns, 16, shuffle=True, transforms=transforms))


@pytest.mark.parametrize("last", [1, 3])
def test_hold_out_splits_off_the_last_items(load, last):
    columns = COLUMNS | {"words": WORDS}
    for row in by_id(load([HoldOut(["x", "w", "words"], last)], columns)):
        for name in ("x", "w", "words"):
            given = columns[name][row["id"]]
            assert row[name] == given[:-last]
            assert row[f"{name}__held"] == given[-last:]


def test_stack_keeps_the_items_of_a_row_together(load):
    for row in by_id(load([Stack(["x", "w"], "both", dtype="float32")])):
        assert row["both"] == [[item, item / 2] for item in LISTS[row["id"]]]


def test_stack_takes_padded_and_nested_lists(device):
    steps = [Pad(["x", "w"], 9), Stack(["x", "w"], "both", dtype="float32")]
    for row in load_rows(steps):
        given = LISTS[row["id"]]
        padded = given + [0] * (9 - len(given))
        assert row["both"] == [[item, item / 2] for item in padded]
    nested = {"id": [0], "a": [[[1], [2, 3]]], "b": [[[4], [5, 6]]]}
    assert load_rows(Stack(["a", "b"], "c"), nested)[0]["c"] == [[[1, 4]], [[2, 5], [3, 6]]]
    with pytest.raises(DataError, match="'b' is not as long as 'a'"):
        load_rows(Stack(["a", "b"], "c"), nested | {"b": [[[4, 5], [6]]]})
    with pytest.raises(ValueError, match="'id' is int64, not nested and padded like 'x'"):
        load_rows(Stack(["x", "id"], "both"))


@pytest.mark.parametrize(
    "transform",
    [
        HoldOut(["a", "b"]),
        RandomCrop(["a", "b"], 1),
        MaskItems(["a", "b"], 9),
        Stack(["a", "b"], "c"),
    ],
    ids=repr,
)
def test_lists_of_different_lengths_are_refused(transform, tmp_path):
    # Only the last two rows differ, and the columns have equally many items in all.
    columns = {"a": [[1]] * 99 + [[1, 2], [3]], "b": [[1]] * 99 + [[1], [2, 3]]}
    dataset = Dataset(write(tmp_path / "uneven.parquet", columns)).map(transform)
    with pytest.raises(DataError, match=r"uneven\.parquet.*'b' is not as long as 'a'"):
        list(Loader(dataset, 8))


def test_crop_takes_one_stretch_of_all_columns(device):
    columns = COLUMNS | {"words": WORDS, "place": [list(range(len(row))) for row in LISTS]}
    for row in load_rows(RandomCrop(["words", "x", "w", "place"], 3), columns):
        start = row["place"][0] if row["place"] else 0
        assert len(row["place"]) == min(len(LISTS[row["id"]]), 3)
        for name in ("x", "w", "words", "place"):
            assert row[name] == columns[name][row["id"]][start : start + 3]


def test_every_start_is_equally_likely_and_epochs_differ():
    loader = Loader({"x": [list(range(6))] * 4000}, 4000, transforms=RandomCrop("x", 3))

    def starts_of_an_epoch():
        (batch,) = loader
        return [row[0] for row in batch["x"].tolist()]

    first = starts_of_an_epoch()
    second = starts_of_an_epoch()
    assert first != second
    assert Counter(first) == pytest.approx(dict.fromkeys(range(4), 1000), rel=0.12)


def test_masked_items_are_the_labels(device):
    item_count = 0
    masked_count = 0
    for row in load_rows(MaskItems(["x", "w"], {"x": 99, "w": -1}, 0.5, ignore_id=-100)):
        given = LISTS[row["id"]]
        assert (99 in row["x"]) == bool(given)
        for item, *found in zip(given, row["x"], row["w"], row["x__labels"], strict=True):
            assert found in ([99, -1, item], [item, item / 2, -100])
        if len(given) >= 6:  # in short lists, the one mask that each must get raises the share
            item_count += len(given)
            masked_count += row["x"].count(99)
    assert masked_count / item_count == pytest.approx(0.5, abs=0.08)


def test_padding_is_never_masked(device):
    columns = {"id": [0, 1, 2], "x": [[0, 0, 5], [0, 0], [6]]}
    rows = load_rows([Pad("x", 4), MaskItems("x", 9, 0.001)], columns)
    assert [row["x"] for row in rows] == [[0, 0, 9, 0], [0] * 4, [9, 0, 0, 0]]
    assert [row["x__labels"] for row in rows] == [[0, 0, 5, 0], [0] * 4, [6, 0, 0, 0]]
    rows = load_rows([Pad("x", 2), MaskItems("x", 9, ignore_id=-100)], {"id": [0], "x": [[6]]})
    assert rows[0]["x__labels"] == [6, -100]


RANDOM_TRANSFORMS = [
    RandomCrop(["x", "w"], 4),
    MaskItems("x", 99),
    SampleNegatives("x", 50, 2, exclude="x"),
]


@pytest.mark.parametrize("place", ["map", "loader"])
def test_random_transforms_resume_exactly(device, place, tmp_path):
    dataset = Dataset(write(tmp_path / "x.parquet", COLUMNS, row_group_size=37))
    if place == "map":
        for transform in RANDOM_TRANSFORMS:
            dataset = dataset.map(transform)
        transforms = None
    else:
        transforms = RANDOM_TRANSFORMS
    check_ranks_and_resume(dataset, COLUMNS["id"], shuffle=True, transforms=transforms)


def test_a_seed_gives_the_same_draws_on_any_device_and_threads(device):
    def rows(**options):
        return rows_of(Loader(COLUMNS, 16, shuffle=True, transforms=RANDOM_TRANSFORMS, **options))

    expected = rows(threads=1, device="cpu")
    assert rows(threads=3) == expected
    assert rows(seed=1) != expected


def test_random_transforms_cannot_be_cached():
    with pytest.raises(ValueError, match="would freeze its draws"):
        Dataset(COLUMNS).map(RandomCrop("x", 2)).cache()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: HoldOut("id"), "'id' is int64, not a list"),
        (lambda: HoldOut("x", 0), "last must be at least 1"),
        (lambda: MaskItems("w", 9), "not a list of integer ids"),
        (lambda: MaskItems("x", 2**70), "can hold"),
        (lambda: MaskItems("x", 9, 0), "probability must be above 0"),
        (lambda: MaskItems(["x", "w"], {"x": 9}), "an id for each of"),
        (lambda: [Pad("x"), RandomCrop("x", 2)], "yet to be padded"),
    ],
)
def test_a_mistake_is_refused_with_the_reason(make, message):
    with pytest.raises(ValueError, match=message):
        load_rows(make())


def test_a_ragged_is_indexed_like_a_python_list(device):
    inner = Ragged(np.arange(7), [0, 2, 2, 3, 7])
    for on_host in (inner, Ragged(inner, [0, 0, 3, 4]), Ragged(np.eye(3), [0, 1, 3])):
        expected = on_host.tolist()
        batch = next(iter(Loader({"x": on_host}, 9)))  # this moves it to the device
        lists = batch["x"]
        assert lists.lengths.tolist() == list(map(len, expected))
        assert [row.tolist() for row in lists] == expected
        assert lists[-1].tolist() == expected[-1]
        for start, stop, step in itertools.product(
            [None, -9, -1, 1], [None, 0, -1, 9], [None, 2, -1]
        ):
            part = lists[start:stop:step]
            assert Ragged(part.values, part.offsets).tolist() == expected[start:stop:step]
        assert lists[[-1, 0, -1]].tolist() == [expected[-1], expected[0], expected[-1]]
        assert lists[lists.lengths > 1].tolist() == [row for row in expected if len(row) > 1]
        assert lists[[]].tolist() == []
    for rows in (4, -5, [4], [True]):
        with pytest.raises(IndexError):
            inner[rows]
    for rows in ("x", 1.0, (0, 1), [[0]]):
        with pytest.raises(TypeError, match="is indexed by"):
            inner[rows]
