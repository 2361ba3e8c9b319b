"""Transforms that turn raw columns into model input.

Each can be passed to `Dataset.map` or to a loader's `transforms`, or be called on a table of your
own. Both places also accept a function `fn(table)`, or `fn(table, rng)` if it is random.
"""

from gpuloader._transforms.augmenting import MaskItems, RandomCrop
from gpuloader._transforms.embeddings import Embeddings
from gpuloader._transforms.images import DecodeImages
from gpuloader._transforms.join import Join
from gpuloader._transforms.lists import HoldOut, Pad, Shift, Truncate
from gpuloader._transforms.negatives import SampleNegatives
from gpuloader._transforms.numbers import Hash, Normalize, Stack
from gpuloader._transforms.pipeline import Pipeline
from gpuloader._transforms.tokenize import Tokenize
from gpuloader._transforms.vocabulary import Vocabulary

__all__ = [
    "DecodeImages",
    "Embeddings",
    "Hash",
    "HoldOut",
    "Join",
    "MaskItems",
    "Normalize",
    "Pad",
    "Pipeline",
    "RandomCrop",
    "SampleNegatives",
    "Shift",
    "Stack",
    "Tokenize",
    "Truncate",
    "Vocabulary",
]
