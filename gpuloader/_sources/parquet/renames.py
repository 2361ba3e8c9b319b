"""Renaming a file's columns, and the fields inside them, to the names that a table has for them."""

from __future__ import annotations

from typing import NamedTuple

import pyarrow as pa

from gpuloader._table.leaves import LISTS

_VARIABLE_SIZE = -1  # for `pa.list_`


class Renames(NamedTuple):
    """How to rename some sibling fields. Both dicts are keyed by the names in the file.

    `names` has the fields' new names, and `inner` has the renames of their own child fields.
    """

    names: dict[str, str]
    inner: dict[str, Renames]

    def rename_schema(self, schema: pa.Schema) -> pa.Schema:
        return pa.schema(map(self._rename_field, schema), schema.metadata)

    def rename_table(self, table: pa.Table) -> pa.Table:
        """Rename a table, which may have only some of the columns and fields, with no copy."""
        schema = self.rename_schema(table.schema)
        columns = [
            column if column.type == arrow_type else _view_as(column, arrow_type)
            for column, arrow_type in zip(table.columns, schema.types, strict=True)
        ]
        return pa.table(columns, schema.names)

    def _rename_field(self, field: pa.Field) -> pa.Field:
        renamed = field.with_name(self.names.get(field.name, field.name))
        inner = self.inner.get(field.name)
        if inner is None:
            return renamed
        return renamed.with_type(inner._rename_children(field.type))

    def _rename_children(self, arrow_type: pa.DataType) -> pa.DataType:
        children = [self._rename_field(child) for child in child_fields(arrow_type)]
        if pa.types.is_struct(arrow_type):
            return pa.struct(children)
        if pa.types.is_map(arrow_type):
            return pa.map_(*children)
        if pa.types.is_large_list(arrow_type):
            return pa.large_list(*children)
        if pa.types.is_list(arrow_type) or pa.types.is_fixed_size_list(arrow_type):
            return pa.list_(*children, getattr(arrow_type, "list_size", _VARIABLE_SIZE))
        return arrow_type


def child_fields(arrow_type: pa.DataType) -> list[pa.Field]:
    """Return a struct's fields, a map's key and value, or a list's item."""
    if pa.types.is_struct(arrow_type):
        return list(arrow_type)
    if pa.types.is_map(arrow_type):
        return [arrow_type.key_field, arrow_type.item_field]
    if isinstance(arrow_type, LISTS):
        return [arrow_type.value_field]
    return []


def _view_as(column: pa.ChunkedArray, arrow_type: pa.DataType) -> pa.ChunkedArray:
    return pa.chunked_array([chunk.view(arrow_type) for chunk in column.chunks], arrow_type)
