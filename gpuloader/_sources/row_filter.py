"""What a `filter` keeps: judged from folders and statistics where that is safe, or else by row."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import and_
from typing import Any

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import one_line
from gpuloader._table import Array, leaves_of
from gpuloader._table.device_table import with_columns

_POSITION = "\0position"


class RowFilter:
    """A row is kept where the expression is true, and so not where it is null."""

    def __init__(self, expression: Any) -> None:
        import pyarrow.compute as pc

        if not isinstance(expression, pc.Expression):
            raise TypeError(
                "filter must be a pyarrow expression, such as "
                f"pyarrow.compute.field('day') > 3, not {expression!r}"
            )
        self._expression, self._text = expression, str(expression)
        if "FieldPath(" in self._text:
            raise ValueError("filter: refer to columns by name, not by position")

    def __str__(self) -> str:
        return self._text

    def digest_of_constants(self) -> str:
        """Its text does not tell it from every other filter: a long list is cut short there."""
        _, (serialised,) = self._expression.__reduce__()
        constants = pa.ipc.open_file(serialised).get_batch(0)
        types = repr(constants.schema.types).encode()
        return hashlib.sha256(types + constants.serialize().to_pybytes()).hexdigest()

    def may_need(self, name: str) -> bool:
        # An expression does not list its columns.
        return name in self._text and bool(
            re.search(rf"(?<!\w){re.escape(name)}(?!\w)", self._text)
        )

    def columns_in(self, schema: pa.Schema, place: str) -> list[str]:
        """The columns that it reads. It is an error if it does not apply to `schema`."""
        named = [field for field in schema if self.may_need(field.name)]
        if problem := self._problem_with(named):
            raise ValueError(
                f"filter: it does not apply to {place} ({problem}); it takes columns by their "
                "names and types in the source, and must give a bool"
            )
        return [
            each.name for each in named if self._problem_with([f for f in named if f is not each])
        ]

    def rows_kept(self, table: pa.Table) -> Array:
        """Their positions, rising."""
        from pyarrow import acero

        numbered = with_columns(table, {_POSITION: pa.array(np.arange(table.num_rows))})
        steps = [
            acero.Declaration("table_source", acero.TableSourceNodeOptions(numbered)),
            acero.Declaration("filter", acero.FilterNodeOptions(self._expression)),
        ]
        kept = acero.Declaration.from_sequence(steps).to_table(use_threads=False)
        return np.sort(kept[_POSITION].to_numpy(), kind="stable")

    def files_ruled_out(self, schema: pa.Schema, keys: Mapping[str, pa.Array]) -> set[int]:
        """Those whose Hive keys alone show that no row is kept."""
        keys = {name: column for name, column in keys.items() if self.may_need(name)}
        rows = [dict(zip(keys, row, strict=True)) for row in zip(*keys.values(), strict=True)]
        try:
            possible = _possible(self._expression, schema, list(map(_known, rows)))
        except pa.ArrowException:  # it may need a column that only other files have
            return set()
        return set(range(len(rows))) - possible

    def verdicts(
        self, tail: bytes, row_groups: int, schema: pa.Schema, keys: Mapping[str, pa.Scalar]
    ) -> list[bool | None]:
        """For each row group: True if all rows are kept, False if none, or else None."""
        import pyarrow.dataset as ds

        known = _known(keys)
        fragment = ds.ParquetFileFormat().make_fragment(pa.py_buffer(tail), None, known)

        def may_match(expression: Any) -> Any:
            if not _possible(expression, schema, [known]):
                return ()
            if self._nans_may_match(expression, schema):
                return range(row_groups)
            return {group.id for group in fragment.subset(expression, schema).row_groups}

        try:
            kept = may_match(self._expression)
            dropped = may_match(~self._expression | self._expression.is_null()) if kept else ()
        except (pa.ArrowException, OSError):  # such as for a column that this file lacks
            return [None] * row_groups
        return [
            index in kept and (None if index in dropped else True) for index in range(row_groups)
        ]

    def _nans_may_match(self, expression: Any, schema: pa.Schema) -> bool:
        """Statistics leave NaNs out, and Arrow prunes as if there were none."""
        import pyarrow.compute as pc

        for field in (field for field in schema if self.may_need(field.name)):
            if any(pa.types.is_floating(leaf.type) for leaf in leaves_of(field.name, field.type)):
                if not pa.types.is_floating(field.type):
                    return True
                is_nan = pc.field(field.name) == pa.scalar(math.nan).cast(field.type)
                if _possible(expression, schema, [is_nan]):
                    return True
        return False

    def _problem_with(self, fields: list[pa.Field]) -> str | None:
        try:
            self.rows_kept(pa.table({field.name: pa.nulls(0, field.type) for field in fields}))
        except pa.ArrowException as error:
            return one_line(error).partition(f" in {fields[0].name if fields else _POSITION}: ")[0]
        return None


def _known(keys: Mapping[str, pa.Scalar]) -> Any:
    import pyarrow.compute as pc

    facts = (
        pc.field(n) == key if key.is_valid else pc.field(n).is_null() for n, key in keys.items()
    )
    return reduce(and_, facts, pc.scalar(True))


def _possible(expression: Any, schema: pa.Schema, facts: Sequence[Any]) -> set[int]:
    """Which of `facts` leave it open that `expression` is true. No file is touched."""
    import pyarrow.dataset as ds
    import pyarrow.fs

    names, local = list(map(str, range(len(facts)))), pyarrow.fs.LocalFileSystem()
    files = ds.FileSystemDataset.from_paths(names, schema, ds.ParquetFileFormat(), local, facts)
    return {int(fragment.path) for fragment in files.get_fragments(expression)}
