"""What a dataset is underneath: a source's reader, perhaps with others stacked on it."""

from gpuloader._dataset.readers import draws
from gpuloader._dataset.readers.base import LaneDemand, PassSettings, Reader, TakingReader
from gpuloader._dataset.readers.mapped import MappedReader
from gpuloader._dataset.readers.mixed import MixedReader
from gpuloader._dataset.readers.packed import PackedReader
from gpuloader._dataset.readers.picks import Picks
from gpuloader._dataset.readers.source import SourceReader
from gpuloader._dataset.readers.subset import PermutedReader, SubsetReader, subset_of

__all__ = [
    "LaneDemand",
    "MappedReader",
    "MixedReader",
    "PackedReader",
    "PassSettings",
    "PermutedReader",
    "Picks",
    "Reader",
    "SourceReader",
    "SubsetReader",
    "TakingReader",
    "draws",
    "subset_of",
]
