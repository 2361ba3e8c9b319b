"""The transform that maps values to consecutive ids.

`docs/reference/formats.md` describes its file.
"""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuloader._base.arguments import whole_number
from gpuloader._base.errors import DataError, one_line, require_version
from gpuloader._dataset.dataset import as_dataset
from gpuloader._dataset.readers.passes import map_partitions
from gpuloader._dataset.steps import IdMap, Rng
from gpuloader._sources.storage.writing import atomic_write
from gpuloader._table import Array, Column, Field, Schema, TensorTable, nest, unnest
from gpuloader._table.devices import as_array, to_device
from gpuloader._transforms.columnwise import Columnwise, flatten, shape_of
from gpuloader._transforms.counting import count_values_in, merge_counts
from gpuloader._transforms.index import Index, argsort_keys, as_keys, first_flagged_value, key_type
from gpuloader._transforms.numbers import id_field

_VERSION = 1
_METADATA_KEY = b"gpuloader.vocabulary"


class Vocabulary(Columnwise):
    """Maps integers or text, alone or in lists, to int64 ids.

    Its `len` is the number of rows that an embedding table needs.

    Args:
        columns: The columns that it replaces. They share the ids.
        values: The known values, in the order of their ids.
        first_id: The id of the first value. Lower ids are reserved, and 0 is for padding.
        unknown_id: The id of other values and of null text. With None, those are an error. For
            class labels, pass `first_id=0` and `unknown_id=None`.

    >>> vocabulary = Vocabulary("word", ["b", "a"])
    >>> len(vocabulary), vocabulary({"word": ["a", "b", "z"]})["word"].tolist()
    (4, [3, 2, 1])
    """

    def __init__(
        self,
        columns: str | Iterable[str],
        values: Any,
        *,
        first_id: int = 2,
        unknown_id: int | None = 1,
    ) -> None:
        super().__init__(columns)
        self._index = Index(as_keys(values, "values"), "the vocabulary")
        self._counts = np.zeros(len(self._index.keys), np.int64)
        self.first_id = whole_number("first_id", first_id, 0)
        self.unknown_id = None if unknown_id is None else whole_number("unknown_id", unknown_id, 0)
        if self.unknown_id is not None and self.unknown_id >= self.first_id:
            raise ValueError(
                f"unknown_id={unknown_id} is not below first_id={first_id}, and so not reserved; "
                "lower it, or pass None"
            )

    @classmethod
    def fit(
        cls,
        dataset: Any,
        columns: str | Iterable[str],
        *,
        min_count: int = 1,
        max_size: int | None = None,
        values: Any = (),
        first_id: int = 2,
        unknown_id: int | None = 1,
        client: Any = None,
    ) -> Vocabulary:
        """Count the columns' values in one pass. The commonest comes first, and ties are sorted.

        Args:
            min_count: Rarer values are left out.
            max_size: The most that `len` may be, reserved ids included.
            values: These come first whatever their counts, so that existing ids hold.
            client: A `dask.distributed.Client` to count on, in the place of threads.

        >>> vocabulary = Vocabulary.fit({"word": ["a", "b", "b"]}, "word")
        >>> vocabulary.values.tolist(), vocabulary.counts.tolist()
        (['b', 'a'], [2, 1])
        """
        vocabulary = cls(columns, values, first_id=first_id, unknown_id=unknown_id)
        reader = as_dataset(dataset)._reader
        min_count = whole_number("min_count", min_count, 1)
        max_new_values = None
        if max_size is not None:
            max_new_values = whole_number("max_size", max_size, len(vocabulary)) - len(vocabulary)
        value_type = vocabulary._common_key_type(reader.schema)
        parts = map_partitions(reader, vocabulary.columns, count_values_in, "Counting", client)
        counts = merge_counts(parts)
        if counts is not None:
            vocabulary._add_counts(counts, value_type, min_count, max_new_values)
        return vocabulary

    @property
    def values(self) -> Array:
        """The known values. `values[i]` has the id `first_id + i`."""
        return self._index.keys.to_numpy(zero_copy_only=False, writable=True)

    @property
    def counts(self) -> Array:
        """How often `fit` saw each of the `values`."""
        return self._counts.copy()

    def __len__(self) -> int:
        return self.first_id + len(self._index.keys)

    def __repr__(self) -> str:
        return f"Vocabulary({list(self.columns)}, {len(self)} ids)"

    def on(self, columns: str | Iterable[str]) -> Vocabulary:
        """Return a vocabulary with the same ids, for other columns.

        >>> Vocabulary("word", ["a", "b"]).on("query")({"query": ["b"]})["query"].tolist()
        [3]
        """
        other = copy.copy(self)
        Columnwise.__init__(other, columns)
        return other

    def decode(self, ids: Any) -> Any:
        """Return the values of an array or `Ragged` of ids, as objects. Reserved ids give None.

        >>> Vocabulary("word", ["a", "b"]).decode([3, 2, 1]).tolist()
        ['b', 'a', None]
        """
        ids, levels = unnest(ids)
        ids = to_device(as_array(ids), None)
        if ids.size and (ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= len(self)):
            raise ValueError(f"ids must be integers from 0 to {len(self) - 1}")
        positions = ids.reshape(-1).astype(np.int64) - self.first_id
        is_reserved = positions < 0
        values = self._index.keys.take(pa.array(positions, mask=is_reserved)).to_pylist()
        objects = np.fromiter(values, object, len(values)).reshape(ids.shape)
        return nest(objects, [to_device(offsets, None) for offsets in levels])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a Parquet file of `value`, `id` and `count`. It appears whole or not at all.

        >>> Vocabulary("word", ["a", "b"]).save("words.parquet")
        >>> Dataset("words.parquet")
        Dataset(2 rows, value: string, id: int64, count: int64)
        """
        settings = {
            "columns": self.columns,
            "first_id": self.first_id,
            "unknown_id": self.unknown_id,
        }
        ids = np.arange(self.first_id, len(self))
        table = pa.table(
            {"value": self._index.keys, "id": ids, "count": self._counts},
            metadata={_METADATA_KEY: json.dumps({"version": _VERSION, **settings})},
        )
        with atomic_write(Path(path).expanduser()) as file:
            pq.write_table(table, file, write_page_checksum=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Vocabulary:
        """Read a file that `save` wrote, in this or any earlier release.

        >>> Vocabulary("word", ["a", "b"]).save("words.parquet")
        >>> Vocabulary.load("words.parquet")
        Vocabulary(['word'], 4 ids)
        """
        with Path(path).expanduser().open("rb") as file:
            try:
                parquet = pq.ParquetFile(file, page_checksum_verification=True)
                table = parquet.read(use_threads=False)
                metadata = table.schema.metadata or {}
                settings = json.loads(metadata[_METADATA_KEY])
            except (pa.ArrowException, OSError, KeyError, ValueError) as error:
                raise DataError(
                    f"{path} is not a saved vocabulary, or is damaged ({one_line(error)}); for "
                    "values of your own, use Vocabulary(columns, values)"
                ) from None
        require_version(path, settings.pop("version"), _VERSION)
        loaded = cls(values=table["value"], **settings)
        if not np.array_equal(table["id"].to_numpy(), np.arange(loaded.first_id, len(loaded))):
            raise DataError(f"{path}: its ids do not count up from {loaded.first_id}; restore it")
        loaded._counts = table["count"].to_numpy()
        return loaded

    def _common_key_type(self, schema: Schema) -> pa.DataType:
        """Check the columns, and return the one Arrow type that all their values have as keys."""
        self._fields(schema)
        first = schema[self.columns[0]]
        for field in self._input_fields(schema):
            if key_type(field) != key_type(first):
                raise self._wrong_type(field, f"like {first.name!r}; cast one with dtypes=")
        return key_type(first)

    def _add_counts(
        self, table: pa.Table, value_type: pa.DataType, min_count: int, max_new_values: int | None
    ) -> None:
        """Record the counts of the known values, and append the commonest of the others."""
        import pyarrow.compute as pc

        known = self._index.keys if len(self._index.keys) else pa.array([], value_type)
        positions = pc.index_in(table["value"], known).fill_null(-1).to_numpy()
        is_known = positions >= 0
        counts = table["count"].to_numpy()
        self._counts[positions[is_known]] = counts[is_known]

        new = table.filter(~is_known & (counts >= min_count))
        by_value = argsort_keys(new["value"].combine_chunks())
        new_counts = new["count"].to_numpy()
        by_count = by_value[np.argsort(-new_counts[by_value], kind="stable")]
        new = new.take(by_count[:max_new_values])
        keys = pa.concat_arrays([known, *new["value"].chunks])
        self._index = Index(keys, "the vocabulary", are_distinct=True)
        self._counts = np.concatenate([self._counts, new["count"].to_numpy()])

    def _arguments(self) -> dict[str, Any]:
        return {
            "columns": self.columns,
            "values": self._index.keys,
            "counts": self._counts,
            "first_id": self.first_id,
            "unknown_id": self.unknown_id,
        }

    @classmethod
    def _from_arguments(cls, **arguments: Any) -> Self:
        counts = arguments.pop("counts")
        vocabulary = cls(**arguments)
        vocabulary._counts = counts
        return vocabulary

    def _for_serving(self, present: Collection[str]) -> Self | None:
        self._index.prepare_for_few_values()
        return super()._for_serving(present)

    def _cache_key_parts(self) -> Any:
        return self.columns, self._index.keys, self.first_id, self.unknown_id

    def _fields(self, schema: Schema) -> Mapping[str, Field]:
        for field in self._input_fields(schema):
            self._require_ids(field)
            if not self._index.accepts(field):
                raise self._wrong_type(
                    field, f"like its {self._index.keys.type}; cast it with dtypes="
                )
        return {name: id_field(schema[name], len(self)) for name in self.columns}

    def _new_columns(self, table: TensorTable, rng: Rng) -> Mapping[str, Column]:
        return self._map_values(table, self._ids)

    def _id_map(self) -> IdMap:
        absent = -1 if self.unknown_id is None else self.unknown_id
        find_ids = partial(self._index.find, first_id=self.first_id, absent=absent)
        return IdMap(find_ids, may_fail=self.unknown_id is None)

    def _ids(self, values: Array, name: str) -> Array:
        flat_values = flatten(values)
        absent = -1 if self.unknown_id is None else self.unknown_id
        ids = self._index.find(flat_values, self.first_id, absent)
        if self.unknown_id is None and (ids < 0).any():
            raise DataError(
                f"column {name!r} holds {first_flagged_value(flat_values, ids < 0)!r}, which the "
                "vocabulary lacks; fit it on these rows too, or give it an unknown_id"
            )
        return ids.reshape(shape_of(values))
