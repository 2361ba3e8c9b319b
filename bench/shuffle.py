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

from bench.measure import Cells, add_row, print_table
from gpuloader import Loader

ROWS = 20 << 20
TEST_ROWS = 200_000
FEATURES = 32
LABELS = 10
BATCH_SIZE = 256
LEARNING_RATE = 0.1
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

# A row's features are its label's centre, plus noise.
_CENTRES = np.random.default_rng(0).normal(0, 0.3, (LABELS, FEATURES)).astype(np.float32)
# Rows reuse this noise, so that an order can be tried with no file and no table in memory.
_NOISE = np.random.default_rng(1).standard_normal((1_000_003, FEATURES), np.float32)

Batch = tuple[np.ndarray, np.ndarray]  # features and labels


class Outcome(NamedTuple):
    """The loss on fresh rows after an epoch, and the mean label distance of the epoch's batches."""

    loss: float
    label_distance: float


def features_and_labels(rows: np.ndarray) -> Batch:
    """Return the rows with these numbers, from the data that is sorted by label."""
    labels = rows * LABELS // ROWS
    return _CENTRES[labels] + _NOISE[rows % len(_NOISE)], labels


def fresh_rows(count: int) -> Batch:
    """Return rows that no training has seen, with all labels equally common."""
    labels = np.arange(count) % LABELS
    return _CENTRES[labels] + np.random.default_rng(2).normal(size=(count, FEATURES)), labels


def label_distance(labels: np.ndarray) -> float:
    """Return the total variation distance between a batch's labels and the uniform distribution."""
    shares = np.bincount(labels, minlength=LABELS) / len(labels)
    return np.abs(shares - 1 / LABELS).sum() / 2


def train(batches: Iterable[Batch]) -> Outcome:
    """Train a softmax classifier for one epoch by gradient descent, and test it."""
    weights = np.zeros((FEATURES, LABELS))
    bias = np.zeros(LABELS)

    def predict(features: np.ndarray) -> np.ndarray:
        scores = np.exp(features @ weights + bias)
        return scores / scores.sum(axis=1, keepdims=True)

    distances = []
    for step, (features, labels) in enumerate(batches):
        learning_rate = LEARNING_RATE * (1 - step * BATCH_SIZE / ROWS)
        # The gradient for the logits is the probabilities, less the one-hot labels.
        error = predict(features)
        error[np.arange(len(labels)), labels] -= 1
        weights -= learning_rate * features.T @ error / len(labels)
        bias -= learning_rate * error.mean(axis=0)
        distances.append(label_distance(labels))

    features, labels = fresh_rows(TEST_ROWS)
    true_label_probabilities = predict(features)[np.arange(len(labels)), labels]
    loss = -np.log(true_label_probabilities).mean()
    return Outcome(loss, float(np.mean(distances)))


def mean_outcome(epochs: Iterable[Iterable[Batch]]) -> Outcome:
    """Train a new classifier on each epoch, and average the outcomes."""
    loss, distance = np.mean([train(epoch) for epoch in epochs], axis=0)
    return Outcome(loss, distance)


def write_sorted_file(path: Path, row_group_rows: int) -> None:
    schema = pa.schema({"x": pa.list_(pa.float32(), FEATURES), "y": pa.int64()})
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, ROWS, row_group_rows):
            stop = min(start + row_group_rows, ROWS)
            features, labels = features_and_labels(np.arange(start, stop))
            vectors = pa.FixedSizeListArray.from_arrays(features.ravel(), FEATURES)
            table = pa.table([vectors, labels], schema=schema)
            writer.write_table(table, row_group_size=row_group_rows)


def load_shuffled(path: Path, seed: int) -> Iterator[Batch]:
    for batch in Loader(path, BATCH_SIZE, shuffle=True, seed=seed, device="cpu"):
        yield batch["x"], batch["y"]


def measure_ours(seeds: int) -> dict[str, Outcome]:
    """Return the outcome of the loader's shuffle, for each size of row group."""
    outcomes = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sorted.parquet")
        for name, row_group_rows in ROW_GROUPS.items():
            write_sorted_file(path, row_group_rows)
            outcomes[name] = mean_outcome(load_shuffled(path, seed) for seed in range(seeds))
    return outcomes


def batches_in_order(rows: np.ndarray) -> Iterator[Batch]:
    """Return batches of the rows with these numbers, in the order given."""
    return map(features_and_labels, rows.reshape(-1, BATCH_SIZE))


def merlin_order(rng: np.random.Generator) -> np.ndarray:
    """Return row numbers as Merlin shuffles them: the partitions, and the rows within each."""
    partitions = np.arange(ROWS).reshape(MERLIN_PARTITIONS, -1)
    return rng.permuted(rng.permutation(partitions), axis=1)


def measure_others(seeds: int) -> dict[str, Outcome]:
    """Return the outcomes of the orders that ours is compared with."""
    rngs = [np.random.default_rng(seed) for seed in range(seeds)]
    return {
        TRUE_PERMUTATION: mean_outcome(batches_in_order(rng.permutation(ROWS)) for rng in rngs),
        "one partition at a time": mean_outcome(
            batches_in_order(merlin_order(rng)) for rng in rngs
        ),
        "no shuffle": train(batches_in_order(np.arange(ROWS))),
    }


def plot(ours: dict[str, Outcome], others: dict[str, Outcome], path: Path) -> None:
    """Save a chart of the loss and the label distance against the size of a row group."""
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, (loss_axes, mix_axes) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    sizes = list(ROW_GROUPS.values())
    lines = {"gpuloader": list(ours.values())}
    lines |= {name: [outcome] * len(sizes) for name, outcome in others.items()}
    for name, outcomes in lines.items():
        losses, distances = np.transpose(outcomes)
        style = {"gpuloader": "o-", "no shuffle": ":"}.get(name, "--")
        excess_percent = 100 * (losses / others[TRUE_PERMUTATION].loss - 1)
        loss_axes.plot(sizes, excess_percent, style)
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
    ours = measure_ours(options.seeds)
    others = measure_others(options.seeds)
    best_loss = others[TRUE_PERMUTATION].loss
    columns: Cells = {}
    for name, outcome in (ours | others).items():
        row = {
            "loss": f"{outcome.loss:.4f}",
            "above a true permutation": f"{outcome.loss / best_loss - 1:.2%}",
            "label distance": f"{outcome.label_distance:.3f}",
        }
        add_row(columns, name, row)
    print_table(f"Means over {options.seeds} seeds", columns)
    for path in options.plot:
        plot(ours, others, path)


if __name__ == "__main__":
    main()
