"""Merlin's schema: columns with tags, which a script can choose from and change."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple, TypeAlias

from gpuloader._sources.parquet.nvtabular import COMPOUND_TAGS
from gpuloader._table import Field

OneOrMore: TypeAlias = str | Iterable[str]


class Tags(StrEnum):
    """The usual tags. Each equals its name in lower case, and any other string is a tag too.

    >>> from gpuloader.merlin import Tags
    >>> Tags.TARGET == "target"
    True
    """

    BINARY = "binary"
    BINARY_CLASSIFICATION = "binary_classification"
    CATEGORICAL = "categorical"
    CLASSIFICATION = "classification"
    CONTEXT = "context"
    CONTINUOUS = "continuous"
    EMBEDDING = "embedding"
    ID = "id"
    ITEM = "item"
    ITEM_ID = "item_id"
    LIST = "list"
    MULTI_CLASS = "multi_class"
    MULTI_CLASS_CLASSIFICATION = "multi_class_classification"
    REGRESSION = "regression"
    SEQUENCE = "sequence"
    SESSION = "session"
    SESSION_ID = "session_id"
    TARGET = "target"
    TEXT = "text"
    TEXT_TOKENIZED = "text_tokenized"
    TIME = "time"
    TOKENIZED = "tokenized"
    USER = "user"
    USER_ID = "user_id"


_USUAL_TAGS = {tag.value: tag for tag in Tags}
# A column is of one of these kinds at most.
_KINDS = ({"categorical", "id"}, {"continuous"}, {"embedding"})


class Domain(NamedTuple):
    """The smallest and largest id of a column."""

    min: int | None = None
    max: int | None = None
    name: str | None = None


@dataclass(frozen=True)
class ColumnSchema:
    """Describes one column. It is immutable, and its `with_` methods give changed copies.

    Attributes:
        tags: A set. A compound tag such as `USER_ID` is kept as its parts.
        properties: "domain" has the smallest and largest id, where those are known.
        dtype: The NumPy dtype of the values.
        is_list: Whether a row has several values.
        is_ragged: Whether their number differs between rows.

    >>> from gpuloader.merlin import ColumnSchema, Tags
    >>> Tags.USER in ColumnSchema("user").with_tags(Tags.USER_ID).tags
    True
    """

    name: str
    tags: Any = frozenset()
    properties: dict[str, Any] = field(default_factory=dict)
    dtype: Any = None
    is_list: bool = False
    is_ragged: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "tags", _tag_set(self.tags or ()))

    @property
    def int_domain(self) -> Domain | None:
        """The `min` and `max` of its ids, if they are known."""
        domain = self.properties.get("domain")
        return Domain(**domain) if domain else None

    def with_tags(self, tags: OneOrMore) -> ColumnSchema:
        """Returns a copy with these tags added.

        A tag such as `CONTINUOUS` replaces those that contradict it.
        """
        added = _tag_set(tags)
        kept = self.tags
        other_kinds = [kind for kind in _KINDS if kind.isdisjoint(added)]
        sets_a_kind = len(other_kinds) < len(_KINDS)
        if sets_a_kind:
            kept = kept.difference(*other_kinds)
        return replace(self, tags=kept | added)

    def with_properties(self, properties: Mapping[str, Any]) -> ColumnSchema:
        """Returns a copy with these properties added."""
        return replace(self, properties={**self.properties, **properties})


class Schema:
    """An ordered set of columns. It is indexed by name, and a loop gives each `ColumnSchema`.

    `schema[name] = column` changes it in place, `+` joins two, and `-` leaves columns out.

    >>> from gpuloader.merlin import ColumnSchema, Schema
    >>> schema = Schema(["age", ColumnSchema("click", tags=["target"])])
    >>> schema.excluding_by_tag("target").column_names
    ['age']
    """

    def __init__(self, column_schemas: Any = None) -> None:
        if isinstance(column_schemas, Mapping):
            column_schemas = column_schemas.values()
        self.column_schemas: dict[str, ColumnSchema] = {}
        for column in column_schemas or ():
            if isinstance(column, str):
                column = ColumnSchema(column)
            self.column_schemas[column.name] = column

    @property
    def column_names(self) -> list[str]:
        """The names of the columns, in order."""
        return list(self.column_schemas)

    @property
    def first(self) -> ColumnSchema:
        """The first column."""
        if not self:
            raise ValueError("the schema is empty, so it has no first column")
        return next(iter(self))

    def select_by_name(self, names: OneOrMore) -> Schema:
        """Returns those of these columns that it has, in the order of `names`."""
        return Schema(self[name] for name in _as_list(names) if name in self.column_schemas)

    def excluding_by_name(self, col_names: OneOrMore) -> Schema:
        """Returns all columns but these."""
        return self - self.select_by_name(col_names)

    def select_by_tag(self, tags: OneOrMore, pred_fn: Callable[..., bool] | None = None) -> Schema:
        """Returns the columns that have any of the tags, or with `pred_fn=all` each of them."""
        wanted = [_tag_set(tag) for tag in _as_list(tags)]  # a compound tag has several parts
        combine = pred_fn or any
        selected = []
        for column in self:
            if combine(parts <= column.tags for parts in wanted):
                selected.append(column)
        return Schema(selected)

    def excluding_by_tag(
        self, tags: OneOrMore, pred_fn: Callable[..., bool] | None = None
    ) -> Schema:
        """Returns the columns that `select_by_tag` leaves out."""
        return self - self.select_by_tag(tags, pred_fn)

    def get(self, col_name: str, default: ColumnSchema | None = None) -> ColumnSchema | None:
        """Returns the column of that name, or else `default`."""
        return self.column_schemas.get(col_name, default)

    def copy(self) -> Schema:
        """Returns a schema that can be changed without changing this one."""
        return Schema(self)

    without = remove_col = excluding_by_name
    remove_by_tag = excluding_by_tag

    def __getitem__(self, name: Any) -> Any:
        if isinstance(name, list | tuple):
            return Schema(self.column_schemas[column_name] for column_name in name)
        return self.column_schemas[name]

    def __setitem__(self, name: str, column: ColumnSchema) -> None:
        self.column_schemas[name] = column

    def __iter__(self) -> Iterator[ColumnSchema]:
        return iter(self.column_schemas.values())

    def __len__(self) -> int:
        return len(self.column_schemas)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self.column_schemas == other.column_schemas

    def __add__(self, other: Schema) -> Schema:
        joined = self - other
        for column in other:
            if existing := self.get(column.name):
                column = existing.with_tags(column.tags).with_properties(column.properties)
            joined[column.name] = column
        return joined

    def __sub__(self, other: Schema) -> Schema:
        return Schema(column for column in self if column.name not in other.column_schemas)

    def __repr__(self) -> str:
        return f"Schema({list(self)})"


def column_schema_of(our_field: Field) -> ColumnSchema:
    """Converts one of our fields to Merlin's description of a column."""
    properties = {}
    if our_field.cardinality:
        properties["domain"] = {"min": 0, "max": our_field.cardinality - 1, "name": our_field.name}
    is_list = our_field.is_list or bool(our_field.shape)
    return ColumnSchema(
        our_field.name, our_field.tags, properties, our_field.dtype, is_list, our_field.is_list
    )


def _as_list(names: OneOrMore) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _tag_set(tags: OneOrMore) -> frozenset[str]:
    """Returns the tags with compound ones split up, and the usual ones as members of `Tags`."""
    parts: list[str] = []
    for tag in _as_list(tags):
        parts += COMPOUND_TAGS.get(tag.lower(), [tag])
    return frozenset(_USUAL_TAGS.get(part.lower(), part) for part in parts)
