"""Reading the class names and array shapes that Hugging Face `datasets` records in a schema.

Both are read from their JSON, so the package need not be installed.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

import pyarrow as pa

from gpuloader._table import Path
from gpuloader._table.dataframes import is_instance_of
from gpuloader._table.leaves import LISTS

# The names of the classes of each label column, in the order of their labels.
ClassNames: TypeAlias = dict[Path, tuple[str, ...]]

_ARRAY_TYPE = re.compile(r"datasets\.features(\.features)?\.Array[2-5]DExtensionType")


def class_names_in(schema: pa.Schema) -> ClassNames:
    """Return the class names of each `ClassLabel` that the schema's metadata describes."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return dict(_walk_class_labels(features, ()))
    except (KeyError, TypeError, ValueError, RecursionError):
        return {}  # the rows can be loaded without them


def class_names_of(data: Any) -> ClassNames:
    """Return the class names of an object in memory, whose source will lack its metadata."""
    if is_instance_of(data, "datasets", "Dataset") or is_instance_of(
        data, "datasets", "IterableDataset"
    ):
        return dict(_walk_class_labels(data.features.to_dict(), ())) if data.features else {}
    is_arrow = isinstance(data, pa.Table | pa.RecordBatch | pa.RecordBatchReader)
    if is_arrow or is_instance_of(data, "pyarrow.dataset", "Dataset"):
        return class_names_in(data.schema)
    return {}


def _walk_class_labels(feature: Any, path: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Yield the path and the names of each `ClassLabel` within a feature's JSON."""
    if isinstance(feature, list) and feature:  # how older versions write a list
        yield from _walk_class_labels(feature[0], path)
    elif not isinstance(feature, dict):
        return
    elif not isinstance(feature.get("_type"), str):  # a struct
        for name, inner in feature.items():
            yield from _walk_class_labels(inner, (*path, name))
    elif feature["_type"] == "ClassLabel" and feature.get("names"):
        yield path, tuple(map(str, feature["names"]))
    elif "feature" in feature:  # a list
        yield from _walk_class_labels(feature["feature"], path)


def array_shape_in(schema: pa.Schema, path: Path) -> tuple[int | None, ...]:
    """Return the shape of the `Array2D` to `Array5D` at `path`, or () if none is there.

    The first axis is None if it may vary.
    """
    field = schema.field(path[0]) if path[0] in schema.names else None
    inner_names = list(path[1:])
    while field is not None:
        if shape := _array_shape(field):
            return shape
        if isinstance(field.type, LISTS):
            field = field.type.value_field
        elif isinstance(field.type, pa.StructType) and inner_names:
            name = inner_names.pop(0)
            field = next((member for member in field.type if member.name == name), None)
        else:
            break
    return ()


def _array_shape(field: pa.Field) -> tuple[int | None, ...]:
    """Return the shape that a field's extension type declares, or () if it is no such array."""
    # Arrow makes an extension type of the field's metadata once `datasets` has been imported.
    if isinstance(field.type, pa.ExtensionType):
        name = field.type.extension_name
        arguments = field.type.__arrow_ext_serialize__()
    else:
        metadata = field.metadata or {}
        name = metadata.get(b"ARROW:extension:name", b"").decode(errors="replace")
        arguments = metadata.get(b"ARROW:extension:metadata", b"")
    if not _ARRAY_TYPE.fullmatch(name):
        return ()
    try:
        shape, _dtype = json.loads(arguments)
        return tuple(size if isinstance(size, int) and size >= 0 else None for size in shape)
    except (TypeError, ValueError):
        return ()  # the shape can still be found from the rows
