"""Train a small model to predict the last item of a shopping session from those before it.

    python examples/next_item.py [PATH] [--items COLUMN] [--epochs N]

PATH is Parquet with a list column of item ids. Without one, this uses the REES46 sessions if
they lie beside the checkout, and otherwise writes sessions of its own.

REES46 data: https://www.kaggle.com/mkechinov/ecommerce-behavior-data-from-multi-category-store,
from the REES46 Marketing Platform, https://rees46.com
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

import gpuloader
from gpuloader.torch import Loader
from gpuloader.transforms import Hash, HoldOut, Pad

REES46 = Path(__file__).resolve().parents[2] / "shared" / "data" / "rees46-sessions"
BUCKETS = 4096  # item ids are hashed into this many, to keep the model small
SHELF_ITEMS = 16  # in the generated sessions


def train(path: Path, column: str, epochs: int) -> None:
    """Train on the sessions in one list column, and print each epoch's loss."""
    data = gpuloader.Dataset(
        path, columns=[column], rename={column: "items"}, targets="items__held"
    )
    transforms = [
        Hash("items", BUCKETS - 1, first_id=1),  # id 0 is left for padding
        HoldOut("items"),  # moves each session's last item to `items__held`
        Pad("items__held", 1),  # an empty session has no last item, and gets 0
    ]
    loader = Loader(data, batch_size=512, shuffle=True, transforms=transforms)
    print(f"{len(data):,} sessions, {len(loader)} batches an epoch")

    torch.manual_seed(0)
    embed = nn.EmbeddingBag(BUCKETS, 32, include_last_offset=True, device=loader.device)
    predict = nn.Linear(32, BUCKETS, device=loader.device)
    optimizer = torch.optim.Adam([*embed.parameters(), *predict.parameters()], lr=0.01)
    for epoch in range(1, epochs + 1):
        total = 0.0
        for features, last_item in loader:
            session = embed(features["items__values"], features["items__offsets"])
            loss = nn.functional.cross_entropy(predict(session), last_item[:, 0], ignore_index=0)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}  training loss {total / len(loader):.3f}")


def write_sessions(path: Path, column: str, sessions: int = 20_000) -> None:
    """Write the sessions of shoppers who each browse one shelf of items."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(2, 20, sessions)
    shelves = np.repeat(rng.integers(0, BUCKETS // SHELF_ITEMS, sessions), lengths)
    items = shelves * SHELF_ITEMS + rng.integers(0, SHELF_ITEMS, len(shelves))
    lists = pa.LargeListArray.from_arrays(np.cumsum([0, *lengths]), items)
    pq.write_table(pa.table({column: lists}), path, row_group_size=5000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default_path = REES46 / "*.parquet" if REES46.exists() else None
    parser.add_argument("path", nargs="?", type=Path, default=default_path)
    parser.add_argument("--items", default="sess_pid_seq", help="the list column of item ids")
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(f"Data: {options.path or 'generated sessions'}")
        if options.path is None:
            options.path = Path(folder, "sessions.parquet")
            write_sessions(options.path, options.items)
        train(options.path, options.items, options.epochs)


if __name__ == "__main__":
    main()
