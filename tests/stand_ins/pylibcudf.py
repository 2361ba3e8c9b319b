"""This module stands in for pylibcudf. Public names and parameters must be the real package's.

Arrow does the reading, and the columns get cuDF's layout on the simulated GPU.

As in cuDF, a buffer is untyped and unsliced, lists have int32 offsets, a fixed-size list is a plain
one, missing columns are skipped unless that is turned off, and no stream means the default one.
Row groups come in the order asked for, sources must share a schema, and a footer that is passed in
is believed.
"""

import enum
import functools
import itertools
import os
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.stand_ins import machine, memory, queues, rmm

TypeId = enum.IntEnum(
    "TypeId", "INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 FLOAT32 FLOAT64 BOOL8 LIST STRING"
)
# The ids whose names differ from NumPy's. cuDF has no float16, so it is given the id of text.
_TYPE_ID_NAMES = {"BOOL": "BOOL8", "FLOAT16": "STRING", "OBJECT": "STRING"}
_CHUNK_SHARE_OF_LIMIT = 0.7  # about how much of `chunk_read_limit` a chunk fills


@functools.cache
def _resource():
    """Return the memory pool that all columns come from."""
    import cupy  # not at the top, so that this module can be imported without CuPy

    return cupy.cuda.MemoryPool()


def _upload(array, stream):
    """Copy an array to the GPU. It stands for decoding, so it counts as no copy and no launch."""
    import cupy

    stream = stream or cupy.cuda.Stream.null
    with stream, cupy.cuda.using_allocator(_resource().malloc):
        result = cupy.empty(array.shape, array.dtype)
    machine.state.peak_cudf_bytes = max(machine.state.peak_cudf_bytes, _resource().used_bytes())
    target = memory.view_of(result)
    queues.queue_of(stream.ptr).add(lambda: np.copyto(target, array))
    return result


class DataType:
    def __init__(self, type_id):
        self._id = type_id

    def id(self):
        return self._id


class Column:
    """This is a range of rows of an Arrow array, whose buffers have a copy on the GPU."""

    def __init__(self, *args):
        # Only the stand-ins call this. `*args` keeps it from being compared with the real one.
        self._whole, self._buffer, self._children, self._offset, self._size = args

    @property
    def _arrow(self):
        return self._whole.slice(self._offset, self._size)

    def type(self):
        arrow_type = self._whole.type
        if arrow_type.num_fields:
            return DataType(TypeId.LIST)
        numpy_name = np.dtype(arrow_type.to_pandas_dtype()).name.upper()
        id_name = _TYPE_ID_NAMES.get(numpy_name, numpy_name)
        return DataType(TypeId[id_name])

    def size(self):
        return self._size

    def offset(self):
        return self._offset

    def null_count(self):
        return self._arrow.null_count

    def data(self):
        if self._buffer is None or not self._buffer.size:
            return None
        return SimpleNamespace(ptr=self._buffer.data.ptr, size=self._buffer.nbytes)

    def list_view(self):
        assert len(self._whole), "an empty list column may have no children"
        return ListsColumnView(self)


class ListsColumnView:
    def __init__(self, column):
        self._offsets, self._child = column._children

    def offsets(self):
        return self._offsets

    def child(self):
        return self._child


def _column_from_arrow(array, stream):
    """Return a `Column` whose buffers are filled by work that is queued on `stream`."""
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if pa.types.is_fixed_size_list(array.type):
        array = array.cast(pa.list_(array.type.value_type))

    buffer = None
    children = ()
    if array.type.num_fields:
        offsets = _column_from_arrow(array.offsets.cast("int32"), stream)
        items = _column_from_arrow(array.values, stream)
        children = offsets, items
    elif not pa.types.is_string(array.type):
        junk_under_nulls = True if pa.types.is_boolean(array.type) else 99
        values = array.fill_null(junk_under_nulls) if array.null_count else array
        buffer = _upload(values.to_numpy(zero_copy_only=False), stream)
    return Column(array, buffer, children, 0, len(array))


def _slice_column(column, start, stop):
    first = column._offset + start
    return Column(column._whole, column._buffer, column._children, first, stop - start)


class Table:
    def __init__(self, columns):
        self._columns = tuple(columns)

    def columns(self):
        return self._columns

    def num_rows(self):
        return self._columns[0].size()


class unary:
    @staticmethod
    def is_null(input, stream=None):
        return _column_from_arrow(input._arrow.is_null(), stream)


class copying:
    @staticmethod
    def split(input, splits, stream=None):
        borders = [0, *splits, input.num_rows()]
        return [
            Table(_slice_column(column, start, stop) for column in input.columns())
            for start, stop in itertools.pairwise(borders)
        ]


class concatenate:
    @staticmethod
    def concatenate(objects, stream=None):
        columns = []
        for parts in zip(*(table.columns() for table in objects), strict=True):
            array = pa.chunked_array([part._arrow for part in parts])
            columns.append(_column_from_arrow(array, stream))
        return Table(columns)


class io:
    class SourceInfo:
        def __init__(self, sources):
            for path in sources:
                if not os.path.isfile(path):
                    raise FileNotFoundError(path)
            self._paths = list(sources)

    class FileMetaData:
        @classmethod
        def from_bytes(cls, footer_bytes):
            machine.count("cuDF footer")
            assert not footer_bytes.endswith(b"PAR1"), "it wants the footer alone"
            footer_length = len(footer_bytes).to_bytes(4, "little")
            file = b"PAR1" + footer_bytes + footer_length + b"PAR1"
            footer = cls()
            footer._arrow = pq.read_metadata(pa.BufferReader(file))
            return footer

    class TableWithMetadata:
        tbl = None

        def __init__(self, tbl, column_names):
            self.tbl = tbl
            self._names = column_names

        def column_names(self):
            return self._names

    class parquet:
        class ParquetReaderOptions:
            @staticmethod
            def builder(source):
                builder = io.parquet.ParquetReaderOptionsBuilder()
                builder._source = source
                return builder

            def set_column_names(self, col_names):
                self._names = col_names

            def set_row_groups(self, row_groups):
                if not all(isinstance(value, list) for value in [row_groups, *row_groups]):
                    raise TypeError("row_groups must be a list of lists")
                self._row_groups = row_groups

        class ParquetReaderOptionsBuilder:
            _strict = False

            def use_pandas_metadata(self, val):
                return self

            def ignore_missing_columns(self, val):
                self._strict = not val
                return self

            def build(self):
                assert self._strict
                options = io.parquet.ParquetReaderOptions()
                options._paths = self._source._paths
                return options

        @staticmethod
        def read_parquet(options, stream=None, *, parquet_metadatas=None):
            table = _read_with_arrow(options, stream, parquet_metadatas)
            return _table_from_arrow(table, stream)

        class ChunkedParquetReader:
            def __init__(
                self,
                options,
                stream=None,
                *,
                chunk_read_limit=0,
                pass_read_limit=1024000000,
                parquet_metadatas=None,
            ):
                self._stream = stream
                self._rest = _read_with_arrow(options, stream, parquet_metadatas)
                rows_in_limit = len(self._rest) * chunk_read_limit / self._rest.nbytes
                self._chunk_rows = int(rows_in_limit * _CHUNK_SHARE_OF_LIMIT) + 1

            def has_next(self):
                return len(self._rest) > 0

            def read_chunk(self):
                chunk = self._rest[: self._chunk_rows]
                self._rest = self._rest[self._chunk_rows :]
                return _table_from_arrow(chunk, self._stream)


def _read_with_arrow(options, stream, footers):
    """Record a read, refuse what cuDF would refuse, and return the rows as an Arrow table."""
    paths = options._paths
    sources = list(zip(paths, options._row_groups, strict=True))
    stream_handle = stream.ptr if stream else None
    machine.count("cuDF read")
    machine.state.cudf_reads.append((stream_handle, sources))
    if stream and queues.queue_of(stream_handle).gpu != machine.current.gpu:
        raise RuntimeError("CUDF failure: the stream is of another GPU")
    if type(rmm.mr.get_current_device_resource()) is rmm.mr.CudaMemoryResource:
        machine.count("device sync")  # in cudaFree, for its scratch space
    if footers is not None:
        if not all(isinstance(footer, io.FileMetaData) for footer in footers):
            raise TypeError("parquet_metadatas must contain only FileMetaData objects")
        if len(footers) != len(paths):
            raise ValueError("Length of 'parquet_metadatas' must match the number of input sources")
    try:
        if footers:
            arrow_footers = [footer._arrow for footer in footers]
        else:
            arrow_footers = [_read_footer(path) for path in paths]
        return _read_row_groups(sources, arrow_footers, options._names)
    except (OSError, pa.ArrowException) as error:
        raise RuntimeError("CUDF failure") from error


def _read_row_groups(sources, footers, column_names):
    """Read into one table the row groups that each (path, row groups) of `sources` names."""
    schemas = [pq.ParquetSchema(footer) for footer in footers]
    if not all(schema.equals(schemas[0]) for schema in schemas):
        raise RuntimeError("CUDF failure: All sources must have the same schema")
    # The order is changed, as a caller may learn it only from the result's `column_names`.
    column_names = sorted(column_names, reverse=True)
    tables = []
    for (path, row_groups), footer in zip(sources, footers, strict=True):
        with pq.ParquetFile(path, metadata=footer) as file:
            for row_group in row_groups:
                tables.append(file.read_row_group(row_group, column_names, use_threads=False))
    return pa.concat_tables(tables)


def _read_footer(path):
    machine.count("cuDF footer")
    return pq.read_metadata(path)


def _table_from_arrow(table, stream):
    columns = Table(_column_from_arrow(column, stream) for column in table.columns)
    return io.TableWithMetadata(columns, table.column_names)
