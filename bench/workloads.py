"""The benchmark's tables, each made from a fixed seed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FILES = 4
ROW_GROUP_ROWS = 125_000


@dataclass(frozen=True)
class Workload:
    name: str
    rows: int
    batch_size: int
    make_columns: Callable[[np.random.Generator, int], dict[str, pa.Array]]

    def table(self, rows: int, seed: int = 0) -> pa.Table:
        return pa.table(self.make_columns(np.random.default_rng(seed), rows))

    def files(self, root: Path) -> list[Path]:
        """The workload as Parquet with pyarrow's defaults, written on first use."""
        rows_per_file = self.rows // FILES
        folder = root / f"{self.name}-{rows_per_file * FILES}"
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / f"part-{number}.parquet" for number in range(FILES)]
        for number, path in enumerate(paths):
            if not path.exists():
                unfinished = path.with_name(f".{path.name}")
                table = self.table(rows_per_file, seed=number)
                pq.write_table(table, unfinished, row_group_size=ROW_GROUP_ROWS)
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
