"""Several readers' rows, interleaved by weight."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpuloader._dataset.readers.base import Reader, Virtual
from gpuloader._dataset.readers.dealing import dealt, hand_sizes, random_places, spread
from gpuloader._dataset.readers.picks import Picks
from gpuloader._table import Array, Schema, TensorTable
from gpuloader._table.rows import no_rows, plain, select_columns, take_from


class Mixed(Virtual):
    """Any stretch of rows has every parent's share.

    A parent gives all its rows in order as often as they fit in its share, and then a random
    choice of them.
    """

    def __init__(
        self, parents: Sequence[Reader], weights: list[float], rows: int, seed: int
    ) -> None:
        if len(weights) != len(parents):
            raise ValueError(f"mix: there are {len(parents)} datasets and {len(weights)} weights")
        schema = _common_schema(parents)
        self._weights, self._seed = weights, seed
        sizes = hand_sizes(rows, weights)
        self._whole, self._extra = [], []
        for index, (parent, size) in enumerate(zip(parents, sizes, strict=True)):
            if size and not parent.rows:
                raise ValueError(f"mix: dataset {index} is empty, so its weight must be 0")
            extra = size % max(parent.rows, 1)
            stretches = random_places(parent.rows if extra else 0, seed, "mix", index)
            self._whole.append(size - extra)
            self._extra.append(
                Picks(np.flatnonzero(spread(places, extra, parent.rows)) for places in stretches)
            )
        row_bytes = np.average([parent.row_bytes for parent in parents], weights=weights)
        super().__init__(schema, rows, float(row_bytes), *parents)

    def take(self, rows: Array) -> TensorTable:
        hands, places = dealt(rows, self._weights)
        tables, which = list[TensorTable](), np.empty(len(rows), np.uint32)
        for hand, parent in enumerate(self.parents):
            if not len(chosen := np.flatnonzero(hands == hand)):
                continue
            own = places[chosen]
            wanted, is_extra = own % parent.rows, own >= self._whole[hand]
            wanted[is_extra] = self._extra[hand][own[is_extra] - self._whole[hand]]
            which[chosen], places[chosen] = len(tables), np.arange(len(chosen))
            tables.append(plain(select_columns(parent.take(wanted), self.schema)))
        return take_from(tables, which, places) if tables else no_rows(self.schema)

    def project(self, names: Collection[str]) -> Reader:
        reader = self._over(parent.project(names) for parent in self.parents)
        reader.schema = Schema(self.schema[name] for name in names)
        return reader

    def cache_key_parts(self) -> Iterator[Any]:
        yield list(self.schema)  # after `project`, the parents may have more
        yield from super().cache_key_parts()

    def state_fingerprint(self) -> Iterable[bytes]:
        return [repr(("mixed", self._weights, self.rows, self._seed)).encode()]


def _common_schema(parents: Sequence[Reader]) -> Schema:
    first = parents[0].schema
    for index, parent in enumerate(parents):
        if parent.device != parents[0].device:
            raise ValueError(f"mix: datasets 0 and {index} are on different devices; move one")
        for name in {**first, **parent.schema}:
            ours, theirs = (s[name].type if name in s else "absent" for s in (first, parent.schema))
            if ours != theirs or first[name] != parent.schema[name]:
                raise ValueError(
                    f"mix: column {name!r} is {ours} in dataset 0 and {theirs} in dataset {index}; "
                    "make them alike with columns=, dtypes= or map"
                )
    sizes = {name: [parent.schema[name].cardinality for parent in parents] for name in first}
    return Schema(
        replace(field, cardinality=max(filter(None, sizes[name])) if all(sizes[name]) else None)
        for name, field in first.items()
    )
