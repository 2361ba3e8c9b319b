"""The type alias that annotations use for a NumPy or CuPy array."""

from typing import Any, TypeAlias

# Typed loosely because the same code serves NumPy and CuPy.
Array: TypeAlias = Any
