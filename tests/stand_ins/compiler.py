"""This module compiles C++ source and loads it as a shared library."""

import ctypes
import subprocess
import tempfile
from pathlib import Path


def compile_library(source):
    """Compile and load a library. Its functions hold the GIL while they run."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "library.so")
        subprocess.run(
            ["c++", "-std=c++17", "-O2", "-shared", "-fPIC", "-xc++", "-", "-o", library],
            input=source,
            text=True,
            check=True,
        )
        return ctypes.PyDLL(str(library))
