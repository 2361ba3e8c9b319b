"""Each trainer's example runs, and learns: guessing has a loss of 0.69, and the best is 0.33."""

import importlib.util
import re
import shutil

import pytest

from tests.helpers import ROOT, run_python, torchrun

FOLDER = ROOT / "examples" / "trainers"


def last_loss(result):
    assert result.returncode == 0, result.stderr
    return float(result.stdout.rpartition("loss ")[2])


@pytest.mark.parametrize(
    "name", ["dataloader", "lightning", "accelerate", "torchrec", "keras", "jax"]
)
def test_trainer(name, tmp_path, monkeypatch):
    if name != "dataloader" and not importlib.util.find_spec(name):
        pytest.skip(f"{name} is not installed")
    monkeypatch.chdir(tmp_path)
    assert last_loss(run_python(FOLDER / f"with_{name}.py")) < 0.6


def test_ddp(tmp_path):
    assert last_loss(torchrun(2, tmp_path, FOLDER / "with_ddp.py", tmp_path / "saved.pt")) < 0.6


def test_dlrm_ends_the_same_after_a_resume(tmp_path):
    pytest.importorskip("torchrec")
    folder = tmp_path / "saved"
    unbroken = last_loss(torchrun(2, tmp_path, FOLDER / "with_dlrm.py", folder))
    (folder / "000002" / ".metadata").unlink()
    assert last_loss(torchrun(2, tmp_path, FOLDER / "with_dlrm.py", folder)) == unbroken < 0.6


def test_text_classifier(shared_data):
    result = run_python(ROOT / "examples" / "text_classifier.py", "--epochs=2")
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.rpartition("accuracy ")[2]) > 0.7  # guessing gets 1 in 77


def test_sasrec_beats_popularity_on_its_own_data_and_serves_a_new_user(tmp_path):
    script = tmp_path / "checkout" / "examples" / "sasrec.py"  # with no public data beside it
    script.parent.mkdir(parents=True)
    shutil.copy(ROOT / "examples" / "sasrec.py", script)
    result = run_python(script, "train", tmp_path / "saved", "--epochs=4")
    assert result.returncode == 0, result.stderr
    popular, model = map(float, re.findall(r"hit rate.*: (.*)", result.stdout))
    assert model > 5 * popular
    history, recommended = re.search(r"after (.*) recommend (.*)", result.stdout).groups()
    assert {int(film) // 20 for film in recommended.split()[:3]} == {int(history[:7]) // 20}
    new_user = run_python(script, "serve", tmp_path / "saved")
    assert len(new_user.stdout.partition("recommend")[2].split()) == 10, new_user.stderr
