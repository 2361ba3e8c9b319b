"""The stand-ins for cuDF against the real packages, and the kernels against the real compiler.

Our GPU code runs against the stand-ins, so if each of their names and parameters is real, so is
each of our calls. `ci/cuda` fetches the packages, which need no GPU, and runs this.
"""

import ast
import ctypes
import inspect
import os
import re
from pathlib import Path

import pytest

from gpuloader._table import floats
from tests.helpers import ROOT
from tests.stand_ins import cudf, pylibcudf, rmm

KERNELS = (ROOT / "gpuloader" / "_devices" / "cuda" / "kernels.cu").read_bytes()


@pytest.fixture
def packages():
    if "GPULOADER_CUDA_PACKAGES" not in os.environ:
        pytest.skip("run ci/cuda")
    return Path(os.environ["GPULOADER_CUDA_PACKAGES"])


def surface(scope, module):
    """Each public name, with its parameters if it is a function."""
    for name, member in vars(scope).items():
        member = getattr(member, "__func__", member)
        is_ours = getattr(member, "__module__", None) == module.__name__
        if name.startswith("_") and name != "__init__":
            continue
        if inspect.isclass(member) and is_ours:
            yield [name], None
            if not hasattr(member, "__members__"):
                yield from (([name, *path], each) for path, each in surface(member, module))
            else:
                yield from (([name, value], None) for value in member.__members__)
        elif inspect.isfunction(member) and is_ours:
            # Those that take `*args` are for the stand-ins' own use.
            if not inspect.getfullargspec(member).varargs or name != "__init__":
                yield [name], ast.parse(f"def f{plain_signature(member)}: pass").body[0].args
        elif isinstance(member, property):
            yield [name], None


def plain_signature(function):
    return re.sub(r"<class '(\w+)'>", r"\1", str(inspect.signature(function)))


def assert_compatible(path, ours, real):
    """Any call that `ours` accepts must bind to `real` in the same way."""

    def positional(arguments):
        return [
            a.arg for a in (*arguments.posonlyargs, *arguments.args) if a.arg not in ("self", "cls")
        ]

    mine, theirs = positional(ours), positional(real)
    for index, name in enumerate(mine):
        assert index < len(theirs) and name == theirs[index], (path, mine, theirs)
    assert len(mine) - len(ours.defaults) >= len(theirs) - len(real.defaults), (path, theirs)
    keywords = {*theirs, *(a.arg for a in real.kwonlyargs)}
    assert {a.arg for a in ours.kwonlyargs} <= keywords, (path, keywords)


def definitions(*files):
    found = {}
    for file in files:
        text = re.sub(r"(def \w+)\[.*?\]\(", r"\1(", file.read_text())  # newer than Python 3.11
        text = re.sub(r"(?m)^type (\w+)", r"\1", text)
        found = {**members(ast.parse(text)), **found}
    return found


def members(node):
    found = {}
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef):
            is_setter = any(getattr(d, "attr", "") == "setter" for d in child.decorator_list)
            found[child.name] = found[child.name] if is_setter else child
        elif isinstance(child, ast.AnnAssign | ast.Assign):
            target = getattr(child, "target", None) or child.targets[0]
            found[getattr(target, "id", None)] = child
    return found


def test_pylibcudf(packages):
    root = packages / "pylibcudf"
    top = definitions(*(root / f"{name}.pyi" for name in ("column", "table", "types")))
    top["io"] = {
        **definitions(root / "io/types.pyi", root / "io/parquet_metadata.pyi"),
        "parquet": definitions(root / "io/parquet.pyi"),
    }
    top |= {name: definitions(root / f"{name}.pyi") for name in ("unary", "copying", "concatenate")}
    compared = 0
    for path, arguments in surface(pylibcudf, pylibcudf):
        real = top
        for name in path:
            real = (real if isinstance(real, dict) else members(real))[name]
        if arguments:
            assert_compatible(path, arguments, real.args)
            compared += 1
    assert compared > 25
    assert {"ptr", "size"} <= set(members(definitions(root / "span.py")["Span"]))
    for package, names in [
        (root, "TypeId io unary copying concatenate"),
        (root / "io", "FileMetaData SourceInfo parquet"),
    ]:
        assert all(f'"{name}"' in (package / "__init__.py").read_text() for name in names.split())


def test_cudf_promises_the_order_of_row_groups(packages):
    text = " ".join((packages / "pylibcudf/io/parquet.pyx").read_text().split())
    assert "Rows are emitted in input-source order" in text
    assert "row groups are read in the order provided; indices are not sorted" in text


def test_rmm(packages):
    root = packages / "rmm"
    if not root.exists():
        pytest.skip("rmm-cu13 is not among the packages")
    source = root / "pylibrmm/memory_resource/_memory_resource"
    top, exported = definitions(source.with_suffix(".pyi")), (root / "mr/__init__.py").read_text()
    compared = 0
    for (name, *inner), arguments in surface(rmm.mr, rmm):
        assert f'"{name}"' in exported
        real = members(top[name])[inner[0]] if inner else top[name]
        if arguments:
            assert_compatible([name, *inner], arguments, real.args)
            compared += 1
    assert compared == 3
    assert "defaultdict(CudaMemoryResource)" in source.with_suffix(".pyx").read_text()


def test_cudf_and_dask_cudf(packages):
    files = ["dataframe", "series", "single_column_frame", "indexed_frame"]
    classes = definitions(*(packages / "cudf" / "core" / f"{name}.py" for name in files))
    bases = {"DataFrame": ["IndexedFrame"], "Series": ["SingleColumnFrame", "IndexedFrame"]}
    compared = 0
    for (owner, *names), arguments in surface(cudf, cudf):
        real = {}
        for name in reversed([owner, *bases[owner]]):
            real |= members(classes[name])
        assert set(names) <= set(real)
        if arguments:
            assert_compatible(names, arguments, real[names[0]].args)
            compared += 1
    assert compared >= 6

    # We call only what dask-cudf inherits from dask, and that runs for real in `test_dask.py`.
    collection = packages / "dask_cudf" / "_expr" / "collection.py"
    frame = definitions(collection)["DataFrame"]
    assert frame.bases[0].id == "DXDataFrame"
    assert not {"to_delayed", "columns", "_meta", "__getitem__"} & set(members(frame))


def test_a_wrong_signature_would_be_noticed():
    def arguments(text):
        return ast.parse(f"def f({text}): pass").body[0].args

    assert_compatible([], arguments("a, b=1"), arguments("a, b=1, c=2"))
    for ours in ("b, a", "a=1", "a, c=2", "a, *, d=1"):
        with pytest.raises(AssertionError):
            assert_compatible([], arguments(ours), arguments("a, b=1, c=2"))


@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 100])
@pytest.mark.parametrize("source", [KERNELS, floats.KERNEL_SOURCE.encode()], ids=["main", "floats"])
def test_kernels_compile_with_nvrtc(packages, architecture, source):
    (builtins,) = packages.glob("nvidia/*/lib/libnvrtc-builtins.so.*")
    ctypes.CDLL(str(builtins))
    nvrtc = ctypes.CDLL(str(next(builtins.parent.glob("libnvrtc.so.*"))))
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    assert not nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None)
    options = (ctypes.c_char_p * 1)(f"-arch=sm_{architecture}".encode())
    status = nvrtc.nvrtcCompileProgram(program, 1, options)

    def fetch(what):
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    assert (status, fetch("ProgramLog")) == (0, b"\0")
    code = fetch("CUBIN")
    assert all(name in code for name in re.findall(rb"(?m)^KERNEL (\w+)", source))
