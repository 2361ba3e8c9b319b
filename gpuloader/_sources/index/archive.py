"""The container of an index: a ZIP file with a JSON manifest and Arrow IPC tables."""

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
_BATCH_ROWS = 1 << 16
# What zipfile, json and Arrow raise on bad bytes, and what we do on parts that do not fit together.
_SIGNS_OF_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, pa.ArrowException),
    *(LookupError, ValueError, TypeError, AttributeError),
)


class Draft:
    """An index that is being built."""

    def __init__(self) -> None:
        self.manifest: dict[str, Any] = {"version": VERSION}
        self._members: dict[str, bytes] = {}

    def add_bytes(self, name: str, data: bytes) -> None:
        self._members[name] = data

    def add_table(
        self, name: str, columns: Mapping[str, Any], batch_rows: int | None = None
    ) -> None:
        table, sink = pa.table(dict(columns)), io.BytesIO()
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with pa.ipc.new_file(sink, table.schema, options=options) as writer:
            writer.write_table(table, batch_rows)
        self.add_bytes(name, sink.getvalue())

    def add_grid(self, name: str, fields: Mapping[str, Array]) -> None:
        """Each field is an array by partition and leaf.

        A record batch has whole leaves, so that a dataset unpacks little more than its own.
        """
        partitions = max(len(next(iter(fields.values()))), 1)
        leaves_in_a_batch = max(_BATCH_ROWS // partitions, 1)
        by_leaf = {field: grid.T.ravel() for field, grid in fields.items()}
        self.add_table(name, by_leaf, leaves_in_a_batch * partitions)

    def write(self, file: BinaryIO) -> None:
        manifest = json.dumps(self.manifest, indent=1).encode()
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in {INDEX_MANIFEST: manifest, **self._members}.items():
                member = zipfile.ZipInfo(name)
                member.external_attr = 0o644 << 16
                method = zipfile.ZIP_STORED if name.endswith(".arrow") else zipfile.ZIP_DEFLATED
                archive.writestr(member, data, method)


class Archive:
    """An index that is being read. Each member is checked against its CRC-32."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self.name = name
        if not begins_as_index(file.read(INDEX_HEAD_BYTES)):
            raise DataError(
                f"{name} is not a gpuloader index, or is damaged; give the index another path, or "
                "delete this file to have one built there"
            )
        with self.reading():
            self._zip = zipfile.ZipFile(file)
            self.manifest: dict[str, Any] = json.loads(self.bytes_of(INDEX_MANIFEST))
            require_version(f"the index {name}", self.manifest["version"], VERSION)

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (DataError, MemoryError):
            raise
        except _SIGNS_OF_DAMAGE as error:
            raise DataError(
                f"the index {self.name} is damaged ({type(error).__name__}: {one_line(error)}); "
                "restore it, or delete it to have it built again"
            ) from None

    def refusal(self, cause: str) -> DataError:
        return DataError(
            f"the index {self.name} {cause}; give this dataset's index another path, or delete "
            "that one to have it built again"
        )

    def bytes_of(self, name: str) -> bytes:
        return self._zip.read(name)

    def table(self, name: str) -> pa.Table:
        table = self._open_table(name).read_all()
        table.validate(full=True)
        return table

    def grid(
        self, name: str, fields: Sequence[str], partitions: int, leaves: Sequence[int]
    ) -> Array:
        """An array by field, partition and leaf, for these leaves."""
        # It lies in memory as it is stored, since transposing it would take longer than reading.
        grid = np.empty((len(fields), len(leaves), partitions), np.int64)
        if not grid.size:
            return grid.transpose(0, 2, 1)
        reader = self._open_table(name)
        first = reader.get_batch(0)
        batches, places = np.divmod(leaves, max(first.num_rows // partitions, 1))
        for number in np.unique(batches).tolist():
            batch = reader.get_batch(number) if number else first
            batch.validate()
            slots = np.flatnonzero(batches == number)
            for index, field in enumerate(fields):
                by_leaf = batch[field].to_numpy().reshape(-1, partitions)
                grid[index, slots] = by_leaf[places[slots]]
        return grid.transpose(0, 2, 1)

    def _open_table(self, name: str) -> pa.ipc.RecordBatchFileReader:
        options = pa.ipc.IpcReadOptions(use_threads=False)
        return pa.ipc.open_file(pa.py_buffer(self.bytes_of(name)), options=options)
