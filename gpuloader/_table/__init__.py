"""Columns in memory: their containers, their types, and conversion from and to Arrow."""

from gpuloader._table.leaves import Leaf, Path, leaves_in, leaves_of
from gpuloader._table.ragged import Array, Column, Ragged, is_text, nest, unnest
from gpuloader._table.row_major import AnyTable, TableT
from gpuloader._table.schema import Field, Item, Schema, flat_names
from gpuloader._table.tensor_table import TensorTable

__all__ = [
    "AnyTable",
    "Array",
    "Column",
    "Field",
    "Item",
    "Leaf",
    "Path",
    "Ragged",
    "Schema",
    "TableT",
    "TensorTable",
    "flat_names",
    "is_text",
    "leaves_in",
    "leaves_of",
    "nest",
    "unnest",
]
