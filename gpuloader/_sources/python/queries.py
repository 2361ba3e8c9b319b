"""Asks DuckDB, Polars, Arrow datasets and Arrow streams for some of their columns.

Importing this module imports none of the engines.
"""

from __future__ import annotations

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import suppress
from typing import Any, TypeAlias

import pyarrow as pa

from gpuloader._base.errors import one_line
from gpuloader._table.dataframes import is_instance_of

_RECORD_BATCH_ROWS = 1 << 13

RecordBatches: TypeAlias = Generator[pa.RecordBatch, None, None]


class Query(ABC):
    """An adapter for a user's object that gives Arrow record batches.

    Attributes:
        data: The user's object.
        name: What messages call it.
        can_be_rerun: False if it gives its rows only once.
    """

    name: str
    can_be_rerun = True

    def __init__(self, data: Any) -> None:
        self.data = data

    @abstractmethod
    def column_names(self) -> list[str]: ...

    @abstractmethod
    def run(self, positions: list[int]) -> tuple[pa.Schema, RecordBatches]:
        """Start the query for the columns at these positions. Closing the generator ends it."""

    def text(self) -> str:
        """Return text that identifies the query in any process, or "". It does not run it."""
        return ""

    def may_reorder(self) -> bool:
        """Return whether the plan shows that another run may give the rows in another order."""
        return False


class _DuckDBRelation(Query):
    """A `duckdb.DuckDBPyRelation`."""

    name = "the DuckDB relation"
    # A plan lists the last step first. Its steps are in capitals before DuckDB 2.
    _ORDER_CHANGING_STEPS = re.compile(
        r"(?P<sort>Order By|ORDER_BY|Top N|TOP_N)|Group By|GROUP_BY|Join Type: (?!MARK)"
        r"|Cross Product|CROSS_PRODUCT|(?<!Streaming )Window|\bWINDOW|Sample|_SAMPLE"
    )

    def column_names(self) -> list[str]:
        return self.data.columns

    def run(self, positions: list[int]) -> tuple[pa.Schema, RecordBatches]:
        relation = self.data
        names = self.column_names()
        if len(positions) < len(names):
            # By position and under the old name, since DuckDB takes `a` and `A` for one name.
            quoted = ['"{}"'.format(name.replace('"', '""')) for name in names]
            expressions = [f"#{position + 1} AS {quoted[position]}" for position in positions]
            relation = relation.project(", ".join(expressions))
        if hasattr(type(relation), "to_arrow_reader"):
            reader = relation.to_arrow_reader(_RECORD_BATCH_ROWS)
        else:  # an older DuckDB
            reader = relation.fetch_arrow_reader(_RECORD_BATCH_ROWS)
        return reader.schema, _read_and_close(reader)

    def text(self) -> str:
        # Python objects and subqueries get random names.
        return re.sub(r"_[0-9a-f]{12,}(_[0-9]+)?", "", self.data.sql_query())

    def may_reorder(self) -> bool:
        if last_step := self._ORDER_CHANGING_STEPS.search(self.data.explain()):
            return not last_step["sort"]
        # Read the setting of the relation's own connection. An aggregate of no rows gives one row.
        expressions = "count(*), current_setting('preserve_insertion_order')"
        _, preserves_order = self.data.limit(0).aggregate(expressions).fetchall()[0]
        return not preserves_order


class _PolarsLazyFrame(Query):
    """A `polars.LazyFrame`."""

    name = "the Polars LazyFrame"
    _ORDER_CHANGING_STEPS = re.compile(
        r"(?P<sort>SORT BY)|maintain_order: false|JOIN:|\.unique\(\)"
    )

    def column_names(self) -> list[str]:
        return self.data.collect_schema().names()

    def run(self, positions: list[int]) -> tuple[pa.Schema, RecordBatches]:
        import polars

        frame = self.data.select(polars.nth(positions))  # a name may be read as a pattern
        schema = polars.DataFrame(schema=frame.collect_schema()).to_arrow().schema
        results = frame.collect_batches(chunk_size=_RECORD_BATCH_ROWS, lazy=True)
        record_batches = (rows for result in results for rows in result.to_arrow().to_batches())
        return schema, record_batches

    def text(self) -> str:
        return re.sub(r"CACHE\[id: [^]]*\]", "CACHE", self.data.explain(optimized=False))

    def may_reorder(self) -> bool:
        last_step = self._ORDER_CHANGING_STEPS.search(self.text())
        return last_step is not None and not last_step["sort"]


class _ArrowDataset(Query):
    """A `pyarrow.dataset.Dataset`."""

    name = "the pyarrow dataset"

    def column_names(self) -> list[str]:
        return self.data.schema.names

    def run(self, positions: list[int]) -> tuple[pa.Schema, RecordBatches]:
        names = self.column_names()
        # With threads or read-ahead, Arrow decodes on however far the reader has fallen behind.
        scanner = self.data.scanner(
            columns=[names[position] for position in positions],
            batch_size=_RECORD_BATCH_ROWS,
            batch_readahead=0,
            fragment_readahead=0,
            use_threads=False,
            fragment_scan_options=self._scan_options_without_pre_buffering(),
        )
        return scanner.projected_schema, _read_and_close(scanner.to_reader())

    def text(self) -> str:
        options = getattr(self.data, "_scan_options", {})  # where `filter()` keeps its expression
        return repr((getattr(self.data, "files", None), str(options.get("filter"))))

    def _scan_options_without_pre_buffering(self) -> Any:
        """Return scan options that turn off pre-buffering, which holds a whole Parquet file.

        Return None where the dataset's own options are to be used.
        """
        file_format: Any = getattr(self.data, "format", None)
        if not is_instance_of(file_format, "pyarrow.dataset", "ParquetFileFormat"):
            return None
        options = file_format.default_fragment_scan_options
        with suppress(NotImplementedError):  # this Arrow cannot decrypt
            if options.parquet_decryption_config or getattr(options, "decryption_properties", None):
                return None  # a copy would lose the keys
        options = copy.copy(options)
        options.pre_buffer = False
        return options


class _ArrowStream(Query):
    """Any object with `__arrow_c_stream__`, or a pyarrow `Scanner`. It gives all its columns."""

    can_be_rerun = False

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        self.name = f"the {type(data).__name__}"
        self._reader: pa.RecordBatchReader | None = None

    def column_names(self) -> list[str]:
        return self._open_reader().schema.names

    def run(self, positions: list[int]) -> tuple[pa.Schema, RecordBatches]:
        reader = self._open_reader()
        schema = pa.schema(map(reader.schema.field, positions), reader.schema.metadata)
        return schema, (rows.select(positions) for rows in _read_and_close(reader))

    def _open_reader(self) -> pa.RecordBatchReader:
        if self._reader is None:
            is_scanner = is_instance_of(self.data, "pyarrow.dataset", "Scanner")
            self._reader = self.data.to_reader() if is_scanner else _import_stream(self.data)
        return self._reader


def as_query(data: Any) -> Query | None:
    """Return the adapter for `data`, or None if it gives no record batches. Nothing is run yet."""
    if is_instance_of(data, "duckdb", "DuckDBPyRelation"):
        return _DuckDBRelation(data)
    if is_instance_of(data, "polars", "LazyFrame"):
        return _PolarsLazyFrame(data)
    if is_instance_of(data, "pyarrow.dataset", "Dataset"):
        return _ArrowDataset(data)
    if is_instance_of(data, "pyarrow.dataset", "Scanner") or hasattr(
        type(data), "__arrow_c_stream__"
    ):
        return _ArrowStream(data)
    return None


def _import_stream(data: Any) -> pa.RecordBatchReader:
    try:
        return pa.RecordBatchReader.from_stream(data)
    except pa.ArrowInvalid as error:
        if "non-struct" not in str(error):
            raise
        raise TypeError(
            f"cannot load from a {type(data).__name__}, whose stream is one column and not a table "
            f"({one_line(error)}); pass it in a dict, under a name"
        ) from None


def _read_and_close(reader: pa.RecordBatchReader) -> RecordBatches:
    with reader:  # DuckDB refuses other queries while a result is open
        yield from reader
