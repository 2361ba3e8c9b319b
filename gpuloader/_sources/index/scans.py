"""Text and Arrow IPC files in an index: the scan, from which each dataset settles its own types."""

from __future__ import annotations

import numpy as np

from gpuloader._base.progress import RunJobs
from gpuloader._sources.dispatch import file_formats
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
from gpuloader._sources.indexed import FileSource, IsWanted, Scanned
from gpuloader._sources.scan import Partition, Scan, Stretch, Totals
from gpuloader._sources.storage.file import File


def build(draft: Draft, request: Request, source: FileSource, run_jobs: RunJobs | None) -> None:
    def read(is_wanted: IsWanted) -> Scanned:
        return source.scanned(is_wanted, request.skips_bad_files, run_jobs)

    (source, scan, bad_files), is_indexed = request.for_most_columns(read)
    scan = source.with_checks_done(scan)
    # Files that this dataset cannot load leave no index behind.
    settled = source.to_column(scan, request.is_wanted, request.casts)
    if request.row_filter:
        save_kept(draft, FilteredSource(settled, request.row_filter).kept(run_jobs))

    save_files(draft, request.places, source.files, {"layout": scan.layout_of_file})
    save_bad_files(draft, bad_files)
    records = [
        (number, file, *stretch)
        for number, (file, stretches) in enumerate(scan.partitions)
        for stretch in stretches
    ]
    names = ["partition", "file", *Stretch._fields]
    columns = np.array(records, np.int64).reshape(-1, len(names)).T
    draft.add_table("stretches.arrow", dict(zip(names, columns, strict=True)))
    shape = len(scan.totals), len(Totals._fields), len(scan.partitions)
    totals = np.array(list(scan.totals.values()), np.int64).reshape(shape).transpose(1, 2, 0)
    draft.add_grid("totals.arrow", dict(zip(Totals._fields, totals, strict=True)))
    draft.manifest |= {
        "format": source.suffixes[0],
        "options": source.options(),
        "left_out": left_out(settled.names, is_indexed),
        "filter_types": settled.parsed_as(request.is_filtered_on),
        "outer_keys": sorted(source.outer),
        "layouts": scan.layouts,
        "leaves": list(scan.totals),
        "types": scan.types,
    }


def load(archive: Archive, request: Request) -> tuple[FileSource, KeptRows | None]:
    with archive.reading():
        manifest = archive.manifest
        require_columns(archive, request.is_wanted)
        files, table = load_files(archive, request.places, File)
        kinds = {kind.suffixes[0]: kind for kind in file_formats()}
        without_files = request.chosen or kinds[manifest["format"]]([])
        source = without_files.over(files, set(manifest["outer_keys"]))
        scan = _scan(archive, table["layout"].to_numpy().tolist(), request.is_wanted)
        kept = load_kept(archive, np.arange(len(scan.partitions)))
    source = source.to_column(scan, request.is_wanted, request.casts)
    require_filter_types(archive, source.parsed_as(request.is_filtered_on))
    return source, kept


def _scan(archive: Archive, layout_of_file: list[int], is_wanted: IsWanted) -> Scan:
    manifest, table = archive.manifest, archive.table("stretches.arrow")
    numbers, files, *fields = (
        table[name].to_numpy().tolist() for name in ("partition", "file", *Stretch._fields)
    )
    partitions: list[Partition] = []
    for number, file, stretch in zip(numbers, files, map(Stretch, *fields), strict=True):
        if number == len(partitions):
            partitions.append(Partition(file, []))
        partitions[number].stretches.append(stretch)
    leaves = {tuple(path): n for n, path in enumerate(manifest["leaves"]) if is_wanted(path[0])}
    grid = archive.grid("totals.arrow", Totals._fields, len(partitions), list(leaves.values()))
    totals = {path: Totals(*grid[:, :, slot]) for slot, path in enumerate(leaves)}
    return Scan(partitions, totals, manifest["layouts"], layout_of_file, manifest["types"])
