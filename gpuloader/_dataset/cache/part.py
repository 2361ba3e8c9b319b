"""One part of a cache: consecutive rows as an Arrow IPC file, which is read without a copy.

Each Arrow column holds one of our columns, or a **record**: several scalar columns, row by row.
The schema's metadata has a checksum for each **extent** of 1 MiB in each array.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError
from gpuloader._table import AnyTable, Array, Column, Field, Schema, nest, unnest
from gpuloader._table.arrow import column_to_arrow
from gpuloader._table.nesting import nulls_of
from gpuloader._table.row_major import RowMajorTable, records_of
from gpuloader._table.text import text_buffers

_MAX_FILE_BYTES = 1 << 31
_EXTENT_BYTES = 1 << 20
_FAULT_BYTES = 1 << 16  # the least that Linux brings in around a page fault


class DamagedCacheError(DataError):
    """A part or a manifest is missing, or is not what was written."""


def encode_part(table: AnyTable, name: str) -> list[Any]:
    """Return the bytes of the file `name`, as buffers that share the memory of `table`.

    The table must be a `RowMajorTable` whose arrays hold nothing beyond its own rows.
    """
    records = records_of(table)
    names_in_records = {column_name for names in records for column_name in names}
    entries = [(list(names), array) for names, array in records.items()]
    for column_name, column in table.items():
        if column_name not in names_in_records:
            entries.append(([column_name], column))

    header = {
        "name": name,
        "columns": [names for names, _ in entries],
        "checksums": [
            _extent_checksums(array) for _, column in entries for array in _arrays_of(column)
        ],
    }
    record_batch = pa.record_batch(
        [_to_arrow(column) for _, column in entries],
        [",".join(names) for names, _ in entries],
        metadata={"gpuloader": json.dumps(header, separators=(",", ":"))},
    )
    sink = _BufferListFile()
    with pa.ipc.new_file(pa.PythonFile(sink, "w"), record_batch.schema) as writer:
        writer.write_batch(record_batch)
    size = sum(map(len, sink.buffers))
    if size >= _MAX_FILE_BYTES:
        raise DataError(
            f"{table.num_rows:,} rows take {size:,} bytes, far more than their first rows or their "
            "metadata suggest, and too much for one part of a cache; cache them before they grow"
        )
    return sink.buffers


class Part:
    """A part's rows. In this base class they never left the process, so they need no checking.

    Attributes:
        is_verified: Whether all of `table` is known to be sound.
    """

    is_verified = True

    def __init__(self, table: AnyTable) -> None:
        self.table = table

    def verify_rows(self, start: int, stop: int) -> None:
        """Raise `DamagedCacheError` unless these rows are sound. Call it before using them."""


class FilePart(Part):
    """A part in the bytes of a file.

    Opening it reads only the header and any nulls of text. Each extent is verified when it is
    first needed.
    """

    def __init__(self, data: Any, name: str, schema: Schema, rows: int) -> None:
        self._checksummed: list[_ChecksummedColumn] = []
        try:
            table = self._parse(data, name, schema, rows)
        except MemoryError:
            raise
        except Exception as error:  # damage can make any step fail in any way
            raise DamagedCacheError(f"it cannot be opened ({error})") from None
        super().__init__(table)
        self.is_verified = False

    def _parse(self, data: Any, name: str, schema: Schema, rows: int) -> RowMajorTable:
        """Return a table that views `data`, and add its arrays to `_checksummed`."""
        record_batch = pa.ipc.open_file(pa.py_buffer(data)).get_batch(0)
        record_batch.validate()
        header = json.loads(record_batch.schema.metadata[b"gpuloader"])
        if header["name"] != name or record_batch.num_rows != rows:
            raise ValueError("it holds other rows")

        columns = {}
        records = {}
        checksums = iter(header["checksums"])
        for names, arrow_array in zip(header["columns"], record_batch.columns, strict=True):
            field = schema[names[0]]
            is_record = len(names) > 1
            if is_record:
                field = Field("", field.dtype, (len(names),))
            column = _from_arrow(arrow_array, field)
            columns.update(dict.fromkeys(names, column))
            if is_record:
                records[tuple(names)] = column
            arrays = [_ChecksummedArray(array, next(checksums)) for array in _arrays_of(column)]
            if field.is_text:
                nulls = arrays.pop()
                nulls.verify(0, len(nulls.array))
            self._checksummed.append(_ChecksummedColumn(offsets=arrays[:-1], values=arrays[-1]))
        in_order = {column_name: columns[column_name] for column_name in schema}
        return RowMajorTable(in_order, records, rows)

    def verify_rows(self, start: int, stop: int) -> None:
        """Verify these rows, and page them in by reads in sequence, not by a shuffle's faults."""
        for column in self._checksummed:
            begin, end = start, stop
            for offsets in column.offsets:
                offsets.verify(begin, end + 1)
                begin, end = int(offsets.array[begin]), int(offsets.array[end])
            column.values.verify(begin, end)
        if not self.is_verified:
            self.is_verified = not any(
                array.unverified
                for column in self._checksummed
                for array in (*column.offsets, column.values)
            )


class _ChecksummedArray:
    """An array of a part. `unverified` has the checksum of each extent that is yet to be read."""

    def __init__(self, array: Array, checksums: list[str]) -> None:
        self.array = array
        self.unverified = dict(enumerate(checksums))
        self._bytes = _as_bytes(array)
        self._item_bytes = array.nbytes // max(len(array), 1)
        extent_count = (array.nbytes + _EXTENT_BYTES - 1) // _EXTENT_BYTES
        if len(checksums) != extent_count:
            raise ValueError("an array has another size")

    def verify(self, begin: int, end: int) -> None:
        """Verify the extents that hold items `begin` to `end`, and page those items in."""
        start = begin * self._item_bytes
        stop = min(end * self._item_bytes, len(self._bytes))
        if self.unverified:
            stop_extent = (stop + _EXTENT_BYTES - 1) // _EXTENT_BYTES
            for extent in range(start // _EXTENT_BYTES, stop_extent):
                expected = self.unverified.get(extent)
                if expected is None:
                    continue
                offset = extent * _EXTENT_BYTES
                if checksum(self._bytes[offset : offset + _EXTENT_BYTES]) != expected:
                    raise DamagedCacheError("a checksum does not match")
                self.unverified.pop(extent, None)  # another thread may have done so
        if stop - start > _FAULT_BYTES:
            self._bytes[start:stop:_FAULT_BYTES].max()  # only to touch the pages


class _ChecksummedColumn(NamedTuple):
    """The arrays of a column or a record: any offsets from the outside in, and the values."""

    offsets: list[_ChecksummedArray]
    values: _ChecksummedArray


class _BufferListFile:
    """A writable file that lists the buffers that are written to it, without copying them."""

    closed = False

    def __init__(self) -> None:
        self.buffers: list[Any] = []
        self.write = self.buffers.append


def checksum(data: Any) -> str:
    import xxhash

    return xxhash.xxh3_64_hexdigest(data)


def _extent_checksums(array: Array) -> list[str]:
    data = _as_bytes(array)
    starts = range(0, len(data), _EXTENT_BYTES)
    return [checksum(data[start : start + _EXTENT_BYTES]) for start in starts]


def _as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _arrays_of(column: Column) -> Iterator[Array]:
    """Yield a column's arrays in the order of their checksums.

    That is its offsets from the outside in, and then its values. The values of text are three
    arrays: offsets, bytes, and a mask of nulls that is empty if there are none.
    """
    values, levels = unnest(column)
    yield from levels
    if not isinstance(values, pa.Array):
        yield values
        return
    text_bytes, text_offsets = text_buffers(values)
    nulls = nulls_of(values)
    yield text_offsets
    yield text_bytes[: text_offsets[-1]]
    yield np.zeros(0, bool) if nulls is None else nulls


def _to_arrow(column: Column) -> pa.Array:
    values, levels = unnest(column)
    if not isinstance(values, pa.Array):
        if values.dtype == bool:  # Arrow's own bools are bits, which NumPy could not view
            values = values.view(np.uint8)
        values = column_to_arrow(values)
    for offsets in reversed(levels):
        values = pa.LargeListArray.from_arrays(offsets, values)
    return values


def _from_arrow(array: pa.Array, field: Field) -> Column:
    """Return the column that `_to_arrow` stored, as a view of the array's buffers."""
    levels = []
    for _ in range(field.depth):
        # An empty list array may lack its single offset of zero.
        offsets_buffer = array.buffers()[1] if len(array) else bytes(8)
        levels.append(np.frombuffer(offsets_buffer, np.int64, len(array) + 1))
        array = array.values
    if field.is_text:
        return nest(array, levels)
    values_buffer = array.buffers()[-1] or b""
    return nest(np.ndarray((len(array), *field.shape), field.dtype, values_buffer), levels)
