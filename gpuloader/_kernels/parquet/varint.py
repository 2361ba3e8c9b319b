"""Integers of variable length, as Thrift, snappy and Parquet's encodings all store them.

    varint := 7 bits in each byte, lowest first; every byte but the last has its top bit set
    zigzag := varint(0, 1, 2, 3, ... for 0, -1, 1, -2, ...)

Each function returns the number and the address after it, which is past `stop` if there is none.
"""

from __future__ import annotations

from gpuloader._kernels.compiler import subroutine
from gpuloader._kernels.intrinsics import load_byte, shift_right_logical

_MAX_BYTES = 10  # for 64 bits


@subroutine
def read_varint(address: int, stop: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 7 * _MAX_BYTES, 7):
        if address >= stop:
            break
        byte = load_byte(address)
        number |= (byte & 0x7F) << shift
        address += 1
        if byte < 0x80:
            return number, address
    return 0, stop + 1


@subroutine
def read_zigzag(address: int, stop: int) -> tuple[int, int]:
    number, address = read_varint(address, stop)
    sign_mask = -(number & 1)
    return shift_right_logical(number, 1) ^ sign_mask, address
