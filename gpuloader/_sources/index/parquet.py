"""Parquet files in an index, which has one footer for each layout, and the numbers from all."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import compress

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import error_context
from gpuloader._base.progress import RunJobs
from gpuloader._sources.base import ColumnMetadata
from gpuloader._sources.file_source import IsWanted
from gpuloader._sources.filtered import FilteredSource, KeptRows
from gpuloader._sources.index.archive import IndexReader, IndexWriter
from gpuloader._sources.index.listing import (
    load_files,
    load_kept_rows,
    save_bad_files,
    save_files,
    save_kept_rows,
)
from gpuloader._sources.index.request import (
    IndexRequest,
    require_columns,
    require_filter_types,
    unindexed_columns,
)
from gpuloader._sources.parquet.footers import (
    FileSchema,
    ParquetFile,
    are_row_groups_valid,
    parse_with_arrow,
)
from gpuloader._sources.parquet.opening import (
    OpenedParquetFiles,
    including_targets,
    optional_columns,
    read_footers,
)
from gpuloader._sources.parquet.source import (
    LayoutGroup,
    ParquetSource,
    group_by_layout,
    share_chunk_table,
)
from gpuloader._sources.parquet.thrift import ChunkMetadata
from gpuloader._sources.storage.paths import FoundFile
from gpuloader._table import Array


def build(
    writer: IndexWriter,
    request: IndexRequest,
    searches: list[list[FoundFile]],
    run_jobs: RunJobs | None,
) -> None:
    """Read the files' footers, count the rows that any filter keeps, and add both to the index."""

    def read(is_wanted: IsWanted) -> OpenedParquetFiles:
        return read_footers(
            searches,
            is_wanted,
            request.row_filter,
            request.counts_every_row,
            request.skips_bad_files,
            run_jobs,
            reports_ruled_out=True,
        )

    opened, is_indexed = request.read_columns_to_index(read)
    groups = group_by_layout(opened.files)
    layouts = [group.layout for group in groups]
    source = ParquetSource(opened.files, opened.column_metadata, set(), groups)
    int96_units = _filter_int96_units(request, layouts)
    if request.row_filter:
        microsecond_columns = {name for name, unit in int96_units.items() if unit == "us"}
        source.set_read_hints([], microsecond_columns)
        save_kept_rows(writer, FilteredSource(source, request.row_filter).kept(run_jobs))

    _save_file_table(writer, request, opened, layouts)
    save_bad_files(writer, opened.bad_files)
    writer.add_table("partitions.arrow", {"rows": np.array(source.partition_rows, np.int64)})
    _save_layouts(writer, opened.files, groups)

    names = (name for layout in layouts for name in layout.schema.names)
    is_indexed = including_targets(is_indexed, opened.column_metadata)
    writer.manifest |= {
        "format": "parquet",
        "options": {},
        "left_out": unindexed_columns(names, is_indexed),
        "filter_types": int96_units,
        "outer_keys": sorted(opened.outer_keys),
        "layouts": [{"leaves": layout.indices.tolist()} for layout in layouts],
        "skipped_files": opened.unopened_count,
        "notes": {
            name: {"tags": sorted(tags), "cardinality": cardinality, "length": length}
            for name, (tags, cardinality, length) in opened.column_metadata.items()
        },
    }


def _save_file_table(
    writer: IndexWriter,
    request: IndexRequest,
    opened: OpenedParquetFiles,
    layouts: list[FileSchema],
) -> None:
    files = opened.files
    layout_numbers = {layout: number for number, layout in enumerate(layouts)}
    columns = {
        "layout": [layout_numbers[file.layout] for file in files],
        "row_groups": [len(file.rows) for file in files],
        "digest": pa.array([file.digest for file in files], pa.large_binary()),
        "ruled_out": [file in opened.ruled_out for file in files],
    }
    save_files(writer, request.places, files, columns)


def _save_layouts(writer: IndexWriter, files: list[ParquetFile], groups: list[LayoutGroup]) -> None:
    """Store, for each layout, the footer of its first file and the chunks of all its files."""
    first_files = {file.layout: file for file in reversed(files)}
    for number, group in enumerate(groups):
        writer.add_bytes(f"layouts/{number}.footer", first_files[group.layout].reread_tail())
        writer.add_grid(f"layouts/{number}.arrow", group.chunks._asdict())


def load(reader: IndexReader, request: IndexRequest) -> tuple[ParquetSource, KeptRows | None]:
    """Return the source that an index describes, and the rows that its filter keeps."""
    with reader.reporting_damage():
        manifest = reader.manifest
        if request.counts_every_row and manifest["skipped_files"]:
            raise reader.mismatch_error(
                "was built without row_index, which needs the files that the filter rules out"
            )
        column_metadata = {
            name: ColumnMetadata(frozenset(entry["tags"]), entry["cardinality"], entry["length"])
            for name, entry in manifest["notes"].items()
        }
        is_wanted = including_targets(request.is_wanted, column_metadata)
        require_columns(reader, is_wanted)

        files, file_table = load_files(reader, request.places, ParquetFile)
        is_ruled_out = file_table["ruled_out"].to_numpy()
        is_file_used = ~is_ruled_out | request.counts_every_row
        groups = _load_layout_groups(reader, files, file_table, is_file_used, is_wanted)
        layouts = [group.layout for group in groups]
        require_filter_types(reader, _filter_int96_units(request, layouts))

        outer_keys = set(manifest["outer_keys"])
        optional = optional_columns(outer_keys, request.places.is_one_path, layouts)
        used_files = list(compress(files, is_file_used.tolist()))
        source = ParquetSource(used_files, column_metadata, optional, groups)
        is_partition_used = np.repeat(is_file_used, file_table["row_groups"].to_numpy())
        return source, load_kept_rows(reader, np.flatnonzero(is_partition_used))


def _load_layout_groups(
    reader: IndexReader,
    files: list[ParquetFile],
    file_table: pa.Table,
    is_file_used: Array,
    is_wanted: IsWanted,
) -> list[LayoutGroup]:
    """Give the files that are used what their footers would, and group their row groups.

    The index numbers the partitions of all its files. The groups number only those that are used.
    """
    partition_rows = reader.read_table("partitions.arrow")["rows"].to_numpy()
    _set_rows_and_digests(files, file_table, partition_rows.tolist())

    layout_of_file = file_table["layout"].to_numpy()
    file_of_partition = np.repeat(np.arange(len(files)), file_table["row_groups"].to_numpy())
    layout_of_partition = layout_of_file[file_of_partition]
    is_partition_used = is_file_used[file_of_partition]
    number_among_used = np.cumsum(is_partition_used) - 1
    file_size_of_partition = np.array([file.size for file in files], np.int64)[file_of_partition]

    groups = []
    for number in dict.fromkeys(layout_of_file[is_file_used].tolist()):
        member_indices = np.flatnonzero(is_file_used & (layout_of_file == number))
        members = [files[index] for index in member_indices.tolist()]
        layout = _load_layout(reader, number, members[0].name, is_wanted)

        stored = np.flatnonzero(layout_of_partition == number)
        used = stored[is_partition_used[stored]]
        table = _load_chunk_table(reader, number, layout, len(stored))
        if len(used) < len(stored):
            table = table.compress(is_partition_used[stored], axis=1)
        chunks = ChunkMetadata(*table)
        file_sizes = file_size_of_partition[used]
        if not are_row_groups_valid(layout, chunks, partition_rows[used], file_sizes).all():
            raise ValueError("its row groups do not fit their files")

        for file in members:
            file.layout = layout
        share_chunk_table(members, table)
        groups.append(LayoutGroup(layout, number_among_used[used], chunks))
    return groups


def _set_rows_and_digests(
    files: list[ParquetFile], file_table: pa.Table, partition_rows: list[int]
) -> None:
    row_group_counts = file_table["row_groups"].to_numpy().tolist()
    digests = file_table["digest"].to_numpy().tolist()
    start = 0
    for file, count, digest in zip(files, row_group_counts, digests, strict=True):
        file.rows = partition_rows[start : start + count]
        file.digest = digest
        start += count


def _load_layout(
    reader: IndexReader, number: int, file_name: str, is_wanted: IsWanted
) -> FileSchema:
    parsed = parse_with_arrow(reader.read_bytes(f"layouts/{number}.footer"))
    with error_context(file_name):
        return FileSchema(parsed.schema_arrow, parsed.metadata, is_wanted)


def _load_chunk_table(
    reader: IndexReader, number: int, layout: FileSchema, partitions: int
) -> Array:
    """Read the chunks of the leaves that `layout` wants. The index may have more leaves."""
    indexed_leaves = reader.manifest["layouts"][number]["leaves"]
    position_in_grid = {leaf: position for position, leaf in enumerate(indexed_leaves)}
    wanted = [position_in_grid[leaf] for leaf in layout.indices.tolist()]
    return reader.read_grid(f"layouts/{number}.arrow", ChunkMetadata._fields, partitions, wanted)


def _filter_int96_units(request: IndexRequest, layouts: Iterable[FileSchema]) -> dict[str, str]:
    """Return the unit in which the filter reads each of its INT96 columns.

    Of all Parquet's types, only INT96 reaches a filter in a unit that a cast decides.
    """
    names = sorted({name for layout in layouts for name in layout.int96_columns})
    coarser_than_ns = {
        name for name, cast in request.casts.items() if cast.unit not in (None, "ns")
    }
    return {
        name: "us" if name in coarser_than_ns else "ns"
        for name in filter(request.is_filtered_on, names)
    }
