"""Query results and Arrow streams, which are read once, as a generator is."""

from __future__ import annotations

import dataclasses
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path as Folder
from typing import Any

import pyarrow as pa

from gpuloader._base.errors import DataError, error_context
from gpuloader._sources.interface import Source
from gpuloader._sources.python.canonical import contents_of, in_partitions
from gpuloader._sources.python.generator import tables_of
from gpuloader._sources.python.queries import Query, query_of
from gpuloader._sources.python.spool import SpooledSource
from gpuloader._table.checking import require_sound_offsets
from gpuloader._table.dataframes import is_table, require_unique

# The streams that have given us rows, by their `id`. A spent one looks just like an empty one.
_STARTED: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class QuerySource(SpooledSource):
    """`may_reorder` says whether another run of the query may give its rows in another order."""

    def __init__(self, query: Query, positions: list[int], folder: Folder | None) -> None:
        self.may_reorder = False
        super().__init__(self._tables(query, positions) if positions else (), query.name, folder)

    def _tables(self, query: Query, positions: list[int]) -> Iterator[pa.Table]:
        self.may_reorder = query.may_reorder()
        schema, batches = query.run(positions)
        with closing(batches):
            yield from in_partitions(map(_checked, _watched(batches, query)), schema)

    def _to_hash(self, table: pa.Table, written: pa.Buffer) -> Iterable[Any]:
        return contents_of(table)


def gives_batches(data: Any) -> bool:
    """Whether it is a query or an Arrow stream, and not also a source of another kind."""
    query = query_of(data)
    if query is None or isinstance(data, Source) or is_table(data):
        return False
    return query.can_be_rerun or not _is_indexed_by_row(data)


def open_stream(
    data: Any, is_wanted: Callable[[str], bool], objects: Collection[str], folder: Folder | None
) -> tuple[SpooledSource, list[str]]:
    """The source for what `gives_batches`, and the names of all its columns."""
    query = query_of(data)
    assert query
    if isinstance(data, Iterable) and not hasattr(data, "__len__"):
        # A reader is an iterator too. Stored states need it to be cut as a generator is.
        source = SpooledSource(_iterated(query, objects), query.name, folder)
        return source, list({n: None for schema in source.schemas().values() for n in schema.names})
    with error_context(query.name):
        names = query.column_names()
        require_unique(filter(is_wanted, names))
    positions = [position for position, name in enumerate(names) if is_wanted(name)]
    return QuerySource(query, positions, folder), names


def _is_indexed_by_row(data: Any) -> bool:
    """Tables have `__getitem__` too, but give a column for a number, or raise an error."""
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        return False
    try:
        first = data[0]
    except Exception:
        return False
    is_row = isinstance(first, Mapping | tuple) or dataclasses.is_dataclass(first)
    return is_row and not hasattr(data, "__array__")


def _iterated(query: Query, objects: Collection[str]) -> Iterator[pa.Table]:
    if id(query.data) in _STARTED and isinstance(query.data, Iterator | pa.RecordBatchReader):
        raise _already_read()
    is_empty = True
    for table in tables_of(map(_as_pyarrow, _watched(query.data, query)), objects):
        is_empty = False
        yield table
    if is_empty:
        schema, _ = query.run(list(range(len(query.column_names()))))
        yield from in_partitions((), schema)


def _as_pyarrow(item: Any) -> Any:
    return pa.record_batch(item) if hasattr(item, "__arrow_c_array__") else item


def _watched(batches: Iterable[Any], query: Query) -> Iterator[Any]:
    """The same batches. If there are none, the stream may have been read before."""
    is_empty = True
    for batch in batches:
        if is_empty:
            is_empty = False
            with suppress(TypeError):  # not every object can be referred to weakly
                _STARTED[id(query.data)] = query.data
        yield batch
    if not is_empty or query.can_be_rerun:
        return
    if id(query.data) in _STARTED:
        raise _already_read()
    warnings.warn(
        f"{query.name} gave no rows; if it has been read before, pass a new one", stacklevel=2
    )


def _already_read() -> DataError:
    return DataError(
        "it has been read already, and gives its rows only once; pass a new one, or use the "
        "Dataset that read it again"
    )


def _checked(batch: pa.RecordBatch) -> pa.RecordBatch:
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        require_sound_offsets(name, column)
    return batch
