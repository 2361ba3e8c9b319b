"""Values to consecutive ids, and back. `docs/formats.md` describes a saved one."""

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
from gpuloader._dataset.readers.passes import over_partitions
from gpuloader._dataset.steps import IdMap
from gpuloader._sources.storage.writing import whole_or_nothing
from gpuloader._table import Array, Column, Field, Schema, TensorTable, nested, unnested
from gpuloader._table.devices import as_array, to_device
from gpuloader._transforms.columnwise import Columnwise, flat, shape_of
from gpuloader._transforms.counting import counts_in, merged
from gpuloader._transforms.index import Index, as_keys, first_where, key_type, rising_order
from gpuloader._transforms.numbers import as_ids

_VERSION = 1
_METADATA = b"gpuloader.vocabulary"


class Vocabulary(Columnwise):
    """Integers or text, alone or in lists, as int64 ids. `len` is what an embedding must hold.

    Args:
        columns: Those that it replaces. They share the ids.
        values: In the order of their ids.
        first_id: That of the first value. Those below it are reserved, and 0 is for padding.
        unknown_id: For other values and for null text. With None, they are an error. For class
            labels, pass `first_id=0` and `unknown_id=None`.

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
        """One pass over the columns. The commonest value comes first, and ties are sorted.

        Args:
            min_count: Rarer values are left out.
            max_size: The most that `len` may be, reserved ids included.
            values: These come first whatever their counts, so that existing ids hold.
            client: A `dask.distributed.Client` to count on, in the place of threads.

        >>> vocabulary = Vocabulary.fit({"word": ["a", "b", "b"]}, "word")
        >>> vocabulary.values.tolist(), vocabulary.counts.tolist()
        (['b', 'a'], [2, 1])
        """
        import pyarrow.compute as pc

        given = cls(columns, values, first_id=first_id, unknown_id=unknown_id)
        reader, least = as_dataset(dataset)._reader, whole_number("min_count", min_count, 1)
        room = (
            None
            if max_size is None
            else whole_number("max_size", max_size, len(given)) - len(given)
        )
        given._fields(reader.schema)
        kind = key_type(first := reader.schema[given.columns[0]])
        for field in given._inputs(reader.schema):
            if key_type(field) != kind:
                raise given._unfit(field, f"like {first.name!r}; cast one with dtypes=")

        counted = merged(over_partitions(reader, given.columns, counts_in, "Counting", client))
        if counted is None:
            return given
        known = given._index.keys if len(given._index.keys) else pa.array([], kind)
        places = pc.index_in(counted["value"], known).fill_null(-1).to_numpy()
        counts = counted["count"].to_numpy()
        given._counts[places[places >= 0]] = counts[places >= 0]
        new = counted.filter((places < 0) & (counts >= least))
        order = rising_order(new["value"].combine_chunks())
        order = order[np.argsort(-new["count"].to_numpy()[order], kind="stable")]
        new = new.take(order[:room])
        keys = pa.concat_arrays([known, *new["value"].chunks])
        given._index = Index(keys, "the vocabulary", are_distinct=True)
        given._counts = np.concatenate([given._counts, new["count"].to_numpy()])
        return given

    @property
    def values(self) -> Array:
        """`values[i]` has the id `first_id + i`."""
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
        """The same ids, for other columns.

        >>> Vocabulary("word", ["a", "b"]).on("query")({"query": ["b"]})["query"].tolist()
        [3]
        """
        other = copy.copy(self)
        Columnwise.__init__(other, columns)
        return other

    def decode(self, ids: Any) -> Any:
        """The values of an array or `Ragged` of ids, as objects. A reserved id gives None.

        >>> Vocabulary("word", ["a", "b"]).decode([3, 2, 1]).tolist()
        ['b', 'a', None]
        """
        ids, offsets = unnested(ids)
        ids = to_device(as_array(ids), None)
        if ids.size and (ids.dtype.kind not in "iu" or not 0 <= ids.min() <= ids.max() < len(self)):
            raise ValueError(f"ids must be integers from 0 to {len(self) - 1}")
        places = ids.reshape(-1).astype(np.int64) - self.first_id
        found = self._index.keys.take(pa.array(places, mask=places < 0)).to_pylist()
        objects = np.fromiter(found, object, len(found)).reshape(ids.shape)
        return nested(objects, [to_device(each, None) for each in offsets])

    def save(self, path: str | os.PathLike[str]) -> None:
        """As a Parquet file of `value`, `id` and `count`. It appears whole or not at all.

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
            metadata={_METADATA: json.dumps({"version": _VERSION, **settings})},
        )
        with whole_or_nothing(Path(path).expanduser()) as file:
            pq.write_table(table, file, write_page_checksum=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Vocabulary:
        """One that `save` wrote, in this or any earlier release.

        >>> Vocabulary("word", ["a", "b"]).save("words.parquet")
        >>> Vocabulary.load("words.parquet")
        Vocabulary(['word'], 4 ids)
        """
        with Path(path).expanduser().open("rb") as file:
            try:
                table = pq.ParquetFile(file, page_checksum_verification=True).read(
                    use_threads=False
                )
                settings = json.loads((table.schema.metadata or {})[_METADATA])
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
        for field in self._inputs(schema):
            self._require_ids(field)
            if not self._index.suits(field):
                raise self._unfit(field, f"like its {self._index.keys.type}; cast it with dtypes=")
        return {name: as_ids(schema[name], len(self)) for name in self.columns}

    def _columns(self, table: TensorTable) -> Mapping[str, Column]:
        return self._valuewise(table, self._ids)

    def _id_map(self) -> IdMap:
        absent = -1 if self.unknown_id is None else self.unknown_id
        return IdMap(
            partial(self._index.find, first=self.first_id, absent=absent), may_fail=absent < 0
        )

    def _ids(self, values: Array, name: str) -> Array:
        absent = -1 if self.unknown_id is None else self.unknown_id
        ids = self._index.find(flat(values), self.first_id, absent)
        if absent < 0 and (is_unknown := ids < 0).any():
            raise DataError(
                f"column {name!r} holds {first_where(flat(values), is_unknown)!r}, which the "
                "vocabulary lacks; fit it on these rows too, or give it an unknown_id"
            )
        return ids.reshape(shape_of(values))
