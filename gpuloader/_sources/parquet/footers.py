"""What one Parquet file's footer says, and why a file has no usable one."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuloader._base.errors import DataError, UnreadableError, naming, one_line
from gpuloader._sources.parquet.pages.shapes import Shape
from gpuloader._sources.storage.file import File
from gpuloader._table import Array, Leaf, Path, leaves_of
from gpuloader._table.dataframes import require_unique

_TAIL_BYTES = 1 << 16  # holds most footers, which saves a remote store a request
_LFS_POINTER = b"version https://git-lfs"
PARQUET_NAME = re.compile(r"\.(parquet|parq|pq)(\.(gzip|gz|snappy|zstd?))?$", re.IGNORECASE)


ENCRYPTED = "it is encrypted; decrypt it first, or leave it out"
CONTRADICTORY = "its footer contradicts itself; rewrite it or leave it out"


class Chunks(NamedTuple):
    """Each is an array by row group and column. What the footer does not give is 0."""

    codec: Array
    start: Array
    stop: Array
    values: Array
    nulls: Array  # in lists, empty ones count too
    null_items: Array  # if the leaf can be null; or else something else
    text_bytes: Array


class FileSchema:
    """A schema, which many files may share.

    For each wanted column, `leaves` has its leaves by slot: their place in `Chunks`, and in
    `indices`, which has their physical numbers. `shapes` has those that our own decoder takes.
    """

    def __init__(self, schema: pa.Schema, footer: Any, is_wanted: Callable[[str], bool]) -> None:
        require_unique(filter(is_wanted, schema.names))
        self.schema = schema
        self.leaves: dict[str, dict[int, Leaf]] = {}
        self.slots: dict[Path, int] = {}
        self.int96: set[str] = set()
        self.shapes: dict[str, Shape] = {}
        indices: list[int] = []
        physical = pq.ParquetSchema(footer)  # `footer.schema` would make a cycle
        columns = zip(schema.names, schema.types, strict=True)
        for index, leaf in enumerate(leaf for column in columns for leaf in leaves_of(*column)):
            if is_wanted(name := leaf.path[0]):
                self.slots[leaf.path] = len(indices)
                self.leaves.setdefault(name, {})[len(indices)] = leaf
                indices.append(index)
                stored = physical.column(index)
                if pa.types.is_timestamp(leaf.type) and stored.physical_type == "INT96":
                    self.int96.add(name)
                if shape := Shape.of(self.slots[leaf.path], schema.field(name), stored):
                    self.shapes[name] = shape
        self.indices = np.array(indices, np.int64)
        self.is_flat = np.array(
            [not leaf.levels for each in self.leaves.values() for leaf in each.values()], bool
        )

    @staticmethod
    def key(schema: pa.Schema, footer: Any) -> Any:
        """Equal for files that can share a layout. Arrow's types do not tell how they lie."""
        physical = repr(pq.ParquetSchema(footer)).partition("\n")[2]
        return schema.remove_metadata().serialize().to_pybytes(), physical


class ParquetFile(File):
    """It has no `layout`, `rows`, `chunks` or `digest` until it is summarised."""

    layout: FileSchema
    rows: list[int]
    chunks: Chunks
    digest: bytes  # of the footer, which has the sizes and the extremes of all the columns
    verdicts: Sequence[bool | None] = ()
    kept_footer: pq.FileMetaData | None = None

    def tail(self) -> bytes | None:
        """The footer and the eight bytes after it; None if the file does not end as Parquet."""
        tail = self.read(max(self.size - _TAIL_BYTES, 0), self.size)
        if tail.endswith(b"PARE"):
            raise self._unreadable(ENCRYPTED)
        length = int.from_bytes(tail[-8:-4], "little") + 8
        if not tail.endswith(b"PAR1") or self.size < length + 4:
            return None
        if length > len(tail):
            return self.read(self.size - length, self.size - len(tail)) + tail
        return tail[-length:]

    def refuse_if_data(self, was_named: bool) -> None:
        """For a file with no footer: an error, unless nothing suggests that it should have one."""
        head = self.read(0, min(self.size, len(_LFS_POINTER)))
        if head == _LFS_POINTER:
            cause = "it is a Git LFS pointer; fetch the data with `git lfs pull`"
        elif head.startswith((b"PAR1", b"PARE")):
            cause = "it is truncated or still being written; restore it or leave it out"
        elif was_named or PARQUET_NAME.search(os.path.basename(self.path)):
            what = "it neither begins nor ends as one" if head else "it is empty"
            cause = f"{what}; rewrite it or leave it out"
        else:
            return
        raise self._unreadable(cause)

    def parse(self, tail: bytes) -> pq.ParquetReader:
        reader = pq.ParquetReader()
        reader.open(pa.BufferReader(tail), pre_buffer=False)
        return reader

    def summarise(self, tail: bytes, footer: pq.FileMetaData, layout: FileSchema) -> None:
        from gpuloader._sources.parquet.thrift import read_chunks  # numba is slow to load

        try:
            rows, chunks = read_chunks(
                tail, footer.num_row_groups, footer.num_columns, layout.indices
            )
        except ValueError as error:
            raise self._unreadable(str(error)) from None
        # Arrow would believe the count of rows, and leave the rest unread.
        own = rows[:, None]
        fits = np.where(layout.is_flat, chunks.values == own, chunks.values >= own)
        fits &= (own == 0) | (
            (chunks.start >= 0) & (chunks.start < chunks.stop) & (chunks.stop < self.size)
        )
        adds_up = layout.is_flat.any() or footer.num_rows in (0, rows.sum())  # some writers put 0
        if (rows < 0).any() or not fits.all() or not adds_up:
            raise self._unreadable(CONTRADICTORY)
        self.digest = hashlib.sha256(tail).digest()
        self.layout, self.rows, self.chunks = layout, rows.tolist(), chunks

    def footer(self) -> pq.FileMetaData:
        if self.kept_footer is not None:
            return self.kept_footer
        tail = self.tail()
        self.require_unchanged()
        return self.parse(tail or b"").metadata

    @contextmanager
    def parsing(self) -> Iterator[None]:
        try:
            yield
        except DataError:
            with naming(self.name):
                raise
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise self._unreadable(f"{one_line(error)}; rewrite it or leave it out") from None

    def _unreadable(self, cause: str) -> DataError:
        return UnreadableError(f"{self.name} is not a readable Parquet file: {cause}")
