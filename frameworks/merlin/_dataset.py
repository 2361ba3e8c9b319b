"""A dataset with Merlin's arguments, which wraps one of ours."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gpuloader._base.arguments import one_of
from gpuloader._dataset.dataset import Dataset as NativeDataset
from gpuloader._table import Field
from gpuloader.formats import Csv

from ._schema import Schema, Tags, column_schema_of


class Dataset:
    """The rows for the loaders of `gpuloader.merlin`, with the arguments of `merlin.io.Dataset`.

    Its `schema` can be changed or replaced. A loader takes the columns that are then in it, and
    those with the tag `TARGET` are its targets.

    Args:
        path_or_source: A `gpuloader.Dataset`, or anything that one can be made from.
        engine: "parquet" or "csv". By default it goes by the files' names.
        npartitions, part_size, part_mem_fraction, client, base_dataset: They have no effect.
        storage_options, dtypes: They mean the same as in `gpuloader.Dataset`.
        cpu: True keeps batches on the host.
        schema: By default that of the files, with NVTabular's tags.
        kwargs: `names` and `sep` for CSV, and any argument of `gpuloader.Dataset`.

    >>> from gpuloader import merlin
    >>> data = merlin.Dataset({"x": [1, 2], "y": [0, 1]}, part_size="100MB")
    >>> data.schema["y"] = data.schema["y"].with_tags(merlin.Tags.TARGET)
    >>> data.num_rows, data.schema.select_by_tag("target").column_names
    (2, ['y'])
    """

    def __init__(
        self,
        path_or_source: Any,
        engine: str | None = None,
        npartitions: int | None = None,
        part_size: int | str | None = None,
        part_mem_fraction: float | None = None,
        storage_options: Mapping[str, Any] | None = None,
        dtypes: Mapping[str, Any] | None = None,
        client: Any = "auto",
        cpu: bool | None = None,
        base_dataset: Any = None,
        schema: Schema | None = None,
        **kwargs: Any,
    ) -> None:
        one_of("engine", engine, None, "parquet", "csv")
        kwargs.pop("row_groups_per_part", None)
        source = path_or_source
        if isinstance(source, Dataset):
            schema = schema or source.schema.copy()
            source = source._native
        elif engine == "csv" or kwargs.keys() & {"names", "sep"}:
            names = kwargs.pop("names", None)
            delimiter = kwargs.pop("sep", None)
            source = Csv(source, names=names, delimiter=delimiter, storage_options=storage_options)
            storage_options = None
        self._native: NativeDataset = NativeDataset(
            source, storage_options=storage_options, dtypes=dtypes, **kwargs
        )
        self.cpu = bool(cpu)
        self.schema: Schema = schema or schema_of(self._native.schema, self._native.targets)

    @property
    def num_rows(self) -> int:
        """The number of rows."""
        return len(self._native)

    def _select(self, schema: Schema) -> NativeDataset:
        """Returns one of our datasets, with the columns and targets of `schema`."""
        targets = schema.select_by_tag(Tags.TARGET).column_names
        return NativeDataset(self._native, columns=schema.column_names, targets=targets)


def schema_of(fields: Mapping[str, Field], targets: tuple[str, ...]) -> Schema:
    """Converts one of our schemas to Merlin's, with the tag `TARGET` on the `targets`."""
    columns = []
    for field in fields.values():
        column = column_schema_of(field)
        columns.append(column.with_tags(Tags.TARGET) if column.name in targets else column)
    return Schema(columns)
