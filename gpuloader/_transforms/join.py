"""The transform that adds side features, which it looks up by id."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa

from gpuloader._base.arguments import name_list
from gpuloader._base.errors import DataError, unknown_column
from gpuloader._dataset.dataset import Dataset
from gpuloader._dataset.readers import Reader
from gpuloader._dataset.steps import Rng
from gpuloader._table import Array, Column, Field, Schema, TensorTable, nest, unnest
from gpuloader._table.casting import can_hold, is_valid_fill
from gpuloader._table.devices import device_of, to_device, using_device
from gpuloader._table.rows import empty_table, select_columns, take_from, to_plain, with_padding
from gpuloader._table.text import text_type
from gpuloader._transforms.columnwise import Columnwise, flatten, padding_like, shape_of
from gpuloader._transforms.index import Index, as_keys, first_flagged_value, first_repeat
from gpuloader._transforms.side_table import (
    InMemorySideTable,
    SideTable,
    open_side_table,
)


class Join(Columnwise):
    """Adds side features by id, as `column.feature`, for a scalar id or every item of a list.

    Args:
        table: Anything that `Dataset` takes. It is read now and held in memory, unless it is
            cached already. Its columns may be scalars, arrays, text or lists.
        on: The table's column of integer or text ids. Each id may be there only once.
        select: The features to add. By default, all the table's other columns.
        unknown: What to do with an id that is not in the table. "error" raises one. A number fills
            every numeric feature, and a dict such as `{"year": 0}` gives each feature its own fill.
            With either, list features are empty, and text with no fill is null.

    >>> films = {"id": [7, 8], "year": [1999, 2004]}
    >>> joined = Join("seen", films, on="id", unknown=0)({"seen": Ragged([8, 7, 9], [0, 2, 3])})
    >>> joined["seen.year"].tolist()
    [[2004, 1999], [0]]
    """

    def __init__(
        self,
        columns: str | Iterable[str],
        table: Any,
        on: str,
        *,
        select: str | Iterable[str] | None = None,
        unknown: Literal["error"] | float | Mapping[str, Any] = "error",
    ) -> None:
        super().__init__(columns)
        (on,) = name_list("on", [on])
        features = None if select is None else name_list("select", select)
        if not isinstance(table, Dataset):
            needed_columns = None if features is None else dict.fromkeys([on, *features])
            table = Dataset(table, columns=needed_columns)
        reader = table._reader
        if reader.is_random or reader.changes_each_epoch:
            raise ValueError("Join: the table is random; join one whose rows are fixed")
        keys = self._read_keys(reader, on)
        schema = self._select_features(reader.schema, on, features)
        self._set_up(keys, open_side_table(reader, schema), unknown)

    def _set_up(self, keys: pa.Array, side_table: SideTable, unknown: Any) -> None:
        """Finish a new or a loaded join. Row `i` of `side_table` has the features of `keys[i]`."""
        schema = side_table.schema
        self._index = Index(keys, "the table", are_distinct=True)
        self._side_table = side_table
        self._fills = _fills_by_feature(unknown, schema)
        self._fill_row = None if self._fills is None else _make_fill_row(self._fills, schema)
        # A list that `Pad` has seen in the table comes out as an array.
        _, self._features = with_padding(empty_table(schema), schema)

    def _read_keys(self, reader: Reader, on: str) -> pa.Array:
        """Read the table's column of ids, which must be distinct and not null."""
        if on not in reader.schema:
            raise unknown_column(on, reader.schema, "on", "the table")
        field = reader.schema[on]
        self._require_ids(field)
        if field.is_list or field.shape:
            raise self._wrong_type(field, "one id a row")
        with using_device(reader.device):
            ids = to_plain(reader.project([on]).take(np.arange(reader.rows)))[on]
        keys = as_keys(ids, "on")
        _require_distinct(keys, reader, on)
        return keys

    def _select_features(self, schema: Schema, on: str, select: list[str] | None) -> Schema:
        """Return the table's columns that `select` names, or else all but the ids."""
        if select is None:
            names = [name for name in schema if name != on]
        else:
            names = [name for wanted in select for name in _matching_columns(schema, wanted)]
        if not names:
            raise ValueError(f"Join: there is no feature to add beside {on!r}; select at least one")
        fields = [schema[name] for name in dict.fromkeys(names)]
        for field in fields:
            if field.padding and not field.padding.width:
                raise self._wrong_type(field, "of one width; give its Pad a length")
        return Schema(fields)

    def _arguments(self) -> dict[str, Any]:
        return {
            "columns": self.columns,
            "keys": self._index.keys,
            "features": list(self._side_table.schema.values()),
            "table": self._side_table.all_columns(),
            "unknown": "error" if self._fills is None else self._fills,
        }

    @classmethod
    def _from_arguments(cls, **arguments: Any) -> Self:
        keys = arguments["keys"]
        if any(len(column) != len(keys) for column in arguments["table"].values()):
            raise ValueError("a Join does not have a row of features for each key")
        table = TensorTable._unchecked(arguments["table"], len(keys))
        side_table = InMemorySideTable(table, Schema(arguments["features"]))
        join = cls.__new__(cls)  # `__init__` would read a dataset
        Columnwise.__init__(join, arguments["columns"])
        join._set_up(keys, side_table, arguments["unknown"])
        return join

    def _for_serving(self, present: Collection[str]) -> Self | None:
        self._index.prepare_for_few_values()
        return super()._for_serving(present)

    def _cache_key_parts(self) -> Any:
        return self.columns, self._index.keys, self._side_table.cache_key_parts(), self._fills

    def _fields(self, schema: Schema) -> Mapping[str, Field]:
        fields = {}
        for ids in self._input_fields(schema):
            self._require_ids(ids)
            if not self._index.accepts(ids):
                wanted = f"like the table's {self._index.keys.type} ids; cast one with dtypes="
                raise self._wrong_type(ids, wanted)
            for feature in self._features.values():
                name = self._new_name(schema, f"{ids.name}.{feature.name}")
                fields[name] = replace(self._joined_field(ids, feature), name=name)
        return fields

    def _joined_field(self, ids: Field, feature: Field) -> Field:
        """Return the type that a feature has once it is looked up for a column of ids."""
        if not (feature.is_list or feature.is_text):
            padding = padding_like(ids, value=0)
            shape = ids.shape + feature.shape
            return replace(feature, shape=shape, depth=ids.depth, padding=padding)
        if ids.padding:
            raise self._wrong_type(ids, f"unpadded, as {feature.name!r} needs; put Join before Pad")
        # An array cannot hold lists or text, so each axis of the ids becomes a list.
        return replace(feature, depth=ids.depth + len(ids.shape) + feature.depth)

    def _new_columns(self, table: TensorTable, rng: Rng) -> Mapping[str, Column]:
        columns = {}
        for name in self.columns:
            ids, id_levels = unnest(table[name])
            features = self._look_up(flatten(ids), name)
            if not isinstance(ids, pa.Array):
                features = features._on(device_of(ids))
            id_shape = shape_of(ids)
            for field in self._features.values():
                column = _nest_like_ids(features[field.name], field, id_shape, id_levels)
                columns[f"{name}.{field.name}"] = column
        return columns

    def _look_up(self, ids: Array, name: str) -> TensorTable:
        """Return a row of features for each of the flat `ids` of the column `name`."""
        rows = to_device(self._index.find(ids, first_id=0, absent=-1), None)
        if not len(rows) or rows.min() >= 0:
            features = self._side_table.take(rows)
        elif self._fill_row is not None:
            features = self._take_or_fill(rows, self._fill_row)
        else:
            raise DataError(
                f"column {name!r} holds {first_flagged_value(ids, rows < 0)!r}, which the joined "
                "table lacks; give such ids a fill, as in unknown=0"
            )
        features, _ = with_padding(features, self._side_table.schema)
        return features

    def _take_or_fill(self, rows: Array, fill_row: TensorTable) -> TensorTable:
        """Take `rows` of the side table on the host, with `fill_row` wherever a row is -1."""
        is_known = rows >= 0
        # Table 0 is the one row of fills. Table 1 has the rows of the known ids, in their order.
        tables = [fill_row]
        if is_known.any():
            known = self._side_table.take(rows[is_known])._on_host()
            tables.append(select_columns(to_plain(known), self._side_table.schema))
        table_indices = is_known.astype(np.uint32)
        rows_in_table = np.where(is_known, np.cumsum(is_known) - 1, 0)
        return take_from(tables, table_indices, rows_in_table)


def _matching_columns(schema: Schema, wanted: str) -> list[str]:
    """Return the columns that a name in `select` stands for. A struct stands for all its fields."""
    matches = [name for name in schema if name == wanted or name.startswith(f"{wanted}.")]
    if not matches:
        raise unknown_column(wanted, schema, "select", "the table")
    return matches


def _require_distinct(keys: pa.Array, reader: Reader, on: str) -> None:
    """Raise a `DataError` that names the file of the first null or repeated key."""
    if keys.null_count:
        row = keys.is_null().index(True).as_py()
        problem = "a null; leave that row out with filter="
    elif (row := first_repeat(keys)) is not None:
        problem = f"{keys[row].as_py()!r} more than once; keep one row for each id"
    else:
        return
    partition = int(np.searchsorted(reader.first_rows, row, "right")) - 1
    raise DataError(f"{reader.describe(partition)}: Join's column {on!r} has {problem}")


def _fills_by_feature(unknown: Any, features: Schema) -> dict[str, Any] | None:
    """Return the fill of each feature that is not a list, or None if unknown ids are an error."""
    if isinstance(unknown, str) and unknown == "error":
        return None
    non_lists = [field for field in features.values() if not field.is_list]
    is_number = can_hold(np.dtype(float), unknown)
    if is_number:
        unknown = {field.name: unknown for field in non_lists if not field.is_text}
    if not isinstance(unknown, Mapping):
        raise ValueError(f"unknown must be 'error', a number or a dict of fills, not {unknown!r}")
    for name in unknown:
        if name not in features:
            raise unknown_column(name, features, "unknown", "the joined features")
        if features[name].is_list:
            raise ValueError(f"unknown: {name!r} is a list, which is always left empty; omit it")
    fills = {}
    for field in non_lists:
        fill = unknown.get(field.name)
        if not (is_valid_fill(field, fill) or (field.is_text and fill is None)):
            raise ValueError(
                f"unknown: feature {field.name!r} is {field.type}, which cannot hold {fill!r}; "
                "pass a dict with a fill for each feature"
            )
        fills[field.name] = fill.item() if isinstance(fill, np.generic) else fill
    return fills


def _make_fill_row(fills: Mapping[str, Any], features: Schema) -> TensorTable:
    """Return the one row that an unknown id gets: the fills, and empty lists."""
    columns = dict(empty_table(features))
    for name, field in features.items():
        if field.is_list:
            columns[name] = nest(columns[name].values, [np.zeros(2, np.int64)])
        elif field.is_text:
            columns[name] = pa.array([fills[name]], text_type(field))
        else:
            columns[name] = np.full((1, *field.shape), fills[name], field.dtype)
    return TensorTable._unchecked(columns, 1)


def _nest_like_ids(
    column: Column, field: Field, id_shape: tuple[int, ...], id_levels: list[Array]
) -> Column:
    """Give a feature, which has a row for each flat id, the axes and the lists of the ids."""
    values, _ = unnest(column)
    levels = list(id_levels)
    if field.is_list or field.is_text:
        # An array cannot hold lists or text, so each further axis becomes lists of one length.
        for axis in range(1, len(id_shape)):
            list_count = math.prod(id_shape[:axis])
            levels.append(np.arange(list_count + 1) * id_shape[axis])
    else:
        column = values.reshape(id_shape + values.shape[1:])
    device = None if field.is_text else device_of(values)
    return nest(column, [to_device(offsets, device) for offsets in levels])
