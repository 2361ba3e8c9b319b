"""Bucketing batches lists of like length, and packing joins lists into rows of one length."""

import numpy as np
import pytest

from gpuloader import DataError, Dataset, Loader, Ragged
from tests.helpers import check_ranks_and_resume, column_of, rows_of, write


def sessions(rows):
    """Return lists of 20 items on average and 200 at most. Each item is the id of its row."""
    lengths = np.minimum(np.random.default_rng(0).geometric(1 / 20, rows), 200)
    values = np.repeat(np.arange(rows, dtype="i4"), lengths)
    offsets = np.cumsum([0, *lengths])
    return {"id": np.arange(rows), "items": Ragged(values, offsets)}


def test_buckets_leave_little_padding_and_come_in_random_order():
    batch_size = 256
    rows = 512 * batch_size
    loader = Loader(sessions(rows), batch_size, shuffle=True, bucket_by="items", bucket_batches=256)
    batches = list(loader)
    assert sorted(column_of(batches)) == list(range(rows))

    widths = np.array([np.diff(batch["items"].offsets).max() for batch in batches])
    items = sum(len(batch["items"].values) for batch in batches)
    items_with_padding = batch_size * widths.sum()
    assert items / items_with_padding > 0.97
    assert abs(np.corrcoef(widths[1:], widths[:-1])[0, 1]) < 0.15

    first_epoch = {tuple(batch["id"]) for batch in batches}
    second_epoch = {tuple(batch["id"]) for batch in loader}
    assert first_epoch.isdisjoint(second_epoch)


@pytest.mark.parametrize("shuffle", [True, "local", "global"])
@pytest.mark.parametrize("column", ["items", "text"])
def test_bucketed_rows_are_sharded_and_resumed_alike_on_any_device(device, shuffle, column):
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


def test_drop_last_does_not_always_drop_the_same_lengths():
    loader = Loader(sessions(120), 50, shuffle=True, drop_last=True, bucket_by="items")
    seen = set()
    for _epoch in range(12):
        seen.update(column_of(loader))
    assert seen == set(range(120))


def test_bucketing_needs_a_shuffle_a_list_column_and_a_bucketed_state():
    with pytest.raises(ValueError, match="pass shuffle=True"):
        Loader(sessions(9), 2, bucket_by="items")
    with pytest.raises(ValueError, match="'id' is int64"):
        Loader(sessions(9), 2, shuffle=True, bucket_by="id")
    state = Loader(sessions(9), 2, shuffle=True).state_dict()
    with pytest.raises(ValueError, match="bucketing"):
        Loader(sessions(9), 2, shuffle=True, bucket_by="items").load_state_dict(state)


def expected_packed_rows(lists, length, end):
    """Pack the lists in plain Python. A token's weight is half of it, and 0 for the end token."""
    stream = []
    for document, tokens in enumerate(lists):
        with_end = tokens if end is None else [*tokens, end]
        stream += [(document, position, token) for position, token in enumerate(with_end)]

    rows = []
    for start in range(0, len(stream), length):
        documents, positions, tokens = zip(*stream[start : start + length], strict=True)
        segment_of = {document: i for i, document in enumerate(sorted(set(documents)), 1)}
        row = {
            "ids": tokens,
            "weights": [max(token, 0) / 2 for token in tokens],
            "ids__segments": [segment_of[document] for document in documents],
            "ids__positions": positions,
        }
        padding = [0] * (length - len(tokens))
        rows.append({name: [*values, *padding] for name, values in row.items()})
    return rows


@pytest.mark.parametrize("length", [1, 7, 64, 5000])
@pytest.mark.parametrize("end", [None, -1])
def test_packing_loses_no_token(tmp_path, length, end):
    list_lengths = np.random.default_rng(length).choice([0, 0, 1, 3, 7, 150], 120)
    lists = []
    for row, list_length in enumerate(list_lengths):
        first_token = 1000 * row + 1
        lists.append(list(range(first_token, first_token + list_length)))
    weights = [[token / 2 for token in tokens] for tokens in lists]
    path = write(tmp_path / "x.parquet", {"ids": lists, "weights": weights}, row_group_size=11)
    expected = expected_packed_rows(lists, length, end)

    uncached = Dataset(path)
    for dataset in (uncached, uncached.cache(tmp_path)):
        packed = dataset.pack(["ids", "weights"], length, end=end)
        assert rows_of(Loader(packed, 9, buffer_bytes=500_000)) == expected
        last_and_first = packed[[-1, 0]]
        assert rows_of([last_and_first]) == [expected[-1], expected[0]]


@pytest.mark.parametrize("shuffle", [False, True])
def test_packed_rows_are_sharded_evenly_and_resumed(device, shuffle):
    packed = Dataset(sessions(100)).pack("items", 16)
    expected = packed.column("items").tolist()
    check_ranks_and_resume(packed, expected, "items", shuffle=shuffle, buffer_bytes=100_000)


def test_packing_needs_lists_of_numbers_that_match_in_length():
    dataset = Dataset({"a": [[1], [2]], "b": [[], [3, 4]], "c": [1, 2]})
    with pytest.raises(DataError, match="'b' is not as long as 'a'"):
        dataset.pack(["a", "b"], 2)[:]
    with pytest.raises(ValueError, match="not a list of numbers"):
        dataset.pack("c", 2)
