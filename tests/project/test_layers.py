"""Imports point one way, and nothing under `gpuloader/` imports a framework."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from tests.helpers import ROOT

# Each may import only those before it.
LAYERS = """
    _base _plan _kernels _table _devices _sources _dataset _loader _transforms formats transforms
    __init__ _cli __main__
""".split()  # noqa: SIM905
INNER_LAYERS = {
    "_dataset": "steps readers cache indexing opening caching dataset",
    "_loader": """block bucketing keyed bundling layout delivery transforming builder heavy
        piece_tasks block_tasks scheduler placement ranks rank_warnings mixing partitioning planner
        cudf_rule launch route cursor feed mapping resumable base plain adapter""",
}
FRAMEWORKS = {"jax", "keras", "tensorflow", "torch"}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_one_way():
    wrong = []
    for path in (ROOT / "gpuloader").rglob("*.py"):
        own = LAYERS.index(path.relative_to(ROOT).parts[1].removesuffix(".py"))
        for package, name, *_ in ([*each, "__init__"] for each in imports_of(path)):
            layer = LAYERS.index(name if name in LAYERS else "__init__")
            if package in FRAMEWORKS or (package == "gpuloader" and layer > own):
                wrong.append(f"{path.relative_to(ROOT)} imports {package}.{name}")
    assert not wrong


def modules():
    """Each module's path, by its name as it is imported."""
    paths = [*(ROOT / "gpuloader").rglob("*.py"), *(ROOT / "frameworks").rglob("*.py")]
    parts = {path: path.relative_to(ROOT).with_suffix("").parts[1:] for path in paths}
    return {".".join(["gpuloader", *parts[path]]).removesuffix(".__init__"): path for path in paths}


def test_there_is_no_import_circle():
    """Imports inside functions and for type checking count too."""
    known, graph = modules(), {}
    for module, path in known.items():
        package = module if path.name == "__init__.py" else module.rpartition(".")[0]
        graph[module] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), package)
                names = (f"{source}.{alias.name}" for alias in node.names)
                graph[module] |= {name if name in known else source for name in names}
            elif isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
        graph[module] &= known.keys() - {module}
    assert len(list(TopologicalSorter(graph).static_order())) == len(known)


def test_no_two_internal_classes_share_a_name():
    names = Counter(
        node.name.lstrip("_")
        for path in modules().values()
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef)
    )
    # Each framework has its public Loader, and the Merlin layer has Merlin's names.
    assert {name for name in names if names[name] > 1} == {"Dataset", "Loader", "Schema"}


def test_imports_point_one_way_within_packages():
    for package, names in INNER_LAYERS.items():
        order, folder = names.split(), ROOT / "gpuloader" / package
        for path in set(folder.rglob("*.py")) - {folder / "__init__.py"}:
            own = path.relative_to(folder).parts[0].removesuffix(".py")
            inner = {each[2] for each in imports_of(path) if each[:2] == ["gpuloader", package]}
            assert inner <= set(order[: order.index(own) + 1]), path
