"""The source for a snapshot of a Delta Lake or Iceberg table."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError
from gpuloader._sources.deletions import Deletions
from gpuloader._sources.lake.snapshot import DataFile, Snapshot
from gpuloader._sources.parquet.footers import ParquetFile
from gpuloader._sources.parquet.source import ParquetSource
from gpuloader._table import Array, Path


class LakeSource(ParquetSource):
    """A source of a table's Parquet files, with the table's names, types and deletions.

    Its partitions still hold the deleted rows, which a `FilteredSource` leaves out.
    """

    declares_types = True

    def __init__(self, snapshot: Snapshot, files: Mapping[ParquetFile, DataFile]) -> None:
        self._name = snapshot.name
        self.schema = snapshot.schema
        super().__init__(list(files), {}, set())
        self.table_version = snapshot.version
        deleted = list(_deleted_row_numbers(files, snapshot.name))
        self.deletions = Deletions(np.concatenate(deleted)) if deleted else None

    def _find_schemas(self) -> dict[str, pa.Schema]:
        return {self._name: self.schema}

    def describe(self, partition: int | None = None) -> str:
        return self._name if partition is None else super().describe(partition)

    def set_read_hints(self, leaves: Collection[Path], microseconds: Collection[str]) -> None:
        # A filter's columns must come in the table's unit too, since far dates fit no other.
        declared = [field.name for field in self.schema if getattr(field.type, "unit", "") == "us"]
        super().set_read_hints(leaves, {*microseconds, *declared})

    def state_fingerprint(self) -> Iterable[bytes]:
        """Yield what identifies the rows. The version is left out, as many commits change none."""
        yield from super().state_fingerprint()
        # Two columns can swap names with no change to any file.
        for group in self.layout_groups:
            layout = group.layout
            column_indices = {
                leaf.path: int(layout.indices[slot])
                for name in self._needed
                for slot, leaf in layout.leaves.get(name, {}).items()
            }
            yield repr(sorted(column_indices.items())).encode()
        if self.deletions:
            yield self.deletions.digest()


def _deleted_row_numbers(files: Mapping[ParquetFile, DataFile], table_name: str) -> Iterator[Array]:
    """Yield each file's deleted rows, if it has any, numbered among the rows of all the files.

    A file whose footer contradicts the table's metadata is an error.
    """
    first_row = 0
    for file, listed in files.items():
        num_rows = sum(file.rows)
        deleted = listed.deleted_rows
        has_other_count = listed.num_rows is not None and listed.num_rows != num_rows
        is_out_of_range = deleted is not None and ((deleted < 0) | (deleted >= num_rows)).any()
        if has_other_count or is_out_of_range:
            raise DataError(
                f"{file.name} has {num_rows:,} rows, and so is not the file that {table_name} "
                "lists; restore it"
            )
        if deleted is not None and len(deleted):
            yield deleted + first_row
        first_row += num_rows
