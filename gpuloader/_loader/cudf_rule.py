"""Decides whether cuDF decodes for a pass. By default it does only where it should clearly win.

These limits are estimates from cuDF's published figures, and have not been measured.

A host thread decodes about 1 GB/s. cuDF gives each page to one block of GPU threads, so a call
lasts as long as its slowest page: about 25 ms for 1 MiB of snappy. A call of 48 MiB is then twice
as fast as the thread that waits for it. A window has room for four such calls, while the host
gains from further threads.

Both decoders give the same rows in the same order, so nothing but speed depends on this. Each
`why_...` function returns a reason not to use cuDF, or None if it finds none.
"""

from __future__ import annotations

import numpy as np

from gpuloader._base.settings import setting
from gpuloader._dataset.readers import Reader, SubsetReader
from gpuloader._dataset.readers.parquet import ParquetReader
from gpuloader._dataset.readers.weighted import WeightedReader
from gpuloader._kernels.parquet.records import SNAPPY, UNCOMPRESSED
from gpuloader._loader.placement import why_no_cudf
from gpuloader._loader.planner import PlannedEpoch

_MAX_THREADS = 4
_MIN_CALL_BYTES = 48 << 20
_MIN_RANK_BYTES = 1 << 30  # importing and starting cuDF take a good part of a second
_MAX_PAGE_BYTES = 2 << 20  # with its dictionary; pyarrow allows 1 MiB for each
_FAST_CODECS = [UNCOMPRESSED, SNAPPY]  # the others take longer for each page
_MIN_BYTES_PER_FOOTER_BYTE = 8  # a shuffle has cuDF copy a footer for each row group


def is_cudf_forced() -> bool:
    return setting("GPULOADER_CUDF") in ("always", "unchecked")


def why_host_decodes(planned: PlannedEpoch, threads: int) -> str | None:
    """Returns why a pass on a GPU decodes on the host, or None if cuDF is to decode.

    It imports pylibcudf only if there is no other reason.
    """
    if setting("GPULOADER_CUDF") == "0":
        return why_no_cudf()
    reason = _why_impossible(planned)
    if not is_cudf_forced():
        reason = reason or why_host_threads_win(threads) or _why_slower(planned)
    return reason or why_no_cudf()


def why_host_threads_win(threads: int) -> str | None:
    return f"{threads} threads should be faster than cuDF" if threads > _MAX_THREADS else None


def _why_impossible(planned: PlannedEpoch) -> str | None:
    reader = planned.reader
    while isinstance(reader, SubsetReader | WeightedReader):
        reader = reader.parents[0]
    if not isinstance(reader, ParquetReader):
        return "the rows do not come straight from Parquet"
    if all(file.store.is_remote for file in reader._parquet.files):
        return "the files are remote"
    if planned.plan.lanes:  # cuDF would decode each slice from its row group's first row
        return "the shuffle reads row groups in slices"
    return None


def _why_slower(planned: PlannedEpoch) -> str | None:
    reader = planned.reader
    if not isinstance(reader, ParquetReader) or not _takes_whole_row_groups(reader):
        return "rows are picked from the row groups"
    if reader.partition_bytes.sum() < _MIN_RANK_BYTES * planned.plan.legs[-1].world_size:
        return "there is too little data"
    return _why_calls_are_small(reader, planned.budget.piece_bytes) or _why_files_are_slow(reader)


def _takes_whole_row_groups(reader: ParquetReader) -> bool:
    rows = np.array(reader.partition_rows)
    is_skipped = rows == 0
    is_whole = rows == reader._parquet.partition_rows
    return bool((is_skipped | is_whole).all())


def _why_calls_are_small(reader: Reader, piece_bytes: int) -> str | None:
    row_group_bytes = int(reader.partition_bytes.max())
    row_groups_per_call = piece_bytes // row_group_bytes
    if row_groups_per_call * row_group_bytes < _MIN_CALL_BYTES:
        return "buffer_bytes leaves no room for large calls of whole row groups"
    return None


def _why_files_are_slow(reader: ParquetReader) -> str | None:
    parquet = reader._parquet
    if parquet.is_remote:
        return "some files are remote"
    is_read = reader.partition_bytes > 0
    stacks = [stack for stack in parquet.layout_groups if is_read[stack.partitions].any()]
    if len(stacks) > 1:
        return "the files differ in schema, and cannot share calls"
    layout, partitions, chunks = stacks[0]
    decodable = reader.cudf_columns_by_layout()[layout]
    if len(decodable.fields) < len(reader._selected):
        return "cuDF cannot decode every column"
    # The column chunks that cuDF would read, by row group and column.
    selection = np.ix_(is_read[partitions], decodable.slots)
    if not np.isin(chunks.codec[selection], _FAST_CODECS).all():
        return "the codec is slow on a GPU"
    if chunks.seek_bytes[selection].max() > _MAX_PAGE_BYTES:
        return "the pages are large"
    footer_bytes = np.array([file.parsed_footer_bytes for file, _ in parquet.row_groups])
    if reader.partition_bytes.sum() < _MIN_BYTES_PER_FOOTER_BYTE * footer_bytes[is_read].sum():
        return "the row groups are small beside their footers"
    # Footers do not show checksums. One row group stands for all here, and calls check each.
    file, index = parquet.row_groups[is_read.argmax()]
    if len(decodable.names_in(file, index)) < len(reader._selected):
        return "the pages have checksums"
    return None
