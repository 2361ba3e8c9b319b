"""Operations on memory by address, written in LLVM's own instructions.

With addresses, one compiled kernel serves any number of tables and columns of any dtype. Nothing is
checked: the caller must ensure that every byte which an operation touches lies in its buffers.

Each function here runs at compile time. It receives numba's typing context and the types of the
arguments, and returns a signature and an `emit` function that generates the instructions. Compiled
code calls it without the first argument.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpuloader._kernels.records import CACHE_LINE_BYTES, SCRATCH_BYTES

_INT8 = ir.IntType(8)
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_BYTE_POINTER = _INT8.as_pointer()
_CACHE_LINE = ir.VectorType(_INT64, CACHE_LINE_BYTES // 8)


def _intrinsic(declare: Callable[..., Any]) -> Callable[..., Any]:
    """Apply numba's `intrinsic`, which has no annotations for mypy."""
    return intrinsic(declare)


@_intrinsic
def size_of(_: Any, dtype: Any) -> Any:
    """Return the bytes in a type of integer, as a constant that the compiler can fold."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _INT64(dtype.instance_type.bitwidth // 8)

    return types.int64(dtype), emit


@_intrinsic
def stack_scratch(_: Any) -> Any:
    """Return the address of `SCRATCH_BYTES` on the calling function's stack."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lines = cgutils.alloca_once(builder, _CACHE_LINE, SCRATCH_BYTES // CACHE_LINE_BYTES)
        return builder.ptrtoint(lines, _INT64)

    return types.int64(), emit


@_intrinsic
def load(_: Any, address: Any, dtype: Any) -> Any:
    """Return the number of type `dtype` at `address`, which need not be aligned."""
    number_type = dtype.instance_type

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, _ = args
        pointer = builder.inttoptr(address, context.get_value_type(number_type).as_pointer())
        return builder.load(pointer, align=1)

    return number_type(types.int64, dtype), emit


@_intrinsic
def load_byte(_: Any, address: Any) -> Any:
    """Return the unsigned byte at `address`, as int64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (address,) = args
        return builder.zext(builder.load(builder.inttoptr(address, _BYTE_POINTER)), _INT64)

    return types.int64(types.int64), emit


@_intrinsic
def store(_: Any, address: Any, value: Any) -> Any:
    """Write a number to `address`, which need not be aligned. Its type gives the width."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, value = args
        builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)

    return types.void(types.int64, value), emit


@_intrinsic
def array_at(_: Any, address: Any, count: Any, dtype: Any) -> Any:
    """View `count` numbers at `address` as an array.

    Loops over an array vectorise well, where `load` and `store` become gathers and scatters.
    """
    array_type = types.Array(dtype.instance_type, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, count, _ = args
        item_type = context.get_value_type(array_type.dtype)
        item_bytes = _INT64(context.get_abi_sizeof(item_type))
        array = context.make_array(array_type)(context, builder)
        context.populate_array(
            array,
            data=builder.inttoptr(address, item_type.as_pointer()),
            shape=[count],
            strides=[item_bytes],
            itemsize=item_bytes,
            meminfo=None,
        )
        return array._getvalue()

    return array_type(types.int64, types.int64, dtype), emit


@_intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    """Copy `count` bytes, like C's `memcpy`. The two ranges must not overlap."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, source, count = args
        target_pointer = builder.inttoptr(target, _BYTE_POINTER)
        source_pointer = builder.inttoptr(source, _BYTE_POINTER)
        cgutils.raw_memcpy(builder, target_pointer, source_pointer, count, 1)

    return types.void(types.int64, types.int64, types.int64), emit


@_intrinsic
def set_bytes(_: Any, target: Any, value: Any, count: Any) -> Any:
    """Set `count` bytes to `value`, like C's `memset`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, value, count = args
        byte = builder.trunc(value, _INT8)
        cgutils.memset(builder, builder.inttoptr(target, _BYTE_POINTER), count, byte)

    return types.void(types.int64, types.int64, types.int64), emit


def _fixed_size_move(size: int) -> Callable[..., Any]:
    """Make an operation that reads `size` bytes and then writes them. The ranges may overlap."""
    pointer_type = ir.VectorType(_INT64, size // 8).as_pointer()

    def move(_: Any, target: Any, source: Any) -> Any:
        return types.void(types.int64, types.int64), emit

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, source = (builder.inttoptr(address, pointer_type) for address in args)
        builder.store(builder.load(source, align=1), target, align=1)

    return _intrinsic(move)


move_16 = _fixed_size_move(16)
move_32 = _fixed_size_move(32)


@_intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start fetching a cache line. Any address is safe: the hint cannot fault."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        (address,) = args
        function_type = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, _INT32, _INT32, _INT32])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [_BYTE_POINTER], function_type)
        for_reading = _INT32(0)
        # The second-level cache can wait for about twice as many lines at once as the first.
        to_second_level = _INT32(2)
        is_data = _INT32(1)
        pointer = builder.inttoptr(address, _BYTE_POINTER)
        builder.call(hint, [pointer, for_reading, to_second_level, is_data])

    return types.void(types.int64), emit


@_intrinsic
def stream_line(_: Any, target: Any, source: Any) -> Any:
    """Copy a cache line to an aligned `target`, with a non-temporal store.

    That bypasses the cache, and so spares reading the target first.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, source = (builder.inttoptr(address, _CACHE_LINE.as_pointer()) for address in args)
        instruction = builder.store(builder.load(source, align=1), target, align=CACHE_LINE_BYTES)
        instruction.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))

    return types.void(types.int64, types.int64), emit


@_intrinsic
def finish_streaming(_: Any) -> Any:
    """Make the lines that `stream_line` wrote visible to other threads."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@_intrinsic
def transpose_4x4(_: Any, sources: Any, targets: Any, dtype: Any) -> Any:
    """Read four numbers at each of four `sources`, and write their transpose to four `targets`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        sources, targets, _ = args
        pointer_type = ir.VectorType(context.get_value_type(dtype.instance_type), 4).as_pointer()
        low_halves = ir.VectorType(_INT32, 4)([0, 4, 1, 5])
        high_halves = ir.VectorType(_INT32, 4)([2, 6, 3, 7])

        rows = [
            builder.load(builder.inttoptr(source, pointer_type), align=1)
            for source in cgutils.unpack_tuple(builder, sources)
        ]
        for _ in range(2):  # interleaving the rows twice transposes them
            rows = [
                builder.shuffle_vector(rows[0], rows[2], low_halves),
                builder.shuffle_vector(rows[0], rows[2], high_halves),
                builder.shuffle_vector(rows[1], rows[3], low_halves),
                builder.shuffle_vector(rows[1], rows[3], high_halves),
            ]
        for row, target in zip(rows, cgutils.unpack_tuple(builder, targets), strict=True):
            builder.store(row, builder.inttoptr(target, pointer_type), align=1)

    addresses = types.UniTuple(types.int64, 4)
    return types.void(addresses, addresses, dtype), emit


@_intrinsic
def unpack_8(_: Any, target: Any, source: Any, bit_width: Any) -> Any:
    """Write eight bit-packed numbers as uint32.

    Each two come from one 8-byte load, so `bit_width` must be at most 28, and up to 8 bytes past
    the numbers may be read.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, source, bit_width = args
        wide, narrow = ir.VectorType(_INT64, 8), ir.VectorType(_INT32, 8)
        words = shifts = masks = wide(None)
        mask = builder.sub(builder.shl(_INT64(1), bit_width), _INT64(1))
        for lane in range(8):
            if lane % 2 == 0:
                first_bit = builder.mul(bit_width, _INT64(lane))
                address = builder.add(source, builder.lshr(first_bit, _INT64(3)))
                word = builder.load(builder.inttoptr(address, _INT64.as_pointer()), align=1)
                shift = builder.and_(first_bit, _INT64(7))
            words = builder.insert_element(words, word, _INT32(lane))
            shifts = builder.insert_element(shifts, shift, _INT32(lane))
            masks = builder.insert_element(masks, mask, _INT32(lane))
            shift = builder.add(shift, bit_width)
        numbers = builder.trunc(builder.and_(builder.lshr(words, shifts), masks), narrow)
        builder.store(numbers, builder.inttoptr(target, narrow.as_pointer()), align=4)

    return types.void(types.int64, types.int64, types.int64), emit


@_intrinsic
def bits_to_bytes(_: Any, target: Any, number: Any) -> Any:
    """Write the 64 bits of a number, lowest first, as 64 bytes of 0 or 1."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, number = args
        bits = builder.bitcast(number, ir.VectorType(ir.IntType(1), 64))
        as_bytes = builder.zext(bits, ir.VectorType(_INT8, 64))
        builder.store(as_bytes, builder.inttoptr(target, as_bytes.type.as_pointer()), align=1)

    return types.void(types.int64, types.int64), emit


@_intrinsic
def trailing_zeros(_: Any, number: Any) -> Any:
    """Count the zero bits below a number's lowest set bit."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (number,) = args
        return builder.cttz(number, cgutils.false_bit)

    return types.int64(types.int64), emit


@_intrinsic
def shift_right_logical(_: Any, number: Any, bits: Any) -> Any:
    """Shift zeros in from the left, where `>>` would repeat the sign. `bits` must be below 64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        number, bits = args
        return builder.lshr(number, bits)

    return types.int64(types.int64, types.int64), emit
