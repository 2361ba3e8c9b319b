"""Converts other libraries' tables to Arrow, without importing those libraries.

Columns that are on a GPU stay there.
"""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError
from gpuloader._table.arrow import column_to_arrow
from gpuloader._table.checking import validate_arrow_offsets, validate_ragged_columns
from gpuloader._table.device_table import DeviceColumn, DeviceTable, device_field, with_columns
from gpuloader._table.devices import as_array, is_on_gpu, require_cuda, to_device
from gpuloader._table.ragged import Ragged, as_column_array, nest, unnest
from gpuloader._table.text import to_json


def is_table(data: Any) -> bool:
    """Return whether `data` is something that `named_columns` can take apart."""
    is_frame = any(
        is_instance_of(data, module, "DataFrame") for module in ("pandas", "polars", "cudf")
    )
    return is_frame or isinstance(data, pa.Table | pa.RecordBatch | Mapping)


def named_columns(data: Any) -> dict[str, Any] | None:
    """Return the unconverted columns of a table, dataframe or mapping, or else None."""
    if isinstance(data, pa.Table | pa.RecordBatch):
        names = data.column_names
        columns = data.columns
    elif is_instance_of(data, "polars", "DataFrame"):
        names = data.columns
        columns = data.get_columns()
    elif is_instance_of(data, "cudf", "DataFrame"):
        names = [str(name) for name in data.columns]
        columns = [data[name] for name in data.columns]
    elif is_instance_of(data, "pandas", "DataFrame") or isinstance(data, Mapping):
        names = [str(name) for name in data]
        columns = [column for _, column in data.items()]
    else:
        return None
    require_unique(names)
    return dict(zip(names, columns, strict=True))


def is_pandas_index(name: str) -> bool:
    """Return whether pandas or Dask made this name up, to store an index that had none."""
    return bool(re.fullmatch(r"__index_level_[0-9]+__|__null_dask_index__", name))


def require_unique(names: Iterable[str]) -> None:
    """Raise a `DataError` if two columns have the same name."""
    for name, count in Counter(names).items():
        if count > 1:
            raise DataError(f"{count} columns are called {name!r}; give each its own name")


def require_equal_lengths(columns: Mapping[str, Any]) -> int:
    """Return the number of rows, or raise a `DataError` if the columns differ in length."""
    first = next(iter(columns), "")
    for name, column in columns.items():
        if len(column) != len(columns[first]):
            raise DataError(
                f"column {name!r} has {len(column)} rows but {first!r} has {len(columns[first])}; "
                "all columns must be equally long"
            )
    return len(columns[first]) if columns else 0


def to_table(columns: Mapping[str, Any], objects: Collection[str] = ()) -> pa.Table | DeviceTable:
    """Convert columns of any common kind to one table, sharing their memory where possible.

    The columns named in `objects` hold any Python values, or JSON if they are Arrow arrays already.
    """
    columns = {
        name: _as_json(column, name) if name in objects else column
        for name, column in columns.items()
    }
    on_gpu = [column for column in columns.values() if _is_on_gpu(column)]
    with _synchronizing_gpu_of(on_gpu[0]) if on_gpu else nullcontext():
        columns = validate_ragged_columns(columns)
        converted = {name: _convert_column(name, column) for name, column in columns.items()}
    require_equal_lengths(converted)
    if not any(isinstance(column, DeviceColumn) for column in converted.values()):
        return pa.table(converted)
    return with_columns(DeviceTable({}), converted)


def _convert_column(name: str, column: Any) -> Any:
    """Convert one column to Arrow, or to a `DeviceColumn` if it can stay on its GPU."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        validate_arrow_offsets(name, column)
    try:
        return _from_gpu(name, column) if _is_on_gpu(column) else _to_arrow(column)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise DataError(
            f"column {name!r} cannot be read as an array ({error}); "
            f"convert it, keep its values with dtypes={{{name!r}: object}}, or leave it out with "
            "columns="
        ) from None


def _as_json(column: Any, name: str) -> Any:
    """Encode a column of Python values as JSON text. Arrow or Polars text is JSON already."""
    if isinstance(column, pa.Array | pa.ChunkedArray) or is_instance_of(column, "polars", "Series"):
        return column
    column = validate_ragged_columns({name: column})[name]
    return to_json(column.tolist() if hasattr(column, "tolist") else column, name)


def _leaf_values(column: Any) -> Any:
    values, _ = unnest(column)
    return values


def _is_on_gpu(column: Any) -> bool:
    return is_instance_of(column, "cudf", "Series") or is_on_gpu(_leaf_values(column))


@contextmanager
def _synchronizing_gpu_of(column: Any) -> Iterator[None]:
    """Make the column's GPU current, and wait for it before and after the `with` statement.

    The data may have been written on any stream, and will be read on others.
    """
    cupy = require_cuda()
    if is_instance_of(column, "cudf", "Series"):
        device = cupy.cuda.Device()  # cuDF works on the current device only
    else:
        device = as_array(_leaf_values(column)).device
    with device:
        device.synchronize()
        yield
        device.synchronize()


def _from_gpu(name: str, column: Any) -> DeviceColumn | pa.Array:
    """View a GPU column as a `DeviceColumn`, or copy it to Arrow if its type needs that."""
    if is_instance_of(column, "cudf", "Series"):
        return _from_cudf(name, column)
    values, levels = unnest(column)
    if len(levels) > 1:  # a `DeviceColumn` cannot hold lists of lists
        host_levels = [to_device(offsets, None) for offsets in levels]
        return column_to_arrow(nest(to_device(values, None), host_levels))
    cupy = require_cuda()
    values = cupy.ascontiguousarray(as_column_array(values, "it"))
    if not levels:
        return DeviceColumn(values)
    return DeviceColumn(values, offsets=cupy.ascontiguousarray(levels[0]))


def _from_cudf(name: str, series: Any) -> DeviceColumn | pa.Array:
    from gpuloader._table.cudf import column_from_cudf, require_empty_null_lists

    field = device_field(name, series.head(0).to_arrow().type)
    if field is None:
        return series.to_arrow()
    view = column_from_cudf(series.to_pylibcudf()[0], field)
    require_empty_null_lists(view)
    return view


def _to_arrow(column: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if isinstance(column, Ragged):
        return column_to_arrow(column)
    if is_instance_of(column, "polars", "Series"):
        return column.to_arrow()
    if is_instance_of(column, "pandas", "Series") or np.ma.is_masked(column):
        return pa.array(column)
    if isinstance(column, str | bytes | set | Mapping):
        raise TypeError(f"it is a {type(column).__name__}")
    if hasattr(column, "__array__"):
        column = np.asarray(column)
        if column.ndim == 0:
            raise TypeError("it is a single value")
        native = column.dtype if column.dtype.isnative else column.dtype.newbyteorder("=")
        return column_to_arrow(column.astype(native, copy=False))
    return pa.array(column)


def is_instance_of(data: Any, module: str, class_name: str) -> bool:
    """Return whether `data` is an instance of `module.class_name`, without importing the module.

    If it is one, whoever made it has imported the module already.
    """
    cls = getattr(sys.modules.get(module), class_name, None)
    return cls is not None and isinstance(data, cls)
