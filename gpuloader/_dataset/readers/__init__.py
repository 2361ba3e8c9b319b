"""What a dataset is underneath: a source's reader, perhaps with others stacked on it."""

from gpuloader._dataset.readers import draws
from gpuloader._dataset.readers.base import Demand, Reader, Reading, Virtual
from gpuloader._dataset.readers.mapped import Mapped
from gpuloader._dataset.readers.mixed import Mixed
from gpuloader._dataset.readers.packed import Packed
from gpuloader._dataset.readers.picks import Picks
from gpuloader._dataset.readers.source import SourceReader
from gpuloader._dataset.readers.subset import Permuted, Subset, subset_of

__all__ = [
    "Demand",
    "Mapped",
    "Mixed",
    "Packed",
    "Permuted",
    "Picks",
    "Reader",
    "Reading",
    "SourceReader",
    "Subset",
    "Virtual",
    "draws",
    "subset_of",
]
