"""From what a user passed to a snapshot, and from a snapshot to a source."""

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
from gpuloader._sources.parquet.opening import Opener
from gpuloader._sources.python.table import TableSource
from gpuloader._sources.row_filter import RowFilter
from gpuloader._sources.storage.hive import HiveKeys
from gpuloader._sources.storage.paths import FoundFiles, places_of
from gpuloader._sources.storage.stores import open_stores
from gpuloader._sources.storage.table_folders import (
    DELTA,
    ICEBERG,
    ICEBERG_METADATA,
    TableFolderError,
)
from gpuloader._table.dataframes import is_a
from gpuloader._table.leaves import item_of, leaves_in


def snapshot_of(data: Any, options: Mapping[str, Any]) -> Snapshot | None:
    """None unless `data` is known to be a table without a look at any file."""
    if isinstance(data, Format) and isinstance(data._source, Snapshot):
        return data._source
    if is_a(data, "deltalake", "DeltaTable"):
        return delta_snapshot(data, None, options)
    is_metadata = isinstance(data, str | os.PathLike) and ICEBERG_METADATA.search(os.fspath(data))
    if is_metadata or is_a(data, "pyiceberg.table", "Table"):
        return iceberg_snapshot(data, None, options)
    return None


def snapshot_in_folder(
    paths: Any, options: Mapping[str, Any], met: TableFolderError
) -> Snapshot | None:
    """None unless the table that a search has `met` is all that `paths` names."""
    (_, path), *others = places_of(paths, options).stores_and_paths
    read = {DELTA: delta_snapshot, ICEBERG: iceberg_snapshot}.get(met.kind)
    if read is None or others or path.rstrip("/") != met.root:
        return None
    return read(paths[0] if isinstance(paths, list | tuple) else paths, None, options)


def open_snapshot(
    snapshot: Snapshot,
    is_wanted: Callable[[str], bool],
    row_filter: RowFilter | None,
    counts_every_row: bool,
    skips_bad_files: bool,
) -> BaseSource:
    """Unless it `counts_every_row`, partitions that the filter rules out are not opened."""
    listed = snapshot.files
    if row_filter and not counts_every_row:
        listed = _not_ruled_out(listed, snapshot.schema, row_filter)
    if not listed:
        source = TableSource(snapshot.schema.empty_table())
        source.table_version = snapshot.version
        return source
    found, missing = _find(snapshot, listed)
    if missing and not (skips_bad_files and found):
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


class _TableOpener(Opener):
    """It gives each file's columns the table's names."""

    def __init__(
        self,
        snapshot: Snapshot,
        listed: list[DataFile],
        found: list[FoundFiles],
        is_wanted: Callable[[str], bool],
        row_filter: RowFilter | None,
        skips_bad_files: bool,
    ) -> None:
        wanted = set(filter(is_wanted, snapshot.schema.names))
        no_keys = HiveKeys({}, set())
        super().__init__(found, no_keys, wanted.__contains__, row_filter, skips_bad_files)
        self._snapshot, self._listed = snapshot, listed

    def _keys_of(self, index: int) -> dict[str, pa.Scalar]:
        return self._snapshot.defaults | self._listed[index].partition

    def _new_layout(self, schema: pa.Schema, footer: Any) -> FileSchema:
        renames = self._snapshot.mapping.renames(schema, self._snapshot.schema)
        return FileSchema(schema, footer, self._is_wanted, renames)

    def _judge(self, file: ParquetFile, tail: bytes) -> None:
        """Statistics are in a file's own types, which compare unlike those it was widened to."""
        assert self._filter
        items = {leaf.path: item_of(leaf.type) for leaf in leaves_in(self._snapshot.schema)}
        compared = leaves_in([f for f in file.layout.schema if self._filter.may_need(f.name)])
        if all(item_of(leaf.type) == items.get(leaf.path) for leaf in compared):
            super()._judge(file, tail)


def _find(snapshot: Snapshot, listed: list[DataFile]) -> tuple[dict[int, FoundFiles], list[str]]:
    """The files that exist, by their index in `listed`, and the names of the others."""
    places = open_stores([file.url for file in listed], snapshot.storage_options)

    def find(index: int) -> FoundFiles | None:
        store, path = places[index]
        try:
            return FoundFiles(store, store.stat(path), os.path.dirname(path), True)
        except FileNotFoundError:
            return None

    threads = max(store.threads if store.is_remote else 1 for store, _ in places)
    found = map_with_progress(find, range(len(places)), threads, "Finding files")
    missing = [
        store.describe(path) for (store, path), file in zip(places, found, strict=True) if not file
    ]
    return {index: file for index, file in enumerate(found) if file}, missing


def _not_ruled_out(
    files: list[DataFile], schema: pa.Schema, row_filter: RowFilter
) -> list[DataFile]:
    # An Iceberg table can change what it is partitioned by.
    by_columns: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for index, file in enumerate(files):
        by_columns[tuple(filter(row_filter.may_need, file.partition))].append(index)
    ruled_out: set[int] = set()
    for names, indices in by_columns.items():
        keys = {name: [files[index].partition[name] for index in indices] for name in names}
        ruled_out.update(indices[at] for at in row_filter.files_ruled_out(schema, keys))
    return [file for index, file in enumerate(files) if index not in ruled_out]
