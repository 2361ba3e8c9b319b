"""Decides which rows go to which rank and step. It works on integers alone, and does no I/O."""

from gpuloader._plan.epoch import BlockPlan, Plan, Shuffle, Window
from gpuloader._plan.lanes import Slice
from gpuloader._plan.legs import Leg, remaining_positions
from gpuloader._plan.random import Permutation

__all__ = [
    "BlockPlan",
    "Leg",
    "Permutation",
    "Plan",
    "Shuffle",
    "Slice",
    "Window",
    "remaining_positions",
]
