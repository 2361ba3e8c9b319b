"""How well the default settings mix data that is sorted by label, in the usual row groups.

    python -m bench.shuffle [--seeds 3] [--plot docs/reference/shuffle.svg]

A softmax classifier trains for one epoch with a learning rate that decays to 0. Its loss on fresh
rows is compared with what a true permutation gives. The label distance is the total variation
distance between a batch's labels and the data's.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bench.measure import print_table
from gpuloader import Loader

ROWS, FEATURES, LABELS, BATCH_SIZE, LEARNING_RATE = 20 << 20, 32, 10, 256, 0.1
ROW_GROUPS = {
    "1,000 rows": 1000,
    "122,880 rows, as DuckDB writes": 122_880,
    "262,144 rows, as Polars writes": 1 << 18,
    "1Mi rows, as pyarrow writes": 1 << 20,
    "4Mi rows": 1 << 22,
    "one for the whole file": ROWS,
}
MERLIN_PARTITIONS = 10  # each is about as large as our window
TRUE_PERMUTATION = "true permutation"

_CENTRES = np.random.default_rng(0).normal(0, 0.3, (LABELS, FEATURES)).astype(np.float32)
# Rows reuse these, so that the orders that need no file need no table in memory either.
_NOISE = np.random.default_rng(1).standard_normal((1_000_003, FEATURES), np.float32)

Batch = tuple[np.ndarray, np.ndarray]


class Outcome(NamedTuple):
    loss: float
    label_distance: float


def features_and_labels(rows: np.ndarray) -> Batch:
    labels = rows * LABELS // ROWS
    return _CENTRES[labels] + _NOISE[rows % len(_NOISE)], labels


def fresh_rows(count: int) -> Batch:
    labels = np.arange(count) % LABELS
    return _CENTRES[labels] + np.random.default_rng(2).normal(size=(count, FEATURES)), labels


def train(batches: Iterable[Batch]) -> Outcome:
    weights, bias, distances = np.zeros((FEATURES, LABELS)), np.zeros(LABELS), []

    def chances(x: np.ndarray) -> np.ndarray:
        scores = np.exp(x @ weights + bias)
        return scores / scores.sum(axis=1, keepdims=True)

    for step, (x, y) in enumerate(batches):
        error, rate = chances(x), LEARNING_RATE * (1 - step * BATCH_SIZE / ROWS)
        error[np.arange(len(y)), y] -= 1
        weights -= rate * x.T @ error / len(y)
        bias -= rate * error.mean(axis=0)
        distances.append(np.abs(np.bincount(y, minlength=LABELS) / len(y) - 1 / LABELS).sum() / 2)
    x, y = fresh_rows(200_000)
    return Outcome(-np.log(chances(x)[np.arange(len(y)), y]).mean(), float(np.mean(distances)))


def mean_outcome(epochs: Iterable[Iterable[Batch]]) -> Outcome:
    return Outcome(*np.mean([train(epoch) for epoch in epochs], axis=0))


def write(path: Path, row_group_rows: int) -> None:
    schema = pa.schema({"x": pa.list_(pa.float32(), FEATURES), "y": pa.int64()})
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, ROWS, row_group_rows):
            x, y = features_and_labels(np.arange(start, min(start + row_group_rows, ROWS)))
            table = pa.table(
                [pa.FixedSizeListArray.from_arrays(x.ravel(), FEATURES), y], schema=schema
            )
            writer.write_table(table, row_group_size=row_group_rows)


def loaded(path: Path, seed: int) -> Iterator[Batch]:
    for batch in Loader(path, BATCH_SIZE, shuffle=True, seed=seed, device="cpu"):
        yield batch["x"], batch["y"]


def measure_ours(seeds: int) -> dict[str, Outcome]:
    outcomes = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sorted.parquet")
        for name, row_group_rows in ROW_GROUPS.items():
            write(path, row_group_rows)
            outcomes[name] = mean_outcome(loaded(path, seed) for seed in range(seeds))
    return outcomes


def measure_others(seeds: int) -> dict[str, Outcome]:
    def in_order(rows: np.ndarray) -> Iterator[Batch]:
        return map(features_and_labels, rows.reshape(-1, BATCH_SIZE))

    rngs = [np.random.default_rng(seed) for seed in range(seeds)]
    partitions = np.arange(ROWS).reshape(MERLIN_PARTITIONS, -1)
    return {
        TRUE_PERMUTATION: mean_outcome(in_order(rng.permutation(ROWS)) for rng in rngs),
        "one partition at a time": mean_outcome(
            in_order(rng.permuted(rng.permutation(partitions), axis=1)) for rng in rngs
        ),
        "no shuffle": train(in_order(np.arange(ROWS))),
    }


def plot(ours: dict[str, Outcome], others: dict[str, Outcome], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, (loss_axes, mix_axes) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    sizes = list(ROW_GROUPS.values())
    lines = {"gpuloader": list(ours.values())}
    lines |= {name: [outcome] * len(sizes) for name, outcome in others.items()}
    for name, outcomes in lines.items():
        losses, distances = np.transpose(outcomes)
        style = {"gpuloader": "o-", "no shuffle": ":"}.get(name, "--")
        loss_axes.plot(sizes, 100 * (losses / others[TRUE_PERMUTATION].loss - 1), style)
        mix_axes.plot(sizes, distances, style, label=name)
    loss_axes.set_yscale("symlog", linthresh=0.1)
    loss_axes.set(title="Final loss, % above a true permutation's", ylim=(-0.05, 1000))
    mix_axes.set(title="Distance of a batch's labels from the data's", ylim=(0, 1))
    for axes in (loss_axes, mix_axes):
        axes.set(xscale="log", xlabel="rows in a row group")
    figure.legend(*mix_axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path, nargs="*", default=[], help="needs matplotlib")
    options = parser.parse_args()
    ours, others = measure_ours(options.seeds), measure_others(options.seeds)
    best = others[TRUE_PERMUTATION].loss
    outcomes = (ours | others).items()
    columns = {
        "loss": {name: f"{each.loss:.4f}" for name, each in outcomes},
        "above a true permutation": {
            name: f"{each.loss / best - 1:.2%}" for name, each in outcomes
        },
        "label distance": {name: f"{each.label_distance:.3f}" for name, each in outcomes},
    }
    print_table(f"Means over {options.seeds} seeds", columns)
    for path in options.plot:
        plot(ours, others, path)


if __name__ == "__main__":
    main()
