"""What users implement to load a format of their own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import pyarrow as pa

ASSUMED_LENGTH = 64  # items in a list, and bytes in a string


class Source(ABC):
    """A format of your own. Subclass it, set the attributes, and define `read`.

    The other methods are optional. Any further name in your class is yours alone.

    Attributes:
        schema: An Arrow schema.
        partition_rows: The exact number of rows in each partition.

    >>> class Squares(Source):
    ...     schema = pa.schema({"square": pa.int64()})
    ...     partition_rows = [2, 2]
    ...     def read(self, partition, columns):
    ...         return pa.table({"square": [(2 * partition + i) ** 2 for i in range(2)]})
    >>> [batch["square"].tolist() for batch in Loader(Squares(), batch_size=3)]
    [[0, 1, 4], [9]]
    """

    schema: pa.Schema
    partition_rows: Sequence[int]

    @abstractmethod
    def read(self, partition: int, columns: list[str], /) -> pa.Table:
        """All rows of a partition, with at least `columns`. Several threads call it at once."""

    def stream(self, partition: int, columns: list[str], rows: int, /) -> Iterator[pa.Table]:
        """A partition too large for the buffer, in pieces of exactly `rows` but for the last.

        By default it is read whole, and sliced.
        """
        table = self.read(partition, columns)
        return (table.slice(start, rows) for start in range(0, table.num_rows, rows))

    def count_values(self, column: str, /) -> Sequence[int]:
        """About how many values a list column has in each partition; by default, 64 a row.

        It sizes the windows, and so the use of memory.
        """
        return [rows * ASSUMED_LENGTH for rows in self.partition_rows]

    def describe(self, partition: int | None = None, /) -> str:
        """What error messages call a partition, or the place that `schema` comes from."""
        name = type(self).__name__
        return name if partition is None else f"partition {partition} of {name}"
