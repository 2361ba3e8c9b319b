"""Slicing, joining, taking and padding the rows of tables, for every kind of column and device.

Text is an Arrow array here. Nothing is checked, and numba is imported only when it is needed.
"""

from gpuloader._table.rows.forms import plain, selected, stored, with_python_text
from gpuloader._table.rows.padding import padded, with_padding
from gpuloader._table.rows.slicing import copied, joined, no_rows, rows_as_dicts, sliced
from gpuloader._table.rows.taking import offsets_of, spanned, taken, taken_from

__all__ = [
    "copied",
    "joined",
    "no_rows",
    "offsets_of",
    "padded",
    "plain",
    "rows_as_dicts",
    "selected",
    "sliced",
    "spanned",
    "stored",
    "taken",
    "taken_from",
    "with_padding",
    "with_python_text",
]
