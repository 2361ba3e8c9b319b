"""Reading local files, and walking their footers, without the GIL."""

from __future__ import annotations

import os

from numba import types
from numba.extending import register_jitable

from gpuloader._kernels.compiler import kernel
from gpuloader._kernels.parquet.footer import footer_varint
from gpuloader._kernels.parquet.footer import walk_footer as plain_walk_footer
from gpuloader._kernels.parquet.records import Ranges

# From the C library. An address is passed as an integer, which is the same on 64-bit systems.
open_file = types.ExternalFunction("open", types.int32(types.int64, types.int32))
read_at = types.ExternalFunction("pread", types.int64(types.int32, *[types.int64] * 3))
close_file = types.ExternalFunction("close", types.int32(types.int32))
READ_ONLY = os.O_RDONLY | getattr(os, "O_CLOEXEC", 0)

register_jitable(_nrt=False)(footer_varint)
walk_footer = kernel(plain_walk_footer)


@kernel
def read_ranges(ranges: Ranges) -> bool:
    """Returns whether all were read whole. Each `out` must have room for its `count`.

    Consecutive ranges with the same address of a path share one opening of the file.
    """
    descriptor, path, is_whole = -1, 0, True
    for wanted in ranges:
        if wanted.path != path:
            if descriptor >= 0:
                close_file(descriptor)
            descriptor, path = open_file(wanted.path, READ_ONLY), wanted.path
        done = 0
        while is_whole and done < wanted.count:
            count = read_at(
                descriptor, wanted.out + done, wanted.count - done, wanted.position + done
            )
            done, is_whole = done + count, count > 0
    if descriptor >= 0:
        close_file(descriptor)
    return is_whole
