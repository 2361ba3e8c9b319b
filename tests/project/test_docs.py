"""The code in the manual and in the docstrings runs."""

import doctest
import importlib
import inspect
import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import gpuloader
from docs import make_api
from tests.helpers import ROOT, write

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# A block of Python, and what the page says that it prints.
CODE = re.compile(r"```python\n(.*?)```\n(?:\n```output\n(.*?)```)?", re.DOTALL)
DECIMAL = re.compile(r"(\d+\.\d+)")


def words_and_numbers(text):
    """A loss may differ in its last digit from one processor to another."""
    parts = DECIMAL.split(text)
    return parts[::2], [float(number) for number in parts[1::2]]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if CODE.search(page.read_text())], ids=lambda page: page.stem
)
def test_the_code_of_a_page_runs_alone_and_prints_what_it_says(page, tmp_path, monkeypatch, capsys):
    if page.stem == "torchrec":
        pytest.importorskip("torchrec")
    if page.stem == "README":
        columns = {"age": [30, None], "items": [[1], [2, 3]], "label": [0, 1]}
        write(tmp_path / "clicks" / "0.parquet", columns)
    monkeypatch.chdir(tmp_path)
    names = {}
    for code, output in CODE.findall(page.read_text()):
        exec(code, names)
        words, numbers = words_and_numbers(capsys.readouterr().out)
        if output:
            expected_words, expected_numbers = words_and_numbers(output)
            assert words == expected_words
            assert numbers == pytest.approx(expected_numbers, abs=0.011)


ASSUMED_NAMES = {"np": np, "pa": pa, "json": json, "Path": Path}
ASSUMED_NAMES |= {name: getattr(gpuloader, name) for name in gpuloader.__all__}


@pytest.mark.parametrize("module", make_api.MODULES)
def test_everything_public_has_a_docstring_whose_example_runs(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module, runner = importlib.import_module(module), doctest.DocTestRunner()
    own = {name: getattr(module, name) for name in module.__all__}
    for name, value in own.items():
        members = {f"{name}.{each}": getattr(value, each) for each in make_api.members_of(value)}
        for label, member in {name: value, **members}.items():
            # Inherited examples are written for the plain loader.
            names = ASSUMED_NAMES | own
            is_inherited = hasattr(gpuloader.Loader, label.partition(".")[2] or "?")
            if name == "Loader" and is_inherited:
                names = ASSUMED_NAMES
            docstring = inspect.getdoc(member)
            assert docstring, label
            test = doctest.DocTestParser().get_doctest(docstring, names, label, None, 0)
            failed, attempted = runner.run(test)
            is_for_subclasses = label.startswith(("Source.", "CacheStore."))
            assert not failed, label
            is_merlins = module.__name__.startswith("gpuloader.merlin") and member is not value
            needs_none = is_for_subclasses or is_merlins or isinstance(member, property)
            assert attempted or needs_none, label


def test_the_example_of_indexing_runs():
    """The test above passes over names that begin with an underscore."""
    docstring = gpuloader.Dataset.__getitem__.__doc__
    test = doctest.DocTestParser().get_doctest(docstring, ASSUMED_NAMES, "indexing", None, 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted > failed == 0


def test_the_api_page_is_current():
    assert make_api.PAGE.read_text() == make_api.page(), "run python -m docs.make_api"


def test_links_and_paths_in_the_manual_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page, path)
        for path in re.findall(r"`([\w/]+/\w+\.py)`", page.read_text()):
            assert (ROOT / path).exists() or (ROOT / "gpuloader" / path).exists(), (page, path)
    architecture = (ROOT / "docs/concepts/architecture.md").read_text()
    for path in re.findall(r"`([\w/]+/)`", architecture):
        assert (ROOT / path).exists() or (ROOT / "gpuloader" / path).exists(), path
