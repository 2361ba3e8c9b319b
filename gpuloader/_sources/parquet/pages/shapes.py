"""Which columns our decoder takes, and the Arrow arrays that it makes of them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuloader._sources.parquet.pages import SLACK

# By Parquet's numbers. With others, Arrow would not tell us of a page that came out too short.
CODECS = {0: "uncompressed", 1: "snappy", 6: "zstd"}
_STORED_AS = {
    "INT32": (pa.int32(), pa.uint32(), pa.date32()),
    "INT64": (pa.int64(), pa.uint64()),
    "FLOAT": (pa.float32(),),
    "DOUBLE": (pa.float64(),),
}
_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType


class UnusualError(Exception):
    """Arrow must read this."""


class Shape(NamedTuple):
    """`layout` has a value's bytes, and the definition levels of a value and of an empty list."""

    slot: int
    type: pa.DataType
    item: pa.DataType
    is_list: bool
    layout: tuple[int, int, int]

    @classmethod
    def of(cls, slot: int, field: pa.Field, stored: Any) -> Shape | None:
        is_list = isinstance(field.type, _LISTS)
        item = field.type.value_field if is_list else field
        is_time = pa.types.is_timestamp(item.type) and stored.physical_type == "INT64"
        levels = int(is_list), is_list * (field.nullable + 1) + item.nullable
        if (stored.max_repetition_level, stored.max_definition_level) != levels or not (
            is_time or item.type in _STORED_AS.get(stored.physical_type, ())
        ):
            return None
        layout = item.type.byte_width, levels[1], int(field.nullable) if is_list else -1
        is_uneven = is_list and not isinstance(field.type, pa.FixedSizeListType)
        kind = pa.large_list(item) if is_uneven else field.type
        return cls(slot, kind, item.type, is_list, layout)

    def buffers(self, levels: int, rows: int) -> list[pa.Buffer | None]:
        """For the values and their validity, and then the same for the lists."""
        sizes = levels * self.layout[0], levels // 8, rows * 8, rows // 8
        made = [pa.allocate_buffer(size + SLACK) for size in sizes[: 4 if self.is_list else 2]]
        return made if self.is_list else [*made, None, None]

    def array(
        self, buffers: list[Any], count: int, rows: int, null_values: int, null_rows: int
    ) -> pa.Array:
        values, valid_values, offsets, valid_rows = buffers
        own = [valid_values if null_values else None, values]
        items = pa.Array.from_buffers(self.item, count, own, null_values)
        if not self.is_list:
            return items
        own = [valid_rows if null_rows else None, offsets]
        if isinstance(self.type, pa.FixedSizeListType):
            own, lengths = own[:1], np.diff(np.frombuffer(offsets, np.int64, rows + 1))
            if null_rows or (lengths != self.type.list_size).any():
                raise UnusualError
        return pa.Array.from_buffers(self.type, rows, own, null_rows, children=[items])
