"""Slices, concatenates, takes and pads the rows of tables, for every kind of column and device.

Text is an Arrow array here. Arguments are not checked, and numba is imported only when needed.
"""

from gpuloader._table.rows.forms import select_columns, to_plain, to_row_major, with_python_text
from gpuloader._table.rows.padding import with_padding
from gpuloader._table.rows.slicing import (
    concat,
    copy_column,
    empty_table,
    rows_as_dicts,
    slice_rows,
)
from gpuloader._table.rows.taking import offsets_of, take, take_from, take_plain_from, take_spans

__all__ = [
    "concat",
    "copy_column",
    "empty_table",
    "offsets_of",
    "rows_as_dicts",
    "select_columns",
    "slice_rows",
    "take",
    "take_from",
    "take_plain_from",
    "take_spans",
    "to_plain",
    "to_row_major",
    "with_padding",
    "with_python_text",
]
