"""Which columns of a row group cuDF can decode, and at what size."""

from __future__ import annotations

import re

import numpy as np

from gpuloader._base.settings import setting
from gpuloader._kernels.parquet.records import GZIP, SNAPPY, UNCOMPRESSED, ZSTD
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._sources.parquet.footers import FileSchema, ParquetFile
from gpuloader._table import Array, Field
from gpuloader._table.device_table import device_field

_SUPPORTED_CODECS = {UNCOMPRESSED, SNAPPY, GZIP, ZSTD}
# In Thrift's compact protocol, 0x15 begins an i32 field whose id follows the previous one's, and
# the value is a varint. A page header has three such fields, and then a fourth if it has a CRC.
_HEADER_WITH_CHECKSUM = re.compile(rb"(\x15[\x80-\xff]*[\x00-\x7f]){3}\x15")
_HEADER_BYTES = 20


class CudfColumns:
    """The selected columns of one layout whose types cuDF can decode.

    `fields` has them by name, with the types that the files store. `slots` is in the same order.
    """

    def __init__(self, layout: FileSchema, selected: list[SelectedColumn]) -> None:
        self.fields: dict[str, Field] = {}
        for column in selected:
            if field := _field_for_cudf(layout, column):
                self.fields[field.name] = field
        self.slots = np.array([layout.slots[(name,)] for name in self.fields], np.int64)
        self._item_bytes = np.array([field.dtype.itemsize for field in self.fields.values()], int)

    def bytes_of(self, value_counts: Array) -> Array:
        """Return the decoded size of these columns, before any cast, for each row group.

        `value_counts` has the number of values in each chunk, by row group and slot.
        """
        return value_counts[..., self.slots] @ self._item_bytes

    def names_in(self, file: ParquetFile, index: int) -> tuple[str, ...]:
        """Return those of the columns whose pages, in one row group, cuDF can decode too."""
        if file.store.is_remote or not self.fields:
            return ()
        file.require_unchanged()
        codecs = file.chunks.codec[index, self.slots].tolist()
        starts = file.chunks.start[index, self.slots].tolist()
        checks = _need_checksum_checks(file, starts)
        return tuple(
            name
            for name, codec, needs_check in zip(self.fields, codecs, checks, strict=True)
            if codec in _SUPPORTED_CODECS and not needs_check
        )


def _field_for_cudf(layout: FileSchema, column: SelectedColumn) -> Field | None:
    """Return a column's field as the files store it, or None if cuDF cannot decode it."""
    name = column.path[0]
    wanted = column.field
    if wanted.kind != "number" or column.path != (name,) or name not in layout.leaves:
        return None
    if "." in name:  # cuDF would take it for a path into a struct
        return None
    if layout.renames and layout.renames.names.get(name) != name:
        return None  # cuDF is asked by name, and knows only the names in the file
    stored = device_field(name, layout.schema.field(name).type)
    if stored and stored.depth == wanted.depth and stored.shape == wanted.shape:
        return stored
    return None


def _need_checksum_checks(file: ParquetFile, starts: list[int]) -> list[bool]:
    """Return, for the chunks at these offsets, whether they have page checksums to verify.

    cuDF verifies none, so the host decodes such chunks, unless the user opts out of the check.
    """
    if setting("GPULOADER_CUDF") == "unchecked":
        return [False] * len(starts)
    headers = [file.read(start, min(start + _HEADER_BYTES, file.size)) for start in starts]
    return [bool(_HEADER_WITH_CHECKSUM.match(header)) for header in headers]
