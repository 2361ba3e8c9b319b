"""Imports point one way, and nothing under `gpuloader/` imports a framework."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.helpers import ROOT

# Each may import only those before it.
LAYERS = """
    _base _plan _kernels _table _devices _sources _dataset _loader _transforms formats transforms
    __init__ _cli __main__
""".split()  # noqa: SIM905
# The same holds for the modules of these packages.
INNER_LAYERS = {
    "_dataset": "steps readers cache indexing opening caching dataset",
    "_loader": """block bucketing keyed bundling layout delivery transforming builder heavy
        piece_tasks block_tasks scheduler placement ranks rank_warnings mixing partitioning planner
        cudf_rule launch route cursor feed mapping resumable base plain adapter""",
}
FRAMEWORKS = {"jax", "keras", "tensorflow", "torch"}


@pytest.fixture(scope="module")
def syntax_trees():
    """The syntax tree of each file of the library, by its path."""
    paths = [*(ROOT / "gpuloader").rglob("*.py"), *(ROOT / "frameworks").rglob("*.py")]
    return {path: ast.parse(path.read_text()) for path in paths}


def imports_of(tree):
    """Yield the parts of each imported name: `from a.b import c` gives `["a", "b", "c"]`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def layer_of(path, folder):
    """Return the name of the module or package, directly in `folder`, that a file belongs to."""
    return path.relative_to(folder).parts[0].removesuffix(".py")


def imported_layer(parts):
    """Return the layer that an import from `gpuloader` reaches. A public name is in `__init__`."""
    if len(parts) > 1 and parts[1] in LAYERS:
        return parts[1]
    return "__init__"


def test_imports_point_one_way(syntax_trees):
    folder = ROOT / "gpuloader"
    violations = []
    for path in folder.rglob("*.py"):
        higher_layers = LAYERS[LAYERS.index(layer_of(path, folder)) + 1 :]
        for parts in imports_of(syntax_trees[path]):
            package = parts[0]
            points_up = package == "gpuloader" and imported_layer(parts) in higher_layers
            if points_up or package in FRAMEWORKS:
                violations.append(f"{path.relative_to(ROOT)} imports {'.'.join(parts)}")
    assert not violations


def test_imports_point_one_way_within_packages(syntax_trees):
    for package, names in INNER_LAYERS.items():
        layers = names.split()
        folder = ROOT / "gpuloader" / package
        for path in set(folder.rglob("*.py")) - {folder / "__init__.py"}:
            allowed = layers[: layers.index(layer_of(path, folder)) + 1]
            for parts in imports_of(syntax_trees[path]):
                if parts[:2] == ["gpuloader", package]:
                    assert parts[2] in allowed, path


def module_name(path):
    """Return the name by which a file is imported. Those in `frameworks/` are in `gpuloader`."""
    _top_folder, *parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(["gpuloader", *parts]).removesuffix(".__init__")


def imported_modules(tree, package, our_modules):
    """Yield the module that each import needs. `package` is where relative imports start."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                submodule = f"{source}.{alias.name}"
                yield submodule if submodule in our_modules else source


def test_there_is_no_import_circle(syntax_trees):
    """Imports inside functions and for type checking count too."""
    our_modules = set(map(module_name, syntax_trees))
    graph = {}
    for path, tree in syntax_trees.items():
        module = module_name(path)
        package = module_name(path.with_name("__init__.py"))
        imported = set(imported_modules(tree, package, our_modules))
        graph[module] = (imported & our_modules) - {module}
    order = list(TopologicalSorter(graph).static_order())  # it raises an error at a circle
    assert len(order) == len(our_modules)


def test_no_two_internal_classes_share_a_name(syntax_trees):
    counts = Counter(
        node.name.lstrip("_")
        for tree in syntax_trees.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
    )
    # Each framework has its public Loader, and the Merlin layer has Merlin's names.
    assert {name for name, count in counts.items() if count > 1} == {"Dataset", "Loader", "Schema"}
