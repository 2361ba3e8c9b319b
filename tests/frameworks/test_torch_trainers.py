"""`DataLoader`, Lightning, Accelerate and TorchRec, all real."""

import json

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import gpuloader
from gpuloader import DataError, Dataset
from gpuloader.torch import Loader
from tests.helpers import run_script, torchrun

IDS = {"id": np.arange(50), "items": [[i] * (i % 3) for i in range(50)]}
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:os.fork")


def ids_of(batches):
    return [features["id"].tolist() for features, _ in batches]


def epoch(number, **settings):
    loader = Loader(IDS, 7, shuffle=True, **settings)
    loader.set_epoch(number)
    return ids_of(loader)


@pytest.mark.parametrize(
    ("workers", "persistent"), [(0, False), (1, False), (3, False), (3, True), (9, False)]
)
def test_workers_share_an_epoch_and_go_on_to_the_next(workers, persistent):
    loader = Loader(IDS, 7, shuffle=True)
    wrapped = DataLoader(loader, None, num_workers=workers, persistent_workers=persistent)
    assert len(wrapped) == 8
    assert [sorted(ids_of(wrapped)) for _ in range(2)] == [sorted(epoch(0)), sorted(epoch(1))]
    next(iter(wrapped))
    assert sorted(ids_of(wrapped)) == sorted(epoch(3))
    loader.set_epoch(1)
    assert sorted(ids_of(wrapped)) == sorted(epoch(1))
    assert ids_of(loader) == epoch(2)


def test_workers_keep_the_file_order_and_run_the_map():
    loader = Loader(IDS, 7, lists="padded").map(
        lambda x, y: (x, torch.utils.data.get_worker_info().id)
    )
    batches = list(DataLoader(loader, None, num_workers=3))
    assert ids_of(batches) == ids_of(Loader(IDS, 7))
    assert [worker for _, worker in batches] == [0, 1, 2, 0, 1, 2, 0, 1]


@pytest.mark.parametrize("lists", ["flat", "ragged", "keyed"])
def test_each_form_of_list_comes_back_from_workers(lists):
    if lists == "keyed":
        pytest.importorskip("torchrec")
    loader = Loader({**IDS, "word": ["a"] * 50}, 7, lists=lists)
    name = {"flat": "items__values", "ragged": "items", "keyed": "keyed"}[lists]
    found = [features[name] for features, _ in DataLoader(loader, None, num_workers=2)]
    values = torch.cat([each if lists == "flat" else each.values() for each in found])
    assert values.tolist() == [item for items in IDS["items"] for item in items]


def test_state_behind_a_dataloader():
    loader = Loader(IDS, 7, shuffle=True)
    next(iter(DataLoader(loader, None)))
    loader.load_state_dict(loader.state_dict())
    assert sorted(ids_of(DataLoader(loader, None, num_workers=2))) == sorted(epoch(0)[1:])
    with pytest.raises(RuntimeError, match=r"state is unknown.*num_workers=0"):
        loader.state_dict()
    loader.set_epoch(1)
    assert loader.state_dict()["epoch"] == 1


def test_spawned_workers_know_their_rank(monkeypatch):
    monkeypatch.setattr(
        "gpuloader._torch_workers.detect_ranks", lambda: gpuloader._loader.ranks.Ranks(1, 2)
    )
    wrapped = DataLoader(
        Loader(IDS, 7, shuffle=True), None, num_workers=2, multiprocessing_context="spawn"
    )
    for number in range(2):
        assert sorted(ids_of(wrapped)) == sorted(epoch(number, rank=1, world_size=2))


LIGHTNING = """
    import json, pathlib, sys, warnings, lightning, torch
    from lightning.pytorch.callbacks import ModelCheckpoint
    from gpuloader.torch import Loader

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(1, 1), []

        def training_step(self, batch, _):
            self.seen.append([self.current_epoch, *batch[0]["id"].tolist()])
            return self.layer(batch[0]["id"][:, None].float()).sum()

        def validation_step(self, batch, _):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(checkpoint=None, callbacks=(), validate=False, batch_size=3, **options):
        model, loader = Model(), Loader({"id": range(21)}, batch_size, shuffle=True)
        trainer = lightning.Trainer(
            max_epochs=3, accelerator="cpu", logger=False, enable_progress_bar=False,
            callbacks=list(callbacks), enable_checkpointing=bool(callbacks),
            enable_model_summary=False, **options,
        )
        validation = Loader({"id": range(4)}, 2) if validate else None
        trainer.fit(model, loader, validation, ckpt_path=checkpoint)
        return model.seen
"""


def test_lightning_checkpoints_carry_the_state(tmp_path):
    pytest.importorskip("lightning")
    script = """
    for validate in (False, True):
        folder = pathlib.Path(sys.argv[1], str(validate))
        savers = [
            ModelCheckpoint(folder, "a{step}", save_top_k=-1, every_n_train_steps=1),
            ModelCheckpoint(folder, "b{step}", save_top_k=-1),
        ]
        whole = fit(callbacks=savers, validate=validate)
        epochs = [[i for e, *ids in whole if e == n for i in ids] for n in range(3)]
        assert [sorted(each) for each in epochs] == [list(range(21))] * 3 and epochs[0] != epochs[1]
        for name, step in [("a", 1), ("a", 6), ("a", 7), ("a", 10), ("a", 14), ("b", 7), ("b", 14)]:
            rest = fit(folder / f"{name}step={step}.ckpt", validate=validate)
            assert rest == whole[step:], (validate, name, step, rest)
    with warnings.catch_warnings(record=True) as caught:
        fit(folder / "astep=1.ckpt", batch_size=6)
        fit(folder / "bstep=7.ckpt", batch_size=6)
        fit(folder / "astep=3.ckpt", batch_size=6)
    print(sum("counts steps itself" in str(each.message) for each in caught))
    """
    result = run_script(LIGHTNING + script, tmp_path)
    assert (result.returncode, result.stdout) == (0, "1\n"), result.stderr


def test_lightning_on_two_processes(tmp_path):
    pytest.importorskip("lightning")
    script = """
    seen = fit(devices=2, strategy="ddp")
    pathlib.Path(sys.argv[1], f"{torch.distributed.get_rank()}.json").write_text(json.dumps(seen))
    """
    result = torchrun(2, tmp_path, LIGHTNING + script, tmp_path)
    assert result.returncode == 0, result.stderr
    steps = [step for path in tmp_path.glob("*.json") for step in json.loads(path.read_text())]
    for number in range(3):
        assert sorted(i for own, *ids in steps if own == number for i in ids) == list(range(21))


def test_accelerate_on_two_processes(tmp_path):
    pytest.importorskip("accelerate")
    script = """
        import json, pathlib, sys, accelerate, torch
        from gpuloader.torch import Loader

        def prepared():
            loader = Loader({"id": range(41)}, 4, shuffle=True)
            accelerator = accelerate.Accelerator(cpu=True)
            accelerator.register_for_checkpointing(loader)
            return accelerator, accelerator.prepare(loader)

        folder, (accelerator, loader) = pathlib.Path(sys.argv[1]), prepared()
        seen = [x["id"].tolist() for _, (x, _) in zip(range(2), loader)]
        accelerator.save_state(folder / "saved")
        accelerator.wait_for_everyone()
        accelerator, loader = prepared()
        accelerator.load_state(folder / "saved")
        seen += [x["id"].tolist() for x, _ in loader]
        (folder / f"{accelerator.process_index}.json").write_text(json.dumps(seen))
        accelerator.wait_for_everyone()
        list(accelerator.prepare(torch.utils.data.DataLoader(loader, batch_size=None)))
    """
    assert (
        "Accelerate would shard this loader's batches again"
        in torchrun(2, tmp_path, script, tmp_path).stderr
    )
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert len(first) == len(second) == 6
    assert sorted(i for batch in first + second for i in batch) == list(range(41))


@pytest.fixture
def sparse():
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 4, 23)
    return {
        "user": rng.integers(0, 9, 23, np.int8),
        "items": [rng.integers(0, 9, n).tolist() for n in lengths],
        "strength": [rng.integers(1, 5, n).tolist() for n in lengths],
        "tags": [[] if row < 20 else [row % 9] for row in range(23)],
        "dwell": [[0.5]] * 23,
        "row": np.arange(23),
    }


@pytest.mark.parametrize("weighted", [False, True])
def test_keyed_batches_drive_an_embedding_bag_collection(device, sparse, weighted):
    torchrec = pytest.importorskip("torchrec")
    keys = ["tags", "user", "items"]
    tables = [
        torchrec.EmbeddingBagConfig(9, 2, name=f"{key}_", feature_names=[key]) for key in keys
    ]
    bags = torchrec.EmbeddingBagCollection(tables, is_weighted=weighted)
    options = {"keyed_name": "ids", "keyed_weights": {"items": "strength"} if weighted else None}
    rows = []
    for features, _ in Loader(
        sparse, 5, shuffle=True, lists=dict.fromkeys(keys, "keyed"), **options
    ):
        keyed, own = features["ids"].to(torch.device("cpu")), features["row"].tolist()
        assert ("strength__values" in features, "user" in features) == (not weighted, False)
        assert (keyed.keys(), keyed.stride()) == (keys, len(own))
        pooled, rows = bags(keyed), rows + own
        for key in keys:
            lists = [np.atleast_1d(sparse[key][row]).tolist() for row in own]
            assert [each.tolist() for each in keyed[key].to_dense()] == lists
            for row, ids, found in zip(own, lists, pooled[key], strict=True):
                weights = sparse["strength"][row] if weighted and key == "items" else [1] * len(ids)
                vectors = bags.embedding_bags[f"{key}_"].weight[ids]
                assert torch.allclose(found, torch.tensor(weights).float() @ vectors, atol=1e-6)
    assert sorted(rows) == list(range(23))


def test_vectors_of_ids_and_several_keyed_tensors(device, sparse):
    pytest.importorskip("torchrec")
    hot = np.arange(69, dtype=np.int32).reshape(23, 3)
    columns = {**sparse, "hot": hot, "heat": hot / 2}
    loader = Loader(
        columns,
        5,
        shuffle=True,
        lists=dict.fromkeys(["hot", "items", "user", "tags"], "keyed"),
        keyed_name={"hot": "weighted", "items": "weighted", "tags": "tags"},
        keyed_weights={"hot": "heat"},
    )
    groups = {"weighted": ["hot", "items"], "keyed": ["user"], "tags": ["tags"]}
    for features, _ in loader:
        rows = features["row"].tolist()
        for name, keys in groups.items():
            keyed = features[name].to(torch.device("cpu"))
            assert keyed.keys() == keys
            assert (keyed.weights_or_none() is not None) == (name == "weighted")
            for key in keys:
                found = [each.tolist() for each in keyed[key].to_dense()]
                assert found == [np.atleast_1d(columns[key][row]).tolist() for row in rows]
        assert features["weighted"]["hot"].weights().tolist() == (hot[rows] / 2).ravel().tolist()


def test_by_default_the_lists_of_ids_are_keyed(sparse):
    pytest.importorskip("torchrec")
    loader = Loader(
        Dataset(sparse, targets="tags"), 5, lists="keyed", keyed_weights={"items": "strength"}
    )
    features, _ = loader.peek()
    assert list(features) == ["user", "dwell__values", "dwell__offsets", "row", "keyed"]
    assert features["keyed"].keys() == ["items"]


@pytest.mark.parametrize(
    ("options", "complaint"),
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
def test_bad_keys(sparse, options, complaint):
    pytest.importorskip("torchrec")
    with pytest.raises((ValueError, DataError), match=complaint):
        Loader(Dataset(sparse, targets="row"), 5, **{"lists": "keyed", **options}).peek()
