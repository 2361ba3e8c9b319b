"""Carrying out a plan: threads that turn partitions into blocks, within a memory budget."""

from gpuloader._pipeline.block import Block, BlockColumn, Dense, Keyed, Lists, Padded
from gpuloader._pipeline.bucketing import Bucketing
from gpuloader._pipeline.budget import Budget
from gpuloader._pipeline.filler import Filler
from gpuloader._pipeline.gatherer import Gatherer
from gpuloader._pipeline.keyed import Keys
from gpuloader._pipeline.layout import Layout
from gpuloader._pipeline.run import Run
from gpuloader._pipeline.transforming import Transforms

__all__ = [
    "Block",
    "BlockColumn",
    "Bucketing",
    "Budget",
    "Dense",
    "Filler",
    "Gatherer",
    "Keyed",
    "Keys",
    "Layout",
    "Lists",
    "Padded",
    "Run",
    "Transforms",
]
