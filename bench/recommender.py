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

from bench.measure import Comparison, make_parser, print_table
from bench.workloads import WORKLOADS
from gpuloader import Dataset, Loader
from gpuloader._kernels import load_all_kernels
from gpuloader.transforms import Join, Normalize, Pipeline, SampleNegatives, Vocabulary

CRITEO = Path(__file__).resolve().parents[2] / "shared" / "data" / "criteo-spark"
COUNT_COLUMNS = 13
ID_COLUMNS = 26
REQUESTS = 2000
SMALL_VOCABULARY = 10_000
LARGE_VOCABULARY = 1_000_000
SESSIONS = 200_000
BATCH_SIZE = 1024
NEGATIVE_BATCHES = 200
POPULARITY_POWER = 0.75


def criteo_like_table(num_ids: int) -> pa.Table:
    """Make 13 columns of counts and 26 of ids as hexadecimal text, with a row for each id.

    A tenth of the values are null.
    """
    rng = np.random.default_rng(0)
    words = pa.array([f"{number:08x}" for number in rng.choice(1 << 32, num_ids, replace=False)])
    columns = {}
    for i in range(COUNT_COLUMNS):
        counts = rng.integers(0, 1000, num_ids)
        columns[f"count{i}"] = pa.array(counts, mask=rng.random(num_ids) < 0.1)
    for i in range(ID_COLUMNS):
        indices = pa.array(rng.permutation(num_ids), mask=rng.random(num_ids) < 0.1)
        columns[f"id{i}"] = words.take(indices)
    return pa.table(columns)


def serving_milliseconds(table: pa.Table) -> str:
    """Return the median and the 99th percentile of the time to serve a row by a saved pipeline.

    The table's last columns must be the counts and then the ids.
    """
    feature_columns = table.column_names[-(COUNT_COLUMNS + ID_COLUMNS) :]
    count_columns = feature_columns[:COUNT_COLUMNS]
    id_columns = feature_columns[COUNT_COLUMNS:]
    dataset = Dataset(table, columns=feature_columns, fill_null=0)
    vocabularies = [Vocabulary.fit(dataset, name) for name in id_columns]
    normalize = Normalize.fit(dataset, count_columns)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "pipeline.zip")
        Pipeline([*vocabularies, normalize], dataset=dataset).save(path)
        pipeline = Pipeline.load(path)
    milliseconds = []
    for row in range(REQUESTS):
        request = table.slice(row % len(table), 1).to_pydict()
        start = time.perf_counter()
        pipeline(request)
        milliseconds.append(1000 * (time.perf_counter() - start))
    return f"{statistics.median(milliseconds):.2f}, {np.percentile(milliseconds, 99):.2f}"


def polars_join(sessions: pl.DataFrame, features: pl.DataFrame) -> list[pl.DataFrame]:
    """Join features to each item of each session, and gather them into lists again."""
    query = (
        sessions.lazy()
        .with_row_index("row")
        .explode("items")
        .join(features.lazy(), left_on="items", right_on="id", how="left", maintain_order="left")
        .group_by("row", maintain_order=True)
        .agg(pl.all())
    )
    return [query.collect()]


def join_comparisons(items: pa.ListArray) -> Iterator[Comparison]:
    """Yield `Join` beside Polars, for three scalar features and then for a list of tags too."""
    rng = np.random.default_rng(0)
    ids = rng.permutation(np.unique(items.values.to_numpy()))
    scalars = {
        "id": ids,
        "category": rng.integers(0, 500, len(ids)),
        "brand": rng.integers(0, 5000, len(ids)),
        "price": rng.random(len(ids), np.float32),
    }
    tag_offsets = np.cumsum([0, *rng.integers(1, 4, len(ids))])
    tags = pa.LargeListArray.from_arrays(tag_offsets, rng.integers(0, 20, tag_offsets[-1]))
    sessions = pa.table({"items": items})
    cases = {"3 scalars": scalars, "and a list": scalars | {"tags": tags}}
    for name, columns in cases.items():
        features = pa.table(columns)
        dataset = Dataset(sessions).map(Join("items", features, on="id"))
        yield Comparison(
            f"`Join` ÷ Polars, {name}",
            ours=partial(Loader, dataset, BATCH_SIZE, device="cpu"),
            theirs=partial(polars_join, pl.from_arrow(sessions), pl.from_arrow(features)),
        )


def negatives_comparison(num_ids: int, per_row: int) -> Comparison:
    """Return `SampleNegatives` beside NumPy's `choice`.

    Ours is a whole loader with one thread, and theirs is only the call for each batch.
    """
    rng = np.random.default_rng(0)
    # Every id occurs at least once, and a few are very popular.
    items = np.concatenate([np.arange(num_ids), rng.zipf(1.2, 2_000_000) % num_ids])
    vocabulary = Vocabulary.fit({"item": items}, "item")
    sample = SampleNegatives("item", vocabulary, per_row, power=POPULARITY_POWER)
    positives = Dataset({"item": items[: NEGATIVE_BATCHES * BATCH_SIZE]})
    ours = partial(Loader, positives, BATCH_SIZE, transforms=sample, device="cpu", threads=1)
    weights = vocabulary.counts**POPULARITY_POWER
    probabilities = weights / weights.sum()

    def theirs() -> Iterator[Any]:
        for _ in range(NEGATIVE_BATCHES):
            yield rng.choice(num_ids, (BATCH_SIZE, per_row), p=probabilities)

    return Comparison(f"negatives ÷ `choice`, {per_row} a row of {num_ids:,} ids", ours, theirs)


def main() -> None:
    parser = make_parser(__doc__, cases=())
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    table_makers = {"10,000 ids a column": partial(criteo_like_table, SMALL_VOCABULARY)}
    if CRITEO.exists():
        table_makers["the Criteo sample"] = partial(pq.read_table, CRITEO / "train.parquet")
    table_makers["a million ids a column"] = partial(criteo_like_table, LARGE_VOCABULARY)
    column = {}
    for name, make_table in table_makers.items():
        column[f"ms to serve a row (median, 99%), {name}"] = serving_milliseconds(make_table())

    load_all_kernels()
    items = WORKLOADS["sessions"].table(SESSIONS)["items"].chunk(0)
    comparisons = list(join_comparisons(items))
    for num_ids in (SMALL_VOCABULARY, LARGE_VOCABULARY):
        for per_row in (5, 100):
            comparisons.append(negatives_comparison(num_ids, per_row))
    for comparison in comparisons:
        column[comparison.label] = f"{comparison.speedup(options.rounds):.1f}"
    print_table("Ratios are of speed", {"": column})


if __name__ == "__main__":
    main()
