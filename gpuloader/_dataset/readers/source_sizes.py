"""Estimating from metadata how much memory a source's partitions take once they are decoded."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuloader._base.errors import error_context
from gpuloader._sources import BaseSource
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._table.weights import require_row_size

PYTHON_OBJECT_BYTES = 64  # what a string costs in a batch, beyond its text
ARROW_STRING_BYTES = 16  # what it costs until then
_ROW_NUMBER_BYTES = 8
_OFFSET_BYTES = 8
# Metadata does not count inner lists, so we assume that each holds four values.
_INNER_OFFSET_BYTES_PER_VALUE = _OFFSET_BYTES // 4


class PartitionSizes(NamedTuple):
    """Estimates of each partition's size in bytes.

    Attributes:
        in_batches: With text as Python strings.
        in_window: With text as Arrow arrays.
    """

    in_batches: NDArray[np.int64]
    in_window: NDArray[np.int64]


def estimate_partition_sizes(
    source: BaseSource, selected: list[SelectedColumn], has_row_index: bool
) -> PartitionSizes:
    """Estimate the size of these columns, and raise if some partition's rows are too large."""
    rows = np.array(source.partition_rows, np.int64)
    fixed_row_bytes = _ROW_NUMBER_BYTES if has_row_index else 0.0
    variable_bytes = np.zeros(len(rows))
    strings = np.zeros(len(rows))
    for column in selected:
        field = column.field
        value_bytes = field.dtype.itemsize
        if column.is_masked:
            value_bytes += 1
        if not (field.is_list or field.is_text):
            fixed_row_bytes += math.prod(field.shape) * value_bytes
            continue
        if field.is_list:
            # A null mask has offsets of its own.
            fixed_row_bytes += 2 * _OFFSET_BYTES if column.is_masked else _OFFSET_BYTES
            value_bytes += _INNER_OFFSET_BYTES_PER_VALUE * (field.depth - 1)
        sizes = source.sizes(column.path, field)
        values = np.array(sizes.values, float)
        if field.is_text:
            strings += values
            value_bytes += PYTHON_OBJECT_BYTES
            variable_bytes += values * value_bytes + np.array(sizes.text_bytes, float)
        else:
            variable_bytes += values * value_bytes

    total = variable_bytes + rows * float(max(fixed_row_bytes, 1))
    total[rows == 0] = 0
    strings[rows == 0] = 0
    if len(rows):
        row_bytes = total / np.maximum(rows, 1)
        heaviest = int(row_bytes.argmax())
        with error_context(source.describe(heaviest)):
            require_row_size(row_bytes[heaviest])
    in_batches = total.astype(np.int64)
    saved_in_window = strings.astype(np.int64) * (PYTHON_OBJECT_BYTES - ARROW_STRING_BYTES)
    return PartitionSizes(in_batches, in_batches - saved_in_window)


def largest_share(part_bytes: NDArray[np.int64], whole_bytes: NDArray[np.int64]) -> float:
    """Return the largest ratio of part to whole among the partitions, or 1 if all are empty."""
    has_bytes = whole_bytes > 0
    largest = float((part_bytes[has_bytes] / whole_bytes[has_bytes]).max(initial=0))
    return largest if largest > 0 else 1
