"""The container of an index: a ZIP file with a JSON manifest and Arrow IPC tables.

A **grid** is a table with a row for each leaf column and partition. It has all the rows of one leaf
before those of the next.
"""

from __future__ import annotations

import io
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError, one_line, require_version
from gpuloader._sources.storage.file import INDEX_HEAD_BYTES, INDEX_MANIFEST, begins_as_index
from gpuloader._table import Array

VERSION = 1
_RECORD_BATCH_ROWS = 1 << 16
_MEMBER_ATTRIBUTES = 0o644 << 16  # ZIP has a member's Unix permissions in the high 16 bits
_DAMAGE_ERRORS = (
    # What zipfile, json and Arrow raise on bad bytes.
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    RuntimeError,
    pa.ArrowException,
    # What our own code raises on members that do not fit together.
    LookupError,
    ValueError,
    TypeError,
    AttributeError,
)


class IndexWriter:
    """Collects the manifest and the other members of an index in memory, and then writes them."""

    def __init__(self) -> None:
        self.manifest: dict[str, Any] = {"version": VERSION}
        self._members: dict[str, bytes] = {}

    def add_bytes(self, name: str, data: bytes) -> None:
        self._members[name] = data

    def add_table(
        self, name: str, columns: Mapping[str, Any], record_batch_rows: int | None = None
    ) -> None:
        table = pa.table(dict(columns))
        sink = io.BytesIO()
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with pa.ipc.new_file(sink, table.schema, options=options) as writer:
            writer.write_table(table, record_batch_rows)
        self.add_bytes(name, sink.getvalue())

    def add_grid(self, name: str, fields: Mapping[str, Array]) -> None:
        """Add a grid, each of whose fields is given as an array by partition and leaf.

        A record batch holds whole leaves, so a dataset decompresses little more than it wants.
        """
        first_field = next(iter(fields.values()))
        partitions = max(len(first_field), 1)
        leaves_per_record_batch = max(_RECORD_BATCH_ROWS // partitions, 1)
        columns = {field: array.T.ravel() for field, array in fields.items()}
        self.add_table(name, columns, leaves_per_record_batch * partitions)

    def write(self, file: BinaryIO) -> None:
        manifest = json.dumps(self.manifest, indent=1).encode()
        members = {INDEX_MANIFEST: manifest, **self._members}
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in members.items():
                member = zipfile.ZipInfo(name)
                member.external_attr = _MEMBER_ATTRIBUTES
                is_compressed = name.endswith(".arrow")
                method = zipfile.ZIP_STORED if is_compressed else zipfile.ZIP_DEFLATED
                archive.writestr(member, data, method)


class IndexReader:
    """Reads the members of an index, and checks each against its CRC-32."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self.name = name
        if not begins_as_index(file.read(INDEX_HEAD_BYTES)):
            raise DataError(
                f"{name} is not a gpuloader index, or is damaged; give the index another path, or "
                "delete this file to have one built there"
            )
        with self.reporting_damage():
            self._zip = zipfile.ZipFile(file)
            self.manifest: dict[str, Any] = json.loads(self.read_bytes(INDEX_MANIFEST))
            require_version(f"the index {name}", self.manifest["version"], VERSION)

    @contextmanager
    def reporting_damage(self) -> Iterator[None]:
        """Turn any error that a damaged index could cause into a `DataError` that says so."""
        try:
            yield
        except (DataError, MemoryError):
            raise
        except _DAMAGE_ERRORS as error:
            raise DataError(
                f"the index {self.name} is damaged ({type(error).__name__}: {one_line(error)}); "
                "restore it, or delete it to have it built again"
            ) from None

    def mismatch_error(self, cause: str) -> DataError:
        """Return the error for an intact index that does not suit the dataset."""
        return DataError(
            f"the index {self.name} {cause}; give this dataset's index another path, or delete "
            "that one to have it built again"
        )

    def read_bytes(self, name: str) -> bytes:
        return self._zip.read(name)

    def read_table(self, name: str) -> pa.Table:
        table = self._open_table(name).read_all()
        table.validate(full=True)
        return table

    def read_grid(
        self, name: str, fields: Sequence[str], partitions: int, leaves: Sequence[int]
    ) -> Array:
        """Read some leaves of a grid, as an array by field, partition and leaf."""
        # The result is a transposed view, since a transposed copy would take longer than reading.
        by_leaf = np.empty((len(fields), len(leaves), partitions), np.int64)
        result = by_leaf.transpose(0, 2, 1)
        if not result.size:
            return result
        reader = self._open_table(name)
        first_batch = reader.get_batch(0)
        leaves_per_record_batch = max(first_batch.num_rows // partitions, 1)
        batch_numbers, positions_in_batch = np.divmod(leaves, leaves_per_record_batch)
        for number in np.unique(batch_numbers).tolist():
            record_batch = first_batch if number == 0 else reader.get_batch(number)
            record_batch.validate()
            slots = np.flatnonzero(batch_numbers == number)
            for index, field in enumerate(fields):
                stored = record_batch[field].to_numpy().reshape(-1, partitions)
                by_leaf[index, slots] = stored[positions_in_batch[slots]]
        return result

    def _open_table(self, name: str) -> pa.ipc.RecordBatchFileReader:
        options = pa.ipc.IpcReadOptions(use_threads=False)
        return pa.ipc.open_file(pa.py_buffer(self.read_bytes(name)), options=options)
