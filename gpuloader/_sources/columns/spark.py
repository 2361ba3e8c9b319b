"""Finding Spark ML vectors in a schema.

They are recognised by their fields, since copies of the files lose Spark's metadata.
A dense vector has only `values`. A sparse one has its `size`, and the `indices` of its `values`.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping

import pyarrow as pa

from gpuloader._sources.columns.drift import LeafVariants
from gpuloader._table import Leaf, Path

VECTOR_FIELDS = ("type", "size", "indices", "values")
SPARSE, DENSE = 0, 1  # what `type` holds


def find_vectors(found: Mapping[Path, LeafVariants]) -> list[Path]:
    """Return the paths of the structs around these leaves that are vectors."""
    candidates = (path[:-1] for path in found if path[-1] == "indices" and len(path) > 1)
    return [path for path in candidates if _is_vector(path, found)]


def _is_vector(path: Path, found: Mapping[Path, LeafVariants]) -> bool:
    """Tell whether a struct has exactly a vector's fields, with their types, in every file."""
    inner_paths = {leaf[len(path) :] for leaf in found if leaf[: len(path)] == path}
    if inner_paths != {(name,) for name in VECTOR_FIELDS}:
        return False
    depth = _count_lists_around(path, found)

    def has_expected_type(leaf: Leaf) -> bool:
        name = leaf.path[-1]
        is_number = pa.types.is_integer(leaf.type) or (
            name != "type" and pa.types.is_floating(leaf.type)  # pandas makes floats of sizes
        )
        expected_depth = depth + 1 if name in ("indices", "values") else depth
        return leaf.is_untyped or (is_number and len(leaf.levels) == expected_depth)

    return all(has_expected_type(leaf) for name in VECTOR_FIELDS for leaf in found[*path, name])


def _count_lists_around(vector: Path, found: Mapping[Path, LeafVariants]) -> int:
    return max(len(leaf.levels) for leaf in found[*vector, "type"])


def with_vectors_as_leaves(
    found: Mapping[Path, LeafVariants], vectors: list[Path]
) -> dict[Path, LeafVariants]:
    """Return `found` with each vector's fields replaced by one leaf, of the type of its values."""
    leaves = {}
    for path, variants in found.items():
        struct = path[:-1]
        if struct not in vectors:
            leaves[path] = variants
        elif path[-1] == "values":
            levels = (None,) * _count_lists_around(struct, found)
            leaves[struct] = {
                Leaf(struct, levels, leaf.type): place for leaf, place in variants.items()
            }
    return leaves


def warn_of_vectors(vectors: Iterable[Path], place: str) -> None:
    """Warn that the `values` of these vectors, if there are any, are not the feature matrix."""
    if names := [".".join(path) for path in vectors]:
        warnings.warn(
            f"{place} has Spark ML vectors in {', '.join(map(repr, names))}. A sparse row's "
            f"{names[0] + '.values'!r} lacks its zeros, so that column is not the feature matrix; "
            f"to get the matrix, pass dense={names!r}",
            stacklevel=2,
        )
