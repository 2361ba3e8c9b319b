"""`TensorTable`: equally long columns, by name."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from gpuloader._base.errors import unknown_column
from gpuloader._table.arrow import column_from_arrow, column_to_arrow
from gpuloader._table.checking import validate_arrow_offsets
from gpuloader._table.dataframes import (
    named_columns,
    require_equal_lengths,
    require_unique,
    to_table,
)
from gpuloader._table.device_table import DeviceTable
from gpuloader._table.devices import (
    common_device,
    device_name,
    ordinal_of,
    to_device,
)
from gpuloader._table.leaves import leaves_in
from gpuloader._table.ragged import (
    Array,
    Column,
    Ragged,
    as_column_array,
    is_text,
    nest,
    text_kind,
    unnest,
)
from gpuloader._table.schema import Field, Schema, describe_table, flat_names


class TensorTable(Mapping[str, Any]):
    """A mapping of name to array or `Ragged`, all equally long and on one device.

    Strings, binary and other Python values are arrays of objects, and always on the host.

    >>> table = TensorTable({"age": [31, 47], "items": Ragged([5, 6, 7], [0, 1, 3])})
    >>> table, table["items"].tolist()
    (TensorTable(2 rows, age: int64, items: list<int64>), [[5], [6, 7]])
    """

    __slots__ = ("_columns", "_num_rows")

    def __init__(self, columns: Mapping[str, Column]) -> None:
        if not isinstance(columns, Mapping):
            raise TypeError(
                f"a TensorTable is made of a dict of arrays, not of a {type(columns).__name__}; "
                "see from_arrow and from_df"
            )
        self._columns: dict[str, Column] = {}
        for name, column in columns.items():
            if not isinstance(name, str):
                raise TypeError(f"column names must be strings, not {name!r}")
            if not isinstance(column, Ragged):
                column = as_column_array(column, f"column {name!r}")
            self._columns[name] = column
        self._num_rows = require_equal_lengths(self._columns)
        _ = self.schema  # refuses names that would collide in `to_dict`
        _ = self.device  # refuses columns on several devices

    @classmethod
    def _unchecked(cls, columns: dict[str, Column], num_rows: int) -> TensorTable:
        """Wrap columns as they are, with no copy, conversion or validation."""
        table = cls.__new__(cls)
        table._columns = columns
        table._num_rows = num_rows
        return table

    @classmethod
    def from_arrow(cls, table: pa.Table | pa.RecordBatch) -> TensorTable:
        """Convert an Arrow table, sharing its memory where possible.

        >>> TensorTable.from_arrow(pa.table({"items": [[1, 2], [3]]}))
        TensorTable(2 rows, items: list<int64>)
        """
        if not isinstance(table, pa.Table | pa.RecordBatch):
            raise TypeError(f"expected a pyarrow.Table, not {type(table).__name__}")
        require_unique(table.column_names)
        for name, column in zip(table.column_names, table.columns, strict=True):
            validate_arrow_offsets(name, column)
        if isinstance(table, pa.RecordBatch):
            table = pa.table(table)
        return cls._from_source_table(table)

    @classmethod
    def _from_source_table(cls, table: pa.Table | DeviceTable) -> TensorTable:
        """Convert each leaf of a validated table to a column of its default type."""
        leaves = leaves_in(table.schema)
        require_unique(leaf.name for leaf in leaves)
        columns = {}
        for leaf in leaves:
            field = leaf.field()
            converted = column_from_arrow(table[leaf.path[0]], leaf.path, field)
            values, levels = unnest(converted.column)
            if field.is_text:
                values = values.to_numpy(zero_copy_only=False)
            columns[leaf.name] = nest(values, levels)
        return cls(columns)

    @classmethod
    def from_df(cls, frame: Any) -> TensorTable:
        """Convert a pandas, polars or cuDF dataframe on its device. An index is left out.

        >>> import pandas
        >>> TensorTable.from_df(pandas.DataFrame({"age": [31, 47]}))
        TensorTable(2 rows, age: int64)
        """
        columns = named_columns(frame)
        if columns is None:
            raise TypeError(f"expected a DataFrame, not {type(frame).__name__}")
        return cls._from_source_table(to_table(columns))

    @property
    def num_rows(self) -> int:
        """The number of rows. `len` counts the columns, as for a dict."""
        return self._num_rows

    @property
    def nbytes(self) -> int:
        """The size of its arrays. Text counts as a pointer for each value."""
        return sum(column.nbytes for column in self._columns.values())

    @property
    def schema(self) -> Schema:
        """The types of its arrays."""
        fields = []
        for name, column in self._columns.items():
            values, levels = unnest(column)
            kind = text_kind(values) if is_text(values) else "number"
            fields.append(Field(name, values.dtype, values.shape[1:], len(levels), kind))
        return Schema(fields)

    @property
    def device(self) -> str:
        """The device that it is on: "cpu" or "cuda:N"."""
        values = {name: unnest(column)[0] for name, column in self._columns.items()}
        numbers = {name: array for name, array in values.items() if not is_text(array)}
        return device_name(common_device(numbers))

    def to(self, device: Any) -> TensorTable:
        """Return the table on "cpu", "cuda" or "cuda:N". It is copied unless it is there.

        >>> TensorTable({"age": [31, 47]}).to("cpu").device
        'cpu'
        """
        ordinal = ordinal_of(device)
        return self if device_name(ordinal) == self.device else self._on(ordinal)

    def _on(self, ordinal: int | None) -> TensorTable:
        """Return a plain table with the numbers on a GPU, or on the host for None."""
        return self._with_arrays(lambda array: to_device(array, ordinal))

    def _on_host(self) -> TensorTable:
        return self._on(None)

    def _with_arrays(self, convert: Callable[[Array], Array]) -> TensorTable:
        """Apply `convert` to all values and offsets, except those of text columns."""
        columns = dict(self._columns)
        for name, column in self._columns.items():
            values, levels = unnest(column)
            if not (is_text(values) or isinstance(values, pa.Array)):
                columns[name] = nest(convert(values), list(map(convert, levels)))
        return TensorTable._unchecked(columns, self._num_rows)

    def to_dict(self) -> dict[str, Array]:
        """Return plain arrays. A list column becomes `name__values` and `name__offsets`.

        Each further level of lists adds one: `name__offsets_1`, and so on inwards.

        >>> TensorTable({"x": Ragged([5, 6, 7], [0, 1, 3])}).to_dict()
        {'x__values': array([5, 6, 7]), 'x__offsets': array([0, 1, 3])}
        """
        arrays: dict[str, Array] = {}
        for name, column in self._columns.items():
            values, levels = unnest(column)
            arrays.update(zip(flat_names(name, len(levels)), (values, *levels), strict=True))
        return arrays

    def to_arrow(self) -> pa.Table:
        """Convert to an Arrow table on the host, sharing memory where possible.

        >>> TensorTable({"x": Ragged([5, 6, 7], [0, 1, 3])}).to_arrow().to_pydict()
        {'x': [[5], [6, 7]]}
        """
        return pa.table({name: column_to_arrow(column) for name, column in self.to("cpu").items()})

    def to_df(self) -> Any:
        """Convert to a pandas dataframe.

        >>> int(TensorTable({"age": [31, 47]}).to_df()["age"].sum())
        78
        """
        return self.to_arrow().to_pandas()

    def __getitem__(self, name: str) -> Any:
        try:
            return self._columns[name]
        except KeyError:
            raise KeyError(*unknown_column(name, self, "lookup", "the table").args) from None

    def get(self, key: str, default: Any = None) -> Any:
        """Return a column, or `default` if there is none of that name.

        >>> TensorTable({"age": [31, 47]}).get("weight", 1)
        1
        """
        # `Mapping.get` would go through `__getitem__`, which searches for a similar name.
        return self._columns.get(key, default)

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        return f"TensorTable({describe_table(self.num_rows, self.schema)})"
