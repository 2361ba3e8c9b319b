"""What a cache's key cannot see into: impure library calls, users' classes and the clock."""

from __future__ import annotations

import re
import sys
from enum import Enum
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

# Libraries whose functions depend on their arguments alone, except for `IMPURE_NAMES`.
_PURE_PACKAGES = {"builtins", "collections", "cupy", "functools", "gpuloader", "hashlib"}
_PURE_PACKAGES |= {"itertools", "json", "math", "numpy", "operator", "pyarrow", "re", "string"}
_PURE_PACKAGES |= {"unicodedata", "zlib"}

_RUNS_UNSEEN_CODE = {"__import__", "__builtins__", "__globals__", "eval", "exec", "getattr"}
_RUNS_UNSEEN_CODE |= {"globals", "call_tabular_function", "ctypeslib", "f2py", "substrait"}
_DIFFERS_BY_RUN = {"__hash__", "hash", "id", "input", "rand", "randn", "random"}
_DIFFERS_BY_RUN |= {"cpu_count", "environ", "getenv", "io_thread_count"}
_READS_FILES = {"Dataset", "Embeddings", "Loader", "Tokenize", "fit", "formats", "load", "mix"}
_READS_FILES |= {"DataSource", "fromfile", "fromregex", "genfromtxt", "loadtxt", "memmap", "open"}
_READS_FILES |= {"MemoryMappedFile", "OSFile", "input_stream", "memory_map", "open_json"}
_READS_FILES |= {"csv", "dataset", "feather", "flight", "fs", "ipc", "lib", "orc", "parquet"}
_READS_FILES |= {"read_json"}
IMPURE_NAMES = _RUNS_UNSEEN_CODE | _DIFFERS_BY_RUN | _READS_FILES

# Modules whose subclasses of plain types hold nothing beyond what the key reads of them.
_PLAIN_MODULES = {"builtins", "collections", "enum", "functools", "numpy", "numpy.dtypes", "re"}
_PLAIN_MODULES |= {"abc", "typing"}  # bases of our own classes
_HEAP_TYPE_FLAG = 1 << 9  # Py_TPFLAGS_HEAPTYPE, which every class defined in Python has

# NumPy reads the clock or the time zone when it is given one of these words for a date. The
# pattern matches the word's repr, as a string of Python's or NumPy's.
_CLOCK_WORD = re.compile(r"(np\.str_\()?'\s*(?P<word>now|today|local)\s*'\)?", re.IGNORECASE)
_DATES = re.compile(r"datetime|busday|\bM8\b")


def is_pure_name(name: str) -> bool:
    """Tell whether this dotted name is a library's, and depends on nothing but its arguments."""
    package, *rest = name.split(".")
    if package in sys.stdlib_module_names:
        package = package.lstrip("_")  # `_operator` is the compiled half of `operator`
    # A library may define `csv.read_csv` in `_csv`.
    public_forms = [member.lstrip("_") for member in rest]
    return package in _PURE_PACKAGES and IMPURE_NAMES.isdisjoint([*rest, *public_forms])


def pure_library_name(value: Any) -> str | None:
    """Return the dotted name of a pure module, or of one of its functions or classes; else None."""
    if isinstance(value, ModuleType):
        name = value.__name__
    elif isinstance(value, BuiltinFunctionType) and not isinstance(value.__self__, ModuleType):
        return None  # a bound method, such as a dict's `get`
    elif callable(value) and hasattr(value, "__name__") and not hasattr(value, "__func__"):
        module = "numpy" if isinstance(value, np.ufunc) else getattr(value, "__module__", None)
        name = f"{module}.{value.__name__}"
        # Only what the library itself has by that name, and not a wrapper around a user's code.
        if getattr(sys.modules.get(module or ""), value.__name__, None) is not value:
            return None
    else:
        return None
    return name if is_pure_name(name) else None


def may_hide_something(cls: type) -> bool:
    """Tell whether a subclass of a plain type may have code or state that its value does not show.

    A named tuple or an enum that only lists its fields or members has none.
    """
    custom_classes = [base for base in cls.__mro__ if not _is_plain_class(base)]
    if issubclass(cls, Enum):
        declared = set(cls.__members__)
    elif issubclass(cls, tuple) and len(custom_classes) == 1 and "_fields" in vars(cls):
        declared = {*vars(cls)["_fields"], "_fields", "_field_defaults"}
    else:
        return bool(custom_classes)
    for base in custom_classes:
        for name, member in vars(base).items():
            if name not in declared and not _is_generated(name, member):
                return True
    return False


def is_special_name(name: str) -> bool:
    """Tell whether a name is Python's own, as `__doc__` and an enum's `_value_` are."""
    return name.startswith("_") and name.endswith("_")


class ClockDetector:
    """A detector of calls such as `np.datetime64("now")` among the tokens of a function.

    The word may come from a variable or another function, so it counts wherever dates are used too.
    """

    def __init__(self) -> None:
        self._word: str | None = None
        self._uses_dates = False

    def scan(self, token: str) -> None:
        if match := _CLOCK_WORD.fullmatch(token):
            self._word = match["word"]
        elif _DATES.search(token):
            self._uses_dates = True

    @property
    def clock_word(self) -> str | None:
        """The word for the current time, if the tokens so far have one and also use dates."""
        return self._word if self._uses_dates else None


def _is_plain_class(cls: type) -> bool:
    """Tell whether a class is Python's, NumPy's, Arrow's or ours, and so hides nothing."""
    module = cls.__module__
    if module == "builtins":  # also the module of a class that `exec` defines
        return not cls.__flags__ & _HEAP_TYPE_FLAG
    package, _, _ = module.partition(".")
    return module in _PLAIN_MODULES or package in ("gpuloader", "pyarrow")


def _is_generated(name: str, member: Any) -> bool:
    """Tell whether `namedtuple` or `Enum` put this member into a class."""
    function = getattr(member, "__func__", member)
    if isinstance(function, FunctionType):
        module = function.__module__ or ""
        return module in ("collections", "enum") or module.startswith("namedtuple_")
    return is_special_name(name)
