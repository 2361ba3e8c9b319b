"""Offsets that a user's code has broken are an error before a kernel follows them."""

import numpy as np
import pyarrow as pa
import pytest

from gpuloader import Dataset, Loader, Ragged, Source, TensorTable
from gpuloader.transforms import Pad
from tests.helpers import column_of


def lists(rows=400):
    return {"id": np.arange(rows), "items": Ragged(np.arange(4 * rows), np.arange(rows + 1) * 4)}


def fewer_values(items):
    items.values = items.values[:-1]


def beyond_the_end(items):
    items.offsets[1] = 1 << 40


def negative(items):
    items.offsets[1] = -5


def late_start(items):
    items.offsets[0] = 1


def floats(items):
    items.offsets = items.offsets.astype("float64")


def broken_inside(items):
    items.values = Ragged(items.values, np.arange(len(items.values) + 1))
    items.values.offsets[1] = 1 << 40


DAMAGES = [fewer_values, beyond_the_end, negative, late_start, floats, broken_inside]


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("first_row", [0, 399])
@pytest.mark.parametrize("place", ["dataset", "loader"])
def test_a_transform_that_breaks_them_is_named(device, damage, first_row, place):
    def careless(table):
        if int(table["id"].max()) >= first_row:  # a late row is not in the trial
            damage(table["items"])
        return table

    data = Dataset(lists())
    with pytest.raises(ValueError, match=r"careless.*'items' is a broken Ragged"):
        if place == "dataset":
            list(Loader(data.map(careless), 8, shuffle=True))
        else:
            list(Loader(data, 8, shuffle=True, transforms=[careless]))
    assert column_of(Loader(data, 8), "items") == lists()["items"].tolist()


def test_offsets_of_another_integer_type_are_fine(device):
    def narrowed(table):
        table["items"].offsets = table["items"].offsets.astype("int32")
        return table

    loader = Loader(lists(), 8, transforms=[narrowed])
    assert column_of(loader, "items") == lists()["items"].tolist()


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("use", [Dataset, Pad("items", 3), lambda t: len(Dataset(iter([t])))])
def test_a_ragged_that_was_changed_after_it_was_made(damage, use):
    table = TensorTable(lists())
    damage(table["items"])
    with pytest.raises(ValueError, match="'items' is a broken Ragged"):
        use(table)


def test_arrow_arrays_whose_offsets_decrease():
    offsets = pa.py_buffer(np.array([0, 1 << 20, 3], np.int32))
    items = pa.Array.from_buffers(
        pa.list_(pa.int64()), 2, [None, offsets], children=[pa.array([1, 2, 3])]
    )
    table = pa.table({"items": items})

    class Broken(Source):
        schema, partition_rows = table.schema, [2]

        def read(self, partition, columns):
            return table

    for source in (table, Broken(), table.to_reader()):
        with pytest.raises(ValueError, match="'items' is not a valid Arrow array"):
            list(Loader(source, 2, shuffle=True))
