"""What a dataset is underneath: a source's reader, perhaps with others stacked on it."""

from gpuloader._readers import draws
from gpuloader._readers.base import Reader, Reading, Virtual
from gpuloader._readers.mapped import Mapped
from gpuloader._readers.mixed import Mixed
from gpuloader._readers.packed import Packed
from gpuloader._readers.picks import Picks
from gpuloader._readers.source import SourceReader
from gpuloader._readers.subset import Permuted, Subset, subset_of

__all__ = [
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
