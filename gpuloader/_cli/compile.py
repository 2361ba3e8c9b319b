"""`gpuloader compile`, which compiles and stores all the kernels ahead of time."""

from __future__ import annotations

from time import perf_counter

import click

from gpuloader._kernels import load_all_kernels, store


@click.command("compile")
def compile_kernels() -> None:
    """Compile all kernels now, as for a container image, so that no job waits for that."""
    from gpuloader._kernels.compiler import Kernel

    began = perf_counter()
    Kernel.prints_notice = False
    kernels = load_all_kernels()
    if not all(kernel.is_stored for kernel in kernels):
        folders = " or ".join(map(str, store.folders()))
        raise OSError(
            f"the kernels cannot be saved in {folders}; set NUMBA_CACHE_DIR to a writable folder"
        )
    click.echo(f"{len(kernels)} kernels are ready, after {perf_counter() - began:.1f} s")
