"""Other libraries' tables as Arrow, or left on their GPU, without importing those libraries."""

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
from gpuloader._table.checking import checked_lists, require_sound_offsets
from gpuloader._table.device_table import DeviceColumn, DeviceTable, served_field, with_columns
from gpuloader._table.devices import as_array, is_on_gpu, require_cuda, to_device
from gpuloader._table.ragged import Ragged, checked_array, nested, unnested
from gpuloader._table.text import to_json


def is_table(data: Any) -> bool:
    """Whether it has `named_columns`."""
    is_frame = any(is_a(data, module, "DataFrame") for module in ("pandas", "polars", "cudf"))
    return is_frame or isinstance(data, pa.Table | pa.RecordBatch | Mapping)


def named_columns(data: Any) -> dict[str, Any] | None:
    """The columns of a table, dataframe or mapping, unconverted; None for anything else."""
    if isinstance(data, pa.Table | pa.RecordBatch):
        names, columns = data.column_names, data.columns
    elif is_a(data, "polars", "DataFrame"):
        names, columns = data.columns, data.get_columns()
    elif is_a(data, "cudf", "DataFrame"):
        names, columns = list(map(str, data.columns)), [data[name] for name in data.columns]
    elif is_a(data, "pandas", "DataFrame") or isinstance(data, Mapping):
        names, columns = [str(name) for name in data], [column for _, column in data.items()]
    else:
        return None
    require_unique(names)
    return dict(zip(names, columns, strict=True))


def is_pandas_index(name: str) -> bool:
    """Whether pandas or dask made this name up, to store an index that had none."""
    return bool(re.fullmatch(r"__index_level_[0-9]+__|__null_dask_index__", name))


def require_unique(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise DataError(f"{count} columns are called {name!r}; give each its own name")


def require_equal_lengths(columns: Mapping[str, Any]) -> int:
    """The number of rows."""
    first = next(iter(columns), "")
    for name, column in columns.items():
        if len(column) != len(columns[first]):
            raise DataError(
                f"column {name!r} has {len(column)} rows but {first!r} has {len(columns[first])}; "
                "all columns must be equally long"
            )
    return len(columns[first]) if columns else 0


def to_table(columns: Mapping[str, Any], objects: Collection[str] = ()) -> pa.Table | DeviceTable:
    """Columns of any common kind as one table, sharing their memory where that is possible.

    Those named in `objects` hold any Python values, or JSON if they are Arrow's already.
    """
    columns = {
        name: _as_json(column, name) if name in objects else column
        for name, column in columns.items()
    }
    on_gpu = [column for column in columns.values() if _is_on_gpu(column)]
    with _quiet(on_gpu[0]) if on_gpu else nullcontext():
        columns = checked_lists(columns)
        converted = {name: _converted(name, column) for name, column in columns.items()}
    require_equal_lengths(converted)
    if not any(isinstance(column, DeviceColumn) for column in converted.values()):
        return pa.table(converted)
    return with_columns(DeviceTable({}), converted)


def _converted(name: str, column: Any) -> Any:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        require_sound_offsets(name, column)
    try:
        return _from_gpu(name, column) if _is_on_gpu(column) else _to_arrow(column)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise DataError(
            f"column {name!r} cannot be read as an array ({error}); "
            f"convert it, keep its values with dtypes={{{name!r}: object}}, or leave it out with "
            "columns="
        ) from None


def _as_json(column: Any, name: str) -> Any:
    if isinstance(column, pa.Array | pa.ChunkedArray) or is_a(column, "polars", "Series"):
        return column
    column = checked_lists({name: column})[name]
    return to_json(column.tolist() if hasattr(column, "tolist") else column, name)


def _values(column: Any) -> Any:
    return unnested(column)[0]


def _is_on_gpu(column: Any) -> bool:
    return is_a(column, "cudf", "Series") or is_on_gpu(_values(column))


@contextmanager
def _quiet(column: Any) -> Iterator[None]:
    """Wait for the column's GPU: its data may come from any stream, and is read on others."""
    cupy = require_cuda()
    is_cudf = is_a(column, "cudf", "Series")  # cuDF works on the current device only
    with cupy.cuda.Device() if is_cudf else as_array(_values(column)).device as device:
        device.synchronize()
        yield
        device.synchronize()


def _from_gpu(name: str, column: Any) -> DeviceColumn | pa.Array:
    if is_a(column, "cudf", "Series"):
        from gpuloader._table.cudf import column_from_cudf, require_empty_null_lists

        if not (field := served_field(name, column.head(0).to_arrow().type)):
            return column.to_arrow()
        view = column_from_cudf(column.to_pylibcudf()[0], field)
        require_empty_null_lists(view)
        return view
    values, offsets = unnested(column)
    if len(offsets) > 1:  # only Arrow's side knows lists of lists
        return column_to_arrow(
            nested(to_device(values, None), [to_device(each, None) for each in offsets])
        )
    contiguous = require_cuda().ascontiguousarray
    return DeviceColumn(contiguous(checked_array(values, "it")), None, *map(contiguous, offsets))


def _to_arrow(column: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if isinstance(column, Ragged):
        return column_to_arrow(column)
    if is_a(column, "polars", "Series"):
        return column.to_arrow()
    if is_a(column, "pandas", "Series") or np.ma.is_masked(column):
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


def is_a(data: Any, module: str, class_name: str) -> bool:
    # Whoever made `data` has imported its library already.
    return isinstance(data, getattr(sys.modules.get(module), class_name, ()))
