"""Several readers' rows, interleaved by weight."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuloader._dataset.readers.apportioning import assign_groups, copies_before, group_sizes
from gpuloader._dataset.readers.base import Reader
from gpuloader._dataset.readers.pass_settings import LaneDemand
from gpuloader._dataset.readers.redrawn import purpose_for_epoch
from gpuloader._dataset.readers.selection_vector import RandomSelectionVector, SelectionVector
from gpuloader._dataset.readers.subset import subset_of
from gpuloader._dataset.readers.take_based import TakeBasedReader
from gpuloader._sources.columns.labels import agreed_class_names
from gpuloader._table import AnyTable, Array, Field, Schema, TensorTable
from gpuloader._table.rows import empty_table, select_columns, take_from, to_plain


class _MixComponent(NamedTuple):
    """One dataset's rows in a mix: whole repeats of it, followed by a random remainder.

    Attributes:
        parent: The index of the dataset's reader among the mix's parents.
        repeated_rows: The number of rows that the whole repeats give.
        remainder_parent: The index of the reader that the remainder comes from. It differs from
            `parent` only after `in_source_order` has sorted that one.
        remainder: The remainder's rows in that reader.
    """

    parent: int
    repeated_rows: int
    remainder_parent: int
    remainder: SelectionVector


class MixedReader(TakeBasedReader):
    """A view that interleaves its parents, so that any run of rows has each one's share.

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
        self._weights = weights
        self._seed = seed
        self._each_epoch = each_epoch
        self._components = self._draw_components(epoch=0)
        self.changes_each_epoch |= each_epoch
        self.held_share = max(parent.held_share for parent in parents)

    def take(self, rows: Array) -> TensorTable:
        component_of_row, positions = assign_groups(rows, self._weights)
        tables: list[TensorTable] = []
        table_of_row = np.empty(len(rows), np.uint32)
        row_in_table = np.empty(len(rows), np.int64)
        for index, component in enumerate(self._components):
            members = np.flatnonzero(component_of_row == index)
            for targets, table in self._take_from_component(component, members, positions):
                table_of_row[targets] = len(tables)
                row_in_table[targets] = np.arange(len(targets))
                tables.append(to_plain(select_columns(table, self.schema)))
        if not tables:
            return empty_table(self.schema)
        return take_from(tables, table_of_row, row_in_table)

    def _take_from_component(
        self, component: _MixComponent, members: Array, positions: Array
    ) -> Iterator[tuple[Array, AnyTable]]:
        """Yield tables of one component's rows, each after the rows of the result that it fills.

        `members` are the result's rows that the component fills, and `positions` has each result
        row's position within its component.
        """
        is_in_remainder = positions[members] >= component.repeated_rows
        in_repeats = members[~is_in_remainder]
        in_remainder = members[is_in_remainder]
        if len(in_repeats):
            parent = self.parents[component.parent]
            rows = positions[in_repeats] % parent.rows
            # Where the rows wrap around once, a single `take` would read all that lies between.
            wraps = np.flatnonzero(rows[1:] < rows[:-1]) + 1
            if len(wraps) == 1:
                wrap = wraps[0]
                yield in_repeats[:wrap], parent.take(rows[:wrap])
                yield in_repeats[wrap:], parent.take(rows[wrap:])
            else:
                yield in_repeats, parent.take(rows)
        if len(in_remainder):
            rows = component.remainder[positions[in_remainder] - component.repeated_rows]
            yield in_remainder, self.parents[component.remainder_parent].take(rows)

    def in_source_order(self) -> Reader:
        parents = list(self.parents)
        components = []
        for component in self._components:
            parent = self.parents[component.parent]
            sorted_parent = parent.in_source_order()
            parents[component.parent] = sorted_parent
            if sorted_parent is not parent and len(component.remainder):
                # The remainder numbers its rows in the old order, so it becomes a parent itself.
                parents.append(subset_of(parent, component.remainder).in_source_order())
                all_rows = SelectionVector.of(range(len(component.remainder)))
                component = component._replace(
                    remainder_parent=len(parents) - 1, remainder=all_rows
                )
            components.append(component)
        if tuple(parents) == self.parents:
            return self
        reader = self._with_parents(parents)
        reader._components = components
        return reader

    def for_epoch(self, epoch: int) -> Reader:
        if not self.changes_each_epoch:
            return self
        reader = self._with_parents(parent.for_epoch(epoch) for parent in self.parents)
        if self._each_epoch:
            reader._components = self._draw_components(epoch)
        return reader

    def _draw_components(self, epoch: int) -> list[_MixComponent]:
        components = []
        sizes = group_sizes(self.rows, self._weights)
        for index, (parent, size) in enumerate(zip(self.parents, sizes, strict=True)):
            if size and not parent.rows:
                raise ValueError(f"mix: dataset {index} is empty, so its weight must be 0")
            parent_rows = max(parent.rows, 1)
            count_before = partial(copies_before, size % parent_rows, parent_rows)
            purpose = purpose_for_epoch(epoch, self._seed, "mix", index)
            remainder = RandomSelectionVector(parent.rows, count_before, *purpose)
            components.append(_MixComponent(index, size - len(remainder), index, remainder))
        return components

    def _demand_on_parent(self, index: int, demand: LaneDemand) -> LaneDemand:
        """Scale the share by the parent's number of scans, and divide the memory among parents."""
        scans = self._scans_of_parents()
        if not scans[index]:
            return demand._replace(share=1)
        parents_that_keep = [
            parent
            for parent, count in zip(self.parents, scans, strict=True)
            if count and not parent.is_seekable
        ]
        keep_bytes = demand.keep_bytes // max(len(parents_that_keep), 1)
        return LaneDemand(demand.lanes, demand.share * scans[index], keep_bytes)

    def _scans_of_parents(self) -> list[float]:
        """Count how often an epoch goes through each parent: once for each repeat or remainder."""
        scans = [0.0] * len(self.parents)
        for component in self._components:
            parent_rows = max(self.parents[component.parent].rows, 1)
            scans[component.parent] += component.repeated_rows / parent_rows
            if len(component.remainder):
                scans[component.remainder_parent] += 1
        return scans

    def project(self, names: Collection[str]) -> Reader:
        reader = self._with_parents(parent.project(names) for parent in self.parents)
        reader.schema = Schema(self.schema[name] for name in names)
        return reader

    def cache_key_parts(self) -> Iterator[object]:
        yield list(self.schema)  # after `project`, the parents may have more columns
        yield from super().cache_key_parts()

    def state_fingerprint(self) -> Iterable[bytes]:
        yield repr(("mixed", self._weights, self.rows, self._seed)).encode()
        if self._each_epoch:
            yield b"each epoch"


def _common_schema(parents: Sequence[Reader]) -> Schema:
    """Return the schema of the mix, or raise if the parents differ in columns or device."""
    first = parents[0].schema
    for index, parent in enumerate(parents):
        if parent.device != parents[0].device:
            raise ValueError(f"mix: datasets 0 and {index} are on different devices; move one")
        other = parent.schema
        for name in {**first, **other}:
            first_type = first[name].type if name in first else "absent"
            other_type = other[name].type if name in other else "absent"
            if first_type != other_type or first[name] != other[name]:
                raise ValueError(
                    f"mix: column {name!r} is {first_type} in dataset 0 and {other_type} in "
                    f"dataset {index}; make them alike with columns=, dtypes= or map"
                )
    return Schema(_common_field([parent.schema[name] for parent in parents]) for name in first)


def _common_field(fields: list[Field]) -> Field:
    """Merge one column's fields. Its cardinality is the largest, if every dataset has one."""
    known = [field.cardinality for field in fields if field.cardinality]
    class_names = {f"dataset {index}": field.class_names for index, field in enumerate(fields)}
    return replace(
        fields[0],
        cardinality=max(known) if len(known) == len(fields) else None,
        class_names=agreed_class_names(fields[0].name, class_names),
    )
