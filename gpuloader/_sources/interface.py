"""The public base class that users subclass to load a format of their own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import pyarrow as pa

ASSUMED_LENGTH = 64  # items in a list, and bytes in a string


class Source(ABC):
    """The base class for a format of your own. Set the two attributes, and define `read`.

    The other methods are optional. The library ignores any further name in your class.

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
        """Return all the rows of a partition, with at least `columns`. Required.

        A loader calls it from several threads at once.
        """

    def stream(self, partition: int, columns: list[str], rows: int, /) -> Iterator[pa.Table]:
        """Return a partition in tables of exactly `rows` rows, except for the last. Optional.

        A loader calls it instead of `read` for a partition that is too large for its buffer. By
        default the partition is read whole, and sliced.
        """
        table = self.read(partition, columns)
        return (table.slice(start, rows) for start in range(0, table.num_rows, rows))

    def count_values(self, column: str, /) -> Sequence[int]:
        """Return about how many values a list column has in each partition. Optional.

        A dataset calls it to size the windows, and so the use of memory. The default is 64 a row.
        """
        return [rows * ASSUMED_LENGTH for rows in self.partition_rows]

    def describe(self, partition: int | None = None, /) -> str:
        """Return the name that error messages give to a partition. Optional.

        With no partition, it names the place that `schema` comes from.
        """
        name = type(self).__name__
        return name if partition is None else f"partition {partition} of {name}"
