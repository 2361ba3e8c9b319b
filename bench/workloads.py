"""The benchmarks' tables, each made from a fixed seed.

The order of the random draws decides the data, so reordering them changes every figure.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

Writer = Callable[[pa.Table, Path, "Workload"], None]
# A function that makes a table's columns from a generator and a number of rows.
ColumnMaker = Callable[[np.random.Generator, int], dict[str, pa.Array]]

_SPARK_ROW_GROUP_BYTES = 128 << 20


def _write_with_pyarrow(table: pa.Table, path: Path, workload: Workload) -> None:
    pq.write_table(table, path, row_group_size=workload.row_group_rows, compression=workload.codec)


def _write_with_polars(table: pa.Table, path: Path, _: Workload) -> None:
    import polars

    polars.DataFrame(table).write_parquet(path)


def _write_with_duckdb(table: pa.Table, path: Path, _: Workload) -> None:
    import duckdb

    duckdb.from_arrow(table).write_parquet(str(path))


def _write_like_spark(table: pa.Table, path: Path, _: Workload) -> None:
    """Use pyarrow with Spark's settings: 128 MB row groups, and version-1 pages with checksums."""
    row_group_rows = max(table.num_rows * _SPARK_ROW_GROUP_BYTES // table.nbytes, 1)
    options = {"data_page_version": "1.0", "write_page_checksum": True, "store_schema": False}
    pq.write_table(table, path, row_group_size=row_group_rows, **options)


WRITERS: dict[str, Writer] = {
    "pyarrow": _write_with_pyarrow,
    "polars": _write_with_polars,
    "duckdb": _write_with_duckdb,
    "spark": _write_like_spark,
}


@dataclass(frozen=True)
class Workload:
    """A generated table, with the settings for writing and loading it.

    If it `has_nulls`, they are filled with 0. The text in `hashed_columns` is loaded as ids.
    """

    name: str
    rows: int
    batch_size: int
    make_columns: ColumnMaker
    num_files: int = 4
    row_group_rows: int = 125_000
    codec: str = "snappy"
    has_nulls: bool = False
    hashed_columns: tuple[str, ...] = ()

    def table(self, rows: int, seed: int = 0) -> pa.Table:
        """Generate that many rows in memory."""
        return pa.table(self.make_columns(np.random.default_rng(seed), rows))

    def files(self, root: Path, writer: str = "pyarrow") -> list[Path]:
        """Return the workload's Parquet files, which are written on first use.

        Only the writer "pyarrow" uses `row_group_rows` and `codec`. Others keep their defaults.
        """
        write = WRITERS[writer]
        rows_per_file = self.rows // self.num_files
        folder = root / writer / f"{self.name}-{rows_per_file * self.num_files}"
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / f"part-{number}.parquet" for number in range(self.num_files)]
        for number, path in enumerate(paths):
            if not path.exists():
                unfinished = path.with_name(f".{path.name}")
                write(self.table(rows_per_file, seed=number), unfinished, self)
                unfinished.rename(path)
        return paths


def _lists(values: np.ndarray, lengths: np.ndarray) -> pa.Array:
    """Cut `values` into lists of the given lengths."""
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values)


def _log_uniform(rng: np.random.Generator, limit: float, count: int) -> np.ndarray:
    """Draw numbers from 1 to `limit`. Small ones are the most common, as popular ids are."""
    return np.exp(rng.uniform(0, np.log(limit), count))


def _list_lengths(rng: np.random.Generator, rows: int, mean: int, longest: int) -> np.ndarray:
    """Draw lengths from a geometric distribution, and cap them at `longest`."""
    return np.minimum(rng.geometric(1 / mean, rows), longest)


def _id_lists(
    rng: np.random.Generator, rows: int, mean_length: int, longest: int, id_limit: int, dtype: type
) -> pa.Array:
    """Draw lists of varying length, whose ids are log-uniform."""
    lengths = _list_lengths(rng, rows, mean_length, longest)
    ids = _log_uniform(rng, id_limit, int(lengths.sum())).astype(dtype)
    return _lists(ids, lengths)


def _small_integers(scalars: int, lists: int) -> ColumnMaker:
    """Return a maker of that many columns of small integers, and of lists of four of them."""
    list_length = 4

    def make_columns(rng: np.random.Generator, rows: int) -> dict[str, pa.Array]:
        columns = {f"scalar{i}": pa.array(rng.integers(1, 10, rows)) for i in range(scalars)}
        for i in range(lists):
            values = rng.integers(1, 11, list_length * rows)
            columns[f"list{i}"] = _lists(values, np.full(rows, list_length))
        return columns

    return make_columns


def _clicks(rng: np.random.Generator, rows: int) -> dict[str, pa.Array]:
    """Make a click log like Criteo's: 13 counts, 26 ids and a label."""
    columns = {}
    for i in range(13):
        columns[f"count{i}"] = np.log1p(rng.geometric(0.05, rows)).astype(np.float32)
    for i, id_limit in enumerate(np.geomspace(10, 10_000_000, 26)):
        columns[f"id{i}"] = _log_uniform(rng, id_limit, rows).astype(np.int32)
    columns["label"] = (rng.random(rows) < 0.25).astype(np.float32)
    return {name: pa.array(values) for name, values in columns.items()}


def _sessions(rng: np.random.Generator, rows: int) -> dict[str, pa.Array]:
    """Make shopping sessions: three lists with an item for each event, and three scalars."""
    lengths = _list_lengths(rng, rows, mean=20, longest=200)
    num_events = int(lengths.sum())
    return {
        "items": _lists(_log_uniform(rng, 1_000_000, num_events).astype(np.int64), lengths),
        "categories": _lists(_log_uniform(rng, 1_000, num_events).astype(np.int32), lengths),
        "dwell": _lists(rng.random(num_events, np.float32), lengths),
        "user": pa.array(rng.integers(0, 1_000_000, rows)),
        "country": pa.array(rng.integers(0, 200, rows, np.int32)),
        "label": pa.array((rng.random(rows) < 0.25).astype(np.float32)),
    }


def _wide(rng: np.random.Generator, rows: int) -> dict[str, pa.Array]:
    """Make 400 columns of scores, 100 of ids and 20 of short lists."""
    columns = {f"score{i}": rng.normal(size=rows).round(2).astype(np.float32) for i in range(400)}
    for i in range(100):
        id_limit = 10 ** (i % 6 + 1)  # from ten to a million
        columns[f"id{i}"] = _log_uniform(rng, id_limit, rows).astype(np.int64)
    for i in range(20):
        columns[f"tags{i}"] = _id_lists(
            rng, rows, mean_length=3, longest=20, id_limit=10_000, dtype=np.int64
        )
    return columns


def _hub(rng: np.random.Generator, rows: int) -> dict[str, pa.Array]:
    """Make tokenized text, in the columns that it has on the Hugging Face Hub."""
    tokens = _id_lists(rng, rows, mean_length=60, longest=512, id_limit=30_000, dtype=np.int32)
    mask = _lists(np.ones(len(tokens.values), np.int8), np.diff(tokens.offsets))
    return {"input_ids": tokens, "attention_mask": mask, "label": rng.integers(0, 5, rows)}


def _sparse(rng: np.random.Generator, rows: int) -> dict[str, pa.Array]:
    """Make 40 columns of mixed types, in which a fifth of the values are null."""
    columns = {}
    for i in range(10):
        code_dtype = np.int16 if i % 2 else np.int8
        columns[f"flag{i}"] = rng.random(rows) < 0.3
        columns[f"code{i}"] = _log_uniform(rng, 100, rows).astype(code_dtype)
        columns[f"count{i}"] = _log_uniform(rng, 10_000, rows).astype(np.int64)
        columns[f"rate{i}"] = rng.random(rows).round(3)
    return {name: pa.array(values, mask=rng.random(rows) < 0.2) for name, values in columns.items()}


_CATEGORY_COLUMNS = tuple(f"category{i}" for i in range(26))


def _strings(rng: np.random.Generator, rows: int) -> dict[str, pa.Array]:
    """Make a click log with 13 counts, and 26 categories that are hexadecimal text."""
    columns = {}
    for i in range(13):
        columns[f"count{i}"] = np.log1p(rng.geometric(0.02, rows)).astype(np.float32)
    # The words have a seed of their own, so that every file draws from the same ones.
    codes = np.random.default_rng(0).integers(0, 1 << 32, 100_000)
    words = pa.array(f"{code:08x}" for code in codes.tolist())
    for i, name in enumerate(_CATEGORY_COLUMNS):
        num_words = 10 ** (i % 5 + 1)  # from ten to all of them
        columns[name] = words.take(_log_uniform(rng, num_words, rows).astype(np.int64))
    return columns


def _events(rng: np.random.Generator, rows: int) -> dict[str, pa.Array]:
    """Make users' histories, each of which is a list of structs."""
    lengths = _list_lengths(rng, rows, mean=50, longest=1000)
    num_events = int(lengths.sum())
    start_ms = 1_700_000_000_000
    times_ms = start_ms + rng.integers(0, 9000, num_events).cumsum()
    events = pa.table(
        {
            "item": _log_uniform(rng, 1_000_000, num_events).astype(np.int64),
            "time": pa.array(times_ms, pa.timestamp("ms")),
            "action": _log_uniform(rng, 6, num_events).astype(np.int8),
            "price": (100 * rng.random(num_events)).round(1).astype(np.float32),
        }
    )
    history = _lists(events.to_struct_array().combine_chunks(), lengths)
    return {"history": history, "user": _log_uniform(rng, 10_000_000, rows).astype(np.int64)}


def _vectors(rng: np.random.Generator, rows: int) -> dict[str, pa.Array]:
    """Make embeddings of a fixed width, with a label."""
    width = 384
    values = rng.standard_normal(width * rows, np.float32)
    vectors = pa.FixedSizeListArray.from_arrays(values, width)
    return {"vector": vectors, "label": rng.integers(0, 99, rows)}


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("scalar", 1_000_000, 1000, _small_integers(scalars=10, lists=0)),
        Workload("list", 1_000_000, 1000, _small_integers(scalars=0, lists=10)),
        Workload("mixed", 1_000_000, 1000, _small_integers(scalars=5, lists=5)),
        Workload("clicks", 4_000_000, 8192, _clicks),
        Workload("sessions", 1_000_000, 1024, _sessions),
    ]
}

# These are shaped like the files that users bring.
USER_WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("wide", 160_000, 4096, _wide, row_group_rows=10_000, codec="zstd"),
        Workload("hub", 400_000, 256, _hub, row_group_rows=1000),
        Workload("shards", 1_000_000, 8192, _clicks, num_files=500),
        Workload("big-groups", 4 << 20, 8192, _clicks, row_group_rows=1 << 20, codec="zstd"),
        Workload("sparse", 2_000_000, 8192, _sparse, codec="zstd", has_nulls=True),
        Workload("strings", 1_000_000, 8192, _strings, hashed_columns=_CATEGORY_COLUMNS),
        Workload("events", 200_000, 512, _events, row_group_rows=25_000, codec="zstd"),
        Workload("vectors", 200_000, 1024, _vectors, row_group_rows=10_000),
    ]
}

ALL_WORKLOADS = WORKLOADS | USER_WORKLOADS
