"""Runs a pipeline on requests of a few rows, where the cost of each Python call counts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpuloader._base.errors import DataError
from gpuloader._dataset.steps import TransformStep, takes_rng
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._table import Schema, TensorTable
from gpuloader._table.dataframes import named_columns
from gpuloader._table.rows import with_padding, with_python_text
from gpuloader._transforms.columnwise import Columnwise
from gpuloader._transforms.requests import RequestReader, read_with_inferred_types

_MAX_PLANS = 64


class _ServingPlan(NamedTuple):
    """The steps to run on requests that have one set of columns, and the schema that results."""

    steps: list[TransformStep]
    schema: Schema
    has_padding_or_text: bool  # which must be converted once the steps have run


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
        self._transforms = transforms
        self._inputs = inputs
        self._targets = targets
        self._reader = None if inputs is None else RequestReader(inputs)
        self._plans: dict[tuple[object, ...], _ServingPlan] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Server, (self._transforms, self._inputs, self._targets)

    def serve(self, rows: Any) -> TensorTable:
        """Load and transform one request."""
        request = named_columns(rows)
        if request is None:
            raise TypeError(
                f"it is called on a dict of lists or on a table, not on a {type(rows).__name__}; "
                "for a dataset, use dataset.map(pipeline)"
            )
        plan_key: tuple[object, ...]
        if self._reader is None:
            table, inputs = read_with_inferred_types(request)
            plan_key = tuple((column.batch_name, column.field.type) for column in inputs)
        else:
            table, inputs = self._reader.read(request)
            plan_key = tuple(table)  # the names decide the types
        plan = self._plans.get(plan_key)
        if plan is None:
            plan = self._make_plan(inputs, table)
            if len(self._plans) < _MAX_PLANS:
                self._plans[plan_key] = plan
        return _run_plan(plan, table)

    def _make_plan(self, inputs: list[SelectedColumn], sample: TensorTable) -> _ServingPlan:
        """Choose the steps for requests that have these `inputs`.

        It leaves out the random transforms, and the work on columns that only training has.
        """
        schema = Schema(field for column in inputs for field in column.batch_fields())
        missing = self._missing_features(schema)
        # Only training has the targets, and whatever a random transform adds.
        may_lack_columns = self._inputs is not None
        steps = []
        for transform in self._transforms:
            if takes_rng(transform):
                may_lack_columns = True
                continue
            if isinstance(transform, Columnwise):
                _require_present(transform, schema, missing)
                present = schema if may_lack_columns else transform.columns
                transform = transform._for_serving(present)
                if transform is None:
                    continue
            step = TransformStep(transform, schema, sample)
            steps.append(step)
            schema = step.schema
            sample = step.sample
        has_padding_or_text = any(field.padding or field.is_text for field in schema.values())
        return _ServingPlan(steps, schema, has_padding_or_text)

    def _missing_features(self, schema: Schema) -> dict[str, SelectedColumn]:
        """Return the dataset's inputs that `schema` lacks, targets aside, by name in a batch."""
        missing = {}
        for column in self._inputs or ():
            if column.batch_name in self._targets:
                continue
            for field in column.batch_fields():
                if field.name not in schema:
                    missing[field.name] = column
        return missing


def _run_plan(plan: _ServingPlan, table: TensorTable) -> TensorTable:
    """Apply the plan's steps to a request's table, which is changed in place."""
    rows = table.num_rows
    columns = table._columns
    for step in plan.steps:
        if step.is_builtin:
            # Columns that it drops stay until the end, which saves a new table for each step.
            columns.update(step.transform._new_columns(table, None))
        else:
            table = TensorTable._unchecked({name: columns[name] for name in step.given}, rows)
            table = step.apply(table, ())
            columns = table._columns
    table = TensorTable._unchecked({name: columns[name] for name in plan.schema}, rows)
    if not plan.has_padding_or_text:
        return table
    table, schema = with_padding(table, plan.schema)
    return with_python_text(table, schema)


def _require_present(
    transform: Columnwise, schema: Schema, missing: Mapping[str, SelectedColumn]
) -> None:
    """Raise a `DataError` if the transform needs a feature that the request lacks."""
    for name in transform.columns:
        if name in missing and name not in schema:
            raise DataError(
                f"the request lacks column {missing[name].path[0]!r}, which {transform!r:.60} "
                "needs; pass it, with None where a row has no value"
            )
