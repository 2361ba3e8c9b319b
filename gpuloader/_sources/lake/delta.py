"""Reads a snapshot of a Delta Lake table with the `deltalake` package."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError, needs_extra, one_line
from gpuloader._sources.lake.mapping import ColumnMapping, field_id
from gpuloader._sources.lake.options import to_fsspec_options, to_library_options
from gpuloader._sources.lake.snapshot import DataFile, Snapshot
from gpuloader._sources.storage.paths import natural_order, url_or_absolute
from gpuloader._sources.storage.stores import public_url
from gpuloader._table import Array

if TYPE_CHECKING:
    from deltalake import DeltaTable

# A table lists the features that a reader must know. Any other could change what its files mean.
_SUPPORTED_READER_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "typeWidening-preview",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
}


class DeltaMapping(ColumnMapping):
    """Matches columns by name, physical name or id, as the table's column mapping mode says.

    Names are compared without regard to case.
    """

    def __init__(self, mode: str) -> None:
        self._mode = mode

    def keys_of_table_field(self, field: pa.Field) -> Iterable[Hashable]:
        if self._mode == "none":
            return [field.name.lower()]
        physical_name = field.metadata[b"delta.columnMapping.physicalName"].decode()
        return [physical_name.lower(), field_id(field, b"delta.columnMapping.id")]

    def key_of_file_field(self, field: pa.Field) -> Hashable:
        stored_id = field_id(field) if self._mode == "id" else None
        return field.name.lower() if stored_id is None else stored_id


def delta_snapshot(table: Any, version: int | None, options: Mapping[str, Any]) -> Snapshot:
    """Return one version of a Delta table, given its path or a `DeltaTable`.

    A `DeltaTable` is left at the version that it has. `options` are fsspec's storage options.
    """
    with needs_extra("delta", "deltalake"):
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError

    if isinstance(table, DeltaTable):
        url = table.table_uri
        library_options = table._storage_options or {}
        options = options or to_fsspec_options("deltalake", url, library_options)
    elif isinstance(table, str | os.PathLike):
        url = url_or_absolute(table)
        library_options = to_library_options("deltalake", url, options)
        if library_options.get("aws_endpoint_url", "").startswith("http://"):
            library_options["aws_allow_http"] = "true"
    else:
        raise TypeError(f"path must be a table's folder or a DeltaTable, not {table!r}")
    try:
        is_loaded = isinstance(table, DeltaTable) and version in (None, table.version())
        if not is_loaded:
            table = DeltaTable(url, version, library_options or None)
        return _read_snapshot(table, options)
    except (DeltaError, OSError) as error:
        which = "" if version is None else f"version {version} of "
        raise DataError(
            f"deltalake cannot read {which}the Delta table {public_url(url)} ({one_line(error)}); "
            "check the path, the version and storage_options"
        ) from None


def _read_snapshot(table: DeltaTable, options: Mapping[str, Any]) -> Snapshot:
    root = _decode_url(table.table_uri).rstrip("/")
    name = f"version {table.version()} of the Delta table {public_url(root)}"
    unsupported = sorted(_reader_features(table) - _SUPPORTED_READER_FEATURES)
    if unsupported:
        raise DataError(
            f"{name} uses {', '.join(unsupported)}, which gpuloader cannot honour; "
            "export its rows to Parquet with an engine that can"
        )
    mode = table.metadata().configuration.get("delta.columnMapping.mode", "none")
    return Snapshot(
        name=name,
        version=("delta", table.version()),
        schema=pa.schema(table.schema().to_arrow()),
        mapping=DeltaMapping(mode.lower()),
        files=_list_data_files(table, root, name),
        defaults={},
        storage_options=options,
    )


def _reader_features(table: DeltaTable) -> set[str]:
    return set(table.protocol().reader_features or ())


def _list_data_files(table: DeltaTable, root: str, table_name: str) -> list[DataFile]:
    """Return the table's files, oldest first."""
    actions = pa.table(table.get_add_actions())
    if not actions.num_rows:
        return []
    urls = [_resolve_path(path, root) for path in actions["path"].to_pylist()]
    row_counts = actions["num_records"].to_pylist()
    times = actions["modification_time"].to_pylist()
    partition_structs = actions["partition"] if table.metadata().partition_columns else None
    deleted_rows = _read_deletion_vectors(table, urls, table_name)

    # The log's own order changes whenever a checkpoint is written.
    order = sorted(range(len(urls)), key=lambda index: (times[index], natural_order(urls[index])))
    files = []
    for index in order:
        url = urls[index]
        values = {} if partition_structs is None else dict(partition_structs[index].items())
        files.append(DataFile(url, row_counts[index], values, deleted_rows.get(url)))
    return files


def _read_deletion_vectors(table: DeltaTable, urls: list[str], table_name: str) -> dict[str, Array]:
    """Return the positions of the deleted rows, by the URL of each file that has a vector."""
    if "deletionVectors" not in _reader_features(table):
        return {}
    deleted_rows = {}
    for vectors in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for url, vector in zip(vectors["filepath"], vectors["selection_vector"], strict=True):
            is_kept = vector.values.to_numpy(zero_copy_only=False)
            deleted_rows[_decode_url(url.as_py())] = np.flatnonzero(~is_kept)
    # deltalake spells a path in several ways. A vector that missed its file would undo a delete.
    unmatched = deleted_rows.keys() - set(urls)
    if unmatched:
        raise DataError(
            f"{table_name} has a deletion vector for {public_url(min(unmatched))}, which is none "
            "of its files; compact the table, so that it has no deletion vectors"
        )
    return deleted_rows


def _resolve_path(path: str, root: str) -> str:
    """Return the URL of a path in the log. It is relative, unless the table is a shallow clone."""
    is_absolute = path.startswith(("/", "file:")) or "://" in path
    return _decode_url(path) if is_absolute else f"{root}/{unquote(path)}"


def _decode_url(url: str) -> str:
    return url_or_absolute(unquote(url))
