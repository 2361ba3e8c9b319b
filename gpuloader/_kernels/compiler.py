"""The decorators that turn Python functions into machine code.

A **kernel** is called from Python, and runs without the GIL. Its annotations give its one
signature, so it can be compiled ahead of time. A **subroutine** is called only from compiled code.
Neither can allocate: Python owns all memory, and passes arrays or addresses.

Two habits recur in compiled code, both for speed. An index is cast to `uint64`, so that numba emits
no code to wrap a negative one. A condition that the processor cannot predict is added, multiplied
or joined with `&`, so that there is no branch.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast, get_type_hints

import llvmlite
import numba
from numba.core import serialize
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from gpuloader._kernels.store import cache_file_name, load_copies, save

_Function = TypeVar("_Function", bound=Callable[..., Any])

_OPTIONS = {"nopython": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_NOTICE = (
    "gpuloader: compiling kernels, which can take half a minute; "
    "`gpuloader compile` does it ahead of time"
)


class Kernel:
    """A compiled function that is loaded from disk, or else compiled, when it is first called.

    Attributes:
        is_stored: Whether the next process will find it on disk.
    """

    prints_notice = True  # whether the next kernel to be compiled prints a notice

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = function.__name__
        self.is_stored = False
        self._function = function
        self._dispatcher: CPUDispatcher = None

    def __call__(self, *arguments: Any) -> Any:
        if self._dispatcher is None:
            self.load_or_compile()
        return self._dispatcher(*arguments)

    def load_or_compile(self) -> None:
        with global_compiler_lock:
            if self._dispatcher is not None:
                return
            dispatcher = CPUDispatcher(self._function, targetoptions={**_OPTIONS, "nogil": True})
            processor = dispatcher.targetctx.codegen().magic_tuple()
            target = sys.version_info[:2], numba.__version__, llvmlite.__version__, processor
            file_name = cache_file_name(self._function.__module__, self.name, target)
            if _load_into(dispatcher, file_name):
                self.is_stored = True
            else:
                self.is_stored = self._compile_and_save(dispatcher, file_name)
            dispatcher.disable_compile()
            self._dispatcher = dispatcher

    def _compile_and_save(self, dispatcher: CPUDispatcher, file_name: str) -> bool:
        """Compile the kernel, and return whether it could be saved."""
        if Kernel.prints_notice:
            Kernel.prints_notice = False
            with suppress(OSError, ValueError, AttributeError):  # a closed or absent stderr
                sys.stderr.write(_NOTICE + "\n")
                sys.stderr.flush()
        hints = get_type_hints(self._function, include_extras=True)
        signature = tuple(_numba_type(hint) for name, hint in hints.items() if name != "return")
        dispatcher.compile(signature)
        return save(file_name, serialize.dumps(dispatcher.overloads[signature]._reduce()))


def _load_into(dispatcher: CPUDispatcher, file_name: str) -> bool:
    """Give the dispatcher the machine code in a cached file, and return whether there was any."""
    for data in load_copies(file_name):
        with suppress(Exception):  # unpickling can fail in any way
            dispatcher.targetctx.refresh()
            result = CompileResult._rebuild(dispatcher.targetctx, *pickle.loads(data))
            dispatcher.add_overload(result)
            return True
    return False


def _numba_type(hint: Any) -> numba.types.Type:
    """Translate `int`, `bool` or `Annotated[Array, dtype, dimensions]` into numba's type."""
    if hint is int:
        return numba.int64
    if hint is bool:
        return numba.boolean
    dtype, dimensions = hint.__metadata__
    return numba.types.Array(numba.from_dtype(dtype), dimensions, "C")


class _Subroutine(CPUDispatcher):  # type: ignore[misc]
    """A dispatcher that compiles once for each type of argument, and not for each constant."""

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        return super().get_call_template(tuple(map(numba.types.unliteral, arguments)), keywords)


def kernel(function: Callable[..., Any]) -> Kernel:
    return Kernel(function)


def subroutine(function: _Function) -> _Function:
    options = {**_OPTIONS, "no_cpython_wrapper": True}
    return cast(_Function, _Subroutine(function, targetoptions=options))
