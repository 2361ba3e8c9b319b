"""Accelerate shards, saves and skips the torch loader's batches.

The functions that are not tests run in other processes, and only those import Accelerate.
"""

from importlib.util import find_spec
from itertools import islice

import pytest
import torch

from gpuloader.torch import Loader

pytestmark = pytest.mark.skipif(not find_spec("accelerate"), reason="accelerate is not installed")


def make_accelerator():
    import accelerate

    return accelerate.Accelerator(cpu=True)


def check_skipping_from_every_step(steps):
    accelerator = make_accelerator()

    def make_loader():
        loader = Loader({"id": range(21)}, 3, shuffle=True, steps=steps)
        return accelerator.prepare(loader.map(lambda features, _: features["id"].tolist()))

    loader = make_loader()
    first_pass = []
    states = []
    for ids in loader:
        first_pass.append(ids)
        states.append(loader.state_dict())
    assert first_pass, "the loader has no batches"
    second_pass = list(loader)

    for done, state in enumerate(states, 1):
        for has_state in (False, True):
            resumed = make_loader()
            if has_state:
                resumed.load_state_dict(state)
            rest = accelerator.skip_first_batches(resumed, done)
            assert len(rest) == len(first_pass) - done, (done, has_state)
            assert list(rest) == first_pass[done:], (done, has_state)
            assert list(resumed) == second_pass, (done, has_state)


@pytest.mark.parametrize("steps", [None, 5])
def test_skip_first_batches_resumes_from_every_step(run_check, steps):
    run_check(check_skipping_from_every_step, steps)


def load_an_epoch_across_a_checkpoint(folder):
    """Return this rank's batches of ids. A new loader takes over after the second."""

    def prepare():
        loader = Loader({"id": range(41)}, 4, shuffle=True)
        accelerator = make_accelerator()
        accelerator.register_for_checkpointing(loader)
        return accelerator, accelerator.prepare(loader)

    accelerator, loader = prepare()
    batches = list(islice(loader, 2))
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()

    accelerator, loader = prepare()
    accelerator.load_state(folder)
    batches += loader
    return [features["id"].tolist() for features, _ in batches]


def test_two_ranks_get_every_row_once_across_a_checkpoint(processes, tmp_path):
    first, second = processes.run_on_ranks(2, load_an_epoch_across_a_checkpoint, tmp_path / "saved")
    assert len(first) == len(second) == 6
    assert sorted(row for batch in first + second for row in batch) == list(range(41))


def check_that_a_prepared_dataloader_is_refused():
    accelerator = make_accelerator()
    loader = accelerator.prepare(Loader({"id": range(41)}, 4, shuffle=True))
    dataloader = torch.utils.data.DataLoader(loader, batch_size=None)
    with pytest.raises(RuntimeError, match="Accelerate would shard this loader's batches again"):
        list(accelerator.prepare(dataloader))


def test_a_dataloader_that_would_be_sharded_twice_is_refused(processes):
    processes.run_on_ranks(2, check_that_a_prepared_dataloader_is_refused)
