"""What a dataset is underneath: a source's reader, perhaps with others stacked on it."""

from gpuloader.readers import draws
from gpuloader.readers.base import Reader, Reading, Virtual
from gpuloader.readers.mapped import Mapped
from gpuloader.readers.mixed import Mixed
from gpuloader.readers.packed import Packed
from gpuloader.readers.picks import Picks
from gpuloader.readers.source import SourceReader
from gpuloader.readers.subset import Permuted, Subset, subset_of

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
