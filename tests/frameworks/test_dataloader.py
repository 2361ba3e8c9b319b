"""The torch loader works inside torch's `DataLoader` and torchdata's `StatefulDataLoader`."""

import copy

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from gpuloader._loader.ranks import Ranks
from gpuloader.torch import Loader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:os.fork")

COLUMNS = {"id": np.arange(50), "items": [[i] * (i % 3) for i in range(50)]}


def ids_of(batches):
    return [features["id"].tolist() for features, _ in batches]


def ids_of_epoch(epoch, **settings):
    """Return the batches of ids that a shuffled loader gives without a `DataLoader`."""
    loader = Loader(COLUMNS, 7, shuffle=True, **settings)
    loader.set_epoch(epoch)
    return ids_of(loader)


@pytest.mark.parametrize(
    ("workers", "persistent"), [(0, False), (1, False), (3, False), (3, True), (9, False)]
)
def test_workers_share_an_epoch_and_go_on_to_the_next(workers, persistent):
    loader = Loader(COLUMNS, 7, shuffle=True)
    dataloader = DataLoader(
        loader, batch_size=None, num_workers=workers, persistent_workers=persistent
    )
    assert len(dataloader) == 8
    assert sorted(ids_of(dataloader)) == sorted(ids_of_epoch(0))
    assert sorted(ids_of(dataloader)) == sorted(ids_of_epoch(1))
    next(iter(dataloader))  # begins epoch 2, and abandons it
    assert sorted(ids_of(dataloader)) == sorted(ids_of_epoch(3))
    loader.set_epoch(1)
    assert sorted(ids_of(dataloader)) == sorted(ids_of_epoch(1))
    assert ids_of(loader) == ids_of_epoch(2)


def test_workers_keep_the_file_order_and_run_the_map():
    def add_worker_id(features, _):
        return features, torch.utils.data.get_worker_info().id

    loader = Loader(COLUMNS, 7, lists="padded").map(add_worker_id)
    batches = list(DataLoader(loader, batch_size=None, num_workers=3))
    assert ids_of(batches) == ids_of(Loader(COLUMNS, 7))
    assert [worker for _, worker in batches] == [0, 1, 2, 0, 1, 2, 0, 1]


@pytest.mark.parametrize(
    ("lists", "name"), [("flat", "items__values"), ("ragged", "items"), ("keyed", "keyed")]
)
def test_each_form_of_list_comes_back_from_workers(lists, name):
    if lists == "keyed":
        pytest.importorskip("torchrec")
    loader = Loader({**COLUMNS, "word": ["a"] * 50}, 7, lists=lists)
    tensors = [features[name] for features, _ in DataLoader(loader, batch_size=None, num_workers=2)]
    if lists != "flat":
        tensors = [tensor.values() for tensor in tensors]
    assert torch.cat(tensors).tolist() == [item for items in COLUMNS["items"] for item in items]


def test_workers_follow_a_loaded_state_and_then_leave_the_state_unknown():
    loader = Loader(COLUMNS, 7, shuffle=True)
    next(iter(DataLoader(loader, batch_size=None)))
    loader.load_state_dict(loader.state_dict())
    rest = ids_of(DataLoader(loader, batch_size=None, num_workers=2))
    assert sorted(rest) == sorted(ids_of_epoch(0)[1:])
    with pytest.raises(RuntimeError, match=r"state is unknown.*num_workers=0"):
        loader.state_dict()
    loader.set_epoch(1)
    assert loader.state_dict()["epoch"] == 1


def test_spawned_workers_know_their_rank(monkeypatch):
    monkeypatch.setattr("gpuloader._torch_workers.detect_ranks", lambda: Ranks(1, 2))
    loader = Loader(COLUMNS, 7, shuffle=True)
    dataloader = DataLoader(loader, batch_size=None, num_workers=2, multiprocessing_context="spawn")
    for epoch in range(2):
        assert sorted(ids_of(dataloader)) == sorted(ids_of_epoch(epoch, rank=1, world_size=2))


@pytest.mark.parametrize(
    ("workers", "persistent", "settings"),
    [
        (0, False, {"shuffle": True}),
        (2, False, {"shuffle": True}),
        (2, False, {"rank": 1, "world_size": 2}),
        (2, True, {"shuffle": True, "steps": 3}),
    ],
)
def test_a_stateful_dataloader_resumes_from_every_step(workers, persistent, settings):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def make_dataloader():
        loader = Loader({"id": np.arange(18)}, 4, **settings)
        loader = loader.map(lambda features, _, rng: (features["id"].tolist(), rng.random()))
        return stateful.StatefulDataLoader(
            loader, batch_size=None, num_workers=workers, persistent_workers=persistent
        )

    # A state is saved after each batch of two epochs, and at the end of each. A third follows.
    dataloader = make_dataloader()
    whole = []
    states = []
    for _ in range(2):
        for batch in dataloader:
            whole.append(batch)
            states.append((len(whole), copy.deepcopy(dataloader.state_dict())))
        states.append((len(whole), copy.deepcopy(dataloader.state_dict())))
    whole.extend(dataloader)

    for done, state in states:
        resumed = make_dataloader()
        resumed.load_state_dict(state)
        rest = list(resumed)
        while done + len(rest) < len(whole):
            rest.extend(resumed)
        assert rest == whole[done:], done
