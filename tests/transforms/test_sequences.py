"""`HoldOut`, `RandomCrop`, `MaskItems` and `Stack` on lists, against plain Python."""

import itertools
from collections import Counter

import numpy as np
import pytest

from gpuloader import DataError, Dataset, Loader, Ragged
from gpuloader.transforms import HoldOut, MaskItems, Pad, RandomCrop, SampleNegatives, Stack
from tests.helpers import check_ranks_and_resume, rows_of, write
from tests.transforms.data import COLUMNS, LISTS, by_id

WORDS = [[str(item) for item in row] for row in LISTS]


def loaded(transforms, columns=COLUMNS):
    return by_id(Loader(columns, 16, shuffle=True, transforms=transforms))


@pytest.mark.parametrize("last", [1, 3])
def test_hold_out(load, last):
    columns = COLUMNS | {"words": WORDS}
    for row in by_id(load([HoldOut(["x", "w", "words"], last)], columns)):
        for name in ("x", "w", "words"):
            given = columns[name][row["id"]]
            assert (row[name], row[f"{name}__held"]) == (given[:-last], given[-last:])


def test_stack_keeps_the_items_of_a_row_together(load):
    for row in by_id(load([Stack(["x", "w"], "both", dtype="float32")])):
        assert row["both"] == [[item, item / 2] for item in LISTS[row["id"]]]


def test_stack_of_padded_and_of_nested_lists(device):
    steps = [Pad(["x", "w"], 9), Stack(["x", "w"], "both", dtype="float32")]
    for row in loaded(steps):
        given = LISTS[row["id"]]
        assert row["both"] == [[item, item / 2] for item in given + [0] * (9 - len(given))]
    nested = {"id": [0], "a": [[[1], [2, 3]]], "b": [[[4], [5, 6]]]}
    assert loaded(Stack(["a", "b"], "c"), nested)[0]["c"] == [[[1, 4]], [[2, 5], [3, 6]]]
    with pytest.raises(DataError, match="'b' is not as long as 'a'"):
        loaded(Stack(["a", "b"], "c"), nested | {"b": [[[4, 5], [6]]]})
    with pytest.raises(ValueError, match="'id' is int64, not nested and padded like 'x'"):
        loaded(Stack(["x", "id"], "both"))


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
    a, b = [[1]] * 99 + [[1, 2], [3]], [[1]] * 99 + [[1], [2, 3]]
    data = Dataset(write(tmp_path / "uneven.parquet", {"a": a, "b": b})).map(transform)
    with pytest.raises(DataError, match=r"uneven\.parquet.*'b' is not as long as 'a'"):
        list(Loader(data, 8))


def test_crop_takes_one_stretch_of_all_columns(device):
    columns = COLUMNS | {"words": WORDS, "place": [list(range(len(row))) for row in LISTS]}
    for row in loaded(RandomCrop(["words", "x", "w", "place"], 3), columns):
        start = row["place"][0] if row["place"] else 0
        assert len(row["place"]) == min(len(LISTS[row["id"]]), 3)
        for name in ("x", "w", "words", "place"):
            assert row[name] == columns[name][row["id"]][start : start + 3]


def test_every_start_is_equally_likely_and_epochs_differ():
    loader = Loader({"x": [list(range(6))] * 4000}, 4000, transforms=RandomCrop("x", 3))
    first, second = ([row[0] for row in batch["x"].tolist()] for _ in "12" for batch in loader)
    assert first != second
    assert Counter(first) == pytest.approx(dict.fromkeys(range(4), 1000), rel=0.12)


def test_masked_items_are_the_labels(device):
    masks = masked = 0
    for row in loaded(MaskItems(["x", "w"], {"x": 99, "w": -1}, 0.5, ignore_id=-100)):
        given = LISTS[row["id"]]
        assert (99 in row["x"]) == bool(given)
        for item, *found in zip(given, row["x"], row["w"], row["x__labels"], strict=True):
            assert found in ([99, -1, item], [item, item / 2, -100])
        if len(given) >= 6:
            masks, masked = masks + len(given), masked + row["x"].count(99)
    assert masked / masks == pytest.approx(0.5, abs=0.08)


def test_padding_is_never_masked(device):
    columns = {"id": [0, 1, 2], "x": [[0, 0, 5], [0, 0], [6]]}
    rows = loaded([Pad("x", 4), MaskItems("x", 9, 0.001)], columns)
    assert [row["x"] for row in rows] == [[0, 0, 9, 0], [0] * 4, [9, 0, 0, 0]]
    assert [row["x__labels"] for row in rows] == [[0, 0, 5, 0], [0] * 4, [6, 0, 0, 0]]
    rows = loaded([Pad("x", 2), MaskItems("x", 9, ignore_id=-100)], {"id": [0], "x": [[6]]})
    assert rows[0]["x__labels"] == [6, -100]


RANDOM = [RandomCrop(["x", "w"], 4), MaskItems("x", 99), SampleNegatives("x", 50, 2, exclude="x")]


@pytest.mark.parametrize("place", ["map", "loader"])
def test_random_transforms_resume_exactly(device, place, tmp_path):
    data = Dataset(write(tmp_path / "x.parquet", COLUMNS, row_group_size=37))
    for transform in RANDOM if place == "map" else ():
        data = data.map(transform)
    transforms = RANDOM if place == "loader" else None
    check_ranks_and_resume(data, COLUMNS["id"], shuffle=True, transforms=transforms)


def test_a_seed_gives_the_same_draws_on_any_device_and_threads(device):
    def rows(**options):
        return rows_of(Loader(COLUMNS, 16, shuffle=True, transforms=RANDOM, **options))

    assert rows(threads=3) == rows(threads=1, device="cpu") != rows(seed=1)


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
def test_mistakes(make, message):
    with pytest.raises(ValueError, match=message):
        loaded(make())


def test_a_ragged_is_indexed_like_a_python_list(device):
    inner = Ragged(np.arange(7), [0, 2, 2, 3, 7])
    for lists in (inner, Ragged(inner, [0, 0, 3, 4]), Ragged(np.eye(3), [0, 1, 3])):
        expected = lists.tolist()
        lists = next(iter(Loader({"x": lists}, 9)))["x"]
        assert lists.lengths.tolist() == list(map(len, expected))
        assert [row.tolist() for row in lists] == expected
        assert lists[-1].tolist() == expected[-1]
        for bounds in itertools.product([None, -9, -1, 1], [None, 0, -1, 9], [None, 2, -1]):
            part = lists[slice(*bounds)]
            assert Ragged(part.values, part.offsets).tolist() == expected[slice(*bounds)]
        assert lists[[-1, 0, -1]].tolist() == [expected[-1], expected[0], expected[-1]]
        assert lists[lists.lengths > 1].tolist() == [row for row in expected if len(row) > 1]
        assert lists[[]].tolist() == []
    for rows in (4, -5, [4], [True]):
        with pytest.raises(IndexError):
            inner[rows]
    for rows in ("x", 1.0, (0, 1), [[0]]):
        with pytest.raises(TypeError, match="is indexed by"):
            inner[rows]
