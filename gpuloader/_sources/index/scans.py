"""Text and Arrow IPC files in an index, which stores their `Scan`.

A scan holds for any casts, so each dataset that opens the index still chooses its own types.
"""

from __future__ import annotations

import numpy as np

from gpuloader._base.progress import RunJobs
from gpuloader._sources.dispatch import file_formats
from gpuloader._sources.file_source import FileSource, IsWanted, ScanResult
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
from gpuloader._sources.scan import LeafTotals, Partition, Scan, Stretch
from gpuloader._sources.storage.file import File
from gpuloader._table import Path

# The stored names of the fields of `Stretch` and of `LeafTotals`, in their order.
_STRETCH_COLUMNS = ("start", "stop", "rows", "checksum")
_TOTALS_COLUMNS = ("values", "text_bytes", "has_nulls", "rows_present")


def build(
    writer: IndexWriter, request: IndexRequest, source: FileSource, run_jobs: RunJobs | None
) -> None:
    """Scan the files, count the rows that any filter keeps, and add both to the index."""

    def read(is_wanted: IsWanted) -> ScanResult:
        return source.scan_files(is_wanted, request.skips_bad_files, run_jobs)

    result, is_indexed = request.read_columns_to_index(read)
    readable = result.source  # without the bad files
    scan = readable.with_extra_checks(result.scan)
    # This raises if the dataset cannot load the files, so that they leave no index behind.
    typed = readable.with_scan(scan, request.is_wanted, request.casts)
    if request.row_filter:
        save_kept_rows(writer, FilteredSource(typed, request.row_filter).kept(run_jobs))

    save_files(writer, request.places, readable.files, {"layout": scan.layout_of_file})
    save_bad_files(writer, result.bad_files)
    _save_partitions(writer, scan)
    _save_totals(writer, scan)
    writer.manifest |= {
        "format": readable.suffixes[0],
        "options": readable.options(),
        "left_out": unindexed_columns(typed.names, is_indexed),
        "filter_types": typed.parsed_types(request.is_filtered_on),
        "outer_keys": sorted(readable.outer),
        "layouts": scan.layouts,
        "leaves": list(scan.totals),
        "types": scan.types,
    }


def _save_partitions(writer: IndexWriter, scan: Scan) -> None:
    names = ["partition", "file", *_STRETCH_COLUMNS]
    rows = [
        (number, file, *stretch)
        for number, (file, stretches) in enumerate(scan.partitions)
        for stretch in stretches
    ]
    columns = np.array(rows, np.int64).reshape(-1, len(names)).T
    writer.add_table("stretches.arrow", dict(zip(names, columns, strict=True)))


def _save_totals(writer: IndexWriter, scan: Scan) -> None:
    shape = len(scan.totals), len(_TOTALS_COLUMNS), len(scan.partitions)
    by_leaf = np.array(list(scan.totals.values()), np.int64).reshape(shape)
    by_field = by_leaf.transpose(1, 2, 0)  # and then by partition and leaf
    writer.add_grid("totals.arrow", dict(zip(_TOTALS_COLUMNS, by_field, strict=True)))


def load(reader: IndexReader, request: IndexRequest) -> tuple[FileSource, KeptRows | None]:
    """Return the source that an index describes, and the rows that its filter keeps."""
    with reader.reporting_damage():
        manifest = reader.manifest
        require_columns(reader, request.is_wanted)
        files, file_table = load_files(reader, request.places, File)
        without_files = request.format_source or _source_without_files(manifest["format"])
        source = without_files.over(files, set(manifest["outer_keys"]))
        partitions = _load_partitions(reader)
        scan = Scan(
            partitions,
            _load_totals(reader, len(partitions), request.is_wanted),
            manifest["layouts"],
            file_table["layout"].to_numpy().tolist(),
            manifest["types"],
        )
        kept = load_kept_rows(reader, np.arange(len(partitions)))
    source = source.with_scan(scan, request.is_wanted, request.casts)
    require_filter_types(reader, source.parsed_types(request.is_filtered_on))
    return source, kept


def _source_without_files(format_name: str) -> FileSource:
    """Return a source of this format with the default options."""
    classes = {source_class.suffixes[0]: source_class for source_class in file_formats()}
    return classes[format_name]([])


def _load_partitions(reader: IndexReader) -> list[Partition]:
    table = reader.read_table("stretches.arrow")
    numbers = table["partition"].to_numpy().tolist()
    files = table["file"].to_numpy().tolist()
    stretch_columns = [table[name].to_numpy().tolist() for name in _STRETCH_COLUMNS]
    partitions: list[Partition] = []
    for number, file, stretch in zip(numbers, files, map(Stretch, *stretch_columns), strict=True):
        if number == len(partitions):
            partitions.append(Partition(file, []))
        partitions[number].stretches.append(stretch)
    return partitions


def _load_totals(
    reader: IndexReader, partitions: int, is_wanted: IsWanted
) -> dict[Path, LeafTotals]:
    """Read the totals of the wanted leaves. The index may have more leaves."""
    position_in_grid = {
        tuple(path): position
        for position, path in enumerate(reader.manifest["leaves"])
        if is_wanted(path[0])
    }
    positions = list(position_in_grid.values())
    grid = reader.read_grid("totals.arrow", _TOTALS_COLUMNS, partitions, positions)
    return {path: LeafTotals(*grid[:, :, slot]) for slot, path in enumerate(position_in_grid)}
