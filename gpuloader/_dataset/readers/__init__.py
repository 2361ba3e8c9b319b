"""Readers, which are what a `Dataset` holds. Start with `Reader` in `base.py`.

A source's reader is at the bottom, and each subset, mix, map or packing is a reader on top of it.
"""

from gpuloader._dataset.readers import draws
from gpuloader._dataset.readers.base import Reader
from gpuloader._dataset.readers.mapped import MappedReader
from gpuloader._dataset.readers.mixed import MixedReader
from gpuloader._dataset.readers.packed import PackedReader
from gpuloader._dataset.readers.pass_settings import LaneDemand, PassSettings
from gpuloader._dataset.readers.selection_vector import SelectionVector
from gpuloader._dataset.readers.source import SourceReader
from gpuloader._dataset.readers.subset import PermutedReader, SubsetReader, subset_of

__all__ = [
    "LaneDemand",
    "MappedReader",
    "MixedReader",
    "PackedReader",
    "PassSettings",
    "PermutedReader",
    "Reader",
    "SelectionVector",
    "SourceReader",
    "SubsetReader",
    "draws",
    "subset_of",
]
