"""All the code that numba compiles, and the decision of when to use it.

Importing numba and loading cached kernels takes half a second, and compiling them takes far longer.
So a process starts on Arrow and NumPy, which give the same results, and changes over for good when
it meets a large job or has done many small ones.
"""

from __future__ import annotations

from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING

from gpuloader._base.settings import setting
from gpuloader._kernels.store import has_cached_kernels

if TYPE_CHECKING:
    from gpuloader._kernels.compiler import Kernel

LARGE_JOB_BYTES = 64 << 20
# Small jobs add up to a large one if the kernels need only be loaded, or else to this much.
_BYTES_WORTH_COMPILING = 1 << 30

_bytes_without_kernels = 0
_are_in_use = False


def compiled_kernels(job_bytes: float = 0) -> ModuleType | None:
    """The module `exports`, or None if a job of this size should still do without it."""
    global _are_in_use, _bytes_without_kernels
    choice = setting("GPULOADER_KERNELS")
    if choice != "auto":
        return _exports() if choice == "always" else None
    if not _are_in_use:
        _bytes_without_kernels += int(job_bytes)
        _are_in_use = job_bytes >= LARGE_JOB_BYTES or _have_small_jobs_added_up()
    return _exports() if _are_in_use else None


def expect_job(job_bytes: float) -> None:
    """Change over now for a large job, which would otherwise begin as many small ones."""
    global _are_in_use
    _are_in_use |= job_bytes >= LARGE_JOB_BYTES


def load_all_kernels() -> list[Kernel]:
    """Change over now, and load or compile every kernel, so that none of that is timed later."""
    from gpuloader._kernels.compiler import Kernel

    expect_job(LARGE_JOB_BYTES)
    kernels = [value for value in vars(_exports()).values() if isinstance(value, Kernel)]
    for kernel in kernels:
        kernel.prepare()
    return kernels


def _have_small_jobs_added_up() -> bool:
    if _bytes_without_kernels < LARGE_JOB_BYTES:
        return False
    return _bytes_without_kernels >= _BYTES_WORTH_COMPILING or has_cached_kernels()


@cache
def _exports() -> ModuleType:
    from gpuloader._kernels import exports

    return exports
