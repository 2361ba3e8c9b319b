"""Which rows go to which rank and step. Integers in, integers out; no I/O."""

from gpuloader._plan.epoch import BlockPlan, Plan, Shuffle, Window
from gpuloader._plan.lanes import Slice
from gpuloader._plan.legs import Leg, owed_after
from gpuloader._plan.random import Permutation

__all__ = ["BlockPlan", "Leg", "Permutation", "Plan", "Shuffle", "Slice", "Window", "owed_after"]
