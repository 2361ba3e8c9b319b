"""The library's environment variables, which are read each time that they are needed."""

import os

from gpuloader._base.arguments import one_of

# The values that each variable accepts. The first is its default.
CHOICES = {
    "GPULOADER_CUDF": ("1", "0", "always", "unchecked"),
    "GPULOADER_CUPY": ("1", "0"),
    "GPULOADER_DECODER": ("auto", "arrow"),
    "GPULOADER_KERNELS": ("auto", "always", "never"),
}


def setting(variable: str) -> str:
    """Return the variable's value, or its default if it is unset or empty."""
    choices = CHOICES[variable]
    value = os.environ.get(variable) or choices[0]
    return one_of(variable, value, *choices)
