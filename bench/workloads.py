"""The benchmark's tables, each made from a fixed seed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

Writer = Callable[[pa.Table, Path, "Workload"], None]


def _with_pyarrow(table: pa.Table, path: Path, workload: Workload) -> None:
    pq.write_table(table, path, row_group_size=workload.row_group_rows, compression=workload.codec)


def _with_polars(table: pa.Table, path: Path, _: Workload) -> None:
    import polars

    polars.DataFrame(table).write_parquet(path)


def _with_duckdb(table: pa.Table, path: Path, _: Workload) -> None:
    import duckdb

    duckdb.from_arrow(table).write_parquet(str(path))


def _as_spark_would(table: pa.Table, path: Path, _: Workload) -> None:
    """pyarrow with Spark's settings: row groups of 128 MB, and version-1 pages with checksums."""
    rows = max(table.num_rows * (128 << 20) // table.nbytes, 1)
    options = {"data_page_version": "1.0", "write_page_checksum": True, "store_schema": False}
    pq.write_table(table, path, row_group_size=rows, **options)


WRITERS: dict[str, Writer] = {
    "pyarrow": _with_pyarrow,
    "polars": _with_polars,
    "duckdb": _with_duckdb,
    "spark": _as_spark_would,
}


@dataclass(frozen=True)
class Workload:
    """With `has_nulls`, they are filled with 0. The `hashed` columns of text are loaded as ids."""

    name: str
    rows: int
    batch_size: int
    make_columns: Callable[[np.random.Generator, int], dict[str, pa.Array]]
    num_files: int = 4
    row_group_rows: int = 125_000
    codec: str = "snappy"
    has_nulls: bool = False
    hashed: tuple[str, ...] = ()

    def table(self, rows: int, seed: int = 0) -> pa.Table:
        return pa.table(self.make_columns(np.random.default_rng(seed), rows))

    def files(self, root: Path, writer: str = "pyarrow") -> list[Path]:
        """The workload as Parquet, written on first use. Other writers keep their defaults."""
        rows_per_file = self.rows // self.num_files
        folder = root / writer / f"{self.name}-{rows_per_file * self.num_files}"
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / f"part-{number}.parquet" for number in range(self.num_files)]
        for number, path in enumerate(paths):
            if not path.exists():
                unfinished = path.with_name(f".{path.name}")
                WRITERS[writer](self.table(rows_per_file, seed=number), unfinished, self)
                unfinished.rename(path)
        return paths


def _lists(values: np.ndarray, lengths: np.ndarray) -> pa.Array:
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values)


def _log_uniform(rng: np.random.Generator, limit: float, count: int) -> np.ndarray:
    return np.exp(rng.uniform(0, np.log(limit), count))


def _small_integers(scalars: int, lists: int) -> Callable[..., dict[str, pa.Array]]:
    def make(rng: np.random.Generator, rows: int) -> dict[str, pa.Array]:
        columns = {f"scalar{i}": pa.array(rng.integers(1, 10, rows)) for i in range(scalars)}
        for i in range(lists):
            columns[f"list{i}"] = _lists(rng.integers(1, 11, 4 * rows), np.full(rows, 4))
        return columns

    return make


def _clicks(rng: np.random.Generator, rows: int) -> dict[str, pa.Array]:
    columns = {
        f"count{i}": np.log1p(rng.geometric(0.05, rows)).astype(np.float32) for i in range(13)
    }
    for i, distinct in enumerate(np.geomspace(10, 10_000_000, 26)):
        columns[f"id{i}"] = _log_uniform(rng, distinct, rows).astype(np.int32)
    columns["label"] = (rng.random(rows) < 0.25).astype(np.float32)
    return {name: pa.array(values) for name, values in columns.items()}


def _sessions(rng: np.random.Generator, rows: int) -> dict[str, pa.Array]:
    lengths = np.minimum(rng.geometric(1 / 20, rows), 200)
    events = int(lengths.sum())
    return {
        "items": _lists(_log_uniform(rng, 1_000_000, events).astype(np.int64), lengths),
        "categories": _lists(_log_uniform(rng, 1_000, events).astype(np.int32), lengths),
        "dwell": _lists(rng.random(events, np.float32), lengths),
        "user": pa.array(rng.integers(0, 1_000_000, rows)),
        "country": pa.array(rng.integers(0, 200, rows, np.int32)),
        "label": pa.array((rng.random(rows) < 0.25).astype(np.float32)),
    }


def _id_lists(
    rng: np.random.Generator, rows: int, mean: int, most: int, ids: int, dtype: type
) -> pa.Array:
    lengths = np.minimum(rng.geometric(1 / mean, rows), most)
    return _lists(_log_uniform(rng, ids, int(lengths.sum())).astype(dtype), lengths)


def _wide(rng: np.random.Generator, rows: int) -> dict[str, pa.Array]:
    columns = {f"score{i}": rng.normal(size=rows).round(2).astype(np.float32) for i in range(400)}
    for i in range(100):
        columns[f"id{i}"] = _log_uniform(rng, 10 ** (i % 6 + 1), rows).astype(np.int64)
    for i in range(20):
        columns[f"tags{i}"] = _id_lists(rng, rows, 3, 20, 10_000, np.int64)
    return columns


def _hub(rng: np.random.Generator, rows: int) -> dict[str, pa.Array]:
    tokens = _id_lists(rng, rows, 60, 512, 30_000, np.int32)
    mask = _lists(np.ones(len(tokens.values), np.int8), np.diff(tokens.offsets))
    return {"input_ids": tokens, "attention_mask": mask, "label": rng.integers(0, 5, rows)}


def _sparse(rng: np.random.Generator, rows: int) -> dict[str, pa.Array]:
    columns = {}
    for i in range(10):
        columns[f"flag{i}"] = rng.random(rows) < 0.3
        columns[f"code{i}"] = _log_uniform(rng, 100, rows).astype(np.int16 if i % 2 else np.int8)
        columns[f"count{i}"] = _log_uniform(rng, 10_000, rows).astype(np.int64)
        columns[f"rate{i}"] = rng.random(rows).round(3)
    return {name: pa.array(values, mask=rng.random(rows) < 0.2) for name, values in columns.items()}


_CATEGORIES = tuple(f"category{i}" for i in range(26))


def _strings(rng: np.random.Generator, rows: int) -> dict[str, pa.Array]:
    columns = {
        f"count{i}": np.log1p(rng.geometric(0.02, rows)).astype(np.float32) for i in range(13)
    }
    codes = np.random.default_rng(0).integers(0, 1 << 32, 100_000)
    words = pa.array(map("{:08x}".format, codes.tolist()))
    for i, name in enumerate(_CATEGORIES):
        columns[name] = words.take(_log_uniform(rng, 10 ** (i % 5 + 1), rows).astype(np.int64))
    return columns


def _events(rng: np.random.Generator, rows: int) -> dict[str, pa.Array]:
    lengths = np.minimum(rng.geometric(1 / 50, rows), 1000)
    count = int(lengths.sum())
    times = rng.integers(0, 9000, count).cumsum() + 1_700_000_000_000
    events = pa.table(
        {
            "item": _log_uniform(rng, 1_000_000, count).astype(np.int64),
            "time": pa.array(times, pa.timestamp("ms")),
            "action": _log_uniform(rng, 6, count).astype(np.int8),
            "price": (100 * rng.random(count)).round(1).astype(np.float32),
        }
    )
    history = _lists(events.to_struct_array().combine_chunks(), lengths)
    return {"history": history, "user": _log_uniform(rng, 10_000_000, rows).astype(np.int64)}


def _vectors(rng: np.random.Generator, rows: int) -> dict[str, pa.Array]:
    vectors = pa.FixedSizeListArray.from_arrays(rng.standard_normal(384 * rows, np.float32), 384)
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

# Shaped like the files that users bring.
USER_WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("wide", 160_000, 4096, _wide, row_group_rows=10_000, codec="zstd"),
        Workload("hub", 400_000, 256, _hub, row_group_rows=1000),
        Workload("shards", 1_000_000, 8192, _clicks, num_files=500),
        Workload("big-groups", 4 << 20, 8192, _clicks, row_group_rows=1 << 20, codec="zstd"),
        Workload("sparse", 2_000_000, 8192, _sparse, codec="zstd", has_nulls=True),
        Workload("strings", 1_000_000, 8192, _strings, hashed=_CATEGORIES),
        Workload("events", 200_000, 512, _events, row_group_rows=25_000, codec="zstd"),
        Workload("vectors", 200_000, 1024, _vectors, row_group_rows=10_000),
    ]
}
