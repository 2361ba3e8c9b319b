"""Bucketing and packing."""

import numpy as np
import pytest

from gpuloader import DataError, Dataset, Loader, Ragged
from tests.helpers import check_ranks_and_resume, column_of, rows_of, write


def sessions(rows):
    lengths = np.minimum(np.random.default_rng(0).geometric(1 / 20, rows), 200)
    items = Ragged(np.repeat(np.arange(rows, dtype="i4"), lengths), np.cumsum([0, *lengths]))
    return {"id": np.arange(rows), "items": items}


def test_buckets_leave_little_padding_and_come_in_random_order():
    loader = Loader(sessions(256 * 512), 256, shuffle=True, bucket_by="items", bucket_batches=256)
    batches = list(loader)
    widths = np.array([np.diff(batch["items"].offsets).max() for batch in batches])
    assert sum(len(batch["items"].values) for batch in batches) / (256 * widths.sum()) > 0.97
    assert abs(np.corrcoef(widths[1:], widths[:-1])[0, 1]) < 0.15
    assert sorted(column_of(batches)) == list(range(256 * 512))
    assert not {tuple(b["id"]) for b in batches} & {tuple(b["id"]) for b in loader}


@pytest.mark.parametrize("shuffle", [True, "local", "global"])
@pytest.mark.parametrize("column", ["items", "text"])
def test_bucketing_keeps_the_guarantees(device, shuffle, column):
    columns = {**sessions(400), "text": ["x" * (i % 13) for i in range(400)]}
    settings = {
        "shuffle": shuffle,
        "bucket_by": column,
        "bucket_batches": 4,
        "buffer_bytes": 50_000,
    }
    check_ranks_and_resume(Dataset(columns), list(range(400)), **settings)
    rows = rows_of(Loader(columns, 7, **settings))
    assert rows == rows_of(Loader(columns, 7, device="cpu", **settings))
    assert all(set(row["items"]) == {row["id"]} for row in rows)


def test_drop_last_does_not_pick_on_a_length():
    columns = sessions(120)
    loader = Loader(columns, 50, shuffle=True, drop_last=True, bucket_by="items")
    assert {row for _ in range(12) for row in column_of(loader)} == set(range(120))


def test_bad_bucketing():
    with pytest.raises(ValueError, match="pass shuffle=True"):
        Loader(sessions(9), 2, bucket_by="items")
    with pytest.raises(ValueError, match="'id' is int64"):
        Loader(sessions(9), 2, shuffle=True, bucket_by="id")
    state = Loader(sessions(9), 2, shuffle=True).state_dict()
    with pytest.raises(ValueError, match="bucketing"):
        Loader(sessions(9), 2, shuffle=True, bucket_by="items").load_state_dict(state)


@pytest.mark.parametrize("length", [1, 7, 64, 5000])
@pytest.mark.parametrize("end", [None, -1])
def test_packing_loses_no_token(tmp_path, length, end):
    lengths = np.random.default_rng(length).choice([0, 0, 1, 3, 7, 150], 120)
    lists = [list(range(1000 * row + 1, 1000 * row + 1 + n)) for row, n in enumerate(lengths)]
    columns = {"ids": lists, "w": [[v / 2 for v in row] for row in lists]}
    dataset = Dataset(write(tmp_path / "x.parquet", columns, row_group_size=11))
    cells = [
        (token, max(token, 0) / 2, row, place)
        for row, items in enumerate(lists)
        for place, token in enumerate(items + [end] * (end is not None))
    ]
    expected = []
    for start in range(0, len(cells), length):
        tokens, weights, owners, places = map(
            list, zip(*cells[start : start + length], strict=True)
        )
        segments = [sorted(set(owners)).index(owner) + 1 for owner in owners]
        row = {"ids": tokens, "w": weights, "ids__segments": segments, "ids__positions": places}
        expected.append({name: each + [0] * (length - len(tokens)) for name, each in row.items()})
    for each in (dataset, dataset.cache(tmp_path)):
        packed = each.pack(["ids", "w"], length, end=end)
        assert rows_of(Loader(packed, 9, buffer_bytes=500_000)) == expected
        assert rows_of([packed[[-1, 0]]]) == [expected[-1], expected[0]]


@pytest.mark.parametrize("shuffle", [False, True])
def test_packed_rows_are_shared_out_evenly(device, shuffle):
    packed = Dataset(sessions(100)).pack("items", 16)
    expected = packed.column("items").tolist()
    check_ranks_and_resume(packed, expected, "items", shuffle=shuffle, buffer_bytes=100_000)


def test_bad_packing():
    dataset = Dataset({"a": [[1], [2]], "b": [[], [3, 4]], "c": [1, 2]})
    with pytest.raises(DataError, match="'b' is not as long as 'a'"):
        dataset.pack(["a", "b"], 2)[:]
    with pytest.raises(ValueError, match="not a list of numbers"):
        dataset.pack("c", 2)
