"""The advice of `gpuloader profile`: what would make files load faster, tried on a sample."""

from __future__ import annotations

import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from time import perf_counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuloader import Dataset
from gpuloader._dataset.readers import Reader, SourceReader
from gpuloader._sources.dispatch import open_files
from gpuloader._sources.parquet.source import ParquetSource

_MAX_TIMED_COLUMNS = 200
_SAMPLE_BYTES = 128 << 20
_COSTLY_SHARE = 0.15  # of all decoding; a costly column also takes twice the average
_ROW_GROUPS_PER_BUFFER = 32  # ideally
_SMALL_ROW_GROUP_BYTES = 1 << 20
_MANY_ROW_GROUPS = 16
_WORTHWHILE_SPEEDUP = 1.3
_SLOW_CODECS = {2: "gzip", 4: "Brotli", 5: "LZ4", 7: "LZ4"}  # by their numbers in parquet.thrift


def column_shares(dataset: Dataset) -> dict[str, float]:
    """Return each column's share of the time to read and decode one piece, the largest first."""
    reader = dataset._reader
    if not reader.rows or len(reader.schema) > _MAX_TIMED_COLUMNS:
        return {}
    seconds = {name: _time_one_piece(reader.project([name])) for name in reader.schema}
    total = sum(seconds.values())
    slowest_first = sorted(seconds, key=seconds.__getitem__, reverse=True)
    return {name: seconds[name] / total for name in slowest_first}


def give_advice(
    dataset: Dataset,
    shares: dict[str, float],
    make_loader: Callable[[Dataset], Iterable[object]],
    buffer_bytes: int,
) -> Iterator[str]:
    """Yield a paragraph for each finding. `shares` is the result of `column_shares`."""
    yield from _column_advice(shares)
    reader = dataset._reader
    if not (reader.rows and isinstance(reader, SourceReader)):
        return
    if isinstance(reader.source, ParquetSource):
        yield from _row_group_advice(reader, buffer_bytes)
        yield from _codec_advice(reader, reader.source)
    yield from _cache_advice(dataset, make_loader)


def _column_advice(shares: dict[str, float]) -> Iterator[str]:
    if not shares:
        return
    threshold = max(_COSTLY_SHARE, 2 / len(shares))
    costly = {name: share for name, share in shares.items() if share > threshold}
    if costly:
        yield (
            f"Decoding {', '.join(map(repr, costly))} takes {sum(costly.values()):.0%} of all "
            "decoding; leave out with columns= what the model does not use."
        )


def _row_group_advice(reader: Reader, buffer_bytes: int) -> Iterator[str]:
    sizes = reader.partition_bytes
    typical_bytes = float(np.average(sizes, weights=sizes))  # weighted by the data in each
    ideal_bytes = buffer_bytes // _ROW_GROUPS_PER_BUFFER
    advised_rows = max(int(ideal_bytes * 0.75 / reader.row_bytes), 1)
    remedy = f"row groups of about {advised_rows:,} rows"
    are_small = typical_bytes < min(_SMALL_ROW_GROUP_BYTES, ideal_bytes / 4)
    if typical_bytes > 2 * ideal_bytes:
        yield (
            f"Row groups are large, {typical_bytes / 1e6:,.1f} MB decoded, so they are read in "
            f"slices, which costs more. Write {remedy}, as `gpuloader convert` does, or raise "
            "buffer_bytes."
        )
    elif are_small and len(sizes) >= _MANY_ROW_GROUPS:
        yield (
            f"Row groups are small, {typical_bytes / 1e3:,.0f} kB decoded, and each has a fixed "
            f"cost. Write {remedy}, as `gpuloader convert` does."
        )


def _codec_advice(reader: Reader, source: ParquetSource) -> Iterator[str]:
    """Compare one piece in the files' own codec and in snappy, if theirs is a slow one."""
    codecs = {int(codec) for file in source.files for codec in np.unique(file.chunks.codec)}
    slow_codecs = sorted({_SLOW_CODECS[codec] for codec in codecs if codec in _SLOW_CODECS})
    if not slow_codecs:
        return
    largest = int(reader.partition_bytes.argmax())
    file, _ = source.row_groups[largest]
    columns = list(file.layout.leaves)
    piece = next(source.stream(largest, columns, reader.piece_rows(largest)))
    current_seconds = _time_codec(piece, columns, slow_codecs[0].lower())
    snappy_seconds = _time_codec(piece, columns, "snappy")
    yield (
        f"The files use {' and '.join(slow_codecs)}. In snappy, a sample decodes "
        f"{current_seconds / snappy_seconds:.1f} times as fast; `gpuloader convert` rewrites them."
    )


def _cache_advice(
    dataset: Dataset, make_loader: Callable[[Dataset], Iterable[object]]
) -> Iterator[str]:
    """Compare an epoch of a sample with and without a cache."""

    def time_epoch(data: Dataset) -> float:
        return _time_second_run(lambda: deque(make_loader(data), maxlen=0))

    reader = dataset._reader
    sample_rows = max(int(_SAMPLE_BYTES / reader.row_bytes), 1)
    sample = dataset.subset(slice(sample_rows))
    uncached = sample if len(sample) < len(dataset) else dataset
    cached = sample.cache()
    speedup = time_epoch(uncached) / time_epoch(cached)
    size = f"{reader.partition_bytes.sum() / 1e6:,.1f} MB"
    if speedup > _WORTHWHILE_SPEEDUP:
        yield (
            f"From a cache, a sample loads {speedup:.1f} times as fast. For several epochs, "
            f"call cache() or cache(path); it takes about {size}."
        )
    else:
        yield f"A cache, of about {size}, would gain little: decoding is not the main cost."


def _time_codec(table: pa.Table, columns: list[str], codec: str) -> float:
    """Write a table with this codec, and return the seconds that reading it back takes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{codec}.parquet")
        pq.write_table(table, path, compression=codec)
        source = open_files(path, {}, lambda name: True, row_filter=None, counts_every_row=True)
        return _time_second_run(partial(source.read, 0, columns))


def _time_one_piece(reader: Reader) -> float:
    """Return the seconds that reading the first piece of the longest partition takes."""
    start = int(reader.first_rows[np.argmax(reader.partition_rows)])
    return _time_second_run(lambda: list(islice(reader.read_range(start, reader.rows), 1)))


def _time_second_run(work: Callable[[], object]) -> float:
    """Run `work` twice and time the second run, since the first may fill a cache or compile."""
    work()
    began = perf_counter()
    work()
    return perf_counter() - began
