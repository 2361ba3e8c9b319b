"""Resuming from every step under Accelerate, torchdata, Lightning and TorchRec's pipelines."""

import copy

import numpy as np
import pytest

from gpuloader.torch import Loader
from tests.helpers import run_on, torchrun

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:os.fork")


@pytest.mark.parametrize("processes", [1, 2])
def test_skip_first_batches(tmp_path, processes):
    pytest.importorskip("accelerate")
    script = """
        import accelerate
        from gpuloader.torch import Loader

        accelerator = accelerate.Accelerator(cpu=True)

        def made(steps):
            loader = Loader({"id": range(21)}, 3, shuffle=True, steps=steps)
            return accelerator.prepare(loader.map(lambda x, _: x["id"].tolist()))

        for steps in (None, 5):
            loader = made(steps)
            first, states = zip(*((ids, loader.state_dict()) for ids in loader))
            second = list(loader)
            for done, state in enumerate(states, 1):
                for has_state in (False, True):
                    again = made(steps)
                    if has_state:
                        again.load_state_dict(state)
                    rest = accelerator.skip_first_batches(again, done)
                    assert len(rest) == len(first) - done
                    assert tuple(rest) == first[done:], (steps, done, has_state)
                    assert list(again) == second, (steps, done, has_state)
    """
    run_on(processes, tmp_path, script)


@pytest.mark.parametrize(
    ("workers", "persistent", "settings"),
    [
        (0, False, {"shuffle": True}),
        (2, False, {"shuffle": True}),
        (2, False, {"rank": 1, "world_size": 2}),
        (2, True, {"shuffle": True, "steps": 3}),
    ],
)
def test_stateful_dataloader(workers, persistent, settings):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def made():
        loader = Loader({"id": np.arange(18)}, 4, **settings)
        loader = loader.map(lambda x, _, rng: (x["id"].tolist(), rng.random()))
        return stateful.StatefulDataLoader(
            loader, None, num_workers=workers, persistent_workers=persistent
        )

    wrapped, whole, states = made(), [], []
    for _ in range(2):
        for batch in wrapped:
            whole.append(batch)
            states.append((len(whole), copy.deepcopy(wrapped.state_dict())))
        states.append((len(whole), copy.deepcopy(wrapped.state_dict())))
    whole += wrapped
    for done, state in states:
        again = made()
        again.load_state_dict(state)
        rest = list(again)
        while done + len(rest) < len(whole):
            rest += again
        assert rest == whole[done:], done


@pytest.mark.parametrize("processes", [1, 2])
def test_torchrec_pipelines(tmp_path, processes):
    pytest.importorskip("torchrec")
    script = """
        import torch, torchrec
        from torchrec.datasets.utils import Batch
        from torchrec.distributed import DistributedModelParallel, train_pipeline
        from gpuloader.torch import Loader

        torch.distributed.init_process_group("gloo")
        cpu = torch.device("cpu")

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                table = torchrec.EmbeddingBagConfig(32, 4, "table", feature_names=["item"])
                self.bags = torchrec.EmbeddingBagCollection([table], device=torch.device("meta"))
                self.layer = torch.nn.Linear(4, 1)

            def forward(self, batch):
                return self.layer(self.bags(batch.sparse_features).values()).sum(), batch.labels

        def trained(kind, state=None):
            columns = {"id": range(32), "item": range(32)}
            loader = Loader(columns, 3, shuffle=True, lists={"item": "keyed"})
            loader = loader.map(lambda x, _: Batch(x["id"], x["keyed"], x["id"]), background=True)
            if state:
                loader.load_state_dict(state)
            model = DistributedModelParallel(Model(), device=cpu)
            pipeline = kind(model, torch.optim.SGD(model.parameters(), 0.1), cpu)
            batches, seen, states = iter(loader), [], []
            while True:
                try:
                    seen.append(pipeline.progress(batches).tolist())
                except StopIteration:
                    return seen, states
                states.append(loader.state_dict(consumed=len(seen)))

        for kind in (train_pipeline.TrainPipelineBase, train_pipeline.TrainPipelineSparseDist):
            whole, states = trained(kind)
            plain = Loader({"id": range(32)}, 3, shuffle=True)
            assert whole == [x["id"].tolist() for x, _ in plain]
            for done, state in enumerate(states, 1):
                assert trained(kind, state)[0] == whole[done:], (kind, done)
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    """
    result = torchrun(processes, tmp_path, script)
    assert result.returncode == 0, result.stderr


LIGHTNING = """
    import os, sys, warnings, lightning, torch
    from lightning.pytorch.callbacks import ModelCheckpoint
    from gpuloader.torch import Loader

    RANKS = int(os.environ.get("WORLD_SIZE", 1))

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

        def training_step(self, batch, _):
            parts = batch.values() if isinstance(batch, dict) else [batch]
            self.seen.append([features["id"].tolist() for features, _ in parts])
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(loaders, save=None, every=None, resume=None, **limits):
        model = Model()
        saver = ModelCheckpoint(
            f"{sys.argv[1]}/{save}", "{step}", every_n_train_steps=every, save_top_k=-1
        )
        lightning.Trainer(
            accelerator="cpu", devices=RANKS, logger=False, enable_progress_bar=False,
            enable_model_summary=False, callbacks=[saver] if save else [],
            enable_checkpointing=bool(save), **limits,
        ).fit(model, loaders, ckpt_path=resume and f"{sys.argv[1]}/{resume}.ckpt")
        return model.seen

    def loader(batches, **options):
        return Loader({"id": range(2 * batches * RANKS)}, 2, shuffle=True, **options)
"""


@pytest.mark.parametrize("processes", [1, 2])
def test_lightning(tmp_path, processes):
    pytest.importorskip("lightning")
    script = """
    makers = {
        "several": lambda: {"long": loader(5), "short": loader(2), "odd": loader(3)},
        "steps": lambda: loader(3, steps=5),
    }
    for name, made in makers.items():
        whole = fit(made(), name, every=1, max_epochs=3)
        fit(made(), f"{name} ends", max_epochs=2)
        for folder, step in [*((name, n) for n in range(1, 11)), (f"{name} ends", 5)]:
            rest = fit(made(), resume=f"{folder}/step={step}", max_epochs=3)
            assert rest == whole[step:], (folder, step, rest, whole[step:])

    for limits in ({"max_epochs": 1}, {"max_steps": 6}):
        fit(loader(6), f"{limits}", **limits)
        grown = loader(8)
        grown.set_epoch(1)
        first, second = ([[x["id"].tolist()] for x, _ in grown] for _ in range(2))
        assert fit(loader(8), resume=f"{limits}/step=6", max_epochs=2) == first
        # With max_steps, Lightning takes the old epoch's 6 steps for part of the new one's 8.
        assert fit(loader(8), resume=f"{limits}/step=6", max_steps=16) == first[:2] + second

    whole = fit(loader(3), "by steps", every=1, max_steps=8)
    for step in range(1, 8):
        assert fit(loader(3), resume=f"by steps/step={step}", max_steps=8) == whole[step:], step

    for workers in (0, 1):
        warnings.filterwarnings("always", "a DataLoader hides")
        fit(torch.utils.data.DataLoader(loader(3), None, num_workers=workers), max_epochs=1)
    """
    printed = run_on(processes, tmp_path, LIGHTNING + script).stderr
    assert printed.count("hides the loader's state and epoch from Lightning") == 2 * processes
