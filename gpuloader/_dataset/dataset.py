"""What to load: a source, the columns wanted from it, and what is made of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np

from gpuloader._base.arguments import as_weights, name_list, reject_merlin_arguments, whole_number
from gpuloader._base.errors import unknown_column
from gpuloader._dataset.cache import CacheStore
from gpuloader._dataset.caching import cache_dataset
from gpuloader._dataset.indexing import row_numbers
from gpuloader._dataset.opening import DatasetArguments, OpenedDataset
from gpuloader._dataset.readers import (
    MixedReader,
    PackedReader,
    Reader,
    SelectionVector,
    draws,
    subset_of,
)
from gpuloader._dataset.readers.mapped import with_transform
from gpuloader._sources.base import Format
from gpuloader._table import Array, Column, Schema, TensorTable
from gpuloader._table.devices import using_device
from gpuloader._table.rows import (
    rows_as_dicts,
    select_columns,
    to_plain,
    with_padding,
    with_python_text,
)
from gpuloader._table.schema import describe_table


class Dataset:
    """An immutable, picklable description of rows to load. Opening files reads only footers.

    Args:
        source: A file, folder, glob or URL, or a list of them; a pyarrow, pandas, polars or cuDF
            table; a dask or dask-cudf collection; a dict of arrays; a `Source`, or one of
            `gpuloader.formats`; anything with `__len__` and `__getitem__`; a generator of rows
            or tables; a Delta Lake or Iceberg table; a DuckDB or Polars query, or an Arrow stream;
            or, with only `columns` and `targets`, a dataset or a cache's folder.
        columns: The columns to load, in this order; all by default. Targets are always loaded.
        targets: The column or columns that framework loaders yield apart from the features; by
            default those that an NVTabular schema tags as targets. A transform may make them.
        filter: A pyarrow expression; only the rows where it is true are loaded. Opening reads
            its columns wherever folders and statistics cannot tell how many those are.
        dtypes: Casts by column. One that would overflow or cut a fraction off is an error.
        fill_null: A value for nulls in every column that can hold it, or a dict by column.
        null_masks: Columns, or True for all, that get a bool `name__is_null` beside them.
        rename: New names by old name. The other arguments take either; after a swap, `targets`
            means the new name and the rest the old.
        row_index: The name of an added int64 column that numbers the source's rows.
        storage_options: For the fsspec file system of a URL.
        index: A file that keeps the list of files, their schema and their row counts, so that
            opening reads nothing else. It is built if absent. Files added later are left out, and
            one that has changed is an error when it is read.
        dense: Columns that come as `[rows, ...]` arrays: Spark ML vectors, Hugging Face's
            `Array2D` and its kin, and lists that are all equally long.
        skip_bad_files: Leave out the files that cannot be opened, with a warning that names them.

    >>> Dataset({"x": [1, None], "y": [0, 1]}, targets="y", fill_null=0, dtypes={"y": "float32"})
    Dataset(2 rows, x: int64, y: float32, targets=['y'])
    """

    @reject_merlin_arguments
    def __init__(
        self,
        source: Any,
        *,
        columns: str | Iterable[str] | None = None,
        targets: str | Iterable[str] | None = None,
        filter: Any = None,
        dtypes: Mapping[str, Any] | None = None,
        fill_null: Any = None,
        null_masks: bool | str | Iterable[str] = False,
        rename: Mapping[str, str] | None = None,
        row_index: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        index: str | PathLike[str] | None = None,
        dense: str | Iterable[str] | None = None,
        skip_bad_files: bool = False,
    ) -> None:
        if isinstance(source, list | tuple) and source and isinstance(source[0], Dataset | Format):
            raise TypeError("a list holds paths or rows; to combine datasets, use gpuloader.mix")
        if isinstance(source, Dataset):
            source = source._origin.open()
        arguments = DatasetArguments(
            source,
            columns=columns,
            targets=targets,
            filter=filter,
            dtypes=dtypes,
            fill_null=fill_null,
            null_masks=null_masks,
            rename=rename,
            row_index=row_index,
            storage_options=storage_options,
            index=index,
            dense=dense,
            skip_bad_files=skip_bad_files,
        )
        self._origin: OpenedDataset | DatasetArguments = arguments.open_unless_stream()

    @property
    def schema(self) -> Schema:
        """The columns as batches will have them."""
        return self._reader.schema

    @property
    def targets(self) -> tuple[str, ...]:
        """The columns that framework loaders yield apart from the features."""
        return self._origin.open().targets

    def __len__(self) -> int:
        return self._reader.rows

    def __repr__(self) -> str:
        targets = f", targets={list(self.targets)}" if self.targets else ""
        return f"Dataset({describe_table(len(self), self.schema)}{targets})"

    def __getitem__(self, rows: Any) -> Any:
        """Return one row as a dict. A slice, a mask or several numbers give what `take` does.

        >>> data = Dataset({"x": [5, 6, 7], "items": [[1], [], [2, 3]]})
        >>> data[-1]["items"].tolist(), data[1:]["x"].tolist()
        ([2, 3], [6, 7])
        """
        if isinstance(rows, str):
            raise TypeError(f"a dataset is indexed by rows; use column({rows!r})")
        if isinstance(rows, slice) or np.ndim(rows):
            return self.take(rows)
        return self.__getitems__([whole_number("a row", rows)])[0]

    def __getitems__(self, rows: Sequence[int]) -> list[dict[str, Any]]:
        """Return several rows as dicts, so that torch's `DataLoader` fetches a batch at once."""
        if isinstance(rows, list) and not rows:
            return rows  # the very list, which may be a ticket from a loader's `batch_sampler`
        return list(rows_as_dicts(self.take(rows)))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Yield each row as a dict, for a look at the data. A loader is far faster."""
        reader = self._reader.for_full_scan()
        for partition in np.flatnonzero(reader.partition_rows).tolist():
            first, stop = reader.first_rows[partition : partition + 2]
            step = reader.piece_rows(partition)
            for start in range(first, stop, step):
                yield from rows_as_dicts(self.take(range(start, min(start + step, stop))))

    def take(self, rows: Any) -> TensorTable:
        """Return rows by number, slice or mask, in the order asked. Only their row groups are read.

        >>> Dataset({"x": [5, 6, 7]}).take([2, 0, 2])["x"].tolist()
        [7, 5, 7]
        """
        numbers = row_numbers(rows, len(self))
        if isinstance(numbers, range):
            numbers = np.arange(numbers.start, numbers.stop, numbers.step)
        return _take_as_batch(self._reader, numbers, self.schema)

    def column(self, name: str) -> Column:
        """Read one whole column, without the others.

        >>> Dataset({"x": [5, 6], "y": [0, 1]}).column("y").tolist()
        [0, 1]
        """
        if name not in self.schema:
            raise unknown_column(name, self.schema, "column", "the dataset")
        schema = Schema([self.schema[name]])
        table = _take_as_batch(self._reader.project([name]), np.arange(len(self)), schema)
        return table[name]

    def subset(self, rows: Any) -> Dataset:
        """Return the rows that `take` would give, as a dataset. Nothing is read.

        >>> Dataset({"x": [5, 6, 7]}).subset([True, False, True]).column("x").tolist()
        [5, 7]
        """
        return self._subset(row_numbers(rows, len(self)))

    def split(
        self,
        fractions: Sequence[float],
        *,
        seed: int = 0,
        stratify: str | None = None,
        by: str | None = None,
    ) -> list[Dataset]:
        """Split the rows at random into parts, which have each row once and keep the rows' order.

        Args:
            fractions: They add up to 1. The parts' sizes are exact to a row.
            stratify: A column, each of whose values is split in those fractions.
            by: A column such as a user's id. Rows with one value stay together, and a value goes
                to the same part in any dataset. The parts' sizes are then approximate.

        >>> [len(part) for part in Dataset({"x": range(10)}).split([0.8, 0.2])]
        [8, 2]
        """
        shares = as_weights("fractions", fractions)
        if abs(sum(shares) - 1) > 1e-6:
            raise ValueError(f"fractions must add up to 1, not to {sum(shares):g}")
        parts = draws.split(self._reader, shares, whole_number("seed", seed), stratify, by)
        return [self._subset(part) for part in parts]

    def folds(
        self, count: int, *, seed: int = 0, stratify: str | None = None, by: str | None = None
    ) -> Iterator[tuple[Dataset, Dataset]]:
        """Yield `(the rest, the part)` for each of `count` equal parts, for k-fold validation.

        >>> [(len(train), len(test)) for train, test in Dataset({"x": range(9)}).folds(3)]
        [(6, 3), (6, 3), (6, 3)]
        """
        shares = [1.0] * whole_number("count", count, 2)
        parts = draws.split(self._reader, shares, whole_number("seed", seed), stratify, by)
        return ((self._subset(part.complement(len(self))), self._subset(part)) for part in parts)

    def resample(
        self,
        num_rows: int | None = None,
        *,
        weights: str | Array | None = None,
        balance: str | None = None,
        seed: int = 0,
        each_epoch: bool = False,
        weight_column: str | None = None,
    ) -> Dataset:
        """Draw `num_rows` rows, by default as many as there are. They keep their order.

        A row comes its expected number of times, rounded up or down at random.

        Args:
            weights: A column, or a number for each row.
            balance: A column, each of whose values gets an equal share of the rows.
            each_epoch: Let a loader draw anew for each of its epochs.
            weight_column: The name of an added float32 column with each row's correcting weight,
                which is 1 over the number of times that it is expected.

        >>> Dataset({"y": [0, 0, 0, 1]}).resample(6, balance="y").column("y").tolist()
        [0, 0, 0, 1, 1, 1]
        """
        rows = len(self) if num_rows is None else whole_number("num_rows", num_rows, 0)
        seed = whole_number("seed", seed)
        if not isinstance(weight_column, str | None):
            raise TypeError(f"weight_column must be a new column's name, not {weight_column!r:.60}")
        reader = draws.resample(
            self._reader, rows, seed, weights, balance, weight_column, bool(each_epoch)
        )
        return self._with_reader(reader)

    def map(self, fn: Callable[..., Any]) -> Dataset:
        """Transform the rows with `fn(table)`, or with `fn(table, rng)` if it is random.

        It gets many rows at once, on a background thread, and must keep their count. It is called
        now on the first few, to learn its types.

        >>> Dataset({"x": [1, 2]}).map(lambda table: {**table, "half": table["x"] / 2})
        Dataset(2 rows, x: int64, half: float64)
        """
        return self._with_reader(with_transform(self._reader, fn))

    def pack(self, columns: str | Iterable[str], length: int, *, end: int | None = None) -> Dataset:
        """Lay lists end to end and cut them into rows of `length`, for a language model.

        Beside the first column come `name__segments`, which numbers a row's lists from 1 and is 0
        where the last row is padded, and `name__positions`, each token's place in its list.

        Args:
            columns: A list column, or several with the same lengths. Others are left out.
            end: A token to put after each list of the first column; the others get 0 there.

        >>> packed = Dataset({"ids": [[1, 2, 3], [4, 5]]}).pack("ids", 4)[:]
        >>> packed["ids"].tolist(), packed["ids__segments"].tolist()
        ([[1, 2, 3, 4], [5, 0, 0, 0]], [[1, 1, 1, 2], [1, 0, 0, 0]])
        """
        names = name_list("columns", columns)
        length = whole_number("length", length, 1)
        return self._with_reader(PackedReader(self._reader, names, length, end))

    def cache(
        self,
        path: str | PathLike[str] | CacheStore | None = None,
        *,
        max_bytes: int | None = None,
        device: Any = None,
        version: str | None = None,
        raw: bool = False,
        client: Any = None,
    ) -> Dataset:
        """Return a dataset of the same rows, which are decoded and transformed only once.

        Args:
            path: A folder, in which the cache is built now unless it is there already. Without
                one, rows stay in memory as they are first read.
            max_bytes: In memory, the most to keep. The rest is read from the source.
            device: "cuda" or "cuda:N", to keep them in a GPU's memory.
            version: Needed where we cannot see what the rows depend on. Change it when they do.
            raw: Keep the bytes of remote Parquet files, not decoded rows.
            client: A `dask.distributed.Client` to build on, whose workers see `path` too.

        >>> Dataset({"x": [1, 2]}).cache()
        Dataset(2 rows, x: int64)
        """
        opened = cache_dataset(self._origin, path, max_bytes, device, version, raw, client)
        return _from_opened(opened)

    @property
    def _reader(self) -> Reader:
        return self._origin.open().reader

    def _with_reader(self, reader: Reader) -> Dataset:
        """Return a dataset of another reader's rows, with the same targets."""
        return _from_opened(OpenedDataset(reader, self.targets))

    def _subset(self, rows: SelectionVector | range | Array) -> Dataset:
        return self._with_reader(subset_of(self._reader, rows))


def mix(
    datasets: Sequence[Dataset],
    weights: Sequence[float] | None = None,
    *,
    num_rows: int | None = None,
    seed: int = 0,
    each_epoch: bool = False,
) -> Dataset:
    """Interleave datasets with the same columns, so that any run of rows has each one's share.

    Args:
        weights: Each dataset's share of the rows; by default, its size.
        num_rows: The length of an epoch; by default, the sum of the sizes. A dataset is repeated
            or sampled to fill its share.
        each_epoch: Let a loader draw those samples anew for each of its epochs.

    >>> datasets = [Dataset({"x": [1, 2, 3, 4]}), Dataset({"x": [0]})]
    >>> mix(datasets, [2, 1], num_rows=6).column("x").tolist()
    [1, 0, 2, 3, 0, 4]
    """
    if not isinstance(datasets, list | tuple) or not datasets:
        raise TypeError("mix takes a list of one or more datasets")
    inputs = [as_dataset(dataset) for dataset in datasets]
    targets = [dataset.targets for dataset in inputs]
    if len(set(targets)) > 1:
        raise ValueError(f"mix: the targets differ, {[list(names) for names in targets]}")
    sizes = [len(dataset) for dataset in inputs]
    shares = as_weights("weights", sizes if weights is None else weights)
    rows = sum(sizes) if num_rows is None else whole_number("num_rows", num_rows, 0)
    readers = [dataset._reader for dataset in inputs]
    seed = whole_number("seed", seed)
    return inputs[0]._with_reader(MixedReader(readers, shares, rows, seed, bool(each_epoch)))


def as_dataset(source: Any) -> Dataset:
    return source if isinstance(source, Dataset) else Dataset(source)


def _from_opened(opened: OpenedDataset) -> Dataset:
    dataset = Dataset.__new__(Dataset)
    dataset._origin = opened
    return dataset


def _take_as_batch(reader: Reader, rows: Array, schema: Schema) -> TensorTable:
    """Take rows in the form that users get: with any padding applied, and text as Python's."""
    with using_device(reader.device):
        table = to_plain(select_columns(reader.take(rows), schema))
        return with_python_text(*with_padding(table, schema))
