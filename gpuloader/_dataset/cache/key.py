"""A cache's key: a hash of everything that its rows depend on.

Each value is flattened into **tokens**, which are hashed in order. Any change to them makes users'
caches unreachable.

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
from itertools import chain
from pathlib import PurePath
from re import Pattern
from types import CellType, CodeType, FunctionType
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpuloader._dataset.cache.manifest import KEY_LENGTH
from gpuloader._dataset.cache.opaque import (
    IMPURE_NAMES,
    ClockDetector,
    is_pure_name,
    is_special_name,
    may_hide_something,
    pure_library_name,
)
from gpuloader._dataset.readers.digests import UnknownInput
from gpuloader._dataset.steps import Transform
from gpuloader._sources.pieces import to_ipc_buffer
from gpuloader._table import Field, Ragged, Schema, TensorTable

_Token: TypeAlias = "str | bytes | pa.Buffer | NDArray[np.uint8] | UnknownInput"

_GLOBAL_LOAD_OPCODES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_ATTRIBUTE_LOAD_OPCODES = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
_SCALARS = (type(None), bool, int, float, complex, str)
_HASHED_BY_REPR = (*_SCALARS, range, slice, type(...), Enum, np.dtype, np.generic, pa.DataType)
_ARROW_DATA = (pa.Array, pa.ChunkedArray, pa.Table)
_CONTAINERS = (bytes, tuple, set, frozenset, np.ndarray, partial, Field, Ragged, Transform)
# An instance of a subclass of these is hashed as if it were one of them.
_HASHED_AS_BASE = (*_HASHED_BY_REPR, *_ARROW_DATA, *_CONTAINERS)


def cache_key(key_parts: Iterable[object], version: str | None) -> str:
    """Hash `key_parts` and the user's `version`, which is required if any input is unknown."""
    import xxhash

    if not isinstance(version, str | None):
        raise TypeError(f"version must be a string, not {version!r}")
    hasher = xxhash.xxh3_128(repr(version).encode())
    for token in chain.from_iterable(map(_top_level_tokens, key_parts)):
        if not isinstance(token, UnknownInput):
            data: Any = token.encode(errors="surrogatepass") if isinstance(token, str) else token
            hasher.update(data)
            hasher.update(b"\0")
        elif version is None:
            raise ValueError(
                f"a cache cannot tell when {token.description} changes; pass version='1', and "
                "another string whenever it does"
            )
    return hasher.hexdigest()[:KEY_LENGTH]


def _top_level_tokens(value: object) -> Iterator[_Token]:
    """Yield the tokens of one key part, and an `UnknownInput` if it may read the clock."""
    if not _is_users_code(value):
        yield from _tokens(value, ())
        return
    clock = ClockDetector()
    for token in _tokens(value, ()):
        if isinstance(token, str):
            clock.scan(token)
        yield token
    if clock.clock_word:
        function = getattr(value, "func", value)  # beneath any `partial`
        yield _unknown_input(f"the time {clock.clock_word!r}", (function,))


def _tokens(value: Any, ancestors: tuple[object, ...]) -> Iterator[_Token]:
    """Yield a value's tokens. `ancestors` are the values that it lies within, outermost first."""
    if any(value is ancestor for ancestor in ancestors):
        yield "itself"
        return
    # Our own code calls no method that a subclass adds to an argument, but a user's code may.
    is_in_users_code = bool(ancestors) and _is_users_code(ancestors[0])
    may_be_called = callable(value) or is_in_users_code
    if may_be_called and isinstance(value, _HASHED_AS_BASE) and may_hide_something(type(value)):
        yield _unknown_input(f"a {type(value).__name__}", ancestors)
    yield from _content_tokens(value, ancestors)
    if may_be_called:
        for detail in _visible_details(value):
            yield from _tokens(detail, (*ancestors, value))


def _content_tokens(value: Any, ancestors: tuple[object, ...]) -> Iterator[_Token]:
    if isinstance(value, UnknownInput | bytes | pa.Buffer):
        yield value
    elif isinstance(value, _HASHED_BY_REPR):
        yield repr(value)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield repr((value.dtype, value.shape))
        yield np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    elif isinstance(value, _ARROW_DATA):
        yield to_ipc_buffer(value if isinstance(value, pa.Table) else pa.table({"": value}))
    elif (children := _children(value)) is not None:
        yield f"{_type_name(value)} of {len(children)}"
        for child in children:
            yield from _tokens(child, (*ancestors, value))
    else:
        name = getattr(value, "__name__", f"a {type(value).__name__}")
        yield _unknown_input(name, ancestors)


def _type_name(value: object) -> str:
    if isinstance(value, Transform) and value._name_in_cache_key is not None:
        return value._name_in_cache_key
    return type(value).__name__


def _is_users_code(value: object) -> bool:
    return callable(value) and not isinstance(value, Transform)


def _unknown_input(description: str, ancestors: tuple[object, ...]) -> UnknownInput:
    """Mark something that cannot be hashed, naming the outermost function that uses it."""
    for ancestor in ancestors:
        if isinstance(ancestor, FunctionType):
            return UnknownInput(f"{description}, which {ancestor.__name__} uses,")
    return UnknownInput(description)


def _children(value: Any) -> list[Any] | None:
    """Return what `value` consists of, or None if that cannot be known."""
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
        attributes = dict(vars(value))
        if not value.class_names:  # left out, so that existing caches keep their keys
            attributes.pop("class_names", None)
        return [attributes]
    if isinstance(value, Pattern):
        return [value.pattern, value.flags]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts, value.co_exceptiontable]
    if name := pure_library_name(value):
        return [name]
    if isinstance(value, FunctionType):
        return _function_dependencies(value)
    return None


def _visible_details(value: object) -> Iterator[object]:
    """Yield what code could tell apart in values with equal contents. Most values have nothing."""
    if isinstance(value, CodeType):
        arguments = inspect.getargs(value)
        # Bytecode numbers the arguments, and a caller may pass them by name.
        if len(arguments.args) > 1 or arguments.varargs or arguments.varkw:
            yield repr(arguments)
    elif isinstance(value, tuple) and not isinstance(value, UnknownInput):
        yield from getattr(value, "_fields", ())
    elif isinstance(value, Enum | Counter | OrderedDict | partial):
        for name, attribute in vars(value).items():
            if not is_special_name(name):
                yield name, attribute
        if isinstance(value, Enum) and type(value.value) not in _SCALARS:
            yield value.value  # its repr may leave some of it out


def _function_dependencies(function: FunctionType) -> list[Any]:
    """List a function's code, defaults, closure and attributes, and the globals that it loads.

    An import or an attribute that may be impure is listed as an `UnknownInput`.
    """
    closure = [_cell_contents(cell) for cell in function.__closure__ or ()]
    dependencies = [
        function.__code__,
        function.__defaults__,
        function.__kwdefaults__,
        closure,
        vars(function),
    ]
    instructions = list(_instructions(function.__code__))
    for index, instruction in enumerate(instructions):
        name = instruction.argval
        if instruction.opname in _GLOBAL_LOAD_OPCODES:
            dependencies.append(function.__globals__.get(name, getattr(builtins, name, None)))
        elif instruction.opname == "IMPORT_NAME":
            # The two instructions before it load the number of leading dots, and then the names.
            is_relative = instructions[index - 2].argval != 0
            if is_relative:
                dependencies.append(_unknown_input(f".{name}", (function,)))
            elif not is_pure_name(name):
                dependencies.append(_unknown_input(name, (function,)))
        elif instruction.opname in _ATTRIBUTE_LOAD_OPCODES and name in IMPURE_NAMES:
            dependencies.append(_unknown_input(name, (function,)))
    return dependencies


def _cell_contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return UnknownInput("a variable that has no value yet")


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of this code, and then of all the code that is nested in it."""
    for instruction in dis.get_instructions(code):
        if instruction.opname != "EXTENDED_ARG":
            yield instruction
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
