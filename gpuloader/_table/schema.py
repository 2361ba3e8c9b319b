"""The names and types of columns, as batches have them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gpuloader._base.errors import unknown_column

TEXT = np.dtype(object)  # the dtype of strings, binary and Python values alike
_SHOWN_COLUMNS = 8


def flat_names(name: str, depth: int) -> list[str]:
    """Return the names of a column's arrays in a flat batch: values, then offsets inwards."""
    if not depth:
        return [name]
    offsets_names = [level_name(f"{name}__offsets", level) for level in range(depth)]
    return [f"{name}__values", *offsets_names]


def level_name(name: str, level: int) -> str:
    """Add the number of a level of lists to a name. The outermost level has no suffix."""
    return f"{name}_{level}" if level else name


class Item(NamedTuple):
    """The type of one value. The attributes mean what they do in a `Field`."""

    dtype: np.dtype[Any]
    kind: str = "number"
    unit: str | None = None


class Padding(NamedTuple):
    """How to pad a list column when batches are cut, as `Pad` has asked.

    Without a `width`, each batch is as wide as its longest list. The name of this class and the
    order of its fields enter cache keys and saved pipelines.
    """

    width: int | None
    is_left: bool = False
    value: int | float = 0


@dataclass(frozen=True)
class Field:
    """The name and type of one column. Two fields are equal if their arrays look the same.

    Attributes:
        dtype: The type of the values. It is `object` for strings, binary and Python values.
        shape: The shape of a row, or of an item of the innermost list. A scalar has `()`.
        depth: How many lists lie one inside the other.
        kind: "number", "string", "binary", "object", "timestamp", "duration", "date" or "time".
        unit: What a time's integers count: "D", "s", "ms", "us" or "ns".
        tags: The column's tags in an NVTabular schema.
        cardinality: One more than the largest id, if an NVTabular schema, a `ClassLabel` or a
            transform tells it.
        padding: For a list that `Pad` has seen, how batches will be padded: `width`, `is_left`
            and `value`.
        class_names: The name of each class of a Hugging Face `ClassLabel`, by its number.

    >>> items = Dataset({"items": [[1, 2], [3]]}).schema["items"]
    >>> items.dtype, items.is_list, items.type
    (dtype('int64'), True, 'list<int64>')
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()
    depth: int = 0
    kind: str = field(default="number", compare=False)
    unit: str | None = field(default=None, compare=False)
    tags: frozenset[str] = field(default=frozenset(), compare=False)
    cardinality: int | None = field(default=None, compare=False)
    padding: Padding | None = None
    class_names: tuple[str, ...] | None = field(default=None, compare=False)

    @property
    def is_list(self) -> bool:
        """Whether `depth` is above 0."""
        return self.depth > 0

    @property
    def is_text(self) -> bool:
        """Whether it holds strings, binary or Python values, which stay on the host."""
        return self.dtype.hasobject

    @property
    def type(self) -> str:
        """The type as text: `int64`, `float32[16]`, `list<string>`, `int64 timestamp(ms)`."""
        text = self.kind if self.is_text else str(self.dtype)
        if self.shape:
            text += str(list(self.shape))
        if self.unit:
            text += f" {self.kind}({self.unit})"
        for _ in range(self.depth):
            text = f"list<{text}>"
        if self.padding:
            text += f" padded to {self.padding.width or 'the longest'}"
        return text


class Schema(Mapping[str, Field]):
    """An ordered mapping of each column's name to its `Field`.

    >>> Dataset({"items": [[1, 2], [3]], "label": [0.0, 1.0]}).schema
    Schema(items: list<int64>, label: float64)
    """

    def __init__(self, fields: Iterable[Field]) -> None:
        self._fields: dict[str, Field] = {}
        used_names: set[str] = set()
        for column in fields:
            for name in {column.name, *flat_names(column.name, column.depth)}:
                if name in used_names:
                    raise ValueError(f"two columns would be called {name!r} in a batch; rename one")
                used_names.add(name)
            self._fields[column.name] = column

    def select_by_tag(self, *tags: str) -> Schema:
        """Return the columns that have any of `tags`, to pass as `columns` or `targets`.

        >>> age = Field("age", np.dtype("int32"), tags=frozenset({"user"}))
        >>> Schema([age, Field("price", np.dtype("float32"))]).select_by_tag("user")
        Schema(age: int32)
        """
        for tag in tags:
            if not isinstance(tag, str):
                raise TypeError(f"a tag is a string such as 'categorical', not {tag!r}")
        return Schema(column for column in self.values() if not column.tags.isdisjoint(tags))

    def __getitem__(self, name: str) -> Field:
        try:
            return self._fields[name]
        except (KeyError, TypeError):
            raise KeyError(*unknown_column(name, self, "lookup", "the schema").args) from None

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        columns = [f"{name}: {column.type}" for name, column in self.items()]
        return f"Schema({', '.join(columns)})"


def describe_table(rows: int, schema: Schema) -> str:
    """Describe a table for its repr. A wide table shows only its first columns."""
    columns = [f"{name}: {column.type}" for name, column in schema.items()]
    if len(columns) > _SHOWN_COLUMNS:
        shown = _SHOWN_COLUMNS - 1
        columns[shown:] = [f"{len(columns) - shown} more columns"]
    row_count = "1 row" if rows == 1 else f"{rows} rows"
    return ", ".join([row_count, *columns])


def field_to_dict(field: Field) -> dict[str, Any]:
    """Return a field as caches and pipelines store it. The keys are part of those formats."""
    return {
        "name": field.name,
        "dtype": field.dtype.name,
        "shape": field.shape,
        "depth": field.depth,
        "kind": field.kind,
        "unit": field.unit,
        "tags": sorted(field.tags),
        "cardinality": field.cardinality,
        "padding": field.padding,
        "class_names": field.class_names,
    }


def field_from_dict(stored: Mapping[str, Any]) -> Field:
    """Rebuild a field from what `field_to_dict` returned."""
    padding = stored["padding"]
    class_names = stored["class_names"]
    return Field(
        name=stored["name"],
        dtype=np.dtype(stored["dtype"]),
        shape=tuple(stored["shape"]),
        depth=stored["depth"],
        kind=stored["kind"],
        unit=stored["unit"],
        tags=frozenset(stored["tags"]),
        cardinality=stored["cardinality"],
        padding=None if padding is None else Padding(*padding),
        class_names=None if class_names is None else tuple(class_names),
    )
