"""Lightning shards the torch loader, and resumes it from a checkpoint of any step.

The functions that are not tests run in other processes, and only those import Lightning.
"""

import os
import warnings
from contextlib import redirect_stderr
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch
from torch.utils.data import DataLoader

from gpuloader.torch import Loader

pytestmark = pytest.mark.skipif(not find_spec("lightning"), reason="lightning is not installed")

HIDDEN_STATE_WARNING = "a DataLoader hides the loader's state and epoch from Lightning"
ROWS = 21


class Step(NamedTuple):
    """A training step: Lightning's epoch, and a batch of ids from each loader."""

    epoch: int
    batches: list[list[int]]


def world_size():
    return int(os.environ.get("WORLD_SIZE", 1))


def fit(loaders, *, validation=None, savers=(), checkpoint=None, **trainer_options):
    """Train a tiny model, from `checkpoint` if there is one, and return the steps that it took."""
    import lightning

    steps = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch, _):
            batches = batch.values() if isinstance(batch, dict) else [batch]
            ids = [features["id"] for features, _ in batches]
            steps.append(Step(self.current_epoch, [tensor.tolist() for tensor in ids]))
            return self.layer(ids[0][:, None].float()).sum()

        def validation_step(self, batch, _):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=world_size(),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=bool(savers),
        callbacks=list(savers),
        **trainer_options,
    )
    action = "always" if isinstance(loaders, DataLoader) else "error"
    warnings.filterwarnings(action, HIDDEN_STATE_WARNING)
    trainer.fit(Model(), loaders, validation, ckpt_path=checkpoint)
    return steps


def step_saver(folder):
    """Return a callback that saves `steps/step=N.ckpt` after every step."""
    from lightning.pytorch.callbacks import ModelCheckpoint

    return ModelCheckpoint(folder / "steps", "{step}", save_top_k=-1, every_n_train_steps=1)


def epoch_saver(folder):
    """Return a callback that saves `epochs/step=N.ckpt` at the end of every epoch."""
    from lightning.pytorch.callbacks import ModelCheckpoint

    return ModelCheckpoint(folder / "epochs", "{step}", save_top_k=-1)


def checkpoint_path(folder, saver, step):
    return folder / saver / f"step={step}.ckpt"


def batches_of(steps):
    return [step.batches for step in steps]


def rows_of_epoch(steps, epoch):
    return [row for step in steps if step.epoch == epoch for row in step.batches[0]]


def loader_with(batches, **options):
    """Return a shuffled loader whose dataset has this many batches for each rank."""
    batch_size = 2
    rows = batch_size * batches * world_size()
    return Loader({"id": range(rows)}, batch_size, shuffle=True, **options)


def loader_of_all_rows(batch_size=3):
    return Loader({"id": range(ROWS)}, batch_size, shuffle=True)


def several_loaders():
    return {"long": loader_with(5), "short": loader_with(2), "odd": loader_with(3)}


def loader_with_steps():
    return loader_with(3, steps=5)


def check_resuming_short_loaders(folder, make_loaders):
    """An epoch of Lightning's has five steps, and so several passes of a short loader."""
    whole = batches_of(fit(make_loaders(), savers=[step_saver(folder)], max_epochs=3))
    fit(make_loaders(), savers=[epoch_saver(folder)], max_epochs=2)
    checkpoints = [("steps", step) for step in range(1, 11)] + [("epochs", 5)]
    for saver, step in checkpoints:
        path = checkpoint_path(folder, saver, step)
        rest = batches_of(fit(make_loaders(), checkpoint=path, max_epochs=3))
        assert rest == whole[step:], (saver, step, rest, whole[step:])


@pytest.mark.parametrize("make_loaders", [several_loaders, loader_with_steps])
def test_loaders_shorter_than_an_epoch_resume_from_every_step(run_check, tmp_path, make_loaders):
    run_check(check_resuming_short_loaders, tmp_path, make_loaders)


def check_resuming_on_more_rows(folder, limit):
    fit(loader_with(6), savers=[epoch_saver(folder)], **limit)
    path = checkpoint_path(folder, "epochs", 6)

    grown = loader_with(8)
    grown.set_epoch(1)
    second_epoch = [[features["id"].tolist()] for features, _ in grown]
    third_epoch = [[features["id"].tolist()] for features, _ in grown]

    rest = batches_of(fit(loader_with(8), checkpoint=path, max_epochs=2))
    assert rest == second_epoch, rest
    # With max_steps, Lightning takes the old epoch's 6 steps for part of the new one's 8.
    rest = batches_of(fit(loader_with(8), checkpoint=path, max_steps=16))
    assert rest == second_epoch[:2] + third_epoch, rest


@pytest.mark.parametrize("limit", [{"max_epochs": 1}, {"max_steps": 6}], ids=str)
def test_a_finished_epoch_resumes_on_a_dataset_that_has_grown(run_check, tmp_path, limit):
    run_check(check_resuming_on_more_rows, tmp_path, limit)


def check_resuming_with_max_steps(folder):
    whole = batches_of(fit(loader_with(3), savers=[step_saver(folder)], max_steps=8))
    for step in range(1, 8):
        path = checkpoint_path(folder, "steps", step)
        rest = batches_of(fit(loader_with(3), checkpoint=path, max_steps=8))
        assert rest == whole[step:], (step, rest)


def test_a_run_with_max_steps_resumes_from_every_step(run_check, tmp_path):
    run_check(check_resuming_with_max_steps, tmp_path)


def check_the_warning_about_a_dataloader(folder, workers):
    # A worker's warning can be caught only in a file, since the worker is another process.
    log = folder / f"{os.getpid()}.log"
    with open(log, "a", buffering=1) as file, redirect_stderr(file):
        fit(DataLoader(loader_with(3), batch_size=None, num_workers=workers), max_epochs=1)
    printed = log.read_text()
    assert printed.count(HIDDEN_STATE_WARNING) == 1, printed


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataloader_around_the_loader_warns_once_on_each_rank(run_check, tmp_path, workers):
    run_check(check_the_warning_about_a_dataloader, tmp_path, workers)


def fit_three_epochs(validates, batch_size=3, **options):
    validation = Loader({"id": range(4)}, 2) if validates else None
    return fit(loader_of_all_rows(batch_size), validation=validation, max_epochs=3, **options)


def check_resuming_with_both_savers(folder, validates):
    whole = fit_three_epochs(validates, savers=[step_saver(folder), epoch_saver(folder)])
    epochs = [rows_of_epoch(whole, epoch) for epoch in range(3)]
    assert [sorted(rows) for rows in epochs] == [list(range(ROWS))] * 3, epochs
    assert epochs[0] != epochs[1], epochs

    # An epoch has seven steps.
    for saver, steps in {"steps": [1, 6, 7, 10, 14], "epochs": [7, 14]}.items():
        for step in steps:
            rest = fit_three_epochs(validates, checkpoint=checkpoint_path(folder, saver, step))
            assert rest == whole[step:], (saver, step, rest)


@pytest.mark.parametrize("validates", [False, True])
def test_checkpoints_carry_the_state_and_the_epoch(processes, tmp_path, validates):
    processes.run_alone(check_resuming_with_both_savers, tmp_path, validates)


def warnings_on_resuming_with_larger_batches(folder, checkpoints):
    fit_three_epochs(validates=True, savers=[step_saver(folder), epoch_saver(folder)])
    with warnings.catch_warnings(record=True) as caught:
        for saver, step in checkpoints:
            path = checkpoint_path(folder, saver, step)
            fit_three_epochs(validates=False, batch_size=6, checkpoint=path)
    return [str(warning.message) for warning in caught]


def test_a_new_batch_size_warns_only_if_lightning_would_cut_the_epoch_short(processes, tmp_path):
    """An epoch now has four steps. After three old ones, the rows that are left need two more."""
    checkpoints = [("steps", 1), ("epochs", 7), ("steps", 3)]
    messages = processes.run_alone(warnings_on_resuming_with_larger_batches, tmp_path, checkpoints)
    assert sum("counts steps itself" in message for message in messages) == 1


def fit_with_ddp():
    return fit_three_epochs(validates=False, strategy="ddp")


def test_two_ranks_get_every_row_once_in_each_epoch(processes):
    first, second = processes.run_on_ranks(2, fit_with_ddp)
    for epoch in range(3):
        assert sorted(rows_of_epoch(first + second, epoch)) == list(range(ROWS))
