"""Evaluating a `filter` on rows, and pruning files and row groups with it.

Pruning is left to Arrow, which simplifies an expression under a *guarantee*: another expression
that is known to be true for every row. Ours come from Hive folders and from Parquet statistics.
"""

from __future__ import annotations

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import one_line
from gpuloader._sources.parquet.statistics import Statistics, trusted_statistics
from gpuloader._table import Array, Leaf
from gpuloader._table.device_table import with_columns

if TYPE_CHECKING:
    from pyarrow.compute import Expression  # slow to import

_POSITION = "\0position"
# Against bounds, Arrow takes a NaN for a large number, and overlooks that a cast may wrap around.
_UNSAFE_FOR_STATISTICS = re.compile(r"\bnan\b|allow_int_overflow=true", re.IGNORECASE)
_MAX_CASES = 12  # for a row group, since each column can multiply them by three

# Expressions, of which every row of a row group satisfies at least one.
_Cases: TypeAlias = list["Expression"]


class RowFilter:
    """A dataset's `filter`. It keeps a row where its expression is true, and not false or null."""

    def __init__(self, expression: Any) -> None:
        import pyarrow.compute as pc

        if not isinstance(expression, pc.Expression):
            raise TypeError(
                "filter must be a pyarrow expression, such as "
                f"pyarrow.compute.field('day') > 3, not {expression!r}"
            )
        self._expression = expression
        self._text = str(expression)
        if "FieldPath(" in self._text:
            raise ValueError("filter: refer to columns by name, not by position")

    def __str__(self) -> str:
        return self._text

    def digest_of_constants(self) -> str:
        """Return a hash of the expression's constants.

        Its text alone does not identify it, since a long list is cut short there.
        """
        # An expression is pickled as an Arrow IPC file, whose columns are its constants.
        _, (ipc_file,) = self._expression.__reduce__()
        constants = pa.ipc.open_file(ipc_file).get_batch(0)
        types = repr(constants.schema.types).encode()
        return hashlib.sha256(types + constants.serialize().to_pybytes()).hexdigest()

    def may_need(self, name: str) -> bool:
        """Tell whether `name` is a word in the expression, which does not list its columns."""
        if name not in self._text:
            return False
        return bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", self._text))

    def columns_read(self, schema: pa.Schema, place: str) -> list[str]:
        """Return the columns that the filter reads. Raise if it does not apply to `schema`."""
        candidates = [field for field in schema if self.may_need(field.name)]
        if error := self._error_on(candidates):
            raise ValueError(
                f"filter: it does not apply to {place} ({error}); it takes columns by their "
                "names and types in the source, and must give a bool"
            )
        names = []
        for candidate in candidates:
            others = [field for field in candidates if field is not candidate]
            if self._error_on(others):  # it fails without this column
                names.append(candidate.name)
        return names

    def matching_positions(self, table: pa.Table) -> Array:
        """Return the positions of the rows that the filter keeps, in ascending order."""
        from pyarrow import acero

        numbered = with_columns(table, {_POSITION: pa.array(np.arange(table.num_rows))})
        steps = [
            acero.Declaration("table_source", acero.TableSourceNodeOptions(numbered)),
            acero.Declaration("filter", acero.FilterNodeOptions(self._expression)),
        ]
        kept = acero.Declaration.from_sequence(steps).to_table(use_threads=False)
        return np.sort(kept[_POSITION].to_numpy(), kind="stable")

    def files_ruled_out(self, schema: pa.Schema, keys: Mapping[str, pa.Array]) -> set[int]:
        """Return the indices of the files whose Hive keys alone show that no row is kept.

        Each array in `keys` has a value for each file.
        """
        keys = {name: column for name, column in keys.items() if self.may_need(name)}
        keys_by_file = [
            dict(zip(keys, values, strict=True)) for values in zip(*keys.values(), strict=True)
        ]
        try:
            guarantees = list(map(_hive_guarantee, keys_by_file))
            possible = _satisfiable_under(self._expression, schema, guarantees)
        except pa.ArrowException:  # it may need a column that only other files have
            return set()
        return set(range(len(keys_by_file))) - possible

    def pruning_results(
        self, tail: bytes, row_groups: int, schema: pa.Schema, keys: Mapping[str, pa.Scalar]
    ) -> list[bool | None]:
        """Return, for each row group of a file, True if all rows are kept and False if none is.

        It is None where the file's statistics and Hive `keys` cannot tell. `tail` holds the footer,
        and `schema` has the footer's columns in order, under the names that the filter uses.
        """
        guarantee = _hive_guarantee(keys)
        try:
            if not _satisfiable_under(self._expression, schema, [guarantee]):
                return [False] * row_groups
            cases = self._cases_by_column(tail, schema)
            # Arrow would not apply a guarantee about a dictionary's values through a cast to them.
            schema = pa.schema(field.with_type(without_dictionary(field.type)) for field in schema)
            may_keep = _may_match(self._expression, schema, guarantee, cases, range(row_groups))
            is_dropped = ~self._expression | self._expression.is_null()
            may_drop = _may_match(is_dropped, schema, guarantee, cases, may_keep)
        except (pa.ArrowException, OSError):  # such as for a column that this file lacks
            return [None] * row_groups
        results: list[bool | None] = [False] * row_groups
        for row_group in may_keep:
            results[row_group] = None if row_group in may_drop else True
        return results

    def _cases_by_column(self, tail: bytes, schema: pa.Schema) -> list[list[_Cases]]:
        """Return the cases in each row group, for each filtered column that has statistics."""
        if _UNSAFE_FOR_STATISTICS.search(self._text):
            return []
        columns = trusted_statistics(tail, schema, lambda path: all(map(self.may_need, path)))
        return [
            [_cases_from_statistics(leaf, statistics) for statistics in by_row_group]
            for leaf, by_row_group in columns
        ]

    def _error_on(self, fields: list[pa.Field]) -> str | None:
        """Return Arrow's message if the filter fails on an empty table with these fields."""
        try:
            empty = pa.table({field.name: pa.nulls(0, field.type) for field in fields})
            self.matching_positions(empty)
        except pa.ArrowException as error:
            # Cut the message where it goes on to list the table's schema.
            first_column = fields[0].name if fields else _POSITION
            return one_line(error).partition(f" in {first_column}: ")[0]
        return None


def without_dictionary(arrow_type: pa.DataType) -> pa.DataType:
    """Return the type of a dictionary's values, or any other type as it is."""
    return arrow_type.value_type if pa.types.is_dictionary(arrow_type) else arrow_type


def _hive_guarantee(keys: Mapping[str, pa.Scalar]) -> Expression:
    """Return the expression that a file's Hive keys make true for all its rows."""
    import pyarrow.compute as pc

    guarantee = pc.scalar(True)
    for name, key in keys.items():
        column = pc.field(name)
        guarantee &= (column == key) if key.is_valid else column.is_null()
    return guarantee


def _cases_from_statistics(leaf: Leaf, statistics: Statistics) -> _Cases:
    """Return what a value in one column chunk can be: null, NaN or within the bounds.

    These are separate cases, since Arrow reasons wrongly about a guarantee that mixes them.
    """
    import pyarrow.compute as pc

    column = pc.field(*leaf.path)
    is_float = pa.types.is_floating(leaf.type)
    cases = [column.is_null()] if statistics.may_have_nulls else []
    if not statistics.may_have_values:
        return cases
    if is_float:  # bounds leave NaNs out
        cases.append(column == pa.scalar(math.nan).cast(leaf.type))
    if statistics.bounds is None:
        return [*cases, column.is_valid()]
    low, high = statistics.bounds
    # Arrow puts a constant in the column's place, but `isin` and division tell -0.0 from 0.0.
    is_constant = low == high and not (is_float and low.as_py() == 0)
    if is_constant:
        return [*cases, column == low]
    return [*cases, (column >= low) & (column <= high)]


def _may_match(
    expression: Expression,
    schema: pa.Schema,
    file_guarantee: Expression,
    cases_by_column: list[list[_Cases]],
    row_groups: Iterable[int],
) -> set[int]:
    """Return the `row_groups` in which some combination of cases could make `expression` true.

    The columns are combined one at a time, and combinations that cannot match are dropped.
    """
    if not _satisfiable_under(expression, schema, [file_guarantee]):
        return set()
    possible_cases = {row_group: [file_guarantee] for row_group in row_groups}
    for column_cases in cases_by_column:
        # The cases of all row groups go into one list, so that Arrow is called once.
        guarantees, row_group_of_guarantee = [], []
        for row_group, earlier_cases in possible_cases.items():
            combined = [
                earlier & case for earlier in earlier_cases for case in column_cases[row_group]
            ]
            if len(combined) > _MAX_CASES:
                combined = earlier_cases  # ignoring a column only prunes less
            guarantees += combined
            row_group_of_guarantee += [row_group] * len(combined)
        possible_cases = defaultdict(list)
        for index in _satisfiable_under(expression, schema, guarantees):
            possible_cases[row_group_of_guarantee[index]].append(guarantees[index])
    return set(possible_cases)


def _satisfiable_under(
    expression: Expression, schema: pa.Schema, guarantees: Sequence[Expression]
) -> set[int]:
    """Return the indices of the guarantees under which `expression` could be true.

    Each becomes the partition expression of an imaginary file, named by its index, in a dataset
    that Arrow then prunes. No file is touched.
    """
    import pyarrow.dataset as ds
    import pyarrow.fs

    names = list(map(str, range(len(guarantees))))
    dataset = ds.FileSystemDataset.from_paths(
        names, schema, ds.ParquetFileFormat(), pyarrow.fs.LocalFileSystem(), guarantees
    )
    return {int(fragment.path) for fragment in dataset.get_fragments(expression)}
