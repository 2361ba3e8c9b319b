"""Kernels that read local files, and walk their footers, without the GIL."""

from __future__ import annotations

import os

from numba import types
from numba.extending import register_jitable

from gpuloader._kernels.compiler import kernel
from gpuloader._kernels.parquet.footer import read_footer_varint
from gpuloader._kernels.parquet.footer import walk_footer as python_walk_footer
from gpuloader._kernels.parquet.records import Ranges

# From the C library. An address is passed as an integer, which is the same on 64-bit systems.
open_file = types.ExternalFunction("open", types.int32(types.int64, types.int32))
pread = types.ExternalFunction(
    "pread", types.int64(types.int32, types.int64, types.int64, types.int64)
)
close_file = types.ExternalFunction("close", types.int32(types.int32))
READ_ONLY = os.O_RDONLY | getattr(os, "O_CLOEXEC", 0)

# These are compiled here, so that `footer.py` can run as Python without importing numba.
register_jitable(_nrt=False)(read_footer_varint)
walk_footer = kernel(python_walk_footer)


@kernel
def read_ranges(ranges: Ranges) -> bool:
    """Read ranges of files into memory, and return whether all were read whole.

    Consecutive ranges with the same address of a path share one opening of the file. The caller
    must ensure that each `out` has room for its `size`.
    """
    descriptor = -1
    open_path = 0
    is_complete = True
    for byte_range in ranges:
        if byte_range.path != open_path:
            if descriptor >= 0:
                close_file(descriptor)
            descriptor = open_file(byte_range.path, READ_ONLY)
            open_path = byte_range.path
        done = 0
        while is_complete and done < byte_range.size:
            bytes_read = pread(
                descriptor,
                byte_range.out + done,
                byte_range.size - done,
                byte_range.position + done,
            )
            done += bytes_read
            is_complete = bytes_read > 0
    if descriptor >= 0:
        close_file(descriptor)
    return is_complete
