"""All the code that numba compiles, and the decision of when to use it.

Importing numba and loading cached kernels takes half a second, and compiling them takes far longer.
So a process starts on Arrow and NumPy, which give the same results, and switches to the kernels for
good when it meets a large job or has done many small ones.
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
# Small jobs must add up to this much if the kernels have to be compiled. If they need only be
# loaded, `LARGE_JOB_BYTES` is enough.
_BYTES_WORTH_COMPILING = 1 << 30

_bytes_without_kernels = 0
_are_in_use = False


def compiled_kernels(job_bytes: float = 0) -> ModuleType | None:
    """Return the module `exports`, or None if a job of this size should use Arrow or NumPy."""
    global _are_in_use, _bytes_without_kernels
    choice = setting("GPULOADER_KERNELS")
    if choice != "auto":
        return _import_exports() if choice == "always" else None
    if not _are_in_use:
        _bytes_without_kernels += int(job_bytes)
        _are_in_use = job_bytes >= LARGE_JOB_BYTES or _have_small_jobs_added_up()
    return _import_exports() if _are_in_use else None


def expect_job(job_bytes: float) -> None:
    """Switch to the kernels now for a large job, which would otherwise begin as many small ones."""
    global _are_in_use
    if job_bytes >= LARGE_JOB_BYTES:
        _are_in_use = True


def load_all_kernels() -> list[Kernel]:
    """Switch to the kernels, and load or compile every one, so that none of that is timed later."""
    from gpuloader._kernels.compiler import Kernel

    expect_job(LARGE_JOB_BYTES)
    kernels = [value for value in vars(_import_exports()).values() if isinstance(value, Kernel)]
    for kernel in kernels:
        kernel.load_or_compile()
    return kernels


def _have_small_jobs_added_up() -> bool:
    if _bytes_without_kernels < LARGE_JOB_BYTES:
        return False
    return _bytes_without_kernels >= _BYTES_WORTH_COMPILING or has_cached_kernels()


@cache
def _import_exports() -> ModuleType:
    from gpuloader._kernels import exports

    return exports
