"""Each program in `examples/` runs, and learns."""

import os
import re
import runpy
import shutil
import sys
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

from tests.frameworks.processes import reset_accelerate
from tests.helpers import ROOT, run_python, torchrun

pytestmark = [
    pytest.mark.defaults,
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:os.fork"),
]

EXAMPLES = ROOT / "examples"
TRAINERS = EXAMPLES / "trainers"
# On the trainers' data, guessing has a loss of 0.69, and the best possible is 0.33.
GOOD_LOSS = 0.6


@pytest.fixture
def run_example(tmp_path, monkeypatch, capfd):
    """A function that runs a script with its arguments, and returns what the script printed.

    The script runs in this process, which has imported the frameworks already.
    """

    def run_example(script, *arguments):
        monkeypatch.syspath_prepend(script.parent)
        monkeypatch.setattr(sys, "argv", [str(script), *map(str, arguments)])
        runpy.run_path(str(script), run_name="__main__")
        return capfd.readouterr().out

    monkeypatch.chdir(tmp_path)
    reset_accelerate()
    # The path is for a script that starts a process of its own.
    with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT)), torch.random.fork_rng(devices=[]):
        yield run_example
    reset_accelerate()
    for path in TRAINERS.glob("*.py"):
        sys.modules.pop(path.stem, None)


def copy_away_from_public_data(name, folder):
    """Return a copy of an example that will find no public data, and so generates its own."""
    script = folder / "checkout" / "examples" / name
    script.parent.mkdir(parents=True)
    shutil.copy(EXAMPLES / name, script)
    return script


def run_on_two_ranks(folder, script, *arguments):
    """Run a script under torchrun, and return what it printed."""
    result = torchrun(2, folder, script, *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def last_figure(label, printed):
    """Return the number that ends the output, after the last `label`."""
    return float(printed.rpartition(f"{label} ")[2])


@pytest.mark.parametrize(
    "name", ["dataloader", "lightning", "accelerate", "torchrec", "keras", "jax"]
)
def test_each_trainer_learns(run_example, name):
    if name != "dataloader" and not find_spec(name):
        pytest.skip(f"{name} is not installed")
    assert last_figure("loss", run_example(TRAINERS / f"with_{name}.py")) < GOOD_LOSS


def test_ddp_learns_on_two_ranks(tmp_path):
    printed = run_on_two_ranks(tmp_path, TRAINERS / "with_ddp.py", tmp_path / "saved.pt")
    assert last_figure("loss", printed) < GOOD_LOSS


def test_dlrm_ends_the_same_after_a_resume(tmp_path):
    pytest.importorskip("torchrec")
    script = TRAINERS / "with_dlrm.py"
    checkpoints = tmp_path / "saved"
    unbroken_loss = last_figure("loss", run_on_two_ranks(tmp_path, script, checkpoints))
    assert unbroken_loss < GOOD_LOSS
    # Now the last checkpoint looks unfinished, and the one before it is loaded.
    (checkpoints / "000002" / ".metadata").unlink()
    assert last_figure("loss", run_on_two_ranks(tmp_path, script, checkpoints)) == unbroken_loss


def test_next_item_learns_from_its_own_data(tmp_path):
    """It is the first program that a user runs, so it gets a new process."""
    result = run_python(copy_away_from_public_data("next_item.py", tmp_path), "--epochs=3")
    assert "generated sessions" in result.stdout, result.stderr
    first, second, third = map(float, re.findall(r"loss (\S+)", result.stdout))
    assert first > second > third
    assert third < 0.75 * first


def test_the_text_classifier_learns(run_example, shared_data):
    printed = run_example(EXAMPLES / "text_classifier.py", "--epochs=2")
    assert last_figure("accuracy", printed) > 0.7  # guessing gets 1 in 77


def genre_of(film):
    """Return the genre of one of the films that `sasrec.py` generates."""
    films_per_genre = 20
    return int(film) // films_per_genre


def test_sasrec_beats_popularity_on_its_own_data_and_serves_a_new_user(run_example, tmp_path):
    script = copy_away_from_public_data("sasrec.py", tmp_path)
    printed = run_example(script, "train", tmp_path / "saved", "--epochs=4")
    popularity_hit_rate, model_hit_rate = map(float, re.findall(r"hit rate.*: (.*)", printed))
    assert model_hit_rate > 5 * popularity_hit_rate

    # A generated user keeps to one genre.
    served = re.search(r"after (?P<first_film>\d+).* recommend (?P<films>.*)", printed)
    best_three = served["films"].split()[:3]
    assert {genre_of(film) for film in best_three} == {genre_of(served["first_film"])}

    printed = run_example(script, "serve", tmp_path / "saved")
    _, _, films_for_a_new_user = printed.partition("recommend")
    assert len(films_for_a_new_user.split()) == 10
