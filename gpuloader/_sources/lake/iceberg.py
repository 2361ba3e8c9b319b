"""Reads a snapshot of an Iceberg table with the `pyiceberg` package."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuloader._base.errors import DataError, needs_extra, one_line
from gpuloader._base.progress import map_with_progress
from gpuloader._sources.lake.mapping import ColumnMapping, field_id
from gpuloader._sources.lake.options import to_fsspec_options, to_library_options
from gpuloader._sources.lake.snapshot import DataFile, Snapshot
from gpuloader._sources.storage.paths import natural_order, resolve_paths, url_or_absolute
from gpuloader._sources.storage.stores import public_url
from gpuloader._table import Array
from gpuloader._table.dataframes import is_instance_of

if TYPE_CHECKING:
    from pyiceberg.io import FileIO
    from pyiceberg.manifest import DataFile as IcebergFile
    from pyiceberg.partitioning import PartitionSpec
    from pyiceberg.table import FileScanTask, Table
    from pyiceberg.table.name_mapping import MappedField
    from pyiceberg.table.snapshots import Snapshot as IcebergSnapshot

_METADATA_THREADS = 8


class IcebergMapping(ColumnMapping):
    """Matches columns by field id, or by the table's name mapping in files that have no ids."""

    def __init__(
        self, names_by_id: Mapping[int | None, Sequence[str]], ids_with_default: set[int]
    ) -> None:
        self._names_by_id = names_by_id
        self._ids_with_default = ids_with_default

    def keys_of_table_field(self, field: pa.Field) -> Iterable[Hashable]:
        table_id = field_id(field)
        assert table_id is not None
        return [table_id, *self._names_by_id.get(table_id, ())]

    def key_of_file_field(self, field: pa.Field) -> Hashable:
        stored_id = field_id(field)
        if stored_id is not None:
            return stored_id
        if not self._names_by_id:
            raise DataError(
                f"its column {field.name!r} has no field id, and the table has no name mapping; "
                "set the table's property schema.name-mapping.default"
            )
        return field.name

    def has_default(self, field: pa.Field) -> bool:
        return field_id(field) in self._ids_with_default


def iceberg_snapshot(table: Any, snapshot_id: int | None, options: Mapping[str, Any]) -> Snapshot:
    """Return one snapshot of an Iceberg table.

    `table` is a `Table`, a metadata file, or a folder whose version hint names one. `options` are
    fsspec's storage options.
    """
    if is_instance_of(table, "pyiceberg.table", "Table"):
        url = table.location()
        library_options = {}
        options = options or to_fsspec_options("pyiceberg", url, table.io.properties)
    elif isinstance(table, str | os.PathLike):
        url = _find_metadata_file(url_or_absolute(table), options)
        library_options = to_library_options("pyiceberg", url, options)
    else:
        raise TypeError(f"table must be a pyiceberg Table or a metadata file, not {table!r}")
    with needs_extra("iceberg", "pyiceberg"):
        from pyiceberg.exceptions import ValidationError
        from pyiceberg.table import StaticTable, Table
    try:
        if not isinstance(table, Table):
            table = StaticTable.from_metadata(url, library_options)
        return _read_snapshot(table, snapshot_id, options)
    except DataError:
        raise
    except (ValidationError, ValueError, OSError, EOFError) as error:
        remedy = "check the path, the snapshot and storage_options"
        if "equality deletes" in str(error):
            remedy = "compact the table, which applies them to its data files"
        raise DataError(
            f"pyiceberg cannot read the Iceberg table {public_url(url)} ({one_line(error)}); "
            f"{remedy}"
        ) from None


def _find_metadata_file(url: str, options: Mapping[str, Any]) -> str:
    """Return the URL of the current metadata file, given that file or the table's folder.

    The newest file in a folder may be from a commit that failed, so only a version hint can tell.
    """
    if url.endswith(".metadata.json"):
        return url
    folder_url = f"{url.rstrip('/')}/metadata"
    store, folder = resolve_paths(folder_url, options).stores_and_paths[0]
    hint_file = store.find(f"{folder}/version-hint.text")
    if hint_file and hint_file.version:
        size = hint_file.version["size"]
        hint = store.read(hint_file.path, 0, size, size).data.decode(errors="replace").strip()
        if hint.isdigit():
            # A writer commits the next version before it updates the hint.
            while store.find(f"{folder}/v{int(hint) + 1}.metadata.json"):
                hint = str(int(hint) + 1)
            stem = f"v{hint}"
        else:
            stem = hint.removesuffix(".metadata.json")
        for name in (f"{stem}.metadata.json", f"{stem}.gz.metadata.json"):
            if store.find(f"{folder}/{name}"):
                return f"{folder_url}/{name}"
    raise DataError(
        f"{public_url(url)} does not say which Iceberg snapshot is current, and its data files "
        "include deleted rows; pass the Table from its catalog, or its current "
        "metadata/*.metadata.json"
    )


def _read_snapshot(table: Table, snapshot_id: int | None, options: Mapping[str, Any]) -> Snapshot:
    from pyiceberg.io.pyarrow import schema_to_pyarrow
    from pyiceberg.schema import index_by_id

    scan = table.scan(snapshot_id=snapshot_id)
    iceberg_schema = scan.projection()
    snapshot = scan.snapshot()  # None if nothing has been written to the table
    schema = schema_to_pyarrow(iceberg_schema)
    names_by_id = dict(_flatten_name_mapping(table.name_mapping() or ()))
    ids_with_default = {
        field.field_id
        for field in index_by_id(iceberg_schema).values()
        if field.initial_default is not None
    }

    name = f"the Iceberg table {public_url(table.location())}"
    version = None
    files = []
    if snapshot is not None:
        name = f"snapshot {snapshot.snapshot_id} of {name}"
        version = ("iceberg", snapshot.snapshot_id)
        files = _list_data_files(table, snapshot, list(scan.plan_files()), schema, name)
    return Snapshot(
        name=name,
        version=version,
        schema=schema,
        mapping=IcebergMapping(names_by_id, ids_with_default),
        files=files,
        defaults={
            field.name: pa.scalar(field.initial_default, schema.field(field.name).type)
            for field in iceberg_schema.fields
            if field.field_id in ids_with_default
        },
        storage_options=options,
    )


def _flatten_name_mapping(
    fields: Iterable[MappedField],
) -> Iterator[tuple[int | None, Sequence[str]]]:
    """Yield the id and the names of each field of a name mapping, at any depth."""
    for field in fields:
        yield field.field_id, field.names
        yield from _flatten_name_mapping(field.fields)


def _list_data_files(
    table: Table,
    snapshot: IcebergSnapshot,
    tasks: list[FileScanTask],
    schema: pa.Schema,
    table_name: str,
) -> list[DataFile]:
    """Return the files of a scan's tasks, oldest first."""
    for task in tasks:
        _require_format(task.file, ("PARQUET",), table_name)
        for delete_file in task.delete_files:
            _require_format(delete_file, ("PARQUET", "PUFFIN"), table_name)
    commits = _sequence_numbers(table.io, snapshot)
    tasks.sort(key=lambda task: (commits[task.file.file_path], natural_order(task.file.file_path)))
    deleted_rows = _read_deleted_rows(table.io, tasks)
    columns_by_spec = {
        spec_id: _identity_partition_columns(spec, schema)
        for spec_id, spec in table.specs().items()
    }

    files = []
    for task in tasks:
        file = task.file
        partition_values = {
            column.name: pa.scalar(file.partition[position], column.type)
            for position, column in columns_by_spec[file.spec_id].items()
        }
        url = url_or_absolute(file.file_path)
        deleted = deleted_rows.get(file.file_path)
        files.append(DataFile(url, file.record_count, partition_values, deleted))
    return files


def _require_format(file: IcebergFile, supported: Sequence[str], table_name: str) -> None:
    if file.file_format.name not in supported:
        raise DataError(
            f"{table_name} has {public_url(file.file_path)} in {file.file_format.name} format; "
            "rewrite the table's files as Parquet"
        )


def _sequence_numbers(io: FileIO, snapshot: IcebergSnapshot) -> dict[str, int]:
    """Return the number of the commit that added each file, by the file's path.

    A scan does not tell this, and lists the newest files first.
    """
    entries_by_manifest = map_with_progress(
        lambda manifest: manifest.fetch_manifest_entry(io),
        snapshot.manifests(io),
        _METADATA_THREADS,
        "Reading manifests",
    )
    return {
        entry.data_file.file_path: entry.sequence_number or 0
        for entries in entries_by_manifest
        for entry in entries
    }


def _identity_partition_columns(spec: PartitionSpec, schema: pa.Schema) -> dict[int, pa.Field]:
    """Return the columns that a spec partitions by with no transform, by their position in it."""
    columns_by_id = {field_id(column): column for column in schema}
    return {
        position: columns_by_id[field.source_id]
        for position, field in enumerate(spec.fields)
        if str(field.transform) == "identity" and field.source_id in columns_by_id
    }


def _read_deleted_rows(io: FileIO, tasks: list[FileScanTask]) -> dict[str, Array]:
    """Return the positions of the deleted rows, by the path of each data file that has any."""
    delete_files = list({delete_file for task in tasks for delete_file in task.delete_files})
    contents = map_with_progress(
        partial(_read_delete_file, io), delete_files, _METADATA_THREADS, "Reading deletes"
    )
    by_delete_file = dict(zip(delete_files, contents, strict=True))
    by_data_file = defaultdict(list)
    for task in tasks:
        path = task.file.file_path
        for delete_file in task.delete_files:
            positions = by_delete_file[delete_file].get(path)
            if positions is not None:
                by_data_file[path].append(positions)
    return {path: np.unique(np.concatenate(arrays)) for path, arrays in by_data_file.items()}


def _read_delete_file(io: FileIO, delete_file: IcebergFile) -> dict[str, Array]:
    """Return the positions in one file of position deletes or deletion vectors, by data file."""
    from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
    from pyiceberg.table.puffin import PuffinFile

    with io.new_input(delete_file.file_path).open() as stream:
        data = stream.read()
    if delete_file.file_format.name == "PUFFIN":
        vectors = deletion_vectors_from_puffin_file(PuffinFile(data))
        return {
            vector.referenced_data_file: vector.to_vector().to_numpy().astype(np.int64)
            for vector in vectors
        }
    deletes = pq.ParquetFile(pa.BufferReader(data)).read(["file_path", "pos"], use_threads=False)
    grouped = deletes.group_by("file_path", use_threads=False).aggregate([("pos", "list")])
    return {
        path.as_py(): positions.values.to_numpy()
        for path, positions in zip(grouped["file_path"], grouped["pos_list"], strict=True)
    }
