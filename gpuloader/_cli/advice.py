"""What would make these files load faster, found by trying it on a sample of them."""

from __future__ import annotations

import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from gpuloader import Dataset
from gpuloader._dataset.readers import Reader, SourceReader
from gpuloader._sources.dispatch import open_files
from gpuloader._sources.parquet.source import ParquetSource

_MOST_COLUMNS = 200  # that are timed one by one
_SAMPLE_BYTES = 128 << 20
_SMALL_GROUP_BYTES, _MANY_GROUPS = 1 << 20, 16
_WORTH_SAYING = 1.3  # times as fast
_CODEC_NAMES = {2: "gzip", 4: "Brotli", 5: "LZ4", 7: "LZ4"}


def column_shares(dataset: Dataset) -> dict[str, float]:
    """Of the time that it takes to read and decode one piece, the costliest first."""
    reader = dataset._reader
    if not reader.rows or len(reader.schema) > _MOST_COLUMNS:
        return {}
    seconds = {name: _decoding_seconds(reader.project([name])) for name in reader.schema}
    costliest = sorted(seconds, key=seconds.__getitem__, reverse=True)
    return {name: seconds[name] / sum(seconds.values()) for name in costliest}


def advice(
    dataset: Dataset, shares: dict[str, float], load: Callable[[Dataset], Any], buffer_bytes: int
) -> Iterator[str]:
    reader = dataset._reader
    costly = [name for name, share in shares.items() if share > max(0.15, 2 / len(shares))]
    if share := sum(shares[name] for name in costly):
        yield (
            f"Decoding {', '.join(map(repr, costly))} takes {share:.0%} of all decoding; leave out "
            "with columns= what the model does not use."
        )
    if not (reader.rows and isinstance(reader, SourceReader)):
        return
    if isinstance(source := reader.source, ParquetSource):
        yield from _on_row_groups(reader, buffer_bytes)
        yield from _on_codecs(reader, source)
    yield from _on_caching(dataset, load)


def _on_row_groups(reader: Reader, buffer_bytes: int) -> Iterator[str]:
    sizes, ideal = reader.partition_bytes, buffer_bytes // 32
    typical = float(np.average(sizes, weights=sizes))
    remedy = f"row groups of about {max(int(ideal * 0.75 / reader.row_bytes), 1):,} rows"
    if typical > 2 * ideal:
        yield (
            f"Row groups are large, {typical / 1e6:,.1f} MB decoded, so they are read in "
            f"slices, which costs more. Write {remedy}, as `gpuloader convert` does, or raise "
            "buffer_bytes."
        )
    elif typical < min(_SMALL_GROUP_BYTES, ideal / 4) and len(sizes) >= _MANY_GROUPS:
        yield (
            f"Row groups are small, {typical / 1e3:,.0f} kB decoded, and each has a fixed cost. "
            f"Write {remedy}, as `gpuloader convert` does."
        )


def _on_codecs(reader: Reader, source: ParquetSource) -> Iterator[str]:
    """The same piece is written in the files' own codec and in snappy, and both are timed."""
    found = {int(codec) for file in source.files for codec in np.unique(file.chunks.codec)}
    if not (names := sorted({_CODEC_NAMES[codec] for codec in found & _CODEC_NAMES.keys()})):
        return
    partition = int(reader.partition_bytes.argmax())
    columns = list(source.row_groups[partition][0].layout.leaves)
    piece, seconds = next(source.stream(partition, columns, reader.piece_rows(partition))), []
    with tempfile.TemporaryDirectory() as folder:
        for codec in (names[0].lower(), "snappy"):
            pq.write_table(piece, path := Path(folder, f"{codec}.parquet"), compression=codec)
            written = open_files(path, {}, lambda name: True, None, True)
            seconds.append(_seconds(partial(written.read, 0, columns)))
    yield (
        f"The files use {' and '.join(names)}. In snappy, a sample decodes "
        f"{seconds[0] / seconds[1]:.1f} times as fast; `gpuloader convert` rewrites them."
    )


def _on_caching(dataset: Dataset, load: Callable[[Dataset], Any]) -> Iterator[str]:
    def epoch(data: Dataset) -> None:
        deque(load(data), maxlen=0)

    reader = dataset._reader
    sample = dataset.subset(slice(max(int(_SAMPLE_BYTES / reader.row_bytes), 1)))
    plain = sample if len(sample) < len(dataset) else dataset
    slow, fast = (_seconds(partial(epoch, each)) for each in (plain, sample.cache()))
    size = f"{reader.partition_bytes.sum() / 1e6:,.1f} MB"
    if slow / fast > _WORTH_SAYING:
        yield (
            f"From a cache, a sample loads {slow / fast:.1f} times as fast. For several epochs, "
            f"call cache() or cache(path); it takes about {size}."
        )
    else:
        yield f"A cache, of about {size}, would gain little: decoding is not the main cost."


def _decoding_seconds(reader: Reader) -> float:
    start = int(reader.first_rows[np.argmax(reader.partition_rows)])
    return _seconds(lambda: list(islice(reader.span(start, reader.rows), 1)))


def _seconds(work: Callable[[], Any]) -> float:
    """The second run, since the first may fill a cache or compile."""
    work()
    began = perf_counter()
    work()
    return perf_counter() - began
