"""What one Parquet file's footer says, and why a file has no usable one."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuloader._base.errors import DataError, error_context, one_line
from gpuloader._kernels.parquet import footer as walk
from gpuloader._sources.bad_files import DamagedError
from gpuloader._sources.columns.hugging_face import class_names_in
from gpuloader._sources.parquet.kept_footers import KEPT_FOOTERS, parsed_bytes
from gpuloader._sources.parquet.renames import Renames
from gpuloader._sources.parquet.thrift import Chunks, Footer, chunk_table
from gpuloader._sources.storage.file import File
from gpuloader._table import Array, Leaf, Path, leaves_of
from gpuloader._table.dataframes import require_unique

_TAIL_BYTES = 1 << 16  # holds most footers, which saves a remote store a request
_LFS_POINTER = b"version https://git-lfs"
PARQUET_NAME = re.compile(r"\.(parquet|parq|pq)(\.(gzip|gz|snappy|zstd?))?$", re.IGNORECASE)


ENCRYPTED = "it is encrypted; decrypt it first, or leave it out"
CONTRADICTORY = "its footer contradicts itself; rewrite it or leave it out"
OTHER_FORMATS = "a class of gpuloader.formats: Csv, JsonLines, TextLines or ArrowIpc"


class PhysicalType(NamedTuple):
    """How a leaf is stored. `length` is that of a `FIXED_LEN_BYTE_ARRAY`."""

    name: str
    length: int
    max_def_level: int
    max_rep_level: int


class FileSchema:
    """A schema, which many files may share.

    For each wanted column, `leaves` has its leaves by slot: their place in `Chunks`, and in
    `indices`, which has their physical numbers. `physical` has how each slot is stored.
    With `renames`, all the names here are a table's, and not those in the files.
    """

    def __init__(
        self,
        schema: pa.Schema,
        footer: Any,
        is_wanted: Callable[[str], bool],
        renames: Renames | None = None,
    ) -> None:
        self.identity, self.renames = self.key(schema, footer), renames
        self.schema = schema = renames.of_schema(schema) if renames else schema
        require_unique(filter(is_wanted, schema.names))
        self.leaves: dict[str, dict[int, Leaf]] = {}
        self.slots: dict[Path, int] = {}
        self.int96: set[str] = set()
        self.physical: list[PhysicalType] = []
        self.num_columns: int = footer.num_columns
        indices: list[int] = []
        physical = pq.ParquetSchema(footer)  # `footer.schema` would make a cycle
        columns = zip(schema.names, schema.types, strict=True)
        for index, leaf in enumerate(leaf for column in columns for leaf in leaves_of(*column)):
            if is_wanted(name := leaf.path[0]):
                self.slots[leaf.path] = len(indices)
                self.leaves.setdefault(name, {})[len(indices)] = leaf
                indices.append(index)
                stored = physical.column(index)
                described = (
                    stored.physical_type,
                    stored.length,
                    stored.max_definition_level,
                    stored.max_repetition_level,
                )
                self.physical.append(PhysicalType(*described))
                if described[0] == "INT96" and pa.types.is_timestamp(leaf.type):
                    self.int96.add(name)
        self.indices = np.array(indices, np.int64)
        self.is_flat = np.array(
            [not leaf.levels for each in self.leaves.values() for leaf in each.values()], bool
        )

    @staticmethod
    def key(schema: pa.Schema, footer: Any) -> Any:
        """Equal for files that can share a layout. Arrow's types do not tell how they lie."""
        physical = repr(pq.ParquetSchema(footer)).partition("\n")[2]
        class_names = tuple(class_names_in(schema).items())
        return schema.remove_metadata().serialize().to_pybytes(), physical, class_names


class ParquetFile(File):
    """It has no `layout`, `rows`, `chunks` or `digest` until it is summarised."""

    layout: FileSchema
    rows: list[int]
    chunk_table: Array  # the fields of `chunks`, stacked
    digest: bytes  # of the footer, which has the sizes and the extremes of all the columns
    verdicts: Sequence[bool | None] = ()

    @cached_property
    def chunks(self) -> Chunks:
        return Chunks(*self.chunk_table)

    def tail(self) -> bytes | None:
        """The footer and the eight bytes after it; None if the file does not end as Parquet."""
        tail = self.read(max(self.size - _TAIL_BYTES, 0), self.size)
        if tail.endswith(b"PARE"):
            raise self.unreadable(ENCRYPTED)
        length = int.from_bytes(tail[-8:-4], "little") + 8
        if not tail.endswith(b"PAR1") or self.size < length + 4:
            return None
        if length > len(tail):
            return self.read(self.size - length, self.size - len(tail)) + tail
        return tail[-length:]

    def refuse_if_data(self, was_named: bool) -> None:
        """For a file with no footer: an error, unless nothing suggests that it should have one."""
        head = self.read(0, min(self.size, len(_LFS_POINTER)))
        is_called_parquet = PARQUET_NAME.search(os.path.basename(self.path))
        if head == _LFS_POINTER:
            cause = "it is a Git LFS pointer; fetch the data with `git lfs pull`"
        elif head.startswith((b"PAR1", b"PARE")):
            cause = "it is truncated or still being written; restore it or leave it out"
        elif not (was_named or is_called_parquet):
            return
        elif not head:
            cause = "it is empty; rewrite it or leave it out"
        elif is_called_parquet:
            cause = (
                "it neither begins nor ends as one; restore it, or if it has another format, "
                f"open it with {OTHER_FORMATS}"
            )
        else:
            raise DamagedError(
                f"{self.name} has no suffix that tells its format; open it with {OTHER_FORMATS}"
            )
        raise self.unreadable(cause)

    def parse(self, tail: bytes) -> pq.ParquetReader:
        reader = pq.ParquetReader()
        reader.open(pa.BufferReader(tail), pre_buffer=False)
        return reader

    def require_sound(self, footer: Footer, tail: bytes) -> None:
        if footer.outcome != walk.SOUND:
            with self.parsing():
                self.parse(tail)  # Arrow may know more of what is wrong
            raise self.unreadable(ENCRYPTED if footer.outcome == walk.ENCRYPTED else CONTRADICTORY)

    def footer(self) -> pq.FileMetaData:
        return self.footer_for("Arrow", lambda tail: self.parse(tail).metadata)

    def footer_for(self, library: str, parse: Callable[[bytes], Any]) -> Any:
        size = self.parsed_footer_bytes
        return KEPT_FOOTERS.parsed(self.digest, self.tail_again, library, parse, size)

    @property
    def parsed_footer_bytes(self) -> int:
        return parsed_bytes(len(self.rows), self.layout.num_columns)

    def tail_again(self) -> bytes:
        """The one that the file was opened with."""
        try:
            tail = self.tail()
        except Exception:
            self.require_unchanged()  # which may be why the read failed
            raise
        self.require_reads_current()
        if tail is None or hashlib.sha256(tail).digest() != self.digest:
            raise self.changed()
        return tail

    @contextmanager
    def parsing(self) -> Iterator[None]:
        try:
            yield
        except DataError:
            with error_context(self.name):
                raise
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise self.unreadable(f"{one_line(error)}; rewrite it or leave it out") from None

    def unreadable(self, cause: str) -> DataError:
        return DamagedError(f"{self.name} is not a readable Parquet file: {cause}")


def are_sound(layout: FileSchema, chunks: Chunks, rows: Array, file_sizes: Array) -> Array:
    """For each row group, whether its chunks have its rows and lie within its file."""
    rows, sizes = rows[:, None], file_sizes[:, None]
    # Arrow would believe the count of rows, and leave the rest unread.
    fits = np.where(layout.is_flat, chunks.values == rows, chunks.values >= rows)
    fits &= (rows == 0) | (
        (chunks.start >= 0) & (chunks.start < chunks.stop) & (chunks.stop < sizes)
    )
    return fits.all(axis=1) & (rows[:, 0] >= 0)


def summarise(files: Sequence[ParquetFile], footers: Sequence[Footer]) -> list[ParquetFile]:
    """Give files of one layout their rows and chunks. Returns those that make no sense.

    Each footer must have the layout's number of columns.
    """
    layout = files[0].layout
    table, counts = chunk_table(footers, layout.indices), [len(footer.rows) for footer in footers]
    chunks, rows = Chunks(*table), np.concatenate([footer.rows for footer in footers])
    sizes = np.repeat([file.size for file in files], counts)
    is_sound, has_flat_leaf = are_sound(layout, chunks, rows, sizes).tolist(), layout.is_flat.any()

    first, contradictory = 0, []
    for file, footer, count in zip(files, footers, counts, strict=True):
        file.rows, file.chunk_table = footer.rows.tolist(), table[:, first : first + count]
        adds_up = has_flat_leaf or footer.num_rows in (0, sum(file.rows))  # some writers put 0
        if not (adds_up and all(is_sound[first : first + count])):
            contradictory.append(file)
        first += count
    return contradictory
