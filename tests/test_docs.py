"""The code in the manual and in the docstrings runs."""

import doctest
import importlib
import re
from pathlib import Path

import pyarrow as pa
import pytest

import gpuloader
from tests.helpers import ROOT, write


def test_code_in_the_manual_runs(tmp_path, monkeypatch):
    columns = {"age": [30, None] * 4, "items": [[1], [2, 3]] * 4, "label": [0, 1] * 4}
    write(tmp_path / "clicks" / "0.parquet", columns)
    monkeypatch.chdir(tmp_path)
    names = {}
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))):
        for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
            exec(code, names)
    assert sorted(names["age"].tolist()) == [0] * 4 + [30] * 4
    assert list(names["data"].schema) == ["age", "history", "label", "row"]
    assert len(names["recent"]) == 4
    assert names["predictions"].tolist() == pytest.approx([0.3, 0] * 4)
    assert names["loader"].state_dict()["epoch"] == 3


ASSUMED_NAMES = {"gpuloader": gpuloader, "pa": pa, "Path": Path}
ASSUMED_NAMES |= {name: getattr(gpuloader, name) for name in gpuloader.__all__}
SOURCES = [path for name in ("gpuloader", "frameworks") for path in (ROOT / name).rglob("*.py")]


@pytest.mark.parametrize(
    "path", sorted(p for p in SOURCES if ">>> " in p.read_text()), ids=lambda p: p.stem
)
def test_docstring_examples(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = ".".join(["gpuloader", *path.relative_to(ROOT).with_suffix("").parts[1:]])
    failed, attempted = doctest.testmod(importlib.import_module(name), extraglobs=ASSUMED_NAMES)
    assert attempted > failed == 0
