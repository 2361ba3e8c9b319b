"""The decorators that turn Python functions into machine code.

A **kernel** is called from Python, and runs without the GIL. Its annotations give its one
signature, so it can be compiled ahead. A **subroutine** is called only from compiled code.
Neither can allocate: Python owns all memory, and passes arrays or addresses.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, get_type_hints

import llvmlite
import numba
from numba.core import serialize
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from gpuloader._kernels.store import file_name, load, save

_OPTIONS = {"nopython": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_NOTICE = (
    "gpuloader: compiling kernels, which can take half a minute; "
    "`gpuloader compile` does it ahead of time"
)


class Kernel:
    """It is loaded from disk, or else compiled, when it is first called.

    Attributes:
        is_stored: Whether the next process will find it on disk.
    """

    announces = True

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = function.__name__
        self.is_stored = False
        self._function = function
        self._dispatcher: Any = None

    def __call__(self, *arguments: Any) -> Any:
        if self._dispatcher is None:
            self.prepare()
        return self._dispatcher(*arguments)

    def prepare(self) -> None:
        with global_compiler_lock:
            if self._dispatcher is not None:
                return
            dispatcher = CPUDispatcher(self._function, targetoptions={**_OPTIONS, "nogil": True})
            processor = dispatcher.targetctx.codegen().magic_tuple()
            target = sys.version_info[:2], numba.__version__, llvmlite.__version__, processor
            name = file_name(self._function.__module__, self.name, target)
            self.is_stored = _load_into(dispatcher, name) or bool(self._compile(dispatcher, name))
            dispatcher.disable_compile()
            self._dispatcher = dispatcher

    def _compile(self, dispatcher: Any, name: str) -> Path | None:
        if Kernel.announces:
            Kernel.announces = False
            with suppress(OSError, ValueError, AttributeError):  # a closed or absent stderr
                sys.stderr.write(_NOTICE + "\n")
                sys.stderr.flush()
        hints = get_type_hints(self._function, include_extras=True)
        signature = tuple(_numba_type(hint) for name, hint in hints.items() if name != "return")
        dispatcher.compile(signature)
        return save(name, serialize.dumps(dispatcher.overloads[signature]._reduce()))


def _load_into(dispatcher: Any, name: str) -> bool:
    for data in load(name):
        with suppress(Exception):  # unpickling can fail in any way
            dispatcher.targetctx.refresh()
            result = CompileResult._rebuild(dispatcher.targetctx, *pickle.loads(data))
            dispatcher.add_overload(result)
            return True
    return False


def _numba_type(hint: Any) -> Any:
    """From `int`, `bool`, or `Annotated[Array, dtype, dimensions]`."""
    if hint in (int, bool):
        return numba.int64 if hint is int else numba.boolean
    dtype, dimensions = hint.__metadata__
    return numba.types.Array(numba.from_dtype(dtype), dimensions, "C")


class _Subroutine(CPUDispatcher):  # type: ignore[misc]
    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        # numba would otherwise compile it anew for each constant that it is called with.
        return super().get_call_template(tuple(map(numba.types.unliteral, arguments)), keywords)


def kernel(function: Callable[..., Any]) -> Kernel:
    return Kernel(function)


def subroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    return _Subroutine(function, targetoptions={**_OPTIONS, "no_cpython_wrapper": True})
