"""Side features, looked up by id."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa

from gpuloader._base.arguments import name_list
from gpuloader._base.errors import DataError, unknown_column
from gpuloader._dataset.dataset import Dataset
from gpuloader._dataset.readers import Reader
from gpuloader._table import Array, Column, Field, Schema, TensorTable, nested, unnested
from gpuloader._table.casting import can_hold, is_valid_fill
from gpuloader._table.devices import device_of, to_device, using_device
from gpuloader._table.rows import no_rows, select_columns, take_from, to_plain, with_padding
from gpuloader._table.text import text_type
from gpuloader._transforms.columnwise import Columnwise, flat, shape_of
from gpuloader._transforms.index import Index, as_keys, first_where
from gpuloader._transforms.side_table import CachedRows, HeldRows, side_table_of


class Join(Columnwise):
    """Adds side features by id, as `column.feature`, for a scalar id or every item of a list.

    Args:
        table: Anything that `Dataset` takes. It is read now and held in memory, unless it is
            cached already. Its columns may be scalars, arrays, text or lists.
        on: The table's column of integer or text ids. Each id may be there only once.
        select: The features to add. By default, all the table's other columns.
        unknown: What an id gets that the table lacks: an "error", or a number as the fill, or a
            dict of fills by feature. Lists are then empty, and text with no fill is null.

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
            needed = None if features is None else dict.fromkeys([on, *features])
            table = Dataset(table, columns=needed)
        reader = table._reader
        if reader.is_random or reader.is_redrawn:
            raise ValueError("Join: the table is random; join one whose rows are fixed")
        keys = self._keys_of(reader, on)
        schema = self._features_of(reader.schema, on, features)
        self._set_up(keys, side_table_of(reader, schema), unknown)

    def _set_up(self, keys: pa.Array, rows: HeldRows | CachedRows, unknown: Any) -> None:
        self._index, self._rows = Index(keys, "the table", are_distinct=True), rows
        self._fills = _fills_by_feature(unknown, rows.schema)
        self._fill_row = None if self._fills is None else _row_of(self._fills, rows.schema)
        # A list that `Pad` has seen in the table comes out as an array.
        self._features = with_padding(no_rows(rows.schema), rows.schema)[1]

    def _keys_of(self, reader: Reader, on: str) -> pa.Array:
        if on not in reader.schema:
            raise unknown_column(on, reader.schema, "on", "the table")
        field = reader.schema[on]
        self._require_ids(field)
        if field.is_list or field.shape:
            raise self._unfit(field, "one id a row")
        with using_device(reader.device):
            ids = to_plain(reader.project([on]).take(np.arange(reader.rows)))[on]
        keys = as_keys(ids, "on")
        _require_distinct(keys, reader, on)
        return keys

    def _features_of(self, schema: Schema, on: str, select: list[str] | None) -> Schema:
        names = [name for name in schema if name != on] if select is None else []
        for wanted in select or ():
            # The name of a struct stands for all its fields.
            matches = [name for name in schema if f"{name}.".startswith(f"{wanted}.")]
            if not matches:
                raise unknown_column(wanted, schema, "select", "the table")
            names += matches
        if not names:
            raise ValueError(f"Join: there is no feature to add beside {on!r}; select at least one")
        for field in (schema[name] for name in names):
            if field.padding and not field.padding.width:
                raise self._unfit(field, "of one width; give its Pad a length")
        return Schema(schema[name] for name in dict.fromkeys(names))

    def _arguments(self) -> dict[str, Any]:
        return {
            "columns": self.columns,
            "keys": self._index.keys,
            "features": list(self._rows.schema.values()),
            "table": self._rows.whole(),
            "unknown": "error" if self._fills is None else self._fills,
        }

    @classmethod
    def _from_arguments(cls, **arguments: Any) -> Self:
        join, keys = cls.__new__(cls), arguments["keys"]
        Columnwise.__init__(join, arguments["columns"])
        table = TensorTable._unchecked(arguments["table"], len(keys))
        join._set_up(keys, HeldRows(table, Schema(arguments["features"])), arguments["unknown"])
        return join

    def _for_serving(self, present: Collection[str]) -> Self | None:
        self._index.prepare_for_few_values()
        return super()._for_serving(present)

    def _cache_key_parts(self) -> Any:
        return self.columns, self._index.keys, self._rows.cache_key_parts(), self._fills

    def _fields(self, schema: Schema) -> Mapping[str, Field]:
        fields = {}
        for ids in self._inputs(schema):
            self._require_ids(ids)
            if not self._index.suits(ids):
                wanted = f"like the table's {self._index.keys.type} ids; cast one with dtypes="
                raise self._unfit(ids, wanted)
            for feature in self._features.values():
                name = self._new_name(schema, f"{ids.name}.{feature.name}")
                fields[name] = replace(self._joined_field(ids, feature), name=name)
        return fields

    def _joined_field(self, ids: Field, feature: Field) -> Field:
        if not (feature.is_list or feature.is_text):
            padding = ids.padding and ids.padding._replace(value=0)
            shape = ids.shape + feature.shape
            return replace(feature, shape=shape, depth=ids.depth, padding=padding)
        if ids.padding:
            raise self._unfit(ids, f"unpadded, as {feature.name!r} needs; put Join before Pad")
        # An array cannot hold lists or text, so each axis of the ids becomes a list.
        return replace(feature, depth=ids.depth + len(ids.shape) + feature.depth)

    def _columns(self, table: TensorTable) -> Mapping[str, Column]:
        columns = {}
        for name in self.columns:
            ids, offsets = unnested(table[name])
            found = self._rows_for(flat(ids), name)
            if not isinstance(ids, pa.Array):
                found = found._on(device_of(ids))
            for feature in self._features.values():
                column = _shaped_like(shape_of(ids), offsets, found[feature.name], feature)
                columns[f"{name}.{feature.name}"] = column
        return columns

    def _rows_for(self, ids: Array, name: str) -> TensorTable:
        """A row of features for each of the flat `ids`."""
        places = to_device(self._index.find(ids, 0, -1), None)
        if not len(places) or places.min() >= 0:
            return with_padding(self._rows.take(places), self._rows.schema)[0]
        is_known = places >= 0
        if self._fill_row is None:
            raise DataError(
                f"column {name!r} holds {first_where(ids, ~is_known)!r}, which the joined table "
                "lacks; give such ids a fill, as in unknown=0"
            )
        # The fills are the one row of the first table, and the known rows are the second.
        tables = [self._fill_row]
        if is_known.any():
            known = self._rows.take(places[is_known])._on_host()
            tables.append(select_columns(to_plain(known), self._rows.schema))
        rows = (np.cumsum(is_known) - 1) * is_known
        filled = take_from(tables, is_known.astype(np.uint32), rows)
        return with_padding(filled, self._rows.schema)[0]


def _require_distinct(keys: pa.Array, reader: Reader, on: str) -> None:
    if keys.null_count:
        row = keys.is_null().index(True).as_py()
        problem, remedy = "a null", "leave that row out with filter="
    elif len(keys.unique()) < len(keys):
        # Ids are numbered as they first appear, so the first repeat is not its own row's number.
        numbers = keys.dictionary_encode().indices.to_numpy()
        row = int((numbers != np.arange(len(keys))).argmax())
        problem, remedy = f"{keys[row].as_py()!r} more than once", "keep one row for each id"
    else:
        return
    partition = int(np.searchsorted(reader.first_rows, row, "right")) - 1
    raise DataError(f"{reader.describe(partition)}: Join's column {on!r} has {problem}; {remedy}")


def _fills_by_feature(unknown: Any, features: Schema) -> dict[str, Any] | None:
    """The fill of each feature that is not a list, or None if an unknown id is an error."""
    if isinstance(unknown, str) and unknown == "error":
        return None
    singles = [field for field in features.values() if not field.is_list]
    if can_hold(np.dtype(float), unknown):
        unknown = {field.name: unknown for field in singles if not field.is_text}
    if not isinstance(unknown, Mapping):
        raise ValueError(f"unknown must be 'error', a number or a dict of fills, not {unknown!r}")
    for name in unknown:
        if name not in features:
            raise unknown_column(name, features, "unknown", "the joined features")
        if features[name].is_list:
            raise ValueError(f"unknown: {name!r} is a list, which is always left empty; omit it")
    fills = {}
    for field in singles:
        fill = unknown.get(field.name)
        if not (is_valid_fill(field, fill) or (field.is_text and fill is None)):
            raise ValueError(
                f"unknown: feature {field.name!r} is {field.type}, which cannot hold {fill!r}; "
                "pass a dict with a fill for each feature"
            )
        fills[field.name] = fill.item() if isinstance(fill, np.generic) else fill
    return fills


def _row_of(fills: Mapping[str, Any], features: Schema) -> TensorTable:
    columns = dict(no_rows(features))
    for name, field in features.items():
        if field.is_list:
            columns[name] = nested(columns[name].values, [np.zeros(2, np.int64)])
        elif field.is_text:
            columns[name] = pa.array([fills[name]], text_type(field))
        else:
            columns[name] = np.full((1, *field.shape), fills[name], field.dtype)
    return TensorTable._unchecked(columns, 1)


def _shaped_like(
    shape: tuple[int, ...], offsets: list[Array], found: Column, feature: Field
) -> Column:
    """`found` has a row for each id. Group them as the ids' `shape` and `offsets` do."""
    device = None if feature.is_text else device_of(unnested(found)[0])
    levels = list(offsets)
    if feature.is_list or feature.is_text:
        for axis in range(1, len(shape)):
            levels.append(np.arange(np.prod(shape[:axis]) + 1) * shape[axis])
    else:
        values = unnested(found)[0]
        found = values.reshape(shape + values.shape[1:])
    return nested(found, [to_device(level, device) for level in levels])
