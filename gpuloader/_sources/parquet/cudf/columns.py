"""Which columns of a row group cuDF can decode, and at what size."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from gpuloader._base.settings import setting
from gpuloader._kernels.parquet.records import GZIP, SNAPPY, UNCOMPRESSED, ZSTD
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._sources.parquet.footers import FileSchema, ParquetFile
from gpuloader._table import Array, Field
from gpuloader._table.device_table import served_field

_CODECS = {UNCOMPRESSED, SNAPPY, GZIP, ZSTD}
# In Thrift's compact form: a page header's three integers, then a fourth, which is the checksum.
_HEADER_WITH_CHECKSUM = re.compile(rb"(\x15[\x80-\xff]*[\x00-\x7f]){3}\x15")
_HEADER_BYTES = 20


class ServedColumns:
    """Those of one layout whose types suit cuDF. `fields` has them as the files store them."""

    def __init__(self, layout: FileSchema, selected: list[SelectedColumn]) -> None:
        stored = (_stored_field(layout, column) for column in selected)
        self.fields: Mapping[str, Field] = {field.name: field for field in stored if field}
        self.slots = np.array([layout.slots[name,] for name in self.fields], np.int64)
        self._item_bytes = np.array([field.dtype.itemsize for field in self.fields.values()], int)

    def bytes_of(self, values: Array) -> Array:
        """Before any cast. `values` counts those of each chunk, by row group and slot."""
        return values[..., self.slots] @ self._item_bytes

    def names_in(self, file: ParquetFile, index: int) -> tuple[str, ...]:
        """Those whose pages suit it too, in one row group."""
        if file.store.is_remote or not self.fields:
            return ()
        file.require_unchanged()
        codecs = file.chunks.codec[index, self.slots].tolist()
        checksums = _need_checking(file, file.chunks.start[index, self.slots].tolist())
        return tuple(
            name
            for name, codec, needs_checking in zip(self.fields, codecs, checksums, strict=True)
            if codec in _CODECS and not needs_checking
        )


def _stored_field(layout: FileSchema, column: SelectedColumn) -> Field | None:
    name, wanted = column.path[0], column.field
    # cuDF would take a dot for a path into a struct.
    if wanted.kind != "number" or "." in name or column.path != (name,):
        return None
    # cuDF is asked by name, and knows only the names in the file.
    if name not in layout.leaves or (layout.renames and layout.renames.names.get(name) != name):
        return None
    field = served_field(name, layout.schema.field(name).type)
    return field if field and (field.depth, field.shape) == (wanted.depth, wanted.shape) else None


def _need_checking(file: ParquetFile, starts: list[int]) -> list[bool]:
    """cuDF verifies no checksums, so pages that have them are the host's, unless users opt out."""
    if setting("GPULOADER_CUDF") == "unchecked":
        return [False] * len(starts)
    headers = [file.read(start, min(start + _HEADER_BYTES, file.size)) for start in starts]
    return [bool(_HEADER_WITH_CHECKSUM.match(header)) for header in headers]
