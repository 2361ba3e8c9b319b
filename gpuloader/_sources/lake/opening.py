"""Recognises a Delta Lake or Iceberg table in what a user passed, and opens it as a source."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa

from gpuloader._base.errors import RemovedError
from gpuloader._base.progress import map_with_progress
from gpuloader._sources.bad_files import BadFile, warn_of_skipped
from gpuloader._sources.base import BaseSource, Format
from gpuloader._sources.lake.delta import delta_snapshot
from gpuloader._sources.lake.iceberg import iceberg_snapshot
from gpuloader._sources.lake.snapshot import DataFile, Snapshot
from gpuloader._sources.lake.source import LakeSource
from gpuloader._sources.parquet.footers import FileSchema, ParquetFile
from gpuloader._sources.parquet.opening import ParquetOpener
from gpuloader._sources.python.table import TableSource
from gpuloader._sources.row_filter import RowFilter
from gpuloader._sources.storage.hive import HiveKeys
from gpuloader._sources.storage.paths import FoundFile, resolve_paths
from gpuloader._sources.storage.stores import open_stores
from gpuloader._sources.storage.table_folders import (
    DELTA,
    ICEBERG,
    ICEBERG_METADATA,
    TableFolderError,
)
from gpuloader._table.dataframes import is_instance_of
from gpuloader._table.leaves import item_of, leaves_in


def as_snapshot(data: Any, options: Mapping[str, Any]) -> Snapshot | None:
    """Return the snapshot of `data`, or None unless its type or name shows it to be a table."""
    if isinstance(data, Format) and isinstance(data._source, Snapshot):
        return data._source
    if is_instance_of(data, "deltalake", "DeltaTable"):
        return delta_snapshot(data, None, options)
    is_metadata = isinstance(data, str | os.PathLike) and ICEBERG_METADATA.search(os.fspath(data))
    if is_metadata or is_instance_of(data, "pyiceberg.table", "Table"):
        return iceberg_snapshot(data, None, options)
    return None


def snapshot_in_folder(
    paths: Any, options: Mapping[str, Any], error: TableFolderError
) -> Snapshot | None:
    """Return the snapshot of the table whose folder a search for files has come across.

    Return None if `paths` names anything but that folder, or the table is in another format.
    """
    stores_and_paths = resolve_paths(paths, options).stores_and_paths
    _, first_path = stores_and_paths[0]
    if len(stores_and_paths) > 1 or first_path.rstrip("/") != error.root:
        return None
    folder = paths[0] if isinstance(paths, list | tuple) else paths
    if error.kind == DELTA:
        return delta_snapshot(folder, None, options)
    if error.kind == ICEBERG:
        return iceberg_snapshot(folder, None, options)
    return None


def open_snapshot(
    snapshot: Snapshot,
    is_wanted: Callable[[str], bool],
    row_filter: RowFilter | None,
    counts_every_row: bool,
    skips_bad_files: bool,
) -> BaseSource:
    """Read the footers of a snapshot's files, and return their source.

    Files whose partition values the filter rules out are not opened, unless `counts_every_row`.
    """
    listed = snapshot.files
    if row_filter and not counts_every_row:
        listed = _prune_files(listed, snapshot.schema, row_filter)
    if not listed:
        source = TableSource(snapshot.schema.empty_table())
        source.table_version = snapshot.version
        return source

    found, missing = _find_files(snapshot, listed)
    can_skip_missing = skips_bad_files and bool(found)
    if missing and not can_skip_missing:
        raise RemovedError(
            f"{snapshot.name} needs {len(missing):,} file(s) that are gone: "
            f"{', '.join(missing)}; "
            "restore them, or open a later version if they were vacuumed or expired"
        )

    listed = [listed[index] for index in found]
    opener = _TableOpener(
        snapshot, listed, list(found.values()), is_wanted, row_filter, skips_bad_files
    )
    opened = opener.open_all(list(range(len(listed))))
    gone = [BadFile(name, f"{name} is gone", RemovedError) for name in missing]
    warn_of_skipped([*gone, *opener.bad_files_in_order()])
    return LakeSource(snapshot, {file: listed[index] for index, file in opened.items() if file})


class _TableOpener(ParquetOpener):
    """Opens a table's Parquet files, and gives their columns the table's names."""

    def __init__(
        self,
        snapshot: Snapshot,
        listed: list[DataFile],
        found: list[FoundFile],
        is_wanted: Callable[[str], bool],
        row_filter: RowFilter | None,
        skips_bad_files: bool,
    ) -> None:
        wanted = set(filter(is_wanted, snapshot.schema.names))
        no_keys = HiveKeys({}, set())
        super().__init__(found, no_keys, wanted.__contains__, row_filter, skips_bad_files)
        self._snapshot = snapshot
        self._listed = listed

    def _keys_of(self, index: int) -> dict[str, pa.Scalar]:
        return self._snapshot.defaults | self._listed[index].partition_values

    def _new_layout(self, schema: pa.Schema, footer: Any) -> FileSchema:
        renames = self._snapshot.mapping.renames(schema, self._snapshot.schema)
        return FileSchema(schema, footer, self._is_wanted, renames)

    def _prune_row_groups(self, file: ParquetFile, tail: bytes) -> None:
        """Prune row groups by their statistics, if the filter's columns have the table's types.

        Statistics are in a file's own types, which compare unlike those they were widened to.
        """
        assert self._filter
        table_types = {leaf.path: item_of(leaf.type) for leaf in leaves_in(self._snapshot.schema)}
        compared = [field for field in file.layout.schema if self._filter.may_need(field.name)]
        if all(item_of(leaf.type) == table_types.get(leaf.path) for leaf in leaves_in(compared)):
            super()._prune_row_groups(file, tail)


def _find_files(
    snapshot: Snapshot, listed: list[DataFile]
) -> tuple[dict[int, FoundFile], list[str]]:
    """Return the files that exist, by their index in `listed`, and the names of the others."""
    stores_and_paths = open_stores([file.url for file in listed], snapshot.storage_options)

    def find(index: int) -> FoundFile | None:
        store, path = stores_and_paths[index]
        try:
            return FoundFile(store, store.stat(path), os.path.dirname(path), was_named=True)
        except FileNotFoundError:
            return None

    threads = max(store.threads if store.is_remote else 1 for store, _ in stores_and_paths)
    results = map_with_progress(find, range(len(listed)), threads, "Finding files")
    found = {}
    missing = []
    for index, file in enumerate(results):
        if file is None:
            store, path = stores_and_paths[index]
            missing.append(store.describe(path))
        else:
            found[index] = file
    return found, missing


def _prune_files(files: list[DataFile], schema: pa.Schema, row_filter: RowFilter) -> list[DataFile]:
    """Return the files whose partition values the filter does not rule out."""
    # An Iceberg table can change what it is partitioned by, so files are grouped by that.
    by_columns: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for index, file in enumerate(files):
        names = tuple(filter(row_filter.may_need, file.partition_values))
        by_columns[names].append(index)

    ruled_out: set[int] = set()
    for names, indices in by_columns.items():
        group = [files[index] for index in indices]
        values = {name: [file.partition_values[name] for file in group] for name in names}
        for position in row_filter.files_ruled_out(schema, values):
            ruled_out.add(indices[position])
    return [file for index, file in enumerate(files) if index not in ruled_out]
