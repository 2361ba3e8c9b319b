"""This module replaces a Cython module's functions with Python ones, for Cython callers too.

Cython modules find each other's functions in `__pyx_capi__`, once, when they are imported. Each
entry that we replace is a C function that calls ours. A ctypes callback could not raise.
"""

import ctypes
import re

from tests.stand_ins.compiler import compile_library

_PRELUDE = """
#include <stddef.h>
#include <stdint.h>
extern "C" {
void* PyObject_CallFunction(void*, const char*, ...);
long long PyLong_AsLongLong(void*);
void Py_DecRef(void*);
}
static long long to_integer(void* object, long long failure) {
  if (!object) return failure;
  long long value = PyLong_AsLongLong(object);
  Py_DecRef(object);
  return value;
}
"""
# For each result type, the value that makes Cython look for an exception.
_FAILURE_VALUES = {"int": -1, "intptr_t": 0}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


def replace(module, functions):
    """Put `functions`, a dict by name, in the place of the module's own."""
    # A capsule's name is the function's C signature.
    signature_addresses = {name: _capsule_name(module.__pyx_capi__[name]) for name in functions}
    sources = [
        _forwarder_source(name, ctypes.string_at(address).decode())
        for name, address in signature_addresses.items()
    ]
    library = compile_library("\n".join([_PRELUDE, *sources]))
    for name, function in functions.items():
        target = ctypes.py_object(function)
        ctypes.pythonapi.Py_IncRef(target)  # CuPy may call it while Python shuts down
        ctypes.py_object.in_dll(library, f"target_{name}").value = function
        forwarder = getattr(library, f"forward_{name}")
        module.__pyx_capi__[name] = _new_capsule(forwarder, signature_addresses[name], None)
        setattr(module, name, function)


def _forwarder_source(name, signature):
    """Return the source of a C function that passes its arguments on to `target_<name>`."""
    result_type, parameter_list = re.fullmatch(r"(.+?) ?\((.*)\)", signature).groups()
    # Cython's own parameters come last, so they can be left unread.
    c_types = [
        c_type
        for c_type in parameter_list.split(", ")
        if c_type != "void" and "__pyx" not in c_type
    ]
    parameters = ", ".join(f"{c_type} a{index}" for index, c_type in enumerate(c_types))
    arguments = "".join(f", (long long)a{index}" for index in range(len(c_types)))
    format_codes = "L" * len(c_types)  # each is passed as a long long
    call = f'PyObject_CallFunction(target_{name}, "({format_codes})"{arguments})'
    if result_type.endswith("*"):
        result_type = "void*"
    else:
        call = f"to_integer({call}, {_FAILURE_VALUES[result_type]})"
    return f"""
        void* target_{name};
        extern "C" {result_type} forward_{name}({parameters}) {{ return {call}; }}
    """
