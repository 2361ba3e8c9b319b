"""These tests check that broken offsets are refused before a kernel uses them."""

import numpy as np
import pyarrow as pa
import pytest

from gpuloader import Dataset, Loader, Ragged, Source, TensorTable
from gpuloader.transforms import Pad
from tests.helpers import column_of


def make_columns(rows=400):
    """Return an id and a list of four items for each row."""
    return {"id": np.arange(rows), "items": Ragged(np.arange(4 * rows), np.arange(rows + 1) * 4)}


def drop_a_value(items):
    items.values = items.values[:-1]


def point_beyond_the_end(items):
    items.offsets[1] = 1 << 40


def make_an_offset_negative(items):
    items.offsets[1] = -5


def start_after_zero(items):
    items.offsets[0] = 1


def cast_offsets_to_float(items):
    items.offsets = items.offsets.astype("float64")


def break_an_inner_level(items):
    items.values = Ragged(items.values, np.arange(len(items.values) + 1))
    items.values.offsets[1] = 1 << 40


DAMAGES = [
    drop_a_value,
    point_beyond_the_end,
    make_an_offset_negative,
    start_after_zero,
    cast_offsets_to_float,
    break_an_inner_level,
]


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("first_row", [0, 399])
@pytest.mark.parametrize("place", ["dataset", "loader"])
def test_a_transform_that_breaks_offsets_is_named(device, damage, first_row, place):
    def careless(table):
        # The loader first tries a function on a few early rows, which row 399 is not among.
        if int(table["id"].max()) >= first_row:
            damage(table["items"])
        return table

    dataset = Dataset(make_columns())
    with pytest.raises(ValueError, match=r"careless.*'items' is a broken Ragged"):
        if place == "dataset":
            list(Loader(dataset.map(careless), 8, shuffle=True))
        else:
            list(Loader(dataset, 8, shuffle=True, transforms=[careless]))
    assert column_of(Loader(dataset, 8), "items") == make_columns()["items"].tolist()


def test_offsets_of_another_integer_type_are_fine(device):
    def narrow_offsets(table):
        table["items"].offsets = table["items"].offsets.astype("int32")
        return table

    loader = Loader(make_columns(), 8, transforms=[narrow_offsets])
    assert column_of(loader, "items") == make_columns()["items"].tolist()


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(
    "use", [Dataset, Pad("items", 3), lambda table: len(Dataset(iter([table])))]
)
def test_a_ragged_that_was_changed_after_it_was_made_is_refused(damage, use):
    table = TensorTable(make_columns())
    damage(table["items"])
    with pytest.raises(ValueError, match="'items' is a broken Ragged"):
        use(table)


def test_arrow_arrays_whose_offsets_decrease_are_refused():
    offsets = pa.py_buffer(np.array([0, 1 << 20, 3], np.int32))
    items = pa.Array.from_buffers(
        pa.list_(pa.int64()), 2, [None, offsets], children=[pa.array([1, 2, 3])]
    )
    table = pa.table({"items": items})

    class Broken(Source):
        schema = table.schema
        partition_rows = (2,)

        def read(self, partition, columns):
            return table

    for source in (table, Broken(), table.to_reader()):
        with pytest.raises(ValueError, match="'items' is not a valid Arrow array"):
            list(Loader(source, 2, shuffle=True))
