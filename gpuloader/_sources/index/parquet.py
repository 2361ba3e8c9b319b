"""Parquet in an index: one footer for each schema, and the numbers from all the others."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuloader._base.errors import error_context
from gpuloader._base.progress import RunJobs
from gpuloader._sources.base import ColumnMetadata
from gpuloader._sources.filtered import FilteredSource, KeptRows
from gpuloader._sources.index.archive import Archive, Draft
from gpuloader._sources.index.listing import load_files, load_kept, save_files, save_kept
from gpuloader._sources.index.request import (
    Request,
    left_out,
    require_columns,
    require_filter_types,
    save_bad_files,
)
from gpuloader._sources.indexed import IsWanted
from gpuloader._sources.parquet.footers import FileSchema, ParquetFile, are_sound
from gpuloader._sources.parquet.opening import (
    Footers,
    optional_columns,
    read_footers,
    with_targets,
)
from gpuloader._sources.parquet.source import LayoutGroup, ParquetSource, stacks_by_layout
from gpuloader._sources.parquet.thrift import Chunks
from gpuloader._sources.storage.paths import FoundFiles
from gpuloader._table import Array


def build(
    draft: Draft, request: Request, searches: list[list[FoundFiles]], run_jobs: RunJobs | None
) -> None:
    def read(is_wanted: IsWanted) -> Footers:
        options = request.row_filter, request.counts_every_row, request.skips_bad_files
        return read_footers(searches, is_wanted, *options, run_jobs, marks_ruled_out=True)

    footers, is_indexed = request.for_most_columns(read)
    files, stacks = footers.files, stacks_by_layout(footers.files)
    source = ParquetSource(files, footers.notes, set(), stacks)
    numbers = {stack.layout: number for number, stack in enumerate(stacks)}
    units = _int96_units(request, numbers)
    if request.row_filter:
        source.narrow([], {name for name, unit in units.items() if unit == "us"})
        save_kept(draft, FilteredSource(source, request.row_filter).kept(run_jobs))

    by_file = {
        "layout": [numbers[file.layout] for file in files],
        "row_groups": [len(file.rows) for file in files],
        "digest": pa.array([file.digest for file in files], pa.large_binary()),
        "ruled_out": [file in footers.ruled_out for file in files],
    }
    save_files(draft, request.places, files, by_file)
    save_bad_files(draft, footers.bad_files)
    draft.add_table("partitions.arrow", {"rows": np.array(source.partition_rows, np.int64)})
    first_files = {file.layout: file for file in reversed(files)}
    for number, (layout, _, chunks) in enumerate(stacks):
        draft.add_bytes(f"layouts/{number}.footer", first_files[layout].tail_again())
        draft.add_grid(f"layouts/{number}.arrow", chunks._asdict())
    names = (name for layout in numbers for name in layout.schema.names)
    draft.manifest |= {
        "format": "parquet",
        "options": {},
        "left_out": left_out(names, with_targets(is_indexed, footers.notes)),
        "filter_types": units,
        "outer_keys": sorted(footers.outer),
        "layouts": [{"leaves": layout.indices.tolist()} for layout in numbers],
        "skipped_files": footers.skipped,
        "notes": {
            name: note._asdict() | {"tags": sorted(note.tags)}
            for name, note in footers.notes.items()
        },
    }


def load(archive: Archive, request: Request) -> tuple[ParquetSource, KeptRows | None]:
    with archive.reading():
        manifest = archive.manifest
        if request.counts_every_row and manifest["skipped_files"]:
            raise archive.refusal(
                "was built without row_index, which needs the files that the filter rules out"
            )
        notes = {
            name: ColumnMetadata(frozenset(note["tags"]), note["cardinality"], note["length"])
            for name, note in manifest["notes"].items()
        }
        is_wanted = with_targets(request.is_wanted, notes)
        require_columns(archive, is_wanted)

        files, table = load_files(archive, request.places, ParquetFile)
        is_used = ~table["ruled_out"].to_numpy() | request.counts_every_row
        stacks = _summarise(archive, files, table, is_used, is_wanted)
        layouts = [stack.layout for stack in stacks]
        require_filter_types(archive, _int96_units(request, layouts))
        partitions = np.flatnonzero(np.repeat(is_used, table["row_groups"].to_numpy()))
        outer = set(manifest["outer_keys"])
        optional = optional_columns(outer, request.places.is_one_path, layouts)
        source = ParquetSource(list(compress(files, is_used.tolist())), notes, optional, stacks)
        return source, load_kept(archive, partitions)


def _summarise(
    archive: Archive, files: list[ParquetFile], table: pa.Table, is_used: Array, is_wanted: IsWanted
) -> list[LayoutGroup]:
    """Give the files that are used what their footers would, and stack their row groups."""
    layout_of_file, counts = table["layout"].to_numpy(), table["row_groups"].to_numpy()
    rows = archive.table("partitions.arrow")["rows"].to_numpy()
    all_rows, stops = rows.tolist(), np.cumsum(counts).tolist()
    digests = table["digest"].to_numpy().tolist()
    for file, count, stop, digest in zip(files, counts.tolist(), stops, digests, strict=True):
        file.rows, file.digest = all_rows[stop - count : stop], digest

    file_of_partition = np.repeat(np.arange(len(files)), counts)
    layout_of_partition, is_kept = layout_of_file[file_of_partition], is_used[file_of_partition]
    numbers_if_kept = np.cumsum(is_kept) - 1
    sizes = np.array([file.size for file in files], np.int64)[file_of_partition]
    stacks = []
    for number in dict.fromkeys(layout_of_file[is_used].tolist()):
        members = [files[i] for i in np.flatnonzero(is_used & (layout_of_file == number)).tolist()]
        layout = _layout(archive, number, members[0], is_wanted)
        stored = np.flatnonzero(layout_of_partition == number)
        grid = _chunk_table(archive, number, layout, len(stored))
        own = stored[is_kept[stored]]
        if len(own) < len(stored):
            grid = grid.compress(is_kept[stored], axis=1)
        if not are_sound(layout, Chunks(*grid), rows[own], sizes[own]).all():
            raise ValueError("its row groups do not fit their files")
        first = 0
        for file in members:
            stop = first + len(file.rows)
            file.layout, file.chunk_table, first = layout, grid[:, first:stop], stop
        stacks.append(LayoutGroup(layout, numbers_if_kept[own], Chunks(*grid)))
    return stacks


def _layout(archive: Archive, number: int, file: ParquetFile, is_wanted: IsWanted) -> FileSchema:
    parsed: pq.ParquetReader = file.parse(archive.bytes_of(f"layouts/{number}.footer"))
    with error_context(file.name):
        return FileSchema(parsed.schema_arrow, parsed.metadata, is_wanted)


def _chunk_table(archive: Archive, number: int, layout: FileSchema, partitions: int) -> Array:
    stored = archive.manifest["layouts"][number]["leaves"]
    places = {leaf: place for place, leaf in enumerate(stored)}
    wanted = [places[leaf] for leaf in layout.indices.tolist()]
    return archive.grid(f"layouts/{number}.arrow", Chunks._fields, partitions, wanted)


def _int96_units(request: Request, layouts: Iterable[FileSchema]) -> dict[str, str]:
    """Of all Parquet's types, only INT96 reaches a filter in a unit that a cast decides."""
    names = sorted({name for layout in layouts for name in layout.int96})
    coarse = {name for name, cast in request.casts.items() if cast.unit not in (None, "ns")}
    return {n: "us" if n in coarse else "ns" for n in names if request.is_filtered_on(n)}
