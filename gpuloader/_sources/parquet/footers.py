"""One Parquet file: what its footer says, and the errors for a file without a usable footer."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuloader._base.errors import DataError, error_context, one_line
from gpuloader._kernels.parquet.footer import ENCRYPTED, VALID
from gpuloader._sources.bad_files import DamagedError
from gpuloader._sources.columns.hugging_face import class_names_in
from gpuloader._sources.parquet.footer_cache import FOOTER_CACHE, estimate_parsed_bytes
from gpuloader._sources.parquet.renames import Renames
from gpuloader._sources.parquet.thrift import (
    TRAILER_BYTES,
    ChunkMetadata,
    Footer,
    build_chunk_table,
)
from gpuloader._sources.storage.file import File
from gpuloader._table import Array, Leaf, Path
from gpuloader._table.dataframes import require_unique
from gpuloader._table.leaves import leaves_in

_FIRST_READ_BYTES = 1 << 16  # holds most footers, which saves a remote store a second request
_MAGIC = b"PAR1"
_ENCRYPTED_MAGIC = b"PARE"
_LFS_POINTER = b"version https://git-lfs"
PARQUET_NAME = re.compile(r"\.(parquet|parq|pq)(\.(gzip|gz|snappy|zstd?))?$", re.IGNORECASE)

# Parts of error messages.
_ENCRYPTED_FILE = "it is encrypted; decrypt it first, or leave it out"
CONTRADICTORY_FOOTER = "its footer contradicts itself; rewrite it or leave it out"
OTHER_FORMATS = "a class of gpuloader.formats: Csv, JsonLines, TextLines or ArrowIpc"

ParsedFooter = TypeVar("ParsedFooter")


class PhysicalType(NamedTuple):
    """How a leaf column is stored. `length` is that of a `FIXED_LEN_BYTE_ARRAY`."""

    name: str
    length: int
    max_def_level: int
    max_rep_level: int


class FileSchema:
    """A file's schema, and how its wanted leaf columns are stored. Many files may share one.

    The wanted leaves are numbered from 0, in the file's order. That number is a leaf's slot.
    With `renames`, all the names here are a table's, and not those in the files.

    Attributes:
        schema: The Arrow schema, with the unwanted columns too.
        leaves: For each wanted column, its leaves by slot.
        slots: The slot of each wanted leaf, which is also its place in `ChunkMetadata`.
        indices: For each slot, the leaf's index among all the file's leaf columns.
        physical: For each slot, how the leaf is stored.
        is_flat: For each slot, whether the leaf is outside any list.
        int96_columns: The wanted columns that hold INT96 timestamps.
        num_columns: How many leaf columns the file has, wanted or not.
    """

    def __init__(
        self,
        schema: pa.Schema,
        metadata: pq.FileMetaData,
        is_wanted: Callable[[str], bool],
        renames: Renames | None = None,
    ) -> None:
        self.identity = self.identity_of(schema, metadata)
        self.renames = renames
        self.schema = renames.rename_schema(schema) if renames else schema
        require_unique(filter(is_wanted, self.schema.names))
        self.leaves: dict[str, dict[int, Leaf]] = {}
        self.slots: dict[Path, int] = {}
        self.int96_columns: set[str] = set()
        self.physical: list[PhysicalType] = []
        self.num_columns: int = metadata.num_columns

        all_leaves = leaves_in(self.schema)
        if len(all_leaves) != self.num_columns:  # a group with no fields looks like a leaf
            raise pa.ArrowInvalid(
                f"its schema has {len(all_leaves)} leaves, and it stores {self.num_columns} columns"
            )
        indices: list[int] = []
        is_flat: list[bool] = []
        parquet_schema = pq.ParquetSchema(metadata)  # `metadata.schema` makes a reference cycle
        for index, leaf in enumerate(all_leaves):
            name = leaf.path[0]
            if not is_wanted(name):
                continue
            slot = len(indices)
            self.slots[leaf.path] = slot
            self.leaves.setdefault(name, {})[slot] = leaf
            indices.append(index)
            is_flat.append(not leaf.levels)
            column = parquet_schema.column(index)
            physical = PhysicalType(
                column.physical_type,
                column.length,
                column.max_definition_level,
                column.max_repetition_level,
            )
            self.physical.append(physical)
            if physical.name == "INT96" and pa.types.is_timestamp(leaf.type):
                self.int96_columns.add(name)
        self.indices = np.array(indices, np.int64)
        self.is_flat = np.array(is_flat, bool)

    @staticmethod
    def identity_of(schema: pa.Schema, metadata: pq.FileMetaData) -> Hashable:
        """Return a key that is equal for files that can share a `FileSchema`.

        It includes the Parquet schema, since Arrow's types do not tell how values are stored.
        """
        arrow_schema = schema.remove_metadata().serialize().to_pybytes()
        # The first line of the repr has the object's address.
        _, _, parquet_schema = repr(pq.ParquetSchema(metadata)).partition("\n")
        class_names = tuple(class_names_in(schema).items())
        return arrow_schema, parquet_schema, class_names


class ParquetFile(File):
    """A Parquet file, and the numbers from its footer.

    A new one lacks the attributes below. They are set as its footer, or an index, is read.
    """

    layout: FileSchema
    rows: list[int]  # in each row group
    chunk_table: Array  # the fields of `chunks` in one array: by field, row group and slot
    digest: bytes  # of the footer, which has the sizes, minimums and maximums of all the columns
    # For each row group: True if the filter keeps all its rows, False if none, None if unknown.
    # It is empty if no filter has been tested against the footer.
    pruning_results: Sequence[bool | None] = ()

    @cached_property
    def chunks(self) -> ChunkMetadata:
        return ChunkMetadata(*self.chunk_table)

    def read_tail(self) -> bytes | None:
        """Read the footer and the eight bytes after it. Return None if the file has no footer."""
        last_bytes = self.read(max(self.size - _FIRST_READ_BYTES, 0), self.size)
        if last_bytes.endswith(_ENCRYPTED_MAGIC):
            raise self.unreadable_error(_ENCRYPTED_FILE)
        if not last_bytes.endswith(_MAGIC):
            return None
        footer_length = int.from_bytes(last_bytes[-TRAILER_BYTES : -len(_MAGIC)], "little")
        tail_length = footer_length + TRAILER_BYTES
        if self.size < len(_MAGIC) + tail_length:  # the file also begins with the magic number
            return None
        if tail_length > len(last_bytes):
            return self.read(self.size - tail_length, self.size - len(last_bytes)) + last_bytes
        return last_bytes[-tail_length:]

    def reread_tail(self) -> bytes:
        """Read the tail again, and raise if it is not the one that the file was opened with."""
        try:
            tail = self.read_tail()
        except Exception:
            self.require_unchanged()  # a change to the file may be why the read failed
            raise
        self.require_reads_current()
        if tail is None or hashlib.sha256(tail).digest() != self.digest:
            raise self.changed_error()
        return tail

    def raise_if_footer_expected(self, was_named: bool) -> None:
        """Raise an error for a file with no footer, if anything suggests that it should have one.

        A file that `was_named` is one whose own path the user passed.
        """
        head = self.read(0, min(self.size, len(_LFS_POINTER)))
        has_parquet_suffix = PARQUET_NAME.search(os.path.basename(self.path))
        if head == _LFS_POINTER:
            cause = "it is a Git LFS pointer; fetch the data with `git lfs pull`"
        elif head.startswith((_MAGIC, _ENCRYPTED_MAGIC)):
            cause = "it is truncated or still being written; restore it or leave it out"
        elif not (was_named or has_parquet_suffix):
            return
        elif not head:
            cause = "it is empty; rewrite it or leave it out"
        elif has_parquet_suffix:
            cause = (
                "it neither begins nor ends as one; restore it, or if it has another format, "
                f"open it with {OTHER_FORMATS}"
            )
        else:
            raise DamagedError(
                f"{self.name} has no suffix that tells its format, among those that gpuloader "
                f"reads; open it with {OTHER_FORMATS}"
            )
        raise self.unreadable_error(cause)

    def require_valid_footer(self, footer: Footer, tail: bytes) -> None:
        """Raise an error if the walk over the footer found it encrypted or malformed."""
        if footer.outcome == VALID:
            return
        with self.translating_errors():
            parse_with_arrow(tail)  # Arrow may know more of what is wrong
        cause = _ENCRYPTED_FILE if footer.outcome == ENCRYPTED else CONTRADICTORY_FOOTER
        raise self.unreadable_error(cause)

    def footer(self) -> pq.FileMetaData:
        """Return the footer as Arrow parses it."""
        return self.footer_for("Arrow", lambda tail: parse_with_arrow(tail).metadata)

    def footer_for(self, library: str, parse: Callable[[bytes], ParsedFooter]) -> ParsedFooter:
        """Return `parse(tail)`, which is cached under the name of the `library` that it is for."""
        size = self.parsed_footer_bytes
        return FOOTER_CACHE.get_or_parse(self.digest, self.reread_tail, library, parse, size)

    @property
    def parsed_footer_bytes(self) -> int:
        return estimate_parsed_bytes(len(self.rows), self.layout.num_columns)

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        """Turn errors from parsing the footer into `DataError`s that name this file."""
        try:
            yield
        except DataError:
            with error_context(self.name):
                raise
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise self.unreadable_error(f"{one_line(error)}; rewrite it or leave it out") from None

    def unreadable_error(self, cause: str) -> DataError:
        return DamagedError(f"{self.name} is not a readable Parquet file: {cause}")


def parse_with_arrow(tail: bytes) -> pq.ParquetReader:
    """Return a reader that has the footer's `metadata` and `schema_arrow`, and no data."""
    reader = pq.ParquetReader()
    reader.open(pa.BufferReader(tail), pre_buffer=False)
    return reader


def are_row_groups_valid(
    layout: FileSchema, chunks: ChunkMetadata, rows: Array, file_sizes: Array
) -> Array:
    """Return, for each row group, whether its chunks have its rows and lie within its file."""
    rows_by_chunk = rows[:, None]
    # Arrow would believe a row count that is too small, and leave the other values unread.
    has_its_rows = np.where(
        layout.is_flat, chunks.values == rows_by_chunk, chunks.values >= rows_by_chunk
    )
    is_in_file = (
        (chunks.start >= 0) & (chunks.start < chunks.stop) & (chunks.stop < file_sizes[:, None])
    )
    is_chunk_valid = has_its_rows & (is_in_file | (rows_by_chunk == 0))
    return is_chunk_valid.all(axis=1) & (rows >= 0)


def set_row_groups(files: Sequence[ParquetFile], footers: Sequence[Footer]) -> list[ParquetFile]:
    """Set the `rows` and `chunk_table` of files of one layout, and return the inconsistent files.

    Each footer must have the layout's number of columns.
    """
    layout = files[0].layout
    table = build_chunk_table(footers, layout.indices)
    row_group_counts = [len(footer.rows) for footer in footers]
    rows = np.concatenate([footer.rows for footer in footers])
    file_sizes = np.repeat([file.size for file in files], row_group_counts)
    is_valid = are_row_groups_valid(layout, ChunkMetadata(*table), rows, file_sizes).tolist()
    has_flat_leaf = layout.is_flat.any()

    inconsistent = []
    start = 0
    for file, footer, count in zip(files, footers, row_group_counts, strict=True):
        stop = start + count
        file.rows = footer.rows.tolist()
        file.chunk_table = table[:, start:stop]
        # A flat leaf has confirmed the row counts. Without one, only the file's total can, which
        # some writers give as 0.
        rows_add_up = has_flat_leaf or footer.num_rows in (0, sum(file.rows))
        if not (rows_add_up and all(is_valid[start:stop])):
            inconsistent.append(file)
        start = stop
    return inconsistent
