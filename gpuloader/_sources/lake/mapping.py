"""Finds which of a table's columns each column of a file holds, whatever the file calls it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable

import pyarrow as pa

from gpuloader._base.errors import DataError
from gpuloader._sources.parquet.renames import Renames, child_fields

# This hides a field that the table no longer has. No table has a column whose name begins so.
_DROPPED_PREFIX = "\0dropped "


class ColumnMapping(ABC):
    """Matches the fields of a file to those of its table by a key, which is an id or a name."""

    @abstractmethod
    def keys_of_table_field(self, field: pa.Field) -> Iterable[Hashable]:
        """Return the keys that a field of the table may have in a file."""

    @abstractmethod
    def key_of_file_field(self, field: pa.Field) -> Hashable:
        """Return the key of a field in a file."""

    def has_default(self, field: pa.Field) -> bool:
        """Return whether a field of the table is anything but null in the files that lack it."""
        return False

    def renames(self, file_fields: Iterable[pa.Field], table_fields: Iterable[pa.Field]) -> Renames:
        """Return the table's name for each of a file's fields, and for the fields inside them."""
        table_field_by_key = {
            key: field for field in table_fields for key in self.keys_of_table_field(field)
        }
        renames = Renames({}, {})
        for field in file_fields:
            table_field = table_field_by_key.get(self.key_of_file_field(field))
            if table_field is None:
                renames.names[field.name] = _DROPPED_PREFIX + field.name
            else:
                renames.names[field.name] = table_field.name
                renames.inner[field.name] = self._renames_inside(field.type, table_field.type)
        return renames

    def _renames_inside(self, file_type: pa.DataType, table_type: pa.DataType) -> Renames:
        file_children = child_fields(file_type)
        table_children = child_fields(table_type)
        if pa.types.is_struct(file_type) and pa.types.is_struct(table_type):
            renames = self.renames(file_children, table_children)
            for child in filter(self.has_default, table_children):
                if child.name not in renames.names.values():
                    raise DataError(
                        f"it lacks the struct field {child.name!r}, whose default value cannot "
                        "be applied; rewrite the table's data files"
                    )
            return renames
        # The items of a list, and the keys and values of a map, are matched by position.
        inner = {
            file_child.name: self._renames_inside(file_child.type, table_child.type)
            for file_child, table_child in zip(file_children, table_children, strict=False)
        }
        return Renames({}, inner)


def field_id(field: pa.Field, key: bytes = b"PARQUET:field_id") -> int | None:
    """Return the id that a field's metadata has under `key`, if it has one."""
    text = (field.metadata or {}).get(key)
    return None if text is None else int(text)
