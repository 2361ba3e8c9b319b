"""These tests compare the stand-ins for cuDF with the real packages, and compile the kernels.

Our GPU code runs against the stand-ins, so if each of their names and parameters is real, so is
each of our calls. `ci/cuda` fetches the packages, which need no GPU, and runs this.
"""

import ast
import ctypes
import enum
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
    """Return the folder that holds the real packages."""
    if "GPULOADER_CUDA_PACKAGES" not in os.environ:
        pytest.skip("run ci/cuda")
    return Path(os.environ["GPULOADER_CUDA_PACKAGES"])


def public_names(scope, module):
    """Yield (path, parameters) for each public name that `module` defines in `scope`, at any depth.

    A path is a list such as `["Column", "size"]`. Only a function has parameters.
    """
    for name, member in vars(scope).items():
        if name.startswith("_") and name != "__init__":
            continue
        member = getattr(member, "__func__", member)  # unwraps a static method or a class method
        is_ours = getattr(member, "__module__", None) == module.__name__
        if inspect.isclass(member) and is_ours:
            yield [name], None
            if issubclass(member, enum.Enum):
                for value_name in member.__members__:
                    yield [name, value_name], None
            else:
                for path, parameters in public_names(member, module):
                    yield [name, *path], parameters
        elif inspect.isfunction(member) and is_ours:
            # A constructor that takes `*args` is for the stand-ins' own use.
            is_internal = name == "__init__" and inspect.getfullargspec(member).varargs
            if not is_internal:
                yield [name], parameters_of(member)
        elif isinstance(member, property):
            yield [name], None


def parse_signature(signature):
    """Return the `ast.arguments` of a signature such as "(a, b=1)"."""
    (function,) = ast.parse(f"def f{signature}: pass").body
    return function.args


def parameters_of(function):
    signature = str(inspect.signature(function))
    # A default that is a class prints as "<class 'int'>", which cannot be parsed.
    return parse_signature(re.sub(r"<class '(\w+)'>", r"\1", signature))


def positional_names(parameters):
    names = [parameter.arg for parameter in (*parameters.posonlyargs, *parameters.args)]
    return [name for name in names if name not in ("self", "cls")]


def keyword_only_names(parameters):
    return {parameter.arg for parameter in parameters.kwonlyargs}


def assert_compatible(path, ours, real):
    """Assert that any call that the parameters `ours` accept binds to `real` in the same way."""
    our_names = positional_names(ours)
    real_names = positional_names(real)
    assert our_names == real_names[: len(our_names)], path

    our_required_count = len(our_names) - len(ours.defaults)
    real_required_count = len(real_names) - len(real.defaults)
    assert our_required_count >= real_required_count, (path, real_names)

    real_keywords = set(real_names) | keyword_only_names(real)
    assert keyword_only_names(ours) <= real_keywords, (path, real_keywords)


def definitions(*files):
    """Return the top-level definitions of source files by name. An earlier file takes priority."""
    found = {}
    for file in files:
        # Python 3.11 cannot parse type parameters or `type` statements.
        text = re.sub(r"(def \w+)\[.*?\]\(", r"\1(", file.read_text())
        text = re.sub(r"(?m)^type (\w+)", r"\1", text)
        found = {**members(ast.parse(text)), **found}
    return found


def members(node):
    """Return the classes, functions and variables of a module's or a class's node, by name."""
    found = {}
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef):
            if not is_property_setter(child):
                found[child.name] = child
        elif isinstance(child, ast.AnnAssign | ast.Assign):
            target = child.target if isinstance(child, ast.AnnAssign) else child.targets[0]
            if isinstance(target, ast.Name):
                found[target.id] = child
    return found


def is_property_setter(node):
    return any(getattr(decorator, "attr", "") == "setter" for decorator in node.decorator_list)


def look_up(namespace, path):
    """Follow a list of names through nested dicts and classes. A missing name is a `KeyError`."""
    found = namespace
    for name in path:
        children = found if isinstance(found, dict) else members(found)
        found = children[name]
    return found


def compare_with_real(stand_in, namespace):
    """Check a stand-in's names and parameters against the real ones, and count its functions."""
    functions_compared = 0
    for path, parameters in public_names(stand_in, stand_in):
        real = look_up(namespace, path)
        if parameters:
            assert_compatible(path, parameters, real.args)
            functions_compared += 1
    return functions_compared


def test_the_stand_in_for_pylibcudf_has_real_names_and_parameters(packages):
    root = packages / "pylibcudf"
    namespace = definitions(root / "column.pyi", root / "table.pyi", root / "types.pyi")
    namespace["io"] = definitions(root / "io/types.pyi", root / "io/parquet_metadata.pyi")
    namespace["io"]["parquet"] = definitions(root / "io/parquet.pyi")
    for name in ("unary", "copying", "concatenate"):
        namespace[name] = definitions(root / f"{name}.pyi")

    functions_compared = compare_with_real(pylibcudf, namespace)
    assert functions_compared > 25

    span = definitions(root / "span.py")["Span"]  # the type that `Column.data` returns
    assert {"ptr", "size"} <= set(members(span))
    exports = {
        root: ["TypeId", "io", "unary", "copying", "concatenate"],
        root / "io": ["FileMetaData", "SourceInfo", "parquet"],
    }
    for package, names in exports.items():
        init_source = (package / "__init__.py").read_text()
        for name in names:
            assert f'"{name}"' in init_source


def test_cudf_promises_the_order_of_row_groups(packages):
    text = " ".join((packages / "pylibcudf/io/parquet.pyx").read_text().split())
    assert "Rows are emitted in input-source order" in text
    assert "row groups are read in the order provided; indices are not sorted" in text


def test_the_stand_in_for_rmm_has_real_names_and_parameters(packages):
    root = packages / "rmm"
    if not root.exists():
        pytest.skip("rmm-cu13 is not among the packages")
    source = root / "pylibrmm/memory_resource/_memory_resource"
    namespace = definitions(source.with_suffix(".pyi"))
    init_source = (root / "mr/__init__.py").read_text()
    functions_compared = 0
    for path, parameters in public_names(rmm.mr, rmm):
        assert f'"{path[0]}"' in init_source
        real = look_up(namespace, path)
        if parameters:
            assert_compatible(path, parameters, real.args)
            functions_compared += 1
    assert functions_compared == 3
    assert "defaultdict(CudaMemoryResource)" in source.with_suffix(".pyx").read_text()


def test_the_stand_ins_for_cudf_and_dask_cudf_have_real_names_and_parameters(packages):
    files = ["dataframe", "series", "single_column_frame", "indexed_frame"]
    classes = definitions(*(packages / "cudf" / "core" / f"{name}.py" for name in files))
    bases = {"DataFrame": ["IndexedFrame"], "Series": ["SingleColumnFrame", "IndexedFrame"]}
    namespace = {}
    for class_name, base_names in bases.items():
        namespace[class_name] = {}
        for name in reversed([class_name, *base_names]):  # so that a subclass overrides its bases
            namespace[class_name] |= members(classes[name])

    functions_compared = compare_with_real(cudf, namespace)
    assert functions_compared >= 6

    # We call only what dask-cudf inherits from dask, and that runs for real in `test_dask.py`.
    collection = packages / "dask_cudf" / "_expr" / "collection.py"
    frame = definitions(collection)["DataFrame"]
    assert frame.bases[0].id == "DXDataFrame"
    assert not {"to_delayed", "columns", "_meta", "__getitem__"} & set(members(frame))


def test_a_wrong_signature_would_be_noticed():
    real = parse_signature("(a, b=1, c=2)")
    assert_compatible([], parse_signature("(a, b=1)"), real)
    for wrong in ("(b, a)", "(a=1)", "(a, c=2)", "(a, *, d=1)"):
        with pytest.raises(AssertionError):
            assert_compatible([], parse_signature(wrong), real)


@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90, 100])
@pytest.mark.parametrize("source", [KERNELS, floats.KERNEL_SOURCE.encode()], ids=["main", "floats"])
def test_kernels_compile_with_nvrtc(packages, architecture, source):
    (builtins,) = packages.glob("nvidia/*/lib/libnvrtc-builtins.so.*")
    ctypes.CDLL(str(builtins))  # NVRTC would not find it by itself
    nvrtc = ctypes.CDLL(str(next(builtins.parent.glob("libnvrtc.so.*"))))
    program = ctypes.c_void_p()
    status = nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None)
    assert status == 0
    options = (ctypes.c_char_p * 1)(f"-arch=sm_{architecture}".encode())
    status = nvrtc.nvrtcCompileProgram(program, 1, options)

    def fetch(output_name):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{output_name}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{output_name}")(program, buffer)
        return buffer.raw

    assert fetch("ProgramLog") == b"\0"  # no errors and no warnings
    assert status == 0
    binary = fetch("CUBIN")
    for kernel_name in re.findall(rb"(?m)^KERNEL (\w+)", source):
        assert kernel_name in binary
