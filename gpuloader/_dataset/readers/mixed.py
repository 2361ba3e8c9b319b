"""Several readers' rows, interleaved by weight."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from gpuloader._dataset.readers.base import LaneDemand, Reader, TakingReader
from gpuloader._dataset.readers.dealing import dealt, hand_sizes, spread_before
from gpuloader._dataset.readers.picks import DrawnPicks, Picks
from gpuloader._dataset.readers.redrawn import purpose_in
from gpuloader._dataset.readers.subset import subset_of
from gpuloader._sources.columns.labels import agreed_class_names
from gpuloader._table import Array, Field, Schema, TensorTable
from gpuloader._table.rows import no_rows, select_columns, take_from, to_plain


class _Hand(NamedTuple):
    """One dataset's rows in a mix: `whole_rows` from repeating a parent, and then the `extra`.

    Parents go by their index. The extra rows are picked from the same one, unless it was sorted.
    """

    parent: int
    whole_rows: int
    extra_parent: int
    extra: Picks


class MixedReader(TakingReader):
    """Any stretch of rows has every parent's share.

    A parent gives all its rows in order as often as they fit in its share, and then a random
    choice of them.
    """

    def __init__(
        self,
        parents: Sequence[Reader],
        weights: list[float],
        rows: int,
        seed: int,
        each_epoch: bool = False,
    ) -> None:
        if len(weights) != len(parents):
            raise ValueError(f"mix: there are {len(parents)} datasets and {len(weights)} weights")
        schema = _common_schema(parents)
        row_bytes = np.average([parent.row_bytes for parent in parents], weights=weights)
        super().__init__(schema, rows, float(row_bytes), *parents)
        self._weights, self._seed, self._each_epoch = weights, seed, each_epoch
        self._hands = list(self._deal(0))
        self.is_redrawn |= each_epoch
        self.held_share = max(parent.held_share for parent in parents)

    def take(self, rows: Array) -> TensorTable:
        hands, places = dealt(rows, self._weights)
        tables, which = list[TensorTable](), np.empty(len(rows), np.uint32)
        row_in_table = np.empty(len(rows), np.int64)
        for index, hand in enumerate(self._hands):
            for chosen, table in self._take_from(hand, np.flatnonzero(hands == index), places):
                which[chosen], row_in_table[chosen] = len(tables), np.arange(len(chosen))
                tables.append(to_plain(select_columns(table, self.schema)))
        return take_from(tables, which, row_in_table) if tables else no_rows(self.schema)

    def in_source_order(self) -> Reader:
        parents, hands = list(self.parents), []
        for hand in self._hands:
            parent = self.parents[hand.parent]
            parents[hand.parent] = parent.in_source_order()
            if parents[hand.parent] is not parent and len(hand.extra):
                parents.append(subset_of(parent, hand.extra).in_source_order())
                everything = Picks.of(range(len(hand.extra)))
                hand = hand._replace(extra_parent=len(parents) - 1, extra=everything)
            hands.append(hand)
        if tuple(parents) == self.parents:
            return self
        reader = self._over(parents)
        reader._hands = hands
        return reader

    def for_epoch(self, epoch: int) -> Reader:
        if not self.is_redrawn:
            return self
        reader = self._over(parent.for_epoch(epoch) for parent in self.parents)
        reader._hands = list(self._deal(epoch)) if self._each_epoch else self._hands
        return reader

    def _deal(self, epoch: int) -> Iterator[_Hand]:
        sizes = hand_sizes(self.rows, self._weights)
        for index, (parent, size) in enumerate(zip(self.parents, sizes, strict=True)):
            if size and not parent.rows:
                raise ValueError(f"mix: dataset {index} is empty, so its weight must be 0")
            among = max(parent.rows, 1)
            before = partial(spread_before, size % among, among)
            extra = DrawnPicks(parent.rows, before, *purpose_in(epoch, self._seed, "mix", index))
            yield _Hand(index, size - len(extra), index, extra)

    def _take_from(
        self, hand: _Hand, members: Array, places: Array
    ) -> Iterator[tuple[Array, TensorTable]]:
        """Some of the `members` at a time, and the rows at their `places` in this hand."""
        is_extra = places[members] >= hand.whole_rows
        if len(whole := members[~is_extra]):
            parent = self.parents[hand.parent]
            rows = places[whole] % parent.rows
            # Where a repeat begins, one call would read all that lies between the end and the top.
            restarts = np.flatnonzero(rows[1:] < rows[:-1]) + 1
            cuts = restarts if len(restarts) == 1 else restarts[:0]
            for chosen, wanted in zip(np.split(whole, cuts), np.split(rows, cuts), strict=True):
                yield chosen, parent.take(wanted)
        if len(extra := members[is_extra]):
            rows = hand.extra[places[extra] - hand.whole_rows]
            yield extra, self.parents[hand.extra_parent].take(rows)

    def _demand_of(self, parent: int, demand: LaneDemand) -> LaneDemand:
        """A parent is gone through once for each repeat, and shares the memory with the others."""
        passes = [0.0] * len(self.parents)
        for hand in self._hands:
            passes[hand.parent] += hand.whole_rows / max(self.parents[hand.parent].rows, 1)
            passes[hand.extra_parent] += len(hand.extra) > 0
        if not passes[parent]:
            return demand._replace(share=1)
        used = compress(self.parents, passes)
        sharers = max(sum(not each.is_seekable for each in used), 1)
        return LaneDemand(demand.lanes, demand.share * passes[parent], demand.keep_bytes // sharers)

    def project(self, names: Collection[str]) -> Reader:
        reader = self._over(parent.project(names) for parent in self.parents)
        reader.schema = Schema(self.schema[name] for name in names)
        return reader

    def cache_key_parts(self) -> Iterator[Any]:
        yield list(self.schema)  # after `project`, the parents may have more
        yield from super().cache_key_parts()

    def state_fingerprint(self) -> Iterable[bytes]:
        yield repr(("mixed", self._weights, self.rows, self._seed)).encode()
        if self._each_epoch:
            yield b"each epoch"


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
    return Schema(_common_field([parent.schema[name] for parent in parents]) for name in first)


def _common_field(fields: list[Field]) -> Field:
    sizes = [field.cardinality for field in fields]
    class_names = {f"dataset {index}": field.class_names for index, field in enumerate(fields)}
    return replace(
        fields[0],
        cardinality=max(filter(None, sizes)) if all(sizes) else None,
        class_names=agreed_class_names(fields[0].name, class_names),
    )
