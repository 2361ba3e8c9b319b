"""The name that annotations have for an array."""

from typing import Any, TypeAlias

# Typed loosely because the same code serves NumPy and CuPy.
Array: TypeAlias = Any
