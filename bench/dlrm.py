"""A small DLRM on `clicks`, and the share of its steps that is spent waiting for a batch."""

from __future__ import annotations

from collections.abc import Iterable
from time import perf_counter
from typing import Any

import torch
from torch import nn

_COUNT_COLUMNS = 13
_ID_COLUMNS = 26
_ROWS_PER_COLUMN = 100_000  # of the embedding table, which all id columns share
_WIDTH = 32


class Dlrm(nn.Module):
    """A model that scores the dot products between the ids' embeddings and that of the counts."""

    def __init__(self) -> None:
        super().__init__()
        self.embeddings = nn.Embedding(_ID_COLUMNS * _ROWS_PER_COLUMN, _WIDTH, sparse=True)
        self.register_buffer("first_rows", torch.arange(_ID_COLUMNS) * _ROWS_PER_COLUMN)
        self.bottom = nn.Sequential(
            nn.Linear(_COUNT_COLUMNS, 256), nn.ReLU(), nn.Linear(256, _WIDTH)
        )
        num_dot_products = (_ID_COLUMNS + 1) ** 2
        self.top = nn.Sequential(nn.Linear(num_dot_products, 512), nn.ReLU(), nn.Linear(512, 1))

    def forward(self, counts: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        embedded = self.embeddings(ids % _ROWS_PER_COLUMN + self.first_rows)
        vectors = torch.cat([self.bottom(counts)[:, None], embedded], dim=1)
        dot_products = (vectors @ vectors.mT).flatten(1)
        return self.top(dot_products)[:, 0]


def train(model: Dlrm, batches: Iterable[Any]) -> dict[str, float]:
    """Train for one epoch, and return the time of a step and the share that was spent waiting.

    The wait is all the time between two steps, and that before the first.
    """
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    waited = 0.0
    steps = 0
    torch.cuda.synchronize()
    start = perf_counter()
    wait_start = start
    for features, _ in batches:
        waited += perf_counter() - wait_start
        scores = model(features["count"], features["id"])
        nn.functional.binary_cross_entropy_with_logits(scores, features["label"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        wait_start = perf_counter()
        steps += 1
    torch.cuda.synchronize()
    seconds = perf_counter() - start
    return {"step_seconds": seconds / steps, "waiting_share": waited / seconds}
