"""A cache's key: a hash of everything that its rows depend on.

A function is looked through: its code, and whatever that can reach by name. Anything that might
bring in what we cannot see, such as a file or an object of an unknown class, calls for a version.
"""

from __future__ import annotations

import builtins
import dis
import inspect
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from enum import Enum
from functools import partial
from pathlib import PurePath
from re import Pattern
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np
import pyarrow as pa

from gpuloader._dataset.cache.manifest import KEY_LENGTH
from gpuloader._dataset.cache.opaque import (
    IMPURE_NAMES,
    ClockCalls,
    is_pure_name,
    is_special_name,
    may_hide_something,
    pure_library_name,
)
from gpuloader._dataset.readers.base import UnknownInput
from gpuloader._dataset.steps import Transform
from gpuloader._sources.pieces import serialised
from gpuloader._table import Field, Ragged, Schema, TensorTable

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOOK_UPS = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
_SCALARS = (type(None), bool, int, float, complex, str)
_SHOWN_BY_REPR = (*_SCALARS, range, slice, type(...), Enum, np.dtype, np.generic, pa.DataType)
_ARROW_DATA = (pa.Array, pa.ChunkedArray, pa.Table)
_CONTAINERS = (bytes, tuple, set, frozenset, np.ndarray, partial, Field, Ragged, Transform)
# An instance of a subclass of these is hashed as if it were one of them.
_READ_AS_BASE = (*_SHOWN_BY_REPR, *_ARROW_DATA, *_CONTAINERS)


def key_of(makings: Iterable[Any], version: str | None) -> str:
    import xxhash

    if not isinstance(version, str | None):
        raise TypeError(f"version must be a string, not {version!r}")
    state = xxhash.xxh3_128(repr(version).encode())
    for mark in (mark for each in makings for mark in _outermost_marks(each)):
        if not isinstance(mark, UnknownInput):
            state.update(mark.encode(errors="surrogatepass") if isinstance(mark, str) else mark)
            state.update(b"\0")
        elif version is None:
            raise ValueError(
                f"a cache cannot tell when {mark.what} changes; pass version='1', and another "
                "string whenever it does"
            )
    return state.hexdigest()[:KEY_LENGTH]


def _outermost_marks(value: Any) -> Iterator[Any]:
    if not _is_users_code(value):
        yield from _marks(value, ())
        return
    clock_calls = ClockCalls()
    for mark in _marks(value, ()):
        if isinstance(mark, str):
            clock_calls.note(mark)
        yield mark
    if word := clock_calls.found:
        yield _unknown(f"the time {word!r}", (getattr(value, "func", value),))


def _marks(value: Any, inside: tuple[Any, ...]) -> Iterator[Any]:
    """Text, buffers and `UnknownInput`s. `inside` has what we are in the midst of."""
    if any(value is each for each in inside):
        yield "itself"
        return
    # Our own code calls no method that a subclass adds to an argument.
    may_be_called = callable(value) or (inside and _is_users_code(inside[0]))
    if may_be_called and isinstance(value, _READ_AS_BASE) and may_hide_something(type(value)):
        yield _unknown(f"a {type(value).__name__}", inside)
    if isinstance(value, UnknownInput | bytes | pa.Buffer):
        yield value
    elif isinstance(value, _SHOWN_BY_REPR):
        yield repr(value)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield repr((value.dtype, value.shape))
        yield np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    elif isinstance(value, _ARROW_DATA):
        yield serialised(value if isinstance(value, pa.Table) else pa.table({"": value}))
    elif (parts := _parts(value)) is not None:
        yield f"{type(value).__name__} of {len(parts)}"
        for part in parts:
            yield from _marks(part, (*inside, value))
    else:
        yield _unknown(getattr(value, "__name__", f"a {type(value).__name__}"), inside)
    if may_be_called:
        for part in _further_parts(value):
            yield from _marks(part, (*inside, value))


def _is_users_code(value: Any) -> bool:
    return callable(value) and not isinstance(value, Transform)


def _unknown(what: str, inside: tuple[Any, ...]) -> UnknownInput:
    users = [each.__name__ for each in inside if isinstance(each, FunctionType)]
    return UnknownInput(f"{what}, which {users[0]} uses," if users else what)


def _parts(value: Any) -> list[Any] | None:
    """What `value` consists of, if that can be known."""
    if isinstance(value, Transform):
        return [value._cache_key_parts()]
    if type(value) in (dict, Counter, OrderedDict, Schema, TensorTable):
        return list(value.items())
    if type(value) is np.ndarray:
        return list(np.atleast_1d(value))
    if type(value) is list or isinstance(value, tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, PurePath):
        return [str(value), UnknownInput(f"the file {value}")]
    if isinstance(value, Ragged):
        return [value.values, value.offsets]
    if isinstance(value, Field):
        # Keys from before there were class names stay as they are.
        return [{k: v for k, v in vars(value).items() if k != "class_names" or v}]
    if isinstance(value, Pattern):
        return [value.pattern, value.flags]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts, value.co_exceptiontable]
    if name := pure_library_name(value):
        return [name]
    return _reach_of(value) if isinstance(value, FunctionType) else None


def _further_parts(value: Any) -> Iterator[Any]:
    """What code can tell apart in values whose contents are the same. Most have nothing here."""
    if isinstance(value, CodeType):
        arguments = inspect.getargs(value)
        # Bytecode numbers the arguments, and a caller may pass them by name.
        if len(arguments.args) > 1 or arguments.varargs or arguments.varkw:
            yield repr(arguments)
    elif isinstance(value, tuple) and not isinstance(value, UnknownInput):
        yield from getattr(value, "_fields", ())
    elif isinstance(value, Enum | Counter | OrderedDict | partial):
        yield from (item for item in vars(value).items() if not is_special_name(item[0]))
        if isinstance(value, Enum) and type(value.value) not in _SCALARS:
            yield value.value  # its repr may leave some of it out


def _reach_of(function: FunctionType) -> list[Any]:
    cells = list(map(_contents, function.__closure__ or ()))
    reach = [function.__code__, function.__defaults__, function.__kwdefaults__, cells]
    reach.append(vars(function))
    instructions = list(_instructions(function.__code__))
    for index, instruction in enumerate(instructions):
        name = instruction.argval
        if instruction.opname in _GLOBAL_LOADS:
            reach.append(function.__globals__.get(name, getattr(builtins, name, None)))
        elif instruction.opname == "IMPORT_NAME":
            is_relative = instructions[index - 2].argval != 0  # the number of leading dots
            if is_relative or not is_pure_name(name):
                reach.append(_unknown("." * is_relative + name, (function,)))
        elif instruction.opname in _LOOK_UPS and name in IMPURE_NAMES:
            reach.append(_unknown(name, (function,)))
    return reach


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UnknownInput("a variable that has no value yet")


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
