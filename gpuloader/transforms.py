"""From raw columns to model input. Each suits `Dataset.map` and a loader's `transforms`.

So does a function `fn(table)`, or `fn(table, rng)` if it is random. A transform can also be called
on a table of your own.
"""

from gpuloader._transforms.embeddings import Embeddings
from gpuloader._transforms.images import DecodeImages
from gpuloader._transforms.lists import Pad, Shift, Truncate
from gpuloader._transforms.numbers import Hash, Normalize, Stack
from gpuloader._transforms.tokenize import Tokenize
from gpuloader._transforms.vocabulary import Vocabulary

__all__ = [
    "DecodeImages",
    "Embeddings",
    "Hash",
    "Normalize",
    "Pad",
    "Shift",
    "Stack",
    "Tokenize",
    "Truncate",
    "Vocabulary",
]
