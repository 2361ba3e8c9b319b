"""Serving one row, joining side features and drawing negatives.

python -m bench.recommender [--rounds 5]
"""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from bench.measure import Contender, parser_for, print_table, race
from bench.workloads import WORKLOADS
from gpuloader import Dataset, Loader
from gpuloader._kernels import load_all_kernels
from gpuloader.transforms import Join, Normalize, Pipeline, SampleNegatives, Vocabulary

CRITEO = Path(__file__).resolve().parents[2] / "shared" / "data" / "criteo-spark"
ROWS, BATCH, BATCHES, REQUESTS = 200_000, 1024, 200, 2000
IDS_OF_LARGE_VOCABULARY = 1_000_000


def criteo_like(distinct: int) -> pa.Table:
    """13 counts and 26 ids as hexadecimal text, with a tenth of the values null."""
    rng = np.random.default_rng(0)
    words = pa.array([f"{number:08x}" for number in rng.choice(1 << 32, distinct, replace=False)])
    columns = {}
    for index in range(13):
        counts = rng.integers(0, 1000, distinct)
        columns[f"count{index}"] = pa.array(counts, mask=rng.random(distinct) < 0.1)
    for index in range(26):
        places = pa.array(rng.permutation(distinct), mask=rng.random(distinct) < 0.1)
        columns[f"id{index}"] = words.take(places)
    return pa.table(columns)


def serving_milliseconds(table: pa.Table) -> str:
    """The median and the 99th percentile for one row, through a pipeline that was saved."""
    counts, ids = table.column_names[-39:-26], table.column_names[-26:]
    data = Dataset(table, columns=counts + ids, fill_null=0)
    transforms = [*(Vocabulary.fit(data, name) for name in ids), Normalize.fit(data, counts)]
    with tempfile.TemporaryDirectory() as folder:
        Pipeline(transforms, dataset=data).save(Path(folder, "pipeline.zip"))
        pipeline = Pipeline.load(Path(folder, "pipeline.zip"))
    times = []
    for row in range(REQUESTS):
        request = table.slice(row % len(table), 1).to_pydict()
        began = time.perf_counter()
        pipeline(request)
        times.append(1000 * (time.perf_counter() - began))
    return f"{statistics.median(times):.2f}, {np.percentile(times, 99):.2f}"


def polars_join(sessions: pl.DataFrame, features: pl.DataFrame) -> list[pl.DataFrame]:
    joined = (
        sessions.lazy()
        .with_row_index("row")
        .explode("items")
        .join(features.lazy(), left_on="items", right_on="id", how="left", maintain_order="left")
        .group_by("row", maintain_order=True)
        .agg(pl.all())
    )
    return [joined.collect()]


def joins(items: pa.ListArray) -> Iterator[tuple[str, Contender, Contender]]:
    rng = np.random.default_rng(0)
    ids = rng.permutation(np.unique(items.values.to_numpy()))
    scalars = {
        "id": ids,
        "category": rng.integers(0, 500, len(ids)),
        "brand": rng.integers(0, 5000, len(ids)),
        "price": rng.random(len(ids), np.float32),
    }
    offsets = np.cumsum([0, *rng.integers(1, 4, len(ids))])
    tags = pa.LargeListArray.from_arrays(offsets, rng.integers(0, 20, offsets[-1]))
    sessions = pa.table({"items": items})
    for name, columns in {"3 scalars": scalars, "and a list": scalars | {"tags": tags}}.items():
        features = pa.table(columns)
        joined = Dataset(sessions).map(Join("items", features, on="id"))
        ours = partial(Loader, joined, BATCH, device="cpu")
        theirs = partial(polars_join, pl.from_arrow(sessions), pl.from_arrow(features))
        yield f"`Join` ÷ Polars, {name}", ours, theirs


def negatives(distinct: int, count: int) -> tuple[str, Contender, Contender]:
    """Ours is a whole loader with one thread, and theirs only the call for each batch."""
    rng = np.random.default_rng(0)
    seen = np.r_[np.arange(distinct), rng.zipf(1.2, 2_000_000) % distinct]
    vocabulary = Vocabulary.fit({"item": seen}, "item")
    sample = SampleNegatives("item", vocabulary, count, power=0.75)
    positives = Dataset({"item": seen[: BATCHES * BATCH]})
    ours = partial(Loader, positives, BATCH, transforms=sample, device="cpu", threads=1)
    chances = vocabulary.counts**0.75 / (vocabulary.counts**0.75).sum()

    def theirs() -> Iterator[Any]:
        return (rng.choice(distinct, (BATCH, count), p=chances) for _ in range(BATCHES))

    return f"negatives ÷ `choice`, {count} a row of {distinct:,} ids", ours, theirs


def main() -> None:
    parser = parser_for(__doc__, ())
    parser.add_argument("--rounds", type=int, default=5)
    options, rows = parser.parse_args(), {}
    tables = {"10,000 ids a column": partial(criteo_like, 10_000)}
    if CRITEO.exists():
        tables["the Criteo sample"] = lambda: pq.read_table(CRITEO / "train.parquet")
    tables["a million ids a column"] = partial(criteo_like, IDS_OF_LARGE_VOCABULARY)
    for name, make in tables.items():
        rows[f"ms to serve a row (median, 99%), {name}"] = serving_milliseconds(make())

    load_all_kernels()
    items = WORKLOADS["sessions"].table(ROWS)["items"].chunk(0)
    sizes = [(10_000, 5), (10_000, 100), (1_000_000, 5), (1_000_000, 100)]
    for name, ours, theirs in [*joins(items), *(negatives(*size) for size in sizes)]:
        seconds = race({"ours": ours, "theirs": theirs}, options.rounds)
        rows[name] = f"{seconds['theirs'].warm / seconds['ours'].warm:.1f}"
    print_table("Ratios are of speed", {"": rows})


if __name__ == "__main__":
    main()
