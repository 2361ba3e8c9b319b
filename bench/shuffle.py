"""How well the shuffle mixes data that is sorted by label and 20 times the buffer.

    python -m bench.shuffle [--seeds 5] [--plot docs/shuffle.svg]

A softmax classifier trains for one epoch with a learning rate that decays to 0. Its loss on fresh
rows is compared with what a true permutation gives. The label mix is the total variation distance
between a batch's labels and the data's.
"""

from __future__ import annotations

import argparse
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bench.measure import print_table
from gpuloader import Dataset, Loader

ROWS, FEATURES, LABELS, BATCH_SIZE, LEARNING_RATE = 1_024_000, 16, 10, 256, 0.1
BUFFER_BYTES = ROWS * (4 * FEATURES + 8) // 20
WINDOWS = 80  # a window is a quarter of the buffer
PER_WINDOW = (1, 2, 4, 8, 16, 32, 64)

Batches = Iterator[tuple[np.ndarray, np.ndarray]]


def sample(rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    centres = np.random.default_rng(0).normal(0, 0.4, (LABELS, FEATURES))
    labels = np.arange(rows) * LABELS // rows
    return np.float32(
        centres[labels] + np.random.default_rng(seed).normal(size=(rows, FEATURES))
    ), labels


def train(batches: Batches, test: tuple[np.ndarray, np.ndarray]) -> tuple[float, float]:
    """The final loss, and the mean label mix."""
    weights, bias, mixes = np.zeros((FEATURES, LABELS)), np.zeros(LABELS), []

    def chances(x: np.ndarray) -> np.ndarray:
        scores = np.exp(x @ weights + bias)
        return scores / scores.sum(axis=1, keepdims=True)

    for step, (x, y) in enumerate(batches):
        error, rate = chances(x), LEARNING_RATE * (1 - step * BATCH_SIZE / ROWS)
        error[np.arange(len(y)), y] -= 1
        weights -= rate * x.T @ error / len(y)
        bias -= rate * error.mean(axis=0)
        mixes.append(np.abs(np.bincount(y, minlength=LABELS) / len(y) - 1 / LABELS).sum() / 2)
    x, y = test
    return -np.log(chances(x)[np.arange(len(y)), y]).mean(), np.mean(mixes)


def measure(seeds: int) -> dict[str, np.ndarray]:
    """For each contender, its loss and mix by row groups in a window."""
    (x, y), test = sample(ROWS, 1), sample(200_000, 2)
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(x.ravel(), FEATURES), "y": y})
    rngs = [np.random.default_rng(seed) for seed in range(seeds)]

    def mean_of(orders: list[np.ndarray]) -> np.ndarray:
        cuts = [order.reshape(-1, BATCH_SIZE) for order in orders]
        return np.mean([train(((x[rows], y[rows]) for rows in cut), test) for cut in cuts], axis=0)

    ours = []
    with tempfile.TemporaryDirectory() as folder:
        for count in PER_WINDOW:
            path = Path(folder, f"{count}.parquet")
            pq.write_table(
                table, path, row_group_size=ROWS // WINDOWS // count, use_dictionary=False
            )
            settings = {"shuffle": True, "buffer_bytes": BUFFER_BYTES, "device": "cpu"}
            loaders = [
                Loader(Dataset(path), BATCH_SIZE, seed=seed, **settings) for seed in range(seeds)
            ]
            ours.append(
                np.mean([train(((b["x"], b["y"]) for b in each), test) for each in loaders], axis=0)
            )
    # Merlin joins neighbouring row groups into a partition: here, one as large as our window.
    partitions = np.arange(ROWS).reshape(WINDOWS, -1)
    flat = {
        "true permutation": mean_of([rng.permutation(ROWS) for rng in rngs]),
        "one partition at a time": mean_of(
            [rng.permuted(rng.permutation(partitions), axis=1) for rng in rngs]
        ),
        "no shuffle": mean_of([np.arange(ROWS)]),
    }
    return {
        "gpuloader": np.array(ours),
        **{k: np.tile(v, (len(PER_WINDOW), 1)) for k, v in flat.items()},
    }


def plot(results: dict[str, np.ndarray], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, (loss, mix) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    best = results["true permutation"][0, 0]
    for name, rows in results.items():
        style = {"gpuloader": "o-", "no shuffle": ":"}.get(name, "--")
        loss.plot(PER_WINDOW, 100 * (rows[:, 0] / best - 1), style, label=name)
        mix.plot(PER_WINDOW, rows[:, 1], style, label=name)
    loss.set_yscale("symlog", linthresh=0.1)
    loss.set(title="Final loss, % above a true permutation's", ylim=(-0.05, None))
    mix.set(title="Distance of a batch's labels from the data's", ylim=(0, 1))
    for axes in (loss, mix):
        axes.set(xscale="log", xlabel="row groups in a window")
        axes.set_xticks(PER_WINDOW, map(str, PER_WINDOW))
        axes.minorticks_off()
    figure.legend(*mix.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--plot", type=Path, nargs="*", default=[], help="needs matplotlib")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "the shuffle's mix is weak")
    results = measure(options.seeds)
    rows = {
        f"row groups in a window: {count}": row
        for count, row in zip(PER_WINDOW, results["gpuloader"], strict=True)
    }
    rows |= {name: each[0] for name, each in results.items() if name != "gpuloader"}
    best = rows["true permutation"][0]
    print_table(
        f"Means over {options.seeds} seeds",
        {
            "loss": {name: f"{loss:.4f}" for name, (loss, _) in rows.items()},
            "above a true permutation": {
                name: f"{loss / best - 1:.2%}" for name, (loss, _) in rows.items()
            },
            "label distance": {name: f"{mix:.3f}" for name, (_, mix) in rows.items()},
        },
    )
    for path in options.plot:
        plot(results, path)


if __name__ == "__main__":
    main()
