"""TorchRec's modules take the torch loader's keyed batches, and its pipelines resume."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch

from gpuloader import DataError, Dataset
from gpuloader.torch import Loader

pytestmark = pytest.mark.skipif(not find_spec("torchrec"), reason="torchrec is not installed")

CPU = torch.device("cpu")
ROWS = 23
NUM_IDS = 9


@pytest.fixture
def columns():
    """Ids as scalars, lists and mostly empty lists, with a `strength` for each of the `items`."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 4, ROWS)
    return {
        "user": rng.integers(0, NUM_IDS, ROWS, np.int8),
        "items": [rng.integers(0, NUM_IDS, length).tolist() for length in lengths],
        "strength": [rng.integers(1, 5, length).tolist() for length in lengths],
        "tags": [[] if row < 20 else [row % NUM_IDS] for row in range(ROWS)],
        "dwell": [[0.5]] * ROWS,
        "row": np.arange(ROWS),
    }


def lists_in_column(column, rows):
    """Return each row's ids as a list, even if the row has a single number."""
    return [np.atleast_1d(column[row]).tolist() for row in rows]


def lists_in_tensor(jagged_tensor):
    return [ids.tolist() for ids in jagged_tensor.to_dense()]


@pytest.mark.parametrize("is_weighted", [False, True])
def test_keyed_batches_drive_an_embedding_bag_collection(device, columns, is_weighted):
    import torchrec

    keys = ["tags", "user", "items"]
    tables = [
        torchrec.EmbeddingBagConfig(NUM_IDS, 2, name=f"{key}_table", feature_names=[key])
        for key in keys
    ]
    bags = torchrec.EmbeddingBagCollection(tables, is_weighted=is_weighted)
    loader = Loader(
        columns,
        5,
        shuffle=True,
        lists=dict.fromkeys(keys, "keyed"),
        keyed_name="ids",
        keyed_weights={"items": "strength"} if is_weighted else None,
    )
    all_rows = []
    for features, _ in loader:
        rows = features["row"].tolist()
        all_rows += rows
        keyed = features["ids"].to(CPU)
        assert "user" not in features
        assert ("strength__values" not in features) == is_weighted
        assert keyed.keys() == keys
        assert keyed.stride() == len(rows)

        pooled = bags(keyed)
        for key in keys:
            lists = lists_in_column(columns[key], rows)
            assert lists_in_tensor(keyed[key]) == lists
            has_weights = is_weighted and key == "items"
            for row, ids, found in zip(rows, lists, pooled[key], strict=True):
                weights = columns["strength"][row] if has_weights else [1] * len(ids)
                vectors = bags.embedding_bags[f"{key}_table"].weight[ids]
                assert torch.allclose(found, torch.tensor(weights).float() @ vectors, atol=1e-6)
    assert sorted(all_rows) == list(range(ROWS))


def test_vectors_of_ids_can_be_keyed_and_keys_can_form_several_tensors(device, columns):
    vectors = np.arange(ROWS * 3, dtype=np.int32).reshape(ROWS, 3)
    columns = {**columns, "vector": vectors, "vector_weights": vectors / 2}
    loader = Loader(
        columns,
        5,
        shuffle=True,
        lists=dict.fromkeys(["vector", "items", "user", "tags"], "keyed"),
        keyed_name={"vector": "weighted", "items": "weighted", "tags": "tags"},
        keyed_weights={"vector": "vector_weights"},
    )
    keys_by_tensor = {"weighted": ["vector", "items"], "keyed": ["user"], "tags": ["tags"]}
    for features, _ in loader:
        rows = features["row"].tolist()
        for name, keys in keys_by_tensor.items():
            keyed = features[name].to(CPU)
            assert keyed.keys() == keys
            has_weights = keyed.weights_or_none() is not None
            assert has_weights == (name == "weighted")
            for key in keys:
                assert lists_in_tensor(keyed[key]) == lists_in_column(columns[key], rows)
        weights = features["weighted"]["vector"].weights()
        assert weights.tolist() == columns["vector_weights"][rows].ravel().tolist()


def test_by_default_the_lists_of_ids_are_keyed(columns):
    dataset = Dataset(columns, targets="tags")
    features, _ = Loader(dataset, 5, lists="keyed", keyed_weights={"items": "strength"}).peek()
    assert list(features) == ["user", "dwell__values", "dwell__offsets", "row", "keyed"]
    assert features["keyed"].keys() == ["items"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lists": {"dwell": "keyed"}}, "'dwell' is list<float64>.*integers"),
        ({"lists": {"row": "keyed"}}, "'row' is a target"),
        ({"keyed_name": {"user": "ids"}}, "keyed_name.*'user'"),
        ({"keyed_name": "user"}, "'user' is a column already"),
        ({"keyed_weights": {"item": "strength"}}, "did you mean 'items'"),
        ({"keyed_weights": {"items": "user"}}, "a number for each id"),
        ({"keyed_weights": {"items": "dwell"}}, "'dwell' is not as long as 'items'"),
    ],
)
def test_bad_keyed_options_are_refused(columns, options, message):
    options = {"lists": "keyed", **options}
    with pytest.raises((ValueError, DataError), match=message):
        Loader(Dataset(columns, targets="row"), 5, **options).peek()


def train_in_a_pipeline(pipeline_class, state=None):
    """Train for the rest of an epoch. Return each step's ids, and the loader's state after it."""
    import torchrec
    from torchrec.datasets.utils import Batch
    from torchrec.distributed import DistributedModelParallel

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            table = torchrec.EmbeddingBagConfig(32, 4, "table", feature_names=["item"])
            self.bags = torchrec.EmbeddingBagCollection([table], device=torch.device("meta"))
            self.layer = torch.nn.Linear(4, 1)

        def forward(self, batch):
            """Return the loss, and the labels as the output that `progress` passes on."""
            pooled = self.bags(batch.sparse_features).values()
            return self.layer(pooled).sum(), batch.labels

    def as_batch(features, _):
        return Batch(features["id"], features["keyed"], labels=features["id"])

    loader = Loader({"id": range(32), "item": range(32)}, 3, shuffle=True, lists={"item": "keyed"})
    loader = loader.map(as_batch, background=True)
    if state:
        loader.load_state_dict(state)
    model = DistributedModelParallel(Model(), device=CPU)
    pipeline = pipeline_class(model, torch.optim.SGD(model.parameters(), 0.1), CPU)

    batches = iter(loader)
    steps = []
    states = []
    while True:
        try:
            steps.append(pipeline.progress(batches).tolist())
        except StopIteration:
            return steps, states
        states.append(loader.state_dict(consumed=len(steps)))


def check_resuming_from_every_step():
    from torchrec.distributed.train_pipeline import TrainPipelineBase, TrainPipelineSparseDist

    torch.distributed.init_process_group("gloo")
    loader = Loader({"id": range(32)}, 3, shuffle=True)
    expected = [features["id"].tolist() for features, _ in loader]
    for pipeline_class in (TrainPipelineBase, TrainPipelineSparseDist):
        whole, states = train_in_a_pipeline(pipeline_class)
        assert whole == expected, (pipeline_class, whole)
        for done, state in enumerate(states, 1):
            rest, _ = train_in_a_pipeline(pipeline_class, state)
            assert rest == whole[done:], (pipeline_class, done)


@pytest.mark.parametrize("world_size", [2, 1])
def test_pipelines_that_fetch_ahead_resume_from_every_step(processes, world_size):
    processes.run_on_ranks(world_size, check_resuming_from_every_step)
