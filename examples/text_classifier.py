"""From CSV text through vocabularies, a cache and bucketing to a trained intent classifier.

    python examples/text_classifier.py [FOLDER] [--epochs N]

FOLDER has train.csv.gz and test.csv.gz, with the columns `text` and `category`. By default it is
BANKING77 beside the checkout: CC BY 4.0, by PolyAI (Casanueva et al., 2020).
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn

from gpuloader import Dataset, TensorTable
from gpuloader.torch import Loader
from gpuloader.transforms import Pad, Vocabulary

BANKING77 = Path(__file__).resolve().parents[2] / "shared" / "data" / "banking77"


def split_words(table: TensorTable) -> TensorTable:
    """Replace each text with the list of its words, in lower case."""
    words = pc.split_pattern_regex(pc.utf8_lower(pa.array(table["text"])), r"\W+")
    return TensorTable.from_arrow(pa.table({"words": words, "category": table["category"]}))


class Classifier(nn.Module):
    """A convolution over the words' embeddings, pooled by its maximum over each text."""

    def __init__(self, words: int, classes: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Embedding(words, 128, padding_idx=0), nn.Dropout(0.3))
        nn.init.normal_(self.embed[0].weight[1:], std=0.1)
        self.convolve = nn.Conv1d(128, 256, 3, padding=1)
        self.predict = nn.Sequential(nn.Dropout(0.3), nn.Linear(256, classes))

    def forward(self, features: dict[str, Tensor]) -> Tensor:
        activations = self.convolve(self.embed(features["words"]).mT).relu()
        return self.predict((activations * features["words__mask"][:, None]).amax(2))


def run(folder: Path, cache: str, epochs: int) -> None:
    """Train a classifier, and print its test accuracy after each epoch."""
    train, test = (
        Dataset(folder / f"{part}.csv.gz", targets="category").map(split_words)
        for part in ("train", "test")
    )
    words = Vocabulary.fit(train, "words", min_count=2)
    labels = Vocabulary.fit(train, "category", first_id=0, unknown_id=None)
    train, test = (part.map(words).map(labels).cache(cache) for part in (train, test))
    pad = Pad("words", max_length=64, mask=True)
    loader = Loader(train, 64, shuffle=True, bucket_by="words", bucket_batches=16, transforms=pad)
    held_out = Loader(test, 512, transforms=pad)
    print(f"{len(train):,} texts, {len(words):,} word ids, {len(labels)} classes")

    torch.manual_seed(0)
    model = Classifier(len(words), len(labels)).to(loader.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    for epoch in range(1, epochs + 1):
        model.train()
        for features, label in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(features), label).backward()
            optimizer.step()
        model.eval()
        correct = 0
        for features, label in held_out:
            correct += int((model(features).argmax(1) == label).sum())
        print(f"epoch {epoch}  test accuracy {correct / len(test):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=BANKING77)
    parser.add_argument("--epochs", type=int, default=8)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        run(options.folder, cache, options.epochs)
