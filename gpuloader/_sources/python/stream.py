"""Opens query results and Arrow streams. Like a generator, each is read once into a spool file."""

from __future__ import annotations

import dataclasses
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path as Folder
from typing import Any, TypeVar

import pyarrow as pa

from gpuloader._base.errors import DataError, error_context
from gpuloader._sources.interface import Source
from gpuloader._sources.python.canonical import canonical_buffers, canonical_partitions
from gpuloader._sources.python.generator import items_to_tables
from gpuloader._sources.python.queries import Query, as_query
from gpuloader._sources.python.spool import BytesLike, SpooledSource
from gpuloader._table.checking import validate_arrow_offsets
from gpuloader._table.dataframes import is_table, require_unique

T = TypeVar("T")

# The streams that have given us rows, by their `id`. A spent one looks just like an empty one.
_STARTED_STREAMS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class QuerySource(SpooledSource):
    """A source that runs a query once, for the columns at `positions`, and spools its result.

    `may_reorder` says whether another run of the query may give its rows in another order.
    """

    def __init__(self, query: Query, positions: list[int], folder: Folder | None) -> None:
        self.may_reorder = False
        tables = self._run_query(query, positions) if positions else ()
        super().__init__(tables, query.name, folder)

    def _run_query(self, query: Query, positions: list[int]) -> Iterator[pa.Table]:
        self.may_reorder = query.may_reorder()
        schema, record_batches = query.run(positions)
        with closing(record_batches):
            validated = map(_validate_offsets, _detect_reuse(record_batches, query))
            yield from canonical_partitions(validated, schema)

    def _buffers_to_hash(self, table: pa.Table, written: pa.Buffer) -> Iterable[BytesLike]:
        return canonical_buffers(table)


def is_query_or_arrow_stream(data: Any) -> bool:
    """Return whether `data` is a query or an Arrow stream, and no source of another kind too."""
    query = as_query(data)
    if query is None or isinstance(data, Source) or is_table(data):
        return False
    return query.can_be_rerun or not _is_indexed_by_row(data)


def open_stream(
    data: Any,
    is_wanted: Callable[[str], bool],
    object_columns: Collection[str],
    folder: Folder | None,
) -> tuple[SpooledSource, list[str]]:
    """Return the source for a query or an Arrow stream, and the names of all its columns."""
    query = as_query(data)
    assert query
    if isinstance(data, Iterable) and not hasattr(data, "__len__"):
        # An Arrow reader is iterable too. Stored states need it to be cut as a generator is.
        source = SpooledSource(_read_as_generator(query, object_columns), query.name, folder)
        all_names = (name for schema in source.schemas().values() for name in schema.names)
        return source, list(dict.fromkeys(all_names))
    with error_context(query.name):
        names = query.column_names()
        require_unique(filter(is_wanted, names))
    positions = [position for position, name in enumerate(names) if is_wanted(name)]
    return QuerySource(query, positions, folder), names


def _is_indexed_by_row(data: Any) -> bool:
    """Return whether `data[0]` is a row. A table gives a column for that, or raises an error."""
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        return False
    try:
        first = data[0]
    except Exception:
        return False
    is_row = isinstance(first, Mapping | tuple) or dataclasses.is_dataclass(first)
    return is_row and not hasattr(data, "__array__")


def _read_as_generator(query: Query, object_columns: Collection[str]) -> Iterator[pa.Table]:
    """Yield a stream's partitions by iterating over it. An empty one still gives its schema."""
    is_single_use = isinstance(query.data, Iterator | pa.RecordBatchReader)
    if is_single_use and id(query.data) in _STARTED_STREAMS:
        raise _already_read_error()
    items = map(_to_pyarrow, _detect_reuse(query.data, query))
    is_empty = True
    for table in items_to_tables(items, object_columns):
        is_empty = False
        yield table
    if is_empty:
        all_positions = list(range(len(query.column_names())))
        schema, _ = query.run(all_positions)
        yield from canonical_partitions((), schema)


def _to_pyarrow(item: Any) -> Any:
    """Import another library's record batch. Anything else is returned as it is."""
    return pa.record_batch(item) if hasattr(item, "__arrow_c_array__") else item


def _detect_reuse(items: Iterable[T], query: Query) -> Iterator[T]:
    """Pass a stream's items on. If there are none, it may have been read before.

    That is an error if we read it ourselves, and otherwise a warning.
    """
    is_empty = True
    for item in items:
        if is_empty:
            is_empty = False
            with suppress(TypeError):  # not every object can be referred to weakly
                _STARTED_STREAMS[id(query.data)] = query.data
        yield item
    if not is_empty or query.can_be_rerun:
        return
    if id(query.data) in _STARTED_STREAMS:
        raise _already_read_error()
    warnings.warn(
        f"{query.name} gave no rows; if it has been read before, pass a new one", stacklevel=2
    )


def _already_read_error() -> DataError:
    return DataError(
        "it has been read already, and gives its rows only once; pass a new one, or use the "
        "Dataset that read it again"
    )


def _validate_offsets(record_batch: pa.RecordBatch) -> pa.RecordBatch:
    for name, column in zip(record_batch.schema.names, record_batch.columns, strict=True):
        validate_arrow_offsets(name, column)
    return record_batch
