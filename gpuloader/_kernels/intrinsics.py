"""Operations on memory by address, written in LLVM's own instructions. None checks anything.

With addresses, one compiled kernel serves any number of tables and columns of any dtype.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpuloader._kernels.records import LINE, SCRATCH_BYTES

_BYTE_POINTER = ir.IntType(8).as_pointer()
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)


def _operation(declare: Callable[..., Any]) -> Callable[..., Any]:
    return intrinsic(declare)


@_operation
def size_of(_: Any, number: Any) -> Any:
    """The bytes in an integer, as a constant that the compiler can fold."""
    return types.int64(number), lambda *_: _INT64(number.bitwidth // 8)


@_operation
def scratch(_: Any) -> Any:
    """The address of `SCRATCH_BYTES` on the calling kernel's stack."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lines = cgutils.alloca_once(builder, ir.VectorType(_INT64, 8), SCRATCH_BYTES // LINE)
        return builder.ptrtoint(lines, _INT64)

    return types.int64(), emit


@_operation
def load(_: Any, address: Any, like: Any) -> Any:
    """The number at `address`, of the same type as `like`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], args[1].type.as_pointer()), align=1)

    return like(types.int64, like), emit


@_operation
def array_at(_: Any, address: Any, count: Any, like: Any) -> Any:
    """Loops over this vectorise well, where `load` and `store` become gathers and scatters."""
    array_type = types.Array(types.unliteral(like), 1, "C")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(array_type)(context, builder)
        data = builder.inttoptr(args[0], args[2].type.as_pointer())
        item_bytes = _INT64(context.get_abi_sizeof(args[2].type))
        context.populate_array(
            array,
            data=data,
            shape=[args[1]],
            strides=[item_bytes],
            itemsize=item_bytes,
            meminfo=None,
        )
        return array._getvalue()

    return array_type(types.int64, types.int64, array_type.dtype), emit


@_operation
def byte_at(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.load(builder.inttoptr(args[0], _BYTE_POINTER)), _INT64)

    return types.int64(types.int64), emit


@_operation
def trailing_zeros(_: Any, number: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.false_bit)

    return types.int64(types.int64), emit


def _move(size: int) -> Callable[..., Any]:
    """Read that many bytes, and then write them. The two places may overlap."""
    pointer = ir.VectorType(_INT64, size // 8).as_pointer()

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, start = (builder.inttoptr(address, pointer) for address in args)
        builder.store(builder.load(start, align=1), to, align=1)

    return _operation(lambda _, target, source: (types.void(types.int64, types.int64), emit))


move_16, move_32 = _move(16), _move(32)


@_operation
def unpack_8(_: Any, target: Any, source: Any, bits: Any) -> Any:
    """Eight packed numbers of up to 28 bits each, as uint32. Each two come from one 8-byte load."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        wide, narrow = ir.VectorType(_INT64, 8), ir.VectorType(_INT32, 8)
        words = shifts = masks = wide(None)
        mask = builder.sub(builder.shl(_INT64(1), args[2]), _INT64(1))
        for lane in range(8):
            if lane % 2 == 0:
                first_bit = builder.mul(args[2], _INT64(lane))
                address = builder.add(args[1], builder.lshr(first_bit, _INT64(3)))
                word = builder.load(builder.inttoptr(address, _INT64.as_pointer()), align=1)
                shift = builder.and_(first_bit, _INT64(7))
            words = builder.insert_element(words, word, _INT32(lane))
            shifts = builder.insert_element(shifts, shift, _INT32(lane))
            masks = builder.insert_element(masks, mask, _INT32(lane))
            shift = builder.add(shift, args[2])
        numbers = builder.trunc(builder.and_(builder.lshr(words, shifts), masks), narrow)
        builder.store(numbers, builder.inttoptr(args[0], narrow.as_pointer()), align=4)

    return types.void(types.int64, types.int64, types.int64), emit


@_operation
def store(_: Any, address: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], builder.inttoptr(args[0], args[1].type.as_pointer()), align=1)

    return types.void(types.int64, value), emit


@_operation
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, start = (builder.inttoptr(address, _BYTE_POINTER) for address in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@_operation
def prefetch(_: Any, address: Any) -> Any:
    """Start fetching a cache line. Any address is safe: the hint cannot fault."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        takes = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, _INT32, _INT32, _INT32])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [_BYTE_POINTER], takes)
        # The second-level cache can wait for about twice as many lines at once as the first.
        for_reading, second_level, is_data = _INT32(0), _INT32(2), _INT32(1)
        pointer = builder.inttoptr(args[0], _BYTE_POINTER)
        builder.call(hint, [pointer, for_reading, second_level, is_data])

    return types.void(types.int64), emit


@_operation
def transpose(_: Any, sources: Any, targets: Any, word: Any) -> Any:
    """Read four words at each of four `sources`; write them, turned, to four `targets`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def pointers(addresses: Any) -> list[Any]:
            kind = ir.VectorType(args[2].type, 4).as_pointer()
            return [
                builder.inttoptr(each, kind) for each in cgutils.unpack_tuple(builder, addresses)
            ]

        rows = [builder.load(pointer, align=1) for pointer in pointers(args[0])]
        zips = [ir.VectorType(_INT32, 4)(picks) for picks in ([0, 4, 1, 5], [2, 6, 3, 7])]
        for _ in range(2):
            rows = [builder.shuffle_vector(rows[i], rows[i + 2], z) for i in (0, 1) for z in zips]
        for row, pointer in zip(rows, pointers(args[1]), strict=True):
            builder.store(row, pointer, align=1)

    addresses = types.UniTuple(types.int64, 4)
    return types.void(addresses, addresses, word), emit


@_operation
def stream_line(_: Any, target: Any, source: Any) -> Any:
    """Copy one line to an aligned `target`, past the cache, which spares reading it in first."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, start = (builder.inttoptr(each, ir.VectorType(_INT64, 8).as_pointer()) for each in args)
        written = builder.store(builder.load(start, align=1), to, align=LINE)
        written.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))

    return types.void(types.int64, types.int64), emit


@_operation
def finish_streaming(_: Any) -> Any:
    """Make streamed lines visible to other threads."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@_operation
def set_bytes(_: Any, target: Any, value: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        byte = builder.trunc(args[1], ir.IntType(8))
        cgutils.memset(builder, builder.inttoptr(args[0], _BYTE_POINTER), args[2], byte)

    return types.void(types.int64, types.int64, types.int64), emit


@_operation
def bits_to_bytes(_: Any, target: Any, bits: Any) -> Any:
    """Write the 64 bits of a number, lowest first, as 64 bytes of 0 or 1."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        flags = builder.bitcast(args[1], ir.VectorType(ir.IntType(1), 64))
        spread = builder.zext(flags, ir.VectorType(ir.IntType(8), 64))
        builder.store(spread, builder.inttoptr(args[0], spread.type.as_pointer()), align=1)

    return types.void(types.int64, types.int64), emit


@_operation
def shift_right(_: Any, number: Any, bits: Any) -> Any:
    """Shift zeros in, where `>>` would repeat the sign. `bits` must be below 64."""
    return types.int64(types.int64, types.int64), lambda _, builder, __, args: builder.lshr(*args)
