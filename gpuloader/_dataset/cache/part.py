"""A stretch of rows as an Arrow IPC file, which is used where it lies."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError
from gpuloader._table import Array, Column, Field, Schema, TensorTable, nested, unnested
from gpuloader._table.arrow import column_to_arrow
from gpuloader._table.nesting import nulls_of
from gpuloader._table.row_major import RowMajorTable, records_of
from gpuloader._table.text import bytes_of

MAX_BYTES = 1 << 31
_BLOCK_BYTES = 1 << 20  # under one checksum
_FAULT_BYTES = 1 << 16  # the least that Linux brings in around a fault


class DamagedCacheError(DataError):
    """A part is not what was written."""


def encode(table: TensorTable, name: str) -> list[Any]:
    """The file's bytes, in runs that share the memory of `table`, which is `RowMajorTable` and tight."""
    records = records_of(table)
    grouped = {column for names in records for column in names}
    entries = [(list(names), array) for names, array in records.items()]
    entries += [([each], column) for each, column in table.items() if each not in grouped]
    header = {
        "name": name,
        "columns": [names for names, _ in entries],
        "checksums": [_checksums(array) for _, column in entries for array in _arrays(column)],
    }
    batch = pa.record_batch(
        [_to_arrow(column) for _, column in entries],
        [",".join(names) for names, _ in entries],
        metadata={"gpuloader": json.dumps(header, separators=(",", ":"))},
    )
    sink = _Runs()
    with pa.ipc.new_file(pa.PythonFile(sink, "w"), batch.schema) as writer:
        writer.write_batch(batch)
    if (size := sum(map(len, sink.runs))) >= MAX_BYTES:
        raise DataError(
            f"{table.num_rows:,} rows take {size:,} bytes, far more than their first rows or their "
            "metadata suggest, and too much for one part of a cache; cache them before they grow"
        )
    return sink.runs


class Part:
    """Rows that need no checking, as they have never left this process."""

    is_checked = True

    def __init__(self, table: TensorTable) -> None:
        self.table = table

    def prepare(self, start: int, stop: int) -> None:
        """Call this before using those rows."""


class FilePart(Part):
    """Opening reads the header alone. Each block is checked when it is first needed."""

    def __init__(self, data: Any, name: str, schema: Schema, rows: int) -> None:
        try:
            batch = pa.ipc.open_file(pa.py_buffer(data)).get_batch(0)
            batch.validate()
            header = json.loads(batch.schema.metadata[b"gpuloader"])
            if header["name"] != name or batch.num_rows != rows:
                raise ValueError("it holds other rows")
            columns, records, sums = {}, {}, iter(header["checksums"])
            self._entries = []
            for names, array in zip(header["columns"], batch.columns, strict=True):
                field = schema[names[0]]
                if len(names) > 1:
                    field = Field("", field.dtype, (len(names),))
                column = _from_arrow(array, field)
                columns.update(dict.fromkeys(names, column))
                records.update({tuple(names): column} if len(names) > 1 else {})
                self._entries.append([_Checked(each, next(sums)) for each in _arrays(column)])
                if field.is_text:
                    self._entries[-1].pop().require(0, rows * MAX_BYTES)
            super().__init__(RowMajorTable({each: columns[each] for each in schema}, records, rows))
        except MemoryError:
            raise
        except Exception as error:  # damage can make any step fail in any way
            raise DamagedCacheError(f"it cannot be opened ({error})") from None
        self.is_checked = False

    def prepare(self, start: int, stop: int) -> None:
        """It also brings them into memory, by reads in sequence and not by a shuffle's faults."""
        for *offsets, values in self._entries:
            first, last = start, stop
            for level in offsets:
                level.require(first, last + 1)
                first, last = int(level.array[first]), int(level.array[last])
            values.require(first, last)
        self.is_checked = self.is_checked or not any(
            each.unchecked for entry in self._entries for each in entry
        )


class _Checked:
    def __init__(self, array: Array, sums: list[str]) -> None:
        self.array, self._bytes = array, _as_bytes(array)
        self._row_bytes = array.nbytes // max(len(array), 1)
        self.unchecked = dict(enumerate(sums))
        if len(sums) != -(-array.nbytes // _BLOCK_BYTES):
            raise ValueError("an array has another size")

    def require(self, first: int, last: int) -> None:
        start, stop = first * self._row_bytes, min(last * self._row_bytes, len(self._bytes))
        blocks = range(start // _BLOCK_BYTES, -(-stop // _BLOCK_BYTES))
        for block in blocks if self.unchecked else ():
            if (expected := self.unchecked.get(block)) is not None:
                if _checksums(self._bytes[block * _BLOCK_BYTES :][:_BLOCK_BYTES]) != [expected]:
                    raise DamagedCacheError("a checksum does not match")
                self.unchecked.pop(block, None)
        if stop - start > _FAULT_BYTES:
            self._bytes[start:stop:_FAULT_BYTES].max()


class _Runs:
    """A file that keeps what is written to it, uncopied."""

    closed = False

    def __init__(self) -> None:
        self.runs: list[Any] = []
        self.write = self.runs.append


def checksum(data: Any) -> str:
    import xxhash

    return xxhash.xxh3_64_hexdigest(data)


def _checksums(array: Array) -> list[str]:
    data = _as_bytes(array)
    return [checksum(data[at : at + _BLOCK_BYTES]) for at in range(0, len(data), _BLOCK_BYTES)]


def _as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _arrays(column: Column) -> Iterator[Array]:
    """Offsets from the outside in, then values; text ends with a mask of its nulls, if any."""
    values, offsets = unnested(column)
    yield from offsets
    if not isinstance(values, pa.Array):
        yield values
        return
    data, own = bytes_of(values)
    nulls = nulls_of(values)
    yield from (own, data[: own[-1]], np.zeros(0, bool) if nulls is None else nulls)


def _to_arrow(column: Column) -> pa.Array:
    values, offsets = unnested(column)
    if not isinstance(values, pa.Array):  # Arrow's own bools are bits
        values = column_to_arrow(values.view(np.uint8) if values.dtype == bool else values)
    for level in reversed(offsets):
        values = pa.LargeListArray.from_arrays(level, values)
    return values


def _from_arrow(array: pa.Array, field: Field) -> Column:
    offsets = []
    for _ in range(field.depth):
        stored = array.buffers()[1] if len(array) else bytes(8)
        offsets.append(np.frombuffer(stored, np.int64, len(array) + 1))
        array = array.values
    if not field.is_text:
        array = np.ndarray((len(array), *field.shape), field.dtype, array.buffers()[-1] or b"")
    return nested(array, offsets)
