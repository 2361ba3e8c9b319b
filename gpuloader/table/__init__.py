"""Columns in memory: their containers, their types, and conversion from and to Arrow."""

from gpuloader.table.leaves import Leaf, Path, leaves_of
from gpuloader.table.ragged import Array, Column, Ragged, is_text, nested, unnested
from gpuloader.table.schema import Field, Item, Schema, flat_names
from gpuloader.table.tensor_table import TensorTable

__all__ = [
    "Array",
    "Column",
    "Field",
    "Item",
    "Leaf",
    "Path",
    "Ragged",
    "Schema",
    "TensorTable",
    "flat_names",
    "is_text",
    "leaves_of",
    "nested",
    "unnested",
]
