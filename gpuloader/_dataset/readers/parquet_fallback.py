"""Dividing a Parquet reader's columns between our decoder and Arrow's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from gpuloader._dataset.readers.source import SourceReader
from gpuloader._sources.parquet.decoder.plan import NOT_STORED, DecodePlan, FallBackToArrow


class DecoderAssignment(NamedTuple):
    """Which decoder reads which of a reader's selected columns.

    Attributes:
        plan: What our decoder reads, or None if that is nothing.
        planned_indices: For each of the plan's columns, its index among the selected ones.
        arrow_reader: A reader of the other columns, or None if there are none. Without a plan, it
            also gives any row numbers.
        reasons_by_name: Why Arrow reads each of its columns, for a loader's `stats.fallbacks`.
    """

    plan: DecodePlan | None
    planned_indices: list[int]
    arrow_reader: SourceReader | None
    reasons_by_name: dict[str, str]

    def reasons_in(self, fallback: FallBackToArrow) -> dict[int, str]:
        """Return why the plan gave columns up, by their index among the selected ones."""
        return {self.planned_indices[index]: reason for index, reason in fallback.reasons.items()}


def assign_decoders(reader: SourceReader, reasons: Mapping[int, str]) -> DecoderAssignment:
    """Give Arrow the selected columns whose index is in `reasons`, and our decoder the rest."""
    selected = reader._selected
    planned_indices = [index for index in range(len(selected)) if index not in reasons]
    plan = None
    if planned_indices:
        id_maps = {}
        for step in reader._fused_steps:
            assert step.id_map
            id_maps.update(dict.fromkeys(step.transform.columns, step.id_map))
        plan = DecodePlan([selected[index] for index in planned_indices], id_maps)

    arrow_reader = None
    if reasons:
        arrow_columns = [selected[index] for index in sorted(reasons)]
        row_index = reader._row_index if plan is None else None
        arrow_reader = SourceReader(reader.source, arrow_columns, row_index)
        arrow_reader._fused_steps = reader._fused_steps

    reasons_by_name = {
        selected[index].batch_name: reason
        for index, reason in reasons.items()
        if reason != NOT_STORED
    }
    return DecoderAssignment(plan, planned_indices, arrow_reader, reasons_by_name)
