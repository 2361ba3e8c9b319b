"""Text files, with a row for each line."""

from __future__ import annotations

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from gpuloader._sources.indexed import IsWanted
from gpuloader._sources.scan import counts_of
from gpuloader._sources.text.base import Survey, TextSource
from gpuloader._sources.text.blocks import TextBlock
from gpuloader._table import Item


class LinesSource(TextSource):
    suffixes = ("txt",)

    def _survey(self, file: int, block: TextBlock, is_wanted: IsWanted) -> Survey:
        table = _lines(block.data)
        return Survey(table.num_rows, counts_of(table))

    def _settle_types(
        self, is_wanted: IsWanted, casts: Mapping[str, Item]
    ) -> tuple[list[str], pa.Schema]:
        return ["text"], pa.schema({"text": pa.string()})

    def _parse(self, file: int, data: bytes, schema: pa.Schema) -> pa.Table:
        return _lines(data)


def _lines(data: bytes) -> pa.Table:
    text = pa.array([data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")], pa.string())
    return pa.table({"text": pc.split_pattern(text, "\n").flatten()[:-1]})
