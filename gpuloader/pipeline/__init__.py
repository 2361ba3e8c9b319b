"""Carrying out a plan: threads that turn partitions into blocks, within a memory budget."""

from gpuloader.pipeline.block import Block, BlockColumn, Dense, Keyed, Lists, Padded
from gpuloader.pipeline.bucketing import Bucketing
from gpuloader.pipeline.budget import Budget
from gpuloader.pipeline.gatherer import Gatherer
from gpuloader.pipeline.keyed import Keys
from gpuloader.pipeline.layout import Layout
from gpuloader.pipeline.run import Run
from gpuloader.pipeline.transforming import Transforms

__all__ = [
    "Block",
    "BlockColumn",
    "Bucketing",
    "Budget",
    "Dense",
    "Gatherer",
    "Keyed",
    "Keys",
    "Layout",
    "Lists",
    "Padded",
    "Run",
    "Transforms",
]
