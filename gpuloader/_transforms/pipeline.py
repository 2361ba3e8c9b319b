"""`Pipeline`: one object that prepares rows both for training and for serving."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

from gpuloader._base.errors import error_context
from gpuloader._dataset.dataset import as_dataset
from gpuloader._dataset.steps import Chain
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._table import Field, TensorTable
from gpuloader._transforms import pipeline_file
from gpuloader._transforms.serving import Server


class Pipeline(Chain):
    """A sequence of transforms that can be saved, and can prepare requests for a model.

    For training, pass it to `dataset.map` or as a loader's `transforms`. For serving, call it on a
    dict of Python lists or on a table. Random transforms are then left out, and the targets need
    not be there.

    Args:
        transforms: Those of `gpuloader.transforms`. A function works too, but cannot be saved.
        dataset: The dataset that they are for, before any `map`. The pipeline keeps its column
            types, renames, casts, fills and null masks, and applies them to each request.

    >>> data = Dataset({"age": [30, None], "seen": [["a"], ["a", "b"]]}, fill_null=0)
    >>> pipeline = Pipeline([Vocabulary.fit(data, "seen"), Pad("seen", 2)], dataset=data)
    >>> served = pipeline({"age": [None], "seen": [[]]})
    >>> served["age"].tolist(), served["seen"].tolist()
    ([0], [[0, 0]])
    """

    def __init__(self, transforms: Iterable[Callable[..., Any]], *, dataset: Any = None) -> None:
        if not isinstance(transforms, Iterable):
            raise TypeError(f"Pipeline takes a list of transforms, not {transforms!r:.60}")
        given = list(transforms)
        self._transforms = _flatten_pipelines(given)
        self._inputs: list[SelectedColumn] | None = None
        self._targets: tuple[str, ...] = ()
        if dataset is not None:
            self._keep_inputs_of(dataset)
        elif given and isinstance(given[0], Pipeline):
            self._inputs = given[0]._inputs
            self._targets = given[0]._targets

    def _keep_inputs_of(self, dataset: Any) -> None:
        """Record how the dataset loads its columns, and check the transforms against it."""
        dataset = as_dataset(dataset)
        self._inputs = dataset._reader.selected_columns()
        self._targets = dataset.targets
        if self._inputs is None:
            raise ValueError(
                "Pipeline: the dataset does not show how its columns were loaded, as it is mapped, "
                "packed, opened from a cache's folder, or mixed from datasets that differ; pass "
                "the dataset that it came from, and put any transforms in the pipeline"
            )
        dataset.map(self)  # so that a transform that does not suit it fails now

    def __call__(self, rows: Any) -> TensorTable:
        """Prepare a request: a dict of lists or arrays, or a table, with the source's names."""
        with error_context("the pipeline", "in"):
            return self._server.serve(rows)

    @cached_property
    def _server(self) -> Server:
        return Server(self._transforms, self._inputs, self._targets)

    def __repr__(self) -> str:
        return f"Pipeline({list(self._transforms)})"

    @property
    def dataset_options(self) -> dict[str, Any]:
        """The renames, casts, fills, null masks and dense columns that it carries.

        `Dataset(path, **pipeline.dataset_options)` loads other files in the same way.
        """
        options: dict[str, Any] = {
            "rename": {},
            "dtypes": {},
            "fill_null": {},
            "null_masks": [],
            "dense": [],
        }
        for column in self._inputs or ():
            name = column.field.name
            if column.batch_name != name:
                options["rename"][name] = column.batch_name
            if column.is_cast:
                options["dtypes"][name] = _dtype_argument(column.field)
            if column.fill is not None:
                options["fill_null"][name] = column.fill
            if column.is_masked:
                options["null_masks"].append(name)
            if column.stored:
                options["dense"].append(name)
        return {option: value for option, value in options.items() if value}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it to one file, with its vocabularies and tables.

        The file appears whole or not at all.

        >>> Pipeline([Hash("city", 1000)]).save("pipeline.zip")
        """
        contents = pipeline_file.PipelineContents(self._transforms, self._inputs, self._targets)
        pipeline_file.write(Path(path).expanduser(), contents)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Pipeline:
        """Read one that `save` wrote, in this or any earlier release. No code in it is run.

        >>> Pipeline([Hash("city", 1000)]).save("pipeline.zip")
        >>> Pipeline.load("pipeline.zip")({"city": ["Oslo"]})["city"].tolist()
        [680]
        """
        contents = pipeline_file.read(Path(path).expanduser())
        pipeline = cls(contents.transforms)
        pipeline._inputs = contents.inputs
        pipeline._targets = contents.targets
        return pipeline

    def _require_same_inputs(self, selected: Sequence[SelectedColumn]) -> None:
        expected = {column.batch_name: column for column in self._inputs or ()}
        for found in selected:
            wanted = expected.get(found.batch_name)
            if wanted and not _are_loaded_alike(found, wanted):
                raise ValueError(
                    f"the dataset has column {found.batch_name!r} as {_describe(found)}, but the "
                    f"pipeline was made for {_describe(wanted)}; open the dataset with "
                    "**pipeline.dataset_options, and cast any other difference with dtypes="
                )


def _flatten_pipelines(transforms: list[Any]) -> tuple[Any, ...]:
    """Check the transforms, and replace each pipeline among them with its own."""
    flattened: list[Any] = []
    for transform in transforms:
        if not callable(transform) or isinstance(transform, type):
            raise TypeError(f"Pipeline takes transforms or functions, not {transform!r:.60}")
        if isinstance(transform, Chain):
            flattened += transform._transforms
        else:
            flattened.append(transform)
    return tuple(flattened)


def _are_loaded_alike(first: SelectedColumn, second: SelectedColumn) -> bool:
    are_both_nan = first.fill != first.fill and second.fill != second.fill
    has_same_fill = first.fill == second.fill or are_both_nan
    return first.field.type == second.field.type and has_same_fill


def _describe(column: SelectedColumn) -> str:
    fill = "no fill" if column.fill is None else f"the fill {column.fill!r}"
    return f"{column.field.type} with {fill}"


def _dtype_argument(field: Field) -> Any:
    """Return what `dtypes=` takes for the type of a column's values."""
    if field.is_text:
        return field.kind
    if field.kind == "date":
        return pa.date32() if field.unit == "D" else pa.date64()
    if field.kind == "time":
        return pa.time32(field.unit) if field.dtype.itemsize == 4 else pa.time64(field.unit)
    if field.kind == "timestamp":
        return pa.timestamp(field.unit)
    if field.kind == "duration":
        return pa.duration(field.unit)
    return field.dtype.name
