"""Provides NVIDIA Merlin's `Dataset` and schema, for scripts that were written for it."""

from ._dataset import Dataset
from ._schema import ColumnSchema, Schema, Tags

__all__ = ["ColumnSchema", "Dataset", "Schema", "Tags"]
