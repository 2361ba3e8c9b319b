"""Running a pipeline on a request of a few rows, where the cost of each call is what counts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpuloader._base.errors import DataError
from gpuloader._dataset.steps import RandomTransform, TransformStep, takes_rng
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._table import Schema, TensorTable
from gpuloader._table.dataframes import named_columns
from gpuloader._table.rows import with_padding, with_python_text
from gpuloader._transforms.columnwise import Columnwise
from gpuloader._transforms.requests import RequestReader, read_untyped

_MOST_PLANS = 64


class _ServingPlan(NamedTuple):
    """What to do for requests that have one set of columns."""

    steps: list[TransformStep]
    schema: Schema
    is_final: bool  # whether the result needs neither padding nor Python strings


class Server:
    """Loads a request's columns as the dataset did, and runs the transforms that are not random.

    Without `inputs`, the columns' types are those that Arrow infers from each request.
    """

    def __init__(
        self,
        transforms: Sequence[Any],
        inputs: list[SelectedColumn] | None,
        targets: tuple[str, ...],
    ) -> None:
        self._transforms, self._inputs, self._targets = transforms, inputs, targets
        self._reader = None if inputs is None else RequestReader(inputs)
        self._plans: dict[tuple[object, ...], _ServingPlan] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Server, (self._transforms, self._inputs, self._targets)

    def serve(self, rows: Any) -> TensorTable:
        given = named_columns(rows)
        if given is None:
            raise TypeError(
                f"it is called on a dict of lists or on a table, not on a {type(rows).__name__}; "
                "for a dataset, use dataset.map(pipeline)"
            )
        if self._reader is None:
            table, inputs = read_untyped(given)
            key: tuple[object, ...] = tuple((c.batch_name, c.field.type) for c in inputs)
        else:
            table, inputs = self._reader.read(given)
            key = tuple(table)
        plan = self._plans.get(key)
        if plan is None:
            plan = self._plan_for(inputs, table)
            if len(self._plans) < _MOST_PLANS:
                self._plans[key] = plan
        return _run(plan, table)

    def _plan_for(self, inputs: list[SelectedColumn], sample: TensorTable) -> _ServingPlan:
        """Leave out the random transforms, and the work on columns that only training has."""
        schema = Schema(field for column in inputs for field in column.batch_fields())
        absent = {
            field.name: column
            for column in self._inputs or ()
            for field in column.batch_fields()
            if field.name not in schema and column.batch_name not in self._targets
        }
        may_lack_columns = self._inputs is not None
        steps = []
        for transform in self._transforms:
            if isinstance(transform, RandomTransform) or takes_rng(transform):
                may_lack_columns = True
                continue
            if isinstance(transform, Columnwise):
                _require_present(transform, schema, absent)
                transform = transform._for_serving(
                    schema if may_lack_columns else transform.columns
                )
            if transform is not None:
                steps.append(TransformStep(transform, schema, sample))
                schema, sample = steps[-1].schema, steps[-1].sample
        is_final = not any(field.padding or field.is_text for field in schema.values())
        return _ServingPlan(steps, schema, is_final)


def _run(plan: _ServingPlan, table: TensorTable) -> TensorTable:
    columns, rows = table._columns, table.num_rows
    for step in plan.steps:
        if step.is_ours:
            # Columns that it drops stay until the end, which saves a new table for each step.
            columns.update(step.transform._columns(table))
        else:
            table = TensorTable._unchecked({name: columns[name] for name in step.given}, rows)
            table = step.apply(table, ())
            columns = table._columns
    table = TensorTable._unchecked({name: columns[name] for name in plan.schema}, rows)
    return table if plan.is_final else with_python_text(*with_padding(table, plan.schema))


def _require_present(
    transform: Columnwise, schema: Schema, absent: Mapping[str, SelectedColumn]
) -> None:
    for name in transform.columns:
        if name in absent and name not in schema:
            raise DataError(
                f"the request lacks column {absent[name].path[0]!r}, which {transform!r:.60} "
                "needs; pass it, with None where a row has no value"
            )
