"""Describes one version of a table, in terms that Delta Lake and Iceberg share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from gpuloader._sources.lake.mapping import ColumnMapping
from gpuloader._table import Array


class DataFile(NamedTuple):
    """A Parquet file, and what the table's metadata says about it.

    Attributes:
        num_rows: How many rows it stores, deleted ones included, if the table records that.
        partition_values: The columns that the table is partitioned by, and their one value in it.
        deleted_rows: The positions of its deleted rows, sorted and distinct, if it has any.
    """

    url: str
    num_rows: int | None
    partition_values: dict[str, pa.Scalar]
    deleted_rows: Array | None


class Snapshot(NamedTuple):
    """A table's schema and files at one version.

    Attributes:
        name: The table and its version, for messages.
        version: The format's name and the version's number. An empty Iceberg table has none.
        files: Its data files, oldest first.
        defaults: The values of columns that were added later, in the files that lack them.
        storage_options: The options of the fsspec file system that holds the files.
    """

    name: str
    version: tuple[str, int] | None
    schema: pa.Schema
    mapping: ColumnMapping
    files: list[DataFile]
    defaults: dict[str, pa.Scalar]
    storage_options: Mapping[str, Any]

    def describe(self) -> str:
        return self.name
