"""From a log of film ratings to a served SASRec recommender.

    python examples/sasrec.py train FOLDER [--data PATH] [--epochs N]
    python examples/sasrec.py serve FOLDER [FILM ...]

`train` saves the pipeline and the model in FOLDER, and then serves one user in a new process.
PATH holds MovieTweetings' `ratings.dat.gz` and `movies.dat.gz`. Without it, this uses that data if
it lies beside the checkout, and otherwise writes ratings of its own. It needs DuckDB and torch.

MovieTweetings: Dooms, De Pessemier and Martens, CrowdRec 2013. SASRec: Kang and McAuley, ICDM 2018.
"""

from __future__ import annotations

import argparse
import gzip
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from gpuloader import Dataset
from gpuloader.torch import Loader
from gpuloader.transforms import (
    HoldOut,
    Join,
    Pad,
    Pipeline,
    RandomCrop,
    SampleNegatives,
    Shift,
    Vocabulary,
)

MOVIETWEETINGS = Path(__file__).resolve().parents[2] / "shared" / "data" / "movietweetings-100k"
LENGTH = 20  # the most films of a user that the model sees
WIDTH = 64  # of an embedding
GENRES_PER_FILM = 4
NEGATIVES = 256  # for each batch
TOP = 10  # how many films are recommended

# Each user's films in the order of their ratings. The last one is kept for the test.
HISTORIES = """
    SELECT list(film ORDER BY time, film) AS films
    FROM read_csv($path, delim = '::', header = false, names = ['user', 'film', 'rating', 'time'],
                  types = {'film': 'VARCHAR'})
    GROUP BY user HAVING count(*) >= 3 ORDER BY user
"""
FILMS = """
    SELECT film, any_value(string_split(genres, '|')) AS genres
    FROM read_csv($path, delim = '::', header = false, names = ['film', 'title', 'genres'],
                  quote = '', all_varchar = true)
    GROUP BY film ORDER BY film
"""


class SASRec(nn.Module):
    """A causal transformer over a user's films, each of which is its id plus its genres."""

    def __init__(self, films: int, genres: int) -> None:
        super().__init__()
        self.films = nn.Embedding(films, WIDTH)
        self.genres = nn.Embedding(genres, WIDTH, padding_idx=0)
        self.places = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.dropout = nn.Dropout(0.3)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, dropout=0.3, batch_first=True)
        nn.init.normal_(self.films.weight, std=0.02)
        nn.init.normal_(self.genres.weight[1:], std=0.02)

    def forward(self, features: Mapping[str, Tensor]) -> Tensor:
        """Return the user's state after each film, as `[users, LENGTH, WIDTH]`."""
        films = self.films(features["films"]) + self.genres(features["films.genres"]).sum(2)
        future = nn.Transformer.generate_square_subsequent_mask(LENGTH, films.device)
        return self.layer(self.dropout(films + self.places), future, is_causal=True)

    def scores(self, features: Mapping[str, Tensor]) -> Tensor:
        """Return a score for every film, from the state after each user's latest one."""
        latest = features["films__lengths"].clamp(min=1) - 1
        return self(features)[torch.arange(len(latest)), latest] @ self.films.weight.T


def sampled_softmax_loss(model: SASRec, features: Mapping[str, Tensor]) -> Tensor:
    """Return the loss of telling each next film from the batch's pool of negatives."""
    is_film = features["films__next"] > 0
    states = model(features)[is_film]
    positives = features["films__next"][is_film]
    negatives = features["films__next__negatives"]
    # Subtracting the log probabilities corrects for popular films being drawn more often.
    right = (states * model.films(positives)).sum(1) - features["films__next__log_prob"][is_film]
    wrong = states @ model.films(negatives).T - features["films__next__negatives__log_prob"]
    wrong = wrong.masked_fill(positives[:, None] == negatives, -torch.inf)
    return -torch.column_stack([right, wrong]).log_softmax(1)[:, 0].mean()


def best_unseen(scores: Tensor, seen: Tensor, first_id: int) -> Tensor:
    """Return the ids of each user's best films, leaving out seen films and reserved ids."""
    scores = scores.scatter(1, seen, -torch.inf)
    return scores[:, first_id:].topk(TOP).indices + first_id


def train(source: Path, folder: Path, epochs: int) -> None:
    """Train and test a model, save it with its pipeline, and serve one user from those files."""
    import duckdb

    def query(text: str, file: str) -> Dataset:
        return Dataset(duckdb.sql(text, params={"path": str(source / file)}))

    users = query(HISTORIES, "ratings.dat.gz")
    catalogue = query(FILMS, "movies.dat.gz")
    genres = Vocabulary.fit(catalogue, "genres")
    catalogue = catalogue.map(genres).map(Pad("genres", GENRES_PER_FILM))
    films = Vocabulary.fit(users.map(HoldOut("films")), "films")  # it sees no test film
    encode = Pipeline([Join("films", catalogue, on="film", unknown=0), films], dataset=users)
    inputs = ["films", "films.genres"]
    pad = Pad(inputs, LENGTH, keep="last", lengths=True)
    data = users.map(encode).map(HoldOut(inputs)).cache()

    steps = [RandomCrop(inputs, LENGTH + 1), Shift(inputs), pad, Pad("films__next", LENGTH)]
    pool = SampleNegatives("films__next", films, NEGATIVES, per="batch", power=0.5, log_probs=True)
    loader = Loader(data, 128, shuffle=True, transforms=steps).map(pool)
    print(f"{len(data):,} users, {len(films.values):,} films, {len(loader)} batches an epoch")

    torch.manual_seed(0)
    model = SASRec(len(films), len(genres)).to(loader.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.002)
    for epoch in range(1, epochs + 1):
        total = 0.0
        for features, _ in loader:
            loss = sampled_softmax_loss(model, features)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}  training loss {total / len(loader):.3f}")

    test_loader = Loader(data, 1024, transforms=[pad, Pad("films__held")])
    print_hit_rates(model.eval(), test_loader, films)
    Pipeline([encode, pad]).save(folder / "pipeline.zip")
    films.save(folder / "films.parquet")
    torch.save(model.cpu().state_dict(), folder / "model.pt")
    subprocess.run([sys.executable, __file__, "serve", folder, *users[0]["films"]], check=True)


@torch.no_grad()
def print_hit_rates(model: SASRec, loader: Loader, films: Vocabulary) -> None:
    """Print how often a user's held-out film is among the best films, less their recent ones."""
    popularity = torch.tensor([0] * films.first_id + films.counts.tolist(), device=loader.device)
    hits = {"most popular": 0, "SASRec": 0}
    for features, _ in loader:
        scores = model.scores(features)
        rankings = {"most popular": popularity.expand_as(scores), "SASRec": scores}
        for name, film_scores in rankings.items():
            best = best_unseen(film_scores.float(), features["films"], films.first_id)
            hits[name] += (best == features["films__held"]).sum().item()
    for name, count in hits.items():
        print(f"hit rate at {TOP}, {name}: {count / len(loader.dataset):.3f}")


@torch.no_grad()
def serve(folder: Path, history: list[str]) -> None:
    """Load what `train` saved, and print the films to recommend after `history`."""
    pipeline = Pipeline.load(folder / "pipeline.zip")
    films = Vocabulary.load(folder / "films.parquet")
    weights = torch.load(folder / "model.pt")
    model = SASRec(len(films), len(weights["genres.weight"])).eval()
    model.load_state_dict(weights)

    request = pipeline({"films": [history]})
    features = {name: torch.from_numpy(array) for name, array in request.items()}
    best = best_unseen(model.scores(features), features["films"], films.first_id)
    print("after", " ".join(history) or "no films", "recommend", *films.decode(best[0]))


def write_ratings(folder: Path, users: int = 3000, films: int = 400) -> None:
    """Write made-up ratings in MovieTweetings' format. Each user keeps to one genre."""
    genre_size = 20
    rng = np.random.default_rng(0)
    with gzip.open(folder / "movies.dat.gz", "wt") as file:
        for film in range(films):
            file.write(f"{film:07}::Film {film}::Genre {film // genre_size}\n")
    with gzip.open(folder / "ratings.dat.gz", "wt") as file:
        for user in range(users):
            genre = rng.integers(films // genre_size)
            genre_films = genre * genre_size + rng.permutation(genre_size)
            seen = genre_films[: rng.integers(3, 12)]
            file.writelines(f"{user}::{film:07}::8::{time}\n" for time, film in enumerate(seen))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=["train", "serve"])
    parser.add_argument("folder", type=Path, help="where the pipeline and the model are saved")
    parser.add_argument("films", nargs="*", help="to serve: the ids of a user's films, in order")
    parser.add_argument("--data", type=Path, default=MOVIETWEETINGS)
    parser.add_argument("--epochs", type=int, default=15)
    options = parser.parse_args()
    if options.command == "serve":
        serve(options.folder, options.films)
    elif options.data != MOVIETWEETINGS or MOVIETWEETINGS.exists():
        train(options.data, options.folder, options.epochs)
    else:
        print("Data: generated ratings")
        with tempfile.TemporaryDirectory() as source:
            write_ratings(Path(source))
            train(Path(source), options.folder, options.epochs)


if __name__ == "__main__":
    main()
